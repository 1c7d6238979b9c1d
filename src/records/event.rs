//! One entry in the ring of the cluster's recent events.

use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Event {
    pub number: u64,
    pub at_ms: u64,
    /// `election`, `member`, `move`, `failover`, `recovery`, `reshard` or `control`.
    pub kind: String,
    pub text: String,
}
