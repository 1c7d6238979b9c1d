//! What more shards, members and sources cost.

use std::time::Instant;

use crate::stand::Format::{self, Packed, Plain};
use crate::stand::{CHANNEL, DEFAULT_QUEUE, IN_MEMORY, Stand};
use crate::support::crowd::{Crowd, moved};
use crate::support::metrics::metric;
use crate::support::rig::{Rig, Setup};
use crate::support::servers::{self, Server};
use crate::support::{let_pass, wait_until};
use crate::{Target, median, row};

const SHARDS: usize = 1024;
const MEMBERS: usize = 50;
const BACKLOG: u64 = 300_000;

fn seconds(work: impl FnOnce()) -> f64 {
    let started = Instant::now();
    work();
    started.elapsed().as_secs_f64()
}

pub fn membership() {
    let mut crowd = Crowd::new(SHARDS, 5);
    let start = |crowd: &mut Crowd| (0..MEMBERS).for_each(|n| crowd.start(&format!("m{n}")));
    let (took, writes) = cost(&mut crowd, start);
    let measure = format!("From starting {MEMBERS} members to {SHARDS} shards owned, s");
    row(&measure, took, None, Target::AtMost(10.0));
    row("etcd writes in that start", writes as f64, None, Target::None);

    let leaver = crowd.a_follower();
    one_change(&mut crowd, "joins", |crowd| crowd.start("new"));
    one_change(&mut crowd, "leaves", |crowd| crowd.stop(&leaver));
}

/// The seconds and the etcd writes until the cluster has settled after `change`.
fn cost(crowd: &mut Crowd, change: impl FnOnce(&mut Crowd)) -> (f64, u64) {
    let mut took = 0.0;
    let writes = crowd.writes_of(|crowd| {
        took = seconds(|| {
            change(crowd);
            crowd.settle();
        });
    });
    (took, writes)
}

fn one_change(crowd: &mut Crowd, verb: &str, change: impl FnOnce(&mut Crowd)) {
    let before = crowd.settle();
    let (took, writes) = cost(crowd, change);
    let moved = moved(&before, &crowd.settle()).len();
    let share = Target::AtMost(SHARDS.div_ceil(MEMBERS + 1) as f64);
    row(&format!("One member {verb}: time to settle, s"), took, None, Target::AtMost(5.0));
    row(&format!("One member {verb}: shards moved"), moved as f64, None, share);
    row(&format!("One member {verb}: etcd writes"), writes as f64, None, Target::None);
}

pub fn new_source() {
    let rig = Rig::running(Setup::STEADY, 1);
    let until_read = |n| {
        let source = servers::listed_nsqd(&rig.scratch, &format!("new{n}"), &rig.lookupd);
        seconds(|| {
            source.order("/topic/create?topic=in");
            wait_until("a reader", || source.total("in", "client_count") == 1);
        })
    };
    let longest = (0..5).map(until_read).fold(0.0, f64::max);
    row("Longest wait until a new source is read, s", longest, None, Target::AtMost(5.0));
}

/// The rate and the peak memory of the router, or with `None` of the peer.
///
/// The home is an nsqd of its own, since nsqd gives every topic and channel a whole memory queue,
/// and the source's size for a thousand shards would measure its garbage collector.
fn route(shards: Option<(usize, Format)>) -> (f64, f64) {
    let mut stand = Stand::new(IN_MEMORY);
    let lookupd = servers::lookupd(&stand.scratch, "lookupd");
    let queue = |size| format!("--mem-queue-size={size}");
    let flags = [&queue(IN_MEMORY), "--lookupd-tcp-address", &lookupd.tcp];
    let first = std::mem::replace(&mut stand.nsqd, servers::nsqd(&stand.scratch, "source", &flags));
    stand.nsqd.create("in", CHANNEL);
    let count = shards.map_or(1, |(count, _)| count);
    let home = servers::home_of(&stand.scratch, count, &[&queue(3 * BACKLOG as usize / count)]);
    let homes = format!("{}], lookupd: ['{}'", home.as_yaml(), lookupd.http);
    stand.reconfigure(&first.as_yaml(), &homes);
    stand.reconfigure("count: 6", &format!("count: {count}"));
    drop(first);

    let to_home = ["--destination-nsqd-tcp-address", &home.tcp, "--destination-topic=test.shard.0"];
    let process = match shards {
        Some((_, format)) => stand.with(format).router(),
        None => stand.tool("nsq_to_nsq", &to_home),
    };
    stand.fill(BACKLOG, 200);
    (stand.time(BACKLOG, || BACKLOG - stand.nsqd.backlog("in")), process.memory("VmHWM"))
}

