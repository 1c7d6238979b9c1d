//! Settings and their validation.

mod parse;
#[cfg(test)]
mod tests;
mod validate;
mod values;

use std::num::{NonZeroU32, NonZeroUsize};
use std::time::Duration;

use serde::{Deserialize, Serialize};

pub use self::values::{Address, Nsqd, check_name};
use crate::key::{KeyPath, Shard};

#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Config {
    pub cluster: String,
    pub etcd: Option<Etcd>,
    pub nsq: Nsq,
    pub source: Source,
    pub shards: Shards,
    #[serde(default)]
    dead_letter: DeadLetter,
    #[serde(default)]
    pub leader_consumes: LeaderConsumes,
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

    /// nsqd delivers to a frozen client for two more heartbeats of 1 s, so with this timeout a
    /// dead member's last message is back in the queue about when its lease ends.
    pub fn msg_timeout(&self) -> Duration {
        self.lease_ttl().saturating_sub(seconds::<2>()).max(seconds::<1>())
    }

    /// The layout that this file asks for. A running cluster uses the stored one.
    pub fn layout(&self) -> Layout {
        let or_default = |name: &Option<String>, suffix: &str| {
            name.clone().unwrap_or_else(|| format!("{}.{suffix}", self.cluster))
        };
        Layout {
            generation: 1,
            shard_count: self.shards.count,
            key: self.source.key.clone(),
            shard_topic: or_default(&self.shards.topic, "shard.{shard}"),
            shard_channel: self.shards.channel.clone().unwrap_or_else(|| "workers".to_owned()),
            dead_letter_topic: or_default(&self.dead_letter.topic, "dead"),
            homes: self.nsq.nsqd.clone(),
        }
    }
}

/// Everything that decides where a message goes.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Layout {
    pub generation: u64,
    pub shard_count: NonZeroU32,
    pub key: KeyPath,
    shard_topic: String,
    pub shard_channel: String,
    pub dead_letter_topic: String,
    pub homes: Vec<Nsqd>,
}

impl Layout {
    pub fn shards(&self) -> std::ops::Range<Shard> {
        0..self.shard_count.get()
    }

    pub fn topic(&self, shard: Shard) -> String {
        self.shard_topic.replace("{shard}", &shard.to_string())
    }

    pub fn home_index(&self, shard: Shard) -> usize {
        shard as usize % self.homes.len()
    }

    pub fn home(&self, shard: Shard) -> &Nsqd {
        &self.homes[self.home_index(shard)]
    }

    /// Whether the router publishes to `topic`. Reading it as a source would loop for ever.
    pub fn writes_to(&self, topic: &str) -> bool {
        topic == self.dead_letter_topic || self.shards().any(|shard| self.topic(shard) == topic)
    }

    /// Each setting in which `file` departs from this layout, as a phrase.
    pub fn differences(&self, file: &Self) -> Vec<String> {
        let settings = |layout: &Self| {
            let homes =
                layout.homes.iter().map(|home| format!("{} (HTTP {})", home.tcp, home.http));
            [
                ("shards.count", layout.shard_count.to_string()),
                ("source.key", layout.key.to_string()),
                ("shards.topic", layout.shard_topic.clone()),
                ("shards.channel", layout.shard_channel.clone()),
                ("dead_letter.topic", layout.dead_letter_topic.clone()),
                ("nsq.nsqd", homes.collect::<Vec<_>>().join(", ")),
            ]
        };
        std::iter::zip(settings(self), settings(file))
            .filter(|(stored, asked)| stored != asked)
            .map(|((name, stored), (_, asked))| format!("{name} is {stored}, not {asked}"))
            .collect()
    }
}

