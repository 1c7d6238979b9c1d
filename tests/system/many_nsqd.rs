//! Several sources and homes, which come, go and move.

use std::collections::BTreeSet;
use std::fs;
use std::path::Path;
use std::time::Duration;

use crate::reshard::{assert_has, shards_on};
use crate::support::history;
use crate::support::metrics::metric;
use crate::support::process::{NSQSHARD, Process, Scratch, example, free_address, tool};
use crate::support::producer::KEYS;
use crate::support::proxy::Link;
use crate::support::rig::{Rig, SHARD_TOPICS, Setup};
use crate::support::servers::Server;
use crate::support::{let_pass, post, wait_for, wait_until};

const BEHIND_A_PROXY: Setup = Setup { proxied_home: true, ttl: 20, ..Setup::STEADY };

fn key(n: u64) -> String {
    format!("k{}", n % KEYS)
}

/// Each key always goes to the same one of `sources`.
fn publish(sources: &[Server], numbers: std::ops::Range<u64>) {
    for (index, source) in sources.iter().enumerate() {
        let own = numbers.clone().filter(|n| (n % KEYS) as usize % sources.len() == index);
        let bodies = own.map(|n| format!("{{\"ID\":\"{}\",\"n\":{n},\"at\":0}}\n", key(n)));
        post(&source.http, "/mpub?topic=in", String::from_iter(bodies)).unwrap();
    }
}

fn handled(rig: &Rig) -> BTreeSet<u64> {
    rig.calls().iter().filter(|call| call.end.is_some()).map(|call| call.n).collect()
}

#[track_caller]
fn verify(rig: &Rig, published: u64) {
    wait_until("every message", || handled(rig).len() as u64 == published);
    assert_eq!(history::check(published, &rig.key_of, &rig.calls(), &rig.allowed), []);
}

fn readers(source: &Server) -> u64 {
    source.total("in", "client_count")
}

#[test]
fn ten_sources_feed_three_homes_and_one_that_is_down_is_named() {
    let mut rig =
        Rig::new(Setup { shards: 8, settings: "window: {messages: 1100}", ..Setup::STEADY });
    (0..2).for_each(|_| rig.add_home());
    let sources = Vec::from_iter((0..10).map(|n| rig.new_source(&format!("source{n}"))));
    ["a", "b", "c"].iter().for_each(|id| rig.start(id));
    rig.settle();
    publish(&sources, 0..5000);
    verify(&rig, 5000);
    let spread = Vec::from_iter(rig.homes().map(shards_on));
    assert_eq!(spread, [vec![0, 3, 6], vec![1, 4, 7], vec![2, 5]]);

    // It stops with messages in flight, which nsqd puts back in any order.
    rig.members.keys().for_each(|id| rig.block(id));
    publish(&sources, 5000..8000);
    wait_until("them to be routed", || sources.iter().all(|it| it.backlog("in") == 0));
    rig.more_homes[1].process.terminate();
    rig.allowed.duplicates = true;
    rig.members.keys().for_each(|id| rig.unblock(id));

    let is_up = |n: &u64| crc32fast::hash(key(*n).as_bytes()) % 8 % 3 != 2;
    publish(&sources, 8000..16_000);
    let on_the_others = BTreeSet::from_iter((0..16_000).filter(is_up));
    wait_until("the other homes' shards to go on", || handled(&rig).is_superset(&on_the_others));
    let (down, leader) = (&rig.more_homes[1].tcp, &rig.members[&rig.leader()]);
    assert_has(
        &rig.output(&["status"]),
        &[&format!("the home {down} is down, so its shards wait")],
    );
    assert_eq!(leader.metric(&format!("home_up{{home=\"{down}\"}}")), 0.0);
    assert_eq!(leader.metric("home_up"), 2.0);

    assert!(sources.iter().all(|source| !source.shelves().is_empty()));
    rig.more_homes[1].restart();
    wait_until("the shelves to go", || sources.iter().all(|it| it.shelves().is_empty()));
    verify(&rig, 16_000);
}

