//! What a member says of the nsqds that it, or another member, cannot reach.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

use crate::config::Nsqd;

/// Empty while every member reaches every nsqd. An nsqd in neither set is evidence of nothing.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(default)]
pub struct Reach {
    #[serde(skip_serializing_if = "BTreeSet::is_empty")]
    pub unreachable: BTreeSet<Nsqd>,
    /// Those that went on answering this member while another reported them unreachable.
    #[serde(skip_serializing_if = "BTreeSet::is_empty")]
    pub proved: BTreeSet<Nsqd>,
}

impl Reach {
    pub fn is_empty(&self) -> bool {
        self.unreachable.is_empty() && self.proved.is_empty()
    }
}
