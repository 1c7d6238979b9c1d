//! Proves that nsqd has not spilled to disk, so that messages may be passed on as they come.
//!
//! nsqd keeps order until a memory queue is full. Two readings of `/stats` are *clear* if too little
//! was published between them to fill one. That vouches for all that arrived before the second.
//!
//! Most messages need not wait for that. At the first spill a whole memory queue is waiting. A
//! message that overtakes must follow a part of it, unvouched, and skip the older ones in the rest.
//! Those are about half at the least, since the topic's own disk can supply every other one.

use std::collections::VecDeque;
use std::time::Duration;

use tokio::time::Instant;

use super::snapshot::ChannelSnapshot;
use crate::nsq::codec::IDS_PER_TICK;
use crate::nsq::{Flow, Message};

/// nsqd reads its figures one after the other, so this much of a queue is kept in reserve.
const MARGIN_PART: u64 = 10;
const MIN_MARGIN: u64 = 8;
/// How unevenly nsqd may choose between memory and disk, in standard deviations.
const DEVIATIONS: u64 = 6;
/// A reading is asked for each time that this part of a queue has arrived.
const READING_PART: u64 = 16;
/// A stream is calm while its queue is shorter than this, and nothing arrives later than `LATE`.
const SHALLOW: u64 = 64;
const LATE: Duration = Duration::from_millis(5);
/// With more shards in one member, a reading for each idle message would swamp it and nsqd.
const MAX_STRICT_SHARDS: usize = 16;
/// nsqd's clock may fall behind this one by one part in this many.
const DRIFT_PART: i64 = 10_000;

/// Whether `messages` cannot have filled a memory queue. With none, the disk keeps the order.
pub fn has_room(mem_queue_size: u64, messages: u64) -> bool {
    let margin = (mem_queue_size / MARGIN_PART).max(MIN_MARGIN);
    mem_queue_size == 0 || messages + margin < mem_queue_size
}

/// What a pause in the stream costs. It skips IDs, just as a message that overtakes does.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Pauses {
    /// The next message waits for a reading.
    NeedReading,
    /// It does not if the stream is calm and it is the first of its tick. That is no proof: nsqd
    /// could stall while a whole queue is published, and then send such a message at once.
    ExcusedIfCalm,
}

impl Pauses {
    /// For one of `peers` subscriptions that have the same flow.
    pub fn of(flow: Flow, peers: usize) -> Self {
        if flow == Flow::Handling && peers > MAX_STRICT_SHARDS {
            Self::ExcusedIfCalm
        } else {
            Self::NeedReading
        }
    }
}

pub struct SpillWatch {
    pub pauses: Pauses,
    mem_queue_size: u64,
    /// A message cannot have overtaken another if twice the IDs that it skips, plus the arrivals
    /// that no reading has vouched for, come to less than this.
    least_overtaking: u64,
    /// The latest of an unbroken series of clear readings.
    clear: Option<ChannelSnapshot>,
    /// In the order of their arrival.
    waiting: VecDeque<Message>,
    /// These four count arrivals: all, those before the reading under way, those before the
    /// latest clear one, and those up to the latest that skipped too far.
    arrived: u64,
    asked: u64,
    vouched: u64,
    doubted: u64,
    last_position: Option<u64>,
    is_calm: bool,
    /// The arrival that was least late, and its timestamp.
    promptest: Option<(Instant, i64)>,
}

impl SpillWatch {
    pub fn new(mem_queue_size: usize) -> Self {
        let mem_queue_size = mem_queue_size as u64;
        Self {
            pauses: Pauses::NeedReading,
            mem_queue_size,
            least_overtaking: mem_queue_size.saturating_sub(DEVIATIONS * mem_queue_size.isqrt()),
            clear: None,
            waiting: VecDeque::new(),
            arrived: 0,
            asked: 0,
            vouched: 0,
            doubted: 0,
            last_position: None,
            is_calm: false,
            promptest: None,
        }
    }

    pub fn mem_queue_size(&self) -> usize {
        self.mem_queue_size as usize
    }

    /// Whether no queue can have spilled since [`Self::begin`], as of the latest reading.
    pub fn is_clear(&self) -> bool {
        self.mem_queue_size == 0 || self.clear.is_some()
    }

    /// Starts a series at a reading whose backlog is known to be in order unless it has spilled.
    pub fn begin(&mut self, snapshot: &ChannelSnapshot) {
        let fits = !snapshot.on_disk && has_room(self.mem_queue_size, snapshot.queued);
        (self.clear, self.last_position) = (fits.then(|| snapshot.clone()), None);
    }

    pub fn note_request(&mut self) {
        self.asked = self.arrived;
    }

