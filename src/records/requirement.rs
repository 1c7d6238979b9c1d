//! What a member can read, and the records that keep out members which cannot.

use std::collections::BTreeSet;
use std::fmt;

use serde::{Deserialize, Serialize};

/// The version of this build.
pub const VERSION: &str = env!("CARGO_PKG_VERSION");

/// The version of a member that reports none.
pub const FIRST_VERSION: &str = "0.1.0";

/// The capabilities of this build. Every member record carries them, so keep the names short.
/// `docs/upgrading.md` says when to add one.
const SUPPORTED: &[&str] = &["requirements", SHELVES, BEATS, TICKETS, PACKS, KEYS, CANCEL];
const SHELVES: &str = "shelves";
const PACKS: &str = "packs";
const KEYS: &str = "keys";
const BEATS: &str = "beats";
const TICKETS: &str = "tickets";
const CANCEL: &str = "cancel";

/// The name of a stored form that not every version can read. Later versions add their own.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Capability(String);

impl Capability {
    /// `name` becomes one segment of an etcd key, so it has no slash.
    pub fn new(name: &str) -> Self {
        Self(name.to_owned())
    }

    pub fn shelves() -> Self {
        Self::new(SHELVES)
    }

    /// It is never required: a member writes its whole record while another lacks this.
    pub fn beats() -> Self {
        Self::new(BEATS)
    }

    pub fn tickets() -> Self {
        Self::new(TICKETS)
    }

    /// It is required under the router's name, for as long as the layout is packed.
    pub fn packs() -> Self {
        Self::new(PACKS)
    }

    /// For `first_of` and `join`. It is never required, since the layout itself stops a member
    /// that lacks it.
    pub fn keys() -> Self {
        Self::new(KEYS)
    }

    /// For cancelling a job's run. It is never required: a member that lacks it would only carry the
    /// run on.
    pub fn cancel() -> Self {
        Self::new(CANCEL)
    }

    pub fn supported() -> BTreeSet<Self> {
        SUPPORTED.iter().map(|name| Self::new(name)).collect()
    }

    pub fn is_supported(&self) -> bool {
        SUPPORTED.contains(&self.0.as_str())
    }
}

impl fmt::Display for Capability {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

/// Says that one role may have state in a form that takes a capability to read. Both are in the
/// key.
///
/// While it exists, a member without that capability does no work. It is unleased, since the state
/// outlives a crash of the role's holder.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Requirement {
    /// Of the member that wrote it, and so a version that has the capability.
    pub version: String,
    pub at_ms: u64,
}
