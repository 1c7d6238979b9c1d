//! The `handler` section.

use std::num::NonZeroUsize;
use std::time::Duration;

use serde::Deserialize;

use super::{Address, Tls, count, millis, seconds, values};
use crate::key::Selector;

#[derive(Clone, Debug, PartialEq, Deserialize)]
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
    pub tls: Option<Tls>,
    #[serde(default, deserialize_with = "values::list")]
    pub run: Vec<String>,
    pub listen: Option<Address>,
    /// What `/lookup` gives consumers in place of `listen`.
    pub advertise: Option<Address>,
    /// The one channel that `nsq` consumers may use. Without it, the first to subscribe decides.
    pub channel: Option<String>,
    #[serde(default = "count::<64>")]
    pub concurrency: NonZeroUsize,
    pub batch: Option<Batch>,
    /// Messages a second, for the whole cluster.
    #[serde(default, deserialize_with = "values::rate")]
    pub rate: Option<f64>,
    /// Whether `exec` and `http` are told of each shard's grant and end.
    #[serde(default)]
    pub events: bool,
    /// The body's field that `http` sends as the `traceparent` header.
    pub traceparent: Option<Selector>,
    /// 0 retries for ever.
    #[serde(default)]
    pub max_attempts: u32,
    #[serde(default)]
    pub on_exhausted: OnExhausted,
    #[serde(default = "millis::<100>", deserialize_with = "values::duration")]
    pub backoff: Duration,
    #[serde(default = "seconds::<30>", deserialize_with = "values::duration")]
    pub max_backoff: Duration,
    #[serde(default = "seconds::<60>", deserialize_with = "values::duration")]
    pub timeout: Duration,
    /// How long the handler may be unavailable before the member gives up its shards.
    #[serde(default = "seconds::<10>", deserialize_with = "values::duration")]
    pub unavailable_after: Duration,
}

impl Default for Handler {
    /// `type: none`, for a file that has no `handler` section.
    fn default() -> Self {
        Self::deserialize(serde_json::json!({"type": "none"})).expect("the rest has defaults")
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Batch {
    pub messages: NonZeroUsize,
    /// Of the bodies.
    #[serde(deserialize_with = "values::size")]
    pub bytes: usize,
    /// How long one that is not full waits for more.
    #[serde(deserialize_with = "values::duration")]
    pub linger: Duration,
}

impl Default for Batch {
    fn default() -> Self {
        Self { messages: count::<200>(), bytes: 1 << 20, linger: millis::<20>() }
    }
}

/// What follows a message's last attempt.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum OnExhausted {
    #[default]
    DeadLetter,
    /// Its key waits for `keys retry`.
    Park,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum HandlerKind {
    Stdout,
    Discard,
    None,
    Http,
    Exec,
    Nsq,
}
