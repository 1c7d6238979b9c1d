//! A producer's connection that sends each batch at once. tokio-nsq's waits for a timer, and so
//! could not publish to two nsqds within a fraction of a millisecond.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::time::Duration;

use super::DEADLINE;

pub struct Wire<T = String> {
    stream: TcpStream,
    topic: String,
    /// For the next `MPUB`.
    pub bodies: Vec<T>,
}

impl<T: AsRef<[u8]>> Wire<T> {
    pub fn to(nsqd: &str, topic: &str) -> Self {
        let mut stream = connect(nsqd, DEADLINE);
        send(&mut stream, "IDENTIFY", r#"{"heartbeat_interval": -1}"#);
        let mut wire = Self { stream, topic: topic.to_owned(), bodies: Vec::new() };
        wire.await_ok();
        wire
    }

    /// Returns once each nsqd has confirmed its part.
    pub fn publish_all(wires: &mut [Self]) {
        let mut used = Vec::from_iter(wires.iter_mut().filter(|wire| !wire.bodies.is_empty()));
        for Self { stream, topic, bodies } in &mut used {
            send_batch(stream, topic, bodies.drain(..));
        }
        used.into_iter().for_each(Self::await_ok);
    }

    fn await_ok(&mut self) {
        let mut frame = [0; 10];
        self.stream.read_exact(&mut frame).expect("the source confirms a publish");
        assert_eq!(frame[..], sized(b"\0\0\0\0OK"));
    }
}

pub fn connect(address: &str, read_timeout: Duration) -> TcpStream {
    let mut nsqd = TcpStream::connect(address).unwrap();
    nsqd.set_nodelay(true).unwrap();
    nsqd.set_read_timeout(Some(read_timeout)).unwrap();
    nsqd.write_all(b"  V2").unwrap();
    nsqd
}

pub fn send(nsqd: &mut TcpStream, command: &str, body: impl AsRef<[u8]>) {
    nsqd.write_all(&[command.as_bytes(), b"\n", &sized(body.as_ref())].concat()).unwrap();
}

/// As one `MPUB`.
pub fn send_batch(nsqd: &mut TcpStream, topic: &str, bodies: impl Iterator<Item: AsRef<[u8]>>) {
    let bodies = Vec::from_iter(bodies.map(|it| sized(it.as_ref())));
    let batch = [&(bodies.len() as u32).to_be_bytes()[..], &bodies.concat()].concat();
    send(nsqd, &format!("MPUB {topic}"), batch);
}

fn sized(body: &[u8]) -> Vec<u8> {
    [&(body.len() as u32).to_be_bytes(), body].concat()
}
