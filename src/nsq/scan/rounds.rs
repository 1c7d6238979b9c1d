//! Decides when a pass has seen every message, without remembering any.
//!
//! A channel is two queues, in memory and on disk, and a requeued message goes to the end of one.
//! So all have been seen once each queue has given up as many as it held at the start. Nothing is
//! requeued during a round, so the fall in each depth is a lower bound on what that queue gave.
//!
//! nsqd requeues to memory while there is room, and reads from the two at random. A round must
//! therefore be larger than the memory queue to get far on the disk.

use std::time::Duration;

use tokio::time::Instant;

use super::reading::Reading;

/// nsqd's default `--sync-every`: a crash can leave the disk's depth too low by this much.
const UNCOUNTED_ON_DISK: u64 = 2500;
const SMALLEST_ROUND: usize = 2500;
const SILENCE_PATIENCE: Duration = Duration::from_secs(30);
const MAX_ROUNDS_WITHOUT_GAIN: u32 = 20;

/// What the scanner itself has counted, over all its connections.
#[derive(Clone, Copy, Debug, Default)]
pub struct OwnCounts {
    pub rdy: usize,
    pub can_take_more: bool,
    pub held: usize,
    pub received: u64,
    pub requeued: u64,
}

#[derive(Debug, PartialEq, Eq)]
pub enum Step {
    Wait,
    TakeMore,
    /// `RDY 0`.
    Stop,
    GiveBack,
    Done,
}

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum Fault {
    #[error("another client has taken messages from the channel meanwhile")]
    OtherClient,
    #[error("the channel is paused in nsqd")]
    Paused,
    #[error("nsqd hands out no more")]
    Silent,
    #[error("messages arrive or time out faster than they can be read")]
    Outrun,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Summary {
    /// How many messages the channel had at the start.
    pub at_start: u64,
    pub arrived: u64,
    /// A `FIN` may have come too late for these.
    pub timed_out: u64,
}

enum Phase {
    /// Until nsqd has read every `REQ` and `FIN`.
    GivingBack,
    Taking,
    /// Until two readings show that all that nsqd has sent is here. It keeps the first, since a
    /// message leaves its queue a moment before it is counted as sent.
    Stopping(Option<Reading>),
}

pub struct Rounds {
    mem_queue_size: usize,
    phase: Phase,
    start: Option<(Reading, OwnCounts)>,
    /// At the start of this round.
    before: (Reading, OwnCounts),
    left_in_memory: u64,
    left_on_disk: u64,
    stopped_with_room: bool,
    has_met_zero: bool,
    rounds_without_gain: u32,
    /// The count of messages received, and when it last rose.
    last_received: (u64, Instant),
    summary: Summary,
}

impl Rounds {
    pub fn new(mem_queue_size: usize, now: Instant) -> Self {
        Self {
            mem_queue_size,
            phase: Phase::GivingBack,
            start: None,
            before: Default::default(),
            left_in_memory: 0,
            left_on_disk: 0,
            stopped_with_room: false,
            has_met_zero: false,
            rounds_without_gain: 0,
            last_received: (0, now),
            summary: Summary::default(),
        }
    }

    pub fn summary(&self) -> Summary {
        self.summary
    }

    /// `reading` must have been asked for after the last step was taken.
    pub fn observe(
        &mut self,
        reading: &Reading,
        own: OwnCounts,
        now: Instant,
    ) -> Result<Step, Fault> {
        self.check(reading, own, now)?;
        let has_all_sent = reading.sent_to_me <= own.received;
        Ok(match &mut self.phase {
            Phase::GivingBack if reading.in_flight > own.held as u64 => Step::Wait,
            Phase::GivingBack => self.begin_round(reading, own),
            Phase::Taking if reading.my_rdy < own.rdy as i64 => Step::Wait,
            Phase::Taking => {
                // nsqd's count can be the higher one for good, once it has met one ID twice.
                let has_room = own.held < own.rdy && reading.my_in_flight < reading.my_rdy;
                let may_grow = own.can_take_more && own.rdy < self.round_size();
                if has_room && reading.queued() == 0 {
                    self.stop(true)
                } else if has_room || (own.held < own.rdy && !has_all_sent) {
                    Step::Wait
                } else if may_grow {
                    Step::TakeMore
                } else {
                    self.stop(false)
                }
            }
            Phase::Stopping(_) if reading.my_rdy > 0 || !has_all_sent => Step::Wait,
            Phase::Stopping(first) => match first.replace(reading.clone()) {
                None => Step::Wait,
                Some(after) => self.end_round(&after, own)?,
            },
        })
    }

    fn check(&mut self, reading: &Reading, own: OwnCounts, now: Instant) -> Result<(), Fault> {
        if own.received > self.last_received.0 {
            self.last_received = (own.received, now);
        }
        let mut others_requeued = false;
        if let Some((start, own_at_start)) = &self.start {
            self.summary.arrived = reading.arrivals.saturating_sub(start.arrivals);
            self.summary.timed_out = reading.timeouts.saturating_sub(start.timeouts);
            let own_requeues = own.requeued - own_at_start.requeued;
            others_requeued = reading.requeues > start.requeues + own_requeues;
        }
        if reading.other_client_takes || others_requeued {
            Err(Fault::OtherClient)
        } else if reading.channel_paused && reading.queued() > 0 {
            Err(Fault::Paused)
        } else if now - self.last_received.1 > SILENCE_PATIENCE {
            Err(Fault::Silent)
        } else {
            Ok(())
        }
    }

    /// Enough to empty the memory queue, which gets at least half of nsqd's choices.
    fn round_size(&self) -> usize {
        let needed = if self.before.0.on_disk > 0 { self.mem_queue_size * 5 / 2 } else { 0 };
        needed.max(SMALLEST_ROUND)
    }

    fn begin_round(&mut self, reading: &Reading, own: OwnCounts) -> Step {
        if self.start.is_none() {
            self.start = Some((reading.clone(), own));
            self.summary.at_start = reading.queued();
            self.left_in_memory = reading.in_memory;
            self.left_on_disk = reading.on_disk + UNCOUNTED_ON_DISK;
        } else if self.left_in_memory + self.left_on_disk == 0 {
            return Step::Done;
        }
        (self.phase, self.before) = (Phase::Taking, (reading.clone(), own));
        Step::TakeMore
    }

    fn stop(&mut self, with_room: bool) -> Step {
        (self.phase, self.stopped_with_room) = (Phase::Stopping(None), with_room);
        Step::Stop
    }

    fn end_round(&mut self, after: &Reading, own: OwnCounts) -> Result<Step, Fault> {
        let (before, own_before) = &self.before;
        let still_left = |left: u64, before: u64, after: u64, is_empty| match is_empty {
            true => 0,
            false => left.saturating_sub(before.saturating_sub(after)),
        };
        // A depth that is too low passes through 0. So a round that ran out of room just there is
        // followed by one more.
        let trusts_zero = before.on_disk == 0 || self.stopped_with_room || self.has_met_zero;
        let disk_is_empty = after.on_disk == 0 && trusts_zero;
        self.has_met_zero |= after.on_disk == 0;
        let left = self.left_in_memory + self.left_on_disk;
        self.left_in_memory = still_left(
            self.left_in_memory,
            before.in_memory,
            after.in_memory,
            after.in_memory == 0,
        );
        self.left_on_disk =
            still_left(self.left_on_disk, before.on_disk, after.on_disk, disk_is_empty);
        let has_gained = self.left_in_memory + self.left_on_disk < left;
        self.rounds_without_gain = if has_gained { 0 } else { self.rounds_without_gain + 1 };
        if self.rounds_without_gain > MAX_ROUNDS_WITHOUT_GAIN {
            return Err(Fault::Outrun);
        }
        // One round repeats nothing but what timed out, so it can correct a depth that is too low.
        let Summary { at_start, arrived, timed_out } = &mut self.summary;
        let taken = own.received - own_before.received;
        *at_start = taken.saturating_sub(*arrived + *timed_out).max(*at_start);
        self.phase = Phase::GivingBack;
        Ok(Step::GiveBack)
    }
}

#[cfg(test)]
mod tests {
    use std::collections::{BTreeSet, VecDeque};

    use proptest::prelude::*;

    use super::*;
    use crate::testing::seeded;

    /// A channel as nsqd keeps it, and the scanner's side of it.
    #[derive(Default)]
    struct Queues {
        mem_queue_size: usize,
        memory: VecDeque<u64>,
        disk: VecDeque<u64>,
        held: Vec<u64>,
        own: OwnCounts,
        arrivals: u64,
    }

    impl Queues {
        fn put(&mut self, message: u64) {
            let has_room = self.memory.len() < self.mem_queue_size;
            if has_room { &mut self.memory } else { &mut self.disk }.push_back(message);
        }

        fn publish(&mut self, count: u64) {
            (self.arrivals..self.arrivals + count).for_each(|message| self.put(message));
            self.arrivals += count;
        }

        fn deliver(&mut self, prefers_memory: bool) -> Option<u64> {
            let from_memory = self.disk.is_empty() || (prefers_memory && !self.memory.is_empty());
            let message =
                if from_memory { &mut self.memory } else { &mut self.disk }.pop_front()?;
            self.held.push(message);
            self.own.received += 1;
            Some(message)
        }

        fn reading(&self) -> Reading {
            Reading {
                in_memory: self.memory.len() as u64,
                on_disk: self.disk.len() as u64,
                in_flight: self.held.len() as u64,
                arrivals: self.arrivals,
                requeues: self.own.requeued,
                my_rdy: self.own.rdy as i64,
                my_in_flight: self.held.len() as i64,
                sent_to_me: self.own.received,
                ..Reading::default()
            }
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { cases: 48, ..seeded() })]

        #[test]
        fn a_pass_sees_every_message_and_holds_one_round_at_most(
            mem_queue_size in prop::sample::select(vec![0, 100, 3000, 50_000]),
            count in 0..20_000u64,
            arriving in 0..20u64,
            memory_odds in 1..50u32,
            seed: u64,
        ) {
            let mut random = fastrand::Rng::with_seed(seed);
            let mut queues = Queues { mem_queue_size, ..Queues::default() };
            queues.publish(count);
            let (now, mut seen) = (Instant::now(), BTreeSet::new());
            let mut rounds = Rounds::new(mem_queue_size, now);
            loop {
                let own = OwnCounts { held: queues.held.len(), can_take_more: true, ..queues.own };
                match rounds.observe(&queues.reading(), own, now).unwrap() {
                    Step::Wait => {}
                    Step::TakeMore => queues.own.rdy += 2500,
                    Step::Stop => queues.own.rdy = 0,
                    Step::GiveBack => {
                        queues.own.requeued += queues.held.len() as u64;
                        std::mem::take(&mut queues.held).into_iter().for_each(|it| queues.put(it));
                    }
                    Step::Done => break,
                }
                queues.publish(arriving);
                while queues.held.len() < queues.own.rdy
                    && let Some(message) = queues.deliver(random.u32(..=memory_odds) > 0)
                {
                    seen.insert(message);
                }
                prop_assert!(queues.held.len() <= 7500);
            }
            prop_assert_eq!(seen.range(..count).count() as u64, count);
            prop_assert_eq!(rounds.summary().at_start, count);
            prop_assert!(queues.own.received <= 2 * count + 15_000);
        }
    }

    #[test]
    fn whatever_could_hide_a_message_ends_the_pass() {
        // An earlier pass has requeued these 7.
        let (now, own) = (Instant::now(), OwnCounts { requeued: 7, ..OwnCounts::default() });
        let start = Reading { in_memory: 5, requeues: 7, ..Reading::default() };
        let outcome = |reading: Reading, seconds| {
            let mut rounds = Rounds::new(10, now);
            assert_eq!(rounds.observe(&start, own, now), Ok(Step::TakeMore));
            rounds.observe(
                &reading,
                OwnCounts { rdy: 9, ..own },
                now + Duration::from_secs(seconds),
            )
        };
        let taken = Reading { other_client_takes: true, ..start.clone() };
        assert_eq!(outcome(start.clone(), 0), Ok(Step::Wait));
        assert_eq!(outcome(taken, 0), Err(Fault::OtherClient));
        assert_eq!(outcome(Reading { requeues: 8, ..start.clone() }, 0), Err(Fault::OtherClient));
        assert_eq!(
            outcome(Reading { channel_paused: true, ..start.clone() }, 0),
            Err(Fault::Paused)
        );
        assert_eq!(outcome(start.clone(), 31), Err(Fault::Silent));
    }
}
