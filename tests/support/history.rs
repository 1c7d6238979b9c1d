//! The one checker that judges every run, from the handler calls that members recorded.
//!
//! Times are in nanoseconds. The file depends on `std` alone, so that unit tests can include it.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::ops::Range;

/// How long after a thaw a call that was about to start may take to do so, on a busy machine.
pub const THAW_WINDOW: u64 = 2_000_000_000;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Call {
    /// Which started process made it.
    pub member: usize,
    pub shard: u64,
    pub epoch: u64,
    pub n: u64,
    pub published: u64,
    pub start: u64,
    /// `None` if it was cut short.
    pub end: Option<u64>,
}

/// Reads the recorder's lines. The line at a call's end replaces the one at its start.
pub fn parse(member: usize, log: &str) -> Vec<Call> {
    let mut calls = HashMap::new();
    for line in log.split_inclusive('\n').filter_map(|line| line.strip_suffix('\n')) {
        let fields: Vec<u64> = line.split(' ').map(|field| field.parse().unwrap()).collect();
        let [shard, epoch, n, published, start, end] = fields.try_into().unwrap();
        calls.insert(
            (n, start),
            Call { member, shard, epoch, n, published, start, end: (end > 0).then_some(end) },
        );
    }
    calls.into_values().collect()
}

/// What a run's faults excuse. The default excuses nothing.
#[derive(Clone, Debug, Default)]
pub struct Allowed {
    pub duplicates: bool,
    /// Messages that nsqd itself may have destroyed.
    pub missing: Range<u64>,
    pub freezes: Vec<Freeze>,
    /// One for each message, if their nsqds' clocks differ. Two may then change places, if they
    /// come from two sources and are closer in time than the clocks.
    pub publishes: Vec<Publish>,
}

/// How a message was published, with the true times.
#[derive(Clone, Copy, Debug)]
pub struct Publish {
    /// The same number for the same topic on the same nsqd.
    pub source: usize,
    /// How far its nsqd's clock was ahead.
    pub skew: i64,
    pub sent: u64,
    pub confirmed: u64,
}

impl Publish {
    /// Whether `later`, which has a higher number, must be handled after this.
    fn binds(&self, later: &Self) -> bool {
        let gap = later.sent.saturating_sub(self.confirmed);
        self.source == later.source || self.skew.abs_diff(later.skew) < gap
    }
}

/// A process can be frozen between its check of the fence and a call. That call then starts just
/// after the thaw, under an epoch that may have ended.
#[derive(Clone, Copy, Debug)]
pub struct Freeze {
    /// As in [`Call::member`].
    pub member: usize,
    pub thawed: u64,
    /// How many calls can have been about to start.
    pub calls: usize,
}

impl Freeze {
    fn excuses(&self, call: &Call) -> bool {
        let window = self.thawed..=self.thawed.saturating_add(THAW_WINDOW);
        self.calls > 0 && call.member == self.member && window.contains(&call.start)
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Violation {
    Lost(u64),
    Duplicate(u64),
    /// Its first call began before an earlier message of its key had been handled.
    Overtook(u64),
    /// Its call began while another of its key was running under the same epoch.
    Overlap(u64),
    /// Its call began after one of its shard or key under a higher epoch, or another member used
    /// the same epoch. A key's epoch must rise even when a reshard moves it.
    StaleOwner(u64),
}

/// The number of a message's key, from its own number.
pub type KeyOf<'a> = &'a dyn Fn(u64) -> u64;

/// Judges the calls for the confirmed messages `0..published`. A message's number also gives its
/// order within its key.
pub fn check(published: u64, keys: KeyOf<'_>, calls: &[Call], allowed: &Allowed) -> Vec<Violation> {
    let mut calls = calls.to_vec();
    calls.sort_by_key(|call| call.start);
    let violations = each_message(published, keys, &calls, allowed);
    // The nsq handler gives no epoch, and the other checks need one.
    calls.retain(|call| call.epoch > 0);
    [violations, overlaps(keys, &calls), stale_owners(keys, &calls, allowed)].concat()
}

fn each_message(
    published: u64,
    keys: KeyOf<'_>,
    calls: &[Call],
    allowed: &Allowed,
) -> Vec<Violation> {
    let mut by_message = vec![Vec::new(); published as usize];
    calls.iter().for_each(|call| by_message[call.n as usize].push(call));
    let (mut violations, mut keys_handled) = (Vec::new(), HashMap::new());
    let binds = |earlier: u64, later: u64| match &allowed.publishes[..] {
        [] => true,
        all => all[earlier as usize].binds(&all[later as usize]),
    };
    for (n, calls) in (0..).zip(by_message) {
        let ends = || calls.iter().filter_map(|call| call.end);
        let Some(handled_at) = ends().min() else {
            violations.extend((!allowed.missing.contains(&n)).then_some(Violation::Lost(n)));
            continue;
        };
        let handled: &mut BTreeSet<(u64, u64)> = keys_handled.entry(keys(n)).or_default();
        let mut overtaken = handled.range((calls[0].start + 1, 0)..);
        violations.extend(overtaken.any(|&(_, it)| binds(it, n)).then_some(Violation::Overtook(n)));
        violations
            .extend((ends().count() > 1 && !allowed.duplicates).then_some(Violation::Duplicate(n)));
        handled.insert((handled_at, n));
    }
    violations
}

fn overlaps(keys: KeyOf<'_>, calls: &[Call]) -> Vec<Violation> {
    let mut busy_until = HashMap::new();
    let overlaps = |call: &&Call| {
        let before = busy_until.insert((keys(call.n), call.epoch), call.end.unwrap_or(u64::MAX));
        before.is_some_and(|end| call.start < end)
    };
    calls.iter().filter(overlaps).map(|call| Violation::Overlap(call.n)).collect()
}

fn stale_owners(keys: KeyOf<'_>, calls: &[Call], allowed: &Allowed) -> Vec<Violation> {
    let (mut owners, mut key_epochs) = (BTreeMap::new(), HashMap::new());
    let is_stale = |call: &&Call| {
        let owner = owners.entry(call.shard).or_insert((call.epoch, call.member));
        if call.epoch > owner.0 {
            *owner = (call.epoch, call.member);
        }
        let key_epoch = key_epochs.entry(keys(call.n)).or_insert(0);
        *key_epoch = call.epoch.max(*key_epoch);
        *owner != (call.epoch, call.member) || call.epoch < *key_epoch
    };
    let mut freezes = allowed.freezes.clone();
    let is_unexcused = |call: &&Call| {
        let freeze = freezes.iter_mut().find(|freeze| freeze.excuses(call));
        freeze.map(|freeze| freeze.calls -= 1).is_none()
    };
    calls
        .iter()
        .filter(is_stale)
        .filter(is_unexcused)
        .map(|call| Violation::StaleOwner(call.n))
        .collect()
}
