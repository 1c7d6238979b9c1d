//! nsqd that restarts, dies, fills its disk or is meddled with.

use std::io::Write;
use std::net::TcpStream;
use std::time::Duration;

use rustix::process::{Resource, Rlimit, prlimit};

use crate::support::proxy::Link;
use crate::support::rig::{Rig, SHARD_TOPICS, Setup};
use crate::support::{let_pass, wait_until};

#[test]
fn a_home_that_restarts_and_stays_down_a_while_costs_no_loss_or_order() {
    let mut rig = Rig::running(Setup::STEADY, 3);
    rig.allowed.duplicates = true;
    rig.block("b");
    rig.wait_until_holding("b", 300);
    rig.home.process.terminate();
    rig.wait_for_notice(&format!("waiting for nsqd {}", rig.home.tcp));
    wait_until("messages to wait at the source", || rig.source.backlog("in") > 3000);
    rig.unblock("b");
    rig.home.restart();
    rig.wait_for_flow();
    rig.verify();
}

#[test]
fn a_source_that_restarts_with_messages_in_flight_costs_no_loss_or_order() {
    let mut rig = Rig::running(Setup { proxied_home: true, ..Setup::STEADY }, 2);
    rig.allowed.duplicates = true;
    rig.home_proxy.set(Link::Cut);
    rig.publish(6000);
    wait_until("a full window", || rig.source.total("in", "in_flight_count") == 2500);
    rig.source.process.terminate();
    rig.home_proxy.set(Link::Open);
    rig.source.restart();
    rig.source.order("/topic/create?topic=in");
    rig.produce(1000);
    rig.wait_for_flow();
    rig.verify();
}

#[test]
fn what_a_killed_home_did_not_confirm_stays_at_the_source() {
    let mut rig = Rig::running(Setup::STEADY, 2);
    rig.home.process.kill();
    rig.excuse_losses_so_far();
    wait_until("messages to wait at the source", || rig.source.backlog("in") > 1000);
    rig.home.restart();
    rig.wait_for_flow();
    rig.verify();
}

/// nsqd reads its disk queues again from their last sync, and counts each second copy that is in
/// flight for as long as the connection lasts.
#[test]
fn a_home_that_repeats_messages_after_a_crash_does_not_stall_the_shard() {
    let home_flags = &["--mem-queue-size=0", "--sync-timeout=1h"];
    let mut rig = Rig::new(Setup { shards: 1, home_flags, ..Setup::QUICK });
    rig.allowed.duplicates = true;
    rig.start("a");
    rig.settle();
    rig.block("a");
    rig.publish(10);
    rig.wait_until_holding("a", 10);
    // A clean exit is the only sync.
    rig.home.process.terminate();
    rig.home.restart();
    rig.publish(30);
    rig.wait_until_holding("a", 40);
    rig.home.process.kill();
    rig.home.restart();
    rig.produce(100);
    rig.members["a"].process.wait_for_log("counts messages in flight that it does not have");
    rig.unblock("a");
    rig.wait_for_flow();
    rig.verify();
}

#[test]
fn what_a_home_with_a_full_disk_refuses_stays_at_the_source() {
    let mut rig = Rig::running(Setup { home_flags: &["--mem-queue-size=0"], ..Setup::STEADY }, 2);
    // With a file size limit of 0 every write fails, as on a full disk.
    let limit = |rig: &Rig, current| {
        prlimit(Some(rig.home.process.pid()), Resource::Fsize, Rlimit { current, maximum: None })
            .unwrap()
    };
    limit(&rig, Some(0));
    rig.excuse_losses_so_far();
    wait_until("messages to wait at the source", || rig.source.backlog("in") > 1000);
    rig.wait_for_notice("publishing to nsqd");
    limit(&rig, None);
    rig.wait_for_flow();
    rig.verify();
}

#[test]
fn connections_that_are_cut_frozen_or_slow_cost_no_loss_or_order() {
    let mut rig = Rig::running(Setup { proxied_home: true, ..Setup::STEADY }, 2);
    rig.allowed.duplicates = true;
    let timeouts = |id: &str| rig.members[id].process.log().matches("no answer in time").count();
    for (link, seconds) in [(Link::Delayed(Duration::from_millis(100)), 1.0), (Link::Cut, 0.2)] {
        rig.home_proxy.set(link);
        let_pass(seconds);
    }
    let before = ["a", "b"].map(|id| (id, timeouts(id)));
    rig.home_proxy.set(Link::Frozen);
    wait_until("the router and the owner to give up on their connections", || {
        before.iter().all(|&(id, before)| timeouts(id) > before)
    });
    rig.home_proxy.set(Link::Open);
    rig.wait_for_flow();
    rig.verify();
}

#[test]
fn a_paused_channel_is_shown_and_a_deleted_topic_is_subscribed_again() {
    let mut rig = Rig::running(Setup::STEADY, 2);
    rig.home.order("/channel/pause?topic=test.shard.0&channel=workers");
    rig.wait_for_notice("topic test.shard.0 or its channel workers is paused");
    rig.home.order("/channel/unpause?topic=test.shard.0&channel=workers");
    rig.home.order("/topic/delete?topic=test.shard.1");
    rig.excuse_losses_so_far();
    rig.wait_for_flow();
    rig.verify();
}

#[test]
fn a_message_held_past_the_cap_on_touch_is_not_dispatched_twice() {
    let mut rig = Rig::running(Setup { home_flags: &["--max-msg-timeout=5s"], ..Setup::STEADY }, 2);
    rig.block("b");
    wait_until("nsqd to take messages back", || {
        rig.home.total(SHARD_TOPICS, "timeout_count") > 1500
    });
    rig.unblock("b");
    rig.wait_for_flow();
    rig.verify();
}

#[test]
fn a_stuck_shard_does_not_take_the_recovery_window() {
    let settings = "window: {messages: 100}";
    let mut rig =
        Rig::running(Setup { shards: 1, settings, proxied_home: true, ..Setup::STEADY }, 2);
    rig.allowed.duplicates = true;
    rig.block("b");
    wait_until("a backlog", || rig.home.backlog(SHARD_TOPICS) > 1000);
    rig.home_proxy.set(Link::Cut);
    rig.home_proxy.set(Link::Open);
    rig.wait_for_notice("recovering order");
    assert_eq!(rig.members["b"].metric("held_messages"), 100.0);
    rig.unblock("b");
    rig.verify();
}

#[test]
fn a_foreign_client_on_a_shard_is_named_and_stalls_nothing() {
    let mut rig = Rig::running(Setup::STEADY, 2);
    let mut foreign = TcpStream::connect(&rig.home.tcp).unwrap();
    foreign.write_all(b"  V2SUB test.shard.0 workers\n").unwrap();
    wait_until("it to subscribe", || rig.home.total("test.shard.0", "client_count") == 2);
    rig.members["b"].process.wait_for_log("order is not guaranteed: another client");
    rig.stop("b");
    rig.wait_for_notice(&format!("another client, at {}", foreign.local_addr().unwrap()));
    rig.wait_for_flow();
    assert_eq!(rig.members["a"].metric("inexact_recoveries_total{reason=\"foreign_client\"}"), 1.0);
    drop(foreign);
    wait_until("the risk to end", || rig.members["a"].metric("order_at_risk_subscriptions") == 0.0);
    rig.verify();
}
