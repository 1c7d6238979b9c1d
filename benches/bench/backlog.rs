//! Backlogs that have spilled, on nsqd's default flags.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Instant;

use nsqshard::{Config, Delivery, Member};

use crate::stand::Format::{self, Packed, Plain};
use crate::stand::{CHANNEL, DEFAULT_QUEUE, KEYS, PATIENCE, Stand, body};
use crate::support::metrics::metric;
use crate::support::process::free_address;
use crate::support::{let_pass, wait_until, wait_up_to};
use crate::{Target, row, wire};

/// With this as its first argument, the benchmark's own program is a member that checks the order.
pub const CHECKER: &str = "--checker";
const LIVE_RATE: u64 = 5000;

/// Ends the process at the first message that does not follow the last of its key.
pub fn checker(config: &str) {
    let next: Arc<[AtomicU64]> = (0..KEYS).map(|_| AtomicU64::new(0)).collect();
    let check = move |delivery: Delivery| {
        let (_, rest) = str::from_utf8(delivery.body()).unwrap().split_once(r#""seq":"#).unwrap();
        let seq: u64 = rest[..rest.find(',').unwrap()].parse().unwrap();
        let key: usize = delivery.key().trim_start_matches("key-").parse().unwrap();
        if next[key].fetch_add(1, Relaxed) != seq {
            eprintln!("message {seq} of key {key} is out of order");
            std::process::exit(1);
        }
        async { Ok(()) }
    };
    tracing_subscriber::fmt().with_writer(std::io::stderr).with_ansi(false).init();
    let member = Member::new(Config::load(config).unwrap()).handler(check);
    tokio::runtime::Runtime::new().unwrap().block_on(member.run()).unwrap();
}

struct ColdStart {
    seconds: f64,
    until_first: f64,
    peak_mib: f64,
    nsqd_peak_mib: f64,
}

/// From the start of the member, or with `None` of the peer, until it has passed on as many as were waiting.
fn cold_start(count: u64, format: Option<Format>) -> ColdStart {
    let mut stand = Stand::new(DEFAULT_QUEUE);
    let is_ours = format.map(|it| stand.with(it)).is_some();
    stand.fill(count, 200);
    stand.nsqd.order(&format!("/channel/unpause?topic=in&channel={CHANNEL}"));
    let _producer = stand.keep_publishing(count, LIVE_RATE);
    let started = Instant::now();
    let mut process = if is_ours { stand.own_program(CHECKER, &[]) } else { stand.peer() };
    let mut until_first = None;
    wait_up_to(PATIENCE, "the backlog", || {
        for process in [&mut process, &mut stand.nsqd.process] {
            assert!(process.is_running(), "{}", process.log());
        }
        let done = match is_ours {
            true => metric(&stand.admin, "handled_messages_total") as u64,
            false => stand.nsqd.total("out", "message_count"),
        };
        until_first = until_first.or((done > 0).then(|| started.elapsed().as_secs_f64()));
        (done >= count).then_some(())
    });
    let seconds = started.elapsed().as_secs_f64();
    ColdStart {
        seconds,
        until_first: until_first.unwrap(),
        peak_mib: process.memory("VmHWM"),
        nsqd_peak_mib: stand.nsqd.process.memory("VmHWM"),
    }
}

pub fn cold_starts() {
    let peer = cold_start(2_000_000, None);
    for (format, target) in [(Packed, 0.5), (Plain, 1.0)] {
        let ours = cold_start(2_000_000, Some(format));
        let measure =
            format!("Cold start on 2,000,000, {format}, two hops in order against one in none, s");
        row(&measure, ours.seconds, Some(peer.seconds), Target::AtMost(target));
        row("Wait for the first message in that start, s", ours.until_first, None, Target::None);
        row("Peak memory in that start, MiB", ours.peak_mib, Some(peer.peak_mib), Target::None);
        let large = cold_start(10_000_000, Some(format));
        let measure = format!("Cold start on 10,000,000, {format}, against that on 2,000,000, s");
        row(&measure, large.seconds, Some(ours.seconds), Target::AtMost(6.0));
        row("Peak memory in that start, MiB", large.peak_mib, None, Target::AtMost(256.0));
        row(
            "nsqd's peak memory in that start, MiB",
            large.nsqd_peak_mib,
            None,
            Target::AtMost(512.0),
        );
    }
}

/// Bursts fill every pack, and stay below what would make the source spill.
pub fn handler_down() {
    const COUNT: u64 = 10_000_000;
    const BURST: u64 = 5000;
    let stand = Stand::new(DEFAULT_QUEUE);
    let url = format!("http://{}/", free_address());
    let member = stand.with(Packed).member(&[("TYPE", "http"), ("URL", &url)]);
    let mut nsqd = wire::connect(&stand.nsqd.tcp);
    for from in (0..COUNT).step_by(BURST as usize) {
        wire::publish_all(&mut nsqd, (from..from + BURST).map(body));
        wait_until("the burst", || stand.nsqd.backlog("in") == 0);
    }
    wait_until("the last burst", || metric(&stand.admin, "routed_messages_total") == COUNT as f64);
    let subject = "10,000,000 waiting on 6 packed shards";
    let peak = stand.nsqd.process.memory("VmHWM");
    row(&format!("{subject}: nsqd's peak memory, MiB"), peak, None, Target::AtMost(512.0));
    row(&format!("{subject}: the member's, MiB"), member.memory("VmHWM"), None, Target::None);
    let shown = metric(&stand.admin, "shard_backlog_messages");
    row(&format!("{subject}: the backlog shown"), shown, Some(COUNT as f64), Target::AtLeast(0.95));
}

pub fn racing_producers() {
    [6, 128].into_iter().for_each(race_to);
}

fn race_to(shards: usize) {
    let stand = Stand::new(DEFAULT_QUEUE);
    stand.reconfigure("count: 6", &format!("count: {shards}"));
    let member = stand.member(&[("TYPE", "discard")]);
    wait_until("the shards", || metric(&stand.admin, "shards_owned") == shards as f64);
    let producers = [0; 8].map(|_| stand.keep_publishing(0, 2500));
    let_pass(30.0);
    let count = |name| metric(&stand.admin, name);
    assert!(count("handled_messages_total") > 0.95 * 30.0 * 20_000.0);
    let subject = format!("Eight producers at 20,000/s for 30 s, {shards} shards");
    row(
        &format!("{subject}: gathers"),
        count("recovery_duration_seconds_count"),
        None,
        Target::AtMost(0.0),
    );
    row(&format!("{subject}: % of a core"), member.cpu_seconds() / 0.3, None, Target::None);
    let delay = count("handle_latency_seconds_sum") / count("handle_latency_seconds_count");
    row(&format!("{subject}: mean wait on the shard, ms"), delay * 1e3, None, Target::None);
    drop(producers);
}

pub fn large_bodies() {
    const COUNT: u64 = 2048;
    let stand = Stand::new(DEFAULT_QUEUE);
    stand.reconfigure("count: 6", "count: 128");
    // Nobody reads its output, so this owner only holds messages.
    let owner = stand.member(&[("TYPE", "stdout")]);
    wait_until("the shards", || metric(&stand.admin, "shards_owned") == 128.0);
    stand.load(&[&format!("--count={COUNT}"), "--size=1MiB"]);
    wait_until("the backlog to be routed", || stand.nsqd.backlog("in") == 0);
    drop(owner);
    let successor = stand.member(&[("TYPE", "discard")]);
    let started = Instant::now();
    wait_up_to(PATIENCE, "the backlog", || (stand.nsqd.backlog("test.shard.") == 0).then_some(()));
    assert_eq!(metric(&stand.admin, "unproved_messages_total"), 0.0);
    let subject = "Taking over 2 GiB of 1 MiB bodies on 128 shards";
    row(&format!("{subject}, s"), started.elapsed().as_secs_f64(), None, Target::None);
    row(
        &format!("{subject}: peak memory, MiB"),
        successor.memory("VmHWM"),
        None,
        Target::AtMost(640.0),
    );
}
