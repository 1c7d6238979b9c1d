//! Reads a file that a person saved.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use bytesize::ByteSize;
use encoding_rs_io::DecodeReaderBytesBuilder;
use parking_lot::Mutex;
use tokio::task::spawn_blocking;
use tokio::time::timeout;

use crate::sys::secret::Secret;

/// Less than a request may take, so that its error names the file.
const READ_TIMEOUT: Duration = Duration::from_millis(1500);

/// UTF-8, or whatever a byte order mark says.
pub fn read(path: &Path, limit: ByteSize) -> Result<String> {
    let read = || {
        let file = File::open(path)?;
        ensure!(file.metadata()?.len() <= limit.0, "it is larger than {limit}");
        let decoder =
            DecodeReaderBytesBuilder::new().utf8_passthru(true).strip_bom(true).build(file);
        let mut text = String::new();
        // A pipe has no length to check beforehand.
        let length = decoder.take(limit.0 + 1).read_to_string(&mut text)?;
        ensure!(length as u64 <= limit.0, "it is larger than {limit}");
        Ok(text)
    };
    read().with_context(|| format!("cannot read {}", path.display()))
}

/// Reads the file each time, so that a rotated secret needs no restart.
pub fn reveal(secret: &Secret) -> Result<String> {
    match secret {
        Secret::Text(text) => Ok(text.clone()),
        Secret::File(path) => {
            let text = read(path, ByteSize::kib(64))?.trim().to_owned();
            ensure!(!text.is_empty(), "{} is empty", path.display());
            Ok(text)
        }
    }
}

/// As [`reveal`], for async code.
pub async fn reveal_off_runtime(secret: &Secret) -> Result<String> {
    let Secret::File(path) = secret else { return reveal(secret) };
    let secret = secret.clone();
    off_runtime(&[path], move || reveal(&secret)).await
}

/// Runs `read`, which reads `paths`, on a thread that may block. Reads of the same files take turns,
/// so a file that hangs costs one thread, however often it is asked for.
pub async fn off_runtime<T: Send + 'static>(
    paths: &[&PathBuf],
    read: impl FnOnce() -> Result<T> + Send + 'static,
) -> Result<T> {
    type Turn = Arc<tokio::sync::Mutex<()>>;
    static TURNS: Mutex<BTreeMap<String, Turn>> = Mutex::new(BTreeMap::new());
    let names = Vec::from_iter(paths.iter().map(|it| it.to_string_lossy())).join(" or ");
    let turn = Arc::clone(TURNS.lock().entry(names.clone()).or_default());
    let in_turn = async {
        let turn = turn.lock_owned().await;
        spawn_blocking(move || (read(), turn).0).await?
    };
    let late = |_| Err(anyhow!("cannot read {names}: no answer in time"));
    timeout(READ_TIMEOUT, in_turn).await.unwrap_or_else(late)
}
