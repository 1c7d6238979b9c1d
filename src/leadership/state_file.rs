//! Tells a restarted member that it was the leader. The lock proves that its predecessor is dead.

use std::fs::{File, TryLockError};
use std::io::Read;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use parking_lot::Mutex;
use tokio::task::spawn_blocking;

use crate::records::SavedLeadership;

const MAX_BYTES: u64 = 4096;

pub struct StateFile {
    file: Arc<Mutex<File>>,
    /// What the file should hold. Every write stores this, so a late one undoes no other.
    latest: Arc<Mutex<Option<String>>>,
}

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
            let opened = Self { file: Arc::new(file.into()), latest: Arc::default() };
            Ok((opened, saved.context("it holds something else; name another, or remove it")?))
        };
        open().with_context(|| format!("leadership.state_file: cannot use {}", path.display()))
    }

    /// Writes in place, since a rename would lose the lock. The text is padded to a fixed length,
    /// so that one write replaces all of it.
    ///
    /// The write goes on if the result is dropped.
    pub fn store(
        &self,
        saved: Option<&SavedLeadership>,
    ) -> impl Future<Output = Result<()>> + use<> {
        *self.latest.lock() =
            saved.map(|it| format!("{:255}\n", serde_json::json!(it).to_string()));
        let (file, latest) = (Arc::clone(&self.file), Arc::clone(&self.latest));
        let written = spawn_blocking(move || {
            let file = file.lock();
            let text = latest.lock().clone();
            text.map_or_else(|| file.set_len(0), |text| file.write_all_at(text.as_bytes(), 0))
        });
        async { Ok(written.await??) }
    }
}