    pub fn observe(&mut self, snapshot: &ChannelSnapshot) {
        let is_clear =
            self.clear.take().is_some_and(|before| self.is_clear_since(&before, snapshot));
        if is_clear {
            (self.clear, self.vouched) = (Some(snapshot.clone()), self.asked);
            self.is_calm = snapshot.queued < SHALLOW;
        }
    }

    fn is_clear_since(&self, before: &ChannelSnapshot, now: &ChannelSnapshot) -> bool {
        let is_undisturbed =
            !now.on_disk && now.other_client.is_none() && now.returned == before.returned;
        is_undisturbed
            && most_enqueued(before, now)
                .is_some_and(|enqueued| has_room(self.mem_queue_size, before.queued + enqueued))
    }

    /// nsqd had to stop sending, so its queue may have grown.
    pub fn note_full_window(&mut self) {
        self.is_calm = false;
    }

    pub fn arrive(&mut self, message: Message, now: Instant) {
        self.arrived += 1;
        if self.mem_queue_size > 0 {
            self.is_calm &= !self.is_late(message.timestamp, now);
            let position = message.id.position();
            if !self
                .last_position
                .replace(position)
                .is_some_and(|last| self.may_follow(last, position))
            {
                self.doubted = self.arrived;
            }
        }
        self.waiting.push_back(message);
    }

    fn may_follow(&self, last: u64, position: u64) -> bool {
        let is_excused = self.pauses == Pauses::ExcusedIfCalm
            && self.is_calm
            && position > last
            && position.is_multiple_of(IDS_PER_TICK);
        // An excused pause still counts as a tick, since that many can come before any seems late.
        let skip = position.abs_diff(last).min(if is_excused { IDS_PER_TICK } else { u64::MAX });
        skip.saturating_mul(2).saturating_add(self.arrived - self.vouched) < self.least_overtaking
    }

    fn is_late(&mut self, timestamp: i64, now: Instant) -> bool {
        let (at, stamped) = *self.promptest.get_or_insert((now, timestamp));
        let elapsed = (now - at).as_nanos() as i64;
        let lateness =
            (elapsed - elapsed / DRIFT_PART).saturating_sub(timestamp.saturating_sub(stamped));
        if lateness < 0 {
            self.promptest = Some((now, timestamp));
        }
        lateness > LATE.as_nanos() as i64
    }

    pub fn waiting(&self) -> usize {
        self.waiting.len()
    }

    /// Whether a reading should be asked for now, so that it is back before a message needs it.
    pub fn needs_reading(&self) -> bool {
        let is_due = self.doubted > self.vouched
            || self.arrived - self.vouched > self.mem_queue_size / READING_PART;
        self.clear.is_some() && self.mem_queue_size > 0 && is_due
    }

    /// Takes those that cannot have overtaken any other.
    pub fn take_in_order(&mut self) -> impl Iterator<Item = Message> {
        let is_doubted = self.clear.is_none() || self.doubted > self.vouched;
        let safe = if is_doubted && self.mem_queue_size > 0 { self.vouched } else { self.arrived };
        let unsafe_count = (self.arrived - safe) as usize;
        self.waiting.drain(..self.waiting.len().saturating_sub(unsafe_count))
    }

    /// Ends the series, and gives up what it was holding back.
    pub fn abandon(&mut self) -> impl Iterator<Item = Message> {
        (self.clear, self.vouched, self.asked) = (None, self.arrived, self.arrived);
        self.waiting.drain(..)
    }
}

