//! A shard owner's decisions: which call may start, what may be finished, which keys are parked,
//! and when a drain ends.
//!
//! ```text
//! Running ──► Resting ──► Draining ──► AwaitingCalls ──► Stopped
//! ```
//!
//! A lost lease goes straight to `Stopped`.

mod answers;
mod parked_keys;
mod requests;
#[cfg(test)]
mod tests;

use std::collections::HashMap;
use std::num::NonZeroU32;
use std::sync::Arc;
use std::time::Duration;

use tokio::time::Instant;

pub use self::answers::Results;
use super::dispatcher::{Attempt, Dispatcher, Grouping, KeyQueue, Turn};
use crate::config;
use crate::handler::Failure;
use crate::key::{Shard, shard_of};
use crate::nsq::parking::{Parking, ParkingAction};
use crate::nsq::subscription::shelves::ShelfEvent;
use crate::nsq::{Body, Message, MessageId, Packs};
use crate::records::WaitingKey;
use crate::records::pack::{self, BadPack};
use crate::stream::dead_letter::{Letter, Reason};
use crate::stream::key_rule::{KeyOutcome, KeyRule};

/// How long running calls get once a drain is cut short.
const CALL_GRACE: Duration = Duration::from_secs(2);
const INSPECT_INTERVAL: Duration = Duration::from_secs(1);

pub enum Event<'a> {
    Delivered(Vec<Message>),
    /// How many unfinished messages the subscription allows now.
    Window(usize),
    /// The most messages that the rate allows in one batch now.
    LargestBatch(usize),
    /// The end of a call that [`ShardMachine::start_call`] gave out.
    Answered(Attempt, Result<(), Failure>),
    /// The same for [`ShardMachine::start_batch`], with an answer for each message.
    BatchAnswered(Vec<Attempt>, Vec<Result<(), Failure>>),
    LettersConfirmed(Vec<Letter>),
    Shelf(ShelfEvent),
    Steered(Steering),
    Reloaded(&'a config::Handler),
    Drain {
        deadline: Instant,
    },
    /// The subscription has ended.
    Drained,
    LeaseLost,
}

/// What the cluster's records ask of a shard.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Steering {
    pub is_paused: bool,
    /// A reshard waits for its channel to be empty.
    pub is_resharding: bool,
}

#[derive(Debug, PartialEq)]
pub enum Action {
    DeadLetter(Vec<Letter>),
    Finish(Vec<MessageId>),
    /// This many had no key, and are finished without being kept.
    CountKeyless(usize),
    /// This many belong on another shard, where newer messages of their keys may be.
    CountMisplaced(usize),
    Parking(ParkingAction),
    ShowWaiting(Vec<WaitingKey>),
    /// The answer to [`ShardMachine::peek`].
    Peeked(u64, Vec<Message>),
    DrainSubscription,
    ReportDrainTimeout,
    /// The last action. Calls that still run are cancelled, and what is unfinished is requeued.
    CloseSubscription,
}

#[derive(Clone, Copy, PartialEq)]
enum Phase {
    Running,
    /// Moves parked messages out of memory, while the other keys still flow.
    Resting {
        until: Instant,
        deadline: Instant,
    },
    /// Works through what it holds.
    Draining {
        deadline: Instant,
    },
    /// Starts no call, and waits for those that run: the next owner would have to repeat them.
    AwaitingCalls {
        deadline: Instant,
    },
    Stopped,
}

