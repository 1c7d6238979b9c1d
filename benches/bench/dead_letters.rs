//! What listing many dead letters costs a serving member.

use std::time::Instant;

use crate::stand::{DEFAULT_QUEUE, Stand};
use crate::support::letters::{list_at, store};
use crate::support::servers;
use crate::{Target, row};

const COUNT: u64 = 500_000;
const NSQDS: u64 = 4;

pub fn listing() {
    let stand = Stand::new(DEFAULT_QUEUE);
    let start = |n| servers::nsqd(&stand.scratch, &format!("nsqd{n}"), &[]);
    let more = Vec::from_iter((1..NSQDS).map(start));
    let nsqds = Vec::from_iter([&stand.nsqd].into_iter().chain(&more));
    let homes = Vec::from_iter(nsqds.iter().map(|nsqd| nsqd.as_yaml()));
    stand.reconfigure(&homes[0], &homes.join(", "));
    for (first, nsqd) in (0..COUNT).step_by((COUNT / NSQDS) as usize).zip(nsqds) {
        store(nsqd, first..first + COUNT / NSQDS, 2000);
    }
    let member = stand.member(&[]);
    row("Peak memory before listing dead letters, MiB", member.memory("VmHWM"), None, Target::None);
    for which in ["first", "second"] {
        let started = Instant::now();
        let (_, answer) = list_at(&stand.admin);
        let seconds = started.elapsed().as_secs_f64();
        assert!(answer["total"] == COUNT && answer["failures"][0].is_null(), "{answer}");
        assert!((0..100).all(|n| answer["letters"][n]["why"] == format!("reason {n}")));
        let measure = format!("The {which} listing of 500,000 of 2 KB on four nsqd, s");
        row(&measure, seconds, None, Target::None);
    }
    row("Peak memory after both, MiB", member.memory("VmHWM"), None, Target::AtMost(128.0));
}
