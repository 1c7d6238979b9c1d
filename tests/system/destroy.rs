//! `destroy` removes a stopped cluster, and nothing that holds a message or is another's.

use std::io::{BufRead, BufReader, Write};
use std::process::{Output, Stdio};

use crate::reshard::{assert_has, shards_on};
use crate::support::rig::{Rig, SHARD_TOPICS, Setup};
use crate::support::wait_until;

/// The member `a`, with all its messages handled.
fn used() -> Rig {
    let mut rig = Rig::new(Setup { shards: 2, ttl: 20, ..Setup::STEADY });
    rig.publish(10);
    rig.start("a");
    rig.verify();
    rig
}

/// Runs `meanwhile` while the question stands, and then answers it.
fn ask(rig: &mut Rig, answer: &str, meanwhile: impl FnOnce(&mut Rig)) -> Output {
    let mut command = rig.command(&["destroy"]);
    command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
    let mut child = command.spawn().unwrap();
    let mut lines = BufReader::new(child.stdout.take().unwrap()).lines();
    assert!(lines.any(|line| line.unwrap().contains("type the cluster's name")));
    meanwhile(rig);
    writeln!(child.stdin.take().unwrap(), "{answer}").unwrap();
    child.wait_with_output().unwrap()
}

#[test]
fn a_stopped_and_empty_cluster_is_removed_once_its_name_is_typed() {
    let mut rig = used();
    assert_has(&rig.error(&["destroy", "--yes"]), &["stop the cluster's members first: a"]);
    rig.stop("a");
    rig.source.create("in", "billing");
    rig.home.create("unrelated", "reader");
    rig.etcd.put("/nsqshard/test2/layout", "{}");

    let channel = format!("delete the channel test.router of the topic in on {}", rig.source.tcp);
    let topic = format!("delete the topic test.shard.1 on {}", rig.home.tcp);
    assert_has(&rig.output(&["destroy", "--dry-run"]), &[&channel, &topic, "nothing was changed"]);
    assert_has(&rig.error(&["destroy"]), &["nothing was changed"]);
    assert!(!ask(&mut rig, "yes", |_| {}).status.success());
    let refused = ask(&mut rig, "test", |rig| {
        rig.start("b");
        rig.settle();
    });
    assert_has(&String::from_utf8_lossy(&refused.stderr), &["members first: b"]);
    assert_eq!(shards_on(&rig.home), [0, 1]);

    rig.stop("b");
    assert!(ask(&mut rig, "test", |_| {}).status.success());
    assert_eq!(Vec::from_iter(rig.etcd.versions().into_keys()), ["/nsqshard/test2/layout"]);
    assert_eq!(
        Vec::from_iter(rig.home.topics("").iter().map(|it| &it["topic_name"])),
        ["unrelated"]
    );
    let channels = rig.source.topics("in")[0]["channels"].as_array().unwrap().clone();
    assert_eq!(Vec::from_iter(channels.iter().map(|it| &it["channel_name"])), ["billing"]);
    assert_has(&rig.error(&["destroy", "--yes"]), &["no records of a cluster test"]);
}

#[test]
fn what_still_holds_a_message_is_kept() {
    let mut rig = used();
    rig.source.publish("in", "no key");
    wait_until("the dead letter", || {
        rig.members["a"].metric("dead_lettered_messages_total") == 1.0
    });
    rig.stop("a");
    rig.home.create("test.shard.1", "audit");
    rig.home.publish("test.shard.1", "{}");
    wait_until("both channels to have it", || rig.home.total(SHARD_TOPICS, "depth") == 2);
    rig.home.order("/channel/empty?topic=test.shard.1&channel=workers");
    let cause = "shard 1 has a backlog of 1 on the channel audit";
    assert_has(&rig.error(&["destroy", "--yes"]), &[cause]);
    assert_eq!(shards_on(&rig.home), [0, 1]);

    rig.home.order("/channel/empty?topic=test.shard.1&channel=audit");
    rig.publish(5);
    let kept = ["keep the channel test.router of the topic in", "keep the topic test.dead on"];
    assert_has(&rig.output(&["destroy", "--yes"]), &kept);
    assert!(shards_on(&rig.home).is_empty() && rig.etcd.versions().is_empty());
    assert_eq!(rig.source.total("in", "depth"), 5);
    assert_eq!(rig.source.topics("test.dead")[0]["depth"], 1);
}
