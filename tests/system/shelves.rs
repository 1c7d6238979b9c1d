//! What can happen to a backlog while it is on shelves.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::Write;
use std::net::TcpStream;
use std::process::Command;
use std::sync::mpsc::channel;
use std::time::Duration;

use axum::http::{Method, Uri};
use axum::{Json, Router};
use rustix::process::{Resource, Rlimit, prlimit};
use serde_json::{Value, json};

use crate::reshard::assert_has;
use crate::support::metrics::metric;
use crate::support::outcome::Outcome;
use crate::support::process::{NSQSHARD, Process, Scratch, free_address};
use crate::support::proxy::Link;
use crate::support::rig::{Rig, SHARD_TOPICS, Setup};
use crate::support::secure::serve_http;
use crate::support::servers::{self, Server};
use crate::support::{HTTP, get, wait_for, wait_until};

const BACKLOG: u64 = 20_000;
/// That backlog takes about five shelves.
pub const CRAMPED: Setup = Setup {
    shards: 1,
    settings: "window: {messages: 15, bytes: 1MiB}\nrecovery: {messages: 1000, bytes: 3MiB}",
    ..Setup::STEADY
};

/// A backlog has been routed, and no member is running.
pub fn with_spilled_shard(setup: Setup) -> Rig {
    spill_shard(Rig::new(setup))
}

fn spill_shard(mut rig: Rig) -> Rig {
    let variables = [("NSQSHARD_LEADER_CONSUMES", "never"), ("NSQSHARD_WINDOW__MESSAGES", "5000")];
    let mut router = rig.spawn("router", &variables);
    rig.publish(BACKLOG);
    wait_until("the backlog to be routed", || {
        rig.home.total(SHARD_TOPICS, "message_count") == BACKLOG
    });
    wait_until("the router to finish", || rig.source.backlog("in") == 0);
    assert!(router.process.terminate().success());
    rig
}

/// `a` has gathered the shard's backlog, and is stuck in the middle of it.
pub fn in_mid_merge(setup: Setup) -> Rig {
    let mut rig = with_spilled_shard(setup);
    rig.block_from("a", BACKLOG / 4);
    rig.start("a");
    rig.wait_for_notice("merging a backlog from its shelves");
    wait_until("the merge to get there", || rig.calls().iter().any(|call| call.n == BACKLOG / 4));
    assert!(rig.home.shelves().len() > 1);
    rig
}

fn limit_file_size(nsqd: &Server, bytes: Option<u64>) {
    prlimit(Some(nsqd.process.pid()), Resource::Fsize, Rlimit { current: bytes, maximum: None })
        .unwrap();
}

