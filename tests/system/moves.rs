//! Planned moves, and moves that are interrupted.

use rustix::process::Signal;

use crate::support::rig::{Rig, SHARD_TOPICS, Setup};
use crate::support::{get, let_pass, wait_until};

fn moved(before: &[(String, u64)], after: &[(String, u64)]) -> usize {
    std::iter::zip(before, after).filter(|(old, new)| old != new).count()
}

#[test]
fn scaling_from_one_to_five_and_back_moves_only_what_it_must() {
    let mut rig = Rig::running(Setup { shards: 12, ..Setup::STEADY }, 1);
    let mut owners = rig.settle();
    let mut expect_moves = |rig: &Rig, count| {
        let before = std::mem::replace(&mut owners, rig.settle());
        assert_eq!(moved(&before, &owners), count);
        rig.wait_for_flow();
    };
    let steps = [("b", 12), ("c", 6), ("d", 4), ("e", 3)];
    for (id, count) in steps {
        rig.start(id);
        expect_moves(&rig, count);
    }
    for member in rig.members.values() {
        assert_eq!(
            member.metric("recovery_duration_seconds_count"),
            0.0,
            "a clean handover needs no recovery"
        );
    }
    for (id, count) in steps.into_iter().rev() {
        rig.stop(id);
        expect_moves(&rig, count);
    }
    rig.verify();
}

#[test]
fn a_rolling_restart_and_quick_scaling_cost_no_duplicate_and_few_moves() {
    let mut rig = Rig::running(Setup { shards: 64, ..Setup::STEADY }, 8);
    let first_epoch = rig.settle().iter().map(|owner| owner.1).max().unwrap();
    for id in Vec::from_iter(rig.members.keys().cloned()) {
        rig.stop(&id);
        rig.start(&id);
        rig.settle();
    }
    let grants: std::collections::BTreeSet<_> = rig
        .calls()
        .iter()
        .filter(|it| it.epoch > first_epoch)
        .map(|it| (it.shard, it.epoch))
        .collect();
    // Each restart moves a share of 10 away and back, and a new leader gives up its own.
    assert!(grants.len() <= 8 * 3 * 10, "{} grants", grants.len());
    ["x", "y", "z"].into_iter().for_each(|id| rig.start(id));
    wait_until("them to listen for signals", || {
        ["x", "y", "z"].iter().all(|id| get(&rig.members[*id].admin, "/healthz").is_some())
    });
    ["x", "b", "y", "c", "z"].into_iter().for_each(|id| rig.stop(id));
    rig.wait_for_flow();
    rig.verify();
}

#[test]
fn the_leader_consumes_as_its_mode_says_even_with_more_members_than_shards() {
    for (settings, alone, among_four) in
        [("leader_consumes: always", 2, 1), ("leader_consumes: never", 0, 0)]
    {
        let mut rig = Rig::new(Setup { shards: 2, settings, ..Setup::STEADY });
        let consuming = |rig: &Rig| -> Vec<usize> {
            let status = rig.status();
            status["members"]
                .as_array()
                .unwrap()
                .iter()
                .map(|it| it["shards"].as_array().unwrap().len())
                .collect()
        };
        rig.start("a");
        rig.produce(500);
        wait_until("routing", || rig.home.total(SHARD_TOPICS, "message_count") > 0);
        wait_until("the lone leader's share", || consuming(&rig) == [alone]);
        ["b", "c", "d"].into_iter().for_each(|id| rig.start(id));
        wait_until("one shard each at most", || {
            let counts = consuming(&rig);
            counts.len() == 4
                && counts[0] == among_four
                && counts.iter().filter(|&&count| count == 1).count() == 2
        });
        rig.wait_for_flow();
    }
}

#[test]
fn a_slow_handler_causes_no_redelivery_and_its_move_is_no_failure() {
    let mut rig = Rig::running(Setup::STEADY, 2);
    rig.block("b");
    rig.wait_for_notice("is stuck for");
    rig.start("c");
    wait_until("the withdrawal", || {
        rig.etcd.record("assignments/b")["shards"].as_array().unwrap().len() == 3
    });
    rig.unblock("b");
    rig.verify();
    assert_eq!(
        rig.home.total(SHARD_TOPICS, "timeout_count")
            + rig.home.total(SHARD_TOPICS, "requeue_count"),
        0
    );
    rig.members.values().for_each(|it| assert_eq!(it.metric("handler_failures_total"), 0.0));
}

