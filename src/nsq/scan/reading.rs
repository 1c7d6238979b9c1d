//! What one `/stats` answer says to a scanner.

use crate::nsq::{ClientStats, TopicStats};

#[derive(Clone, Debug, Default)]
pub struct Reading {
    pub in_topic: u64,
    pub in_memory: u64,
    pub on_disk: u64,
    pub in_flight: u64,
    pub deferred: u64,
    /// These three count from nsqd's start.
    pub arrivals: u64,
    pub requeues: u64,
    pub timeouts: u64,
    pub topic_paused: bool,
    pub channel_paused: bool,
    pub my_rdy: i64,
    pub my_in_flight: i64,
    pub sent_to_me: u64,
    pub other_client: Option<String>,
    /// Unlike a scanner that has subscribed only to step back.
    pub other_client_takes: bool,
}

impl Reading {
    pub fn new(topic: &TopicStats, channel: &str, client_id: &str) -> Self {
        let channel = topic.channel(channel).cloned().unwrap_or_default();
        let (mine, others): (Vec<&ClientStats>, Vec<_>) =
            channel.clients.iter().partition(|it| it.client_id == client_id);
        Self {
            in_topic: topic.depth.max(topic.backend_depth),
            in_memory: channel.depth.saturating_sub(channel.backend_depth),
            on_disk: channel.backend_depth,
            in_flight: channel.in_flight_count as u64,
            deferred: channel.deferred_count,
            arrivals: channel.message_count,
            requeues: channel.requeue_count,
            timeouts: channel.timeout_count,
            topic_paused: topic.paused,
            channel_paused: channel.paused,
            my_rdy: mine.iter().map(|it| it.ready_count).sum(),
            my_in_flight: mine.iter().map(|it| it.in_flight_count).sum(),
            sent_to_me: mine.iter().map(|it| it.message_count).sum(),
            other_client: others.first().map(|it| it.remote_address.clone()),
            other_client_takes: others.iter().any(|it| it.ready_count > 0),
        }
    }

    pub fn queued(&self) -> u64 {
        self.in_memory + self.on_disk
    }
}
