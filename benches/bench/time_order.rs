//! `source.order: time` beside `connection`, with each key's messages on any source.

use std::io::{BufRead, BufReader};
use std::thread;
use std::time::Instant;

use serde_json::Value;

use crate::stand::Format::{self, Packed, Plain};
use crate::stand::{CHANNEL, DEFAULT_QUEUE, KEYS, PATIENCE, Stand};
use crate::support::history::Violation;
use crate::support::metrics::metric;
use crate::support::process::Process;
use crate::support::producer::Producer;
use crate::support::rig::{Rig, Setup};
use crate::support::servers::{self, Server};
use crate::support::wire::Wire;
use crate::support::{let_pass, unix_nanos, wait_until};
use crate::{Target, median, quantile, row};

const ORDERS: [&str; 2] = ["time", "connection"];
const RATE: usize = 1000;
const SECONDS: usize = 8;
const BACKLOG: u64 = 600_000;

type Fault = fn(&mut Rig);

pub fn late_messages() {
    let pause = |rig: &mut Rig| {
        rig.output(&["pause"]);
        let_pass(3.0);
        rig.output(&["resume"]);
    };
    let faults: [(_, Fault); 3] = [
        ("steady", |_| let_pass(3.0)),
        ("`pause` for 3 s", pause),
        ("the leader is killed", |rig| rig.kill(&rig.leader())),
    ];
    for (nsqds, topics) in [(3, 1), (1, 3), (3, 2)] {
        for (name, fault) in faults {
            let [by_time, by_connection] = ORDERS.map(|order| {
                let mut rig = Rig::new(Setup { ttl: 3, ..Setup::STEADY });
                rig.key_of = |n| n % 40;
                rig.scatter(nsqds, topics, &format!("order: {order}"));
                rig.run(3);
                fault(&mut rig);
                rig.wait_for_flow();
                rig.run_dry();
                let late =
                    rig.judge().1.into_iter().filter(|it| matches!(it, Violation::Overtook(_)));
                late.count() as f64
            });
            let measure = format!("Overtaking messages, {nsqds} nsqd × {topics} topics, {name}");
            row(&format!("{measure}, `time`"), by_time, None, Target::AtMost(0.0));
            row(&format!("{measure}, `connection`"), by_connection, None, Target::None);
        }
    }
}

/// Several default nsqd, each with every topic. The first is the only home.
struct Sources {
    stand: Stand,
    others: Vec<Server>,
    _lookupd: Server,
    topics: Vec<String>,
}

impl Sources {
    fn new(nsqds: usize, topics: usize, order: &str, format: Format) -> Self {
        let mut stand = Stand::new(DEFAULT_QUEUE);
        let lookupd = servers::lookupd(&stand.scratch, "lookupd");
        stand.nsqd.restart_with(&["--lookupd-tcp-address", &lookupd.tcp]);
        let start = |n| servers::listed_nsqd(&stand.scratch, &format!("source{n}"), &lookupd);
        let others = (1..nsqds).map(start).collect();
        let topics = Vec::from_iter((0..topics).map(|n| format!("in{n}")));
        let settings = format!(
            "lookupd: ['{}']}}\nsource: {{order: {order}, topics: {topics:?}",
            lookupd.http
        );
        stand.with(format).reconfigure("}\nsource: {topics: [in]", &format!(", {settings}"));
        let sources = Self { stand, others, _lookupd: lookupd, topics };
        sources.all().for_each(|(nsqd, topic)| nsqd.create(topic, CHANNEL));
        sources
    }

    fn nsqds(&self) -> impl Iterator<Item = &Server> {
        [&self.stand.nsqd].into_iter().chain(&self.others)
    }

    fn all(&self) -> impl Iterator<Item = (&Server, &String)> {
        self.nsqds().flat_map(|nsqd| self.topics.iter().map(move |topic| (nsqd, topic)))
    }

    fn member(&self, handler: &str) -> Process {
        let member = self.stand.start_member(&[("TYPE", handler)]);
        self.stand.wait_for_shards();
        member
    }