pub struct ShardMachine {
    phase: Phase,
    shard: Shard,
    shard_count: NonZeroU32,
    rule: KeyRule,
    packs: Packs,
    dispatcher: Dispatcher,
    parking: Parking,
    /// Arrived before it was known which keys are parked.
    early: Vec<Message>,
    /// The keys that `keys drop` is emptying, each with the first ID that has arrived since.
    dropping: HashMap<Arc<str>, Option<MessageId>>,
    steering: Steering,
    window: usize,
    largest_batch: usize,
    /// How many messages are in calls.
    in_calls: usize,
    results: Results,
    unconfirmed_letters: usize,
    /// Whether a call has failed since the last [`Self::advance`], or the steering has changed.
    may_need_parking: bool,
    succeeded_at: Instant,
    /// How many looks in a row have found the window crowded.
    crowded_looks: u32,
    look_at: Instant,
    /// Since the last [`Self::advance`], which finishes them as one batch.
    finished: Vec<MessageId>,
    inspect_at: Instant,
    actions: Vec<Action>,
}

impl ShardMachine {
    pub fn new(
        shard: Shard,
        shard_count: NonZeroU32,
        (rule, packs): (KeyRule, Packs),
        dispatcher: Dispatcher,
        steering: Steering,
        parking: Parking,
        now: Instant,
    ) -> Self {
        Self {
            phase: Phase::Running,
            shard,
            shard_count,
            rule,
            packs,
            dispatcher,
            parking,
            early: Vec::new(),
            dropping: HashMap::new(),
            steering,
            window: usize::MAX,
            largest_batch: usize::MAX,
            in_calls: 0,
            results: Results::default(),
            unconfirmed_letters: 0,
            may_need_parking: false,
            succeeded_at: now,
            crowded_looks: 0,
            look_at: now,
            finished: Vec::new(),
            inspect_at: now,
            actions: Vec::new(),
        }
    }

    /// Call [`Self::advance`] after each event, or each run of them.
    pub fn handle(&mut self, event: Event<'_>, now: Instant) {
        match (event, self.phase) {
            (_, Phase::Stopped) => {}
            (Event::Delivered(messages), _) if self.is_dispatching() => self.accept(messages, now),
            (Event::Window(window), _) => self.window = window,
            (Event::LargestBatch(count), _) => self.largest_batch = count,
            (Event::Answered(attempt, answer), _) => self.on_answer(attempt, answer, now),
            (Event::BatchAnswered(batch, answers), _) => self.on_batch_answer(batch, answers, now),
            (Event::LettersConfirmed(letters), _) => {
                self.unconfirmed_letters -= letters.len();
                for Letter { message, key, .. } in letters {
                    self.settle(message.id, now);
                    if let Some(key) = key
                        && let Some((_, true)) = self.dispatcher.move_on(&key, now)
                    {
                        self.borrow(&key, 1, now);
                    }
                }
            }
            (Event::Shelf(event), _) => self.on_shelf_event(event, now),
            (Event::Steered(steering), _) => {
                if steering.is_paused != self.steering.is_paused {
                    self.dispatcher.restart_clocks(now);
                }
                (self.steering, self.may_need_parking) = (steering, true);
            }
            (Event::Reloaded(settings), _) => self.dispatcher.reload(settings),
            (Event::Drain { deadline }, Phase::Running) => {
                self.phase = Phase::Resting { until: now + (deadline - now) / 2, deadline };
                self.park_failing_keys(now);
                self.parking.rest();
            }
            // The call of a parked key holds no message of the channel, and so may outlast its drain.
            (Event::Drained, Phase::Draining { deadline }) if self.has_healthy_parked_key(now) => {
                self.phase = Phase::AwaitingCalls { deadline: deadline.max(now + CALL_GRACE) };
            }
            (Event::Drained, _) if self.is_dispatching() => self.await_calls(now),
            (Event::LeaseLost, _) => self.stop(now),
            (Event::Delivered(_) | Event::Drain { .. } | Event::Drained, _) => {}
        }
    }

