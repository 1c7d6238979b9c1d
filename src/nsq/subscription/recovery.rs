//! Decides when a subscription holds its whole backlog, so that sorting by ID restores the order.
//!
//! nsqd puts a dead client's messages behind everything else once they time out. So the new
//! consumer first *gathers*: it takes messages until `/stats` twice shows an empty queue. Then
//! it *verifies*: at `RDY 0`, two readings must show that it has received all that was sent, that
//! nothing else is in flight, and that nothing was requeued meanwhile. One reading is not enough,
//! as `/stats` is not an atomic snapshot.
//!
//! That proves that nothing is left which was published before the first of the empty readings.

use std::ops::Range;
use std::time::Duration;

use tokio::time::Instant;

use super::held::Held;
use super::links::Links;
use super::shelves::ShelfFault;
use super::snapshot::ChannelSnapshot;
use crate::nsq::MessageId;

/// nsqd drops a frozen client after two heartbeats, so one that stays for longer is alive.
const FOREIGN_CLIENT_PATIENCE: Duration = Duration::from_secs(5);
/// nsqd's default `--msg-timeout`, and the 5 s by which it can notice a timeout late.
const STRANDED_PATIENCE: Duration = Duration::from_secs(65);
/// A recovery that takes longer says what it is waiting for.
const EXPLAIN_AFTER: Duration = Duration::from_secs(2);
/// The pause between readings is this part of the time waited so far, within [`POLL_PAUSE`].
const POLL_PART: u32 = 20;
const POLL_PAUSE: Range<Duration> = Duration::from_millis(2)..Duration::from_millis(200);
/// Between the two empty readings, for a message that nsqd was moving from topic to channel.
pub const SETTLING: Duration = Duration::from_millis(5);

/// Why messages are passed on with no proof of their order.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Risk {
    #[error("the backlog is larger than the recovery window, and cannot be shelved: {0}")]
    WindowFull(String),
    #[error(
        "sorting the backlog takes more connections, and one failed ({error}); nor can it be shelved: {refusal}"
    )]
    TooFewLinks { error: String, refusal: String },
    #[error("another client, at {0}, consumes the same channel")]
    ForeignClient(String),
    #[error("another client's messages have not come back")]
    Stranded,
    #[error(transparent)]
    Shelf(ShelfFault),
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
    /// Every message up to this ID has been received.
    Whole(Option<MessageId>),
    GiveUp(Risk),
}

/// A subscription's own counts from *before* it asked for a reading. Later ones could include a new
/// message, which would hide a stranded one.
#[derive(Clone, Copy)]
pub struct OwnCounts {
    /// Can be too high: a late `FIN` also finishes a redelivery that is still on its way here.
    pub in_flight: usize,
    pub received: u64,
    pub highest: Option<MessageId>,
}

impl OwnCounts {
    pub fn new(held: &Held, links: &Links, highest: Option<MessageId>) -> Self {
        Self { in_flight: held.in_flight(), received: links.received(), highest }
    }
}

pub struct Recovery {
    pub started: Instant,
    wait: Wait,
    stranded_patience: Duration,
    /// At the latest reading.
    returned: Option<u64>,
    /// Whether the latest reading was the first to show an empty queue.
    was_empty: bool,
    /// The highest ID that had arrived before that reading.
    highest: Option<MessageId>,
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
            was_empty: false,
            highest: None,
            agreed: None,
            other_client_since: None,
            stranded_since: None,
        }
    }

    /// While verifying, `RDY` is 0 and no `FIN` may be sent, or the counts could not be compared.
    pub fn is_verifying(&self) -> bool {
        self.agreed.is_some()
    }

    /// The same recovery, back at gathering, for when a reading or a connection has failed.
    pub fn restarted(&self) -> Self {
        Self { returned: None, was_empty: false, agreed: None, ..*self }
    }

    /// Takes back a [`Verdict::Whole`], until two more readings agree.
    pub fn verify_again(&mut self) {
        self.verify(0);
    }

    /// How long to wait before the next reading.
    pub fn next_reading(&self, now: Instant) -> Duration {
        match self.is_verifying() {
            true => POLL_PAUSE.start,
            false if self.was_empty && self.wait == Wait::Backlog => SETTLING,
            false => ((now - self.started) / POLL_PART).clamp(POLL_PAUSE.start, POLL_PAUSE.end),
        }
    }

    /// What it is waiting for, once it has taken long.
    pub fn long_wait(&self, now: Instant) -> Option<Wait> {
        (now - self.started > EXPLAIN_AFTER).then_some(self.wait)
    }

    pub fn observe(&mut self, snapshot: &ChannelSnapshot, own: OwnCounts, now: Instant) -> Verdict {
        let verdict = self.judge(snapshot, own, now);
        self.was_empty = false;
        if let Verdict::Gather(wait) = verdict {
            (self.wait, self.was_empty, self.highest) = (wait, snapshot.queued == 0, own.highest);
        }
        verdict
    }

    fn judge(&mut self, snapshot: &ChannelSnapshot, own: OwnCounts, now: Instant) -> Verdict {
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
                _ if self.was_empty && snapshot.in_channel == 0 && none_returned => self.verify(0),
                1.. if snapshot.paused => Verdict::Gather(Wait::Paused),
                _ if self.wait != Wait::Stranded => Verdict::Gather(Wait::Backlog),
                _ => Verdict::Gather(self.wait),
            };
        };
        if !none_returned {
            self.stranded_since = None;
            Verdict::Gather(Wait::Backlog)
        } else if snapshot.my_rdy > 0
            || snapshot.my_in_flight > own.in_flight as i64
            || (snapshot.lists_me && snapshot.sent_to_me != own.received)
        {
            // nsqd has yet to read our commands, or we its last messages.
            self.verify(0)
        } else if snapshot.in_flight == own.in_flight {
            if agreed == 0 { self.verify(1) } else { Verdict::Whole(self.highest) }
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
                &ChannelSnapshot {
                    queued,
                    in_channel: queued,
                    in_flight,
                    returned,
                    ..Default::default()
                },
                OwnCounts { in_flight: 10, received: 10, highest: None },
                now,
            )
        };
        readings.iter().map(observe).skip(1).collect()
    }

    #[test]
    fn an_empty_queue_must_be_confirmed_twice() {
        assert_eq!(verdicts(0, &[(0, 10, 0); 4]), [Verify, Verify, Whole(None)]);
    }

    #[test]
    fn newer_messages_may_queue_while_verifying() {
        let readings = [(5, 5, 0), (0, 10, 0), (0, 10, 0), (3, 10, 0), (9, 10, 0)];
        assert_eq!(verdicts(0, &readings), [Gather(Wait::Backlog), Verify, Verify, Whole(None)]);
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
}
