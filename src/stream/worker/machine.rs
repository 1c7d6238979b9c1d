//! A shard owner's decisions: which call may start, what may be finished, and when a drain ends.
//!
//! ```text
//! Running ──► Draining ──► AwaitingCalls ──► Stopped
//! ```
//!
//! A lost lease goes straight to `Stopped`.

use std::time::Duration;

use tokio::time::Instant;

use super::dispatcher::{Dispatcher, KeyHead, Stuck};
use crate::config;
use crate::handler::Failure;
use crate::key::Shard;
use crate::nsq::{Body, Message, MessageId};
use crate::records::StuckKey;
use crate::stream::dead_letter::{Letter, Reason};
use crate::stream::key_rule::{KeyOutcome, KeyRule};
use crate::telemetry::shortened;

/// How long running calls get once a drain is cut short.
const CALL_GRACE: Duration = Duration::from_secs(2);
/// A key whose call has had no answer for this long counts as stuck.
const SLOW_KEY: Duration = Duration::from_secs(5);
const INSPECT_INTERVAL: Duration = Duration::from_secs(1);

pub enum Event<'a> {
    Delivered(Vec<Message>),
    /// The end of a call that [`ShardMachine::start_call`] gave out.
    Answered(KeyHead, Result<(), Failure>),
    LettersConfirmed(Vec<Letter>),
    Paused(bool),
    Reloaded(&'a config::Handler),
    Drain {
        deadline: Instant,
    },
    /// The subscription has ended.
    Drained,
    LeaseLost,
}

#[derive(Debug, PartialEq)]
pub enum Action {
    DeadLetter(Vec<Letter>),
    Finish(Vec<MessageId>),
    /// Finishes messages that have no key, and are not to be kept.
    Drop(Vec<MessageId>),
    ShowStuck(Option<StuckKey>),
    DrainSubscription,
    ReportDrainTimeout,
    /// The last action. Calls that still run are cancelled, and what is unfinished is requeued.
    CloseSubscription,
}

#[derive(Clone, Copy, PartialEq)]
enum Phase {
    Running,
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
    rule: KeyRule,
    dispatcher: Dispatcher,
    paused: bool,
    running_calls: usize,
    /// Since the last [`Self::advance`], which finishes them as one batch.
    finished: Vec<MessageId>,
    inspect_at: Instant,
    actions: Vec<Action>,
}

impl ShardMachine {
    pub fn new(
        shard: Shard,
        rule: KeyRule,
        settings: &config::Handler,
        paused: bool,
        now: Instant,
    ) -> Self {
        Self {
            phase: Phase::Running,
            shard,
            rule,
            dispatcher: Dispatcher::new(settings),
            paused,
            running_calls: 0,
            finished: Vec::new(),
            inspect_at: now,
            actions: Vec::new(),
        }
    }

    /// Call [`Self::advance`] after each event, or each run of them.
    pub fn handle(&mut self, event: Event<'_>, now: Instant) {
        match event {
            _ if self.phase == Phase::Stopped => {}
            Event::Delivered(messages) if self.is_dispatching() => self.accept(messages, now),
            Event::Answered(head, answer) => self.on_answer(head, answer, now),
            Event::LettersConfirmed(letters) => {
                for Letter { message, key, .. } in letters {
                    self.finished.push(message.id);
                    key.into_iter().for_each(|key| self.dispatcher.move_on(key, now));
                }
            }
            Event::Paused(paused) => {
                self.paused = paused;
                self.dispatcher.restart_clocks(now);
            }
            Event::Reloaded(settings) => self.dispatcher.reload(settings),
            Event::Drain { deadline } if self.phase == Phase::Running => {
                self.phase = Phase::Draining { deadline };
                self.actions.push(Action::DrainSubscription);
            }
            Event::Drained if self.is_dispatching() => self.await_calls(now),
            Event::LeaseLost => self.stop(),
            Event::Delivered(_) | Event::Drain { .. } | Event::Drained => {}
        }
    }

