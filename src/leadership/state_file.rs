//! Tells a restarted member that it was the leader. The lock proves that its predecessor is dead.

use std::fs::{File, TryLockError};
use std::io::{self, Read};
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use serde::{Deserialize, Serialize};

use crate::plan::{Epoch, Incarnation};

const MAX_BYTES: u64 = 4096;

/// Stored from before `on_promote` until after `on_demote`.
#[derive(Serialize, Deserialize)]
pub struct Office {
    pub incarnation: Incarnation,
    pub epoch: Epoch,
    /// Whether `on_promote` has succeeded, and `on_demote` has not begun.
    pub promoted: bool,
    /// The fence's deadline, on the uptime clock.
    pub trusted_until_ms: u64,
}

impl Office {
    /// How long a restarted process may try to resume it. A deadline that is further off than a
    /// TTL is from before a reboot.
    pub fn time_left(&self, now_ms: u64) -> Option<Duration> {
        let left = self.trusted_until_ms.checked_sub(now_ms)?;
        (self.promoted && left <= self.incarnation.ttl_ms).then(|| Duration::from_millis(left))
    }
}

pub struct StateFile(File);

impl StateFile {
    /// Locks the file for the life of the process. Returns what the last one left in it.
    pub fn open(path: &Path) -> Result<(Self, Option<Office>)> {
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
            let office = (!text.is_empty()).then(|| serde_json::from_slice(&text)).transpose();
            Ok((Self(file), office.context("it holds something else; name another, or remove it")?))
        };
        open().with_context(|| format!("leadership.state_file: cannot use {}", path.display()))
    }

    /// In place, since the lock is on this very file. One write of one length replaces it whole.
    pub fn store(&self, office: Option<&Office>) -> io::Result<()> {
        match office {
            Some(office) => self.0.write_all_at(
                format!("{:255}\n", serde_json::json!(office).to_string()).as_bytes(),
                0,
            ),
            None => self.0.set_len(0),
        }
    }
}
