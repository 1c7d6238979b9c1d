//! What a failing key, or a home that is down, costs the others. The history checker judges every
//! run.

use std::ops::Range;
use std::time::{Duration, Instant};

use crate::support::history::Call;
use crate::support::producer::KEYS;
use crate::support::rig::{Rig, Setup};
use crate::support::{let_pass, unix_nanos, wait_up_to};
use crate::{Target, quantile, row};

const RATE: u64 = 10_000;
const CALM_RATE: u64 = 2000;
/// Before this message, every key is healthy. That shows the usual latency under the same load.
const FIRST_FAILING: u64 = 150_000;
const PATIENCE: Duration = Duration::from_secs(300);

type KeyOf = fn(u64) -> u64;

/// From [`FIRST_FAILING`], nine messages in ten are of the failing keys, until those have `COUNT`.
fn key_of<const FAILING_KEYS: u64, const COUNT: u64>(n: u64) -> u64 {
    let index = n.checked_sub(FIRST_FAILING).filter(|it| it % 10 > 0).map(|it| it - it / 10 - 1);
    match index.filter(|&index| index < COUNT) {
        Some(index) => KEYS + index % FAILING_KEYS,
        None if (FIRST_FAILING..end_of(COUNT)).contains(&n) => n / 10 % KEYS,
        None => n % KEYS,
    }
}

fn end_of(failing: u64) -> u64 {
    FIRST_FAILING + failing * 10 / 9 + 1
}

fn produce_until(rig: &mut Rig, end: u64) {
    rig.produce_over_http(RATE);
    while rig.position() < end {
        let_pass(0.05);
    }
}

/// `a` leads, `b` owns every shard, and `count` messages of the failing keys have arrived.
fn with_failing_keys(key_of: KeyOf, count: u64) -> Rig {
    let mut rig = Rig::new(Setup::STEADY);
    (rig.handler, rig.key_of) = (None, key_of);
    rig.trouble_keys("fail");
    rig.run(2);
    produce_until(&mut rig, end_of(count));
    rig
}

/// Returns each message's first call.
fn verify(rig: &mut Rig) -> Vec<Call> {
    rig.stop_producing();
    wait_up_to(PATIENCE, "the shelves to go", || {
        let_pass(0.5);
        rig.homes().chain([&rig.source]).all(|it| it.shelves().is_empty()).then_some(())
    });
    let mut calls = rig.verify();
    calls.sort_by_key(|call| (call.n, call.start));
    calls.dedup_by_key(|call| call.n);
    calls
}

/// In seconds.
fn delays(calls: &[Call], counts: impl Fn(&Call) -> bool) -> impl Iterator<Item = f64> {
    calls.iter().filter(move |it| counts(it)).map(|it| (it.start - it.published) as f64 / 1e9)
}

pub fn failing_keys() {
    const COUNT: u64 = 1_000_000;
    let mut of_one_key = None;
    let cases: [(_, KeyOf); 2] =
        [("One key fails", key_of::<1, COUNT>), ("10,000 keys fail", key_of::<10_000, COUNT>)];
    for (case, key_of) in cases {
        let mut rig = with_failing_keys(key_of, COUNT);
        rig.stop_producing();
        let_pass(5.0);
        let cpu_before = rig.home.process.cpu_seconds();
        let_pass(20.0);
        let idle = (rig.home.process.cpu_seconds() - cpu_before) / 20.0 * 100.0;
        assert_eq!(rig.members["b"].metric("parked_key_messages"), COUNT as f64);
        let counts = [rig.home.topics("").len() as f64, rig.etcd.versions().len() as f64];
        rig.heal_keys();
        let calls = verify(&mut rig);
        let p99 = |of: Range<u64>| {
            1e3 * quantile(delays(&calls, |it| of.contains(&it.n) && key_of(it.n) < KEYS), 0.99)
        };
        let (usual, meanwhile) =
            (p99(FIRST_FAILING / 10..FIRST_FAILING), p99(FIRST_FAILING..end_of(COUNT)));
        let show = |what: &str, figure, peer, target| {
            row(&format!("{case}, with 1,000,000 messages: {what}"), figure, peer, target)
        };
        show("the others' p99 against the usual, ms", meanwhile, Some(usual), Target::AtMost(2.0));
        let memory = rig.members["b"].process.memory("VmHWM");
        show("the owner's peak memory, MiB", memory, None, Target::AtMost(256.0));
        show("nsqd's peak memory, MiB", rig.home.process.memory("VmHWM"), None, Target::None);
        show("nsqd at rest afterwards, % of a core", idle, None, Target::AtMost(5.0));
        for (index, what) in ["topics", "etcd keys"].into_iter().enumerate() {
            show(what, counts[index], of_one_key.map(|it: [f64; 2]| it[index]), Target::None);
        }
        of_one_key = Some(counts);
    }
}

