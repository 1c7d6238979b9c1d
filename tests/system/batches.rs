//! `handler.batch`, through each handler.

use std::fs::{self, File};
use std::process::Stdio;

use axum::Json;
use axum::http::StatusCode;
use serde_json::{Value, json};

use crate::exec_handler::with_child;
use crate::nsq_handler::{self, assert_complete_and_ordered, consumer, go_consumer, printed};
use crate::standalone::Standalone;
use crate::support::metrics::metric;
use crate::support::process::tool;
use crate::support::producer::KEYS;
use crate::support::rig::{Rig, Setup};
use crate::support::wait_until;
use crate::support::web_server::WebServer;

fn deliveries(batch: &Value) -> impl Iterator<Item = &Value> {
    batch.as_array().unwrap().iter()
}

fn body(delivery: &Value) -> &str {
    delivery["body"].as_str().unwrap()
}

fn is_fifth_of_key_3(delivery: &Value) -> bool {
    body(delivery).starts_with(r#"{"ID":"key-3","seq":5,"#)
}

fn posting_to(server: &WebServer, settings: &str) -> Standalone {
    let solo = Standalone::new(&format!("{{type: http, url: '{}', {settings}}}", server.url));
    solo.edit_config("count: 6", "count: 2");
    solo
}

#[track_caller]
fn wait_for_handled(solo: &Standalone, count: u64) {
    wait_until("the messages", || metric(&solo.admin, "handled_messages_total") == count as f64);
}

#[test]
fn http_gets_full_arrays_of_one_shard_within_both_limits() {
    let server = WebServer::start(|_| ());
    let solo = posting_to(&server, "batch: {messages: 50, bytes: 20KiB, linger: 500ms}");
    let _member = solo.run(Stdio::null());
    let mut seen = 0;
    for (round, (size, most)) in (1..).zip([("100", 50), ("1KiB", 20)]) {
        solo.output(&["load", "--count", "1000", "--keys", "5", "--size", size]);
        wait_for_handled(&solo, 1000 * round);
        let batches = server.requests().split_off(seen);
        seen += batches.len();
        assert_eq!(batches.iter().map(|it| deliveries(&it.json).count()).max(), Some(most));
        let place = |it: &Value| (it["shard"].as_u64().unwrap(), it["epoch"].as_u64().unwrap());
        assert!(
            batches
                .iter()
                .all(|it| deliveries(&it.json).all(|one| place(one) == place(&it.json[0])))
        );
        assert_complete_and_ordered(
            batches.iter().flat_map(|it| deliveries(&it.json)).map(body),
            1000,
        );
    }
}

#[test]
fn of_a_batch_that_fails_whole_only_the_message_at_fault_uses_attempts() {
    let server = WebServer::start(|batch| match deliveries(batch).any(is_fifth_of_key_3) {
        true => StatusCode::INTERNAL_SERVER_ERROR,
        false => StatusCode::OK,
    });
    let solo = posting_to(&server, "batch: {}, max_attempts: 3, backoff: 1ms");
    let _member = solo.run(Stdio::null());
    solo.output(&["load", "--count", "1000", "--keys", "20"]);
    wait_for_handled(&solo, 999);
    let letter = solo.output(&["dead-letters", "list", "--json"]);
    assert!(is_fifth_of_key_3(&serde_json::from_str(&letter).unwrap()), "{letter}");
    let requests = server.requests();
    let all = || requests.iter().flat_map(|it| deliveries(&it.json));
    let retried = all().filter(|it| it["attempts"] != 1);
    assert_eq!(Vec::from_iter(retried.map(is_fifth_of_key_3)), [true, true]);
    let ended = requests.iter().filter(|it| it.status == 200 || it.json[0]["attempts"] == 3);
    assert_complete_and_ordered(ended.flat_map(|it| deliveries(&it.json)).map(body), 1000);
}

#[test]
fn http_answers_for_each_message_and_only_the_failed_key_is_repeated() {
    let server = WebServer::start(|batch| {
        let outcome =
            |it| if is_fifth_of_key_3(it) && it["attempts"] == 1 { "retry" } else { "done" };
        Json(Value::from_iter(deliveries(batch).map(|it| json!({"outcome": outcome(it)}))))
    });
    let solo = posting_to(&server, "batch: {messages: 32, linger: 1m}");
    solo.edit_config("count: 2", "count: 1");
    let _member = solo.run(Stdio::null());
    solo.output(&["load", "--count", "32", "--keys", "4"]);
    wait_for_handled(&solo, 30);
    solo.edit_config("linger: 1m", "linger: 0s");
    wait_for_handled(&solo, 32);
    let seq = |it: &Value| serde_json::from_str::<Value>(body(it)).unwrap()["seq"].take();
    let repeats = server.requests().split_off(1);
    let repeats = repeats.iter().map(|it| Value::from_iter(deliveries(&it.json).map(seq)));
    assert_eq!(Value::from_iter(repeats), json!([[5], [6, 7]]));
}

#[test]
fn a_child_answers_for_some_messages_and_then_for_the_rest() {
    let script = r#"while read -r line; do
        answer_as "$line" "$(ids "$line" | sed -n 3p)" reject
        answer_as "$line" "$(ids "$line" | head -n 1)" done; done"#;
    let solo = with_child(script, "batch: {messages: 4, linger: 1m}");
    solo.edit_config("count: 6", "count: 1");
    let member = solo.run(Stdio::null());
    solo.output(&["load", "--count", "4"]);
    wait_for_handled(&solo, 3);
    wait_until("the letter", || solo.output(&["dead-letters", "list"]).contains("key-1"));
    assert!(!member.log().contains("is no answer"));
}

#[test]
fn the_message_that_kills_a_child_is_found_and_its_neighbours_go_on() {
    let script = r#"while read -r line; do case $line in *'"key":"key-3"'*) exit 1;; esac
        answer_as "$line" "$(ids "$line" | head -n 1)" done; done"#;
    let solo = with_child(
        script,
        "batch: {messages: 4, linger: 1m}, concurrency: 1, unavailable_after: 1m",
    );
    solo.edit_config("count: 6", "count: 1");
    let member = solo.run(Stdio::null());
    solo.output(&["load", "--count", "4"]);
    wait_for_handled(&solo, 3);
    member.wait_for_log(r#"key "key-3" is stuck"#);
}

#[test]
fn stdout_prints_a_batch_as_lines_in_order() {
    let solo = Standalone::new("{type: stdout, batch: {}}");
    let _member = solo.run(File::create(solo.scratch.path("out")).unwrap());
    solo.output(&["load", "--count", "3000", "--keys", "3"]);
    wait_for_handled(&solo, 3000);
    let line = |line| body(&serde_json::from_str(line).unwrap()).to_owned();
    assert_complete_and_ordered(printed(&solo).lines().map(line), 3000);
}

/// It finishes nothing until most of its `RDY` is in flight, which no five messages are.
#[test]
fn nsq_to_file_gets_every_message_of_a_few_keys_in_order() {
    let (solo, _member, listen) = nsq_handler::start("batch: {}");
    let mut nsq_to_file = tool("nsq_to_file");
    nsq_to_file.args(["--topic=in", "--sync-interval=1h", "--nsqd-tcp-address", &listen]);
    nsq_to_file.arg("--output-dir").arg(solo.scratch.path("files"));
    let _consumer = consumer(&solo, &mut nsq_to_file);
    solo.output(&["load", "--count", "2000", "--keys", "5", "--rate", "2000"]);
    let written = || {
        let files = fs::read_dir(solo.scratch.path("files")).into_iter().flatten();
        let paths = std::collections::BTreeSet::from_iter(files.map(|it| it.unwrap().path()));
        String::from_iter(paths.iter().map(|it| fs::read_to_string(it).unwrap()))
    };
    wait_until("every line", || written().matches('\n').count() == 2000);
    assert_complete_and_ordered(written().lines(), 2000);
}

#[test]
fn serial_nsq_consumers_share_the_runs_and_keep_each_key_in_order() {
    let (solo, member, listen) = nsq_handler::start("batch: {messages: 20}");
    let _consumers = [(); 3].map(|()| go_consumer(&solo, &["-nsqd", &listen, "-concurrency", "1"]));
    wait_until("the consumers", || member.log().matches("subscribed as").count() == 3);
    solo.output(&["load", "--count", "20000", "--keys", "7"]);
    wait_for_handled(&solo, 20_000);
    assert_complete_and_ordered(printed(&solo).lines(), 20_000);
}

fn batching_rig(setup: Setup) -> Rig {
    let mut rig = Rig::new(setup);
    rig.handler = None;
    rig.edit_config("type: stdout", "type: stdout, batch: {messages: 50}");
    rig
}

#[test]
fn library_batches_keep_the_guarantees_through_moves_and_a_crash() {
    let mut rig = batching_rig(Setup::STEADY);
    rig.run(3);
    rig.stop("b");
    rig.start("d");
    rig.settle();
    rig.wait_for_flow();
    rig.verify();
    rig.produce(1000);
    rig.wait_for_flow();
    rig.kill("c");
    rig.wait_for_flow();
    rig.verify();
}

#[test]
fn a_parked_key_comes_back_in_batches_and_in_order() {
    let mut rig = batching_rig(Setup { shards: 1, is_packed: true, ..Setup::PLANNED });
    rig.key_of = |n| if n % 2 == 0 { KEYS } else { n % KEYS };
    rig.trouble_keys("fail");
    rig.start("a");
    rig.publish(12_000);
    wait_until("the other keys", || rig.members["a"].metric("handled_messages_total") == 6000.0);
    rig.heal_keys();
    rig.output(&["keys", "retry", &format!("k{KEYS}")]);
    rig.verify();
}
