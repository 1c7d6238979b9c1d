//! The router's decisions for one source: where each message goes, when it may be finished, and
//! when a home's messages are parked.
//!
//! ```text
//! Routing ──► Resting ──► Draining ──► Closing ──► Stopped
//! ```

mod parking;
mod progress;
#[cfg(test)]
mod tests;

use std::num::NonZeroU32;
use std::time::Duration;

use tokio::time::Instant;

pub use self::progress::{HomeProgress, Progress, Supply};
use super::keyless::Tally;
use super::unconfirmed::Unconfirmed;
use crate::key::{Shard, shard_of};
use crate::nsq::parking::{LaneName, Parking, ParkingAction};
use crate::nsq::subscription::shelves::ShelfEvent;
use crate::nsq::{Message, MessageId, Receipt};
use crate::stream::dead_letter::{Letter, Reason};
use crate::stream::key_rule::{KeyOutcome, KeyRule};

/// For the list of the busiest keys.
const SAMPLES_PER_BATCH: usize = 4;
/// Once it has expanded this many bytes of new messages, the rest wait for its next turn.
const EXPANDED_PER_TURN: usize = 16 << 20;
/// How long the parked messages may take to come to rest, once the subscription has ended.
const CLOSING_TIMEOUT: Duration = Duration::from_secs(2);

pub enum Event {
    Delivered(Vec<Message>),
    /// How many unfinished messages the subscription allows now.
    Window(usize),
    /// For each home, how many of the published messages wait for other sources.
    Waiting(Vec<usize>),
    /// The same for a handover: those will never reach their home, and nor will any that follow.
    Withheld(Vec<usize>),
    /// From the shards' homes.
    Receipts(Vec<Receipt<Message>>),
    LettersConfirmed(Vec<Letter>),
    Shelf(ShelfEvent),
    Drain {
        deadline: Instant,
    },
    /// The subscription has ended.
    Drained,
    /// At once, as when the lease is lost.
    Stop,
}

#[derive(Debug, PartialEq)]
pub enum Action {
    Publish(Shard, Vec<Message>),
    DeadLetter(Vec<Letter>),
    Finish(Vec<MessageId>),
    /// This many had no key, and are finished without being kept.
    CountKeyless(usize),
    /// Counts a key that stands for this many messages.
    Sample(String, usize),
    Parking(ParkingAction),
    DrainSubscription,
    /// This many will not be finished, and go back to the source.
    GiveBack(usize),
    ReportDrainTimeout,
    /// The last action. What is unfinished goes back to the source.
    CloseSubscription,
}

#[derive(Clone, Copy, PartialEq)]
enum Phase {
    Routing,
    /// Moves parked messages out of memory, while the rest are still routed.
    Resting {
        until: Instant,
        deadline: Instant,
    },
    Draining {
        deadline: Instant,
    },
    Closing {
        deadline: Instant,
    },
    Stopped,
}

/// What one source has for one home.
struct Home {
    /// Its index.
    lane: LaneName,
    unconfirmed: Unconfirmed,
    /// Whether `unconfirmed` is borrowed from its parked messages.
    is_parked: bool,
}

pub struct SourceMachine {
    phase: Phase,
    rule: KeyRule,
    shard_count: NonZeroU32,
    homes: Vec<Home>,
    parking: Parking,
    /// Not routed yet: which homes have parked messages is not known, or their turn has not come.
    early: Vec<Message>,
    window: usize,
    /// Set once it withholds all that it would publish.
    given_back: Option<usize>,
    /// Empty between events.
    by_shard: Vec<Vec<Message>>,
    tally: Tally,
    finished: Vec<MessageId>,
    actions: Vec<Action>,
}

impl SourceMachine {
    pub fn new(rule: KeyRule, shard_count: NonZeroU32, homes: usize, parking: Parking) -> Self {
        let home = |index: usize| Home {
            lane: index.to_string().into(),
            unconfirmed: Unconfirmed::default(),
            is_parked: false,
        };
        Self {
            phase: Phase::Routing,
            rule,
            shard_count,
            homes: (0..homes.min(shard_count.get() as usize)).map(home).collect(),
            parking,
            early: Vec::new(),
            window: usize::MAX,
            given_back: None,
            by_shard: vec![Vec::new(); shard_count.get() as usize],
            tally: Tally::default(),
            finished: Vec::new(),
            actions: Vec::new(),
        }
    }

