//! A lightly loaded member: its latency, and its cost when idle.

use std::io::{BufRead, BufReader};
use std::process::Command;
use std::thread;

use serde_json::Value;

use crate::stand::Format::{self, Packed, Plain};
use crate::stand::{DEFAULT_QUEUE, Stand};
use crate::support::process::Process;
use crate::support::wire::send;
use crate::support::{let_pass, unix_nanos};
use crate::wire::{connect, unbuffered_consumer};
use crate::{Target, median, quantile, row};

const SECONDS: usize = 10;

/// The worst of nsqshard's runs stands beside the median of the peer's.
pub fn publish_to_handler() {
    // While the kernel writes out an earlier section's files, every process stalls for 10 to 30 ms.
    assert!(Command::new("sync").status().unwrap().success());
    for (rate, runs) in [(100, 1), (1000, 5)] {
        let run = |_| [peers_p99(rate), our_p99(Packed, rate), our_p99(Plain, rate)];
        let runs = Vec::from_iter((0..runs).map(run));
        let worst = |n: usize| runs.iter().map(|run| run[n]).fold(0.0, f64::max);
        let peer = median(runs.iter().map(|run| run[0]));
        for (n, format, target) in [(1, Packed, 0.05), (2, Plain, 0.1)] {
            let measure = format!("p99 at {rate}/s, {format}, two hops against one, ms");
            row(&measure, worst(n), Some(peer), Target::AtMost(target));
        }
    }
}

fn our_p99(format: Format, rate: usize) -> f64 {
    let stand = Stand::new(DEFAULT_QUEUE);
    let mut member = stand.with(format).member(&[("TYPE", "stdout")]);
    stand.wait_for_shards();
    p99(&stand, rate, printed_bodies(&mut member))
}

/// Of a member with the `stdout` handler.
pub fn printed_bodies(member: &mut Process) -> impl Iterator<Item = Vec<u8>> + use<> {
    let body = |line: String| {
        serde_json::from_str::<Value>(&line).unwrap()["body"].as_str().unwrap().into()
    };
    BufReader::new(member.child.stdout.take().unwrap()).lines().map(move |line| body(line.unwrap()))
}

pub fn timed_body(n: usize) -> String {
    format!(r#"{{"ID":{n},"at":{},"pad":"{:x<155}"}}"#, unix_nanos(), "")
}

/// Since a [`timed_body`] was made, in milliseconds.
pub fn delay(body: Vec<u8>) -> f64 {
    let made = serde_json::from_slice::<Value>(&body).unwrap()["at"].as_u64().unwrap();
    (unix_nanos() - made) as f64 / 1e6
}

fn peers_p99(rate: usize) -> f64 {
    let stand = Stand::new(DEFAULT_QUEUE);
    let _peer = stand.peer();
    p99(&stand, rate, unbuffered_consumer(&stand.nsqd.tcp))
}

/// Publishes single messages at random times, and times their arrival in milliseconds.
fn p99(stand: &Stand, rate: usize, arrivals: impl Iterator<Item = Vec<u8>>) -> f64 {
    let mut nsqd = connect(&stand.nsqd.tcp);
    let producer = thread::spawn(move || {
        let mut rng = fastrand::Rng::with_seed(1);
        for n in 0..rate * SECONDS {
            let_pass(-(1.0 - rng.f64()).ln() / rate as f64);
            send(&mut nsqd, "PUB in", timed_body(n));
        }
        nsqd
    });
    let p99 = quantile(arrivals.take(rate * SECONDS).map(delay), 0.99);
    producer.join().unwrap();
    p99
}

pub fn idle() {
    let stand = Stand::new(DEFAULT_QUEUE);
    let member = stand.member(&[("TYPE", "discard")]);
    stand.wait_for_shards();
    let before = member.cpu_seconds();
    let_pass(SECONDS as f64);
    let percent = (member.cpu_seconds() - before) * 100.0 / SECONDS as f64;
    row(
        "Idle member that leads and owns 6 shards, % of a core",
        percent,
        None,
        Target::AtMost(1.0),
    );
}
