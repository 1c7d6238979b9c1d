//! Members that cannot reach an nsqd, handlers that are all broken alike, and homes that restart.

use std::time::{Duration, Instant};

use serde_json::{Value, json};

use crate::support::proxy::Link;
use crate::support::rig::{Rig, Setup};
use crate::support::{HTTP, let_pass, wait_for, wait_until};

const TARGET: Duration = Duration::from_secs(15);
/// Low enough for a busy machine to catch up at once after a pause.
const RATE: u64 = 200;

fn detoured(members: usize, arrange: impl FnOnce(&mut Rig)) -> Rig {
    let mut rig = Rig::new(Setup::STEADY);
    (rig.proxied_nsqds, rig.allowed.duplicates) = (true, true);
    arrange(&mut rig);
    rig.run(members);
    rig.produce(RATE);
    rig
}

fn member(rig: &Rig, id: &str) -> Value {
    let status = rig.status();
    status["members"].as_array().unwrap().iter().find(|it| it["id"] == id).unwrap().clone()
}

/// The body of `/readyz`, once it has this status.
#[track_caller]
fn await_readiness(rig: &Rig, id: &str, status: u16) -> String {
    let url = format!("http://{}/readyz", rig.members[id].admin);
    let answer = || HTTP.get(&url).send().ok().filter(|it| it.status() == status)?.text().ok();
    wait_for(&format!("/readyz of {id} to give {status}"), answer)
}

fn owners(rig: &Rig) -> String {
    let owner = |shard| {
        let claim = rig.etcd.record(&format!("shards/{shard}"));
        claim["holder"]["id"].as_str().unwrap_or("-").to_owned()
    };
    (0..rig.setup.shards).map(owner).collect()
}

fn grants(rig: &Rig) -> f64 {
    rig.members.values().map(|it| it.metric("shard_moves_total{kind=\"granted\"}")).sum()
}

/// Cuts `id` off from these addresses, and waits for `has_moved` and for messages to flow.
#[track_caller]
fn cut(rig: &Rig, id: &str, addresses: &[&String], link: Link, has_moved: impl Fn() -> bool) {
    let started = Instant::now();
    rig.members[id].set_nsqd_links(addresses, link);
    wait_until("the work to move", has_moved);
    rig.wait_for_flow();
    println!("{id} {link:?} on {} ports: resumed after {:.1?}", addresses.len(), started.elapsed());
    assert!(started.elapsed() < TARGET, "it took {:?}", started.elapsed());
}

#[test]
fn the_shards_of_an_owner_that_is_cut_off_move_and_return() {
    let mut rig = detoured(3, |_| {});
    let (tcp, http) = (&rig.home.tcp, &rig.home.http);
    cut(&rig, "b", &[tcp, http], Link::Cut, || owners(&rig) == "cccccc");

    let why = await_readiness(&rig, "b", 503);
    assert!(why.contains(&format!("cannot reach {tcp}")), "{why}");
    await_readiness(&rig, "c", 200);
    let b = member(&rig, "b");
    assert_eq!([&b["unreachable"], &b["cut_off_from"]], [&json!([tcp]); 2]);
    assert!(rig.output(&["status"]).contains("follower, cut off"));
    assert!(rig.output(&["doctor", "--json"]).contains("member_cut_off"));
    assert!(rig.error(&["transfer-leader", "b"]).contains("cut off"));
    assert_eq!(["b", "c"].map(|id| rig.members[id].metric("cut_off_nsqds")), [1.0, 0.0]);

    rig.members["b"].set_nsqd_links(&[tcp, http], Link::Open);
    await_readiness(&rig, "b", 200);
    let is_quiet = || rig.etcd.records("members").values().all(|it| it.get("reach").is_none());
    wait_until("the reports to be as before", is_quiet);
    rig.verify();
}

#[test]
fn an_owner_loses_its_shards_when_either_port_alone_goes_silent() {
    let mut rig = detoured(2, |_| {});
    for address in [&rig.home.tcp, &rig.home.http] {
        cut(&rig, "b", &[address], Link::Frozen, || owners(&rig) == "aaaaaa");
        rig.members["b"].set_nsqd_links(&[address], Link::Open);
        rig.settle();
        rig.wait_for_flow();
    }
    rig.verify();
}

#[test]
fn a_leader_that_is_cut_off_from_every_nsqd_makes_way() {
    let mut rig = detoured(3, |_| {});
    let all = [&rig.source.tcp, &rig.source.http, &rig.home.tcp, &rig.home.http];
    cut(&rig, "a", &all, Link::Frozen, || rig.leader() != "a");
    await_readiness(&rig, "a", 503);
    assert!(!owners(&rig).contains('a'));
    rig.members["a"].set_nsqd_links(&all, Link::Open);
    rig.verify();
}

#[test]
fn a_leader_makes_way_when_it_loses_one_port_of_its_source_or_of_the_home() {
    let mut rig = detoured(2, |_| {});
    for address in [&rig.source.tcp, &rig.source.http, &rig.home.tcp] {
        let leader = rig.leader();
        cut(&rig, &leader, &[address], Link::Cut, || rig.leader() != leader);
        rig.members[&leader].set_nsqd_links(&[address], Link::Open);
        rig.settle();
        rig.wait_for_flow();
    }
    rig.verify();
}