/// How many messages can have joined the queues between two readings. `None` after a restart.
fn most_enqueued(before: &ChannelSnapshot, now: &ChannelSnapshot) -> Option<u64> {
    let in_topic = |of: &ChannelSnapshot| of.queued - of.in_channel;
    // The topic counts an `MPUB` only once all of it is queued.
    let to_topic = now.topic_count.checked_sub(before.topic_count)?;
    let to_channel = now.channel_count.checked_sub(before.channel_count)?;
    let published = to_topic.max((to_channel + in_topic(now)).saturating_sub(in_topic(before)));
    Some(published + before.deferred.saturating_sub(now.deferred))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::nsq::codec::TICK_SHIFT;
    use crate::testing::{id, message};

    const TICK: Duration = Duration::from_nanos(1 << 20);

    /// On nsqd's default queue, after one message at tick 0 and a clear reading.
    struct Stream {
        watch: SpillWatch,
        start: Instant,
    }

    impl Stream {
        fn new(pauses: Pauses) -> Self {
            let mut stream = Self {
                watch: SpillWatch { pauses, ..SpillWatch::new(10_000) },
                start: Instant::now(),
            };
            stream.watch.begin(&published(0));
            assert_eq!(
                stream.arrive(0, 0..1, Duration::ZERO),
                0,
                "the first has nothing to follow"
            );
            assert_eq!(stream.read(&published(1)), 1);
            stream
        }

        /// Returns how many are passed on.
        fn arrive(&mut self, tick: u32, counters: std::ops::Range<u64>, late: Duration) -> usize {
            for counter in counters {
                let id = id(u64::from(tick) << TICK_SHIFT | counter);
                let message = Message { id, timestamp: i64::from(tick) << 20, ..message(0) };
                self.watch.arrive(message, self.start + TICK * tick + late);
            }
            self.watch.take_in_order().count()
        }

        fn read(&mut self, snapshot: &ChannelSnapshot) -> usize {
            self.watch.note_request();
            self.watch.observe(snapshot);
            self.watch.take_in_order().count()
        }
    }

    fn published(count: u64) -> ChannelSnapshot {
        ChannelSnapshot { topic_count: count, channel_count: count, ..ChannelSnapshot::default() }
    }

    #[test]
    fn the_more_are_unvouched_the_less_a_message_may_skip() {
        let passed_after = |unvouched| {
            let mut stream = Stream::new(Pauses::NeedReading);
            assert_eq!(stream.arrive(0, 1..unvouched, Duration::ZERO) as u64, unvouched - 1);
            assert_eq!(stream.watch.needs_reading(), unvouched > 1000);
            stream.arrive(1, unvouched..unvouched + 1, Duration::ZERO)
        };
        assert_eq!([500, 2000].map(passed_after), [1, 0]);
    }

    /// The topic had spilled too, so only half of the channel's memory queue was older than this.
    #[test]
    fn a_message_that_skips_nearly_half_a_queue_waits_for_a_reading() {
        let mut stream = Stream::new(Pauses::NeedReading);
        assert_eq!(stream.arrive(1, 800..801, Duration::ZERO), 0);
    }

    #[test]
    fn what_follows_a_pause_waits_for_a_reading() {
        let mut stream = Stream::new(Pauses::NeedReading);
        assert_eq!(stream.arrive(2, 0..3, Duration::ZERO), 0);
        assert_eq!(stream.read(&published(4)), 3);
    }

    #[test]
    fn a_reading_does_not_vouch_for_what_came_after_its_request() {
        let mut stream = Stream::new(Pauses::NeedReading);
        stream.watch.note_request();
        stream.arrive(9, 0..1, Duration::ZERO);
        stream.watch.observe(&published(2));
        assert_eq!((stream.watch.take_in_order().count(), stream.watch.needs_reading()), (0, true));
    }

    #[test]
    fn any_sign_that_a_queue_may_have_filled_ends_the_series() {
        let small = || published(2);
        let unclear = [
            published(9001),
            published(0),
            ChannelSnapshot { queued: 9000, ..small() },
            ChannelSnapshot { on_disk: true, ..small() },
            ChannelSnapshot { returned: 1, ..small() },
            ChannelSnapshot { other_client: Some("x".to_owned()), ..small() },
        ];
        for snapshot in unclear {
            let mut stream = Stream::new(Pauses::NeedReading);
            stream.arrive(9, 0..1, Duration::ZERO);
            assert_eq!(
                (stream.read(&snapshot), stream.watch.is_clear()),
                (0, false),
                "{snapshot:?}"
            );
        }
    }

    #[test]
    fn deferred_messages_count_only_as_they_become_due() {
        let mut stream = Stream::new(Pauses::NeedReading);
        let deferred = ChannelSnapshot { deferred: 50_000, ..published(1) };
        [&deferred, &deferred].into_iter().for_each(|it| _ = stream.read(it));
        assert!(stream.watch.is_clear());
        stream.read(&published(1));
        assert!(!stream.watch.is_clear());
    }

    #[test]
    fn a_pause_is_excused_only_for_the_prompt_first_message_of_a_tick_on_a_calm_stream() {
        let calm = || Stream::new(Pauses::ExcusedIfCalm);
        assert_eq!(calm().arrive(900, 0..1, LATE / 2), 1);
        assert_eq!(calm().arrive(900, 0..1, LATE * 2), 0);
        assert_eq!(calm().arrive(900, 1..2, Duration::ZERO), 0);
        let (mut was_full, mut was_deep) = (calm(), calm());
        was_full.watch.note_full_window();
        was_deep.read(&ChannelSnapshot { queued: SHALLOW, ..published(1) });
        assert_eq!([was_full, was_deep].map(|mut it| it.arrive(900, 0..1, Duration::ZERO)), [0, 0]);
    }

    #[test]
    fn with_no_memory_queue_nothing_waits() {
        let mut watch = SpillWatch::new(0);
        watch.begin(&ChannelSnapshot { on_disk: true, queued: 1_000_000, ..published(0) });
        watch.arrive(message(1), Instant::now());
        assert_eq!((watch.take_in_order().count(), watch.needs_reading()), (1, false));
    }
}