#[test]
fn a_source_that_lookupd_drops_is_read_until_its_topic_is_deleted() {
    let mut rig = Rig::new(BEHIND_A_PROXY);
    rig.start("a");
    rig.settle();
    let retiring = [rig.new_source("retiring")];
    wait_until("it to be found", || readers(&retiring[0]) == 1);
    rig.home_proxy.set(Link::Cut);
    publish(&retiring, 0..6000);
    rig.lookupd.order(&format!("/topic/tombstone?topic=in&node={}", retiring[0].http));
    // The answer that lists this one lacks the other.
    let later = [rig.new_source("later")];
    wait_until("the later one to be found", || readers(&later[0]) == 1);

    rig.home_proxy.set(Link::Open);
    verify(&rig, 6000);
    let is_listed = || rig.status()["sources"].to_string().contains(&retiring[0].tcp);
    assert!(is_listed() && readers(&retiring[0]) == 1);
    // With the tombstone, this is what nsqadmin does to retire a node.
    retiring[0].order("/topic/delete?topic=in");
    wait_until("it to be let go", || !is_listed());
    assert!(retiring[0].topics("in").is_empty());
    drop(later);
    let last = [rig.new_source("last")];
    publish(&last, 6000..7000);
    verify(&rig, 7000);
}

#[test]
#[ignore = "slow"]
fn a_source_that_is_gone_is_given_up_after_a_minute() {
    let mut rig = Rig::new(Setup::STEADY);
    rig.start("a");
    let gone = rig.new_source("gone");
    wait_until("it to be found", || readers(&gone) == 1);
    let notice = format!("waiting for nsqd {}", gone.tcp);
    drop(gone);
    rig.wait_for_notice(&notice);
    let_pass(30.0);
    rig.wait_for_notice(&notice);
    wait_until("it to be given up", || !rig.status().to_string().contains(&notice));
}

#[test]
fn a_busy_source_does_not_starve_a_quiet_one() {
    let mut rig = Rig::new(BEHIND_A_PROXY);
    let quiet = rig.new_source("quiet");
    rig.edit_config("type: stdout", "type: none");
    rig.publish(40_000);
    // The link to the home is the narrowest place, and both sources share it.
    rig.home_proxy.set(Link::Delayed(Duration::from_millis(100)));
    let _router = rig.launch(&mut rig.command(&["run", "--id=a", "--admin=127.0.0.1:0"]));
    wait_until("the busy source to flow", || rig.home.backlog(SHARD_TOPICS) > 0);
    quiet.publish("in", r#"{"ID":"quiet"}"#);
    wait_until("the quiet source's message to be routed", || {
        quiet.total("in", "message_count") == 1 && quiet.backlog("in") == 0
    });
    assert!(rig.source.backlog("in") > 10_000);
}

#[test]
fn a_host_name_is_resolved_again_on_each_reconnect() {
    let (scratch, admin, tcp) = (Scratch::new(), free_address(), free_address());
    let port: u16 = tcp.rsplit(':').next().unwrap().parse().unwrap();
    let config = format!(
        "cluster: test\nnsq: {{nsqd: ['localhost:{port}']}}\nsource: {{topics: [in]}}\n\
         shards: {{count: 2}}\nhandler: {{type: discard}}\nadmin: {{listen: '{admin}'}}\n"
    );
    let resolver = Path::new(example("resolver").get_program()).with_file_name("libresolver.so");
    let mut command = std::process::Command::new(NSQSHARD);
    command.args(["run", "--standalone", "--config"]).arg(scratch.write("config.yaml", config));
    command
        .env("LD_PRELOAD", resolver)
        .env("LOCALHOST_FILE", scratch.write("localhost", "127.0.0.2"));
    let _member = Process::start(&mut command, scratch.path("member.log"));

    for (count, ip) in [(1.0, "127.0.0.2"), (2.0, "127.0.0.3")] {
        let (http, mut nsqd) = (format!("{ip}:{}", port + 1), tool("nsqd"));
        nsqd.args(["--tcp-address", &format!("{ip}:{port}"), "--http-address", &http]);
        nsqd.arg("--https-address=").arg("--data-path").arg(scratch.path(""));
        let _nsqd = Process::start(&mut nsqd, scratch.path("nsqd.log"));
        fs::rename(scratch.write("next", ip), scratch.path("localhost")).unwrap();
        wait_for("a publish", || post(&http, "/pub?topic=in", r#"{"ID":1}"#));
        wait_until("the message", || metric(&admin, "handled_messages_total") == count);
    }
}
