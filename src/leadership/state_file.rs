//! Tells a restarted member that it was the leader. The lock proves that its predecessor is dead.

use std::fs::{File, TryLockError};
use std::io::{self, Read};
use std::os::unix::fs::FileExt;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};

use crate::records::SavedLeadership;

const MAX_BYTES: u64 = 4096;

pub struct StateFile(File);

impl StateFile {
    /// Locks the file for the life of the process. Returns what the last process left in it.
    pub fn open(path: &Path) -> Result<(Self, Option<SavedLeadership>)> {
        let open = || {
            let file =
                File::options().read(true).write(true).create(true).truncate(false).open(path)?;
            ensure!(file.metadata()?.is_file(), "it is not a regular file");
            match file.try_lock() {
                Err(TryLockError::WouldBlock) => bail!("another process has locked it"),
                locked => locked?,
            }
            let mut text = Vec::new();
            (&file).take(MAX_BYTES).read_to_end(&mut text)?;
            let saved = (!text.is_empty()).then(|| serde_json::from_slice(&text)).transpose();
            Ok((Self(file), saved.context("it holds something else; name another, or remove it")?))
        };
        open().with_context(|| format!("leadership.state_file: cannot use {}", path.display()))
    }

    /// Writes in place, since a rename would lose the lock. The text is padded to a fixed length,
    /// so that one write replaces all of it.
    pub fn store(&self, saved: Option<&SavedLeadership>) -> io::Result<()> {
        match saved {
            Some(saved) => self.0.write_all_at(
                format!("{:255}\n", serde_json::json!(saved).to_string()).as_bytes(),
                0,
            ),
            None => self.0.set_len(0),
        }
    }
}
