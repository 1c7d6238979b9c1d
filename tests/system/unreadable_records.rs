//! History and event records that a member cannot read.

use crate::support::job_cluster::JobCluster;
use crate::support::outcome::Outcome;
use crate::support::proxy::Link;
use crate::support::rig::{Rig, Setup};
use crate::support::wait_until;

const NEWER: &str = r#"{"format":7}"#;

fn warnings(log: &str, name: &str) -> usize {
    let warns =
        |line: &&str| line.contains(&format!("{name}\": ")) && line.contains("passing over");
    log.lines().filter(warns).count()
}

#[test]
fn an_unreadable_event_stops_nothing_is_warned_of_once_and_is_overwritten() {
    let mut rig = Rig::running(Setup::PLANNED, 1);
    rig.etcd.put("/nsqshard/test/events/99", "not JSON");
    for slot in 0..99 {
        rig.etcd.put(&format!("/nsqshard/test/events/{slot}"), NEWER);
    }
    rig.members["a"].process.wait_for_log("events/98\": it has format 7");
    rig.wait_for_flow();

    // `a` met them on its watch. `b` and the commands meet them in a listing.
    rig.start("b");
    rig.settle();
    wait_until("the leader to write over one", || {
        rig.status()["events"].as_array().unwrap().iter().any(|it| it["text"] == "b joined")
    });

    // A broken watch makes each member list again.
    for member in rig.members.values() {
        let reconnects = || member.metric("reconnects_total{server=\"etcd\"}");
        let before = reconnects();
        member.set_etcd_links(Link::Cut);
        wait_until("the watch to break", || reconnects() > before);
        member.set_etcd_links(Link::Open);
    }
    rig.start("c");
    rig.verify();
    for member in rig.members.values() {
        assert_eq!(warnings(&member.process.log(), "events/99"), 1);
    }

    let watching = rig.launch(&mut rig.command(&["status", "--watch", "--json"]));
    wait_until("three readings", || watching.printed().matches("\"leader\":\"a\"").count() >= 3);
    assert_eq!(warnings(&watching.process.log(), "events/99"), 1);
}

#[test]
fn a_job_writes_its_history_over_an_unreadable_entry() {
    let cluster = JobCluster::new(15, &["a"], "retries: 0", "true");
    for slot in [0, 1] {
        cluster.etcd.put(&format!("/nsqshard/test/history/work/{slot}"), NEWER);
    }
    cluster.members["a"].process.wait_for_log("history/work/1\": it has format 7");
    cluster.command(&["jobs", "run", "work"]).succeeds();
    assert_eq!(cluster.wait_for_entry("succeeded")["number"], 0);
    assert_eq!(cluster.job()["history"].as_array().unwrap().len(), 1);
    assert_eq!(cluster.etcd.record("history/work/1")["format"], 7);
}
