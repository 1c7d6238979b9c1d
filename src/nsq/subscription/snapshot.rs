//! What a subscription needs of one reading of `/stats`.

use crate::nsq::{ChannelStats, TopicStats};
use crate::records::Mark;

/// A channel, as the client called `me` sees it. nsqd reads these figures one after the other.
#[derive(Clone, Debug, Default)]
pub struct ChannelSnapshot {
    pub queued: u64,
    pub on_disk: bool,
    /// nsqd has restarted under this backlog, which puts what was in flight at its tail.
    pub older_than_nsqd: bool,
    pub paused: bool,
    pub in_flight: usize,
    /// Requeues and timeouts since nsqd started.
    pub returned: u64,
    pub other_client: Option<String>,
    pub lists_me: bool,
    pub my_in_flight: i64,
    pub my_rdy: i64,
    pub sent_to_me: u64,
}

impl ChannelSnapshot {
    pub fn new(topic: &TopicStats, channel: &str, me: &str) -> Self {
        let (queued, absent) = (topic.queued(channel), ChannelStats::default());
        let channel = topic.channel(channel).unwrap_or(&absent);
        let mine = || channel.clients.iter().filter(|client| client.client_id == me);
        let others = channel.clients.iter().filter(|client| client.client_id != me);
        Self {
            queued,
            on_disk: topic.backend_depth + channel.backend_depth > 0,
            older_than_nsqd: channel.depth > channel.message_count,
            paused: topic.paused || channel.paused,
            in_flight: channel.in_flight_count,
            returned: channel.requeue_count + channel.timeout_count,
            other_client: others.map(|client| client.remote_address.clone()).min(),
            lists_me: mine().next().is_some(),
            my_in_flight: mine().map(|client| client.in_flight_count.max(0)).sum(),
            my_rdy: mine().map(|client| client.ready_count).sum(),
            sent_to_me: mine().map(|client| client.message_count).sum(),
        }
    }

    /// `inherited` is how the channel's last consumer left it.
    pub fn start(&self, inherited: Mark) -> StartMode {
        let disturbed = match inherited {
            Mark::Clean => false,
            Mark::Dirty => true,
            Mark::Fresh => self.older_than_nsqd || (self.returned > 0 && self.queued > 0),
        };
        if disturbed || self.in_flight > 0 || self.other_client.is_some() {
            StartMode::Recover
        } else if self.on_disk {
            StartMode::RecoverIfMemoryQueue
        } else {
            StartMode::Pass
        }
    }
}

/// How a new subscription must begin.
#[derive(Debug, PartialEq, Eq)]
pub enum StartMode {
    Pass,
    Recover,
    /// There is a backlog on disk. With `--mem-queue-size=0` that is the only queue, and in order.
    RecoverIfMemoryQueue,
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_negative_depth_on_disk_is_a_backlog_even_if_memory_cancels_it_out() {
        let topic = r#"{"topic_name": "t", "depth": 0, "backend_depth": -3, "message_count": 0,
            "message_bytes": 0, "paused": false, "channels": null}"#;
        let topic: TopicStats = serde_json::from_str(topic).unwrap();
        assert_eq!((ChannelSnapshot::new(&topic, "c", "me").queued, topic.backlog("c")), (1, 1));
    }

    #[test]
    fn a_clean_start_recovers_only_from_what_nsqd_shows() {
        let backlog = ChannelSnapshot { queued: 5, returned: 3, ..ChannelSnapshot::default() };
        assert_eq!(backlog.start(Mark::Clean), StartMode::Pass);
        assert_eq!(backlog.start(Mark::Fresh), StartMode::Recover);
        let on_disk = ChannelSnapshot { on_disk: true, returned: 0, ..backlog.clone() };
        assert_eq!(on_disk.start(Mark::Clean), StartMode::RecoverIfMemoryQueue);
        let restarted = ChannelSnapshot { older_than_nsqd: true, ..on_disk };
        assert_eq!(restarted.start(Mark::Fresh), StartMode::Recover);
        assert_eq!(
            ChannelSnapshot { in_flight: 1, ..backlog }.start(Mark::Clean),
            StartMode::Recover
        );
    }
}
