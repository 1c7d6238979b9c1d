//! What is kept in nsqd beside a dead letter.

use serde::{Deserialize, Serialize};

/// Says why a letter is dead. It goes to the cluster's `why` topic, on the same nsqd.
#[derive(Serialize, Deserialize)]
pub struct Note {
    pub body: Fingerprint,
    pub key: Option<String>,
    pub why: String,
}

/// Ties a note to its letter by the body, since a publisher never learns a message's ID.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Fingerprint {
    crc32: u32,
    size: usize,
}

impl Fingerprint {
    pub fn of(body: &[u8]) -> Self {
        Self { crc32: crc32fast::hash(body), size: body.len() }
    }

    pub fn as_number(self) -> u64 {
        (self.size as u64) << 32 | u64::from(self.crc32)
    }
}
