//! How long messages wait during a reshard. The history checker judges the run.

use crate::support::rig::{Rig, Setup};
use crate::support::{let_pass, unix_nanos};
use crate::{Target, row};

const RATE: u64 = 5000;

pub fn pauses() {
    let mut rig = Rig::running(Setup { shards: 4, ..Setup::STEADY }, 3);
    rig.produce(RATE);
    let_pass(2.0);
    let spans = [7, 3, 64].map(|to| {
        let (from, began) = (rig.setup.shards, unix_nanos() - 100_000_000);
        rig.reshard(to, &[]);
        let_pass(2.0);
        (from, to, began..unix_nanos())
    });
    let calls = rig.verify();
    for (from, to, span) in spans {
        let meanwhile = calls.iter().filter(|call| span.contains(&call.published));
        let longest = meanwhile.map(|call| call.start - call.published).max().unwrap();
        let measure = format!("Longest delay, {from} to {to} shards at {RATE} messages/s, s");
        row(&measure, longest as f64 / 1e9, None, Target::AtMost(1.0));
    }
}
