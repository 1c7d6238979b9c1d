//! What nsqd and nsqlookupd report over HTTP.

use std::collections::HashMap;

use foldhash::fast::RandomState;
use serde::Deserialize;

use crate::config::Nsqd;

#[derive(Default, Deserialize)]
pub struct Stats {
    /// `OK`, or why its latest write to disk failed.
    #[serde(default)]
    pub health: String,
    /// In Unix seconds, rounded down.
    #[serde(default)]
    pub start_time: i64,
    #[serde(deserialize_with = "or_empty")]
    pub topics: Vec<TopicStats>,
}

#[derive(Clone, Debug, Default, Deserialize)]
pub struct TopicStats {
    pub topic_name: String,
    #[serde(deserialize_with = "read_depth")]
    pub depth: u64,
    #[serde(deserialize_with = "read_depth")]
    pub backend_depth: u64,
    pub message_count: u64,
    /// Before nsqd 1.2.0 there is none, and no `client_count`.
    #[serde(default)]
    pub message_bytes: u64,
    pub paused: bool,
    #[serde(deserialize_with = "or_empty")]
    pub channels: Vec<ChannelStats>,
    /// A message from this time on, in Unix nanoseconds, is not from before a restart of nsqd.
    #[serde(skip)]
    pub nsqd_started_by: i64,
}

#[derive(Clone, Debug, Default, Deserialize)]
pub struct ChannelStats {
    pub channel_name: String,
    #[serde(deserialize_with = "read_depth")]
    pub depth: u64,
    #[serde(deserialize_with = "read_depth")]
    pub backend_depth: u64,
    pub in_flight_count: usize,
    pub deferred_count: u64,
    pub message_count: u64,
    pub requeue_count: u64,
    pub timeout_count: u64,
    #[serde(default)]
    pub client_count: usize,
    pub paused: bool,
    #[serde(deserialize_with = "or_empty")]
    pub clients: Vec<ClientStats>,
}

#[derive(Clone, Debug, Default, Deserialize)]
pub struct ClientStats {
    pub client_id: String,
    pub remote_address: String,
    pub user_agent: String,
    pub ready_count: i64,
    pub in_flight_count: i64,
    /// Sent on this connection so far, redeliveries included.
    pub message_count: u64,
}

pub type TopicsByName = HashMap<String, TopicStats, RandomState>;

pub fn by_name(topics: Vec<TopicStats>) -> TopicsByName {
    topics.into_iter().map(|topic| (topic.topic_name.clone(), topic)).collect()
}

/// What an nsqd says of itself.
#[derive(PartialEq, Deserialize)]
pub struct Info {
    pub version: String,
    pub broadcast_address: String,
    /// When its process started, in Unix seconds.
    pub start_time: i64,
    hostname: String,
    tcp_port: i32,
}

/// What a lookupd knows of a topic.
#[derive(Default)]
pub struct Lookup {
    pub nsqds: Vec<Nsqd>,
    /// Those whose broadcast address is not a host, and so can be neither dialled nor stored.
    pub misnamed: Vec<Nsqd>,
    pub channels: Vec<String>,
}

impl Stats {
    /// In Unix nanoseconds, rounded up.
    pub(super) fn started_by(&self) -> i64 {
        self.start_time.saturating_add(1).saturating_mul(1_000_000_000)
    }
}

impl Info {
    /// Before 1.2.1, `--mem-queue-size=0` is not one queue, and before 1.2.0 `/stats` lacks counts
    /// that the proof of order needs.
    pub fn too_old(&self) -> Option<String> {
        let numbers = self.version.split(['.', '-']).map_while(|it| it.parse::<u32>().ok());
        let numbers = Vec::from_iter(numbers.take(3));
        (numbers.len() == 3 && numbers[..] < [1, 2, 1][..]).then(|| {
            format!("is version {}, and order is not guaranteed before 1.2.1", self.version)
        })
    }
}

impl TopicStats {
    pub fn exists(&self) -> bool {
        !self.topic_name.is_empty()
    }

    pub fn channel(&self, name: &str) -> Option<&ChannelStats> {
        self.channels.iter().find(|channel| channel.channel_name == name)
    }

    /// Everything that the consumers of `channel` have yet to finish.
    pub fn backlog(&self, channel: &str) -> u64 {
        self.due(channel) + self.channel(channel).map_or(0, |it| it.deferred_count)
    }

    /// The backlog, without the deferred messages, which no consumer could take yet.
    pub fn due(&self, channel: &str) -> u64 {
        self.queued(channel) + self.channel(channel).map_or(0, |it| it.in_flight_count as u64)
    }

    /// What waits in the queues of the topic and of `channel`. A depth is the sum of memory and
    /// disk, so it can be 0 while a negative depth on disk shows that messages are left.
    pub fn queued(&self, channel: &str) -> u64 {
        let in_channel = self.channel(channel).map_or(0, |it| it.depth.max(it.backend_depth));
        self.depth.max(self.backend_depth) + in_channel
    }

    /// The channel that is furthest behind.
    pub fn slowest_channel(&self) -> Option<&str> {
        self.channels
            .iter()
            .map(|it| it.channel_name.as_str())
            .max_by_key(|name| self.backlog(name))
    }

    /// What deleting the topic would take from the channel that is furthest behind.
    pub fn worst_backlog(&self) -> u64 {
        self.backlog(self.slowest_channel().unwrap_or_default())
    }
}

/// A crash leaves a disk queue's depth too low until the queue has been read to its end. So a
/// negative one means that some messages are left, and counts as one.
pub fn depth(reported: i64) -> u64 {
    reported.try_into().unwrap_or(1)
}

fn read_depth<'de, D: serde::Deserializer<'de>>(input: D) -> Result<u64, D::Error> {
    i64::deserialize(input).map(depth)
}

/// Go writes an empty list as `null`.
pub(super) fn or_empty<'de, D: serde::Deserializer<'de>, T: Deserialize<'de>>(
    input: D,
) -> Result<Vec<T>, D::Error> {
    Option::deserialize(input).map(Option::unwrap_or_default)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_stats_of_nsqd_1_1_are_read_so_that_its_version_can_be_named() {
        let topic = r#"{"topic_name": "t", "depth": 1, "backend_depth": 0, "message_count": 3,
            "paused": false, "channels": [{"channel_name": "c", "depth": 2, "backend_depth": 0,
            "in_flight_count": 0, "deferred_count": 0, "message_count": 2, "requeue_count": 0,
            "timeout_count": 0, "clients": [], "paused": false}]}"#;
        assert_eq!(serde_json::from_str::<TopicStats>(topic).unwrap().backlog("c"), 3);
    }

    #[test]
    fn the_oldest_version_that_works_is_1_2_1() {
        let is_too_old = |version: &str| {
            let (broadcast_address, hostname, start_time, tcp_port) = Default::default();
            let version = version.to_owned();
            Info { version, broadcast_address, start_time, hostname, tcp_port }.too_old().is_some()
        };
        assert_eq!(["0.3.8", "1.0.0-compat", "1.1.0", "1.2.0"].map(is_too_old), [true; 4]);
        assert_eq!(
            ["1.2.1", "1.3.0-alpha", "1.10.0", "2.0.0", "a fork"].map(is_too_old),
            [false; 5]
        );
    }
}
