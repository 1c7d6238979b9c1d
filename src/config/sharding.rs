//! Where the file asks for messages to go. A running cluster goes by its stored layout instead.

use std::num::NonZeroU32;

use super::{Config, Nsqd};
use crate::key::{KeyPath, Shard};

/// The settings that make up a layout, with their defaults filled in.
pub struct Sharding {
    pub shard_count: NonZeroU32,
    pub key: KeyPath,
    /// With `{shard}` in place of the index.
    pub shard_topic: String,
    pub shard_channel: String,
    pub dead_letter_topic: String,
    pub homes: Vec<Nsqd>,
}

impl Config {
    /// `None` if the file has no stream.
    pub fn sharding(&self) -> Option<Sharding> {
        let shards = self.shards.as_ref()?;
        let or_default = |name: &Option<String>, suffix: &str| {
            name.clone().unwrap_or_else(|| format!("{}.{suffix}", self.cluster))
        };
        Some(Sharding {
            shard_count: shards.count,
            key: self.source.key.clone(),
            shard_topic: or_default(&shards.topic, "shard.{shard}"),
            shard_channel: shards.channel.clone().unwrap_or_else(|| "workers".to_owned()),
            dead_letter_topic: or_default(&self.dead_letter.topic, "dead"),
            homes: self.nsq.nsqd.clone(),
        })
    }
}

pub fn shard_topic(template: &str, shard: Shard) -> String {
    template.replace("{shard}", &shard.to_string())
}
