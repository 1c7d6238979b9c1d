//! The bound on what a member holds in memory.
//!
//! Each subscription has a reserved part of the steady window, so a stuck one starves no
//! other. The recovery window is one pool, lent to whichever subscriptions are recovering or
//! merging shelves.

use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::Instant;

/// The whole stream is forwarded by a few subscriptions. However many others there are, those few
/// get at least about one part in this many of the steady window.
const FORWARDING_PART: usize = 4;
/// A forwarded message is held for only a round trip, so more than this would gain nothing.
const FORWARDING_BYTES: usize = 4 << 20;
/// A forwarding subscription counts as busy for this long after it has used half of an equal part.
const BUSY_FOR: Duration = Duration::from_secs(1);
/// One merge gains little from more, and the next shelf would take longer to load.
const MAX_MERGE_BYTES: usize = 96 << 20;

/// What a subscription's caller does with its messages, which decides how many it is given.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Flow {
    /// Publishes each, and finishes it once that is confirmed.
    Forwarding,
    /// Works on each, for any length of time.
    Handling,
}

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

    fn map(self, with: impl Fn(usize) -> usize) -> Self {
        Self { messages: with(self.messages), bytes: with(self.bytes) }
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
    /// How many subscriptions each flow has.
    shares: [usize; 2],
    /// How many of those that forward are busy.
    busy: usize,
    lent: Load,
    /// How many subscriptions have shelves.
    shelving: usize,
    /// The part of `lent` that keeps track of parked keys.
    for_lanes: Load,
}

impl Pool {
    /// What one subscription has of the steady window. While some that forward are busy, the quiet
    /// ones leave them half of their parts.
    fn reserved(&self, flow: Flow, is_busy: bool) -> Load {
        let (equal, quiet) =
            (self.equal_part(flow), self.shares[flow as usize].saturating_sub(self.busy));
        match is_busy {
            _ if flow == Flow::Handling || self.busy == 0 => equal,
            true => equal.map(|it| it + it / 2 * quiet / self.busy),
            false => equal.map(|it| it.div_ceil(2)),
        }
    }

    fn equal_part(&self, flow: Flow) -> Load {
        let [forwarding, handling] = self.shares;
        let weight = (handling / (forwarding.max(1) * (FORWARDING_PART - 1))).max(1);
        let own = if flow == Flow::Forwarding { weight } else { 1 };
        self.steady.map(|all| all / (forwarding * weight + handling) * own)
    }
}

impl Budget {
    pub fn new(steady: Load, recovery: Load) -> Self {
        let (shares, busy, lent, shelving, for_lanes) = Default::default();
        Self(Arc::new(Mutex::new(Pool {
            steady,
            recovery,
            shares,
            busy,
            lent,
            shelving,
            for_lanes,
        })))
    }

    pub(super) fn most_messages(&self) -> usize {
        let pool = self.0.lock();
        pool.steady.messages + pool.recovery.messages
    }

    pub(super) fn share(&self, flow: Flow) -> Share {
        self.0.lock().shares[flow as usize] += 1;
        Share { loan: self.loan(), flow, busy_until: None }
    }

    pub(super) fn loan(&self) -> Loan {
        Loan {
            budget: self.clone(),
            borrowed: Load::default(),
            for_lanes: Load::default(),
            has_shelves: false,
        }
    }
}

/// What one subscription has of both windows.
pub(super) struct Share {
    loan: Loan,
    flow: Flow,
    busy_until: Option<Instant>,
}

/// What one subscription, or what it has parked, takes of the recovery window.
pub(super) struct Loan {
    budget: Budget,
    borrowed: Load,
    for_lanes: Load,
    has_shelves: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Limits {
    pub steady: Load,
    /// The steady part, and all of the recovery window that others have not taken.
    pub recovering: Load,
    /// The steady bytes, and an equal part of the recovery window for each that has shelves.
    pub merging: usize,
    /// How many subscriptions have the same flow, this one included.
    pub peers: usize,
}

impl Share {
    /// The most messages of `size` bytes that its caller has any use for at once.
    pub fn useful(&self, size: usize) -> usize {
        match self.flow {
            Flow::Forwarding => FORWARDING_BYTES.div_ceil(size.max(1)),
            Flow::Handling => usize::MAX,
        }
    }

