//! Shards, and which one a key belongs to.

use std::fmt;
use std::num::{NonZeroU32, ParseIntError};
use std::str::FromStr;

use serde::{Deserialize, Serialize};

/// A shard's index, from 0.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Shard(pub u32);

/// CRC-32/IEEE of the key's UTF-8 bytes, mod the shard count. Stored data depends on this.
pub fn shard_of(key: &str, shards: NonZeroU32) -> Shard {
    Shard(crc32fast::hash(key.as_bytes()) % shards)
}

impl Shard {
    /// The first `count` shards.
    pub fn all(count: u32) -> impl ExactSizeIterator<Item = Self> + Clone {
        (0..count).map(Self)
    }

    /// Its place in a list with an entry for each shard.
    pub fn index(self) -> usize {
        self.0 as usize
    }
}

impl fmt::Display for Shard {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

impl FromStr for Shard {
    type Err = ParseIntError;

    fn from_str(text: &str) -> Result<Self, ParseIntError> {
        text.parse().map(Self)
    }
}