#[test]
fn shelved_messages_are_shown_and_count_as_backlog() {
    let mut rig = in_mid_merge(CRAMPED);
    assert_eq!(rig.home.topics("test.shard.0")[0]["channels"][0]["depth"], 0);
    let member = &rig.members["a"];
    assert_eq!(member.metric(r#"shelving_subscriptions{phase="merging",stage="worker"}"#), 1.0);
    let shown = [
        member.metric("shelving_messages_left") as u64,
        rig.status()["shards"][0]["backlog"].as_u64().unwrap(),
    ];
    assert!(shown.iter().all(|left| (BACKLOG / 4..BACKLOG).contains(left)), "{shown:?}");
    assert_has(
        &rig.output(&["status"]),
        &["messages left", "without the capability `shelves` are locked out"],
    );
    assert_has(&rig.error(&["reshard", "2", "--timeout=2s"]), &["shard 0 still has a backlog"]);

    rig.unblock("a");
    rig.reshard(2, &[]);
    rig.verify();
    wait_until("the lock-out to end", || rig.etcd.records("assignments/@requires").is_empty());
}

#[test]
fn a_planned_move_in_mid_merge_repeats_nothing_and_gathers_nothing_again() {
    let mut rig = with_spilled_shard(Setup { ttl: 15, ..CRAMPED });
    rig.block("a");
    rig.start("a");
    rig.wait_for_notice("merging a backlog from its shelves");
    rig.start("b");
    wait_until("the drain to begin", || {
        rig.etcd.record("assignments/a")["shards"].as_array().is_none_or(Vec::is_empty)
    });
    rig.unblock("a");
    let calls = rig.verify();
    assert!(calls.iter().filter(|call| call.member == 2).count() > BACKLOG as usize / 2);
    rig.members["a"].process.wait_for_log("shard 0: released mark=Clean");
}

/// nsqd panics if a topic is deleted in the middle of a `FIN`.
#[test]
fn a_shelf_is_deleted_only_once_nsqd_has_acted_on_its_last_fin() {
    let rig = Rig::new(Setup { proxied_home: true, ..CRAMPED });
    let (front, home, (report, in_flight)) = (free_address(), rig.home.http.clone(), channel());
    let forward = move |method, uri: Uri| {
        if uri.path() == "/topic/delete" {
            let stats = get(&home, &format!("/stats?format=json&{}", uri.query().unwrap()));
            let stats: Value = serde_json::from_str(&stats.unwrap()).unwrap();
            report.send(stats["topics"][0]["channels"][0]["in_flight_count"].as_u64()).unwrap();
        }
        let answer = HTTP.request(method, format!("http://{home}{uri}")).send().unwrap();
        (answer.status(), answer.text().unwrap())
    };
    let routes = Router::new().fallback(async move |method: Method, uri| {
        tokio::task::block_in_place(|| forward(method, uri))
    });
    let _front = serve_http(&front, routes);
    rig.scratch.edit(&rig.config, &rig.home.http, &front);
    let mut rig = spill_shard(rig);

    rig.home_proxy.set(Link::Delayed(Duration::from_millis(20)));
    rig.start("a");
    rig.verify();
    wait_until("the shelves to go", || rig.home.shelves().is_empty());
    let in_flight = Vec::from_iter(in_flight.try_iter().flatten());
    assert!(in_flight.len() > 1 && in_flight.iter().all(|&it| it == 0), "{in_flight:?}");
}

#[test]
fn owners_are_killed_while_they_gather_and_while_they_merge() {
    let mut rig = with_spilled_shard(Setup { ttl: 2, ..CRAMPED });
    rig.block("a");
    rig.start("a");
    wait_until("a shelf", || !rig.home.shelves().is_empty());
    rig.kill("a");
    rig.block_from("b", BACKLOG / 2);
    rig.start("b");
    wait_until("the merge to get there", || rig.calls().iter().any(|call| call.n == BACKLOG / 2));
    rig.kill("b");
    rig.start("c");
    rig.verify();
}

#[test]
fn an_owner_that_freezes_while_it_gathers_wakes_after_its_successor_has_begun_to_merge() {
    let mut rig = with_spilled_shard(Setup { ttl: 2, ..CRAMPED });
    rig.block("a");
    rig.start("a");
    wait_until("a shelf", || !rig.home.shelves().is_empty());
    rig.freeze("a");
    rig.block_from("b", BACKLOG / 2);
    rig.start("b");
    wait_until("the merge to get there", || rig.calls().iter().any(|call| call.n == BACKLOG / 2));
    rig.unblock("a");
    rig.thaw("a");
    rig.members["a"].process.wait_for_log("shard 0: lost");
    rig.unblock("b");
    rig.verify();
}

#[test]
fn nsqd_restarts_in_mid_merge() {
    let mut rig = in_mid_merge(CRAMPED);
    rig.allowed.duplicates = true;
    rig.home.process.terminate();
    rig.home.restart();
    rig.produce(1000);
    rig.unblock("a");
    rig.wait_for_flow();
    rig.verify();
}

#[test]
fn a_full_disk_holds_up_a_gather_and_a_merge_and_loses_nothing() {
    let mut rig = with_spilled_shard(Setup { home_flags: &["--mem-queue-size=1000"], ..CRAMPED });
    rig.allowed.duplicates = true;
    limit_file_size(&rig.home, Some(20_000));
    rig.block("a");
    rig.start("a");
    rig.wait_for_notice("waiting to use a shelf: nsqd answered");
    assert_eq!(rig.calls(), []);
    limit_file_size(&rig.home, None);
    rig.wait_for_notice("merging a backlog from its shelves");

    limit_file_size(&rig.home, Some(20_000));
    rig.unblock("a");
    rig.wait_for_notice("waiting to use a shelf: nsqd answered");
    limit_file_size(&rig.home, None);
    rig.verify();
}

#[test]
fn a_large_memory_queue_gets_no_ballast() {
    let mut rig = with_spilled_shard(Setup { home_flags: &["--mem-queue-size=600000"], ..CRAMPED });
    // A requeue, so that the order must be recovered.
    rig.block("b");
    rig.start("b");
    rig.wait_until_holding("b", 1);
    rig.kill("b");
    rig.block("a");
    rig.start("a");
    rig.wait_for_notice("merging a backlog from its shelves");
    rig.wait_for_notice("nsqd keeps the shelves in its memory");
    let published: u64 =
        rig.home.shelves().iter().map(|it| it["message_count"].as_u64().unwrap()).sum();
    assert!((1..BACKLOG / 20).contains(&published), "{published}");
    rig.unblock("a");
    rig.verify();
}

#[test]
fn another_client_on_a_shelf_is_named_and_waited_out() {
    let mut rig = in_mid_merge(CRAMPED);
    let last = rig.home.shelves().pop().unwrap();
    let [topic, channel] =
        [&last["topic_name"], &last["channels"][0]["channel_name"]].map(|it| it.as_str().unwrap());
    let mut foreign = TcpStream::connect(&rig.home.tcp).unwrap();
    foreign.write_all(format!("  V2SUB {topic} {channel}\n").as_bytes()).unwrap();
    wait_until("it to subscribe", || rig.home.total(topic, "client_count") == 1);
    rig.unblock("a");
    rig.wait_for_notice("waiting for another client to leave");
    drop(foreign);
    rig.verify();
}

#[test]
fn what_is_not_a_pack_on_a_shelf_is_passed_on_and_named() {
    let mut rig = in_mid_merge(CRAMPED);
    let last = rig.home.shelves().pop().unwrap();
    rig.home.publish(last["topic_name"].as_str().unwrap(), "stray");
    rig.unblock("a");
    rig.verify();
    assert_eq!(rig.members["a"].metric(r#"inexact_recoveries_total{reason="shelf"}"#), 1.0);
    assert_eq!(rig.members["a"].metric(r#"dead_lettered_messages_total{reason="no_key"}"#), 1.0);
}

/// One standalone member that starts on what `load` has published to a topic with the longest name.
struct Solo {
    member: Process,
    admin: String,
    nsqd: Server,
    scratch: Scratch,
}

impl Solo {
    fn start(nsqd_flags: &[&str], count: usize, size: usize) -> Self {
        let (scratch, admin) = (Scratch::new(), free_address());
        let nsqd =
            servers::nsqd(&scratch, "nsqd", &[&["--mem-queue-size=10"], nsqd_flags].concat());
        let config = format!(
            "cluster: test\nnsq: {{nsqd: [{}], auth_secret: s}}\nsource: {{topics: [{}], channel: {}}}\n\
             shards: {{count: 1}}\nhandler: {{type: stdout}}\nadmin: {{listen: '{admin}'}}\n\
             window: {{messages: 4}}\nrecovery: {{messages: 4}}\n",
            nsqd.as_yaml(),
            "t".repeat(64),
            "c".repeat(64),
        );
        let config = scratch.write("config.yaml", config);
        let command = |arguments: &str| {
            let mut command = Command::new(NSQSHARD);
            command.arg("--config").arg(&config).args(arguments.split(' '));
            command
        };
        command(&format!("load --keys=3 --count={count} --size={size}")).succeeds();
        let out = File::create(scratch.path("out")).unwrap();
        let member =
            Process::start(command("run --standalone").stdout(out), scratch.path("member.log"));
        Self { member, admin, nsqd, scratch }
    }

    /// The `seq` of each key's messages, in the order of their delivery.
    fn sequences(&self, count: usize, size: usize) -> BTreeMap<String, Vec<u64>> {
        wait_until("the messages", || {
            metric(&self.admin, "handled_messages_total") == count as f64
        });
        let mut sequences = BTreeMap::<_, Vec<_>>::new();
        for line in fs::read_to_string(self.scratch.path("out")).unwrap().lines() {
            let delivery: Value = serde_json::from_str(line).unwrap();
            let body = delivery["body"].as_str().unwrap();
            assert_eq!(body.len(), size);
            let seq = serde_json::from_str::<Value>(body).unwrap()["seq"].as_u64().unwrap();
            sequences.entry(delivery["key"].to_string()).or_default().push(seq);
        }
        wait_until("the shelves to go", || self.nsqd.shelves().is_empty());
        sequences
    }

    #[track_caller]
    fn assert_in_order(&self, count: usize, size: usize) {
        let expected = Vec::from_iter(0..count as u64 / 3);
        assert_eq!(
            Vec::from_iter(self.sequences(count, size).into_values()),
            [0; 3].map(|_| expected.clone())
        );
        assert_eq!(metric(&self.admin, "unproved_messages_total"), 0.0);
    }
}

#[test]
fn bodies_of_the_largest_size_are_shelved_under_the_longest_names() {
    Solo::start(&[], 30, 1 << 20).assert_in_order(30, 1 << 20);
}

/// An auth server that grants the topics that match.
fn granting(topics: &'static str) -> (tokio::runtime::Runtime, String) {
    let grant =
        json!({"topic": topics, "channels": [".*"], "permissions": ["subscribe", "publish"]});
    let (address, answer) = (free_address(), json!({"ttl": 60, "authorizations": [grant]}));
    (
        serve_http(&address, Router::new().fallback(async move || Json(answer))),
        format!("--auth-http-address={address}"),
    )
}

#[test]
fn shelves_work_under_auth_with_the_documented_grant() {
    let (_server, flag) = granting(r"^(t{64}|test\.[a-z]+(\.\d+)?|.*\.shelf\..*)$");
    Solo::start(&[&flag], 90, 100).assert_in_order(90, 100);
}

#[test]
fn where_shelves_are_refused_a_backlog_flows_and_the_member_says_why_its_order_is_at_risk() {
    let (_server, flag) = granting(r"^(t{64}|test\.[a-z]+(\.\d+)?)$");
    let solo = Solo::start(&[&flag], 3000, 100);
    let mut sequences = solo.sequences(3000, 100);
    sequences.values_mut().for_each(|it| it.sort_unstable());
    assert_eq!(Vec::from_iter(sequences.into_values()), [0; 3].map(|_| Vec::from_iter(0..1000)));
    let line = wait_for("the warning", || {
        solo.member
            .log()
            .lines()
            .find(|it| it.contains("order is not guaranteed"))
            .map(str::to_owned)
    });
    assert_has(&line, &["cannot be shelved", "E_UNAUTHORIZED"]);
    assert!(metric(&solo.admin, r#"inexact_recoveries_total{reason="window_full"}"#) > 0.0);
    assert!(metric(&solo.admin, "unproved_messages_total") > 0.0);
    wait_until("the risk to end", || metric(&solo.admin, "order_at_risk_subscriptions") == 0.0);
}
