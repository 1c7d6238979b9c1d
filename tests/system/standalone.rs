//! The real binary with no etcd, and its `stdout` handler.

use std::fs::{self, File};
use std::io::{BufRead, BufReader};
use std::path::PathBuf;
use std::process::{Command, Stdio};

use serde_json::{Value, json};

use crate::support::metrics::metric;
use crate::support::outcome::Outcome;
use crate::support::process::{NSQSHARD, Process, Scratch, free_address};
use crate::support::rig::SHARD_TOPICS;
use crate::support::servers::{self, Server};
use crate::support::{wait_for, wait_until};

pub struct Standalone {
    pub nsqd: Server,
    pub admin: String,
    pub config: PathBuf,
    pub scratch: Scratch,
}

impl Standalone {
    pub fn new(handler: &str) -> Self {
        let (scratch, admin) = (Scratch::new(), free_address());
        let nsqd = servers::nsqd(&scratch, "nsqd", &[]);
        let config = format!(
            "cluster: test\nnsq: {{nsqd: [{}]}}\nsource: {{topics: [in]}}\nshards: {{count: 6}}\n\
             handler: {handler}\nadmin: {{listen: '{admin}'}}\ndrain_timeout: 1s\n",
            nsqd.as_yaml()
        );
        Self { nsqd, admin, config: scratch.write("config.yaml", config), scratch }
    }

    #[track_caller]
    pub fn edit_config(&self, old: &str, new: &str) {
        self.scratch.edit(&self.config, old, new);
    }

    pub fn command(&self, arguments: &[&str]) -> Command {
        let mut command = Command::new(NSQSHARD);
        command.args(arguments).arg("--config").arg(&self.config);
        command
    }

    pub fn run(&self, stdout: impl Into<Stdio>) -> Process {
        Process::start(
            self.command(&["run", "--standalone", "--id", "solo"]).stdout(stdout),
            self.scratch.path("run.log"),
        )
    }

    /// The stdout of a command that must succeed.
    #[track_caller]
    pub fn output(&self, arguments: &[&str]) -> String {
        self.command(arguments).succeeds()
    }

    /// The stderr of a command that must fail.
    #[track_caller]
    pub fn error(&self, arguments: &[&str]) -> String {
        let output = self.command(arguments).output().unwrap();
        assert_eq!(output.status.code(), Some(1));
        String::from_utf8(output.stderr).unwrap()
    }
}

const STDOUT: &str = "{type: stdout}";

#[test]
fn deliveries_are_printed_as_json_lines() {
    let solo = Standalone::new(STDOUT);
    let mut member = solo.run(File::create(solo.scratch.path("out")).unwrap());
    solo.nsqd.publish("in", "{\"ID\":\"a\",\n\"x\":\"é\"}");
    solo.nsqd.publish("in", b"{\"ID\":\"a\",\"x\":\"\xe9\"}".as_slice());
    let printed = wait_for("two lines", || {
        Some(fs::read_to_string(solo.scratch.path("out")).unwrap())
            .filter(|it| it.lines().count() == 2)
    });
    let lines: Vec<Value> =
        printed.lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    let Value::Object(first) = &lines[0] else { panic!("not an object") };
    assert_eq!(
        Vec::from_iter(first.keys()),
        ["attempts", "body", "epoch", "id", "key", "shard", "timestamp"]
    );
    assert_eq!(
        json!([first["shard"], first["key"], first["attempts"], first["body"]]),
        json!([3, "a", 1, "{\"ID\":\"a\",\n\"x\":\"é\"}"])
    );
    assert_eq!(lines[1]["body_base64"], "eyJJRCI6ImEiLCJ4Ijoi6SJ9");
    assert!(member.terminate().success());
    assert_eq!(solo.nsqd.backlog(""), 0);
}

#[test]
fn a_blocked_stdout_finishes_only_what_was_written_and_memory_stays_bounded() {
    let solo = Standalone::new(STDOUT);
    let mut member = solo.run(Stdio::piped());
    solo.output(&["load", "--count", "40000"]);
    wait_until("everything to be routed", || {
        metric(&solo.admin, "routed_messages_total") == 40_000.0
    });
    assert!(metric(&solo.admin, r#"held_messages{stage="worker"}"#) <= 20_000.0);
    assert!(member.terminate().success());
    let written = BufReader::new(member.child.stdout.take().unwrap()).lines().count() as u64;
    assert!(written < 1000);
    let _next = solo.run(Stdio::null());
    wait_until("the rest", || {
        metric(&solo.admin, "handled_messages_total") >= (40_000 - written) as f64
    });
}

#[test]
fn a_closed_stdout_finishes_nothing_and_stops_the_member() {
    let solo = Standalone::new(STDOUT);
    solo.nsqd.publish("in", r#"{"ID":1}"#);
    let mut no_reader = solo.run(std::io::pipe().unwrap().1);
    assert_eq!(no_reader.exit().code(), Some(1));
    assert!(no_reader.log().contains("cannot write to stdout"));

    let mut shell = Command::new("sh");
    shell
        .args(["-c", r#"exec "$0" run --standalone --config "$1" >&-"#, NSQSHARD])
        .arg(&solo.config);
    assert_eq!(Process::start(&mut shell, solo.scratch.path("closed.log")).exit().code(), Some(1));
    let _next = solo.run(Stdio::null());
    wait_until("the message", || metric(&solo.admin, "handled_messages_total") == 1.0);
}

#[test]
fn a_second_standalone_member_is_refused() {
    let solo = Standalone::new(STDOUT);
    let _first = solo.run(Stdio::null());
    wait_until("it to subscribe", || solo.nsqd.total("in", "client_count") == 1);
    let error = solo.error(&["run", "--standalone", "--admin", "127.0.0.1:0"]);
    assert!(
        error.contains("channel test.router of topic in on nsqd")
            && error.contains("has another client"),
        "{error}"
    );
}

#[test]
fn a_restart_after_a_crash_recovers_the_order_with_no_stored_mark() {
    // One key alone would soon be parked. These two wait for each other's slot, and so are not.
    let solo = Standalone::new("{type: stdout, concurrency: 1}");
    solo.edit_config("count: 6", "count: 1");
    let mut crashed = solo.run(Stdio::piped());
    solo.output(&["load", "--count", "6000", "--keys", "2"]);
    wait_until("a full window", || {
        solo.nsqd.backlog("in") == 0 && solo.nsqd.total(SHARD_TOPICS, "in_flight_count") == 2500
    });
    crashed.kill();
    wait_until("the timeouts", || solo.nsqd.total(SHARD_TOPICS, "in_flight_count") == 0);

    let _member = solo.run(File::create(solo.scratch.path("out")).unwrap());
    wait_until("the backlog to be handled", || solo.nsqd.backlog("") == 0);
    let position = |line: &str| {
        let delivery: Value = serde_json::from_str(line).unwrap();
        let body: Value = serde_json::from_str(delivery["body"].as_str().unwrap()).unwrap();
        (delivery["key"] == "key-0", body["seq"].as_u64().unwrap())
    };
    let printed = fs::read_to_string(solo.scratch.path("out")).unwrap();
    let (first, second): (Vec<_>, _) = printed.lines().map(position).partition(|it| it.0);
    for seen in [first, second] {
        assert!(seen.len() > 2500 && seen.iter().map(|it| it.1).eq(seen[0].1..3000));
    }
}
