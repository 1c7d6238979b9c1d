//! `status`, `locate`, `load` and the metrics.

use std::process::Stdio;

use crate::standalone::Standalone;
use crate::support::producer::consume;
use crate::support::rig::{Rig, Setup};
use crate::support::{get, wait_for, wait_until};

#[test]
fn status_and_locate_ask_a_standalone_member_when_there_is_no_etcd() {
    let solo = Standalone::new("{type: none}");
    assert!(solo.error(&["status"]).contains("no standalone member answers"));
    assert!(solo.error(&["run"]).contains("run with --standalone"));
    assert!(solo.output(&["locate", "a"]).contains("shard  3\n"));
    let member = solo.run(Stdio::null());
    member.wait_for_log("admin API on");
    solo.output(&["load", "--count", "7", "--keys", "1"]);
    let shard = solo.output(&["locate", "key-0"]).lines().nth(1).unwrap().replace("shard  ", "");
    let row = [
        shard.clone(),
        "-".into(),
        "7".into(),
        format!("test.shard.{shard}"),
        solo.nsqd.tcp.clone(),
    ];
    wait_until("the backlog in the table", || {
        let table = solo.output(&["status"]);
        table.contains("6 shards, leader solo")
            && table.lines().any(|line| line.split_whitespace().eq(&row))
    });
}

#[test]
fn a_cluster_is_found_through_etcd_and_every_metric_is_documented() {
    let mut rig = Rig::running(Setup::STEADY, 2);
    let located =
        String::from_utf8(rig.command(&["locate", "a"]).output().unwrap().stdout).unwrap();
    assert!(
        located.contains("topic  test.shard.3\n") && located.contains("owner  b\n"),
        "{located}"
    );
    rig.verify();
    let served: serde_json::Value =
        serde_json::from_str(&get(&rig.members["b"].admin, "/v1/status").unwrap()).unwrap();
    assert_eq!((&served["leader"], &served["shards"]), (&"a".into(), &rig.status()["shards"]));
    assert_eq!(rig.members["a"].metric("routed_messages_total"), rig.position() as f64);
    assert_eq!(rig.members["b"].metric("handle_latency_seconds_count"), rig.position() as f64);

    let metrics = wait_for("metrics", || get(&rig.members["a"].admin, "/metrics"));
    let names: Vec<_> = metrics
        .lines()
        .filter_map(|line| line.strip_prefix("# TYPE nsqshard_")?.split(' ').next())
        .collect();
    assert!(names.len() > 15);
    for name in names {
        assert!(include_str!("../../docs/metrics.md").contains(&format!("`{name}`")), "{name}");
    }
}

#[test]
fn load_needs_consent_to_reach_other_consumers() {
    let solo = Standalone::new("{type: none}");
    solo.nsqd.create("in", "billing");
    assert!(solo.error(&["load", "--count", "5"]).contains("(billing)"));
    assert_eq!(solo.nsqd.backlog("in"), 0);
    assert!(
        solo.output(&["load", "--count", "5", "--rate", "1000", "--yes"])
            .starts_with("published 5 messages")
    );
    assert!(consume(&solo.nsqd.tcp, "in", "billing", 5).iter().all(|body| body.len() == 200));
}

#[test]
fn files_saved_on_windows_work_and_a_bad_one_publishes_nothing() {
    let solo = Standalone::new("{type: none}");
    let as_utf16 = |text: &str| {
        format!("\u{feff}{}", text.replace('\n', "\r\n"))
            .encode_utf16()
            .flat_map(u16::to_le_bytes)
            .collect::<Vec<_>>()
    };
    solo.scratch.write("config.yaml", as_utf16(&std::fs::read_to_string(&solo.config).unwrap()));
    let bad = solo.scratch.write("bad.jsonl", "{\"ID\":1}\n{\"ID\":\n");
    assert!(solo.error(&["load", "--file", bad.to_str().unwrap()]).contains("line 2"));
    let good = solo.scratch.write("good.jsonl", as_utf16("{\"ID\":\"é\"}\n\n{\"ID\":2}\n"));
    solo.output(&["load", "--file", good.to_str().unwrap()]);
    assert_eq!(
        consume(&solo.nsqd.tcp, "in", "reader", 2),
        ["{\"ID\":\"é\"}".as_bytes(), b"{\"ID\":2}"]
    );
}
