//! nsqd of other versions, with other flags, with other teams' topics and far away.

use std::io::{Read, Write};
use std::net::TcpStream;

use crate::requirements::problems;
use crate::reshard::assert_has;
use crate::shelves::{CRAMPED, in_mid_merge};
use crate::support::producer::Producer;
use crate::support::proxy::Link;
use crate::support::rig::{Rig, SHARD_TOPICS, Setup};
use crate::support::{history, post, wait_for, wait_until};

#[test]
fn a_negative_depth_in_another_teams_topic_stops_nothing() {
    let home_flags = &["--mem-queue-size=0", "--sync-timeout=1h"];
    let mut rig = Rig::new(Setup { home_flags, ..Setup::STEADY });
    rig.home.create("theirs", "workers");
    // A clean exit is the only sync.
    rig.home.process.terminate();
    rig.home.restart();
    wait_for("nsqd", || post(&rig.home.http, "/mpub?topic=theirs", "x\n".repeat(500)));
    wait_until("their channel to have them", || rig.home.total("theirs", "depth") == 500);
    rig.home.process.kill();
    rig.home.restart();
    wait_until("the topic to pass them on again", || {
        rig.home.total("theirs", "message_count") == 500
    });
    let mut consumer = TcpStream::connect(&rig.home.tcp).unwrap();
    consumer.write_all(b"  V2SUB theirs workers\nRDY 520\n").unwrap();
    consumer.read_exact(&mut [0; 10]).unwrap();
    wait_until("a negative depth", || {
        rig.home.topics("theirs")[0]["channels"][0]["depth"].as_i64().unwrap() < 0
    });
    rig.run(1);
    rig.reshard(3, &[]);
    rig.output(&["doctor"]);
    rig.verify();
}

#[test]
fn the_oldest_supported_nsqd_keeps_the_order_through_a_spill_and_a_crash() {
    let mut rig = in_mid_merge(Setup { nsqd: "nsqd-1.2.1", ..CRAMPED });
    rig.kill("a");
    rig.start("b");
    rig.verify();
    wait_until("no finding", || rig.output(&["doctor"]) == "0 faults, 0 warnings\n");
}

#[test]
fn the_oldest_supported_nsqd_keeps_the_order_with_no_memory_queue() {
    let flags = &["--mem-queue-size=0"];
    let setup =
        Setup { nsqd: "nsqd-1.2.1", home_flags: flags, source_flags: flags, ..Setup::STEADY };
    let mut rig = Rig::running(setup, 2);
    rig.stop("b");
    rig.publish(5000);
    rig.verify();
}

#[test]
fn an_older_nsqd_is_named_by_doctor_and_by_the_member() {
    let mut rig = Rig::new(Setup { nsqd: "nsqd-1.2.0", ..Setup::STEADY });
    let cause = "is version 1.2.0, and order is not guaranteed before 1.2.1";
    assert_has(&problems(&rig, "nsqd_too_old")[0], &[&rig.home.tcp, cause]);
    rig.run(1);
    rig.wait_for_notice(cause);
}

#[test]
fn a_subscription_asks_for_no_more_than_nsqd_allows() {
    let flags = &[
        "--max-output-buffer-size=32768",
        "--max-msg-timeout=10s",
        "--msg-timeout=10s",
        "--max-rdy-count=100",
    ];
    Rig::running(Setup { home_flags: flags, source_flags: flags, ..Setup::PLANNED }, 1).verify();
}

/// The source has so many messages of this size.
fn with_backlog(setup: Setup, count: u64, size: usize) -> Rig {
    let rig = Rig::new(Setup { shards: 1, proxied_home: true, ..setup });
    let body =
        move |n| format!(r#"{{"ID":"k{}","n":{n},"at":0,"x":"{}"}}"#, n % 500, "x".repeat(size));
    Producer::start_with(&rig.source.tcp, 0..count, 1 << 30, body).finish();
    rig
}

#[test]
fn a_backlog_crosses_a_slow_link_once_each_way() {
    let mut rig = with_backlog(Setup::STEADY, 2000, 4000);
    rig.home_proxy.set(Link::Slow { bytes_per_second: 1_000_000 });
    rig.start("a");
    rig.run_dry();
    assert_eq!(history::check(2000, &rig.key_of, &rig.calls(), &rig.allowed), []);
    assert_eq!(rig.home.total(SHARD_TOPICS, "message_count"), 2000);
}

#[test]
fn a_backlog_is_read_over_a_slow_link_with_no_timeout() {
    let mut rig = with_backlog(Setup::STEADY, 2000, 4000);
    let router = rig.spawn("router", &[("NSQSHARD_LEADER_CONSUMES", "never")]);
    wait_until("it to be routed", || rig.source.backlog("in") == 0);
    rig.home_proxy.set(Link::Slow { bytes_per_second: 1_000_000 });
    rig.start("a");
    rig.run_dry();
    assert_eq!(history::check(2000, &rig.key_of, &rig.calls(), &rig.allowed), []);
    assert_eq!(rig.home.total(SHARD_TOPICS, "timeout_count"), 0);
    drop(router);
}

#[test]
fn one_message_that_takes_many_heartbeats_to_send_is_routed() {
    let mut rig = with_backlog(Setup::PLANNED, 1, 1_000_000);
    rig.home_proxy.set(Link::Slow { bytes_per_second: 300_000 });
    rig.start("a");
    wait_until("it to be handled", || rig.source.backlog("in") == 0 && !rig.calls().is_empty());
}
