//! A producer's connection that sends each batch at once. tokio-nsq's waits for a timer, and so
//! could not publish to two nsqds within a fraction of a millisecond.

use std::io::{Read, Write};
use std::net::TcpStream;

use super::DEADLINE;

pub struct Wire {
    stream: TcpStream,
    topic: String,
    /// For the next `MPUB`.
    pub bodies: Vec<String>,
}

impl Wire {
    pub fn to(nsqd: &str, topic: &str) -> Self {
        let stream = TcpStream::connect(nsqd).unwrap();
        stream.set_nodelay(true).unwrap();
        stream.set_read_timeout(Some(DEADLINE)).unwrap();
        let mut wire = Self { stream, topic: topic.to_owned(), bodies: Vec::new() };
        wire.send("  V2IDENTIFY", br#"{"heartbeat_interval": -1}"#);
        wire.await_ok();
        wire
    }

    /// Returns once each nsqd has confirmed its part.
    pub fn publish_all(wires: &mut [Self]) {
        let mut used = Vec::from_iter(wires.iter_mut().filter(|wire| !wire.bodies.is_empty()));
        for wire in &mut used {
            let mut batch = (wire.bodies.len() as u32).to_be_bytes().to_vec();
            wire.bodies.drain(..).for_each(|body| batch.extend(with_length(body.as_bytes())));
            wire.send(&format!("MPUB {}", wire.topic), &batch);
        }
        used.into_iter().for_each(Self::await_ok);
    }

    fn send(&mut self, command: &str, body: &[u8]) {
        self.stream.write_all(&[command.as_bytes(), b"\n", &with_length(body)].concat()).unwrap();
    }

    fn await_ok(&mut self) {
        let mut frame = [0; 10];
        self.stream.read_exact(&mut frame).expect("the source confirms a publish");
        assert_eq!(frame[..], with_length(b"\0\0\0\0OK"));
    }
}

fn with_length(bytes: &[u8]) -> Vec<u8> {
    [&(bytes.len() as u32).to_be_bytes(), bytes].concat()
}
