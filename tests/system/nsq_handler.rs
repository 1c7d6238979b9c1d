//! The `nsq` handler, with real and unchanged NSQ consumers.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{Read, Write};
use std::net::TcpStream;
use std::process::{Command, Stdio};

use serde_json::Value;

use crate::standalone::Standalone;
use crate::support::metrics::metric;
use crate::support::process::{NSQSHARD, Process, free_address, go_program, tool};
use crate::support::producer::consume;
use crate::support::rig::SHARD_TOPICS;
use crate::support::{DEADLINE, get, wait_for, wait_until};

pub fn start(settings: &str) -> (Standalone, Process, String) {
    let listen = free_address();
    let solo = Standalone::new(&format!("{{type: nsq, listen: '{listen}', {settings}}}"));
    let member = solo.run(Stdio::null());
    member.wait_for_log("joined the cluster");
    (solo, member, listen)
}

/// Every consumer appends the bodies that it handles to one file.
pub fn consumer(solo: &Standalone, command: &mut Command) -> Process {
    command
        .stdout(File::options().create(true).append(true).open(solo.scratch.path("out")).unwrap());
    Process::start(command, solo.scratch.path("consumers.log"))
}

pub fn go_consumer(solo: &Standalone, flags: &[&str]) -> Process {
    consumer(solo, go_program("examples/go-consumer").args(["-topic", "in"]).args(flags))
}

pub fn printed(solo: &Standalone) -> String {
    fs::read_to_string(solo.scratch.path("out")).unwrap()
}

/// Each key's `seq` runs from 0 with no gap, apart from a repeat of the one before.
#[track_caller]
pub fn assert_complete_and_ordered<T: AsRef<[u8]>>(
    bodies: impl IntoIterator<Item = T>,
    count: u64,
) {
    let mut next = BTreeMap::<String, u64>::new();
    for body in bodies {
        let body: Value = serde_json::from_slice(body.as_ref()).unwrap();
        let (seq, next) =
            (body["seq"].as_u64().unwrap(), next.entry(body["ID"].to_string()).or_default());
        assert!(seq == *next || seq + 1 == *next, "{body} came when {next} was due");
        *next = seq + 1;
    }
    assert_eq!(next.values().sum::<u64>(), count);
}

#[test]
fn go_nsq_consumers_share_the_work_and_one_is_killed_with_messages_in_flight() {
    let (solo, _member, listen) = start("max_attempts: 1");
    let mut stuck = go_consumer(&solo, &["-nsqd", &listen, "-work", "1h", "-concurrency", "5"]);
    solo.output(&["load", "--count", "5000"]);
    wait_until("messages to be held", || {
        metric(&solo.admin, "held_messages{stage=\"worker\"}") == 5000.0
    });
    let _others =
        [["-nsqd", &listen], ["-lookupd", &solo.admin]].map(|flags| go_consumer(&solo, &flags));
    wait_until("all but the five stuck keys", || {
        metric(&solo.admin, "handled_messages_total") == 4750.0
    });
    stuck.kill();
    wait_until("the rest", || solo.nsqd.backlog("") == 0);
    assert_complete_and_ordered(printed(&solo).lines(), 5000);
    assert_eq!(
        fs::read_to_string(solo.scratch.path("run.log"))
            .unwrap()
            .matches("subscribed as billing")
            .count(),
        3
    );
}

#[test]
fn tokio_nsq_and_nsq_tail_consume() {
    let (solo, _member, listen) = start("");
    let mut tail =
        consumer(&solo, tool("nsq_tail").args(["--topic=in", "--nsqd-tcp-address", &listen]));
    solo.output(&["load", "--count", "500"]);
    wait_until("nsq_tail", || metric(&solo.admin, "handled_messages_total") == 500.0);
    assert!(tail.terminate().success());
    assert_complete_and_ordered(printed(&solo).lines(), 500);
    solo.output(&["load", "--count", "500"]);
    assert_complete_and_ordered(consume(&listen, "in", "rust", 500), 500);
}

struct Raw(TcpStream);

impl Raw {
    fn say(address: &str, commands: &[u8]) -> Self {
        let mut raw = Self(TcpStream::connect(address).unwrap());
        raw.0.set_read_timeout(Some(DEADLINE)).unwrap();
        raw.0.write_all(&[b"  V2", commands].concat()).unwrap();
        raw
    }

    fn send(&mut self, line: &str) {
        self.0.write_all(format!("{line}\n").as_bytes()).unwrap();
    }

