//! `source.order: time`: each key's messages go through any of several sources.

use std::time::Duration;

use serde_json::Value;

use crate::parked_homes::wait_for_flow_past_parked;
use crate::reshard::assert_has;
use crate::support::fast_clock::nsqd_ahead_by;
use crate::support::history::{self, Violation};
use crate::support::metrics::sum;
use crate::support::producer::Producer;
use crate::support::rig::{Rig, Setup};
use crate::support::{get, let_pass, servers, wait_for, wait_until};

/// No stall of a busy machine is taken for a dead source.
const PATIENT: &str = "order: time, max_wait: 1m";
const LATE: &str = "late_messages_total";

/// With few keys, one's messages follow each other closely.
fn scattered(setup: Setup, [nsqds, topics]: [usize; 2], order: &str) -> Rig {
    let mut rig = Rig::new(setup);
    rig.key_of = |n| n % 40;
    rig.scatter(nsqds, topics, order);
    rig
}

fn leaders(rig: &Rig, metric: &str) -> f64 {
    rig.members[&rig.leader()].metric(metric)
}

fn doctor(rig: &Rig) -> Value {
    serde_json::from_slice(&rig.command(&["doctor", "--json"]).output().unwrap().stdout).unwrap()
}

fn finding(report: &Value, code: &str) -> Option<String> {
    let findings = report["findings"].as_array()?;
    findings.iter().find(|it| it["code"] == code).map(Value::to_string)
}

fn pause_with_a_backlog(rig: &mut Rig) {
    rig.output(&["pause"]);
    rig.publish(2000);
    rig.produce(500);
    rig.output(&["resume"]);
    rig.wait_for_flow();
}

#[test]
fn a_key_stays_in_order_through_a_pause_and_a_killed_leader() {
    for (sources, is_packed) in [([3, 2], true), ([1, 3], false)] {
        let mut rig = scattered(Setup { is_packed, ..Setup::QUICK }, sources, PATIENT);
        rig.run(3);
        pause_with_a_backlog(&mut rig);
        rig.kill(&rig.leader());
        rig.wait_for_flow();
        rig.verify();
        assert_eq!(leaders(&rig, LATE), 0.0);
    }
}

#[test]
fn with_order_by_connection_the_same_is_reordered_and_the_setting_is_named() {
    let mut rig = scattered(Setup::PLANNED, [3, 1], "order: connection");
    rig.run(1);
    rig.wait_for_notice("so its order is not kept. Set source.order: time");
    let found = wait_for("the finding", || finding(&doctor(&rig), "split_key"));
    assert_has(&found, &["source.order: time", "seen from in on"]);
    assert!(leaders(&rig, "split_key_samples_total") > 0.0);
    pause_with_a_backlog(&mut rig);
    rig.run_dry();
    assert!(rig.judge().1.iter().any(|it| matches!(it, Violation::Overtook(_))));
}

#[test]
fn handovers_and_a_reshard_repeat_and_reorder_nothing() {
    let mut rig = scattered(Setup::PLANNED, [2, 2], PATIENT);
    rig.run(3);
    rig.output(&["transfer-leader", "b"]);
    rig.wait_for_flow();
    rig.switch_format();
    rig.reshard(4, &[]);
    rig.wait_for_flow();
    rig.stop("b");
    rig.wait_for_flow();
    rig.verify();
}

#[test]
fn backlogs_that_need_shelves_are_merged_with_each_other() {
    let settings = "recovery: {messages: 2000}";
    let mut rig = scattered(Setup { settings, is_packed: true, ..Setup::STEADY }, [2, 1], PATIENT);
    rig.key_of = |n| n % 500;
    rig.allowed.duplicates = true;
    rig.sources().for_each(|it| it.create("in", "test.router"));
    rig.publish(30_000);
    rig.run(2);
    rig.verify();
    assert!(rig.members["a"].process.log().contains("shelved=true"));
}

#[test]
fn a_source_that_holds_the_others_up_is_named_and_not_given_up_while_it_answers() {
    let mut rig = scattered(Setup::PLANNED, [2, 1], "order: time, max_wait: 5s");
    rig.run(1);
    let paused = &rig.more_sources[0];
    paused.order("/channel/pause?topic=in&channel=test.router");
    rig.wait_for_notice(&format!("wait for in on {} (paused in nsqd)", paused.tcp));
    assert_eq!(leaders(&rig, "awaited_sources"), 1.0);
    let_pass(5.0);
    paused.order("/channel/unpause?topic=in&channel=test.router");
    rig.wait_for_flow();
    rig.verify();
}

#[test]
fn what_each_source_has_parked_for_a_home_is_merged_when_that_is_back() {
    let setup = Setup { shards: 4, settings: "window: {messages: 600}", ttl: 3, ..Setup::STEADY };
    let mut rig = scattered(setup, [3, 1], PATIENT);
    rig.add_home();
    rig.run(3);
    assert!(rig.more_homes[0].process.terminate().success());
    wait_for_flow_past_parked(&rig);
    rig.kill(&rig.leader());
    wait_for_flow_past_parked(&rig);
    rig.more_homes[0].restart();
    wait_until("nothing to be parked", || rig.sources().all(|it| it.shelves().is_empty()));
    rig.wait_for_flow();
    rig.verify();
}

