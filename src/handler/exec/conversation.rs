//! The lines that one child is given, and which call each of its answers is for. It does no I/O.

use std::collections::HashMap;
use std::sync::{Arc, Weak};
use std::time::Duration;

use parking_lot::Mutex;
use serde::Serialize;
use tokio::time::Instant;

use super::unanswered::{Name, Overdue, Unanswered};
use crate::handler::delivery::write_line;
use crate::handler::event::ShardEvent;
use crate::handler::{Delivery, Failure, Reply};
use crate::key::Shard;

const BATCH_PREFIX: &str = "batch-";

/// For each message of a batch, the answer that it has had by itself. The call's reply is for the rest.
pub type OwnAnswers = Mutex<Vec<Option<Result<(), Failure>>>>;

pub enum Request {
    Delivery(Delivery),
    /// The caller holds the answers while it waits, so a dead `Weak` means that it gave up.
    Batch(Vec<Delivery>, Weak<OwnAnswers>),
    Event(ShardEvent),
}

#[derive(Serialize)]
struct BatchLine<'a> {
    shard: Shard,
    epoch: u64,
    id: &'a str,
    deliveries: &'a [Delivery],
}

#[derive(Serialize)]
struct EventLine<'a> {
    #[serde(flatten)]
    event: ShardEvent,
    id: &'a str,
}

struct OpenBatch {
    /// The ID and the key of each message.
    messages: Vec<(String, Arc<str>)>,
    answers: Weak<OwnAnswers>,
    unanswered: usize,
}

#[derive(Default)]
pub struct Conversation {
    unanswered: Unanswered,
    batches: HashMap<Name, OpenBatch>,
    /// The batch of each message that has no answer, and its place there.
    places: HashMap<Name, (Arc<Name>, usize)>,
    batches_written: u64,
}

impl Conversation {
    /// Adds the lines for `calls` to `text`, which follows `written` bytes. A batch is left in
    /// `calls` while the child may still be on one of its keys, for a call that was given up.
    pub fn write(
        &mut self,
        calls: &mut Vec<(Request, Reply)>,
        text: &mut Vec<u8>,
        written: u64,
        now: Instant,
    ) {
        for (request, reply) in std::mem::take(calls) {
            let offset = written + text.len() as u64;
            match request {
                _ if !request.is_wanted(&reply) => {}
                Request::Batch(ref batch, _) if self.is_busy_with(batch) => {
                    calls.push((request, reply))
                }
                Request::Batch(batch, answers) => {
                    let name = self.open(&batch, answers);
                    let (shard, epoch) = (name.0, batch[0].epoch());
                    write_line(text, &BatchLine { shard, epoch, id: &name.1, deliveries: &batch });
                    self.unanswered.add(name, offset, reply, now);
                }
                Request::Delivery(delivery) => {
                    if self.unanswered.add((delivery.shard, delivery.id()), offset, reply, now) {
                        write_line(text, &delivery);
                    }
                }
                Request::Event(event) => {
                    let id = format!("{}-{}", event.event, event.epoch);
                    if self.unanswered.add((Shard(event.shard), id.clone()), offset, reply, now) {
                        write_line(text, &EventLine { event, id: &id });
                    }
                }
            }
        }
    }

    /// Returns whether the child had been given that line or message.
    pub fn answer(&mut self, name: &Name, result: Result<(), Failure>) -> bool {
        if let Some((of_batch, index)) = self.places.remove(name) {
            let batch = self.batches.get_mut(&of_batch).expect("a place is in an open batch");
            batch
                .answers
                .upgrade()
                .into_iter()
                .for_each(|it| it.lock()[index] = Some(result.clone()));
            batch.unanswered -= 1;
            return batch.unanswered > 0 || self.answer(&of_batch, Ok(()));
        }
        for (id, _) in self.batches.remove(name).into_iter().flat_map(|it| it.messages) {
            self.places.remove(&(name.0, id));
        }
        // A child may answer for "the rest" of a batch when none is left.
        let number = name.1.strip_prefix(BATCH_PREFIX).and_then(|it| it.parse::<u64>().ok());
        self.unanswered.answer(name, result) || number.is_some_and(|it| it < self.batches_written)
    }

    pub fn awaits_answer(&self) -> bool {
        !self.unanswered.is_empty()
    }