#[test]
fn a_drain_that_runs_out_of_time_requeues_and_the_next_owner_recovers() {
    let mut rig = Rig::running(Setup { settings: "drain_timeout: 300ms", ..Setup::STEADY }, 3);
    rig.block("b");
    rig.wait_until_holding("b", 300);
    rig.stop("b");
    assert!(rig.home.total(SHARD_TOPICS, "requeue_count") >= 300);
    rig.verify();
}

#[test]
fn one_stuck_move_delays_no_other_and_a_second_signal_exits_at_once() {
    let mut rig = Rig::running(Setup { settings: "drain_timeout: 10m", ..Setup::STEADY }, 3);
    rig.block("b");
    rig.wait_until_holding("b", 100);
    rig.start("d");
    wait_until("c's shard to arrive", || rig.members["d"].metric("shards_owned") == 1.0);
    let stuck = &mut rig.members.get_mut("b").unwrap().process;
    stuck.signal(Signal::TERM);
    stuck.wait_for_log("handing over");
    assert_eq!(stuck.terminate().code(), Some(1));
    rig.kill("b");
    rig.verify();
}

#[derive(Clone, Copy, PartialEq, PartialOrd)]
enum Step {
    Withdrawn,
    Released,
    Granted,
}

/// Holds the move of shard 1 from `b` to `c` at `step`, and kills `victim` there.
fn kill_during_a_move(step: Step, victim: &str) {
    let mut rig = Rig::running(Setup { shards: 2, ttl: 4, ..Setup::QUICK }, 2);
    rig.block("b");
    rig.wait_until_holding("b", 100);
    rig.start("c");
    wait_until("the withdrawal", || {
        rig.etcd.record("assignments/b")["shards"].as_array().unwrap().len() == 1
    });
    if step >= Step::Released {
        rig.freeze("a");
        rig.unblock("b");
        wait_until("the release", || rig.etcd.record("shards/1")["tenure"] == "released");
    }
    if step == Step::Granted {
        rig.freeze("c");
        rig.thaw("a");
        wait_until("the grant", || rig.etcd.record("shards/1")["holder"]["id"] == "c");
    }
    rig.kill(victim);
    if step == Step::Withdrawn {
        rig.unblock("b");
    }
    rig.thaw_all();
    rig.wait_for_flow();
    rig.verify();
}

#[test]
fn a_move_survives_the_leader_dying_between_release_and_grant() {
    kill_during_a_move(Step::Released, "a");
}

#[test]
#[ignore = "slow"]
fn a_move_survives_any_party_dying_at_any_step() {
    for step in [Step::Withdrawn, Step::Released, Step::Granted] {
        ["a", "b", "c"].into_iter().for_each(|victim| kill_during_a_move(step, victim));
    }
}

#[test]
#[ignore = "slow"]
fn two_hundred_moves_with_full_windows_leak_nothing() {
    let mut rig =
        Rig::running(Setup { shards: 2, settings: "window: {messages: 100}", ..Setup::STEADY }, 2);
    let there_and_back = |rig: &mut Rig| {
        rig.block("b");
        rig.wait_until_holding("b", 100);
        rig.start("c");
        wait_until("the withdrawal", || {
            rig.etcd.record("assignments/b")["shards"].as_array().unwrap().len() == 1
        });
        rig.unblock("b");
        rig.settle();
        rig.block("c");
        rig.wait_until_holding("c", 100);
        rig.members["c"].process.signal(Signal::TERM);
        rig.members["c"].process.wait_for_log("handing over");
        rig.unblock("c");
        assert!(rig.members.remove("c").unwrap().process.exit().success());
        rig.settle();
    };
    (0..10).for_each(|_| there_and_back(&mut rig));
    let owner = &rig.members["b"].process;
    let (files, memory) = (owner.open_files(), owner.memory("VmRSS"));
    (0..100).for_each(|_| there_and_back(&mut rig));
    let_pass(1.0);
    rig.verify();
    let owner = &rig.members["b"];
    wait_until("the gauges to reach zero", || {
        owner.metric("held_messages") + owner.metric("recovering_subscriptions") == 0.0
    });
    wait_until("files to be closed", || owner.process.open_files() <= files + 2);
    assert!(owner.process.memory("VmRSS") < 1.25 * memory);
    // A leak in the budget would show as a smaller window, and so a lower rate.
    rig.block("b");
    rig.produce(1000);
    rig.wait_until_holding("b", 100);
}