/// The longest that a healthy key's message waited, from just before `event`.
fn longest_delay(key_of: KeyOf, parked: u64, event: impl FnOnce(&mut Rig)) -> f64 {
    let mut rig = with_failing_keys(key_of, parked);
    rig.produce_over_http(CALM_RATE);
    let_pass(2.0 + fastrand::f64());
    let from = unix_nanos() - 100_000_000;
    event(&mut rig);
    rig.wait_for_flow();
    let until = rig.position();
    rig.heal_keys();
    let is_healthy = |it: &Call| it.published >= from && it.n < until && key_of(it.n) < KEYS;
    delays(&verify(&mut rig), is_healthy).fold(0.0, f64::max)
}

pub fn moves() {
    const COUNT: u64 = 100_000;
    let ttl = Setup::STEADY.ttl as f64;
    let cases: [(_, KeyOf, _); 2] = [
        ("one key", key_of::<1, COUNT>, Target::AtMost(250.0)),
        ("10,000 keys", key_of::<10_000, COUNT>, Target::None),
    ];
    for (keys, key_of, planned_target) in cases {
        let owner = format!("the owner of 100,000 parked messages of {keys}");
        let killed = longest_delay(key_of, COUNT, |rig| {
            rig.kill("b");
            // Polling for the outcome would compete with the members for the cores.
            let_pass(ttl + 5.0);
        });
        let measure = format!("Longest delay, {owner} is killed, TTL {ttl}, s");
        row(&measure, killed, None, Target::AtMost(ttl + 3.0));
        let stopped = longest_delay(key_of, COUNT, |rig| {
            rig.stop("b");
            let_pass(4.0);
        });
        row(
            &format!("Longest delay, {owner} gets SIGTERM, ms"),
            stopped * 1e3,
            None,
            planned_target,
        );
    }
}

pub fn home_down() {
    let mut rig = Rig::new(Setup::STEADY);
    (0..2).for_each(|_| rig.add_home());
    rig.run(2);
    rig.allowed.duplicates = true;
    produce_until(&mut rig, 100_000);
    let from = rig.position();
    assert!(rig.more_homes[1].process.terminate().success());
    let end = rig.position() + 1_000_000;
    produce_until(&mut rig, end);
    let (until, back_at) = (rig.position(), Instant::now());
    rig.more_homes[1].restart();
    while rig.members["a"].metric("parked_home_messages") > 0.0 {
        assert!(back_at.elapsed() < PATIENCE, "the parked messages have not reached their home");
        let_pass(0.25);
    }
    let caught_up = back_at.elapsed().as_secs_f64();
    let calls = verify(&mut rig);
    let longest = |of: Range<u64>| {
        delays(&calls, |it| it.shard % 3 != 2 && of.contains(&it.n)).fold(0.0, f64::max)
    };
    let show = |what: &str, figure, target| {
        row(
            &format!("One of three homes is down for 1,000,000 messages: {what}"),
            figure,
            None,
            target,
        )
    };
    show("the other shards' longest delay, s", longest(from..until), Target::AtMost(2.0));
    show("the same once it is back, s", longest(until..u64::MAX), Target::AtMost(2.0));
    show("from its return until nothing is parked, s", caught_up, Target::None);
    show("the leader's peak memory, MiB", rig.members["a"].process.memory("VmHWM"), Target::None);
}
