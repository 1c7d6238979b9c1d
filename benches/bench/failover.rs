//! How long messages wait when members die or leave. The history checker judges every run.

use crate::support::rig::{Rig, Setup};
use crate::support::{let_pass, unix_nanos, wait_until};
use crate::{Target, row};

const RATE: u64 = 2000;

fn longest_delay(ttl: u64, event: impl FnOnce(&mut Rig)) -> f64 {
    longest_delay_on(Rig::new(Setup { shards: 64, ttl, ..Setup::STEADY }), event)
}

/// The longest that any message published from just before `event` waited for its first call.
pub fn longest_delay_on(mut rig: Rig, event: impl FnOnce(&mut Rig)) -> f64 {
    rig.run(3);
    rig.produce(RATE);
    // nsqd notices timeouts on a new channel up to 5 s late. The rest varies the heartbeat's phase.
    let_pass(5.5 + fastrand::f64());
    let from = unix_nanos() - 100_000_000;
    event(&mut rig);
    rig.wait_for_flow();
    let mut calls = rig.verify();
    calls.sort_by_key(|call| (call.n, call.start));
    calls.dedup_by_key(|call| call.n);
    let delays =
        calls.iter().filter(|call| call.published >= from).map(|call| call.start - call.published);
    delays.max().unwrap() as f64 / 1e9
}

pub fn pauses() {
    for ttl in [2, 5] {
        for (who, id) in [("an owner", "b"), ("the leader", "a")] {
            let killed = longest_delay(ttl, |rig| {
                rig.kill(id);
                // Polling for the outcome would compete with the members for the cores.
                let_pass(ttl as f64 + 2.0);
            });
            row(
                &format!("Longest delay, {who} killed, TTL {ttl}, s"),
                killed,
                None,
                Target::AtMost(ttl as f64 + 2.0),
            );
            let frozen = longest_delay(ttl, |rig| {
                rig.freeze(id);
                let_pass(ttl as f64 + 3.0);
                rig.wait_for_flow();
                rig.thaw(id);
            });
            row(
                &format!("Longest delay, {who} frozen, TTL {ttl}, s"),
                frozen,
                None,
                Target::AtMost(ttl as f64 + 3.0),
            );
        }
    }
    let join = |rig: &mut Rig| {
        rig.start("d");
        let_pass(1.0);
    };
    for (event, delay) in [
        ("a member joins", longest_delay(5, join)),
        ("an owner gets SIGTERM", longest_delay(5, |rig| rig.stop("b"))),
        ("the leader gets SIGTERM", longest_delay(5, |rig| rig.stop("a"))),
    ] {
        row(&format!("Longest delay, {event}, ms"), delay * 1e3, None, Target::AtMost(250.0));
    }
}

pub fn large_backlog() {
    for ttl in [2, 5] {
        let mut rig = Rig::running(Setup { shards: 1, ttl, ..Setup::STEADY }, 2);
        rig.run_dry();
        rig.block("b");
        rig.publish(100_000);
        wait_until("the backlog to be routed", || rig.source.backlog("in") == 0);
        let_pass(5.0);
        rig.kill("b");
        rig.verify();
        let owner = &rig.members["a"];
        let seconds = owner.metric("recovery_duration_seconds_sum");
        row(
            &format!("Recovery of 100,000 messages after the grant, TTL {ttl}, s"),
            seconds,
            None,
            Target::None,
        );
        row(
            &format!("Peak memory in that recovery, TTL {ttl}, MiB"),
            owner.process.memory("VmHWM"),
            None,
            Target::None,
        );
    }
}
