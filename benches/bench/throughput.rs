//! Rate, CPU and memory on a backlog.

use self::Contestant::*;
use crate::stand::Format::{self, Packed, Plain};
use crate::stand::{IN_MEMORY, Stand};
use crate::support::metrics::metric;
use crate::{Target, median, row, wire};

#[derive(Clone, Copy, PartialEq)]
enum Contestant {
    Peer,
    /// Only reads and finishes.
    Limit,
    Router(Format),
    RouterAndHandler(Format),
}

#[derive(Clone, Copy)]
struct Backlog {
    count: u64,
    size: usize,
    mem_queue_size: usize,
}

const STANDARD: Backlog = Backlog { count: 500_000, size: 200, mem_queue_size: IN_MEMORY };

#[derive(Default)]
struct Run {
    rate: f64,
    cpu_micros: f64,
    peak_mib: f64,
}

fn run(contestant: Contestant, Backlog { count, size, mem_queue_size }: Backlog) -> Run {
    let stand = Stand::new(mem_queue_size);
    let unread = || count - stand.nsqd.backlog("in");
    let process = match contestant {
        Peer => stand.peer(),
        Limit => {
            stand.fill(count, size);
            let reader = wire::read_and_finish(&stand.nsqd.tcp, count);
            let rate = stand.time(count, unread);
            reader.join().unwrap();
            return Run { rate, ..Run::default() };
        }
        Router(format) => stand.with(format).router(),
        RouterAndHandler(format) => {
            let member = stand.with(format).member(&[("TYPE", "discard")]);
            stand.wait_for_shards();
            member
        }
    };
    stand.fill(count, size);
    let cpu_before = process.cpu_seconds();
    let rate = stand.time(count, || match contestant {
        RouterAndHandler(_) => metric(&stand.admin, "handled_messages_total") as u64,
        Peer | Limit | Router(_) => unread(),
    });
    let cpu_micros = (process.cpu_seconds() - cpu_before) * 1e6 / count as f64;
    Run { rate, cpu_micros, peak_mib: process.memory("VmHWM") }
}

/// Alternates between the contestants, and gives each one's medians.
fn race<const N: usize>(contestants: [Contestant; N], backlog: Backlog, rounds: usize) -> [Run; N] {
    let rounds: Vec<_> = (0..rounds).map(|_| contestants.map(|it| run(it, backlog))).collect();
    std::array::from_fn(|n| {
        let of = |figure: fn(&Run) -> f64| median(rounds.iter().map(|round| figure(&round[n])));
        Run {
            rate: of(|it| it.rate),
            cpu_micros: of(|it| it.cpu_micros),
            peak_mib: of(|it| it.peak_mib),
        }
    })
}

const EVERYONE: [Contestant; 6] =
    [Peer, Limit, Router(Packed), Router(Plain), RouterAndHandler(Packed), RouterAndHandler(Plain)];

fn rate_row(measure: &str, ours: &Run, beside: &Run, target: Target) {
    row(&format!("{measure}, messages/s"), ours.rate, Some(beside.rate), target);
}

pub fn routing() {
    let [peer, limit, packed, plain, packed_twice, plain_twice] = race(EVERYONE, STANDARD, 5);
    rate_row("Reading and finishing alone: the limit", &limit, &peer, Target::None);
    rate_row("Routing, packed, beside the limit", &packed, &limit, Target::AtLeast(0.85));
    for (format, router, two_hops, [rate, cpu, both]) in [
        (Packed, packed, packed_twice, [6.0, 0.05, 6.5]),
        (Plain, plain, plain_twice, [6.0, 0.1, 3.0]),
    ] {
        rate_row(&format!("Routing, {format}"), &router, &peer, Target::AtLeast(rate));
        let measure = format!("Router CPU, {format}, µs per message");
        row(&measure, router.cpu_micros, Some(peer.cpu_micros), Target::AtMost(cpu));
        let measure = format!("Router peak memory, {format}, MiB");
        row(&measure, router.peak_mib, Some(peer.peak_mib), Target::None);
        let measure = format!("Source to `discard`, {format}, two hops against one");
        rate_row(&measure, &two_hops, &peer, Target::AtLeast(both));
    }
}

pub fn variations() {
    for (name, backlog, target) in [
        ("4 KiB bodies", Backlog { count: 100_000, size: 4096, ..STANDARD }, Target::None),
        (
            "`--mem-queue-size=0`",
            Backlog { count: 300_000, mem_queue_size: 0, ..STANDARD },
            Target::AtLeast(4.0),
        ),
    ] {
        let [peer, limit, packed, plain, packed_twice, plain_twice] = race(EVERYONE, backlog, 3);
        rate_row(&format!("With {name}: the limit"), &limit, &peer, Target::None);
        for (format, router, two_hops, target) in
            [(Packed, packed, packed_twice, target), (Plain, plain, plain_twice, Target::None)]
        {
            rate_row(&format!("With {name}: routing, {format}"), &router, &peer, Target::None);
            rate_row(&format!("With {name}: to `discard`, {format}"), &two_hops, &peer, target);
            let measure = format!("With {name}: router peak memory, {format}, MiB");
            row(&measure, router.peak_mib, None, Target::AtMost(30.0));
        }
    }
}

/// The last backlog fills nsqd's memory queue, so it is gathered.
pub fn memory() {
    for count in [100_000, 800_000, 1_000_000] {
        let [ours] = race([Router(Plain)], Backlog { count, ..STANDARD }, 1);
        row(
            &format!("Router peak memory on a backlog of {count}, MiB"),
            ours.peak_mib,
            None,
            Target::AtMost(30.0),
        );
    }
}
