//! What a publisher has yet to send, and what nsqd has yet to confirm. It does no I/O.

use std::collections::VecDeque;
use std::sync::Arc;

use bytes::Bytes;

use super::packing::{Numbering, PackSizes, Packing};
use super::{Body, Receipt};
use crate::nsq::codec::fitting_in_one_publish;

/// Bodies for one topic. `R` says where their receipts go.
pub struct Batch<T, R> {
    pub topic: Arc<str>,
    pub bodies: Vec<T>,
    /// With none, each body is a message of its own.
    pub packing: Option<Arc<Packing<T>>>,
    pub reply_to: R,
}

/// nsqd's `--max-msg-size` and `--max-body-size`, and the size of pack that suits it.
#[derive(Clone, Copy)]
pub struct SizeLimits {
    pub message: usize,
    pub publish: usize,
    pub pack: usize,
}

pub enum Next<'a, T, R> {
    /// Plain messages, to be sent as one command.
    Publish(&'a Batch<T, R>),
    /// A topic and packs for it, to be sent as one command.
    PublishPacks(Arc<str>, Vec<Bytes>),
    Receipt(R, Receipt<T>),
}

/// An `OK` came that no command was waiting for.
#[derive(Debug)]
pub struct Unasked;

pub struct Outbox<T, R> {
    unsent: VecDeque<Batch<T, R>>,
    /// One for each command. Of those that a batch takes, only the last has it.
    unconfirmed: VecDeque<Option<Batch<T, R>>>,
    /// Commands that are in `unconfirmed` already.
    packed: VecDeque<(Arc<str>, Vec<Bytes>)>,
    numbering: Numbering<T>,
    is_rewound: bool,
}

impl<T, R> Default for Outbox<T, R> {
    fn default() -> Self {
        let (unsent, unconfirmed, packed) = Default::default();
        Self { unsent, unconfirmed, packed, numbering: Numbering::new(), is_rewound: false }
    }
}

impl<T: Body, R: Clone> Outbox<T, R> {
    pub fn push(&mut self, batch: Batch<T, R>) {
        self.unsent.push_back(batch);
    }

    pub fn has_unsent(&self) -> bool {
        !self.unsent.is_empty() || !self.packed.is_empty()
    }

    pub fn has_unconfirmed(&self) -> bool {
        !self.unconfirmed.is_empty()
    }

    pub fn next(&mut self, limits: SizeLimits) -> Option<Next<'_, T, R>> {
        let sizes = PackSizes { usual: limits.pack, max: limits.message };
        if std::mem::take(&mut self.is_rewound) {
            for (topic, empty_pack) in self.numbering.restart(sizes) {
                self.queue_packs(&topic, vec![empty_pack], limits);
            }
        }
        if let Some((topic, packs)) = self.packed.pop_front() {
            return Some(Next::PublishPacks(topic, packs));
        }
        while self.unsent.pop_front_if(|batch| batch.bodies.is_empty()).is_some() {}
        let Batch { topic, bodies, packing, reply_to } = self.unsent.front_mut()?;
        let too_large = bodies.extract_if(.., |body| body.as_ref().len() > limits.message);
        let too_large = Vec::from_iter(too_large);
        if !too_large.is_empty() {
            return Some(Next::Receipt(reply_to.clone(), Receipt::TooLarge(too_large)));
        }
        let fitting = fitting_in_one_publish(bodies, limits.publish);
        let mut batch = if fitting < bodies.len() {
            let (topic, bodies) = (Arc::clone(topic), bodies.drain(..fitting).collect());
            Batch { topic, bodies, packing: packing.clone(), reply_to: reply_to.clone() }
        } else {
            self.unsent.pop_front()?
        };
        let pack = |packing| self.numbering.pack(&batch.topic, packing, &batch.bodies, sizes);
        if let Some(packs) = batch.packing.as_ref().and_then(pack) {
            self.queue_packs(&batch.topic, packs, limits);
            *self.unconfirmed.back_mut()? = Some(batch);
            return self.next(limits);
        }
        // Where no pack fits, plain messages still lose nothing, and their reader says so.
        batch.packing = None;
        self.unconfirmed.push_back(Some(batch));
        self.unconfirmed.back()?.as_ref().map(Next::Publish)
    }

    fn queue_packs(&mut self, topic: &Arc<str>, mut packs: Vec<Bytes>, limits: SizeLimits) {
        while !packs.is_empty() {
            let rest = packs.split_off(fitting_in_one_publish(&packs, limits.publish));
            self.packed.push_back((Arc::clone(topic), std::mem::replace(&mut packs, rest)));
            self.unconfirmed.push_back(None);
        }
    }

    /// nsqd answers in order, so an `OK` is for the oldest command. It may complete a batch.
    pub fn confirm(&mut self) -> Result<Option<(R, Receipt<T>)>, Unasked> {
        let Some(batch) = self.unconfirmed.pop_front().ok_or(Unasked)? else { return Ok(None) };
        if batch.packing.is_some() {
            self.numbering.confirm(&batch.topic, batch.bodies.len());
        }
        Ok(Some((batch.reply_to, Receipt::Confirmed(batch.bodies))))
    }

    /// For a lost connection. What nsqd took is a prefix of what was sent, so sending all that is
    /// unconfirmed again keeps the order.
    pub fn rewind(&mut self) {
        let unconfirmed = self.unconfirmed.drain(..).flatten();
        self.unsent = unconfirmed.chain(self.unsent.drain(..)).collect();
        self.unsent.iter_mut().flat_map(|batch| &mut batch.bodies).for_each(T::detach);
        self.packed.clear();
        self.is_rewound = true;
    }
}
