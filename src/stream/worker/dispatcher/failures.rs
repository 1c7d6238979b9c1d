//! What follows a failure: another try, a pause for the whole shard, or a dead letter.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::Instant;

use super::key_queue::Failing;
use super::{Dispatcher, Grouping, Key, Policy};
use crate::config::OnExhausted;
use crate::handler::{Failure, FailureKind};
use crate::nsq::MessageId;
use crate::stream::dead_letter::{Letter, Reason};
use crate::sys::backoff::Backoff;

/// Since a call found the handler unavailable, with no answer after it.
pub struct Unavailable {
    key: Key,
    /// Present once a call for another key has found that too.
    outage: Option<Backoff>,
}

impl Dispatcher {
    /// For the key's head, once the handler has none of its messages. Schedules the next try, or
    /// returns a dead letter, behind which the key waits.
    pub fn failed(&mut self, key: &Key, failure: &Failure, now: Instant) -> Option<Letter> {
        let &Failure { kind, ref reason, delay, .. } = failure;
        let queue = self.queues.get_mut(key).expect("a key in a call has a queue");
        let Policy { max_attempts, on_exhausted, retries, outages, .. } = self.policy;
        (queue.under_way, queue.suspects, queue.run) = (0, 0, None);
        self.blocked -= queue.blocked();
        let failing = queue.failing.get_or_insert_with(|| {
            let (error, is_own, is_postponed) = Default::default();
            Box::new(Failing { error, is_own, is_postponed, retries, outages })
        });
        failing.error.clone_from(reason);
        failing.is_own |= !matches!(kind, FailureKind::Reject | FailureKind::Unavailable);
        failing.is_postponed = kind == FailureKind::Postponed;
        let is_unavailable = kind == FailureKind::Unavailable;
        let backoff = if is_unavailable { &mut failing.outages } else { &mut failing.retries };
        let due = (now + delay.unwrap_or(backoff.next_pause()), queue.head.id);
        self.blocked += queue.blocked();

        let earlier = self.unavailable.take();
        match kind {
            FailureKind::Reject => return Some(self.letter(key, Reason::Rejected(reason.clone()))),
            FailureKind::Unavailable => self.note_unavailable(key, earlier, delay, now),
            FailureKind::Postponed => {}
            _ if !(1..=queue.attempts).contains(&max_attempts) => {
                queue.attempts = queue.attempts.saturating_add(1)
            }
            _ if on_exhausted == OnExhausted::Park => {
                self.exhausted.insert(Arc::clone(key));
                return None;
            }
            _ => return Some(self.letter(key, Reason::MaxAttempts(reason.clone()))),
        }
        self.delayed.insert(due, Arc::clone(key));
        None
    }

    /// Such answers for one key may be about that key. Across keys, or with a delay, they pause the
    /// shard.
    pub(super) fn note_unavailable(
        &mut self,
        key: &Key,
        earlier: Option<Unavailable>,
        delay: Option<Duration>,
        now: Instant,
    ) {
        let across_keys =
            |it: Unavailable| it.outage.or((it.key != *key).then_some(self.policy.outages));
        let mut outage = earlier.and_then(across_keys);
        let backoff = outage.as_mut().filter(|_| self.backoff_until.is_none());
        let pause = delay.or_else(|| backoff.map(Backoff::next_pause));
        self.backoff_until = self.backoff_until.max(pause.map(|pause| now + pause));
        self.unavailable = Some(Unavailable { key: Arc::clone(key), outage });
    }

    /// Tries a failing key now. One that has used its attempts gets them all again.
    pub fn retry(&mut self, key: &str) {
        let (is_exhausted, withdrawn) = (self.is_exhausted(key), self.withdraw(key));
        let Some(queue) = self.queues.get_mut(key) else { return };
        if let Some(failing) = &mut queue.failing {
            (failing.retries, failing.outages) = (self.policy.retries, self.policy.outages);
        }
        queue.attempts = if is_exhausted { 1 } else { queue.attempts };
        let is_batching = matches!(self.policy.grouping, Grouping::Batches(_));
        let keys = if is_batching { &mut self.retries } else { &mut self.ready };
        withdrawn.into_iter().for_each(|key| keys.push_front(key));
    }

    /// For the head of a key that is on no list.
    pub fn letter(&mut self, key: &Key, reason: Reason) -> Letter {
        let queue = self.queues.get_mut(key).expect("a withdrawn key has a queue");
        (queue.under_way, queue.suspects) = (1, 0);
        Letter { message: queue.head.clone(), key: Some(Arc::clone(key)), reason }
    }

    /// Dead letters for a withdrawn key's head, and for those behind it that are below `end`.
    pub fn drop_from(&mut self, key: &Key, end: Option<MessageId>) -> Vec<Letter> {
        let queue = self.queues.get_mut(key).expect("a withdrawn key has a queue");
        let behind = queue.behind.iter().take_while(|it| end.is_none_or(|end| it.id < end));
        (queue.under_way, queue.suspects) = (1 + behind.count(), 0);
        queue.is_being_dropped = true;
        let letter =
            |message| Letter { message, key: Some(Arc::clone(key)), reason: Reason::Dropped };
        queue.messages().take(queue.under_way).cloned().map(letter).collect()
    }

    pub fn is_exhausted(&self, key: &str) -> bool {
        self.exhausted.contains(key)
    }

    /// Whether the whole shard waits for an unavailable handler.
    pub fn is_backing_off(&self) -> bool {
        self.backoff_until.is_some()
    }

    /// The same, or it is just trying the handler again.
    pub fn is_in_outage(&self) -> bool {
        self.is_backing_off() || self.unavailable.as_ref().is_some_and(|it| it.outage.is_some())
    }
}