#[test]
fn members_that_are_cut_off_from_different_homes_each_own_what_they_reach() {
    let mut rig = detoured(2, Rig::add_home);
    let (first, second) = (&rig.home.tcp, &rig.more_homes[0].tcp);
    let epoch = rig.status()["leader_epoch"].clone();
    rig.members["a"].set_nsqd_links(&[first], Link::Cut);
    rig.members["b"].set_nsqd_links(&[second], Link::Cut);
    wait_until("each to own what it reaches", || owners(&rig) == "bababa");
    ["a", "b"].into_iter().for_each(|id| _ = await_readiness(&rig, id, 503));
    assert_eq!(rig.status()["leader_epoch"], epoch);
    rig.members.values().for_each(|it| it.set_nsqd_links(&[first, second], Link::Open));
    rig.wait_for_flow();
    rig.verify();
}

#[test]
fn members_that_are_cut_off_from_different_sources_do_not_take_turns_to_lead() {
    let mut rig = detoured(2, Rig::add_source);
    let (busy, idle) = (&rig.source.tcp, &rig.more_sources[0].tcp);
    rig.members["b"].set_nsqd_links(&[idle], Link::Cut);
    cut(&rig, "a", &[busy], Link::Cut, || rig.leader() == "b");
    wait_until("b to be cut off too", || member(&rig, "b")["cut_off_from"] == json!([idle]));
    // Longer than a source that is no longer needed stays watched.
    let_pass(12.0);
    assert_eq!(rig.members["a"].process.log().matches("elected leader").count(), 1);
    rig.members["a"].set_nsqd_links(&[busy], Link::Open);
    wait_until("a to lead again", || rig.leader() == "a");
    rig.members["b"].set_nsqd_links(&[idle], Link::Open);
    rig.wait_for_flow();
    rig.verify();
}

#[test]
fn a_home_that_is_down_for_everyone_moves_nothing_and_its_restart_is_announced_once() {
    let mut rig = Rig::new(Setup::PLANNED);
    rig.add_home();
    rig.run(3);
    let (before, epoch) = (rig.settle(), rig.status()["leader_epoch"].clone());
    let await_reports = |rig: &Rig, homes: usize| {
        let is_so = |id: &String| member(rig, id)["unreachable"].as_array().unwrap().len() == homes;
        wait_until("every member's report", || rig.members.keys().all(is_so));
    };
    rig.run_dry();
    rig.more_homes[0].process.kill();
    await_reports(&rig, 1);
    rig.members.keys().for_each(|id| _ = await_readiness(&rig, id, 200));
    rig.home.process.freeze();
    await_reports(&rig, 2);
    rig.members.keys().for_each(|id| _ = await_readiness(&rig, id, 503));
    rig.home.process.signal(rustix::process::Signal::CONT);
    rig.more_homes[0].restart();
    await_reports(&rig, 0);
    rig.produce(RATE);
    rig.wait_for_flow();
    assert_eq!((rig.settle(), &rig.status()["leader_epoch"]), (before, &epoch));

    let restarted = format!("the home {} restarted", rig.more_homes[0].tcp);
    rig.wait_for_notice(&restarted);
    assert!(rig.output(&["status"]).contains("if it crashed, it may have lost messages"));
    rig.output(&["transfer-leader", "b"]);
    rig.wait_for_notice("b was elected leader");
    let events = rig.etcd.records("events");
    assert_eq!(events.values().filter(|it| it["kind"] == "restart").count(), 1);
    let logged = rig.members.values().map(|it| it.process.log().matches(&restarted).count());
    assert_eq!(Vec::from_iter(logged), [1, 0, 0]);
    let counted = rig.members.values().map(|it| it.metric("home_restarts_total"));
    assert_eq!(Vec::from_iter(counted), [1.0, 0.0, 0.0]);
    rig.verify();
}

/// Fails every member's calls for several rounds of giving up and trying again, and returns the
/// number of grants meanwhile.
fn grants_in_a_shared_outage(handler: &str) -> f64 {
    let settings = "drain_timeout: 1s";
    let mut rig = Rig::new(Setup { settings, ..Setup::PLANNED });
    rig.edit_config("type: stdout", "type: stdout, unavailable_after: 2s, max_backoff: 500ms");
    (rig.handler, rig.allowed.duplicates) = (Some(handler.to_owned()), true);
    rig.run(3);
    rig.produce(RATE);
    let before = grants(&rig);
    rig.members.keys().for_each(|id| rig.fail_calls(id));
    wait_until("b to give up", || member(&rig, "b")["consumes"] == false);
    let_pass(12.0);
    let moves = grants(&rig) - before;
    rig.members.keys().for_each(|id| rig.unblock(id));
    rig.wait_for_flow();
    rig.verify();
    moves
}

/// The idle leader's handler may be sound, and only a shard can show that.
const THE_LEADERS_TRIAL: f64 = 1.0;

#[test]
fn shards_stay_while_a_shared_database_is_down() {
    assert_eq!(grants_in_a_shared_outage("http"), THE_LEADERS_TRIAL);
}

#[test]
fn shards_stay_while_every_consumer_backs_off() {
    assert_eq!(grants_in_a_shared_outage("nsq"), THE_LEADERS_TRIAL);
}

#[test]
fn a_member_whose_handler_alone_is_broken_gets_its_share_back_after_a_trial() {
    let mut rig = Rig::new(Setup::PLANNED);
    rig.edit_config("type: stdout", "type: stdout, unavailable_after: 2s");
    (rig.handler, rig.allowed.duplicates) = (Some("http".to_owned()), true);
    rig.run(3);
    rig.produce(RATE);
    rig.fail_calls("b");
    wait_until("c to have every shard", || owners(&rig) == "cccccc");
    assert_eq!(member(&rig, "b")["handler_in_doubt"], true);
    wait_until("a trial", || owners(&rig).matches('b').count() == 1);
    rig.unblock("b");
    rig.verify();
}
