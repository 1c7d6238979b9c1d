//! The `http` handler, and the commands for what it fails on.

use std::process::Stdio;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use axum::Json;
use axum::http::{HeaderMap, StatusCode};
use serde_json::Value;
use tokio::runtime::Runtime;

use crate::standalone::Standalone;
use crate::support::metrics::metric;
use crate::support::process::{Process, free_address};
use crate::support::rig::{Rig, SHARD_TOPICS, Setup};
use crate::support::web_server::WebServer;
use crate::support::{get, wait_for, wait_until};

#[derive(Clone)]
struct Posted {
    text: String,
    body: Value,
    attempts: u64,
    at: Instant,
    token: bool,
}

/// Answers each delivery with the status that `answer` picks from its body and how often it came.
struct Worker {
    posted: Arc<Mutex<Vec<Posted>>>,
    _runtime: Runtime,
}

impl Worker {
    fn start(
        address: &str,
        answer: impl Fn(&Value, usize) -> u16 + Clone + Send + Sync + 'static,
    ) -> Self {
        let (posted, runtime) =
            (Arc::new(Mutex::new(Vec::<Posted>::new())), Runtime::new().unwrap());
        let log = Arc::clone(&posted);
        let handle = async move |headers: HeaderMap, Json(delivery): Json<Value>| {
            let text = delivery["body"].as_str().unwrap().to_owned();
            let body: Value = serde_json::from_str(&text).unwrap();
            let status = {
                let mut log = log.lock().unwrap();
                let status = answer(&body, log.iter().filter(|it| it.text == text).count());
                let (attempts, token) =
                    (delivery["attempts"].as_u64().unwrap(), headers.contains_key("x-token"));
                log.push(Posted { text, body, attempts, at: Instant::now(), token });
                status
            };
            if status == 0 {
                std::future::pending::<()>().await;
            }
            let wait = if status == 429 { "1" } else { "0" };
            (
                StatusCode::from_u16(status).unwrap(),
                [("retry-after", wait), ("location", "/")],
                "because",
            )
        };
        let listener = runtime.block_on(tokio::net::TcpListener::bind(address)).unwrap();
        runtime.spawn(axum::serve(listener, axum::Router::new().fallback(handle)).into_future());
        Self { posted, _runtime: runtime }
    }

    fn posted(&self) -> Vec<Posted> {
        self.posted.lock().unwrap().clone()
    }
}

