//! The few bytes of NSQ's protocol that the benchmark speaks itself.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpStream;
use std::thread::{self, JoinHandle};

use crate::stand::{CHANNEL, PATIENCE};
use crate::support::wire::{self, send, send_batch};

pub fn connect(address: &str) -> TcpStream {
    wire::connect(address, PATIENCE)
}

/// To the source, as one command. Returns once nsqd has confirmed it.
pub fn publish_all(nsqd: &mut TcpStream, bodies: impl Iterator<Item = String>) {
    send_batch(nsqd, "in", bodies);
    let mut frame = Vec::new();
    while !frame.ends_with(b"OK") {
        read_frame(nsqd, &mut frame, &mut Vec::new());
    }
}

/// Reads one frame, and adds its answer to `answers`. Returns the body if it is a message.
fn read_frame<'a>(
    nsqd: &mut impl Read,
    frame: &'a mut Vec<u8>,
    answers: &mut Vec<u8>,
) -> Option<&'a [u8]> {
    let mut size = [0; 4];
    nsqd.read_exact(&mut size).unwrap();
    frame.resize(u32::from_be_bytes(size) as usize, 0);
    nsqd.read_exact(frame).unwrap();
    let is_message = frame[3] == 2;
    let answer: &[&[u8]] = if is_message { &[b"FIN ", &frame[14..30], b"\n"] } else { &[b"NOP\n"] };
    answer.iter().for_each(|part| answers.extend_from_slice(part));
    is_message.then(|| &frame[30..])
}

/// The peer's output, read with nsqd's buffer off, so that only the peer's own hop is timed.
pub fn unbuffered_consumer(address: &str) -> impl Iterator<Item = Vec<u8>> + use<> {
    let (mut nsqd, mut frame) = (connect(address), Vec::new());
    send(&mut nsqd, "IDENTIFY", r#"{"output_buffer_size":-1}"#);
    nsqd.write_all(b"SUB out workers\nRDY 2500\n").unwrap();
    let next_frame = move || {
        let mut answer = Vec::new();
        let body = read_frame(&mut nsqd, &mut frame, &mut answer).map(<[u8]>::to_vec);
        nsqd.write_all(&answer).unwrap();
        body
    };
    std::iter::repeat_with(next_frame).flatten()
}

/// Reads and finishes `count` messages of the source, and does nothing else: the limit for a router.
pub fn read_and_finish(address: &str, count: u64) -> JoinHandle<()> {
    let mut nsqd = connect(address);
    send(&mut nsqd, "IDENTIFY", r#"{"output_buffer_size":65536}"#);
    nsqd.write_all(format!("SUB in {CHANNEL}\nRDY 2500\n").as_bytes()).unwrap();
    thread::spawn(move || {
        let mut input = BufReader::with_capacity(256 << 10, &nsqd);
        let (mut frame, mut answers, mut left) = (Vec::new(), Vec::new(), count);
        while left > 0 {
            let buffered = input.fill_buf().unwrap().len();
            let mut read = 0;
            // What one read of the socket has brought is finished in one write.
            while read < buffered {
                left -= u64::from(read_frame(&mut input, &mut frame, &mut answers).is_some());
                read += 4 + frame.len();
            }
            (&nsqd).write_all(&answers).unwrap();
            answers.clear();
        }
    })
}
