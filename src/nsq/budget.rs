//! The bound on what a member holds in memory.
//!
//! Each subscription has a reserved part of the steady window, so a stuck one starves no
//! other. The recovery window is one pool, lent to whichever subscriptions are recovering.

use std::sync::Arc;

use parking_lot::Mutex;

use crate::telemetry::Hop;

/// The whole stream passes the router, so each of its subscriptions counts for as many of the
/// workers' as it takes to give it one part in this many.
const ROUTER_PART: usize = 4;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Load {
    pub messages: usize,
    pub bytes: usize,
}

impl Load {
    /// How many messages of `size` bytes fit.
    pub fn fits(self, size: usize) -> usize {
        self.messages.min(self.bytes / size.max(1))
    }

    fn zip(self, other: Self, with: fn(usize, usize) -> usize) -> Self {
        Self { messages: with(self.messages, other.messages), bytes: with(self.bytes, other.bytes) }
    }
}

#[derive(Clone)]
pub struct Budget(Arc<Mutex<Pool>>);

struct Pool {
    steady: Load,
    recovery: Load,
    /// How many subscriptions each stage has.
    shares: [usize; 2],
    lent: Load,
}

impl Pool {
    /// What one subscription of `stage` has of the steady window.
    fn reserved(&self, hop: Hop) -> Load {
        let [routers, workers] = Hop::ALL.map(|hop| self.shares[hop as usize]);
        let weight = (workers / (routers.max(1) * (ROUTER_PART - 1))).max(1);
        let own = if hop == Hop::Router { weight } else { 1 };
        let part = |all| all / (routers * weight + workers) * own;
        Load { messages: part(self.steady.messages), bytes: part(self.steady.bytes) }
    }
}

impl Budget {
    pub fn new(steady: Load, recovery: Load) -> Self {
        Self(Arc::new(Mutex::new(Pool { steady, recovery, shares: [0; 2], lent: Load::default() })))
    }

    pub(super) fn most_messages(&self) -> usize {
        let pool = self.0.lock();
        pool.steady.messages + pool.recovery.messages
    }

    pub(super) fn share(&self, hop: Hop) -> Share {
        self.0.lock().shares[hop as usize] += 1;
        Share { budget: self.clone(), hop, borrowed: Load::default() }
    }
}

pub(super) struct Share {
    budget: Budget,
    hop: Hop,
    borrowed: Load,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Limits {
    pub steady: Load,
    /// The steady part, and all of the recovery window that others have not taken.
    pub recovering: Load,
}

impl Share {
    /// Books what is held beyond the reserved part against the recovery window.
    pub fn account(&mut self, held: Load) -> Limits {
        let mut pool = self.budget.0.lock();
        let steady = pool.reserved(self.hop);
        let by_others = pool.lent.zip(self.borrowed, usize::saturating_sub);
        self.borrowed = held.zip(steady, usize::saturating_sub);
        pool.lent = by_others.zip(self.borrowed, usize::saturating_add);
        let free = pool.recovery.zip(by_others, usize::saturating_sub);
        Limits { steady, recovering: steady.zip(free, usize::saturating_add) }
    }
}

impl Drop for Share {
    fn drop(&mut self) {
        self.account(Load::default());
        self.budget.0.lock().shares[self.hop as usize] -= 1;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn load(messages: usize) -> Load {
        Load { messages, bytes: messages * 10 }
    }

    #[test]
    fn a_greedy_subscription_takes_the_pool_but_never_a_reserved_part() {
        let budget = Budget::new(load(100), load(1000));
        let (mut greedy, mut other) = (budget.share(Hop::Worker), budget.share(Hop::Router));
        assert_eq!(greedy.account(load(1050)).recovering, load(1050));
        assert_eq!(other.account(load(0)), Limits { steady: load(50), recovering: load(50) });
        drop(greedy);
        assert_eq!(other.account(load(0)), Limits { steady: load(100), recovering: load(1100) });
    }

    #[test]
    fn many_shards_leave_the_router_its_part() {
        let budget = Budget::new(load(20_000), load(0));
        let mut routers = [0; 2].map(|_| budget.share(Hop::Router));
        let mut workers = Vec::from_iter((0..1024).map(|_| budget.share(Hop::Worker)));
        let reserved = |share: &mut Share| share.account(load(0)).steady.messages;
        assert!(reserved(&mut routers[0]) > 2000 && reserved(&mut workers[0]) > 10);
        assert!(routers.iter_mut().chain(&mut workers).map(reserved).sum::<usize>() <= 20_000);
    }
}