#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Etcd {
    #[serde(deserialize_with = "values::list")]
    pub endpoints: Vec<Address>,
    #[serde(default = "default_lease_ttl", deserialize_with = "values::duration")]
    pub lease_ttl: Duration,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Nsq {
    #[serde(deserialize_with = "values::list")]
    pub nsqd: Vec<Nsqd>,
    #[serde(default, deserialize_with = "values::list")]
    pub lookupd: Vec<Address>,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Source {
    #[serde(deserialize_with = "values::list")]
    pub topics: Vec<String>,
    channel: Option<String>,
    #[serde(default)]
    key: KeyPath,
    #[serde(default)]
    pub on_missing_key: OnMissingKey,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(variant_identifier, rename_all = "snake_case")]
pub enum OnMissingKey {
    #[default]
    DeadLetter,
    Skip,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Shards {
    #[serde(deserialize_with = "values::count")]
    count: NonZeroU32,
    topic: Option<String>,
    channel: Option<String>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(deny_unknown_fields)]
struct DeadLetter {
    topic: Option<String>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(variant_identifier, rename_all = "snake_case")]
pub enum LeaderConsumes {
    /// Only while no follower can.
    #[default]
    Auto,
    Always,
    Never,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Handler {
    #[serde(rename = "type")]
    pub kind: HandlerKind,
    #[serde(default, deserialize_with = "values::url")]
    pub url: Option<reqwest::Url>,
    #[serde(default, deserialize_with = "values::url")]
    pub health_url: Option<reqwest::Url>,
    #[serde(default, deserialize_with = "values::headers")]
    pub headers: reqwest::header::HeaderMap,
    #[serde(default, deserialize_with = "values::list")]
    pub run: Vec<String>,
    pub listen: Option<Address>,
    /// What `/lookup` gives consumers in place of `listen`.
    pub advertise: Option<Address>,
    #[serde(default = "default_concurrency", deserialize_with = "values::count")]
    pub concurrency: NonZeroUsize,
    /// 0 retries for ever.
    #[serde(default, deserialize_with = "values::count_or_zero")]
    pub max_attempts: u32,
    #[serde(default = "default_backoff", deserialize_with = "values::duration")]
    pub backoff: Duration,
    #[serde(default = "seconds::<30>", deserialize_with = "values::duration")]
    pub max_backoff: Duration,
    #[serde(default = "seconds::<60>", deserialize_with = "values::duration")]
    pub timeout: Duration,
    /// How long the handler may be unavailable before the member gives up its shards.
    #[serde(default = "seconds::<10>", deserialize_with = "values::duration")]
    pub unavailable_after: Duration,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(variant_identifier, rename_all = "snake_case")]
pub enum HandlerKind {
    Stdout,
    Discard,
    None,
    Http,
    Exec,
    Nsq,
}

/// What one member holds at most while messages flow.
#[derive(Clone, Copy, Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Window {
    #[serde(deserialize_with = "values::count")]
    pub messages: NonZeroUsize,
    #[serde(deserialize_with = "values::size")]
    pub bytes: usize,
}

impl Default for Window {
    fn default() -> Self {
        Self { messages: nonzero(20_000), bytes: 64 << 20 }
    }
}

/// What one member may hold beyond its [`Window`], to restore the order of a backlog.
#[derive(Clone, Copy, Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Recovery {
    #[serde(deserialize_with = "values::count")]
    pub messages: NonZeroUsize,
    #[serde(deserialize_with = "values::size")]
    pub bytes: usize,
}

impl Default for Recovery {
    fn default() -> Self {
        Self { messages: nonzero(150_000), bytes: 256 << 20 }
    }
}

#[derive(Clone, Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Admin {
    pub listen: Address,
}

impl Default for Admin {
    fn default() -> Self {
        Self { listen: Address { host: "127.0.0.1".to_owned(), port: 4180 } }
    }
}

#[derive(Clone, Copy, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Log {
    pub level: LogLevel,
    pub format: LogFormat,
}

#[derive(Clone, Copy, Debug, Default, Deserialize)]
#[serde(variant_identifier, rename_all = "snake_case")]
pub enum LogLevel {
    Error,
    Warn,
    #[default]
    Info,
    Debug,
}

#[derive(Clone, Copy, Debug, Default, Deserialize)]
#[serde(variant_identifier, rename_all = "snake_case")]
pub enum LogFormat {
    #[default]
    Text,
    Json,
}

fn default_lease_ttl() -> Duration {
    seconds::<5>()
}

fn default_backoff() -> Duration {
    Duration::from_millis(100)
}

fn default_concurrency() -> NonZeroUsize {
    nonzero(64)
}

fn seconds<const N: u64>() -> Duration {
    Duration::from_secs(N)
}

fn nonzero(count: usize) -> NonZeroUsize {
    count.try_into().expect("defaults are above zero")
}
