//! The layout, which a cluster stores and a reshard replaces.

use std::collections::{BTreeMap, BTreeSet};
use std::num::NonZeroU32;

use serde::{Deserialize, Serialize};

use super::{Epoch, is_zero};
use crate::config::{Config, MAX_SHARDS, Nsqd, ShardFormat, Sharding, shard_topic};
use crate::key::{Rule, Selector, Shard, TopicRules};

/// Everything that decides where a message goes.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Layout {
    pub generation: u64,
    pub shard_count: NonZeroU32,
    pub key: Selector,
    /// Of the source topics that are not JSON with `key`.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub topic_rules: BTreeMap<String, Rule>,
    pub shard_topic: String,
    pub shard_channel: String,
    #[serde(default, skip_serializing_if = "is_zero")]
    pub shard_format: ShardFormat,
    pub dead_letter_topic: String,
    pub homes: Vec<Nsqd>,
    /// Retired homes. What was published or dead-lettered there is read for as long as they answer.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub former_homes: Vec<Nsqd>,
    /// Above every epoch of earlier generations, so that a key's epoch rises when it changes shard.
    #[serde(default, skip_serializing_if = "is_zero")]
    pub min_epoch: Epoch,
}

impl Layout {
    /// The first generation of a cluster that starts with this file, if it has a stream.
    pub fn of_file(config: &Config) -> Option<Self> {
        let Sharding {
            shard_count,
            key,
            topic_rules,
            shard_topic,
            shard_channel,
            shard_format,
            dead_letter_topic,
            homes,
        } = config.sharding()?;
        Some(Self {
            generation: 1,
            shard_count,
            key,
            topic_rules,
            shard_topic,
            shard_channel,
            shard_format,
            dead_letter_topic,
            homes,
            former_homes: Vec::new(),
            min_epoch: Epoch::NONE,
        })
    }

    pub fn shards(&self) -> impl ExactSizeIterator<Item = Shard> + use<> {
        Shard::all(self.shard_count.get())
    }

    pub fn is_packed(&self) -> bool {
        self.shard_format == ShardFormat::Packed
    }

    pub fn rules(&self, config: &Config) -> TopicRules {
        TopicRules::new(&self.key, &self.topic_rules, &config.source.topics)
    }

    pub fn has(&self, shard: Shard) -> bool {
        shard.0 < self.shard_count.get()
    }

    pub fn topic(&self, shard: Shard) -> String {
        shard_topic(&self.shard_topic, shard)
    }

    /// The shard whose topic has this name, in this layout or one of another count.
    pub fn shard_named(&self, topic: &str) -> Option<Shard> {
        let rest = topic.strip_prefix(self.shard_topic.split_once("{shard}")?.0)?;
        let numbers = (1..=rest.len()).map_while(|digits| rest.get(..digits)?.parse().ok());
        numbers.take_while(|&it| it < MAX_SHARDS).map(Shard).find(|&it| self.topic(it) == topic)
    }

    pub fn home_index(&self, shard: Shard) -> usize {
        shard.index() % self.homes.len()
    }

    pub fn home(&self, shard: Shard) -> &Nsqd {
        &self.homes[self.home_index(shard)]
    }

    /// Whether the router publishes to `topic`. Reading it as a source would loop for ever.
    pub fn writes_to(&self, topic: &str) -> bool {
        topic == self.dead_letter_topic || self.shards().any(|shard| self.topic(shard) == topic)
    }

    /// Every shard's home and topic.
    pub fn places(&self) -> impl Iterator<Item = (&Nsqd, String)> {
        self.shards().map(|shard| (self.home(shard), self.topic(shard)))
    }

    /// The shard topics that live on `home`.
    pub fn topics_on(&self, home: &Nsqd) -> impl Iterator<Item = String> {
        self.places().filter(move |(at, _)| *at == home).map(|(_, topic)| topic)
    }

    /// The shard topics on `home`, each with the channel that its owner reads.
    pub fn channels_on(&self, home: &Nsqd) -> Vec<(String, String)> {
        self.topics_on(home).map(|topic| (topic, self.shard_channel.clone())).collect()
    }

