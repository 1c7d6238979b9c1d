//! etcd that is slow, that fills up, or that keeps its status from us.

use std::time::Duration;

use serde_json::{Value, json};

use crate::requirements::problems;
use crate::reshard::assert_has;
use crate::support::job_cluster::JobCluster;
use crate::support::proxy::Link;
use crate::support::rig::{Rig, Setup};
use crate::support::servers::NO_FSYNC;
use crate::support::wait_until;

/// Each way, so that every answer takes 700 ms.
const SLOW: Link = Link::Delayed(Duration::from_millis(350));

fn slow_answers_cost_no_lease(etcd_nodes: usize) {
    let mut rig = Rig::running(Setup { etcd_nodes, ..Setup::STEADY }, 2);
    rig.members.values().for_each(|member| member.set_etcd_links(SLOW));
    rig.etcd.wait_for_lease_to_end(&rig.etcd.grant_lease(rig.setup.ttl + 1));
    // A member can also join, and be handed shards.
    rig.etcd_link = SLOW;
    rig.start("c");
    rig.settle();
    rig.stop("b");
    rig.wait_for_flow();
    rig.verify();
    rig.members.values().for_each(|member| assert_eq!(member.metric("fenced_total"), 0.0));
}

#[test]
fn answers_that_take_700_ms_cost_no_lease() {
    slow_answers_cost_no_lease(1);
}

#[test]
fn answers_that_take_700_ms_on_every_endpoint_cost_no_lease() {
    slow_answers_cost_no_lease(3);
}

#[test]
fn more_than_4_mib_of_records_are_read_and_what_removed_jobs_left_is_pruned() {
    let mut rig = Rig::new(Setup::PLANNED);
    let job = json!({"format": 1, "schedule": null, "cursor": 1, "owed": [], "run": null, "epoch": 0, "entries": 20});
    let ending = json!({"member": "a", "item": 0, "outcome": "failed", "exit_status": 1, "attempts": 1, "output": "x".repeat(9000)});
    let entry = json!({
        "format": 1, "number": 0, "fire": {"at": 1, "cause": "manual"}, "outcome": "failed",
        "duration_ms": 1, "ending": ending, "items": null, "failed_items": 0, "reissued_items": 0,
        "missed_fires": 0, "missed_because": null,
    });
    for name in 0..30 {
        rig.etcd.put(&format!("/nsqshard/test/jobs/old{name}"), &job.to_string());
        (0..20).for_each(|slot| {
            rig.etcd.put(&format!("/nsqshard/test/history/old{name}/{slot}"), &entry.to_string())
        });
    }
    assert_has(&rig.output(&["destroy", "--dry-run"]), &["delete the etcd records"]);
    // The jobs are on the listing's second page.
    rig.run(1);
    wait_until("them to be pruned", || rig.etcd.versions().keys().all(|key| !key.contains("/old")));
    rig.verify();
}

#[test]
fn an_idle_member_writes_only_its_beat() {
    let mut rig = Rig::new(Setup { shards: 1, ..Setup::STEADY });
    rig.start("a");
    rig.settle();
    rig.start("b");
    rig.settle();
    let lease = rig.etcd.record("members/b")["incarnation"]["lease"].clone();
    let writes = || {
        let versions = rig.etcd.versions();
        [format!("beats/{lease}"), "members/b".to_owned()]
            .map(|name| versions[&format!("/nsqshard/test/{name}")])
    };
    let mut since = writes();
    wait_until("three beats with no other write", || {
        let now = writes();
        since = if now[1] == since[1] { since } else { now };
        now[0] >= since[0] + 3
    });

    // One that cannot read beats sees a heartbeat only in the member record.
    let mut old = rig.etcd.record("members/b");
    (old["incarnation"]["id"], old["capabilities"], old["consumes"]) =
        (json!("old"), json!([]), json!(false));
    rig.etcd.put("/nsqshard/test/members/old", &old.to_string());
    let since = writes();
    wait_until("three more beats", || writes()[0] >= since[0] + 3);
    let now = writes();
    assert_eq!(now[0] - since[0], now[1] - since[1]);
}

#[test]
fn an_item_costs_etcd_under_2_kb_at_the_highest_concurrency_and_after_a_failure() {
    const ITEMS: u64 = 600;
    let script = "printf '%01000d' 0; hold go; [ $NSQSHARD_ITEM != 0 ]";
    let cluster =
        JobCluster::new(10, &["a", "b", "c"], &format!("items: {ITEMS}, concurrency: 32"), script);
    let before = cluster.etcd.database_bytes();
    cluster.order(&["jobs", "run", "work"]);
    cluster.wait_for_starts(96);
    assert_eq!(cluster.job()["running"]["items_remaining"], ITEMS);
    assert!(!cluster.etcd.record("assignments/@requires/tickets/leadership").is_null());
    cluster.scratch.write("go", "");
    let entry = cluster.wait_for_entry("failed");
    assert_eq!(
        json!([entry["item"], entry["failed_items"], cluster.starts().len()]),
        json!([0, 1, ITEMS])
    );
    let per_item = (cluster.etcd.database_bytes() - before) / ITEMS;
    assert!(per_item < 2000, "{per_item} bytes");
    let is_left = |key: &String| key.contains("/tickets/") || key.contains("/endings/");
    wait_until("the run's keys and its lock-out to go", || {
        !cluster.etcd.versions().keys().any(is_left)
    });
}

#[test]
fn doctor_and_a_metric_give_the_days_until_etcd_is_full() {
    let mut rig = Rig::new(Setup {
        etcd_flags: &[NO_FSYNC, "--quota-backend-bytes=20000000"],
        ..Setup::PLANNED
    });
    rig.start("a");
    rig.settle();
    wait_until("a warning", || {
        rig.etcd.put("another tenant", &"x".repeat(20_000));
        problems(&rig, "etcd_filling").concat().contains("reaches its quota in less than a day")
    });
    assert_eq!(rig.members["a"].metric("etcd_days_left"), 0.0);
    let report: Value = serde_json::from_str(&rig.output(&["doctor", "--json"])).unwrap();
    assert_eq!(report["etcd_room"]["days_left"], 0);
}
