//! The router's decisions for one source: where each message goes, and when it may be finished.

use std::num::NonZeroU32;

use tokio::time::Instant;

use crate::key::{Shard, shard_of};
use crate::nsq::{Message, MessageId, Receipt};
use crate::stream::dead_letter::{Letter, Reason};
use crate::stream::key_rule::{KeyOutcome, KeyRule};

/// For the list of the busiest keys.
const SAMPLES_PER_BATCH: usize = 4;

pub enum Event {
    Delivered(Vec<Message>),
    /// From the shards' homes.
    Receipts(Vec<Receipt<Message>>),
    LettersConfirmed(Vec<Letter>),
    Drain {
        deadline: Instant,
    },
    /// The subscription has drained, or the lease is lost.
    Stop,
}

#[derive(Debug, PartialEq)]
pub enum Action {
    Publish(Shard, Vec<Message>),
    DeadLetter(Vec<Letter>),
    Finish(Vec<MessageId>),
    /// Finishes messages that have no key, and are not to be kept.
    Drop(Vec<MessageId>),
    /// Counts a key that stands for this many messages.
    Sample(String, usize),
    DrainSubscription,
    /// The last action. What is unfinished goes back to the source.
    CloseSubscription,
}

#[derive(Clone, Copy, PartialEq)]
enum Phase {
    Routing,
    Draining { deadline: Instant },
    Stopped,
}

pub struct SourceMachine {
    phase: Phase,
    rule: KeyRule,
    shard_count: NonZeroU32,
    /// Empty between events.
    by_shard: Vec<Vec<Message>>,
    actions: Vec<Action>,
}

impl SourceMachine {
    pub fn new(rule: KeyRule, shard_count: NonZeroU32) -> Self {
        let by_shard = vec![Vec::new(); shard_count.get() as usize];
        Self { phase: Phase::Routing, rule, shard_count, by_shard, actions: Vec::new() }
    }

    /// Only what nsqd has confirmed is finished, so a crash repeats a message instead of losing it.
    pub fn handle(&mut self, event: Event) {
        match (event, self.phase) {
            (_, Phase::Stopped) | (Event::Drain { .. }, Phase::Draining { .. }) => {}
            (Event::Delivered(messages), _) => self.route(messages),
            (Event::Receipts(receipts), _) => self.on_receipts(receipts),
            (Event::LettersConfirmed(letters), _) => {
                self.actions.push(Action::Finish(letters.iter().map(|it| it.message.id).collect()));
            }
            (Event::Drain { deadline }, Phase::Routing) => {
                self.phase = Phase::Draining { deadline };
                self.actions.push(Action::DrainSubscription);
            }
            (Event::Stop, _) => {
                self.phase = Phase::Stopped;
                self.actions.push(Action::CloseSubscription);
            }
        }
    }

    /// Ends a drain that has had its time. Returns when to call again, if there is a need.
    pub fn advance(&mut self, now: Instant) -> Option<Instant> {
        let Phase::Draining { deadline } = self.phase else { return None };
        if deadline <= now {
            self.handle(Event::Stop);
        }
        (now < deadline).then_some(deadline)
    }

    pub fn take_actions(&mut self) -> Vec<Action> {
        std::mem::take(&mut self.actions)
    }

    /// Publishes one batch for each shard.
    fn route(&mut self, messages: Vec<Message>) {
        let (mut touched, mut dropped, mut letters) = (Vec::new(), Vec::new(), Vec::new());
        let likely_batch = 1 + messages.len() / self.by_shard.len() * 5 / 4;
        let stride = messages.len().div_ceil(SAMPLES_PER_BATCH).max(1);
        let mut next_sample = fastrand::usize(..stride);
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
                KeyOutcome::Drop => dropped.push(message.id),
                KeyOutcome::DeadLetter(why) => {
                    letters.push(Letter { message, key: None, reason: Reason::NoKey(why) });
                }
            }
        }
        for shard in touched {
            let batch = std::mem::take(&mut self.by_shard[shard.index()]);
            self.actions.push(Action::Publish(shard, batch));
        }
        self.actions.extend((!letters.is_empty()).then_some(Action::DeadLetter(letters)));
        self.actions.extend((!dropped.is_empty()).then_some(Action::Drop(dropped)));
    }

    fn on_receipts(&mut self, receipts: Vec<Receipt<Message>>) {
        let mut routed = Vec::new();
        for receipt in receipts {
            match receipt {
                Receipt::Confirmed(messages) => routed.extend(messages.iter().map(|it| it.id)),
                Receipt::TooLarge(messages) => {
                    let letter = |message| Letter { message, key: None, reason: Reason::TooLarge };
                    self.actions
                        .push(Action::DeadLetter(messages.into_iter().map(letter).collect()));
                }
            }
        }
        self.actions.extend((!routed.is_empty()).then_some(Action::Finish(routed)));
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;
    use crate::config::OnMissingKey;
    use crate::key::NoKey;
    use crate::testing::{id, key_rule, keyed, message};

    /// Keys `a` and `d` belong to shards 1 and 0.
    fn machine(rule: KeyRule) -> SourceMachine {
        SourceMachine::new(rule, 2.try_into().unwrap())
    }

    fn after(machine: &mut SourceMachine, event: Event) -> Vec<Action> {
        machine.handle(event);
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
            [Action::Drop(vec![id(1)])]
        );
    }

    #[test]
    fn a_drain_is_cut_short_at_its_deadline() {
        let (mut router, now) = (machine(key_rule()), Instant::now());
        let deadline = now + Duration::from_secs(15);
        assert_eq!(after(&mut router, Event::Drain { deadline }), [Action::DrainSubscription]);
        assert_eq!((router.advance(now), router.take_actions()), (Some(deadline), vec![]));
        router.advance(deadline);
        assert_eq!(router.take_actions(), [Action::CloseSubscription]);
        assert_eq!(after(&mut router, Event::Delivered(vec![keyed(1, "a")])), []);
    }
}
