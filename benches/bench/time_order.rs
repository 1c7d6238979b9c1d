//! `source.order: time` beside `connection`, with each key's messages on any source.

use std::thread;
use std::time::Instant;

use crate::latency::{delay, printed_bodies, timed_body};
use crate::stand::Format::{self, Packed, Plain};
use crate::stand::{CHANNEL, DEFAULT_QUEUE, IN_MEMORY, KEYS, Stand, middle_rate};
use crate::support::history::Violation;
use crate::support::metrics::metric;
use crate::support::producer::Producer;
use crate::support::rig::{Rig, Setup};
use crate::support::servers::{self, Server};
use crate::support::wire::Wire;
use crate::support::{let_pass, unix_nanos, wait_until};
use crate::{Target, median, quantile, row};

const ORDERS: [&str; 2] = ["time", "connection"];
const RATE: usize = 1000;
const SECONDS: usize = 8;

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

/// Several nsqd, each with every topic. The first is the only home.
struct Sources {
    stand: Stand,
    others: Vec<Server>,
    _lookupd: Server,
    topics: Vec<String>,
}

impl Sources {
    fn new(
        (nsqds, topics): (usize, usize),
        mem_queue_size: usize,
        order: &str,
        format: Format,
    ) -> Self {
        let mut stand = Stand::new(mem_queue_size);
        let lookupd = servers::lookupd(&stand.scratch, "lookupd");
        let flags =
            ["--lookupd-tcp-address", &lookupd.tcp, &format!("--mem-queue-size={mem_queue_size}")];
        stand.nsqd.restart_with(&flags);
        let start = |n| servers::nsqd(&stand.scratch, &format!("source{n}"), &flags);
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

    /// Single messages at random times to any of the first `busy` sources. Returns the p99 of
    /// their way to the handler in milliseconds, and the member's percentage of a core.
    fn under_light_load(&self, busy: usize) -> [f64; 2] {
        let mut member = self.stand.start_member(&[("TYPE", "stdout")]);
        self.stand.wait_for_shards();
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
                wires[rng.usize(..busy)].bodies.push(timed_body(n));
                Wire::publish_all(&mut wires);
            }
        });
        let p99 = quantile(printed_bodies(&mut member).take(RATE * SECONDS).map(delay), 0.99);
        producer.join().unwrap();
        let seconds = (unix_nanos() - started) as f64 / 1e9;
        [p99, (member.cpu_seconds() - cpu_before) / seconds * 100.0]
    }

    /// Publishes a backlog to the first `busy` sources, and then starts a member.
    fn work_off(&self, count: u64, busy: usize) -> BacklogRun {
        let sources = self.all().take(busy).map(|(it, topic)| (it.tcp.clone(), topic.clone()));
        Producer::scattered(&Vec::from_iter(sources), 0..count, 1 << 30, |n| n % KEYS).finish();
        let (started, member) = (Instant::now(), self.stand.start_member(&[("TYPE", "discard")]));
        let middle_rate =
            middle_rate(count, || metric(&self.stand.admin, "handled_messages_total") as u64);
        let whole_rate = count as f64 / started.elapsed().as_secs_f64();
        BacklogRun { middle_rate, whole_rate, peak_mib: member.memory("VmHWM") }
    }
}

struct BacklogRun {
    middle_rate: f64,
    whole_rate: f64,
    peak_mib: f64,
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
            Sources::new((nsqds, topics), DEFAULT_QUEUE, order, Packed)
                .under_light_load(nsqds * topics)
        };
        let subject = format!("By time, {nsqds} nsqd × {topics} topics at {RATE}/s");
        latency_rows(&subject, compare(3, run), [target, Target::None]);
    }
}

pub fn many_sources() {
    let run =
        |order: &str| Sources::new((10, 64), DEFAULT_QUEUE, order, Packed).under_light_load(1);
    let subject = format!("By time, 10 nsqd × 64 topics, one at {RATE}/s");
    latency_rows(&subject, compare(3, run), [Target::AtMost(50.0), Target::AtMost(20.0)]);
}

pub fn backlog_in_memory() {
    for (nsqds, topics, busy, format) in
        [(3, 2, 6, Packed), (3, 2, 6, Plain), (3, 2, 1, Packed), (1, 1, 1, Packed)]
    {
        let run = |order: &str| {
            [Sources::new((nsqds, topics), IN_MEMORY, order, format)
                .work_off(600_000, busy)
                .middle_rate]
        };
        let [[by_time], [by_connection]] = compare(5, run);
        let measure = format!(
            "By time, {nsqds} nsqd × {topics} topics, a backlog on {busy}, {format}, messages/s"
        );
        row(&measure, by_time, Some(by_connection), Target::AtLeast(0.8));
    }
}

pub fn cold_start() {
    for (count, rounds) in [(600_000, 3), (6_000_000, 1)] {
        let run = |order: &str| {
            let run = Sources::new((3, 2), DEFAULT_QUEUE, order, Packed).work_off(count, 6);
            [run.whole_rate, run.peak_mib]
        };
        let [[rate, memory], [rate_without, memory_without]] = compare(rounds, run);
        let subject = format!("By time, 3 nsqd × 2 topics, a cold start on {count}");
        row(&format!("{subject}: messages/s"), rate, Some(rate_without), Target::AtLeast(0.8));
        row(&format!("{subject}: peak memory, MiB"), memory, Some(memory_without), Target::None);
    }
}
