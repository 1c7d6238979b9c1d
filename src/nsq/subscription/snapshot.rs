//! What a subscription needs of one reading of `/stats`.

use super::spill::has_room;
use crate::nsq::{ChannelStats, TopicStats};
use crate::records::Mark;

/// A channel, as the client called `me` sees it. nsqd reads these figures one after the other.
#[derive(Clone, Debug, Default)]
pub struct ChannelSnapshot {
    /// In the queues of the topic and the channel.
    pub queued: u64,
    pub in_channel: u64,
    pub deferred: u64,
    /// What the topic and the channel have each been given since nsqd started.
    pub topic_count: u64,
    pub channel_count: u64,
    pub on_disk: bool,
    /// nsqd has restarted under this backlog, which puts what was in flight at its tail.
    pub older_than_nsqd: bool,
    pub nsqd_started_by: i64,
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
            in_channel: channel.depth.max(channel.backend_depth),
            deferred: channel.deferred_count,
            topic_count: topic.message_count,
            channel_count: channel.message_count,
            on_disk: topic.backend_depth + channel.backend_depth > 0,
            older_than_nsqd: channel.depth > channel.message_count,
            nsqd_started_by: topic.nsqd_started_by,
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

    /// Whether an earlier consumer may have left the backlog in another order than its depth
    /// shows. `inherited` is how that consumer left the channel.
    pub fn is_disturbed(&self, inherited: Mark, mem_queue_size: usize) -> bool {
        let by_mark = match inherited {
            Mark::Clean => false,
            Mark::Dirty => true,
            Mark::Fresh => {
                let may_have_spilled = !has_room(mem_queue_size as u64, self.channel_count);
                self.older_than_nsqd || (self.queued > 0 && (self.returned > 0 || may_have_spilled))
            }
        };
        by_mark || self.in_flight > 0 || self.other_client.is_some()
    }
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
    fn with_no_mark_on_record_the_counters_of_nsqd_decide() {
        let backlog = ChannelSnapshot { queued: 5, ..ChannelSnapshot::default() };
        let is_disturbed =
            |it: ChannelSnapshot| [Mark::Clean, Mark::Fresh].map(|mark| it.is_disturbed(mark, 100));
        assert_eq!(is_disturbed(backlog.clone()), [false, false]);
        assert_eq!(is_disturbed(ChannelSnapshot { returned: 3, ..backlog.clone() }), [false, true]);
        assert_eq!(
            is_disturbed(ChannelSnapshot { older_than_nsqd: true, ..backlog.clone() }),
            [false, true]
        );
        assert_eq!(
            is_disturbed(ChannelSnapshot { channel_count: 200, ..backlog.clone() }),
            [false, true]
        );
        assert_eq!(is_disturbed(ChannelSnapshot { in_flight: 1, ..backlog }), [true, true]);
    }
}