    /// Single messages at random times to any of the first `busy` sources. Returns the p99 of
    /// their way to the handler in milliseconds, and the member's percentage of a core.
    fn under_light_load(&self, busy: usize) -> [f64; 2] {
        let mut member = self.member("stdout");
        let readers = |nsqd: &Server| nsqd.total("in", "client_count") as usize;
        wait_until("the readers", || self.nsqds().all(|it| readers(it) == self.topics.len()));
        let_pass(4.0);
        let mut wires =
            Vec::from_iter(self.all().take(busy).map(|(it, topic)| Wire::to(&it.tcp, topic)));
        let (cpu_before, started) = (member.cpu_seconds(), unix_nanos());
        let producer = thread::spawn(move || {
            let (mut rng, mut due) = (fastrand::Rng::with_seed(1), started as f64 / 1e9);
            for n in 0..RATE * SECONDS {
                due -= (1.0 - rng.f64()).ln() / RATE as f64;
                let_pass((due - unix_nanos() as f64 / 1e9).max(0.0));
                let body = format!(r#"{{"ID":{n},"at":{},"pad":"{:x<155}"}}"#, unix_nanos(), "");
                wires[rng.usize(..busy)].bodies.push(body);
                Wire::publish_all(&mut wires);
            }
        });
        let delay = |line: std::io::Result<String>| {
            let delivery: Value = serde_json::from_str(&line.unwrap()).unwrap();
            let body: Value = serde_json::from_str(delivery["body"].as_str().unwrap()).unwrap();
            (unix_nanos() - body["at"].as_u64().unwrap()) as f64 / 1e6
        };
        let lines = BufReader::new(member.child.stdout.take().unwrap()).lines();
        let p99 = quantile(lines.take(RATE * SECONDS).map(delay), 0.99);
        producer.join().unwrap();
        let seconds = (unix_nanos() - started) as f64 / 1e9;
        [p99, (member.cpu_seconds() - cpu_before) / seconds * 100.0]
    }

    /// On the first `busy` sources. Returns the rate from the member's start until it has handled the
    /// last message, and its peak memory.
    fn on_backlog(&self, busy: usize) -> [f64; 2] {
        let sources = self.all().take(busy).map(|(it, topic)| (it.tcp.clone(), topic.clone()));
        Producer::scattered(&Vec::from_iter(sources), 0..BACKLOG, 1 << 30, |n| n % KEYS).finish();
        let (started, member) = (Instant::now(), self.member("discard"));
        // `wait_until` looks too seldom for a timing.
        while metric(&self.stand.admin, "handled_messages_total") < BACKLOG as f64 {
            assert!(started.elapsed() < PATIENCE, "the backlog has stopped moving");
            let_pass(0.02);
        }
        [BACKLOG as f64 / started.elapsed().as_secs_f64(), member.memory("VmHWM")]
    }
}

/// Alternates between the orders, and gives each one's medians.
fn compare<const N: usize>(rounds: usize, run: impl Fn(&str) -> [f64; N]) -> [[f64; N]; 2] {
    let rounds = Vec::from_iter((0..rounds).map(|_| ORDERS.map(&run)));
    [0, 1].map(|order| std::array::from_fn(|n| median(rounds.iter().map(|it| it[order][n]))))
}

fn latency_rows(
    subject: &str,
    [[p99, cpu], [p99_without, cpu_without]]: [[f64; 2]; 2],
    targets: [Target; 2],
) {
    row(&format!("{subject}: p99, ms"), p99, Some(p99_without), Target::None);
    row(&format!("{subject}: added p99, ms"), p99 - p99_without, None, targets[0]);
    row(&format!("{subject}: % of a core"), cpu, None, targets[1]);
    row(&format!("{subject}: % of a core with `connection`"), cpu_without, None, Target::None);
}

pub fn latency() {
    for (nsqds, topics, target) in [(3, 2, Target::AtMost(10.0)), (1, 1, Target::None)] {
        let run = |order: &str| {
            Sources::new(nsqds, topics, order, Packed).under_light_load(nsqds * topics)
        };
        let subject = format!("By time, {nsqds} nsqd × {topics} topics at {RATE}/s");
        latency_rows(&subject, compare(3, run), [target, Target::None]);
    }
}

pub fn many_sources() {
    let run = |order: &str| Sources::new(10, 64, order, Packed).under_light_load(1);
    let subject = format!("By time, 10 nsqd × 64 topics, one at {RATE}/s");
    latency_rows(&subject, compare(3, run), [Target::AtMost(50.0), Target::AtMost(20.0)]);
}

pub fn backlog() {
    for (nsqds, topics, busy, format, target) in [
        (3, 2, 6, Packed, Target::AtLeast(0.8)),
        (3, 2, 6, Plain, Target::AtLeast(0.8)),
        (3, 2, 1, Packed, Target::AtLeast(0.8)),
        (1, 1, 1, Packed, Target::None),
    ] {
        let run = |order: &str| Sources::new(nsqds, topics, order, format).on_backlog(busy);
        let [[rate, memory], [rate_without, memory_without]] = compare(3, run);
        let subject =
            format!("By time, {nsqds} nsqd × {topics} topics, a backlog on {busy}, {format}");
        row(&format!("{subject}: messages/s"), rate, Some(rate_without), target);
        row(&format!("{subject}: peak memory, MiB"), memory, Some(memory_without), Target::None);
    }
}