    /// The next generation: `shard_count` shards, with the file's key rules, format and homes.
    pub fn resharded(&self, shard_count: NonZeroU32, file: &Self) -> Self {
        let known: BTreeSet<_> = self.homes.iter().chain(&self.former_homes).collect();
        Self {
            generation: self.generation + 1,
            shard_count,
            key: file.key.clone(),
            topic_rules: file.topic_rules.clone(),
            shard_format: file.shard_format,
            homes: file.homes.clone(),
            former_homes: known
                .into_iter()
                .filter(|it| !file.homes.contains(it))
                .cloned()
                .collect(),
            ..self.clone()
        }
    }

    /// The share of all keys that `next` puts on another shard or home.
    pub fn share_moved(&self, next: &Self) -> f64 {
        let (old, new) = (self.shard_count.get(), next.shard_count.get());
        // With the same keys, a hash's remainder by both counts decides. With others, nothing ties
        // the old shard to the new, and every pair is as likely.
        let has_same_keys = self.key == next.key && self.topic_rules == next.topic_rules;
        let pair = |n| if has_same_keys { (n % old, n % new) } else { (n / new, n % new) };
        let moves = |&(from, to): &(Shard, Shard)| from != to || self.home(from) != next.home(to);
        let pairs = (0..old * new).map(pair).map(|(from, to)| (Shard(from), Shard(to)));
        pairs.filter(moves).count() as f64 / f64::from(old * new)
    }

    /// Each setting in which `other` departs from this layout: its name, this value and the other.
    pub fn differences(&self, other: &Self) -> Vec<(String, String, String)> {
        let settings = |layout: &Self| {
            let homes =
                layout.homes.iter().map(|home| format!("{} (HTTP {})", home.tcp, home.http));
            [
                ("shards.count", layout.shard_count.to_string()),
                ("source.key", layout.key.to_string()),
                ("shards.topic", layout.shard_topic.clone()),
                ("shards.channel", layout.shard_channel.clone()),
                ("shards.format", format!("{:?}", layout.shard_format).to_lowercase()),
                ("dead_letter.topic", layout.dead_letter_topic.clone()),
                ("nsq.nsqd", homes.collect::<Vec<_>>().join(", ")),
            ]
        };
        let of_topic = |topic: &String| {
            let rule =
                |it: &Self| TopicRules::new(&it.key, &it.topic_rules, &[]).of(topic).to_string();
            (format!("the key of {topic}"), rule(self), rule(other))
        };
        let topics = BTreeSet::from_iter(self.topic_rules.keys().chain(other.topic_rules.keys()));
        std::iter::zip(settings(self), settings(other))
            .map(|((name, own), (_, other))| (name.to_owned(), own, other))
            .chain(topics.into_iter().map(of_topic))
            .filter(|(_, own, other)| own != other)
            .collect()
    }

    /// How `file` departs from this layout, as one phrase, if it does.
    pub fn disagreement(&self, file: &Self) -> Option<String> {
        let phrase = |(name, stored, asked)| format!("{name} is {stored}, not {asked}");
        let phrases: Vec<_> = self.differences(file).into_iter().map(phrase).collect();
        (!phrases.is_empty()).then(|| phrases.join("; "))
    }
}

#[cfg(test)]
mod tests {
    use crate::key::shard_of;
    use crate::testing::layout;

    #[test]
    fn a_shard_is_known_by_its_topic_beyond_the_count_too() {
        let layout = super::Layout { shard_topic: "s{shard}0".to_owned(), ..layout(2) };
        let shards =
            ["s00", "s170", "s010", "s17", "s20240", "t00"].map(|it| layout.shard_named(it));
        assert_eq!(shards.map(|it| it.map(|it| it.0)), [Some(0), Some(17), None, None, None, None]);
    }

    #[test]
    fn the_share_that_moves_agrees_with_real_keys() {
        for (from, to) in [(4, 7), (6, 12), (8, 2), (5, 5)] {
            let (from, to) = (layout(from), layout(to));
            let moves =
                |key: &String| shard_of(key, from.shard_count) != shard_of(key, to.shard_count);
            let seen =
                (0..20_000).map(|n| format!("key-{n}")).filter(moves).count() as f64 / 20_000.0;
            assert!((from.share_moved(&to) - seen).abs() < 0.02, "{seen}");
        }
    }
}
