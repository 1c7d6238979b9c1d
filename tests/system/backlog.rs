//! Backlogs that outgrow nsqd's memory queue, on its default flags. Release builds, as in
//! `make chaos`, run the larger of each two sizes.

use crate::support::rig::{Rig, SHARD_TOPICS, Setup};
use crate::support::servers::Server;
use crate::support::{get, wait_until};

const fn sized(debug: u64, release: u64) -> u64 {
    if cfg!(debug_assertions) { debug } else { release }
}

#[track_caller]
fn verify_proved(rig: &mut Rig) {
    rig.verify();
    assert!(rig.members.values().all(|member| member.metric("unproved_messages_total") == 0.0));
}

#[track_caller]
fn wait_for_spill(nsqd: &Server, topic: &str) {
    wait_until("a spill", || nsqd.total(topic, "backend_depth") > 1000);
}

#[test]
fn a_burst_stays_in_order() {
    let mut rig = Rig::running(Setup::PLANNED, 2);
    rig.publish(sized(50_000, 200_000));
    verify_proved(&mut rig);
}

#[test]
fn members_start_on_a_backlog_and_leave_no_trace_of_its_shelves() {
    let settings = if cfg!(debug_assertions) { "recovery: {messages: 5000}" } else { "" };
    let (mut rig, count) = (Rig::new(Setup { settings, ..Setup::PLANNED }), sized(40_000, 600_000));
    ["test.router", "other"].into_iter().for_each(|channel| rig.source.create("in", channel));
    rig.publish(count);
    rig.produce(1000);
    rig.start("a");
    rig.wait_for_flow();
    rig.stop_producing();
    let other = || rig.source.topics("in")[0]["channels"][0].take();
    wait_until("the other channel to have everything", || other()["depth"] == rig.position());
    assert_eq!(other()["message_count"], rig.position());
    rig.source.order("/channel/delete?topic=in&channel=other");
    verify_proved(&mut rig);

    rig.members["a"].process.wait_for_log("shelved=true");
    wait_until("the lock-out to end", || rig.etcd.records("assignments/@requires").is_empty());
    assert_eq!(get(&rig.lookupd.http, "/topics").unwrap(), r#"{"topics":["in"]}"#);
}

#[test]
fn a_backlog_behind_a_handler_outage_stays_in_order() {
    let mut rig = Rig::running(Setup { shards: 2, ..Setup::PLANNED }, 2);
    rig.block("b");
    rig.publish(sized(35_000, 60_000));
    rig.produce(1000);
    wait_for_spill(&rig.home, SHARD_TOPICS);
    rig.unblock("b");
    rig.wait_for_flow();
    verify_proved(&mut rig);
}

#[test]
fn a_backlog_behind_a_stopped_home_stays_in_order() {
    let mut rig = Rig::new(Setup::PLANNED);
    rig.add_home();
    rig.run(2);
    rig.allowed.duplicates = true;
    rig.more_homes[0].process.terminate();
    // A router that runs parks the home's messages, and may keep up with any producer.
    rig.output(&["pause"]);
    rig.publish(sized(20_000, 30_000));
    rig.produce(1500);
    wait_for_spill(&rig.source, "in");
    rig.output(&["resume"]);
    wait_until("messages to be parked", || {
        rig.members["a"].metric("parked_home_messages") > 5000.0
    });
    rig.more_homes[0].restart();
    rig.wait_for_flow();
    verify_proved(&mut rig);
}

#[test]
fn a_backlog_behind_a_paused_shard_stays_in_order() {
    let mut rig = Rig::running(Setup { shards: 2, ..Setup::PLANNED }, 2);
    rig.output(&["pause", "--shard", "0"]);
    rig.publish(sized(35_000, 60_000));
    wait_for_spill(&rig.home, "test.shard.0");
    rig.output(&["resume", "--shard", "0"]);
    verify_proved(&mut rig);
}

/// The flag stands in for a member that is too busy to touch all that it holds.
#[test]
fn a_backlog_that_keeps_timing_out_in_memory_goes_onto_shelves() {
    let mut rig = Rig::new(Setup { source_flags: &["--max-msg-timeout=1s"], ..Setup::PLANNED });
    rig.source.create("in", "test.router");
    rig.publish(9500);
    wait_until("the channel to have it", || rig.source.total("in", "depth") == 9500);
    // No recovery ends while a message waits in the topic.
    rig.source.order("/topic/pause?topic=in");
    rig.publish(1);
    rig.start("a");
    let in_channel = |counter: &str| rig.source.topics("in")[0]["channels"][0][counter].as_u64();
    wait_until("most to be shelved", || {
        !rig.source.shelves().is_empty() && in_channel("in_flight_count") < Some(2500)
    });
    rig.source.order("/topic/unpause?topic=in");
    verify_proved(&mut rig);
}

#[test]
fn order_holds_at_any_size_of_the_memory_queue() {
    let sizes: [&[&str]; _] = [
        &["--mem-queue-size=0"],
        &["--mem-queue-size=1"],
        &["--mem-queue-size=100"],
        &["--mem-queue-size=500000"],
    ];
    for flags in sizes {
        let settings = "window: {messages: 100}\nrecovery: {messages: 500}";
        let setup =
            Setup { shards: 2, source_flags: flags, home_flags: flags, settings, ..Setup::PLANNED };
        let mut rig = Rig::running(setup, 1);
        rig.publish(sized(5000, 50_000));
        rig.produce(1000);
        rig.wait_for_flow();
        verify_proved(&mut rig);
    }
}