    /// Does whatever is due, and returns when something will be due next.
    pub fn advance(&mut self, now: Instant) -> Instant {
        if self.phase == Phase::Stopped {
            return now + INSPECT_INTERVAL;
        }
        let parking_at = self.tend_parked_keys(now);
        self.finish();
        if self.inspect_at <= now {
            self.inspect_at = now + INSPECT_INTERVAL;
            // A drain stops trying parked keys, and so no longer knows why they wait.
            if self.phase == Phase::Running || self.parking.is_empty() {
                self.actions.push(Action::ShowWaiting(self.waiting_keys(now)));
            }
        }
        let retry_at = self.dispatcher.wake(self.obtainable(), now);
        let deadline = self.advance_drain(now);
        retry_at.into_iter().chain(deadline).fold(self.inspect_at.min(parking_at), Instant::min)
    }

    pub fn take_actions(&mut self) -> Vec<Action> {
        std::mem::take(&mut self.actions)
    }

    /// Whether it still takes messages and starts calls.
    pub fn is_dispatching(&self) -> bool {
        matches!(self.phase, Phase::Running | Phase::Resting { .. } | Phase::Draining { .. })
    }

    pub fn has_call(&self, turn: Turn) -> bool {
        self.is_dispatching() && !self.steering.is_paused && self.dispatcher.has_ready(turn)
    }

    /// The next message to give to the handler. Ask only with a free slot, under a lease that holds.
    pub fn start_call(&mut self, turn: Turn, now: Instant) -> Option<Attempt> {
        let attempt = self.has_call(turn).then(|| self.dispatcher.pop(turn, now))??;
        self.in_calls += 1;
        Some(attempt)
    }

    /// In its place with [`Grouping::Batches`]: from 1 to `most` messages.
    pub fn start_batch(&mut self, turn: Turn, most: usize, now: Instant) -> Option<Vec<Attempt>> {
        let batch = self.has_call(turn).then(|| self.dispatcher.pop_batch(turn, most, now))?;
        self.in_calls += batch.len();
        (!batch.is_empty()).then_some(batch)
    }

    /// Whether a batch that has just started could have been larger.
    pub fn has_more_for(&self, batch: &[Attempt]) -> bool {
        batch.last().is_some_and(|last| self.dispatcher.has_more(&last.key))
    }

    pub fn grouping(&self) -> Grouping {
        self.dispatcher.grouping()
    }

    /// What has come of the calls. The caller empties it.
    pub fn results(&mut self) -> &mut Results {
        &mut self.results
    }

    /// The most messages that a batch could hope for by waiting.
    fn obtainable(&self) -> usize {
        let must_empty = self.phase != Phase::Running || self.steering.is_resharding;
        if must_empty { 1 } else { self.nearly_full().min(self.largest_batch) }
    }

    fn nearly_full(&self) -> usize {
        self.window - self.window / 4
    }

    fn accept(&mut self, mut messages: Vec<Message>, now: Instant) {
        if !self.parking.is_listed() {
            return self.early.append(&mut messages);
        }
        let (mut keyless, mut misplaced, mut letters) = (0, 0, Vec::new());
        for mut message in messages {
            // One that has a source is a part of a pack, which is held anyway.
            if message.source.is_none() {
                message.detach();
                if let Some(why) = self.fault_of(&message) {
                    letters.push(Letter { message, key: None, reason: Reason::BadPack(why) });
                    continue;
                }
            }
            match self.rule.apply_to_routed(&message) {
                KeyOutcome::Key(key) => {
                    misplaced += usize::from(shard_of(&key, self.shard_count) != self.shard);
                    self.enqueue(&key, message.clone(), now);
                }
                // No router has found a key in it, so it may be what is left of a pack.
                KeyOutcome::Drop if self.packs == Packs::Expected && message.source.is_none() => {
                    letters.push(Letter {
                        message,
                        key: None,
                        reason: Reason::BadPack(BadPack::NotAPack),
                    });
                }
                KeyOutcome::Drop => {
                    keyless += 1;
                    self.settle(message.id, now);
                }
                KeyOutcome::DeadLetter(why) => {
                    letters.push(Letter { message, key: None, reason: Reason::NoKey(why) });
                }
            }
        }
        self.actions.extend((keyless > 0).then_some(Action::CountKeyless(keyless)));
        self.actions.extend((misplaced > 0).then_some(Action::CountMisplaced(misplaced)));
        self.dead_letter(letters);
    }

