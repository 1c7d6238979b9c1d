//! What packed shards add: sources, dropped duplicates, counted losses, and their own bad input.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::process::Stdio;

use serde_json::{Value, json};

use crate::standalone::Standalone;
use crate::support::metrics::metric;
use crate::support::process::Process;
use crate::support::producer::{KEYS, consume};
use crate::support::proxy::Link;
use crate::support::rig::{Rig, SHARD_TOPICS, Setup};
use crate::support::{get, unix_nanos, wait_for, wait_until};

const PACKED: Setup = Setup { is_packed: true, ..Setup::PLANNED };

fn packed(handler: &str) -> Standalone {
    let solo = Standalone::new(handler);
    solo.edit_config("count: 6", "count: 1, format: packed");
    solo
}

fn printing(solo: &Standalone) -> Process {
    let member = solo.run(File::create(solo.scratch.path("out")).unwrap());
    wait_until("the shard", || solo.nsqd.total(SHARD_TOPICS, "client_count") == 1);
    member
}

#[track_caller]
fn printed(solo: &Standalone, count: usize) -> Vec<Value> {
    let text = wait_for("the deliveries", || {
        let text = fs::read_to_string(solo.scratch.path("out")).unwrap();
        (text.matches('\n').count() >= count).then_some(text)
    });
    assert_eq!(text.lines().count(), count);
    text.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

#[track_caller]
fn letters(solo: &Standalone, count: u64) -> Vec<Value> {
    wait_until("the letters", || {
        metric(&solo.admin, "dead_lettered_messages_total") == count as f64
    });
    let listed = solo.output(&["dead-letters", "list", "--json"]);
    listed.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

fn source_of(delivery: &Value) -> Value {
    json!([delivery["topic"], delivery["published"], delivery["source_id"]])
}

fn shown_backlog(rig: &Rig) -> u64 {
    let status = rig.status();
    status["shards"].as_array().unwrap().iter().map(|it| it["backlog"].as_u64().unwrap()).sum()
}

#[test]
fn a_delivery_says_where_and_when_its_message_was_published() {
    let solo = packed("{type: stdout}");
    solo.edit_config("[in]", "[in, refunds]");
    let before = unix_nanos();
    ["in", "refunds"]
        .into_iter()
        .for_each(|it| solo.nsqd.publish(it, format!(r#"{{"ID":"{it}"}}"#)));
    let after = unix_nanos();
    let _member = printing(&solo);
    for delivery in printed(&solo, 2) {
        let [topic, id] = ["topic", "id"].map(|field| delivery[field].as_str().unwrap());
        assert_eq!(delivery["key"], topic);
        assert!((before..after).contains(&delivery["published"].as_u64().unwrap()));
        assert!(delivery["timestamp"].as_u64().unwrap() > after);
        assert!(id.len() == 16 && u64::from_str_radix(id, 16).is_ok());
        let start = format!("{}/{topic}/", solo.nsqd.tcp);
        assert_eq!(delivery["source_id"].as_str().unwrap().strip_prefix(&start).unwrap().len(), 16);
    }
    wait_until("both latencies", || metric(&solo.admin, "end_to_end_latency_seconds_count") == 2.0);
}

#[test]
fn a_body_of_the_largest_size_is_a_bare_dead_letter_and_is_redriven_with_its_source() {
    let solo = packed("{type: stdout}");
    let largest = format!(r#"{{"other":"k","pad":"{}"}}"#, "x".repeat((1 << 20) - 22));
    assert_eq!(largest.len(), 1 << 20);
    let mut member = printing(&solo);
    solo.nsqd.publish("in", largest.clone());
    let letter = letters(&solo, 1).remove(0);
    assert!(letter["body"] == largest && letter["topic"] == "in");
    assert!(member.terminate().success());

    solo.edit_config("[in]", "[in], key: other");
    let _member = printing(&solo);
    solo.output(&["dead-letters", "redrive"]);
    let delivery = printed(&solo, 1).remove(0);
    assert!(delivery["body"] == largest);
    assert_eq!(source_of(&delivery), source_of(&letter));
    wait_until("every part to be finished", || solo.nsqd.backlog("") == 0);
}

#[test]
fn a_rejected_message_keeps_its_source_through_every_redrive() {
    let solo = packed("{type: stdout}");
    let answer = solo
        .scratch
        .write("reject.sed", r#"s/.*\("id":"[^"]*"\).*/{"shard":0,\1,"outcome":"reject"}/"#);
    solo.edit_config("stdout", &format!("exec, run: [sed, -u, -f, {answer:?}]"));
    let _member = printing(&solo);
    solo.nsqd.publish("in", r#"{"ID":1}"#);
    let first = letters(&solo, 1).remove(0);
    solo.output(&["dead-letters", "redrive"]);
    let second = letters(&solo, 2).remove(0);
    assert_eq!((source_of(&second), &second["topic"]), (source_of(&first), &json!("in")));
    assert_ne!(first["id"], second["id"]);
}

#[test]
fn what_is_not_a_readable_pack_is_named_and_kept() {
    let solo = packed("{type: stdout}");
    solo.edit_config("[in]", "[in], on_missing_key: skip");
    let (member, shard) = (printing(&solo), "test.shard.0");
    solo.nsqd.create(shard, "copy");
    solo.nsqd.publish("in", r#"{"ID":"routed"}"#);
    let pack = consume(&solo.nsqd.tcp, shard, "copy", 1).remove(0);
    let changed = |at: usize| [&pack[..at], &[pack[at] ^ 0x40], &pack[at + 1..]].concat();
    let bad = [changed(pack.len() - 8), changed(4), changed(0)];
    for body in bad.iter().chain([&pack, &br#"{"ID":"stray"}"#.to_vec()]) {
        solo.nsqd.publish(shard, body.clone());
    }

    let reasons = Vec::from_iter(letters(&solo, 3).into_iter().map(|it| it["why"].clone()));
    let version = "it is a pack of version 66, which needs a newer nsqshard";
    assert_eq!(reasons, ["it is a damaged pack", version, "it is not a pack"]);
    assert_eq!(
        consume(&solo.nsqd.tcp, "test.dead", "dead-letters", 3).iter().collect::<BTreeSet<_>>(),
        bad.iter().collect()
    );
    let stray = printed(&solo, 2).remove(1);
    assert_eq!(json!([stray["key"], stray["topic"]]), json!(["stray", null]));
    member.wait_for_log(&format!("a message in {shard} becomes a dead letter, since {version}"));
    wait_until("the notice", || solo.output(&["status"]).contains("is handled as it is"));
    assert_eq!(metric(&solo.admin, "dropped_duplicates_total"), 1.0);
}

#[test]
fn a_redrive_leaves_a_pack_that_it_cannot_read() {
    let solo = packed("{type: stdout}");
    solo.edit_config("[in]", "[in], on_missing_key: skip");
    let _member = printing(&solo);
    solo.nsqd.publish("test.shard.0", "NSQP\x03 from a newer version");
    let before = letters(&solo, 1);
    let refusal = solo.error(&["dead-letters", "redrive"]);
    assert!(refusal.contains("1 are packs that this version cannot read, and stay"), "{refusal}");
    assert_eq!(letters(&solo, 1), before);
}

#[test]
fn a_body_in_fragments_passes_windows_that_are_smaller_than_it() {
    let solo = packed("{type: stdout}\nwindow: {bytes: 512KiB}\nrecovery: {bytes: 256KiB}");
    let _member = printing(&solo);
    let largest = format!(r#"{{"ID":"k","pad":"{}"}}"#, "x".repeat((1 << 20) - 19));
    let bodies = [&largest, &largest, r#"{"ID":"k"}"#];
    bodies.into_iter().for_each(|it| solo.nsqd.publish("in", it.to_owned()));
    assert!(printed(&solo, 3).iter().map(|it| &it["body"]).eq(bodies));
}

#[test]
fn run_with_no_handler_refuses_stored_shards_that_are_packed() {
    let mut rig = Rig::new(PACKED);
    rig.start("a");
    rig.settle();
    rig.switch_format();
    rig.edit_config("type: stdout", "type: none");
    let refusal = rig.error(&["run", "--id", "b", "--admin", "127.0.0.1:0"]);
    assert!(refusal.contains("the stored shards are packed"), "{refusal}");
}

#[test]
fn run_refuses_packs_for_outside_consumers_and_the_other_commands_take_the_file() {
    let solo = packed("{type: none}");
    let refusal = solo.error(&["run", "--standalone"]);
    assert!(refusal.contains("shards.format: is packed, which the outside consumers"), "{refusal}");
    assert_eq!(solo.output(&["dead-letters", "list"]), "no dead letters\n");
}

#[test]
fn a_standalone_member_that_is_made_plain_still_reads_the_packs_that_are_left() {
    let solo = packed("{type: http, url: 'http://127.0.0.1:1/'}");
    let mut member = solo.run(Stdio::null());
    solo.output(&["load", "--count=100", "--keys=1"]);
    wait_until("the routing", || metric(&solo.admin, "routed_messages_total") == 100.0);
    assert!(member.terminate().success());
    solo.edit_config("packed", "plain");
    solo.edit_config("http, url: 'http://127.0.0.1:1/'", "stdout");
    solo.nsqd.publish("in", r#"{"ID":"key-0","seq":100}"#);
    let _member = printing(&solo);
    let seq = |it: &Value| {
        serde_json::from_str::<Value>(it["body"].as_str().unwrap()).unwrap()["seq"].take()
    };
    assert_eq!(Vec::from_iter(printed(&solo, 101).iter().map(seq)), Vec::from_iter(0..=100));
}

#[test]
fn what_a_killed_leader_had_published_reaches_the_handler_once() {
    let mut rig = Rig::new(Setup { ttl: Setup::STEADY.ttl, ..PACKED });
    rig.proxied_nsqds = true;
    rig.start("a");
    rig.settle();
    rig.start("b");
    rig.settle();
    // The source gets the leader's answers too late, so it delivers those messages again.
    rig.produce(1000);
    rig.wait_for_flow();
    let delay = Link::Delayed(std::time::Duration::from_millis(300));
    rig.members["a"].set_nsqd_links(&[&rig.source.tcp], delay);
    rig.wait_for_flow();
    rig.members["a"].set_nsqd_links(&[&rig.source.tcp], Link::Frozen);
    rig.kill("a");
    rig.allowed.duplicates = false;
    rig.wait_for_flow();
    rig.verify();
    assert!(rig.members["b"].metric("dropped_duplicates_total") > 0.0);
    assert_eq!(rig.members["b"].metric("lost_messages_total"), 0.0);
}

/// With a backlog of 5,000 beyond the windows, which only the home's memory holds.
fn with_blocked_handler() -> Rig {
    let mut rig = Rig::new(Setup { shards: 2, settings: "window: {messages: 400}", ..PACKED });
    rig.start("a");
    rig.settle();
    rig.block("a");
    rig.publish(5000);
    wait_until("the routing", || rig.members["a"].metric("routed_messages_total") == 5000.0);
    rig
}

#[test]
fn what_a_crashed_home_has_lost_is_counted_exactly() {
    let mut rig = with_blocked_handler();
    rig.home.process.kill();
    rig.home.restart();
    rig.unblock("a");
    let member = &rig.members["a"];
    wait_until("every message to be handled or reported", || {
        member.metric("handled_messages_total") + member.metric("lost_messages_total") == 5000.0
    });
    for shard in 0..2 {
        let lost = member.metric(&format!("lost_messages_total{{shard=\"{shard}\"}}"));
        assert!(lost > 1000.0, "{lost}");
        let home = &rig.home.tcp;
        member
            .process
            .wait_for_log(&format!("shard {shard}: nsqd {home} has lost {lost} messages"));
        let is_event = |it: &Value| {
            it["kind"] == "loss"
                && it["text"].as_str().unwrap().contains(&format!("{lost} of shard {shard}"))
        };
        wait_until("the event", || rig.status()["events"].as_array().unwrap().iter().any(is_event));
    }
    rig.excuse_losses_so_far();
    rig.produce(1000);
    rig.wait_for_flow();
    rig.verify();
}

#[test]
fn a_home_that_restarts_cleanly_under_a_backlog_loses_and_repeats_nothing() {
    let mut rig = with_blocked_handler();
    rig.home.process.terminate();
    rig.home.restart();
    wait_until("the home", || get(&rig.home.http, "/ping").is_some());
    rig.unblock("a");
    rig.produce(1000);
    rig.wait_for_flow();
    rig.verify();
    assert_eq!(rig.members["a"].metric("lost_messages_total"), 0.0);
}

#[test]
fn a_backlog_of_packs_is_shown_in_messages_even_with_no_member_left() {
    let mut rig = with_blocked_handler();
    assert!(rig.home.backlog(SHARD_TOPICS) < 2500);
    wait_until("the backlog", || shown_backlog(&rig).abs_diff(5000) <= 250);
    rig.kill("a");
    assert!(shown_backlog(&rig).abs_diff(5000) <= 250);
}

/// On one shard, with the messages of [`KEYS`] failing. It returns once `handled` others have been.
fn with_failing_key(setup: Setup, key_of: fn(u64) -> u64, published: u64, handled: f64) -> Rig {
    let mut rig = Rig::new(Setup { shards: 1, ..setup });
    (rig.handler, rig.key_of) = (None, key_of);
    rig.start("a");
    rig.settle();
    rig.trouble_keys("fail");
    rig.publish(published);
    wait_until("the other keys", || rig.members["a"].metric("handled_messages_total") == handled);
    rig
}

fn with_begun_packs() -> Rig {
    with_failing_key(PACKED, |n| if n % 10 == 0 { KEYS } else { n % KEYS }, 300, 270.0)
}

#[test]
fn the_backlog_leaves_out_what_is_done_in_the_packs_of_a_stuck_key() {
    let rig = with_begun_packs();
    wait_until("the backlog", || shown_backlog(&rig).abs_diff(30) <= 10);
}

#[test]
fn a_shard_that_moves_under_a_pause_repeats_nothing_of_a_pack_that_was_begun() {
    let mut rig = with_begun_packs();
    rig.output(&["pause"]);
    rig.start("b");
    rig.stop("a");
    rig.heal_keys();
    rig.output(&["resume"]);
    rig.verify();
}

#[test]
fn a_failing_key_that_is_in_every_pack_holds_up_no_other() {
    let setup = Setup { settings: "window: {bytes: 64KiB}\nhandler.max_backoff: 1s", ..PACKED };
    let key_of = |n| if n % 20 == 0 { KEYS } else { n % KEYS };
    let mut rig = with_failing_key(setup, key_of, 20_000, 19_000.0);
    rig.heal_keys();
    rig.verify();
}

#[test]
fn the_format_changes_both_ways_under_load_unless_another_channel_would_see_it() {
    let mut rig =
        Rig::new(Setup { is_packed: false, settings: "handler.max_backoff: 1s", ..PACKED });
    rig.handler = None;
    rig.key_of = |n| if n % 10 == 0 { KEYS } else { n % KEYS };
    rig.run(3);
    rig.trouble_keys("fail");
    rig.switch_format();
    rig.home.create("test.shard.4", "audit");
    let refusal = rig.error(&["reshard", "6"]);
    assert!(refusal.contains("test.shard.4") && refusal.contains("the channel audit"), "{refusal}");
    rig.home.order("/channel/delete?topic=test.shard.4&channel=audit");

    let lock_out = |rig: &Rig| rig.etcd.record("assignments/@requires/packs/router");
    assert!(rig.reshard(6, &[]).contains("shards.format: plain -> packed"));
    rig.wait_for_flow();
    assert!(!lock_out(&rig).is_null() && rig.output(&["status"]).contains("6 packed shards"));
    rig.switch_format();
    assert!(rig.reshard(5, &[]).contains("shards.format: packed -> plain"));
    rig.wait_for_flow();
    wait_until("the lock-out to end", || lock_out(&rig).is_null());
    rig.heal_keys();
    rig.verify();
}
