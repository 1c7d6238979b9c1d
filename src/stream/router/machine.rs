//! The router's decisions for one source: where each message goes, when it may be finished, and
//! when a home's messages are parked.
//!
//! ```text
//! Routing ──► Resting ──► Draining ──► Closing ──► Stopped
//! ```

use std::num::NonZeroU32;
use std::time::Duration;

use tokio::time::Instant;

use super::unconfirmed::Unconfirmed;
use crate::key::{Shard, shard_of};
use crate::nsq::parking::{LaneName, Pace, Parking, ParkingAction};
use crate::nsq::subscription::shelves::ShelfEvent;
use crate::nsq::{Message, MessageId, Receipt};
use crate::stream::dead_letter::{Letter, Reason};
use crate::stream::key_rule::{KeyOutcome, KeyRule};

/// For the list of the busiest keys.
const SAMPLES_PER_BATCH: usize = 4;
/// How many parked messages may be on their way to a home that is back.
const REPLAY_WINDOW: usize = 2500;
/// How long the parked messages may take to come to rest, once the subscription has ended.
const CLOSING_TIMEOUT: Duration = Duration::from_secs(2);

pub enum Event {
    Delivered(Vec<Message>),
    /// How many unfinished messages the subscription allows now.
    Window(usize),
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
    /// Arrived before it was known which homes have parked messages.
    early: Vec<Message>,
    window: usize,
    /// Empty between events.
    by_shard: Vec<Vec<Message>>,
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
            by_shard: vec![Vec::new(); shard_count.get() as usize],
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
        let parking_at = self.tend_parked_homes(now);
        self.finish();
        let silent_at = self.homes.iter().filter_map(|home| home.unconfirmed.silent_at());
        silent_at
            .filter(|&at| at > now)
            .chain([parking_at])
            .min()
            .into_iter()
            .chain(self.advance_drain(now))
            .min()
    }

    pub fn take_actions(&mut self) -> Vec<Action> {
        std::mem::take(&mut self.actions)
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
        if !self.parking.is_listed() {
            return self.early.append(&mut messages);
        }
        for home in 0..self.homes.len() {
            if self.parking.is_parked(&self.homes[home].lane) {
                self.park(home, now);
            }
        }
        self.route(messages, true, now);
    }

    /// Publishes one batch for each shard. `are_new` is false for messages that were parked.
    fn route(&mut self, messages: Vec<Message>, are_new: bool, now: Instant) {
        let (mut touched, mut keyless, mut letters) = (Vec::new(), 0, Vec::new());
        let likely_batch = 1 + messages.len() / self.by_shard.len() * 5 / 4;
        let stride = messages.len().div_ceil(SAMPLES_PER_BATCH).max(1);
        let mut next_sample = if are_new { fastrand::usize(..stride) } else { usize::MAX };
        for (index, message) in messages.into_iter().enumerate() {
            let is_sampled = index == next_sample;
            next_sample += usize::from(is_sampled) * stride;
            match self.rule.apply(&message.body) {
                KeyOutcome::Key(key) => {
                    let shard = shard_of(&key, self.shard_count);
                    if is_sampled {
                        self.actions.push(Action::Sample(key.into_owned(), stride));
                    }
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
            let mut homes = self.homes.iter_mut().map(|home| &mut home.unconfirmed);
            if !homes.any(|it| it.remove_oldest(messages, now)) {
                self.homes.iter_mut().for_each(|home| home.unconfirmed.remove(messages));
            }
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

    fn on_shelf_event(&mut self, event: ShelfEvent, now: Instant) {
        let lane_of = |message: &Message| {
            let KeyOutcome::Key(key) = self.rule.apply(&message.body) else { return None };
            Some(
                self.homes[shard_of(&key, self.shard_count).index() % self.homes.len()]
                    .lane
                    .clone(),
            )
        };
        self.parking.handle(event, lane_of, now);
        let mut unplaced = self.parking.take_strays();
        unplaced.append(&mut self.early);
        self.accept(unplaced, now);
    }

    /// Parks what is unconfirmed too. The publisher goes on trying it, which shows when the home is
    /// back.
    fn park(&mut self, home: usize, now: Instant) {
        let Home { lane, unconfirmed, is_parked } = &mut self.homes[home];
        if !std::mem::replace(is_parked, true) {
            unconfirmed.detach().for_each(|it| self.parking.park_borrowed(lane, it.clone(), now));
        }
    }

    /// Returns when to call again.
    fn tend_parked_homes(&mut self, now: Instant) -> Instant {
        // Each parked home is asked on every turn anyway.
        self.parking.take_ready_lanes();
        for index in 0..self.homes.len() {
            let Home { lane, unconfirmed, .. } = &self.homes[index];
            let room = REPLAY_WINDOW.saturating_sub(unconfirmed.len());
            if unconfirmed.is_silent(now) {
                self.park(index, now);
            } else if self.parking.parked_at(lane).is_some() && room >= REPLAY_WINDOW / 2 {
                self.park(index, now);
                let borrowed = self.parking.borrow(&self.homes[index].lane, room);
                self.homes[index].is_parked = !borrowed.is_last;
                self.route(borrowed.messages, false, now);
            } else if self.parking.parked_at(lane).is_none() {
                self.homes[index].is_parked = false;
            }
        }
        let pace = match self.phase {
            // With no home left that answers, the backlog may as well stay at the source.
            Phase::Routing if self.homes.iter().all(|it| it.unconfirmed.is_silent(now)) => {
                Pace::Stopped
            }
            Phase::Routing => Pace::Fast { window: self.window },
            _ => Pace::Flush,
        };
        let wake_at = self.parking.advance(pace, now);
        self.actions.extend(self.parking.take_actions().into_iter().map(Action::Parking));
        wake_at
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
        let is_quiet = unconfirmed.all(|it| it.len() == 0 || it.is_silent(now));
        let needs_shelf = self.parking.unwritten() > 0 || !self.early.is_empty();
        let (is_over, deadline) = match self.phase {
            Phase::Routing | Phase::Stopped => return None,
            Phase::Resting { until, .. } => return Some(until),
            Phase::Draining { deadline } => (is_obstructed && needs_shelf && is_quiet, deadline),
            Phase::Closing { deadline } => {
                let has_rested = self.parking.is_at_rest() && (is_quiet || self.parking.is_empty());
                (is_obstructed || has_rested, deadline)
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

#[cfg(test)]
mod tests {
    use super::*;
    use crate::config::OnMissingKey;
    use crate::key::NoKey;
    use crate::testing::{id, key_rule, keyed, message, parking};

    /// Keys `a` and `d` belong to shards 1 and 0, each on a home of its own.
    fn machine(rule: KeyRule) -> SourceMachine {
        SourceMachine::new(rule, 2.try_into().unwrap(), 2, parking(Instant::now()))
    }

    fn after(machine: &mut SourceMachine, event: Event) -> Vec<Action> {
        machine.handle(event, Instant::now());
        machine.advance(Instant::now());
        let mut actions = machine.take_actions();
        actions.retain(|action| !matches!(action, Action::Sample(..)));
        actions
    }

    #[test]
    fn each_shard_gets_one_batch_in_order_and_nothing_is_finished_before_its_receipt() {
        let (mut router, of_a) = (machine(key_rule()), vec![keyed(1, "a"), keyed(3, "a")]);
        let delivered = Event::Delivered(vec![keyed(1, "a"), keyed(2, "d"), keyed(3, "a")]);
        assert_eq!(
            after(&mut router, delivered),
            [
                Action::Publish(Shard(1), of_a.clone()),
                Action::Publish(Shard(0), vec![keyed(2, "d")])
            ]
        );
        let receipts = Event::Receipts(vec![Receipt::Confirmed(of_a)]);
        assert_eq!(after(&mut router, receipts), [Action::Finish(vec![id(1), id(3)])]);
    }

    #[test]
    fn what_cannot_be_routed_is_finished_only_once_its_dead_letter_is_confirmed() {
        let no_key = (Event::Delivered(vec![message(1)]), Reason::NoKey(NoKey::NotAnObject));
        let too_large =
            (Event::Receipts(vec![Receipt::TooLarge(vec![message(1)])]), Reason::TooLarge);
        for (event, reason) in [no_key, too_large] {
            let letters =
                || vec![Letter { message: message(1), key: None, reason: reason.clone() }];
            let mut router = machine(key_rule());
            assert_eq!(after(&mut router, event), [Action::DeadLetter(letters())]);
            let confirmed = Event::LettersConfirmed(letters());
            assert_eq!(after(&mut router, confirmed), [Action::Finish(vec![id(1)])]);
        }
    }

    #[test]
    fn a_message_with_no_key_is_dropped_if_the_settings_say_so() {
        let mut router = machine(KeyRule { on_missing_key: OnMissingKey::Skip, ..key_rule() });
        assert_eq!(
            after(&mut router, Event::Delivered(vec![message(1)])),
            [Action::CountKeyless(1), Action::Finish(vec![id(1)])]
        );
    }

    #[test]
    fn a_drain_is_cut_short_at_its_deadline() {
        let (mut router, now) = (machine(key_rule()), Instant::now());
        let deadline = now + Duration::from_secs(15);
        assert_eq!(after(&mut router, Event::Drain { deadline }), [Action::DrainSubscription]);
        assert!(router.advance(now) <= Some(deadline) && router.take_actions().is_empty());
        router.advance(deadline);
        assert_eq!(router.take_actions(), [Action::ReportDrainTimeout, Action::CloseSubscription]);
        assert_eq!(after(&mut router, Event::Delivered(vec![keyed(1, "a")])), []);
    }

    #[test]
    fn a_silent_home_gets_nothing_newer_until_it_has_confirmed_what_is_parked() {
        let (mut router, later) = (machine(key_rule()), Instant::now() + Duration::from_secs(1));
        after(&mut router, Event::Delivered(vec![keyed(1, "a")]));
        let mut published = |event| {
            router.advance(later);
            router.handle(event, later);
            router.advance(later);
            let batches = router.take_actions().into_iter().filter_map(|action| match action {
                Action::Publish(_, batch) => Some(batch),
                _ => None,
            });
            Vec::from_iter(batches.flatten())
        };
        let delivered = Event::Delivered(vec![keyed(2, "a"), keyed(3, "d")]);
        assert_eq!(published(delivered), [keyed(3, "d")]);
        let receipts = Event::Receipts(vec![Receipt::Confirmed(vec![keyed(1, "a")])]);
        assert_eq!(published(receipts), [keyed(2, "a")]);
    }
}
