//! The records of members and their roles.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::config::{Address, is_zero};
use crate::key::Shard;

/// The fencing token of one grant. It rises with each grant of a role.
pub type Epoch = u64;

/// One lease of one member. A member that restarts or is fenced comes back as a new incarnation.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Incarnation {
    pub id: String,
    pub lease: i64,
    /// Kept with each claim, since a successor must wait it out after the member key is gone.
    pub ttl_ms: u64,
    /// How long its `on_demote` may run after it has fenced itself.
    #[serde(default, skip_serializing_if = "is_zero")]
    pub demote_ms: u64,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Member {
    pub incarnation: Incarnation,
    #[serde(flatten)]
    pub report: Report,
}

/// What a member says of itself with each heartbeat.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Report {
    /// Whether it has a handler that is ready for shards.
    pub consumes: bool,
    pub leaving: bool,
    pub admin: String,
    /// Where NSQ consumers can dial it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub nsq: Option<Address>,
    /// The shards that it is consuming now.
    pub shards: Vec<Shard>,
    pub notices: Vec<String>,
    /// Its probe fails, or its promotion did a moment ago.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub unfit: bool,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub bid: Option<Bid>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub pulse: Option<Pulse>,
}

/// A member's rank, read after the leadership of epoch `after` had ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Bid {
    pub after: Epoch,
    /// `None` if its command failed.
    pub rank: Option<i64>,
}

/// A member's latest second, for people to look at. No decision rests on it.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(default)]
pub struct Pulse {
    pub routed_per_second: u64,
    pub handled_per_second: u64,
    /// Means, of the two latency metrics.
    pub route_latency_us: Option<u64>,
    pub handle_latency_us: Option<u64>,
    /// Since the process started.
    pub dead_lettered: u64,
    pub recoveries: u64,
    pub stuck_keys: Vec<StuckKey>,
    pub busiest_keys: Vec<BusyKey>,
}

/// The key that has waited longest on a shard.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct StuckKey {
    pub shard: Shard,
    pub key: String,
    pub seconds: u64,
    pub error: Option<String>,
    /// How many keys are stuck on that shard.
    pub keys: u64,
}

impl StuckKey {
    /// Completes "it is stuck".
    pub fn detail(&self) -> String {
        let waited = humantime::format_duration(std::time::Duration::from_secs(self.seconds));
        let others =
            if self.keys > 1 { format!(", one of {} keys", self.keys) } else { String::new() };
        let cause = self
            .error
            .as_ref()
            .map_or("no answer yet".to_owned(), |error| format!("last error {error:?}"));
        format!("for {waited}{others}; {cause}")
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct BusyKey {
    pub key: String,
    /// Estimated from a sample.
    pub per_second: u64,
}

/// The leader, once it has been promoted. Applications read this record.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Primary {
    pub id: String,
    pub address: Option<String>,
    pub epoch: Epoch,
    pub lease: i64,
}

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
    /// From before `on_promote` until after `on_demote`, so it outlasts the leader key.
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
    /// Counts as dirty to whoever comes next.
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
    /// It drained.
    Clean,
    /// No holder is on record. Clean, unless nsqd's counters tell of an earlier life.
    Fresh,
    /// It may have left messages behind newer ones.
    Dirty,
}

/// A command's request that one grant's owner dead-letter the message that a key is stuck on.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Skip {
    pub key: String,
    pub shard: Shard,
    pub epoch: Epoch,
    /// The owner's answer.
    pub skipped: Option<bool>,
}
