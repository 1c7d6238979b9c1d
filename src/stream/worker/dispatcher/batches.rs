//! Fills batches, and halves one that has failed as a whole until the message at fault is alone.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::Instant;

use super::{Attempt, Dispatcher, Grouping, Key, Turn, send_next};
use crate::handler::{Failure, FailureKind};

/// Each step of that search takes a whole timeout, so it takes fewer.
const PARTS_AFTER_TIMEOUT: usize = 16;

struct Filling {
    attempts: Vec<Attempt>,
    /// What still fits.
    messages: usize,
    bytes: usize,
}

impl Dispatcher {
    /// Of at most `most` messages, with those of each key together and in order. It is empty if
    /// none is due.
    pub fn pop_batch(&mut self, turn: Turn, most: usize, now: Instant) -> Vec<Attempt> {
        let Grouping::Batches(limits) = self.grouping() else { return Vec::new() };
        let messages = most.min(limits.messages.get());
        let mut batch = Filling { attempts: Vec::new(), messages, bytes: limits.bytes };
        if turn == Turn::First {
            let is_due = self.lingers_until(now).is_none();
            while is_due
                && let Some(key) = self.ready.front().cloned()
                && self.fill(&mut batch, &key, usize::MAX, now)
            {
                self.ready.pop_front();
            }
        } else if let Some(mut keys) = self.suspected.pop_front() {
            let parts = if keys.len() == 1 { 2 } else { 1 };
            keys.retain(|key| {
                !self.fill(&mut batch, key, self.queues[key].suspects.div_ceil(parts), now)
            });
            self.suspected.extend((!keys.is_empty()).then_some(keys));
        } else {
            batch.attempts.extend(self.pop(turn, now));
        }
        batch.attempts
    }

    /// Adds up to `count` of a key's messages, and returns whether any fitted. The first of a batch
    /// does at any size.
    fn fill(&mut self, batch: &mut Filling, key: &Key, count: usize, now: Instant) -> bool {
        let queue = self.queues.get_mut(key).expect("a listed key has a queue");
        while queue.under_way < count
            && batch.messages > 0
            && let Some(size) = queue.next().map(|it| it.body.len())
            && (size <= batch.bytes || batch.attempts.is_empty())
        {
            (batch.messages, batch.bytes) = (batch.messages - 1, batch.bytes.saturating_sub(size));
            batch.attempts.push(send_next(Arc::clone(key), queue, now));
        }
        queue.under_way > 0
    }

    /// For the keys whose messages, all that they have under way, shared in the failure of a batch.
    /// None uses an attempt.
    pub fn suspect(&mut self, keys: Vec<Key>, failure: &Failure, now: Instant) {
        for key in &keys {
            let queue = self.queues.get_mut(key).expect("a key in a call has a queue");
            queue.suspects = std::mem::take(&mut queue.under_way);
        }
        let parts = match failure.kind {
            // An outage would soon leave only single messages, so it halves one batch in each pause.
            FailureKind::Unavailable if self.is_backing_off() => 1,
            FailureKind::TimedOut => PARTS_AFTER_TIMEOUT,
            _ => 2,
        };
        let earlier = self.unavailable.take();
        if failure.is_unavailable() {
            self.note_unavailable(&keys[0], earlier, failure.delay, now);
        }
        self.suspected.extend(keys.chunks(keys.len().div_ceil(parts)).map(<[Key]>::to_vec));
    }

    /// Whether this key or another has more that could have gone into the key's batch.
    pub fn has_more(&self, key: &str) -> bool {
        !self.ready.is_empty() || self.queues[key].next().is_some()
    }

    pub(super) fn linger(&self) -> Duration {
        if let Grouping::Batches(limits) = self.grouping() { limits.linger } else { Duration::ZERO }
    }

    /// If the ready messages are too few for a batch, and may still wait for more.
    pub(super) fn lingers_until(&self, now: Instant) -> Option<Instant> {
        let Grouping::Batches(limits) = self.grouping() else { return None };
        let until =
            self.ready_since().filter(|&at| now < at && self.ready.len() < self.full_batch)?;
        let ready = self.ready.iter().flat_map(|key| self.queues[key].messages());
        let (count, bytes) = ready
            .take(self.full_batch)
            .fold((0, 0), |(n, bytes), it| (n + 1, bytes + it.body.len()));
        (count < self.full_batch && bytes < limits.bytes).then_some(until)
    }
}
