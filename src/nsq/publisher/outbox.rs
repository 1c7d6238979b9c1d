//! What a publisher has yet to send, and what nsqd has yet to confirm. It does no I/O.

use std::collections::VecDeque;
use std::sync::Arc;

use super::{Body, Receipt};
use crate::nsq::codec::fitting_in_one_publish;

/// Bodies for one topic. `R` says where their receipts go.
pub struct Batch<T, R> {
    pub topic: Arc<str>,
    pub bodies: Vec<T>,
    pub reply_to: R,
}

/// nsqd's `--max-msg-size` and `--max-body-size`.
#[derive(Clone, Copy)]
pub struct SizeLimits {
    pub message: usize,
    pub publish: usize,
}

pub enum Next<'a, T, R> {
    /// To be sent as one command.
    Publish(&'a Batch<T, R>),
    Receipt(R, Receipt<T>),
}

pub struct Outbox<T, R> {
    unsent: VecDeque<Batch<T, R>>,
    unconfirmed: VecDeque<Batch<T, R>>,
}

impl<T, R> Default for Outbox<T, R> {
    fn default() -> Self {
        Self { unsent: VecDeque::new(), unconfirmed: VecDeque::new() }
    }
}

impl<T: Body, R: Clone> Outbox<T, R> {
    pub fn push(&mut self, batch: Batch<T, R>) {
        self.unsent.push_back(batch);
    }

    pub fn has_unsent(&self) -> bool {
        !self.unsent.is_empty()
    }

    pub fn has_unconfirmed(&self) -> bool {
        !self.unconfirmed.is_empty()
    }

    pub fn next(&mut self, limits: SizeLimits) -> Option<Next<'_, T, R>> {
        while self.unsent.pop_front_if(|batch| batch.bodies.is_empty()).is_some() {}
        let Batch { topic, bodies, reply_to } = self.unsent.front_mut()?;
        let too_large = bodies.extract_if(.., |body| body.as_ref().len() > limits.message);
        let too_large = Vec::from_iter(too_large);
        if !too_large.is_empty() {
            return Some(Next::Receipt(reply_to.clone(), Receipt::TooLarge(too_large)));
        }
        let fitting = fitting_in_one_publish(bodies, limits.publish);
        let batch = if fitting < bodies.len() {
            let bodies = bodies.drain(..fitting).collect();
            Batch { topic: Arc::clone(topic), bodies, reply_to: reply_to.clone() }
        } else {
            self.unsent.pop_front()?
        };
        self.unconfirmed.push_back(batch);
        self.unconfirmed.back().map(Next::Publish)
    }

    /// nsqd answers in order, so an `OK` confirms the oldest batch sent, if there is one.
    pub fn confirm(&mut self) -> Option<(R, Receipt<T>)> {
        let Batch { bodies, reply_to, .. } = self.unconfirmed.pop_front()?;
        Some((reply_to, Receipt::Confirmed(bodies)))
    }

    /// For a lost connection. What nsqd took is a prefix of what was sent, so sending all that is
    /// unconfirmed again keeps the order.
    pub fn rewind(&mut self) {
        self.unconfirmed.append(&mut self.unsent);
        std::mem::swap(&mut self.unconfirmed, &mut self.unsent);
        self.unsent.iter_mut().flat_map(|batch| &mut batch.bodies).for_each(T::detach);
    }
}
