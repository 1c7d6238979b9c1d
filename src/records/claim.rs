//! The records of roles: who is to hold one, who does, and how the last holder left it.

use std::fmt;

use serde::{Deserialize, Serialize};

use super::{Epoch, Incarnation};
use crate::key::Shard;

/// The shards that a member should consume. Only the leader writes it.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Assignment {
    pub incarnation: Incarnation,
    pub shards: Vec<Grant>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Grant {
    pub shard: Shard,
    pub epoch: Epoch,
}

/// Something that one member at a time may do.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Role {
    /// Held from before `on_promote` until after `on_demote`, so it outlasts the leader key.
    Leadership,
    Router,
    Shard(Shard),
}

impl fmt::Display for Role {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Leadership => f.write_str("leadership"),
            Self::Router => f.write_str("router"),
            Self::Shard(shard) => write!(f, "shard {shard}"),
        }
    }
}

/// The latest grant of a role. It is unleased, so it outlives a crash.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Claim {
    pub holder: Incarnation,
    pub epoch: Epoch,
    #[serde(flatten)]
    pub tenure: Tenure,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(tag = "tenure", rename_all = "snake_case")]
pub enum Tenure {
    /// If the holder dies without a release, its successor inherits [`Mark::Dirty`].
    Held {
        inherited: Mark,
    },
    Released {
        mark: Mark,
    },
}

impl Claim {
    pub fn is_held(&self) -> bool {
        matches!(self.tenure, Tenure::Held { .. })
    }
}

/// How the last holder left a channel, from best to worst.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Mark {
    /// The holder drained the channel.
    Clean,
    /// No holder is on record. This counts as clean, unless nsqd's counters show an earlier
    /// consumer.
    Fresh,
    /// The holder may have left messages behind newer ones.
    Dirty,
}
