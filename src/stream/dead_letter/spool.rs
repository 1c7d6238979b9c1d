//! Bytes that are written once and read in any order, from a temporary file if there are many.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use anyhow::{Context, Result};
use bytes::Bytes;
use tokio::task::spawn_blocking;

const MAX_IN_MEMORY: usize = 4 << 20;

#[derive(Clone, Copy)]
pub struct Span {
    pub offset: u64,
    pub length: u64,
}

#[derive(Default)]
pub struct Spool {
    /// It has no name, so it goes with the process.
    file: Option<Arc<File>>,
    in_file: u64,
    /// What follows the file's part.
    tail: Vec<u8>,
}

impl Spool {
    pub async fn append(&mut self, bytes: &[u8]) -> Result<Span> {
        if self.tail.len() + bytes.len() > MAX_IN_MEMORY {
            self.write_tail().await.with_context(|| {
                let folder = std::env::temp_dir();
                format!(
                    "cannot copy the letters to {}; set TMPDIR to a folder with room",
                    folder.display()
                )
            })?;
        }
        let span =
            Span { offset: self.in_file + self.tail.len() as u64, length: bytes.len() as u64 };
        self.tail.extend_from_slice(bytes);
        Ok(span)
    }

    /// A failure, or being dropped, leaves the spool as it was.
    async fn write_tail(&mut self) -> Result<()> {
        let (file, tail, offset) = (self.file.clone(), self.tail.clone(), self.in_file);
        let write = move || {
            let file = file.map_or_else(|| tempfile::tempfile().map(Arc::new), Ok)?;
            file.write_all_at(&tail, offset).map(|()| file)
        };
        self.file = Some(spawn_blocking(write).await??);
        self.in_file += self.tail.len() as u64;
        self.tail.clear();
        Ok(())
    }

    pub async fn read(&self, spans: Vec<Span>) -> Result<Vec<Bytes>> {
        let from_tail = |span: &Span| {
            let start = span.offset.checked_sub(self.in_file)? as usize;
            Some(Bytes::copy_from_slice(&self.tail[start..][..span.length as usize]))
        };
        let parts = Vec::from_iter(spans.into_iter().map(|span| from_tail(&span).ok_or(span)));
        let file = self.file.clone();
        let from_file = move |Span { offset, length }| {
            let (file, mut bytes) =
                (file.as_ref().expect("it has a part"), vec![0; length as usize]);
            file.read_exact_at(&mut bytes, offset).map(|()| bytes.into())
        };
        let read = move || parts.into_iter().map(|part| part.or_else(&from_file)).collect();
        let read: io::Result<_> = spawn_blocking(read).await?;
        read.context("cannot read the temporary copy of the letters")
    }
}