    /// Why the subscription could not unpack it, if it is meant to be a pack.
    fn fault_of(&self, message: &Message) -> Option<BadPack> {
        let why = pack::unpack_numbered(&message.body).err().filter(|_| self.packs != Packs::Never);
        why.filter(|it| *it != BadPack::NotAPack)
    }

    fn dead_letter(&mut self, letters: Vec<Letter>) {
        self.unconfirmed_letters += letters.len();
        self.actions.extend((!letters.is_empty()).then_some(Action::DeadLetter(letters)));
    }

    fn settle(&mut self, id: MessageId, now: Instant) {
        if self.parking.settle(id, now) {
            self.finished.push(id);
        }
    }

    /// Returns when the present phase runs out of time.
    fn advance_drain(&mut self, now: Instant) -> Option<Instant> {
        let is_obstructed = self.parking.is_obstructed();
        if let Phase::Resting { until, deadline } = self.phase {
            let has_rested = self.parking.is_nearly_at_rest() && !self.has_parked_call();
            if has_rested || is_obstructed || until <= now {
                self.phase = Phase::Draining { deadline };
                self.actions.push(Action::DrainSubscription);
            }
        }
        match self.phase {
            Phase::Draining { deadline } if deadline <= now => {
                self.actions.push(Action::ReportDrainTimeout);
                self.await_calls(now);
            }
            Phase::Draining { .. } if self.cannot_drain() => self.await_calls(now),
            _ => {}
        }
        // The calls of stuck keys have had their time while the others still flowed.
        let is_given_up = |it: &KeyQueue| it.is_parked && it.is_stuck(now);
        let has_answers =
            || self.in_calls == 0 || self.dispatcher.queues().all(|(_, it)| is_given_up(it));
        // A parked message is finished in the channel before its dead letter is confirmed.
        let has_letters = self.unconfirmed_letters > 0 && !self.parking.is_empty();
        let is_at_rest = self.parking.is_at_rest() && !has_letters;
        let is_done = || has_answers() && (is_obstructed || is_at_rest);
        match self.phase {
            Phase::AwaitingCalls { deadline } if is_done() || deadline <= now => {
                let may_repeat =
                    self.in_calls > 0 || has_letters || !self.parking.is_nearly_at_rest();
                if may_repeat && !self.parking.is_empty() {
                    self.actions.push(Action::ReportDrainTimeout);
                }
                self.stop(now);
                None
            }
            Phase::Resting { until: deadline, .. }
            | Phase::Draining { deadline }
            | Phase::AwaitingCalls { deadline } => Some(deadline),
            Phase::Running | Phase::Stopped => None,
        }
    }

    /// Under a pause, with the handler unavailable or with no shelf to be had, what is held is
    /// better left to the next owner.
    fn cannot_drain(&self) -> bool {
        let is_stopped = self.steering.is_paused || self.dispatcher.is_backing_off();
        let needs_shelf = self.parking.unwritten() > 0 || !self.early.is_empty();
        (is_stopped && self.dispatcher.only_waits())
            || (self.dispatcher.is_empty() && needs_shelf && self.parking.is_obstructed())
    }

    fn await_calls(&mut self, now: Instant) {
        self.phase = Phase::AwaitingCalls { deadline: now + CALL_GRACE };
    }

    fn stop(&mut self, now: Instant) {
        self.parking.close(now);
        self.take_parking_actions();
        self.finish();
        self.phase = Phase::Stopped;
        self.actions.push(Action::CloseSubscription);
    }

    fn finish(&mut self) {
        if !self.finished.is_empty() {
            self.actions.push(Action::Finish(std::mem::take(&mut self.finished)));
        }
    }
}
