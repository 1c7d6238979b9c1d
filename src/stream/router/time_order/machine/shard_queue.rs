//! The messages that wait for one shard, and which of them may go.
//!
//! A message may go once no source can still have one that was confirmed before it was published.
//! A source shows that in either of two ways, and the second needs no clock:
//!
//! - its next message has a timestamp that is no lower;
//! - it has passed on all that its nsqd had confirmed by a time at which this message is known to
//!   have existed.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

use tokio::time::Instant;

use super::SourceId;
use crate::nsq::Message;

/// What is known of the messages that a source has yet to pass on.
#[derive(Clone, Copy, Debug)]
pub struct Rest {
    /// None of them was confirmed before this, by its nsqd's clock.
    pub from: i64,
    /// Nor by this time.
    pub complete_at: Option<Instant>,
}

/// When a message was published, by its nsqd's clock, and at the latest by this one.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Times {
    pub published: i64,
    pub published_by: Instant,
}

impl Rest {
    pub fn may_precede(self, message: Times) -> bool {
        self.from < message.published && self.complete_at < Some(message.published_by)
    }
}

/// The rests of many sources, less those that hold up nothing which another does not.
#[derive(Clone)]
pub struct Rests(Vec<Rest>);

impl Rests {
    pub fn new(rests: impl Iterator<Item = Rest>) -> Self {
        let covers = |a: &Rest, b: &Rest| a.from <= b.from && a.complete_at <= b.complete_at;
        let mut kept = Vec::<Rest>::new();
        for rest in rests {
            if !kept.iter().any(|it| covers(it, &rest)) {
                kept.retain(|it| !covers(&rest, it));
                kept.push(rest);
            }
        }
        Self(kept)
    }

    fn may_precede(&self, message: Times) -> bool {
        self.0.iter().any(|rest| rest.may_precede(message))
    }
}

/// What holds for all the messages of one offer.
pub struct Arrival {
    pub at: Instant,
    pub published_by: Instant,
    /// Their source had offered all that was confirmed by then, before it offered these.
    pub complete_at: Option<Instant>,
}

#[derive(Clone, Copy)]
pub struct Head {
    pub times: Times,
    pub arrived: Instant,
}

struct Waiting {
    message: Message,
    published: i64,
    arrival: Arc<Arrival>,
}

impl Waiting {
    fn times(&self) -> Times {
        Times { published: self.published, published_by: self.arrival.published_by }
    }
}

#[derive(Default)]
pub struct ShardQueue(BTreeMap<SourceId, VecDeque<Waiting>>);

impl ShardQueue {
    pub fn push(&mut self, source: SourceId, batch: Vec<Message>, arrival: Arrival) {
        let (queue, arrival) = (self.0.entry(source).or_default(), Arc::new(arrival));
        queue.reserve(batch.len());
        for message in batch {
            let published = message.timestamp;
            // nsqd takes the ID first, and can stall before it takes the timestamp. A recovery sorts
            // by ID, and such a message would then hide the older ones behind it.
            let stalled = queue.iter_mut().rev();
            stalled
                .take_while(|it| it.published > published && it.message.id < message.id)
                .for_each(|it| it.published = published);
            queue.push_back(Waiting { message, published, arrival: Arc::clone(&arrival) });
        }
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn remove(&mut self, source: SourceId) {
        self.0.remove(&source);
    }

    /// The first of each source.
    pub fn heads(&self) -> impl Iterator<Item = Head> {
        self.0.values().map(|queue| Head { times: queue[0].times(), arrived: queue[0].arrival.at })
    }

    /// Takes out all that may go, in the order in which it must. `unoffered` is what the sources
    /// have not given to this queue yet. `label` sees each message, with its source.
    pub fn release(
        &mut self,
        unoffered: &Rests,
        mut label: impl FnMut(SourceId, &mut Message),
    ) -> Vec<Message> {
        let counts = self.free_counts(unoffered);
        let mut released = Vec::with_capacity(counts.iter().sum());
        for ((&source, queue), count) in self.0.iter_mut().zip(counts) {
            // A source's own order stands, whatever its clock has done.
            let mut latest = i64::MIN;
            for Waiting { mut message, published, .. } in queue.drain(..count) {
                latest = latest.max(published);
                label(source, &mut message);
                released.push((latest, message));
            }
        }
        self.0.retain(|_, queue| !queue.is_empty());
        released.sort_by_key(|&(published, _)| published);
        released.into_iter().map(|(_, message)| message).collect()
    }

    /// How many of each source may go. What must stay can hold up others in its turn.
    fn free_counts(&self, unoffered: &Rests) -> Vec<usize> {
        let mut counts = Vec::from_iter(self.0.values().map(VecDeque::len));
        let mut rests = unoffered.clone();
        loop {
            let mut staying = Vec::new();
            for (queue, count) in self.0.values().zip(&mut counts) {
                let is_held = |it: &Waiting| rests.may_precede(it.times());
                if let Some(first) = queue.range(..*count).position(is_held) {
                    let Waiting { published, arrival, .. } = &queue[first];
                    staying.push(Rest { from: *published, complete_at: arrival.complete_at });
                    *count = first;
                }
            }
            if staying.is_empty() {
                return counts;
            }
            rests = Rests::new(staying.into_iter());
        }
    }
}
