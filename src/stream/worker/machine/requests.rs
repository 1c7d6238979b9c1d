//! What an operator can see of a shard's waiting keys, and do about one.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use tokio::time::Instant;

use super::{Action, Phase, ShardMachine};
use crate::nsq::MessageId;
use crate::records::{KeyState, WaitingKey};
use crate::stream::dead_letter::Reason;
use crate::stream::worker::dispatcher::{Attempt, KeyQueue};

/// A key that has waited for less than this is not listed, even if it is failing.
const LIST_AFTER: Duration = Duration::from_secs(1);

impl ShardMachine {
    /// Dead-letters the message that `key` is stuck on, unless `only` names another, and returns its
    /// ID. `cancel` must end the calls that have a message of the key, and return all their messages.
    pub fn skip(
        &mut self,
        key: &str,
        only: Option<&str>,
        cancel: impl FnOnce() -> Vec<Attempt>,
        now: Instant,
    ) -> Option<MessageId> {
        let queue = self.dispatcher.queue(key).filter(|it| it.is_stuck(now))?;
        let (id, last_error) = (queue.head.id, queue.error().map(str::to_owned));
        if !self.is_dispatching() || only.is_some_and(|it| it != id.to_string()) {
            return None;
        }
        let key = self.withdraw(key, cancel)?;
        let letter = self.dispatcher.letter(&key, Reason::Skipped { last_error });
        self.dead_letter(vec![letter]);
        Some(id)
    }

    pub fn retry(&mut self, key: &str) {
        self.dispatcher.retry(key);
    }

    /// Starts to dead-letter all that waits for a stuck or parked key, unless `only_at` names a
    /// message that is not its oldest. `cancel` is as for a skip.
    pub fn drop_key(
        &mut self,
        key: &str,
        only_at: Option<&str>,
        cancel: impl FnOnce() -> Vec<Attempt>,
        now: Instant,
    ) {
        let queue = self.dispatcher.queue(key);
        if only_at.is_some_and(|id| queue.is_none_or(|it| it.head.id.to_string() != id)) {
            return;
        }
        let is_due =
            self.parking.parked_at(key).is_some() || queue.is_some_and(|it| it.is_stuck(now));
        if !is_due || self.phase != Phase::Running || self.dropping.contains_key(key) {
            return;
        }
        // As a parked key, each of its batches is borrowed, which is where a drop goes on.
        self.park(key, now);
        self.dropping.insert(key.into(), None);
        if let Some(key) = self.withdraw(key, cancel) {
            let letters = self.dispatcher.drop_from(&key, None);
            self.dead_letter(letters);
        }
    }

    /// For a key whose next messages have just been borrowed.
    pub(super) fn go_on_dropping(&mut self, key: &Arc<str>, is_last: bool) {
        let (end, queue) = (self.dropping[key], self.dispatcher.queue(key));
        let is_old = |id: MessageId| end.is_none_or(|end| id < end);
        let has_old = queue.is_some_and(|it| is_old(it.head.id));
        let has_new = queue.is_some_and(|it| !is_old(it.newest().id));
        if has_old && self.dispatcher.withdraw(key).is_some() {
            let letters = self.dispatcher.drop_from(key, end);
            self.dead_letter(letters);
        }
        if is_last || has_new {
            self.dropping.remove(key);
        }
    }

    /// Asks for copies of a key's oldest messages, which come as [`Action::Peeked`].
    pub fn peek(&mut self, ticket: u64, key: &str, count: usize) {
        match self.dispatcher.queue(key).filter(|queue| !queue.is_parked) {
            Some(queue) => {
                let oldest = queue.messages().take(count).cloned();
                self.actions.push(Action::Peeked(ticket, oldest.collect()));
            }
            None => self.parking.peek(ticket, key, count),
        }
    }

    /// `None` if the owner has no message of it.
    pub fn waiting_key(&self, key: &str, now: Instant) -> Option<WaitingKey> {
        let (queue, parked_at) = (self.dispatcher.queue(key), self.parking.parked_at(key));
        let state = match queue {
            _ if self.dropping.contains_key(key) => KeyState::Dropping,
            Some(queue) if queue.is_being_dropped() => KeyState::Dropping,
            _ if self.dispatcher.is_exhausted(key) => KeyState::Exhausted,
            Some(queue) if queue.is_postponed() => KeyState::Postponed,
            Some(queue) if queue.error().is_some() => KeyState::Failing,
            Some(queue) if queue.is_stuck(now) => KeyState::Unanswered,
            _ if self.steering.is_paused => KeyState::Paused,
            _ => KeyState::Flowing,
        };
        let since = queue.filter(|_| state != KeyState::Flowing).map(|it| it.since);
        let since = since.or(parked_at).or(queue.map(|it| it.since))?;
        let in_queue = || queue.map_or(0, KeyQueue::len) as u64;
        Some(WaitingKey {
            key: key.to_owned(),
            shard: self.shard,
            state,
            parked: parked_at.is_some(),
            messages: parked_at.map_or_else(in_queue, |_| self.parking.waiting_in(key)),
            counting: parked_at.is_some() && self.parking.is_counting(),
            seconds: (now - since).as_secs(),
            oldest_ms: queue.map(|it| it.head.timestamp as u64 / 1_000_000),
            error: queue.and_then(KeyQueue::error).map(str::to_owned),
            message: queue.map(|it| it.head.id.to_string()),
            paused: self.steering.is_paused,
        })
    }

    /// Those that are stuck or parked, in the order of their keys.
    pub(super) fn waiting_keys(&self, now: Instant) -> Vec<WaitingKey> {
        let stuck = self
            .dispatcher
            .queues()
            .filter(|(_, queue)| queue.is_stuck(now) && now - queue.since >= LIST_AFTER);
        let keys = BTreeSet::from_iter(stuck.map(|(key, _)| key).chain(self.parking.lanes()));
        keys.into_iter().filter_map(|key| self.waiting_key(key, now)).collect()
    }

    fn withdraw(&mut self, key: &str, cancel: impl FnOnce() -> Vec<Attempt>) -> Option<Arc<str>> {
        let cancelled = cancel();
        self.in_calls -= cancelled.len();
        self.dispatcher.recall(cancelled);
        self.dispatcher.withdraw(key)
    }
}