    /// A response or error as its text, and a message as `<attempts> <id>`.
    fn frame(&mut self) -> String {
        let mut size = [0; 4];
        self.0.read_exact(&mut size).unwrap();
        let mut frame = vec![0; u32::from_be_bytes(size) as usize];
        self.0.read_exact(&mut frame).unwrap();
        match frame[3] {
            2 => format!("{} {}", frame[13], frame[14..30].escape_ascii()),
            _ => String::from_utf8(frame.split_off(4)).unwrap(),
        }
    }
}

#[test]
fn the_protocol_retries_in_place_and_refuses_what_it_cannot_do() {
    let (solo, _member, listen) = start("backoff: 1ms");
    let identity = br#"{"heartbeat_interval":1000,"msg_timeout":1000}"#;
    let mut raw =
        Raw::say(&listen, &[b"IDENTIFY\n\0\0\0\x2e", &identity[..], b"SUB in c\n"].concat());
    assert_eq!([raw.frame(), raw.frame()], ["OK", "OK"]);
    for (commands, error) in [
        ("SUB in other\n", "channel c has consumers"),
        ("SUB t c\n", "E_BAD_TOPIC"),
        ("PUB in\n", "publish to nsqd"),
    ] {
        assert!(Raw::say(&listen, commands.as_bytes()).frame().contains(error));
    }
    let next = |raw: &mut Raw| loop {
        match raw.frame() {
            beat if beat == "_heartbeat_" => raw.send("NOP"),
            other => break other,
        }
    };
    raw.send("RDY 10");
    solo.output(&["load", "--count", "2", "--keys", "1"]);
    let id = next(&mut raw).strip_prefix("1 ").unwrap().to_owned();
    assert_eq!(
        next(&mut raw),
        format!("2 {id}"),
        "it timed out, and the next of its key still waits"
    );
    for shown in [3, 4, 5, 5, 5] {
        raw.send(&format!("REQ {id} 0"));
        assert_eq!(next(&mut raw), format!("{shown} {id}"));
    }
    for _ in 0..3 {
        raw.send(&format!("TOUCH {id}"));
        crate::support::let_pass(0.4);
    }
    raw.send(&format!("CLS\nFIN {id}\nFIN {id}"));
    assert_eq!(
        [next(&mut raw), next(&mut raw)],
        ["CLOSE_WAIT".to_owned(), format!("E_FIN_FAILED FIN {id} failed ID not in flight")]
    );
    wait_until("one to be finished", || solo.nsqd.backlog(SHARD_TOPICS) == 1);
}

