//! Sources that lookupd forgets or has yet to hear of, and the channel that they are read on.

use std::fs::File;

use serde_json::Value;

use crate::requirements::problems;
use crate::reshard::assert_has;
use crate::support::process::{Process, free_address};
use crate::support::proxy::Link;
use crate::support::rig::{Rig, Setup};
use crate::support::servers::Server;
use crate::support::{get, post, wait_for, wait_until};

fn channels_in_lookupd(rig: &Rig) -> Vec<String> {
    let answer = wait_for("lookupd", || get(&rig.lookupd.http, "/channels?topic=in"));
    let mut answer: Value = serde_json::from_str(&answer).unwrap();
    let mut channels: Vec<String> = serde_json::from_value(answer["channels"].take()).unwrap();
    channels.sort();
    channels
}

/// Each channel of the source topic, with its number of clients.
fn channels(nsqd: &Server) -> Vec<(String, u64)> {
    let topics = nsqd.topics("in");
    let channels = topics.iter().flat_map(|it| it["channels"].as_array()).flatten();
    let describe = |it: &Value| {
        (it["channel_name"].as_str().unwrap().to_owned(), it["client_count"].as_u64().unwrap())
    };
    channels.map(describe).collect()
}

/// Restarts lookupd with nothing in it, as it is until each nsqd's next ping, but for good.
fn empty_lookupd(rig: &mut Rig) {
    rig.lookupd.restart_with(&["--tcp-address", &free_address()]);
    wait_until("the router to ask it", || channels_in_lookupd(rig) == ["test.router"]);
}

#[test]
fn a_source_that_lookupd_has_forgotten_is_read_on_through_a_handover_and_a_crash() {
    let mut rig = Rig::running(Setup::STEADY, 3);
    rig.run_dry();
    empty_lookupd(&mut rig);
    rig.produce(1000);
    rig.wait_for_flow();
    rig.stop("a");
    rig.wait_for_flow();
    assert!(rig.status()["sources"].to_string().contains(&rig.source.tcp));
    assert_eq!(problems(&rig, "missing_topic"), [""; 0]);
    rig.kill(&rig.leader());
    rig.wait_for_flow();
    rig.verify();
}

#[test]
fn a_source_that_a_crash_disturbed_is_recovered_by_the_router_after_next() {
    let mut rig = Rig::new(Setup { proxied_home: true, ..Setup::QUICK });
    rig.run(1);
    rig.home_proxy.set(Link::Cut);
    rig.publish(6000);
    wait_until("a full window", || rig.source.total("in", "in_flight_count") == 2500);
    empty_lookupd(&mut rig);
    rig.kill("a");
    wait_until("the window to go to the back", || rig.source.total("in", "in_flight_count") == 0);
    rig.home_proxy.set(Link::Open);

    rig.source.process.freeze();
    rig.start("b");
    rig.wait_for_notice(&format!("source in on {}: waiting", rig.source.tcp));
    rig.stop("b");
    let marks = rig
        .etcd
        .records("sources")
        .into_values()
        .map(|it| (it["topic"].clone(), it["mark"].clone()));
    assert_eq!(
        Value::from_iter(marks.map(|(topic, mark)| vec![topic, mark])).to_string(),
        r#"[["in","dirty"],["test.redrive","clean"]]"#
    );
    rig.source.process.signal(rustix::process::Signal::CONT);
    rig.start("c");
    rig.verify();
}

#[test]
fn a_source_that_is_listed_under_a_new_name_is_read_once() {
    let mut rig = Rig::running(Setup::STEADY, 1);
    rig.run_dry();
    rig.source.process.terminate();
    rig.source.restart_with(&["--broadcast-address=localhost"]);
    wait_until("the old name to be given up", || {
        let names = Vec::from_iter(rig.etcd.records("sources/in").into_keys());
        names.len() == 1 && names[0].starts_with("localhost:")
    });
    rig.produce(1000);
    rig.wait_for_flow();
    rig.verify();
}

#[test]
fn a_source_whose_broadcast_address_is_no_host_is_named_and_stops_nothing() {
    let mut rig = Rig::running(Setup::PLANNED, 1);
    rig.add_source();
    rig.more_sources[0].process.terminate();
    rig.more_sources[0].restart_with(&["--broadcast-address=$(POD_IP)"]);
    rig.wait_for_notice("$(POD_IP)");
    assert!(rig.etcd.records("sources").keys().all(|name| !name.contains("POD_IP")));
    assert_has(&rig.output(&["status"]), &["is not a host name or an IP address"]);
    rig.wait_for_flow();
    rig.verify();
}

