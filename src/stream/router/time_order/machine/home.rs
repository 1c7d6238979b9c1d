//! The messages that wait for the shards of one home.

use std::collections::BTreeMap;

use super::shard_queue::{Head, ShardQueue, Times};
use crate::key::Shard;

#[derive(Default)]
pub struct Home {
    /// None is empty.
    pub queues: BTreeMap<Shard, ShardQueue>,
    /// No waiting message has a later time of either kind. `None` if none waits.
    pub newest: Option<Times>,
    /// Whether any source has messages parked for it.
    pub is_parked: bool,
}

impl Home {
    pub fn note_newest(&mut self, new: Times) {
        let Times { published, published_by } = self.newest.unwrap_or(new);
        let (published, published_by) =
            (published.max(new.published), published_by.max(new.published_by));
        self.newest = Some(Times { published, published_by });
    }

    pub fn drop_empty_queues(&mut self) {
        self.queues.retain(|_, queue| !queue.is_empty());
        self.newest.take_if(|_| self.queues.is_empty());
    }

    /// The message that has waited longest, and the one that every other may be waiting for.
    pub fn deciding_heads(&self) -> Option<[Head; 2]> {
        let heads = || self.queues.values().flat_map(ShardQueue::heads);
        Some([heads().min_by_key(|it| it.arrived)?, heads().min_by_key(|it| it.times.published)?])
    }
}