    /// Only what nsqd has confirmed is finished, so a crash repeats a message instead of losing it.
    /// Call [`Self::advance`] after each event, or each run of them.
    pub fn handle(&mut self, event: Event, now: Instant) {
        match (event, self.phase) {
            (_, Phase::Stopped) => {}
            (Event::Delivered(messages), _) => self.accept(messages, now),
            (Event::Waiting(counts), _) => self.set_waiting(counts, now),
            (Event::Withheld(counts), _) => self.withhold(counts, now),
            (Event::Window(window), _) => self.window = window,
            (Event::Receipts(receipts), _) => self.on_receipts(receipts, now),
            (Event::LettersConfirmed(letters), _) => {
                letters.iter().for_each(|letter| self.settle(letter.message.id, now));
            }
            (Event::Shelf(event), _) => self.on_shelf_event(event, now),
            (Event::Drain { deadline }, Phase::Routing) => {
                self.phase = Phase::Resting { until: now + (deadline - now) / 2, deadline };
                self.parking.rest();
            }
            (Event::Drain { .. }, _) | (Event::Drained, Phase::Closing { .. }) => {}
            (Event::Drained, _) => self.phase = Phase::Closing { deadline: now + CLOSING_TIMEOUT },
            (Event::Stop, _) => self.stop(now),
        }
    }

    /// Does whatever is due, and returns when something will be due next.
    pub fn advance(&mut self, now: Instant) -> Option<Instant> {
        if self.phase == Phase::Stopped {
            return None;
        }
        if self.has_unrouted() {
            self.accept(Vec::new(), now);
        }
        let parking_at = self.tend_parked_homes(now);
        self.finish();
        self.give_back();
        let silent_at = self.homes.iter().filter_map(|home| home.unconfirmed.silent_at());
        silent_at
            .filter(|&at| at > now)
            .chain([if self.has_unrouted() { now } else { parking_at }])
            .min()
            .into_iter()
            .chain(self.advance_drain(now))
            .min()
    }

    pub fn take_actions(&mut self) -> Vec<Action> {
        std::mem::take(&mut self.actions)
    }

    /// Whether its last turn was too short for what it was given.
    pub fn has_unrouted(&self) -> bool {
        !self.early.is_empty() && self.parking.is_listed()
    }

    /// Since the last call.
    pub fn take_tally(&mut self) -> Tally {
        std::mem::take(&mut self.tally)
    }

    /// Whether the subscription may still have messages for it.
    pub fn is_routing(&self) -> bool {
        !matches!(self.phase, Phase::Closing { .. } | Phase::Stopped)
    }

    /// How many messages are parked for each home that has any, by its index.
    pub fn parked(&self) -> impl Iterator<Item = (usize, u64)> {
        let counts = self.homes.iter().map(|home| self.parking.waiting_in(&home.lane));
        counts.enumerate().filter(|&(_, count)| count > 0)
    }

    /// Whether all that was parked has been confirmed by its home, and its shelves are gone.
    pub fn has_nothing_parked(&self) -> bool {
        self.parking.is_empty() && self.parking.is_at_rest()
    }

    fn accept(&mut self, mut messages: Vec<Message>, now: Instant) {
        if !self.parking.is_listed() || !self.early.is_empty() {
            self.early.append(&mut messages);
            if !self.parking.is_listed() {
                return;
            }
            messages = std::mem::take(&mut self.early);
        }
        for home in 0..self.homes.len() {
            if self.parking.is_parked(&self.homes[home].lane) {
                self.park(home, now);
            }
        }
        let count = messages.len();
        self.route(messages, true, now);
        self.tally.messages += count - self.early.len();
    }

    /// Publishes one batch for each shard. `are_new` is false for messages that were parked.
    fn route(&mut self, messages: Vec<Message>, are_new: bool, now: Instant) {
        let (mut touched, mut keyless, mut letters) = (Vec::new(), 0, Vec::new());
        let likely_batch = 1 + messages.len() / self.by_shard.len() * 5 / 4;
        let stride = messages.len().div_ceil(SAMPLES_PER_BATCH).max(1);
        let mut next_sample = if are_new { fastrand::usize(..stride) } else { usize::MAX };
        let mut expanded = 0;
        for (index, mut message) in messages.into_iter().enumerate() {
            if are_new && expanded >= EXPANDED_PER_TURN {
                self.early.push(message);
                continue;
            }
            let is_sampled = index == next_sample;
            next_sample += usize::from(is_sampled) * stride;
            match self.rule.apply(&message, &mut expanded) {
                KeyOutcome::Key(key) => {
                    let shard = shard_of(&key, self.shard_count);
                    let source = self.rule.source_with(&message, &key);
                    if is_sampled {
                        self.actions.push(Action::Sample(key.into_owned(), stride));
                    }
                    message.source = source;
                    let batch = &mut self.by_shard[shard.index()];
                    if batch.is_empty() {
                        touched.push(shard);
                        batch.reserve(likely_batch);
                    }
                    batch.push(message);
                }
                KeyOutcome::Drop => {
                    keyless += 1;
                    self.settle(message.id, now);
                }
                KeyOutcome::DeadLetter(why) => {
                    (self.tally.letters, self.tally.why) = (self.tally.letters + 1, Some(why));
                    letters.push(Letter { message, key: None, reason: Reason::NoKey(why) });
                }
            }
        }
        let (mut for_parking, homes) = (Vec::new(), self.homes.len());
        for shard in touched {
            let batch = std::mem::take(&mut self.by_shard[shard.index()]);
            let home = &mut self.homes[shard.index() % homes];
            if are_new && home.is_parked {
                for_parking.push((shard.index() % homes, batch));
            } else if self.given_back.is_some() {
                home.unconfirmed.add(&batch, now);
                home.unconfirmed.set_waiting(home.unconfirmed.waiting() + batch.len(), now);
            } else {
                home.unconfirmed.add(&batch, now);
                self.actions.push(Action::Publish(shard, batch));
            }
        }
        for (home, batch) in for_parking {
            batch.into_iter().for_each(|it| self.parking.park(&self.homes[home].lane, it, now));
        }
        self.actions.extend((!letters.is_empty()).then_some(Action::DeadLetter(letters)));
        self.actions.extend((keyless > 0).then_some(Action::CountKeyless(keyless)));
    }