#[test]
fn two_clusters_both_get_the_first_message_of_a_new_topic() {
    let mut rig = Rig::new(Setup { shards: 1, ..Setup::PLANNED });
    rig.start("a");
    let printed = rig.scratch.path("other.out");
    let mut other = rig.command(&["run", "--id=a", "--admin", &free_address()]);
    other.env("NSQSHARD_CLUSTER", "other").stdout(File::create(&printed).unwrap());
    let _other = Process::start(&mut other, rig.scratch.path("other.log"));
    wait_until("both to wait", || channels_in_lookupd(&rig) == ["other.router", "test.router"]);
    assert_has(&rig.error(&["load", "--count=1"]), &["not this cluster's (other.router)"]);
    rig.publish(1);
    rig.verify();
    wait_until("the other's copy", || std::fs::read_to_string(&printed).unwrap().contains("k0"));
}

#[test]
fn a_destroyed_clusters_channel_does_not_come_back_on_a_new_nsqd() {
    let mut rig = Rig::running(Setup::PLANNED, 1);
    rig.verify();
    rig.stop("a");
    rig.source.create("in", "billing");
    wait_until("lookupd to know both", || channels_in_lookupd(&rig).len() == 2);
    rig.output(&["destroy", "--yes"]);
    rig.add_source();
    assert_eq!(channels(&rig.more_sources[0]), [("billing".to_owned(), 0)]);
}

#[test]
fn the_old_channel_is_read_after_a_change_of_source_channel_until_it_is_deleted() {
    let mut rig = Rig::running(Setup::PLANNED, 1);
    rig.stop("a");
    rig.publish(500);
    rig.edit_config("topics: [in]", "topics: [in], channel: next");
    rig.start("a");
    rig.wait_for_notice("source.channel has changed");
    rig.verify();
    assert_eq!(channels(&rig.source), [("test.router".to_owned(), 1)]);
    wait_until("both channels to be named", || {
        problems(&rig, "member_notice").concat().contains("test.redrive/test.router")
    });
    assert_has(&problems(&rig, "member_notice")[0], &["in/test.router on", "To move to next"]);

    // The steps that the notice gives.
    rig.source.create("in", "next");
    rig.output(&["drain"]);
    rig.source.order("/channel/delete?topic=in&channel=test.router");
    rig.home.order("/channel/delete?topic=test.redrive&channel=test.router");
    rig.produce(1000);
    rig.output(&["resume"]);
    rig.wait_for_flow();
    rig.verify();
    assert_eq!(channels(&rig.source), [("next".to_owned(), 1)]);
    wait_until("the notice to go", || problems(&rig, "member_notice").is_empty());
}

#[test]
fn the_old_channel_is_found_with_no_record_of_it_and_another_clients_is_left_alone() {
    let mut rig = Rig::running(Setup::PLANNED, 1);
    rig.stop("a");
    for name in rig.etcd.records("sources").keys() {
        rig.etcd.delete(&format!("/nsqshard/test/sources/{name}"));
    }
    rig.source.create("in", "archive");
    rig.publish(500);
    rig.edit_config("topics: [in]", "topics: [in], channel: next");
    rig.start("a");
    rig.wait_for_notice("source.channel has changed");
    let expected = [("archive".to_owned(), 0), ("test.router".to_owned(), 1)];
    wait_until("the old channel to be read", || channels(&rig.source) == expected);
    rig.source.order("/channel/delete?topic=in&channel=archive");
    rig.verify();
}

#[test]
fn a_deferred_message_is_no_backlog_but_is_not_destroyed() {
    let mut rig = Rig::running(Setup::PLANNED, 1);
    rig.verify();
    post(&rig.source.http, "/pub?topic=in&defer=600000", r#"{"ID":"later"}"#).unwrap();
    wait_until("nsqd to defer it", || rig.source.total("in", "deferred_count") == 1);
    assert_eq!(rig.members["a"].metric("source_backlog_messages"), 0.0);
    rig.stop("a");
    assert_has(&rig.output(&["destroy", "--yes"]), &["keep the channel test.router"]);
}
