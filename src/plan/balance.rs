//! Spreads shards evenly while moving as few as possible.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use crate::key::Shard;

/// How a shard is tied to a member.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Tie<'a> {
    /// The member is consuming the shard, so any other choice is a move.
    Owned(&'a str),
    /// The member owned the shard last, as before a restart. This decides only among equal choices.
    Former(&'a str),
    Free,
}

/// The shards that each worker should have, given each shard's tie, indexed by shard.
///
/// If `c` joins `a: [0, 1, 2]` and `b: [3, 4, 5]`, it takes one shard from each.
pub fn balance<'a>(workers: &[&'a str], ties: &[Tie<'_>]) -> BTreeMap<&'a str, Vec<Shard>> {
    let mut by_tie = BTreeMap::<Tie<'_>, Vec<Shard>>::new();
    (0..).map(Shard).zip(ties).for_each(|(shard, &tie)| by_tie.entry(tie).or_default().push(shard));
    let tied = |tie: Tie<'_>| by_tie.get(&tie).cloned().unwrap_or_default();
    let mut shares: Vec<_> =
        workers.iter().map(|&id| (id, tied(Tie::Owned(id)), tied(Tie::Former(id)))).collect();
    // If the shards do not divide evenly, the workers that have the most keep one more.
    shares.sort_by_key(|(id, owned, former)| (Reverse((owned.len(), former.len())), *id));
    let quota = |rank| ties.len() / workers.len() + usize::from(rank < ties.len() % workers.len());

    let mut placed = vec![false; ties.len()];
    for (rank, (_, shards, former)) in shares.iter_mut().enumerate() {
        shards.append(former);
        shards.truncate(quota(rank));
        shards.iter().for_each(|&shard| placed[shard.index()] = true);
    }
    let mut spare =
        (0..).map(Shard).zip(placed).filter(|(_, placed)| !placed).map(|(shard, _)| shard);
    let fill = |(rank, (id, mut shards, _)): (usize, (_, Vec<Shard>, _))| {
        shards.extend(spare.by_ref().take(quota(rank) - shards.len()));
        shards.sort_unstable();
        (id, shards)
    };
    shares.into_iter().enumerate().map(fill).collect()
}
