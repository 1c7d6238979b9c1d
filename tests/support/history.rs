//! The one checker that judges every run, from the handler calls that members recorded.

use std::collections::{BTreeMap, HashMap};
use std::ops::Range;

/// Message `n` has the key `n mod KEYS`, so `n` is also its sequence number.
pub const KEYS: u64 = 500;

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
    /// A process can be frozen between its check of the fence and a call, once on each thread.
    pub late_calls: usize,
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

/// Judges the calls for the confirmed messages `0..published`.
pub fn check(published: u64, calls: &[Call], allowed: &Allowed) -> Vec<Violation> {
    let mut calls = calls.to_vec();
    calls.sort_by_key(|call| call.start);
    let violations = each_message(published, &calls, allowed);
    // The nsq handler gives no epoch, and the other checks need one.
    calls.retain(|call| call.epoch > 0);
    [violations, overlaps(&calls), stale_owners(&calls, allowed)].concat()
}

fn each_message(published: u64, calls: &[Call], allowed: &Allowed) -> Vec<Violation> {
    let mut by_message = vec![Vec::new(); published as usize];
    calls.iter().for_each(|call| by_message[call.n as usize].push(call));
    let (mut violations, mut key_free_at) = (Vec::new(), [0; KEYS as usize]);
    for (n, calls) in (0..).zip(by_message) {
        let ends = || calls.iter().filter_map(|call| call.end);
        let Some(handled_at) = ends().min() else {
            violations.extend((!allowed.missing.contains(&n)).then_some(Violation::Lost(n)));
            continue;
        };
        let free_at = &mut key_free_at[(n % KEYS) as usize];
        violations.extend((calls[0].start < *free_at).then_some(Violation::Overtook(n)));
        violations
            .extend((ends().count() > 1 && !allowed.duplicates).then_some(Violation::Duplicate(n)));
        *free_at = handled_at.max(*free_at);
    }
    violations
}

fn overlaps(calls: &[Call]) -> Vec<Violation> {
    let mut busy_until = HashMap::new();
    let overlaps = |call: &&Call| {
        let before = busy_until.insert((call.n % KEYS, call.epoch), call.end.unwrap_or(u64::MAX));
        before.is_some_and(|end| call.start < end)
    };
    calls.iter().filter(overlaps).map(|call| Violation::Overlap(call.n)).collect()
}

fn stale_owners(calls: &[Call], allowed: &Allowed) -> Vec<Violation> {
    let (mut owners, mut key_epochs) = (BTreeMap::new(), [0; KEYS as usize]);
    let is_stale = |call: &&Call| {
        let owner = owners.entry(call.shard).or_insert((call.epoch, call.member));
        if call.epoch > owner.0 {
            *owner = (call.epoch, call.member);
        }
        let key_epoch = &mut key_epochs[(call.n % KEYS) as usize];
        *key_epoch = call.epoch.max(*key_epoch);
        *owner != (call.epoch, call.member) || call.epoch < *key_epoch
    };
    calls
        .iter()
        .filter(is_stale)
        .skip(allowed.late_calls)
        .map(|call| Violation::StaleOwner(call.n))
        .collect()
}
