//! Settings and their validation.

mod deserializer;
mod error;
mod file;
mod handler;
mod in_code;
mod jobs;
mod leadership;
mod limits;
mod mismatch;
mod parse;
mod path;
mod reload;
#[cfg(feature = "cli")]
mod salvage;
mod sharding;
mod source;
#[cfg(test)]
mod tests;
mod tree;
mod validate;
mod values;
mod variables;
mod yaml;

use std::num::{NonZeroU32, NonZeroUsize};
use std::time::Duration;

use serde::Deserialize;

pub use self::file::ConfigFile;
pub use self::handler::{Batch, Handler, HandlerKind, OnExhausted};
pub use self::in_code::InCode;
pub use self::jobs::{Job, OnMissed};
pub use self::leadership::{Leadership, Probe};
pub use self::reload::Live;
#[cfg(feature = "cli")]
pub use self::salvage::{Need, Salvaged};
pub use self::sharding::{ShardFormat, Sharding, shard_topic};
pub use self::source::{OnMissingKey, Source, SourceOrder};
pub use self::validate::{MAX_MEMBERS, MAX_SHARDS};
pub use self::values::{Address, Nsqd, check_name};
use crate::sys::secret::{Secret, Tls};

/// A cluster that only runs jobs and hooks has no `shards`, and empty `nsq`, `source` and `handler`.
#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Config {
    pub cluster: String,
    pub etcd: Option<Etcd>,
    #[serde(default)]
    pub nsq: Nsq,
    #[serde(default)]
    pub source: Source,
    shards: Option<Shards>,
    #[serde(default)]
    dead_letter: DeadLetter,
    #[serde(default)]
    pub leader_consumes: LeaderConsumes,
    #[serde(default)]
    pub handler: Handler,
    #[serde(default)]
    pub window: Window,
    #[serde(default)]
    pub recovery: Recovery,
    #[serde(default = "seconds::<15>", deserialize_with = "values::duration")]
    pub drain_timeout: Duration,
    #[serde(default)]
    pub admin: Admin,
    #[serde(default)]
    pub log: Log,
    #[serde(default)]
    pub jobs: Vec<Job>,
    #[serde(default)]
    pub leadership: Leadership,
}

impl Config {
    pub fn source_channel(&self) -> String {
        self.source.channel.clone().unwrap_or_else(|| format!("{}.router", self.cluster))
    }

    /// Redriven dead letters come back through this topic, on the first home.
    pub fn redrive_topic(&self) -> String {
        format!("{}.redrive", self.cluster)
    }

    /// Holds a note on why each dead letter is one, since the letter itself stays unchanged.
    pub fn why_topic(&self) -> String {
        format!("{}.why", self.cluster)
    }

    /// With no `etcd` section this is the default, which still sets [`Self::msg_timeout`].
    pub fn lease_ttl(&self) -> Duration {
        self.etcd.as_ref().map_or_else(default_lease_ttl, |etcd| etcd.lease_ttl)
    }

    /// The lease TTL less 2 s, since nsqd goes on delivering to a frozen client for two heartbeats
    /// of 1 s. A dead member's last message is then back in the queue about when its lease ends.
    pub fn msg_timeout(&self) -> Duration {
        self.lease_ttl().saturating_sub(seconds::<2>()).max(seconds::<1>())
    }

    pub fn job(&self, name: &str) -> Option<&Job> {
        self.jobs.iter().find(|job| job.name == name)
    }
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Etcd {
    #[serde(deserialize_with = "values::list")]
    pub endpoints: Vec<Address>,
    #[serde(default = "default_lease_ttl", deserialize_with = "values::duration")]
    pub lease_ttl: Duration,
    pub tls: Option<Tls>,
    pub user: Option<String>,
    pub password: Option<Secret>,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Nsq {
    #[serde(deserialize_with = "values::list")]
    pub nsqd: Vec<Nsqd>,
    #[serde(default, deserialize_with = "values::list")]
    pub lookupd: Vec<Address>,
    pub tls: Option<Tls>,
    pub auth_secret: Option<Secret>,
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(deny_unknown_fields)]
struct Shards {
    count: NonZeroU32,
    topic: Option<String>,
    channel: Option<String>,
    #[serde(default)]
    format: ShardFormat,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(deny_unknown_fields)]
struct DeadLetter {
    topic: Option<String>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum LeaderConsumes {
    /// The leader takes shards only while no follower can.
    #[default]
    Auto,
    Always,
    Never,
}

/// What one member holds at most while messages flow.
#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Window {
    pub messages: NonZeroUsize,
    #[serde(deserialize_with = "values::size")]
    pub bytes: usize,
}

impl Default for Window {
    fn default() -> Self {
        Self { messages: count::<20_000>(), bytes: 64 << 20 }
    }
}

/// What one member may hold beyond its [`Window`], to restore the order of a backlog.
#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Recovery {
    pub messages: NonZeroUsize,
    #[serde(deserialize_with = "values::size")]
    pub bytes: usize,
}

impl Default for Recovery {
    fn default() -> Self {
        Self { messages: count::<150_000>(), bytes: 256 << 20 }
    }
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Admin {
    pub listen: Address,
    pub token: Option<Secret>,
}

impl Default for Admin {
    fn default() -> Self {
        Self { listen: Address::new("127.0.0.1", 4180), token: None }
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Log {
    pub level: LogLevel,
    pub format: LogFormat,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum LogLevel {
    Error,
    Warn,
    #[default]
    Info,
    Debug,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum LogFormat {
    #[default]
    Text,
    Json,
}

fn default_lease_ttl() -> Duration {
    seconds::<5>()
}

fn seconds<const N: u64>() -> Duration {
    Duration::from_secs(N)
}

fn millis<const N: u64>() -> Duration {
    Duration::from_millis(N)
}

fn count<const N: usize>() -> NonZeroUsize {
    const { NonZeroUsize::new(N).expect("defaults are above zero") }
}
