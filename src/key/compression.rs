//! Expands a compressed body, up to a limit.

use std::fmt;
use std::io::{self, Read};

use serde::{Deserialize, Serialize};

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

impl Compression {
    pub fn expand(self, body: &[u8]) -> Result<Vec<u8>, NoKey> {
        let expanded = match self {
            Self::Gzip => read_to_the_limit(flate2::bufread::MultiGzDecoder::new(body)),
            Self::Zstd => zstd::Decoder::with_buffer(body).and_then(read_to_the_limit),
            Self::Snappy if body.starts_with(SNAPPY_STREAM) => {
                read_to_the_limit(snap::read::FrameDecoder::new(body))
            }
            Self::Snappy if snap::raw::decompress_len(body).is_ok_and(|it| it > MAX_EXPANDED) => {
                return Err(NoKey::ExpandsTooFar);
            }
            Self::Snappy => snap::raw::Decoder::new().decompress_vec(body).map_err(Into::into),
        };
        let expanded = expanded.map_err(|_| NoKey::NotCompressed(self))?;
        (expanded.len() <= MAX_EXPANDED).then_some(expanded).ok_or(NoKey::ExpandsTooFar)
    }
}

/// And one byte more, if there is one.
fn read_to_the_limit(decoder: impl Read) -> io::Result<Vec<u8>> {
    let mut expanded = Vec::new();
    decoder.take(MAX_EXPANDED as u64 + 1).read_to_end(&mut expanded)?;
    Ok(expanded)
}

impl fmt::Display for Compression {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}
