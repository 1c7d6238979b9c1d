//! Expands a compressed body, up to a limit.

use std::cell::RefCell;
use std::fmt;
use std::io::Read;

use serde::{Deserialize, Serialize};
use zstd::zstd_safe::{DCtx, ResetDirective, get_frame_content_size};

use super::NoKey;

pub const MAX_EXPANDED_MIB: usize = 16;
const MAX_EXPANDED: usize = MAX_EXPANDED_MIB << 20;
/// How snappy's stream format begins. No body in its block format can.
const SNAPPY_STREAM: &[u8] = b"\xff\x06\0\0sNaPpY";

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Compression {
    Gzip,
    Zstd,
    Snappy,
}

thread_local! {
    /// Making one takes longer than expanding a small body does.
    static ZSTD: RefCell<DCtx<'static>> = RefCell::new(DCtx::create());
}

impl Compression {
    /// After a failure, `expanded` has what came before it.
    pub fn expand(self, body: &[u8], expanded: &mut Vec<u8>) -> Result<(), NoKey> {
        if self.declared_size(body) > Some(MAX_EXPANDED as u64) {
            return Err(NoKey::ExpandsTooFar);
        }
        let mut read = |decoder: &mut dyn Read| {
            decoder.take(MAX_EXPANDED as u64 + 1).read_to_end(expanded).ok()
        };
        let size = match self {
            Self::Gzip => read(&mut flate2::bufread::MultiGzDecoder::new(body)),
            Self::Zstd => ZSTD.with_borrow_mut(|context| {
                context.reset(ResetDirective::SessionOnly).ok()?;
                read(&mut zstd::Decoder::with_context(body, context))
            }),
            Self::Snappy if body.starts_with(SNAPPY_STREAM) => {
                read(&mut snap::read::FrameDecoder::new(body))
            }
            Self::Snappy => {
                expanded.resize(self.declared_size(body).unwrap_or(0) as usize, 0);
                snap::raw::Decoder::new().decompress(body, expanded).ok()
            }
        };
        (size.ok_or(NoKey::NotCompressed(self))? <= MAX_EXPANDED)
            .then_some(())
            .ok_or(NoKey::ExpandsTooFar)
    }

    /// The expanded size that the body states. gzip's is not used: it is in the last bytes, so
    /// a body that was cut short would give a false one.
    fn declared_size(self, body: &[u8]) -> Option<u64> {
        match self {
            Self::Gzip => None,
            Self::Zstd => get_frame_content_size(body).ok()?,
            Self::Snappy => snap::raw::decompress_len(body).ok().map(|it| it as u64),
        }
    }
}

impl fmt::Display for Compression {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}
