//! One entry in the ring of the cluster's recent events.

use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Event {
    pub number: u64,
    pub at_ms: u64,
    pub kind: EventKind,
    pub text: String,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum EventKind {
    Election,
    /// A member joined or left.
    Member,
    /// Shards were handed over.
    Move,
    /// Shards were taken over with no handover.
    Failover,
    Recovery,
    Reshard,
    /// A pause, drain or cordon began or ended.
    Control,
    /// A home has restarted, and may have lost messages.
    Restart,
    /// An nsqd has lost messages that it had confirmed.
    Loss,
    /// A kind that only a later release knows.
    #[serde(untagged)]
    Other(String),
}