#[test]
fn a_source_that_does_not_answer_is_passed_over_and_its_late_messages_are_counted() {
    let mut rig = scattered(Setup::PLANNED, [2, 1], "order: time, max_wait: 2s");
    rig.run(1);
    rig.output(&["pause"]);
    wait_until("the router to leave", || {
        rig.sources().all(|it| it.total("in", "client_count") == 0)
    });
    rig.publish(400);
    let stranded = wait_for("the channel to have them all", || {
        let topic = rig.more_sources[0].topics("in").remove(0);
        let channel = &topic["channels"][0];
        let has_all = channel["message_count"] == topic["message_count"];
        has_all.then(|| rig.more_sources[0].backlog("in"))
    });
    assert!(rig.more_sources[0].process.terminate().success());
    rig.scattered_over.truncate(1);
    rig.produce(200);
    rig.output(&["resume"]);

    let silent = rig.more_sources[0].tcp.clone();
    rig.wait_for_notice(&format!(
        "order is not guaranteed: routing goes on without in on {silent}"
    ));
    rig.wait_for_flow();
    assert_eq!(leaders(&rig, "order_at_risk_subscriptions"), 1.0);
    assert!(leaders(&rig, "unproved_messages_total") > 0.0);

    // The next router must learn from etcd that this source was overtaken.
    let record =
        format!("sources/in/{silent}/{}", rig.more_sources[0].http.rsplit(':').next().unwrap());
    wait_until("the record", || rig.etcd.record(&record)["overtaken"] == true);
    rig.output(&["pause"]);
    rig.more_sources[0].restart();
    rig.output(&["resume"]);
    wait_until("the late messages", || leaders(&rig, LATE) == stranded as f64);
    wait_until("the risk to end", || leaders(&rig, "order_at_risk_subscriptions") == 0.0);
    rig.wait_for_notice(&format!("from a source that was silent or unknown: {stranded}"));
    wait_until("the record to be cleared", || rig.etcd.record(&record)["overtaken"].is_null());
    rig.run_dry();
    assert!(rig.judge().1.iter().all(|it| matches!(it, Violation::Overtook(_))));
}

#[test]
fn a_new_topic_of_a_known_nsqd_is_in_order_at_once_and_a_new_nsqds_backlog_is_counted() {
    let mut rig = scattered(Setup::PLANNED, [2, 1], PATIENT);
    rig.edit_config("topics: [in]", "topics: [in, in1]");
    let mut unlisted = servers::nsqd(&rig.scratch, "unlisted", &[]);
    let old = |n| format!(r#"{{"ID":"old","n":{n},"at":0}}"#);
    (0..7).for_each(|n| unlisted.publish("in", old(n)));
    assert!(unlisted.process.terminate().success());
    rig.run(1);
    // With no lookupd, nsqd creates the topic without the router's channel.
    rig.lookupd.process.kill();
    rig.scattered_over.push((rig.source.tcp.clone(), "in1".to_owned()));
    rig.produce(500);
    rig.wait_for_flow();
    rig.verify();
    assert_eq!(leaders(&rig, LATE), 0.0);

    rig.lookupd.restart();
    unlisted.restart_with(&["--lookupd-tcp-address", &rig.lookupd.tcp]);
    wait_until("the old backlog", || leaders(&rig, LATE) == 7.0);
}

#[test]
fn a_source_whose_topic_is_deleted_is_not_awaited() {
    let mut rig = scattered(Setup::PLANNED, [2, 1], PATIENT);
    rig.run(1);
    rig.scattered_over.truncate(1);
    rig.produce(200);
    let retiring = rig.more_sources.remove(0);
    wait_until("it to be empty", || retiring.backlog("in") == 0);
    retiring.order("/topic/delete?topic=in");
    wait_until("it to be let go", || !rig.status()["sources"].to_string().contains(&retiring.tcp));
    drop(retiring);
    rig.wait_for_flow();
    rig.verify();
    assert_eq!(leaders(&rig, "inexact_recoveries_total"), 0.0);
}

#[test]
fn a_clock_that_is_an_hour_ahead_stalls_nothing_and_is_reported() {
    let mut rig = scattered(Setup::PLANNED, [1, 1], PATIENT);
    let (ahead, listed) = nsqd_ahead_by(Duration::from_secs(3600), &rig.scratch, &rig.lookupd);
    ahead.order("/topic/create?topic=in");
    rig.start("a");
    rig.settle();
    // Each source has keys of its own, whose order needs no clock.
    rig.key_of = |n| if n < 3000 { n % 20 } else { 20 + n % 20 };
    let _busy = Producer::start(&rig.source.tcp, 3000..u64::MAX, 500, rig.key_of);
    Producer::start(&ahead.tcp, 0..3000, 1000, rig.key_of).finish();
    let early =
        || Vec::from_iter(rig.calls().into_iter().filter(|it| it.n < 3000 && it.end.is_some()));
    wait_until("the messages from the future", || early().len() == 3000);
    assert_eq!(history::check(3000, &rig.key_of, &early(), &rig.allowed), []);

    let is_an_hour = |seconds: f64| (seconds - 3600.0).abs() < 1.0;
    let report = wait_for("the finding", || {
        Some(doctor(&rig)).filter(|it| finding(it, "clock_skew").is_some())
    });
    assert_has(&finding(&report, "clock_skew").unwrap(), &[&format!("nsqd {listed} is 3")]);
    assert!(is_an_hour(report["clock_skews"][&listed]["seconds"].as_f64().unwrap()));
    let gauge = |name: &str| sum(&get(&rig.members["a"].admin, "/metrics")?, name);
    for name in [
        format!("source_clock_skew_seconds{{nsqd=\"{listed}\"}}"),
        "source_clock_spread_seconds".into(),
    ] {
        wait_until(&name, || gauge(&name).is_some_and(is_an_hour));
    }
    rig.wait_for_notice("the clocks disagree");
}
