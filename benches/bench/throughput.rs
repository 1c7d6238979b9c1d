//! Rate, CPU and memory on a backlog.

use crate::stand::{IN_MEMORY, Stand};
use crate::support::metrics::metric;
use crate::{Target, median, row};

#[derive(Clone, Copy, PartialEq)]
enum Contestant {
    Peer,
    Router,
    RouterAndHandler,
}

#[derive(Clone, Copy)]
struct Backlog {
    count: u64,
    size: usize,
    mem_queue_size: usize,
}

const STANDARD: Backlog = Backlog { count: 500_000, size: 200, mem_queue_size: IN_MEMORY };

struct Run {
    rate: f64,
    cpu_micros: f64,
    peak_mib: f64,
}

fn run(contestant: Contestant, Backlog { count, size, mem_queue_size }: Backlog) -> Run {
    let stand = Stand::new(mem_queue_size);
    let process = match contestant {
        Contestant::Peer => stand.peer(),
        Contestant::Router => stand.member(&[]),
        Contestant::RouterAndHandler => stand.member(&[("TYPE", "discard")]),
    };
    if contestant == Contestant::RouterAndHandler {
        stand.wait_for_shards();
    }
    stand.fill(count, size);
    let cpu_before = process.cpu_seconds();
    let rate = stand.time(count, || match contestant {
        Contestant::RouterAndHandler => metric(&stand.admin, "handled_messages_total") as u64,
        Contestant::Peer | Contestant::Router => count - stand.nsqd.backlog("in"),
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

pub fn routing() {
    let [ours, peer, two_hops] =
        race([Contestant::Router, Contestant::Peer, Contestant::RouterAndHandler], STANDARD, 3);
    row("Routing, messages/s", ours.rate, Some(peer.rate), Target::AtLeast(6.0));
    row("Router CPU, µs per message", ours.cpu_micros, Some(peer.cpu_micros), Target::AtMost(0.1));
    row("Router peak memory, MiB", ours.peak_mib, Some(peer.peak_mib), Target::None);
    row(
        "Source to `discard`, two hops against one, messages/s",
        two_hops.rate,
        Some(peer.rate),
        Target::AtLeast(3.0),
    );
}

pub fn variations() {
    for (name, backlog) in [
        ("4 KiB bodies", Backlog { count: 100_000, size: 4096, ..STANDARD }),
        ("`--mem-queue-size=0`", Backlog { count: 100_000, mem_queue_size: 0, ..STANDARD }),
    ] {
        let [ours, peer] = race([Contestant::Router, Contestant::Peer], backlog, 1);
        row(&format!("Routing with {name}, messages/s"), ours.rate, Some(peer.rate), Target::None);
        row(
            &format!("Router peak memory with {name}, MiB"),
            ours.peak_mib,
            None,
            Target::AtMost(30.0),
        );
    }
}

/// The last backlog fills nsqd's memory queue, so it is gathered.
pub fn memory() {
    for count in [100_000, 800_000, 1_000_000] {
        let [ours] = race([Contestant::Router], Backlog { count, ..STANDARD }, 1);
        row(
            &format!("Router peak memory on a backlog of {count}, MiB"),
            ours.peak_mib,
            None,
            Target::AtMost(30.0),
        );
    }
}
