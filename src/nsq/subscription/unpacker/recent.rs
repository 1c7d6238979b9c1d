//! The messages that were unpacked lately, by which a second copy is recognised.
//!
//! It is an exact set. A rule such as "no higher than the last" would drop a deferred message.

use std::collections::VecDeque;
use std::sync::Arc;

use crate::nsq::MessageId;
use crate::records::pack::{Entry, Origin};

/// An ID with its timestamp, since an nsqd whose clock went back can use an ID again.
type Identity = (u64, i64);

#[derive(Default)]
pub struct Recent {
    /// In the order of their origins.
    all: Vec<(Arc<Origin>, RecentOfOrigin)>,
    /// Where the last lookup ended, as the next mostly does.
    last: usize,
}

/// In rising order, as they nearly always come.
#[derive(Default)]
pub struct RecentOfOrigin(VecDeque<Identity>);

impl Recent {
    pub fn of(&mut self, origin: &Arc<Origin>) -> &mut RecentOfOrigin {
        if self.all.get(self.last).is_none_or(|(it, _)| it != origin) {
            self.last = self.all.binary_search_by(|(it, _)| it.cmp(origin)).unwrap_or_else(|at| {
                self.all.insert(at, (Arc::clone(origin), RecentOfOrigin::default()));
                at
            });
        }
        &mut self.all[self.last].1
    }

    /// Forgets the oldest of the busiest origins, so that a quiet one keeps its own.
    pub fn keep_at_most(&mut self, limit: usize) {
        let mut count: usize = self.all.iter().map(|(_, it)| it.0.len()).sum();
        while count > limit
            && let Some((_, RecentOfOrigin(most))) =
                self.all.iter_mut().max_by_key(|(_, it)| it.0.len())
        {
            count -= most.drain(..most.len().div_ceil(4)).len();
            most.shrink_to(2 * most.len());
        }
        self.all.retain(|(_, it)| !it.0.is_empty());
    }
}

impl RecentOfOrigin {
    pub fn contains(&self, entry: &Entry) -> bool {
        self.0.binary_search(&identity(entry)).is_ok()
    }

    pub fn remove(&mut self, entry: &Entry) {
        if let Ok(index) = self.0.binary_search(&identity(entry)) {
            self.0.remove(index);
        }
    }

    /// Returns whether it is new.
    pub fn insert(&mut self, entry: &Entry) -> bool {
        let identity = identity(entry);
        let is_highest = self.0.back().is_none_or(|&last| last < identity);
        let place = if is_highest { Err(self.0.len()) } else { self.0.binary_search(&identity) };
        place.inspect_err(|&index| self.0.insert(index, identity)).is_err()
    }
}

fn identity(entry: &Entry) -> Identity {
    (MessageId::from(entry.id).number(), entry.timestamp)
}
