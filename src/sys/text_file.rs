//! Reads a file that a person saved.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use bytesize::ByteSize;
use encoding_rs_io::DecodeReaderBytesBuilder;

use crate::sys::secret::Secret;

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
