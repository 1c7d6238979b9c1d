//! How `handler.rate` is shared among the members that own shards.

use serde::{Deserialize, Serialize};

use super::Incarnation;

/// Shares are parts of this, so that a reload of the rate needs no write.
pub const WHOLE_RATE: u32 = 1_000_000;

/// What they hold never adds up to more than the whole.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct RateShares {
    pub shares: Vec<RateShare>,
}

/// Only its holder changes it. Anyone removes it once the holder has provably stopped.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct RateShare {
    pub holder: Incarnation,
    /// The whole, while it has more messages than its share lets through.
    pub wants: u32,
    pub holds: u32,
}

impl RateShares {
    pub fn of(&self, who: &Incarnation) -> Option<&RateShare> {
        self.shares.iter().find(|it| it.holder == *who)
    }
}