    /// Does whatever is due, and returns when something will be due next.
    pub fn advance(&mut self, now: Instant) -> Instant {
        self.finish();
        if self.inspect_at <= now {
            self.inspect_at = now + INSPECT_INTERVAL;
            self.actions.push(Action::ShowStuck(self.most_stuck(now)));
        }
        let retry_at = self.dispatcher.wake(now);
        match self.phase {
            Phase::Draining { deadline } if deadline <= now => {
                self.actions.push(Action::ReportDrainTimeout);
                self.await_calls(now);
            }
            Phase::Draining { .. } if self.cannot_drain() => self.await_calls(now),
            _ => {}
        }
        let deadline = match self.phase {
            Phase::AwaitingCalls { deadline } if self.running_calls == 0 || deadline <= now => {
                self.stop();
                None
            }
            Phase::Draining { deadline } | Phase::AwaitingCalls { deadline } => Some(deadline),
            Phase::Running | Phase::Stopped => None,
        };
        retry_at.into_iter().chain(deadline).fold(self.inspect_at, Instant::min)
    }

    pub fn take_actions(&mut self) -> Vec<Action> {
        std::mem::take(&mut self.actions)
    }

    /// Whether it still takes messages and starts calls.
    pub fn is_dispatching(&self) -> bool {
        matches!(self.phase, Phase::Running | Phase::Draining { .. })
    }

    pub fn has_call(&self) -> bool {
        self.is_dispatching() && !self.paused && self.dispatcher.has_ready()
    }

    /// The next message to give to the handler. Ask only with a free slot, under a lease that holds.
    pub fn start_call(&mut self) -> Option<KeyHead> {
        let head = self.has_call().then(|| self.dispatcher.pop())??;
        self.running_calls += 1;
        Some(head)
    }

    /// Dead-letters the message that `key` is stuck on, and returns its ID. `cancel` must end the
    /// key's call, if one is running.
    pub fn skip(
        &mut self,
        key: &str,
        cancel: impl FnOnce() -> Option<KeyHead>,
        now: Instant,
    ) -> Option<MessageId> {
        if !self.is_dispatching() || !self.dispatcher.is_stuck(key, SLOW_KEY, now) {
            return None;
        }
        let cancelled = cancel().inspect(|_| self.running_calls -= 1);
        let KeyHead { key, message, .. } = cancelled.or_else(|| self.dispatcher.withdraw(key))?;
        let id = message.id;
        let letter = Letter { message, key: Some(key), reason: Reason::Skipped };
        self.actions.push(Action::DeadLetter(vec![letter]));
        Some(id)
    }

    fn accept(&mut self, messages: Vec<Message>, now: Instant) {
        let (mut dropped, mut letters) = (Vec::new(), Vec::new());
        for mut message in messages {
            let body = message.body.clone();
            message.detach();
            match self.rule.apply(&body) {
                KeyOutcome::Key(key) => self.dispatcher.push(&key, message, now),
                KeyOutcome::Drop => dropped.push(message.id),
                KeyOutcome::DeadLetter(why) => {
                    letters.push(Letter { message, key: None, reason: Reason::NoKey(why) });
                }
            }
        }
        self.actions.extend((!dropped.is_empty()).then_some(Action::Drop(dropped)));
        self.actions.extend((!letters.is_empty()).then_some(Action::DeadLetter(letters)));
    }

    fn on_answer(&mut self, head: KeyHead, answer: Result<(), Failure>, now: Instant) {
        self.running_calls -= 1;
        match answer {
            Ok(()) => {
                self.finished.push(head.message.id);
                self.dispatcher.succeeded(head.key, now);
            }
            Err(failure) => {
                let letter = self.dispatcher.failed(head, failure, now);
                self.actions.extend(letter.map(|letter| Action::DeadLetter(vec![letter])));
            }
        }
    }

    /// Under a pause or with the handler unavailable, what is held is better left to the next owner.
    fn cannot_drain(&self) -> bool {
        self.dispatcher.only_waits() && (self.paused || self.dispatcher.is_backing_off())
    }

    fn await_calls(&mut self, now: Instant) {
        self.phase = Phase::AwaitingCalls { deadline: now + CALL_GRACE };
    }

    fn stop(&mut self) {
        self.finish();
        self.phase = Phase::Stopped;
        self.actions.push(Action::CloseSubscription);
    }

    fn finish(&mut self) {
        if !self.finished.is_empty() {
            self.actions.push(Action::Finish(std::mem::take(&mut self.finished)));
        }
    }

