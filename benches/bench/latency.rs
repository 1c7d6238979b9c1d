//! A lightly loaded member: its latency, and its cost when idle.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpStream;
use std::thread;

use serde_json::Value;

use crate::stand::{DEFAULT_QUEUE, Stand};
use crate::support::{DEADLINE, let_pass, unix_nanos};
use crate::{Target, quantile, row};

const SECONDS: usize = 10;

pub fn publish_to_handler() {
    for rate in [100, 1000] {
        let stand = Stand::new(DEFAULT_QUEUE);
        let mut member = stand.member(&[("TYPE", "stdout")]);
        stand.wait_for_shards();
        let body = |line: String| {
            serde_json::from_str::<Value>(&line).unwrap()["body"].as_str().unwrap().into()
        };
        let ours = p99(
            &stand,
            rate,
            BufReader::new(member.child.stdout.take().unwrap())
                .lines()
                .map(|line| body(line.unwrap())),
        );
        drop((member, stand));

        let stand = Stand::new(DEFAULT_QUEUE);
        let _peer = stand.peer();
        let peer = p99(&stand, rate, unbuffered_consumer(&stand.nsqd.tcp));
        row(
            &format!("p99 at {rate}/s, two hops against one, ms"),
            ours,
            Some(peer),
            Target::AtMost(0.1),
        );
    }
}

/// Publishes single messages at random times, and times their arrival in milliseconds.
fn p99(stand: &Stand, rate: usize, arrivals: impl Iterator<Item = Vec<u8>>) -> f64 {
    let mut nsqd = connect(&stand.nsqd.tcp);
    let producer = thread::spawn(move || {
        let mut rng = fastrand::Rng::with_seed(1);
        for n in 0..rate * SECONDS {
            let_pass(-(1.0 - rng.f64()).ln() / rate as f64);
            let body = format!(r#"{{"ID":{n},"at":{},"pad":"{:x<155}"}}"#, unix_nanos(), "");
            send(&mut nsqd, "PUB in", &body);
        }
        nsqd
    });
    let delay = |body: Vec<u8>| {
        (unix_nanos() - serde_json::from_slice::<Value>(&body).unwrap()["at"].as_u64().unwrap())
            as f64
            / 1e6
    };
    let p99 = quantile(arrivals.take(rate * SECONDS).map(delay), 0.99);
    producer.join().unwrap();
    p99
}

/// The peer's output, read with nsqd's buffer off, so that only the peer's own hop is timed.
fn unbuffered_consumer(address: &str) -> impl Iterator<Item = Vec<u8>> {
    let mut nsqd = connect(address);
    send(&mut nsqd, "IDENTIFY", r#"{"output_buffer_size":-1}"#);
    nsqd.write_all(b"SUB out workers\nRDY 2500\n").unwrap();
    let next_frame = move || {
        let mut size = [0; 4];
        nsqd.read_exact(&mut size).unwrap();
        let mut frame = vec![0; u32::from_be_bytes(size) as usize];
        nsqd.read_exact(&mut frame).unwrap();
        (frame[3] == 2).then(|| {
            nsqd.write_all(&[b"FIN ", &frame[14..30], b"\n"].concat()).unwrap();
            frame.split_off(30)
        })
    };
    std::iter::repeat_with(next_frame).flatten()
}

fn connect(address: &str) -> TcpStream {
    let mut nsqd = TcpStream::connect(address).unwrap();
    nsqd.set_nodelay(true).unwrap();
    nsqd.set_read_timeout(Some(DEADLINE)).unwrap();
    nsqd.write_all(b"  V2").unwrap();
    nsqd
}

fn send(nsqd: &mut TcpStream, command: &str, body: &str) {
    let size = (body.len() as u32).to_be_bytes();
    nsqd.write_all(&[command.as_bytes(), b"\n", &size, body.as_bytes()].concat()).unwrap();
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
