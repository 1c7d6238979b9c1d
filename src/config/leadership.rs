//! The `leadership` section. An empty argument list is a hook that is not set.

use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::time::Duration;

use serde::Deserialize;

use super::{count, seconds, values};

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Leadership {
    pub probe: Option<Probe>,
    #[serde(deserialize_with = "values::list")]
    pub rank: Vec<String>,
    #[serde(deserialize_with = "values::list")]
    pub on_promote: Vec<String>,
    #[serde(deserialize_with = "values::list")]
    pub on_demote: Vec<String>,
    #[serde(deserialize_with = "values::list")]
    pub on_follow: Vec<String>,
    /// How long `on_promote` and `on_follow` may run.
    #[serde(deserialize_with = "values::duration")]
    pub timeout: Duration,
    /// How long `on_demote` may run. A silent leader's successor waits this long beyond the lease.
    #[serde(deserialize_with = "values::duration")]
    pub demote_timeout: Duration,
    /// How long `rank` may run, and so how long an election waits for a silent member.
    #[serde(deserialize_with = "values::duration")]
    pub rank_timeout: Duration,
    /// How long the leadership is kept for a leader that has lost its lease.
    #[serde(deserialize_with = "values::duration")]
    pub grace: Duration,
    /// Where applications reach the service beside this member.
    pub advertise: Option<String>,
    pub state_file: Option<PathBuf>,
}

impl Default for Leadership {
    fn default() -> Self {
        Self {
            probe: None,
            rank: Vec::new(),
            on_promote: Vec::new(),
            on_demote: Vec::new(),
            on_follow: Vec::new(),
            timeout: seconds::<30>(),
            demote_timeout: seconds::<5>(),
            rank_timeout: seconds::<2>(),
            grace: Duration::ZERO,
            advertise: None,
            state_file: None,
        }
    }
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Probe {
    #[serde(deserialize_with = "values::list")]
    pub run: Vec<String>,
    #[serde(default = "seconds::<1>", deserialize_with = "values::duration")]
    pub interval: Duration,
    #[serde(default = "count::<3>")]
    pub failures: NonZeroUsize,
    #[serde(default = "seconds::<2>", deserialize_with = "values::duration")]
    pub timeout: Duration,
}