fn letters(list: &str) -> Vec<Value> {
    list.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

#[test]
fn each_status_means_what_the_docs_say() {
    let address = free_address();
    let solo = Standalone::new(&format!(
        "{{type: http, url: 'http://{address}/', backoff: 10ms, headers: {{X-Token: t}}}}"
    ));
    let member = solo.run(Stdio::null());
    member.wait_for_log("handler: not available");
    assert!(get(&solo.admin, "/readyz").is_none());
    let first_answers = [500, 307, 503, 429, 422, 204];
    first_answers
        .iter()
        .for_each(|status| solo.nsqd.publish("in", format!(r#"{{"ID":"k","first":{status}}}"#)));

    let worker = Worker::start(&address, |body, seen| {
        if seen == 0 { body["first"].as_u64().unwrap() as u16 } else { 200 }
    });
    let posted =
        wait_for("every call", || Some(worker.posted()).filter(|posted| posted.len() == 10));
    let calls: Vec<_> =
        posted.iter().map(|it| (it.body["first"].as_u64().unwrap(), it.attempts)).collect();
    assert_eq!(
        calls,
        [
            (500, 1),
            (500, 2),
            (307, 1),
            (307, 2),
            (503, 1),
            (503, 1),
            (429, 1),
            (429, 1),
            (422, 1),
            (204, 1)
        ]
    );
    assert!(
        posted[7].at - posted[6].at >= Duration::from_secs(1) && posted.iter().all(|it| it.token)
    );
    assert_eq!(
        letters(&solo.output(&["dead-letters", "list", "--json"]))[0]["why"],
        r#"the handler rejected it: "HTTP 422 because""#
    );
}

#[test]
fn dead_letters_are_listed_in_place_and_redriven_without_touching_the_source() {
    let address = free_address();
    let solo = Standalone::new(&format!("{{type: http, url: 'http://{address}/'}}"));
    let worker =
        Worker::start(
            &address,
            |body, seen| if seen == 0 || body["ID"] == "hopeless" { 422 } else { 200 },
        );
    let _member = solo.run(Stdio::null());
    assert_eq!(solo.output(&["dead-letters", "list"]), "no dead letters\n");
    solo.output(&["load", "--count", "3000", "--keys", "30", "--size", "0"]);
    [r#"{"ID":"hopeless"}"#, "no key"].into_iter().for_each(|body| solo.nsqd.publish("in", body));
    let wait_for_letters = |count| {
        wait_until("the dead letters", || {
            solo.nsqd.backlog("test.dead") == count
                && solo.nsqd.backlog("test.redrive") + solo.nsqd.backlog(SHARD_TOPICS) == 0
        })
    };
    wait_for_letters(3002);
    let listed = solo.output(&["dead-letters", "list", "--json"]);
    assert_eq!(letters(&listed).len(), 3002);
    assert!(
        listed.contains("not one JSON object")
            && letters(&listed).iter().all(|it| it["why"].is_string())
    );
    assert_eq!(solo.output(&["dead-letters", "list", "--json"]), listed);

    assert!(solo.output(&["dead-letters", "redrive", "--key", "key-1"]).ends_with(": 100\n"));
    wait_for_letters(2902);
    assert!(worker.posted()[3001..].iter().map(|it| it.body["seq"].as_u64().unwrap()).eq(0..100));

    // Killed after it has read the letters, and before any could be confirmed.
    let mut killed = solo.command(&["dead-letters", "redrive"]);
    killed.env("NSQSHARD_NSQ__NSQD", format!("{},{}", free_address(), solo.nsqd.tcp));
    let requeues = || solo.nsqd.total("test.dead", "requeue_count");
    let before = requeues();
    let killed = Process::start(&mut killed, solo.scratch.path("killed.log"));
    wait_until("it to read them", || requeues() >= before + 2902);
    drop(killed);

    assert!(solo.output(&["dead-letters", "redrive"]).ends_with(": 2902\n"));
    wait_for_letters(2);
    assert_eq!((solo.nsqd.total("in", "message_count"), solo.nsqd.backlog("test.why")), (3002, 1));
}

fn member_with(rig: &Rig, id: &str, worker: &str) -> Process {
    let mut command = rig.command(&["run", "--id", id, "--admin", "127.0.0.1:0"]);
    command
        .env("NSQSHARD_HANDLER__TYPE", "http")
        .env("NSQSHARD_HANDLER__URL", format!("http://{worker}/"));
    Process::start(
        command.env("NSQSHARD_HANDLER__UNAVAILABLE_AFTER", "2s"),
        rig.scratch.path(&format!("{id}.log")),
    )
}

#[test]
fn status_names_a_stuck_key_and_skip_frees_it() {
    let (rig, address) = (Rig::new(Setup { shards: 1, ..Setup::STEADY }), free_address());
    let worker = Worker::start(&address, |body, _| body["status"].as_u64().unwrap() as u16);
    let _member = member_with(&rig, "a", &address);
    for (key, status) in
        [("failing", 500), ("hanging", 0), ("failing", 200), ("hanging", 200), ("fine", 200)]
    {
        rig.source.publish("in", format!(r#"{{"ID":"{key}","status":{status}}}"#));
    }
    let handled = || {
        worker
            .posted()
            .into_iter()
            .filter(|it| it.body["status"] == 200)
            .map(|it| it.body["ID"].clone())
            .collect::<Vec<_>>()
    };
    let skip = |key| rig.command(&["skip", key]).output().unwrap();
    rig.wait_for_notice(r#"key \"failing\" is stuck for"#);
    rig.wait_for_notice("HTTP 500 because");
    assert_eq!(handled(), ["fine"]);
    assert!(String::from_utf8(skip("fine").stderr).unwrap().contains("is not stuck"));
    assert!(skip("failing").status.success());
    rig.wait_for_notice(r#"key \"hanging\" is stuck for"#);
    assert!(skip("hanging").status.success());
    wait_until("both keys to move on", || handled() == ["fine", "failing", "hanging"]);
    let listed = rig.command(&["dead-letters", "list"]).output().unwrap().stdout;
    assert_eq!(String::from_utf8(listed).unwrap().matches("the skip command was used").count(), 2);
}

#[test]
fn a_member_whose_handler_stays_unavailable_gives_up_its_shards_and_tries_again() {
    let (mut rig, address) = (Rig::running(Setup::STEADY, 1), free_address());
    let member = member_with(&rig, "b", &address);
    rig.wait_for_notice("handler: not available");
    assert!(!member.log().contains("granted"), "it is granted nothing before its port is open");
    let _worker = Worker::start(&address, |_, _| 503);
    member.wait_for_log("shard 0: released");
    rig.wait_for_flow();
    wait_until("another try", || member.log().matches("shard 0: granted").count() >= 2);
    drop(member);
    rig.verify();
}

#[test]
fn a_wait_for_one_key_holds_up_no_other_and_uses_no_attempt() {
    let is_over = Arc::new(Mutex::new(false));
    let has_ended = Arc::clone(&is_over);
    let server = WebServer::start(move |delivery| {
        let waits = delivery["key"].as_str() <= Some("key-1") && !*has_ended.lock().unwrap();
        let status = if waits { StatusCode::TOO_MANY_REQUESTS } else { StatusCode::OK };
        (status, [("retry-after", "600"), ("nsqshard-scope", "key")])
    });
    let solo = Standalone::new(&format!("{{type: http, url: '{}', max_attempts: 1}}", server.url));
    solo.edit_config("count: 6", "count: 1");
    let _member = solo.run(Stdio::null());
    let handled = || metric(&solo.admin, "handled_messages_total");
    solo.output(&["load", "--count", "10000", "--keys", "5"]);
    wait_until("the other keys", || handled() == 6000.0);
    assert_eq!(metric(&solo.admin, r#"handler_failures_total{outcome="postpone"}"#), 2.0);
    wait_until("the finding", || solo.output(&["doctor"]).contains("is postponed"));
    *is_over.lock().unwrap() = true;
    solo.output(&["keys", "retry", "key-0"]);
    wait_until("the key that was retried", || handled() == 8000.0);
}

#[test]
fn a_valid_traceparent_in_the_body_is_sent_as_the_header() {
    const VALID: &str = "00-0af7651916cd43dd8448eb211c80319c-b7ad6b7169203331-01";
    let server = WebServer::start(|_| ());
    let solo =
        Standalone::new(&format!("{{type: http, url: '{}', traceparent: meta.trace}}", server.url));
    let _member = solo.run(Stdio::null());
    for trace in [VALID, &format!("{VALID}\r\nX-Admin: 1"), "00"] {
        solo.nsqd.publish("in", serde_json::json!({"ID": 1, "meta": {"trace": trace}}).to_string());
    }
    wait_until("the calls", || server.requests().len() == 3);
    let headers = server.requests().into_iter().map(|it| it.headers.get("traceparent").cloned());
    assert_eq!(Vec::from_iter(headers), [Some(VALID.parse().unwrap()), None, None]);
}