pub fn routing() {
    let ours = [6, 64, SHARDS].into_iter().flat_map(|it| [(it, Packed), (it, Plain)]);
    let contestants = Vec::from_iter([None].into_iter().chain(ours.map(Some)));
    let rounds = [(); 3].map(|()| Vec::from_iter(contestants.iter().copied().map(route)));
    let rate = |n: usize| median(rounds.iter().map(|round| round[n].0));
    let memory = |n: usize| median(rounds.iter().map(|round| round[n].1));
    for (n, (shards, format)) in (1..).zip(contestants.into_iter().flatten()) {
        row(
            &format!("Routing to {shards} shards, {format}, messages/s"),
            rate(n),
            Some(rate(0)),
            Target::None,
        );
        let measure = format!("Router peak memory at {shards} shards, {format}, MiB");
        row(&measure, memory(n), Some(memory(0)), Target::None);
    }
}

/// Ten homes each have every source topic, and one topic on the first has a backlog.
pub fn one_busy_source() {
    const COUNT: u64 = 150_000;
    let rate = |topics: usize| {
        let stand = Stand::new(200_000);
        let start = |n| servers::nsqd(&stand.scratch, &format!("quiet{n}"), &[]);
        let others = Vec::from_iter((1..10).map(start));
        let homes = String::from_iter(others.iter().map(|it| format!(", {}", it.as_yaml())));
        stand.reconfigure("]}\nsource", &format!("{homes}]}}\nsource"));
        let quiet = String::from_iter((1..topics).map(|n| format!(", quiet{n}")));
        stand.reconfigure("topics: [in", &format!("topics: [in{quiet}"));
        let _router = stand.with(Packed).router();
        let is_read = |it: &Server| it.total("quiet", "client_count") == topics as u64 - 1;
        wait_until("the readers", || others.iter().all(is_read));
        stand.fill(COUNT, 200);
        stand.time(COUNT, || COUNT - stand.nsqd.backlog("in"))
    };
    let measure = "One busy source of 640, beside one of 10, messages/s";
    row(measure, median([64; 3].map(rate)), Some(median([1; 3].map(rate))), Target::None);
}

pub fn idle() {
    let mut stand = Stand::new(DEFAULT_QUEUE);
    let first = std::mem::replace(&mut stand.nsqd, servers::home_of(&stand.scratch, SHARDS, &[]));
    stand.reconfigure(&first.as_yaml(), &stand.nsqd.as_yaml());
    stand.reconfigure("count: 6", &format!("count: {SHARDS}"));
    let member = stand.member(&[("TYPE", "discard")]);
    wait_until("the shards", || metric(&stand.admin, "shards_owned") == SHARDS as f64);
    let_pass(2.0);
    let before = member.cpu_seconds();
    let_pass(10.0);
    let subject = format!("Idle member that owns {SHARDS} shards");
    let percent = (member.cpu_seconds() - before) * 10.0;
    row(&format!("{subject}, % of a core"), percent, None, Target::None);
    row(&format!("{subject}, peak memory, MiB"), member.memory("VmHWM"), None, Target::None);
    row(&format!("{subject}, open files"), member.open_files() as f64, None, Target::None);
}