#[test]
fn only_the_named_channel_is_served_and_a_reload_evicts_any_other() {
    let (solo, _member, listen) = start("");
    let codes = || {
        let report: Value = serde_json::from_str(&solo.output(&["doctor", "--json"])).unwrap();
        let codes = report["findings"].as_array().unwrap().iter().map(|it| it["code"].to_string());
        codes.collect::<String>()
    };
    let mut intruder = Raw::say(&listen, b"SUB in tail#ephemeral\nRDY 1\n");
    assert_eq!(intruder.frame(), "OK");
    wait_until("it to be ready", || get(&solo.admin, "/readyz").is_some());
    wait_until("its shards", || solo.command(&["doctor"]).output().unwrap().status.success());
    assert!(codes().contains(r#""any_channel""no_attempt_limit""#));

    solo.edit_config("type: nsq", "type: nsq, channel: billing, max_attempts: 5");
    assert!(intruder.frame().starts_with("E_BAD_CHANNEL this nsqshard serves the channel billing"));
    assert!(Raw::say(&listen, b"SUB in other\n").frame().starts_with("E_BAD_CHANNEL"));
    let _real = go_consumer(&solo, &["-nsqd", &listen]);
    solo.output(&["load", "--count", "10"]);
    wait_until("the messages", || metric(&solo.admin, "handled_messages_total") == 10.0);
    assert!(!codes().contains("any_channel") && !codes().contains("no_attempt_limit"));
}

/// The commands are those of nsqjs 0.13 with an `authSecret`, which parses the answer as JSON.
#[test]
fn an_auth_that_was_not_asked_for_is_accepted() {
    let (solo, member, listen) = start("");
    let mut raw = Raw::say(&listen, b"IDENTIFY\n\0\0\0\x1c{\"feature_negotiation\":true}");
    assert!(raw.frame().contains(r#""auth_required":false"#));
    raw.0.write_all(b"AUTH\n\0\0\0\x06hush\n!").unwrap();
    assert!(serde_json::from_str::<Value>(&raw.frame()).unwrap()["identity"].is_string());
    raw.send("SUB in c\nRDY 1");
    solo.output(&["load", "--count", "1"]);
    assert!(raw.frame() == "OK" && raw.frame().starts_with("1 "));
    assert!(!member.log().contains("hush"));
}

#[test]
fn a_frozen_consumer_costs_one_attempt_in_all() {
    let (solo, _member, listen) = start("max_attempts: 2, timeout: 200ms, unavailable_after: 1h");
    let frozen = Raw::say(&listen, b"SUB in billing\nRDY 10\n");
    solo.output(&["load", "--count", "10"]);
    let failures = |it| metric(&solo.admin, &format!("handler_failures_total{{outcome={it:?}}}"));
    wait_until("timeouts", || failures("unavailable") + failures("retry") >= 20.0);
    assert_eq!((failures("retry"), solo.nsqd.backlog("test.dead")), (1.0, 0));
    drop(frozen);
}

#[test]
fn silent_connections_are_capped_and_timed_out_and_keep_no_consumer_out() {
    let listen = free_address();
    let solo = Standalone::new(&format!("{{type: nsq, listen: '{listen}'}}"));
    let mut limited = Command::new("sh");
    limited.args(["-c", r#"ulimit -n 256 && exec "$0" run --standalone -c "$1""#, NSQSHARD]);
    let member = Process::start(limited.arg(&solo.config), solo.scratch.path("run.log"));
    member.wait_for_log("joined the cluster");
    let silent = Vec::from_iter((0..400).map(|_| TcpStream::connect(&listen).unwrap()));
    let mut stalled = Raw::say(&listen, b"IDENT");

    let subscribe = || {
        let mut raw = Raw::say(&listen, b"SUB in c\n");
        (raw.frame(), raw)
    };
    let mut consumers = Vec::from_iter((0..64).map(|_| subscribe()));
    assert!(consumers.iter().all(|(answer, _)| answer == "OK"));
    assert!(subscribe().0.contains("its limit of 64 consumers"));
    assert!(member.open_files() < 150 && !member.log().contains("cannot accept"));

    assert_eq!(stalled.frame(), "E_INVALID no SUB came in time");
    for mut stream in silent {
        stream.set_read_timeout(Some(DEADLINE)).unwrap();
        assert_eq!(stream.read(&mut [0]).unwrap(), 0);
    }
    consumers[0].1.send("RDY 1");
    solo.output(&["load", "--count", "1"]);
    assert!(consumers[0].1.frame().starts_with("1 "));
}

/// The steps of docs/migrating.md.
#[test]
fn a_consumer_and_its_backlog_move_over_and_back() {
    let listen = free_address();
    let handler = format!("{{type: nsq, listen: '{listen}', channel: billing, max_attempts: 5}}");
    let solo = Standalone::new(&handler);
    solo.edit_config("[in]", "[in], channel: billing");
    solo.nsqd.create("in", "billing");
    let mut load = Process::start(
        &mut solo.command(&["load", "--count", "1000000", "--rate", "500"]),
        solo.scratch.path("load.log"),
    );
    let wait_for_more = || {
        let before = printed(&solo).lines().count();
        wait_until("messages to be handled", || printed(&solo).lines().count() >= before + 300);
    };
    let direct = || go_consumer(&solo, &["-nsqd", &solo.nsqd.tcp, "-concurrency", "1"]);
    let mut old = direct();
    wait_for_more();

    let pause = || solo.nsqd.order("/channel/pause?topic=in&channel=billing");
    let unpause = || solo.nsqd.order("/channel/unpause?topic=in&channel=billing");
    pause();
    wait_until("a backlog", || {
        solo.nsqd.total("in", "in_flight_count") == 0 && solo.nsqd.backlog("in") > 500
    });
    old.terminate();
    unpause();
    let mut member = solo.run(Stdio::null());
    member.wait_for_log("joined the cluster");
    let mut moved = go_consumer(&solo, &["-nsqd", &listen]);
    wait_for_more();

    pause();
    let is_empty =
        || solo.nsqd.total("in", "in_flight_count") + solo.nsqd.backlog(SHARD_TOPICS) == 0;
    wait_until("the shards to empty", || is_empty() && is_empty());
    assert!(moved.terminate().success() && member.terminate().success());
    let _back = direct();
    unpause();
    wait_for_more();
    load.kill();
    let published = || solo.nsqd.topics("in")[0]["message_count"].as_u64().unwrap();
    let printed = wait_for("every message", || {
        Some(printed(&solo)).filter(|it| it.lines().count() as u64 == published())
    });
    assert_complete_and_ordered(printed.lines(), printed.lines().count() as u64);
}