    /// Books what is held beyond the reserved part against the recovery window.
    pub fn account(&mut self, held: Load, has_shelves: bool, now: Instant) -> Limits {
        let (steady, peers) = {
            let mut pool = self.loan.budget.0.lock();
            if self.flow == Flow::Forwarding {
                let half = pool.equal_part(self.flow).map(|it| it.div_ceil(2).max(1));
                let is_busy = held.messages >= half.messages || held.bytes >= half.bytes;
                let until =
                    is_busy.then(|| now + BUSY_FOR).or(self.busy_until.filter(|&at| at > now));
                pool.busy -= usize::from(std::mem::replace(&mut self.busy_until, until).is_some());
                pool.busy += usize::from(until.is_some());
            }
            (pool.reserved(self.flow, self.busy_until.is_some()), pool.shares[self.flow as usize])
        };
        let (free, for_shelves) =
            self.loan.account(held.zip(steady, usize::saturating_sub), has_shelves);
        let merging = (steady.bytes + for_shelves).min(MAX_MERGE_BYTES);
        Limits { steady, recovering: steady.zip(free, usize::saturating_add), merging, peers }
    }
}

impl Drop for Share {
    fn drop(&mut self) {
        let mut pool = self.loan.budget.0.lock();
        pool.shares[self.flow as usize] -= 1;
        pool.busy -= usize::from(self.busy_until.is_some());
    }
}

impl Loan {
    /// Returns what others have not taken, and an equal part of the bytes for each that has shelves.
    pub fn account(&mut self, borrowed: Load, has_shelves: bool) -> (Load, usize) {
        let mut pool = self.budget.0.lock();
        let others_shelving = pool.shelving - usize::from(self.has_shelves);
        (pool.shelving, self.has_shelves) =
            (others_shelving + usize::from(has_shelves), has_shelves);
        let by_others = pool.lent.zip(self.borrowed, usize::saturating_sub);
        (self.borrowed, pool.lent) = (borrowed, by_others.zip(borrowed, usize::saturating_add));
        let free = pool.recovery.zip(by_others, usize::saturating_sub);
        (free, pool.recovery.bytes / (others_shelving + 1))
    }

    /// Says how much of the loan is for lanes. Returns whether the member has room for more.
    pub fn account_lanes(&mut self, own: Load) -> bool {
        let mut pool = self.budget.0.lock();
        let of_others = pool.for_lanes.zip(self.for_lanes, usize::saturating_sub);
        (self.for_lanes, pool.for_lanes) = (own, of_others.zip(own, usize::saturating_add));
        pool.for_lanes.messages < pool.recovery.messages / 2
            && pool.for_lanes.bytes < pool.recovery.bytes / 4
    }
}

impl Drop for Loan {
    fn drop(&mut self) {
        self.account(Load::default(), false);
        self.account_lanes(Load::default());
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
        let (mut greedy, mut other) =
            (budget.share(Flow::Handling), budget.share(Flow::Forwarding));
        let limits = |share: &mut Share, held| {
            let Limits { steady, recovering, .. } =
                share.account(load(held), false, Instant::now());
            [steady, recovering]
        };
        assert_eq!(limits(&mut greedy, 1050), [load(50), load(1050)]);
        assert_eq!(limits(&mut other, 0), [load(50), load(50)]);
        drop(greedy);
        assert_eq!(limits(&mut other, 0), [load(100), load(1100)]);
    }

    #[test]
    fn those_that_have_shelves_divide_the_pool_equally() {
        let budget = Budget::new(load(0), load(1200));
        let [mut a, mut b, mut c] = [0; 3].map(|_| budget.share(Flow::Handling));
        let merging = |share: &mut Share, has_shelves| {
            share.account(load(0), has_shelves, Instant::now()).merging
        };
        assert_eq!([merging(&mut a, true), merging(&mut b, true)], [12_000, 6000]);
        assert_eq!([merging(&mut c, false), merging(&mut a, true)], [4000, 6000]);
        drop(b);
        assert_eq!(merging(&mut a, true), 12_000);
    }

    #[test]
    fn the_lanes_of_all_shards_together_get_a_part_of_the_pool() {
        let budget = Budget::new(load(0), load(1000));
        let (mut a, mut b) = (budget.loan(), budget.loan());
        assert_eq!([a.account_lanes(load(200)), b.account_lanes(load(50))], [true, false]);
        drop(a);
        assert!(b.account_lanes(load(50)));
    }

    #[test]
    fn busy_sources_get_what_the_quiet_ones_leave_for_as_long_as_they_use_it() {
        let (budget, now) = (Budget::new(load(20_000), load(0)), Instant::now());
        let mut sources = Vec::from_iter((0..500).map(|_| budget.share(Flow::Forwarding)));
        let mut part =
            |n: usize, held, at| sources[n].account(load(held), false, at).steady.messages;
        assert_eq!([part(0, 19, now), part(0, 20, now), part(2, 0, now)], [40, 10_020, 20]);
        assert_eq!([part(1, 20, now), part(0, 0, now)], [5020, 5020]);
        assert_eq!([0, 1].map(|n| part(n, 0, now + BUSY_FOR)), [20, 40]);
    }

    #[test]
    fn many_shards_leave_the_router_its_part() {
        let budget = Budget::new(load(20_000), load(0));
        let mut routers = [0; 2].map(|_| budget.share(Flow::Forwarding));
        let mut workers = Vec::from_iter((0..1024).map(|_| budget.share(Flow::Handling)));
        let reserved =
            |share: &mut Share| share.account(load(0), false, Instant::now()).steady.messages;
        assert!(reserved(&mut routers[0]) > 2000 && reserved(&mut workers[0]) > 10);
        assert!(routers.iter_mut().chain(&mut workers).map(reserved).sum::<usize>() <= 20_000);
    }
}
