//! Where messages go, as an independent client sees it.

use std::fs::File;

use crate::support::metrics::metric;
use crate::support::process::{Process, free_address};
use crate::support::producer::consume;
use crate::support::rig::{Rig, SHARD_TOPICS, Setup};
use crate::support::{servers, wait_until};

/// The real binary as a member that only routes, and its admin address.
fn router(rig: &Rig, variables: &[(&str, &str)]) -> (Process, String) {
    let admin = free_address();
    let mut command = rig.command(&["run", "--id", "router", "--admin", &admin]);
    command.env("NSQSHARD_HANDLER__TYPE", "none").envs(variables.iter().copied());
    command.stdout(File::create(rig.scratch.path("stdout")).unwrap());
    (Process::start(&mut command, rig.scratch.path("router.log")), admin)
}

#[test]
fn each_shard_has_one_home_and_bodies_arrive_byte_for_byte() {
    let rig = Rig::new(Setup::STEADY);
    let second = servers::nsqd(&rig.scratch, "second", &["--max-body-size=300"]);
    rig.edit_config("}], lookupd", &format!("}}, {}], lookupd", second.as_yaml()));
    let on_shard_2 = ["{\"ID\":\"123456789\"}", "{ \"id\" : 42 }\r\n"];
    let on_shard_3 = ["\u{feff}{\"ID\":\"a\"}"; 50];
    on_shard_2.iter().chain(&on_shard_3).for_each(|body| rig.source.publish("in", *body));
    let _router = router(&rig, &[]);

    assert_eq!(consume(&rig.home.tcp, "test.shard.2", "workers", 2), on_shard_2.map(str::as_bytes));
    assert_eq!(consume(&second.tcp, "test.shard.3", "workers", 50), on_shard_3.map(str::as_bytes));
    for (home, shards) in [(&rig.home, [0, 2, 4]), (&second, [1, 3, 5])] {
        let names = || {
            home.topics(SHARD_TOPICS)
                .iter()
                .map(|topic| topic["topic_name"].to_string())
                .collect::<Vec<_>>()
        };
        wait_until("the shard topics", || {
            names() == shards.map(|n| format!("\"{SHARD_TOPICS}{n}\""))
        });
    }
}

#[test]
fn keyless_and_oversized_messages_are_dead_lettered_where_they_came_from() {
    let rig = Rig::new(Setup { shards: 1, home_flags: &["--max-msg-size=100"], ..Setup::STEADY });
    let sized =
        |size: usize| format!(r#"{{"ID":"k","pad":"{}"}}"#, "x".repeat(size - 19)).into_bytes();
    let bodies = [sized(99), b"\x1f\x8b\xff".to_vec(), sized(101), sized(100)];
    bodies.iter().for_each(|body| rig.source.publish("in", body.clone()));
    (0..50).for_each(|_| rig.source.publish("in", "{}"));
    let (router, admin) = router(&rig, &[]);

    assert_eq!(consume(&rig.home.tcp, "test.shard.0", "workers", 2), [sized(99), sized(100)]);
    let dead = consume(&rig.source.tcp, "test.dead", "reader", 52);
    assert!(dead.contains(&bodies[1]) && dead.contains(&bodies[2]));
    wait_until("the source to be empty", || rig.source.backlog("in") == 0);
    assert_eq!(metric(&admin, "dead_lettered_messages_total{reason=\"no_key\"}"), 51.0);
    assert_eq!(metric(&admin, "dead_lettered_messages_total{reason=\"too_large\"}"), 1.0);
    assert!((1..=3).contains(&router.log().matches("dead-lettered a message").count()));
}

#[test]
fn keyless_messages_can_be_skipped_and_counted() {
    let rig = Rig::new(Setup::STEADY);
    rig.source.publish("in", "{}");
    let (_router, admin) = router(&rig, &[("NSQSHARD_SOURCE__ON_MISSING_KEY", "skip")]);
    wait_until("the skip", || {
        metric(&admin, "skipped_messages_total") == 1.0 && rig.source.backlog("in") == 0
    });
    assert!(rig.source.topics("test.dead").is_empty());
}

#[test]
fn new_topics_and_new_nsqds_are_found_with_one_lookupd_of_two_dead() {
    let rig = Rig::new(Setup::STEADY);
    let dead = free_address();
    let lookupds = format!("{dead},{}", rig.lookupd.http);
    let (router, admin) = router(
        &rig,
        &[("NSQSHARD_NSQ__LOOKUPD", &lookupds), ("NSQSHARD_SOURCE__TOPICS", "in,more")],
    );
    router.wait_for_log(&dead);
    rig.source.publish("in", r#"{"ID":1}"#);
    wait_until("the first message", || metric(&admin, "routed_messages_total") == 1.0);
    let later = servers::listed_nsqd(&rig.scratch, "later", &rig.lookupd);
    ["in", "more"].into_iter().for_each(|topic| later.publish(topic, r#"{"ID":2}"#));
    wait_until("the later nsqd's messages", || metric(&admin, "shard_backlog_messages") == 3.0);
}

#[test]
fn servers_that_are_down_at_the_start_are_named_and_waited_for() {
    let mut rig = Rig::new(Setup::STEADY);
    rig.etcd.nodes[0].process.kill();
    rig.home.process.kill();
    rig.source.publish("in", r#"{"ID":1}"#);
    let (router, admin) = router(&rig, &[("NSQSHARD_LOG__FORMAT", "json")]);
    router.wait_for_log(&format!("etcd at {}", rig.etcd.nodes[0].tcp));
    router.wait_for_log(&format!("nsqd {}", rig.home.tcp));
    rig.etcd.nodes[0].restart();
    rig.home.restart();
    wait_until("the message", || metric(&admin, "routed_messages_total") == 1.0);
    assert!(
        router.log().lines().all(|line| serde_json::from_str::<serde_json::Value>(line).is_ok())
    );
}

#[test]
fn a_member_whose_file_disagrees_uses_the_stored_layout_and_says_so() {
    let mut rig = Rig::running(Setup::STEADY, 1);
    let other = rig.spawn("b", &[("NSQSHARD_SHARDS__COUNT", "9"), ("NSQSHARD_SOURCE__KEY", "n")]);
    rig.members.insert("b".to_owned(), other);
    rig.wait_for_notice("shards.count is 6, not 9; source.key is ID, not n");
    rig.stop("a");
    rig.wait_for_flow();
    rig.verify();
    assert_eq!(rig.home.topics(SHARD_TOPICS).len(), 6);
}
