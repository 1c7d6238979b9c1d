//! Tells how far a subscription has come in terms of nsqd's own counters, so that one reading of
//! `/stats` can show that it has passed on all that nsqd has confirmed.
//!
//! An empty queue cannot show that: a message that is moving between nsqd's queues is in no depth.
//! But nsqd counts each before it confirms it. While a connection lasts, those counters run ahead of
//! the messages sent on it by what still waits and by a constant, the *offset*.

use std::time::Duration;

use tokio::time::Instant;

use super::recovery::SETTLING;
use super::snapshot::ChannelSnapshot;

/// Readings of empty queues give the first offset once they have agreed for [`SETTLING`], and another
/// after this long. It changes only if the queue is emptied, or another client takes a message.
const RESETTLING: Duration = Duration::from_millis(100);
/// Far more than can move between queues while nsqd reads its figures.
const MOVING: i64 = 256;

/// A number of deliveries, by the counter of the topic and by that of the channel. The first misses
/// an `MPUB` until all of it is queued, and the second a message that is on its way from the topic.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Position {
    by_topic: i64,
    by_channel: i64,
    /// The counters begin again with each start.
    nsqd_started_by: i64,
}

impl Position {
    /// Where a consumer is once it has had all that nsqd had confirmed before this reading.
    pub fn after(reading: &ChannelSnapshot) -> Self {
        let end = Self::counted_in(reading);
        let is_moving = reading.queued > reading.in_channel;
        // What is still in the topic can also be overtaken by deferred messages that come due.
        let margin = if is_moving { MOVING + reading.deferred as i64 } else { 0 };
        Self { by_channel: end.by_channel + margin, ..end }
    }

    pub fn has_reached(self, other: Self) -> bool {
        self.nsqd_started_by == other.nsqd_started_by
            && self.by_topic >= other.by_topic
            && self.by_channel >= other.by_channel
    }

    fn counted_in(reading: &ChannelSnapshot) -> Self {
        let in_topic = reading.queued - reading.in_channel;
        let counted = Self {
            by_topic: reading.topic_count as i64,
            by_channel: (reading.channel_count + in_topic) as i64,
            nsqd_started_by: reading.nsqd_started_by,
        };
        counted.plus(reading.returned as i64 - reading.deferred as i64)
    }

    fn plus(self, count: i64) -> Self {
        Self { by_topic: self.by_topic + count, by_channel: self.by_channel + count, ..self }
    }

    fn lower(self, other: Self) -> Self {
        let by_topic = self.by_topic.min(other.by_topic);
        Self { by_topic, by_channel: self.by_channel.min(other.by_channel), ..self }
    }
}

/// Finds the offset of one subscription, for as long as it stays connected.
#[derive(Default)]
pub struct Locator {
    /// On all of its links, also those that it has closed.
    arrived: u64,
    has_observed: bool,
    offset: Option<Position>,
    /// What the readings of empty queues have shown instead, and since when.
    candidate: Option<(Position, Instant)>,
    /// Stands in until there is an offset. It is too low, so it serves only a busy channel.
    estimate: Option<Position>,
    /// The earliest reading that showed a message which is yet to be passed on: when it was
    /// answered, and how many arrivals it accounts for.
    backlog: Option<(Instant, u64)>,
}

impl Locator {
    pub fn note_arrival(&mut self) {
        self.arrived += 1;
    }

    /// `received` is how many messages have come on the links that are still open.
    pub fn observe(&mut self, reading: &ChannelSnapshot, received: u64, now: Instant) {
        self.has_observed = true;
        if !reading.lists_me {
            return;
        }
        let shown = reading.sent_to_me + (self.arrived - received) + reading.queued;
        let seen = Position::counted_in(reading).plus(-(shown as i64));
        // A backlog that has shrunk may have been emptied.
        if self.backlog.is_none_or(|(_, count)| count <= self.arrived || count > shown) {
            self.backlog = Some((now, shown));
        }
        let estimate = seen.plus(-MOVING);
        self.estimate = Some(self.estimate.map_or(estimate, |it| it.lower(estimate)));
        let needed = if self.offset.is_some() { RESETTLING } else { SETTLING };
        match self.candidate.filter(|&(candidate, _)| candidate == seen) {
            _ if reading.queued > 0 || self.offset == Some(seen) => self.candidate = None,
            Some((_, since)) if now - since >= needed => {
                (self.offset, self.candidate) = (Some(seen), None)
            }
            Some(_) => {}
            None => self.candidate = Some((seen, now)),
        }
    }

    /// Whether another reading should follow soon.
    pub fn is_settling(&self) -> bool {
        self.candidate.is_some() || !self.has_observed
    }

