//! Decides when a subscription holds its whole backlog, so that sorting by ID restores the order.
//!
//! nsqd puts a dead client's messages behind everything else once they time out. So the new
//! consumer first *gathers*: it takes messages in flight until `/stats` shows an empty queue. Then
//! it *verifies*: at `RDY 0`, two readings must show nothing in flight but what it holds, and
//! nothing requeued meanwhile. One reading is not enough, as `/stats` is not an atomic snapshot.

use std::time::Duration;

use tokio::time::Instant;

use crate::nsq::{ChannelStats, TopicStats};
use crate::records::Mark;

/// nsqd drops a frozen client after two heartbeats, so one that stays for longer is alive.
const FOREIGN_CLIENT_PATIENCE: Duration = Duration::from_secs(5);
/// nsqd's default `--msg-timeout`, and the 5 s by which it can notice a timeout late.
const STRANDED_PATIENCE: Duration = Duration::from_secs(65);

/// What one reading of `/stats` says about a channel, to the client called `me`.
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
    pub my_in_flight: i64,
    pub my_rdy: i64,
}

impl ChannelSnapshot {
    pub fn new(topic: &TopicStats, channel: &str, me: &str) -> Self {
        let absent = ChannelStats::default();
        let channel = topic.channel(channel).unwrap_or(&absent);
        let mine = || channel.clients.iter().filter(|client| client.client_id == me);
        let others = channel.clients.iter().filter(|client| client.client_id != me);
        Self {
            queued: topic.depth + channel.depth,
            on_disk: topic.backend_depth + channel.backend_depth > 0,
            older_than_nsqd: channel.depth > channel.message_count,
            paused: topic.paused || channel.paused,
            in_flight: channel.in_flight_count,
            returned: channel.requeue_count + channel.timeout_count,
            other_client: others.map(|client| client.remote_address.clone()).min(),
            my_in_flight: mine().map(|client| client.in_flight_count.max(0)).sum(),
            my_rdy: mine().map(|client| client.ready_count).sum(),
        }
    }

    /// Whether a subscription that starts here must recover. With `--mem-queue-size=0` the disk is
    /// the only queue, and nothing has spilled.
    pub fn calls_for_recovery(&self, start: Mark, has_memory_queue: bool) -> bool {
        let disturbed = match start {
            Mark::Clean => false,
            Mark::Dirty => true,
            Mark::Fresh => self.older_than_nsqd || (self.returned > 0 && self.queued > 0),
        };
        let spilled = self.on_disk && has_memory_queue;
        disturbed || spilled || self.in_flight > 0 || self.other_client.is_some()
    }
}

/// Why messages are passed on with no proof of their order.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Risk {
    #[error("the backlog is larger than the recovery window")]
    WindowFull,
    #[error("another client, at {0}, consumes the same channel")]
    ForeignClient(String),
    #[error("another client's messages have not come back")]
    Stranded,
}

