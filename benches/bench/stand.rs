//! One fresh nsqd and etcd, with either nsqshard or the peer reading the topic `in`.

use std::fmt;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use nsqshard::{Config, Member};

use crate::support::metrics::metric;
use crate::support::process::{NSQSHARD, Process, Scratch, free_address, tool};
use crate::support::producer::Producer;
use crate::support::servers::{self, Etcd, Server};
use crate::support::{let_pass, wait_until, wait_up_to};

pub const CHANNEL: &str = "test.router";
pub const KEYS: u64 = 10_000;
pub const DEFAULT_QUEUE: usize = 10_000;
pub const IN_MEMORY: usize = 1_000_000;
/// The deadline for whatever takes longer the larger the backlog is.
pub const PATIENCE: Duration = Duration::from_secs(900);

/// With this as its first argument, the benchmark's own program is a member with no handler.
pub const ROUTER: &str = "--router";

pub fn router(config: &str) {
    let member = Member::new(Config::load(config).unwrap());
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    runtime.block_on(member.run()).unwrap();
}

/// What `load` would publish as message `n`.
pub fn body(n: u64) -> String {
    format!(r#"{{"ID":"key-{}","seq":{},"pad":"{:x<164}"}}"#, n % KEYS, n / KEYS, "")
}

#[derive(Clone, Copy, PartialEq)]
pub enum Format {
    Plain,
    Packed,
}

impl fmt::Display for Format {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(if *self == Self::Packed { "packed" } else { "plain" })
    }
}

pub struct Stand {
    pub nsqd: Server,
    pub admin: String,
    /// How many a load has.
    pub keys: u64,
    _etcd: Etcd,
    pub scratch: Scratch,
}

impl Stand {
    pub fn new(mem_queue_size: usize) -> Self {
        let (scratch, admin) = (Scratch::new(), free_address());
        let nsqd =
            servers::nsqd(&scratch, "nsqd", &[&format!("--mem-queue-size={mem_queue_size}")]);
        let etcd = Etcd::start(&scratch, 1);
        let config = format!(
            "cluster: test\netcd: {{endpoints: ['{}']}}\nnsq: {{nsqd: [{}]}}\nsource: {{topics: [in]}}\n\
             shards: {{count: 6}}\nhandler: {{type: none}}\nadmin: {{listen: '{admin}'}}\n",
            etcd.nodes[0].tcp,
            nsqd.as_yaml(),
        );
        scratch.write("config.yaml", config);
        nsqd.create("in", CHANNEL);
        Self { nsqd, admin, keys: KEYS, _etcd: etcd, scratch }
    }

    fn nsqshard(&self) -> Command {
        let mut command = Command::new(NSQSHARD);
        command.arg("--config").arg(self.scratch.path("config.yaml"));
        command
    }

    /// One member, which leads, with these `NSQSHARD_HANDLER__*` settings.
    pub fn member(&self, handler: &[(&str, &str)]) -> Process {
        let member = self.start_member(handler);
        self.wait_for_reader();
        member
    }

    pub fn start_member(&self, handler: &[(&str, &str)]) -> Process {
        self.start(self.nsqshard().args(["run", "--id", "a"]).stdout(Stdio::piped()), handler)
    }

    pub fn with(&self, format: Format) -> &Self {
        self.reconfigure("shards: {", &format!("shards: {{format: {format}, "));
        self
    }

    /// A member that only routes. The command refuses that with packed shards, and the library does not.
    pub fn router(&self) -> Process {
        let router = self.own_program(ROUTER, &[]);
        self.wait_for_reader();
        router
    }

    pub fn wait_for_shards(&self) {
        wait_until("the shards", || metric(&self.admin, "shards_owned") == 6.0);
    }

    /// `nsq_to_nsq`, copying to the topic `out`, which has a channel as the shard topics do.
    pub fn peer(&self) -> Process {
        self.nsqd.create("out", "workers");
        self.tool(
            "nsq_to_nsq",
            &["--destination-nsqd-tcp-address", &self.nsqd.tcp, "--destination-topic=out"],
        )
    }

    pub fn tool(&self, name: &'static str, flags: &[&str]) -> Process {
        let mut command = tool(name);
        command.args([
            "--nsqd-tcp-address",
            &self.nsqd.tcp,
            "--topic=in",
            "--channel",
            CHANNEL,
            "--max-in-flight=2500",
        ]);
        let peer = Process::start(command.args(flags), self.scratch.path("peer.log"));
        self.wait_for_reader();
        peer
    }

    pub fn wait_for_reader(&self) {
        wait_until("a reader", || self.nsqd.total("in", "client_count") == 1);
    }

    pub fn reconfigure(&self, old: &str, new: &str) {
        let config = std::fs::read_to_string(self.scratch.path("config.yaml")).unwrap();
        assert!(config.contains(old));
        self.scratch.write("config.yaml", config.replace(old, new));
    }

    /// The benchmark's own program, as the member that `argument` names.
    pub fn own_program(&self, argument: &str, handler: &[(&str, &str)]) -> Process {
        let mut command = Command::new(std::env::current_exe().unwrap());
        command.arg(argument).arg(self.scratch.path("config.yaml"));
        self.start(&mut command, handler)
    }

    fn start(&self, member: &mut Command, handler: &[(&str, &str)]) -> Process {
        member
            .envs(handler.iter().map(|(name, value)| (format!("NSQSHARD_HANDLER__{name}"), value)));
        Process::start(member, self.scratch.path("member.log"))
    }

    pub fn load(&self, flags: &[&str]) {
        let mut load = self.nsqshard();
        assert!(
            load.args(["load", &format!("--keys={}", self.keys)])
                .args(flags)
                .output()
                .unwrap()
                .status
                .success()
        );
    }

    /// Publishes a backlog, with the channel paused.
    pub fn fill(&self, count: u64, size: usize) {
        self.fill_by(count, || {
            self.load(&[&format!("--count={count}"), &format!("--size={size}")])
        });
    }

    pub fn fill_by(&self, count: u64, publish: impl FnOnce()) {
        self.nsqd.order(&format!("/channel/pause?topic=in&channel={CHANNEL}"));
        publish();
        wait_up_to(PATIENCE, "nsqd to copy the backlog to the channel", || {
            (self.nsqd.total("in", "depth") == count).then_some(())
        });
    }

    /// Goes on where `load` would after `from` messages, until the result is dropped.
    pub fn keep_publishing(&self, from: u64, rate: u64) -> Producer {
        Producer::start_with(&self.nsqd.tcp, from..u64::MAX, rate, body)
    }

    /// Releases the backlog, and returns its [`middle_rate`].
    pub fn time(&self, count: u64, done: impl Fn() -> u64) -> f64 {
        self.nsqd.order(&format!("/channel/unpause?topic=in&channel={CHANNEL}"));
        middle_rate(count, done)
    }
}

/// The rate over the middle 80% of a backlog, as `done` counts it. Returns once all is done.
pub fn middle_rate(count: u64, done: impl Fn() -> u64) -> f64 {
    let reach = |goal: u64| {
        let started = Instant::now();
        loop {
            if let reached @ 1.. = done()
                && reached >= goal
            {
                return (reached, Instant::now());
            }
            assert!(started.elapsed().as_secs() < 120, "the backlog has stopped moving");
            let_pass(0.02);
        }
    };
    let ((first, start), (last, end)) = (reach(count / 10), reach(count * 9 / 10));
    reach(count);
    (last - first) as f64 / (end - start).as_secs_f64()
}
