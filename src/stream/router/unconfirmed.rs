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
    messages: VecDeque<Message>,
    silent_at: Option<Instant>,
}

impl Unconfirmed {
    pub fn len(&self) -> usize {
        self.messages.len()
    }

    pub fn silent_at(&self) -> Option<Instant> {
        self.silent_at.filter(|_| self.len() > 0)
    }

    pub fn is_silent(&self, now: Instant) -> bool {
        self.silent_at().is_some_and(|at| at <= now)
    }

    pub fn add(&mut self, batch: &[Message], now: Instant) {
        self.silent_at = self.silent_at().or(Some(now + SILENCE));
        self.messages.extend(batch.iter().cloned());
    }

    /// Removes `batch` if it is the oldest here, as a confirmed one is.
    pub fn remove_oldest(&mut self, batch: &[Message], now: Instant) -> bool {
        let oldest = self.messages.iter().take(batch.len());
        let is_oldest = oldest.map(|it| it.id).eq(batch.iter().map(|it| it.id));
        if is_oldest {
            self.messages.drain(..batch.len());
            self.silent_at = Some(now + SILENCE);
        }
        is_oldest
    }

    pub fn remove(&mut self, batch: &[Message]) {
        self.messages.retain(|message| batch.iter().all(|it| it.id != message.id));
    }

    /// For a long wait.
    pub fn detach(&mut self) -> impl Iterator<Item = &Message> {
        self.messages.iter_mut().for_each(Body::detach);
        self.messages.iter()
    }
}