impl Risk {
    pub fn label(&self) -> &'static str {
        match self {
            Self::WindowFull => "window_full",
            Self::ForeignClient(_) => "foreign_client",
            Self::Stranded => "stranded",
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Wait {
    #[error("taking the backlog to sort it")]
    Backlog,
    #[error("the topic or channel is paused in nsqd")]
    Paused,
    #[error("waiting for another client to leave the channel")]
    OtherClient,
    #[error("waiting for messages that an earlier client left in flight to time out")]
    Stranded,
}

#[derive(Debug, PartialEq, Eq)]
pub enum Verdict {
    Gather(Wait),
    Verify,
    Whole,
    GiveUp(Risk),
}

pub struct Recovery {
    pub started: Instant,
    pub wait: Wait,
    stranded_patience: Duration,
    returned: Option<u64>,
    /// How many readings have agreed so far. `None` while gathering.
    agreed: Option<u8>,
    other_client_since: Option<Instant>,
    stranded_since: Option<Instant>,
}

impl Recovery {
    pub fn new(msg_timeout: Duration, now: Instant) -> Self {
        Self {
            started: now,
            wait: Wait::Backlog,
            stranded_patience: STRANDED_PATIENCE + msg_timeout,
            returned: None,
            agreed: None,
            other_client_since: None,
            stranded_since: None,
        }
    }

    /// While verifying, `RDY` is 0 and no `FIN` may be sent, or the counts could not be compared.
    pub fn is_verifying(&self) -> bool {
        self.agreed.is_some()
    }

    /// Goes back to gathering, for when a reading or a connection has failed.
    pub fn interrupt(&mut self) {
        (self.returned, self.agreed) = (None, None);
    }

    /// `held` is what this subscription had in flight *before* it asked for `snapshot`. A later count
    /// could include a new message, which would hide a stranded one.
    pub fn observe(&mut self, snapshot: &ChannelSnapshot, held: usize, now: Instant) -> Verdict {
        let verdict = self.judge(snapshot, held, now);
        if let Verdict::Gather(wait) = verdict {
            self.wait = wait;
        }
        verdict
    }

    fn judge(&mut self, snapshot: &ChannelSnapshot, held: usize, now: Instant) -> Verdict {
        let none_returned = self.returned.replace(snapshot.returned) == Some(snapshot.returned);
        let agreed = self.agreed.take();

        if let Some(address) = &snapshot.other_client {
            if now - *self.other_client_since.get_or_insert(now) > FOREIGN_CLIENT_PATIENCE {
                return Verdict::GiveUp(Risk::ForeignClient(address.clone()));
            }
            return Verdict::Gather(Wait::OtherClient);
        }
        self.other_client_since = None;

        let Some(agreed) = agreed else {
            return match snapshot.queued {
                0 if none_returned => self.verify(0),
                1.. if snapshot.paused => Verdict::Gather(Wait::Paused),
                _ => Verdict::Gather(self.wait),
            };
        };
        if !none_returned {
            self.stranded_since = None;
            Verdict::Gather(Wait::Backlog)
        } else if snapshot.my_rdy > 0 || snapshot.my_in_flight > held as i64 {
            // nsqd has yet to read our commands, or we its last messages.
            self.verify(0)
        } else if snapshot.in_flight == held {
            if agreed == 0 { self.verify(1) } else { Verdict::Whole }
        } else if now - *self.stranded_since.get_or_insert(now) > self.stranded_patience {
            Verdict::GiveUp(Risk::Stranded)
        } else {
            Verdict::Gather(Wait::Stranded)
        }
    }

    fn verify(&mut self, agreed: u8) -> Verdict {
        self.agreed = Some(agreed);
        Verdict::Verify
    }
}

#[cfg(test)]
mod tests {
    use super::Verdict::*;
    use super::*;

    /// Feeds readings of (queued, in flight, returned), `gap` seconds apart, to a holder of 10.
    fn verdicts(gap: u64, readings: &[(u64, usize, u64)]) -> Vec<Verdict> {
        let mut now = Instant::now();
        let mut recovery = Recovery::new(Duration::from_secs(1), now);
        let observe = |&(queued, in_flight, returned): &_| {
            now += Duration::from_secs(gap);
            recovery.observe(
                &ChannelSnapshot { queued, in_flight, returned, ..ChannelSnapshot::default() },
                10,
                now,
            )
        };
        readings.iter().map(observe).skip(1).collect()
    }

    #[test]
    fn an_empty_queue_must_be_confirmed_twice() {
        assert_eq!(verdicts(0, &[(0, 10, 0); 4]), [Verify, Verify, Whole]);
    }

    #[test]
    fn newer_messages_may_queue_while_verifying() {
        let readings = [(5, 5, 0), (0, 10, 0), (3, 10, 0), (9, 10, 0)];
        assert_eq!(verdicts(0, &readings), [Verify, Verify, Whole]);
    }

    #[test]
    fn a_message_that_times_out_while_verifying_restarts_the_gathering() {
        let readings = [(0, 11, 0), (0, 11, 0), (0, 10, 0), (1, 10, 1)];
        assert_eq!(verdicts(0, &readings), [Verify, Verify, Gather(Wait::Backlog)]);
    }

    #[test]
    fn stranded_messages_are_awaited_but_not_for_ever() {
        let expected = [Verify, Gather(Wait::Stranded), Verify, GiveUp(Risk::Stranded)];
        assert_eq!(verdicts(40, &[(0, 11, 0); 5]), expected);
    }

    #[test]
    fn a_clean_start_recovers_only_from_what_nsqd_shows() {
        let backlog = ChannelSnapshot { queued: 5, returned: 3, ..ChannelSnapshot::default() };
        assert!(!backlog.calls_for_recovery(Mark::Clean, true));
        assert!(backlog.calls_for_recovery(Mark::Fresh, true));
        let restarted =
            ChannelSnapshot { queued: 5, older_than_nsqd: true, ..ChannelSnapshot::default() };
        assert!(restarted.calls_for_recovery(Mark::Fresh, false));
        let on_disk = ChannelSnapshot { on_disk: true, ..backlog.clone() };
        assert!(on_disk.calls_for_recovery(Mark::Clean, true));
        assert!(!on_disk.calls_for_recovery(Mark::Clean, false));
        assert!(ChannelSnapshot { in_flight: 1, ..backlog }.calls_for_recovery(Mark::Clean, true));
    }
}