    /// See [`Unanswered::expire`].
    pub fn expire(&mut self, read: u64, limit: Duration, now: Instant) -> Result<(), Overdue> {
        self.unanswered.expire(read, limit, now)
    }

    fn open(&mut self, batch: &[Delivery], answers: Weak<OwnAnswers>) -> Name {
        let name = Arc::new((batch[0].shard, format!("{BATCH_PREFIX}{}", self.batches_written)));
        self.batches_written += 1;
        let messages = Vec::from_iter(batch.iter().map(|it| (it.id(), Arc::clone(&it.key))));
        for (index, (id, _)) in messages.iter().enumerate() {
            self.places.insert((name.0, id.clone()), (Arc::clone(&name), index));
        }
        self.batches
            .insert((*name).clone(), OpenBatch { messages, answers, unanswered: batch.len() });
        (*name).clone()
    }

    fn is_busy_with(&self, batch: &[Delivery]) -> bool {
        let given_up = self.batches.iter().filter(|(_, it)| it.answers.strong_count() == 0);
        let of_shard = given_up.filter(|((shard, _), _)| *shard == batch[0].shard);
        let mut keys = of_shard.flat_map(|(_, it)| &it.messages).map(|(_, key)| key);
        keys.any(|key| batch.iter().any(|it| it.key == *key))
    }
}

impl Request {
    /// An event ignores the fence, since `lost` is sent after the lease has gone.
    fn is_wanted(&self, reply: &Reply) -> bool {
        match self {
            Self::Delivery(delivery) => delivery.is_wanted(reply),
            Self::Batch(batch, _) => batch[0].is_wanted(reply),
            Self::Event(_) => !reply.is_closed(),
        }
    }
}

#[cfg(test)]
mod tests {
    use tokio::sync::oneshot::{Receiver, channel};

    use super::*;

    type Caller = (Arc<OwnAnswers>, Receiver<Result<(), Failure>>);

    /// With a message for each letter of `keys`, numbered from 0.
    fn call(keys: &str) -> ((Request, Reply), Caller) {
        let batch = Vec::from_iter(
            (0..).zip(keys.chars()).map(|(n, key)| Delivery::new(key, "").with_id(n)),
        );
        let (answers, (reply, rest)) = (Arc::new(Mutex::new(vec![None; batch.len()])), channel());
        ((Request::Batch(batch, Arc::downgrade(&answers)), reply), (answers, rest))
    }

    fn lines_written(child: &mut Conversation, calls: &mut Vec<(Request, Reply)>) -> usize {
        let mut text = Vec::new();
        child.write(calls, &mut text, 0, Instant::now());
        text.iter().filter(|&&byte| byte == b'\n').count()
    }

    fn name(id: &str) -> Name {
        (Shard(0), id.to_owned())
    }

    #[test]
    fn a_batch_ends_with_an_answer_for_the_rest_or_for_its_last_message() {
        for last in ["batch-0", "0000000000000000"] {
            let (mut child, (request, (answers, mut rest))) = (Conversation::default(), call("ab"));
            lines_written(&mut child, &mut vec![request]);
            assert!(child.answer(&name("0000000000000001"), Err(Failure::reject("no"))));
            assert!(rest.try_recv().is_err() && answers.lock()[1].is_some());
            assert!(child.answer(&name(last), Ok(())));
            assert!(rest.try_recv().is_ok() && !child.awaits_answer() && child.places.is_empty());
            let late = ["batch-0", "batch-1"].map(|id| child.answer(&name(id), Ok(())));
            assert_eq!(late, [true, false]);
        }
    }

    #[test]
    fn a_key_of_a_batch_that_was_given_up_waits_for_its_answer() {
        let (mut child, (request, caller)) = (Conversation::default(), call("ab"));
        lines_written(&mut child, &mut vec![request]);
        drop(caller);
        let (mut calls, _callers): (Vec<_>, Vec<_>) = ["b", "c"].map(call).into_iter().unzip();
        assert_eq!((lines_written(&mut child, &mut calls), calls.len()), (1, 1));
        child.answer(&name("batch-0"), Ok(()));
        assert_eq!((lines_written(&mut child, &mut calls), calls.len()), (1, 0));
    }
}