    /// A time by which all but the latest `held_back` arrivals had been published, if they have come
    /// in the order of the queue.
    pub fn published_by(&self, held_back: usize) -> Option<Instant> {
        let (at, count) = self.backlog?;
        (self.arrived <= count + held_back as u64).then_some(at)
    }

    /// For when what arrives next need not be what was queued first.
    pub fn forget_backlog(&mut self) {
        self.backlog = None;
    }

    /// That of the last message that has arrived, but for the latest `held_back`.
    pub fn position(&self, held_back: usize) -> Option<Position> {
        let lowest = |it: Position| self.candidate.map_or(it, |(candidate, _)| it.lower(candidate));
        let offset = self.offset.map(lowest).or(self.estimate)?;
        Some(offset.plus(self.arrived as i64 - held_back as i64))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Of empty queues, on a topic that had 70 messages before it had this channel.
    fn reading(published: u64, sent_to_me: u64) -> ChannelSnapshot {
        let (topic_count, channel_count) = (70 + published, sent_to_me);
        ChannelSnapshot { topic_count, channel_count, sent_to_me, lists_me: true, ..<_>::default() }
    }

    fn settled(start: Instant) -> Locator {
        let mut locator = Locator::default();
        assert!(locator.is_settling());
        locator.observe(&reading(0, 0), 0, start);
        assert!(!has_all(&locator, &reading(0, 0)), "one reading may have missed a message");
        locator.observe(&reading(0, 0), 0, start + SETTLING);
        assert!(!locator.is_settling());
        locator
    }

    fn has_all(locator: &Locator, reading: &ChannelSnapshot) -> bool {
        locator.position(0).unwrap().has_reached(Position::after(reading))
    }

    #[test]
    fn a_message_that_is_in_no_queue_is_still_awaited() {
        let mut locator = settled(Instant::now());
        assert_eq!([0, 1].map(|n| has_all(&locator, &reading(n, 0))), [true, false]);
        locator.note_arrival();
        assert!(has_all(&locator, &reading(1, 1)));
        assert!(!locator.position(1).unwrap().has_reached(Position::after(&reading(1, 1))));
    }

    #[test]
    fn a_message_behind_an_uncounted_batch_is_still_awaited() {
        let mut locator = settled(Instant::now());
        locator.note_arrival();
        assert!(!has_all(&locator, &ChannelSnapshot { channel_count: 50, ..reading(1, 1) }));
    }

    #[test]
    fn a_deferred_message_is_not_awaited_and_one_that_has_timed_out_is() {
        let locator = settled(Instant::now());
        let deferred = ChannelSnapshot { deferred: 1, channel_count: 1, ..reading(1, 0) };
        let returned = ChannelSnapshot { returned: 1, ..reading(0, 0) };
        assert_eq!([deferred, returned].map(|it| has_all(&locator, &it)), [true, false]);
    }

    #[test]
    fn deferred_messages_that_come_due_do_not_stand_in_for_one_in_the_topic() {
        let mut locator = settled(Instant::now());
        let paused =
            ChannelSnapshot { deferred: 900, channel_count: 900, queued: 1, ..reading(901, 0) };
        (0..900).for_each(|_| locator.note_arrival());
        assert!(!has_all(&locator, &paused));
    }

    #[test]
    fn a_backlog_was_published_by_the_first_reading_that_shows_it() {
        let (mut locator, at) = (Locator::default(), Instant::now());
        let backlog = ChannelSnapshot { queued: 2, ..reading(2, 0) };
        [at, at + SETTLING].into_iter().for_each(|at| locator.observe(&backlog, 0, at));
        let published_by = [(); 3].map(|()| {
            locator.note_arrival();
            locator.published_by(0)
        });
        assert_eq!(published_by, [Some(at), Some(at), None]);
    }

    #[test]
    fn the_counters_of_a_restarted_nsqd_prove_nothing() {
        let restarted = ChannelSnapshot { nsqd_started_by: 1, topic_count: 1, ..reading(0, 0) };
        assert!(!has_all(&settled(Instant::now()), &restarted));
    }

    #[test]
    fn a_message_is_given_up_only_once_it_has_long_been_in_no_queue() {
        let start = Instant::now();
        let (mut locator, emptied) = (settled(start), reading(1, 0));
        let has_all = [SETTLING, 2 * SETTLING, SETTLING + RESETTLING].map(|after| {
            locator.observe(&emptied, 0, start + after);
            has_all(&locator, &emptied)
        });
        assert_eq!(has_all, [false, false, true]);
    }
}
