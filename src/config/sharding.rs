//! Where the file asks for messages to go. A running cluster goes by its stored layout instead.

use std::collections::BTreeMap;
use std::num::NonZeroU32;

use serde::{Deserialize, Serialize};

use super::{Config, Nsqd};
use crate::key::{Rule, Selector, Shard};

/// What is published to the shard topics.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ShardFormat {
    /// Each body as it is.
    #[default]
    Plain,
    Packed,
}

/// The settings that make up a layout, with their defaults filled in.
pub struct Sharding {
    pub shard_count: NonZeroU32,
    pub key: Selector,
    pub topic_rules: BTreeMap<String, Rule>,
    /// With `{shard}` in place of the index.
    pub shard_topic: String,
    pub shard_channel: String,
    pub shard_format: ShardFormat,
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
            topic_rules: self.source.topic_rules.clone(),
            shard_topic: or_default(&shards.topic, "shard.{shard}"),
            shard_channel: shards.channel.clone().unwrap_or_else(|| "workers".to_owned()),
            shard_format: shards.format,
            dead_letter_topic: or_default(&self.dead_letter.topic, "dead"),
            homes: self.nsq.nsqd.clone(),
        })
    }

    /// For a member with no handler of its own. A program may bring one, whatever the file says.
    #[cfg(feature = "cli")]
    pub fn check_readable_shards(&self, origin: &str) -> Result<(), super::error::ConfigError> {
        let is_packed = self.shards.as_ref().is_some_and(|it| it.format == ShardFormat::Packed);
        if is_packed && self.handler.kind == super::HandlerKind::None {
            let problem = "is packed, which the outside consumers of handler.type: none cannot \
                           read; use plain, or handler.type: nsq";
            return Err(super::error::Fault::new("shards.format", problem).in_origin(origin));
        }
        Ok(())
    }
}

pub fn shard_topic(template: &str, shard: Shard) -> String {
    template.replace("{shard}", &shard.to_string())
}
