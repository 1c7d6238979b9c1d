//! Members that are killed or frozen.

use crate::support::proxy::Link;
use crate::support::rig::{Rig, SHARD_TOPICS, Setup};
use crate::support::{unix_nanos, wait_until};

const PROXIED: Setup = Setup { proxied_home: true, ..Setup::QUICK };

/// Leaves the leader with messages that it has taken and the home has not confirmed.
fn strand_messages_in_the_leader(rig: &Rig) {
    rig.home_proxy.set(Link::Cut);
    wait_until("the leader to hold messages", || rig.source.total("in", "in_flight_count") > 600);
}

#[test]
fn nothing_overtakes_what_a_killed_owner_stranded() {
    let mut rig = Rig::running(Setup::QUICK, 3);
    rig.block("b");
    rig.wait_until_holding("b", 200);
    rig.kill("b");
    rig.wait_for_flow();
    rig.verify();
    assert!(rig.members["c"].metric("recovery_duration_seconds_count") >= 3.0);
    assert_eq!(rig.members["c"].metric("out_of_order_messages_total"), 0.0);
}

#[test]
fn nothing_is_lost_or_overtaken_when_the_leader_is_killed() {
    let mut rig = Rig::running(PROXIED, 3);
    strand_messages_in_the_leader(&rig);
    rig.kill("a");
    rig.home_proxy.set(Link::Open);
    rig.wait_for_flow();
    rig.verify();
}

#[test]
fn the_leader_and_an_owner_can_die_together() {
    let mut rig = Rig::running(Setup::QUICK, 4);
    rig.block("b");
    rig.wait_until_holding("b", 200);
    rig.kill("a");
    rig.kill("b");
    rig.wait_for_flow();
    rig.verify();
}

#[test]
fn order_survives_a_crash_through_the_http_and_nsq_handlers() {
    let mut rig = Rig::running(Setup::QUICK, 1);
    for (handler, ids) in [("http", ["b", "c"]), ("nsq", ["d", "e"])] {
        rig.handler = Some(handler.to_owned());
        ids.into_iter().for_each(|id| rig.start(id));
        rig.settle();
        rig.block(ids[0]);
        rig.wait_until_holding(ids[0], 200);
        rig.kill(ids[0]);
        rig.wait_for_flow();
    }
    rig.verify();
}

#[test]
fn order_survives_a_second_crash_during_recovery() {
    let mut rig = Rig::running(Setup { shards: 1, ..Setup::QUICK }, 1);
    // Its long message timeout keeps the next owner recovering until that one is killed too.
    let slow = rig.spawn("b", &[("NSQSHARD_ETCD__LEASE_TTL", "8s")]);
    rig.members.insert("b".to_owned(), slow);
    rig.settle();
    rig.start("c");
    rig.block("b");
    rig.produce(3000);
    rig.wait_until_holding("b", 2000);
    rig.kill("b");
    rig.block("c");
    rig.wait_until_holding("c", 5000);
    rig.kill("c");
    rig.wait_for_flow();
    rig.verify();
}

#[test]
fn a_thawed_owner_dispatches_nothing_from_its_buffer_and_rejoins() {
    let mut rig = Rig::running(Setup::QUICK, 3);
    let before = rig.settle();
    rig.block("b");
    rig.wait_until_holding("b", 600);
    rig.freeze("b");
    rig.unblock("b");
    rig.etcd.wait_until_gone("b");
    rig.wait_for_flow();
    let thawed = unix_nanos();
    rig.thaw("b");
    wait_until("it to fence itself", || rig.members["b"].metric("fenced_total") > 0.0);
    // Its calls were all waiting when it was frozen, so none was about to start.
    rig.allowed.freezes.clear();
    let calls = rig.verify();
    let old_grant = |shard: u64, epoch| before[shard as usize] == ("b".to_owned(), epoch);
    assert!(!calls.iter().any(|call| call.start > thawed && old_grant(call.shard, call.epoch)));
}

#[test]
fn a_thawed_leader_publishes_nothing_and_assigns_nothing() {
    let mut rig = Rig::running(PROXIED, 3);
    strand_messages_in_the_leader(&rig);
    rig.freeze("a");
    rig.home_proxy.set(Link::Open);
    rig.etcd.wait_until_gone("a");
    rig.wait_for_flow();
    rig.run_dry();
    // Cut from etcd, it has only its own clock to tell it that it no longer leads.
    rig.members["a"].etcd_proxies[0].set(Link::Cut);
    let state =
        |rig: &Rig| (rig.home.total(SHARD_TOPICS, "message_count"), rig.etcd.record("router"));
    let before = state(&rig);
    rig.thaw("a");
    rig.members["a"].process.wait_for_log("router: lost");
    rig.members["a"].etcd_proxies[0].set(Link::Open);
    rig.verify();
    assert_eq!(state(&rig), before);
}

#[test]
fn recoveries_that_together_outgrow_the_recovery_window_are_each_exact() {
    let settings = "window: {messages: 400}\nrecovery: {messages: 1500}";
    let mut rig = Rig::running(Setup { settings, ..Setup::QUICK }, 2);
    rig.block("b");
    rig.publish(6000);
    wait_until("the backlog to be routed", || rig.source.backlog("in") == 0);
    rig.kill("b");
    rig.verify();
    let owner = &rig.members["a"];
    owner.process.wait_for_log("shelved=true");
    assert_eq!(
        owner.metric("inexact_recoveries_total") + owner.metric("unproved_messages_total"),
        0.0
    );
}

#[test]
fn of_two_processes_with_one_id_the_second_waits_and_says_why() {
    let mut rig = Rig::running(Setup::STEADY, 2);
    let twin = rig.spawn("b", &[]);
    twin.process.wait_for_log("another process holds the id b");
    rig.wait_for_flow();
    assert_eq!(twin.metric("shard_moves_total"), 0.0);
    assert_eq!(crate::support::get(&twin.admin, "/readyz"), None);
    rig.stop("b");
    rig.members.insert("b".to_owned(), twin);
    rig.wait_for_flow();
    rig.verify();
}