    fn most_stuck(&self, now: Instant) -> Option<StuckKey> {
        let Stuck { key, waited, error, keys } =
            self.dispatcher.most_stuck(SLOW_KEY, now).filter(|_| !self.paused)?;
        Some(StuckKey {
            shard: self.shard,
            key: shortened(key),
            seconds: waited.as_secs(),
            error: error.map(str::to_owned),
            keys: keys as u64,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::{config, id, key_rule, keyed};

    const DRAIN_TIMEOUT: Duration = Duration::from_secs(15);

    /// Holds one message for each letter of `keys`, numbered from 0.
    fn holding(keys: &str, now: Instant) -> ShardMachine {
        let mut worker = ShardMachine::new(Shard(0), key_rule(), &config(1).handler, false, now);
        let messages = (0..).zip(keys.chars()).map(|(n, key)| keyed(n, &key.to_string()));
        worker.handle(Event::Delivered(messages.collect()), now);
        worker
    }

    fn after(worker: &mut ShardMachine, event: Event<'_>, now: Instant) -> Vec<Action> {
        worker.handle(event, now);
        at(worker, now)
    }

    fn at(worker: &mut ShardMachine, now: Instant) -> Vec<Action> {
        worker.advance(now);
        let mut actions = worker.take_actions();
        actions.retain(|action| !matches!(action, Action::ShowStuck(_)));
        actions
    }

    #[test]
    fn a_message_is_finished_only_once_it_is_handled_or_its_dead_letter_is_confirmed() {
        let now = Instant::now();
        let mut worker = holding("ab", now);
        let (a, b) = (worker.start_call().unwrap(), worker.start_call().unwrap());
        assert_eq!(at(&mut worker, now), []);
        assert_eq!(
            after(&mut worker, Event::Answered(a, Ok(())), now),
            [Action::Finish(vec![id(0)])]
        );
        let rejected = after(&mut worker, Event::Answered(b, Err(Failure::reject("no"))), now);
        let Ok([Action::DeadLetter(letters)]) = <[_; 1]>::try_from(rejected) else { panic!() };
        let confirmed = Event::LettersConfirmed(letters);
        assert_eq!(after(&mut worker, confirmed, now), [Action::Finish(vec![id(1)])]);
    }

    #[test]
    fn a_drain_that_runs_out_of_time_starts_no_call_and_waits_for_those_that_run() {
        let now = Instant::now();
        let (mut worker, deadline) = (holding("aa", now), now + DRAIN_TIMEOUT);
        assert_eq!(after(&mut worker, Event::Drain { deadline }, now), [Action::DrainSubscription]);
        let running = worker.start_call().unwrap();
        assert_eq!(at(&mut worker, deadline), [Action::ReportDrainTimeout]);
        worker.handle(Event::Answered(running, Ok(())), deadline);
        assert!(worker.start_call().is_none());
        assert_eq!(
            at(&mut worker, deadline),
            [Action::Finish(vec![id(0)]), Action::CloseSubscription]
        );
    }

    #[test]
    fn a_call_that_never_ends_does_not_hold_the_shard_for_ever() {
        let now = Instant::now();
        let mut worker = holding("a", now);
        worker.start_call().unwrap();
        assert_eq!(after(&mut worker, Event::Drained, now), []);
        assert_eq!(at(&mut worker, now + CALL_GRACE), [Action::CloseSubscription]);
    }

    #[test]
    fn a_paused_shard_starts_no_call_and_gives_up_a_drain_at_once() {
        let now = Instant::now();
        let mut worker = holding("a", now);
        worker.handle(Event::Paused(true), now);
        assert!(worker.start_call().is_none());
        let drained = after(&mut worker, Event::Drain { deadline: now + DRAIN_TIMEOUT }, now);
        assert_eq!(drained, [Action::DrainSubscription, Action::CloseSubscription]);
    }

    #[test]
    fn a_lost_lease_finishes_what_was_handled_and_waits_for_nothing() {
        let now = Instant::now();
        let mut worker = holding("ab", now);
        let (a, _running) = (worker.start_call().unwrap(), worker.start_call().unwrap());
        worker.handle(Event::Answered(a, Ok(())), now);
        let actions = after(&mut worker, Event::LeaseLost, now);
        assert_eq!(actions, [Action::Finish(vec![id(0)]), Action::CloseSubscription]);
    }

    #[test]
    fn only_a_stuck_key_is_skipped_and_its_next_message_waits_for_the_dead_letter() {
        let now = Instant::now();
        let mut worker = holding("aa", now);
        let running = worker.start_call();
        assert_eq!(worker.skip("a", || panic!("its call must go on"), now), None);
        assert_eq!(worker.skip("a", || running, now + SLOW_KEY), Some(id(0)));
        assert!(matches!(at(&mut worker, now + SLOW_KEY)[..], [Action::DeadLetter(_)]));
        assert!(!worker.has_call());
    }
}
