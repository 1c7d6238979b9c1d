//! How many messages the packs in each shard's backlog hold, since nsqd counts only the packs.

use serde::{Deserialize, Serialize};

use super::Layout;
use crate::key::Shard;

/// The router's latest measure. It is for people to look at, and no decision rests on it.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct PackFill {
    /// Of the layout.
    pub generation: u64,
    /// A shard, a number of packs and the messages in those, in the order of the shards.
    pub shards: Vec<(Shard, u64, u64)>,
}

impl PackFill {
    /// About how many messages are in a backlog of `depth` packs. Never 0, unless `depth` is.
    pub fn messages(&self, layout: &Layout, shard: Shard, depth: u64) -> u64 {
        match self.shards.binary_search_by_key(&shard, |it| it.0).map(|at| self.shards[at]) {
            Ok((_, packs @ 1.., messages)) if self.generation == layout.generation => {
                (depth.saturating_mul(messages) / packs).max(depth.min(1))
            }
            _ => depth,
        }
    }

    pub fn set(&mut self, shard: Shard, packs: u64, messages: u64) {
        match self.shards.binary_search_by_key(&shard, |it| it.0) {
            Ok(at) => self.shards[at] = (shard, packs, messages),
            Err(at) => self.shards.insert(at, (shard, packs, messages)),
        }
    }
}
