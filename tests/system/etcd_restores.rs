//! etcd that has been emptied, or restored from before a reshard.

use std::path::PathBuf;
use std::process::Command;

use crate::requirements::problems;
use crate::reshard::assert_has;
use crate::support::hooked::Hooked;
use crate::support::outcome::Outcome;
use crate::support::proxy::Link;
use crate::support::rig::{Rig, SHARD_TOPICS, Setup};
use crate::support::servers::Server;
use crate::support::{get, wait_until};

fn copy_of(etcd: &mut Server) -> PathBuf {
    let copy = etcd.data.with_extension("copy");
    etcd.process.terminate();
    Command::new("cp").arg("-r").args([&etcd.data, &copy]).succeeds();
    etcd.restart();
    copy
}

fn restart_from(etcd: &mut Server, copy: Option<PathBuf>) {
    etcd.process.kill();
    std::fs::remove_dir_all(&etcd.data).unwrap();
    copy.into_iter().for_each(|copy| std::fs::rename(copy, &etcd.data).unwrap());
    etcd.restart();
    wait_until("etcd to answer", || get(&etcd.http, "/health").is_some());
}

/// `a` has resharded, and then routed a backlog. Also returns a copy of etcd from before that.
fn resharded(from: usize, to: usize) -> (Rig, PathBuf) {
    let mut rig =
        Rig::running(Setup { shards: from, settings: "drain_timeout: 1s", ..Setup::QUICK }, 1);
    rig.allowed.duplicates = true;
    let copy = copy_of(&mut rig.etcd.nodes[0]);
    rig.settle();
    rig.wait_for_flow();
    rig.reshard(to, &[]);
    rig.settle();
    rig.block("a");
    rig.publish(2000);
    wait_until("a backlog", || rig.source.backlog("in") == 0);
    (rig, copy)
}

#[test]
fn a_member_that_remembers_the_newer_layout_keeps_it() {
    for (from, to, is_emptied) in [(2, 4, false), (4, 2, false), (2, 4, true)] {
        let (mut rig, copy) = resharded(from, to);
        restart_from(&mut rig.etcd.nodes[0], Some(copy).filter(|_| !is_emptied));
        rig.produce(1000);
        rig.members["a"].process.wait_for_log("storing the newer one again");
        rig.unblock("a");
        rig.wait_for_flow();
        assert_eq!(rig.verify().iter().map(|call| call.shard).max(), Some(3));
        assert_eq!(rig.etcd.record("layout")["shard_count"], to);
        assert_eq!(rig.etcd.record("reshard")["step"], "done");
    }
}

#[test]
fn with_no_member_that_remembers_routing_halts_until_the_reshard_is_repeated() {
    let (mut rig, copy) = resharded(2, 4);
    rig.kill("a");
    restart_from(&mut rig.etcd.nodes[0], Some(copy));
    let routed = rig.home.total(SHARD_TOPICS, "message_count");
    rig.produce(1000);
    assert_has(&problems(&rig, "stray_backlog")[0], &["on test.shard.2 on", "on test.shard.3 on"]);

    rig.start("b");
    rig.wait_for_notice("routing has halted");
    rig.wait_for_notice("run `nsqshard reshard 4`");
    assert_eq!(rig.members["b"].metric("routing_halted"), 1.0);
    rig.error(&["doctor"]);
    assert_eq!(problems(&rig, "no_consumer"), [""; 0]);
    for other in ["3", "6"] {
        assert_has(
            &rig.error(&["reshard", other]),
            &["not the layout that they were routed under"],
        );
    }
    assert_eq!(rig.home.total(SHARD_TOPICS, "message_count"), routed);

    rig.reshard(4, &[]);
    rig.wait_for_flow();
    rig.verify();
    assert_eq!(rig.members["b"].metric("routing_halted"), 0.0);
    assert_eq!(problems(&rig, "stray_backlog"), [""; 0]);
}

#[test]
fn routing_halts_also_if_the_home_comes_up_after_the_member() {
    let (mut rig, _) = resharded(2, 4);
    rig.kill("a");
    // As a reshard that was given up leaves it.
    rig.home.create("test.shard.7", "workers");
    rig.home.process.terminate();
    restart_from(&mut rig.etcd.nodes[0], None);
    rig.publish(2000);
    rig.start("b");
    wait_until("the router to hold messages", || rig.source.total("in", "in_flight_count") > 0);
    rig.home.restart();
    rig.wait_for_notice("where N is the count that was last in use, 4 or more");
    assert!(rig.home.topics(SHARD_TOPICS).iter().all(|it| it["message_count"] == 0));
    rig.reshard(4, &[]);
    rig.verify();
}

#[test]
fn a_backlog_from_a_lost_reshard_to_fewer_shards_is_delivered_with_its_order_at_risk() {
    let (mut rig, copy) = resharded(4, 2);
    rig.kill("a");
    restart_from(&mut rig.etcd.nodes[0], Some(copy));
    rig.setup.shards = 4;
    rig.start("b");
    rig.wait_for_notice("messages whose keys belong on another shard");
    rig.verify();
    assert!(rig.members["b"].metric("unproved_messages_total") > 500.0);
}

#[test]
fn routing_starts_once_an_unwanted_backlog_outside_the_layout_is_deleted() {
    let mut rig = Rig::new(Setup { shards: 2, ..Setup::QUICK });
    rig.home.create("test.shard.7", "workers");
    rig.home.publish("test.shard.7", "{}");
    rig.publish(10);
    rig.start("a");
    rig.wait_for_notice("routing has halted");
    rig.home.order("/topic/delete?topic=test.shard.7");
    rig.verify();
}

#[test]
fn a_new_process_is_not_promoted_beside_a_leader_that_an_emptied_etcd_has_forgotten() {
    let mut cluster = Hooked::new(5, "demote_timeout: 1s").led_by_first("a");
    cluster.link("a", Link::Frozen);
    restart_from(&mut cluster.etcd.nodes[0], None);
    cluster.start("b");
    cluster.hooks.nth(1, "a demote ends");
    cluster.wait_for_leader("b");
    cluster.hooks.assert_one_leader_at_a_time();
}

#[test]
fn only_a_stream_that_has_run_before_waits_for_its_first_election() {
    let mut rig = Rig::running(Setup::STEADY, 1);
    rig.members["a"].set_etcd_links(Link::Frozen);
    let cut_off = rig.members.remove("a").unwrap();
    restart_from(&mut rig.etcd.nodes[0], None);
    rig.allowed.duplicates = true;
    rig.start("b");
    rig.members["b"].process.wait_for_log("elected leader");
    assert_eq!(cut_off.metric("fenced_total"), 1.0);
    assert!(!cut_off.process.log().contains("the first election waits"));
    rig.verify();
}