    fn on_receipts(&mut self, receipts: Vec<Receipt<Message>>, now: Instant) {
        for receipt in receipts {
            let (Receipt::Confirmed(messages) | Receipt::TooLarge(messages)) = &receipt;
            self.remove_unconfirmed(messages, now);
            match receipt {
                Receipt::Confirmed(messages) => {
                    messages.iter().for_each(|it| self.settle(it.id, now))
                }
                Receipt::TooLarge(messages) => {
                    let letter = |message| Letter { message, key: None, reason: Reason::TooLarge };
                    self.actions
                        .push(Action::DeadLetter(messages.into_iter().map(letter).collect()));
                }
            }
        }
    }

    fn remove_unconfirmed(&mut self, mut messages: &[Message], now: Instant) {
        while !messages.is_empty() {
            let remove_within = |depth| {
                let homes = self.homes.iter_mut();
                let mut counts = homes.map(|it| it.unconfirmed.remove_oldest(messages, depth, now));
                counts.find(|&count| count > 0)
            };
            // Without the order by time, a receipt is for the oldest batch of its home.
            let Some(count) = [1, usize::MAX].into_iter().find_map(remove_within) else {
                return self.homes.iter_mut().for_each(|home| home.unconfirmed.remove(messages));
            };
            messages = &messages[count..];
        }
    }

    /// Returns when the present phase runs out of time.
    fn advance_drain(&mut self, now: Instant) -> Option<Instant> {
        let is_obstructed = self.parking.is_obstructed();
        if let Phase::Resting { until, deadline } = self.phase
            && (self.parking.is_nearly_at_rest() || is_obstructed || until <= now)
        {
            self.phase = Phase::Draining { deadline };
            self.actions.push(Action::DrainSubscription);
        }
        let mut unconfirmed = self.homes.iter().map(|home| &home.unconfirmed);
        let is_quiet = unconfirmed.all(|it| !it.is_owed() || it.is_silent(now));
        let needs_shelf = self.parking.unwritten() > 0 || !self.early.is_empty();
        let (is_over, deadline) = match self.phase {
            Phase::Routing | Phase::Stopped => return None,
            Phase::Resting { until, .. } => return Some(until),
            Phase::Draining { deadline } => (is_obstructed && needs_shelf && is_quiet, deadline),
            Phase::Closing { deadline } => {
                let has_rested = self.parking.is_at_rest() && (is_quiet || self.parking.is_empty());
                // A source that has gone may hold the only copies of what waits for the others.
                let mut unconfirmed = self.homes.iter().map(|home| &home.unconfirmed);
                let is_waiting =
                    self.given_back.is_none() && unconfirmed.any(|it| it.waiting() > 0);
                ((is_obstructed || has_rested) && !is_waiting, deadline)
            }
        };
        if is_over || deadline <= now {
            self.actions.extend((!is_over).then_some(Action::ReportDrainTimeout));
            self.stop(now);
        }
        (self.phase != Phase::Stopped).then_some(deadline)
    }

    fn settle(&mut self, id: MessageId, now: Instant) {
        if self.parking.settle(id, now) {
            self.finished.push(id);
        }
    }

    fn finish(&mut self) {
        if !self.finished.is_empty() {
            self.actions.push(Action::Finish(std::mem::take(&mut self.finished)));
        }
    }

    fn stop(&mut self, now: Instant) {
        self.parking.close(now);
        self.actions.extend(self.parking.take_actions().into_iter().map(Action::Parking));
        self.finish();
        self.phase = Phase::Stopped;
        self.actions.push(Action::CloseSubscription);
    }
}
