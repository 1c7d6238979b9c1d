//! What one source has published to one home and has no receipt for, oldest first.

use std::collections::VecDeque;
use std::time::Duration;

use tokio::time::Instant;

use crate::nsq::{Body, Message};

/// A home that owes a receipt for this long is taken to be down. The other homes' shards may wait
/// that long for room in the window.
const SILENCE: Duration = Duration::from_millis(750);

#[derive(Default)]
pub struct Unconfirmed {
    batches: VecDeque<Batch>,
    len: usize,
    /// How many of them wait for other sources, so that the home owes no receipt for them.
    waiting: usize,
    silent_at: Option<Instant>,
}

/// Of one shard.
struct Batch {
    messages: VecDeque<Message>,
    latest: i64,
}

impl Unconfirmed {
    pub fn len(&self) -> usize {
        self.len
    }

    pub fn waiting(&self) -> usize {
        self.waiting
    }

    pub fn is_owed(&self) -> bool {
        self.len > self.waiting
    }

    pub fn silent_at(&self) -> Option<Instant> {
        self.silent_at.filter(|_| self.is_owed())
    }

    pub fn is_silent(&self, now: Instant) -> bool {
        self.silent_at().is_some_and(|at| at <= now)
    }

    /// The highest timestamp of the batches that are not wholly confirmed.
    pub fn latest(&self) -> i64 {
        self.batches.iter().map(|batch| batch.latest).fold(i64::MIN, i64::max)
    }

    pub fn add(&mut self, batch: &[Message], now: Instant) {
        self.restart_if_not_owed(now);
        let latest = batch.iter().map(|it| it.timestamp).fold(i64::MIN, i64::max);
        self.batches.push_back(Batch { messages: batch.to_vec().into(), latest });
        self.len += batch.len();
    }

    pub fn set_waiting(&mut self, count: usize, now: Instant) {
        self.restart_if_not_owed(now);
        self.waiting = count;
    }

    fn restart_if_not_owed(&mut self, now: Instant) {
        self.silent_at = self.silent_at().or(Some(now + SILENCE));
    }

    /// Removes the first of `confirmed`, as far as they are the oldest of one of the first `depth`
    /// batches. A receipt can end within a batch, or span several. Returns how many they were.
    pub fn remove_oldest(&mut self, confirmed: &[Message], depth: usize, now: Instant) -> usize {
        let in_common = |batch: &Batch| {
            std::iter::zip(&batch.messages, confirmed).take_while(|(a, b)| a.id == b.id).count()
        };
        let mut counts = self.batches.iter().take(depth).map(in_common).enumerate();
        let Some((index, count)) = counts.find(|&(_, count)| count > 0) else { return 0 };
        self.batches[index].messages.drain(..count);
        if self.batches[index].messages.is_empty() {
            self.batches.remove(index);
        }
        (self.len, self.silent_at) = (self.len - count, Some(now + SILENCE));
        count
    }

    pub fn remove(&mut self, messages: &[Message]) {
        self.batches.retain_mut(|batch| {
            batch.messages.retain(|message| messages.iter().all(|it| it.id != message.id));
            !batch.messages.is_empty()
        });
        self.len = self.batches.iter().map(|batch| batch.messages.len()).sum();
    }

    /// For a long wait.
    pub fn detach(&mut self) -> impl Iterator<Item = &Message> {
        self.batches.iter_mut().flat_map(|batch| &mut batch.messages).for_each(Body::detach);
        self.batches.iter().flat_map(|batch| &batch.messages)
    }
}
