//! nsqd's wire format. Decoding is zero-copy: a body is a slice of the read buffer.

use std::fmt;
use std::sync::Arc;

use bytes::{Buf, BufMut, Bytes, BytesMut};

use crate::records::pack::{Origin, Packer, Source};

pub const MAGIC: &[u8] = b"  V2";

/// Far above nsqd's default of 1 MiB. It is below the size that the bytes `HTTP` decode to, so a
/// wrong port is noticed.
const MAX_FRAME: usize = 512 << 20;
const MESSAGE_HEADER: usize = 8 + 2 + 16;
/// An ID is a tick of about a millisecond, 10 bits for the node, and 12 for a counter.
pub const TICK_SHIFT: u32 = 22;
pub const IDS_PER_TICK: u64 = 1 << 12;

/// Sixteen hex digits, kept as a number that sorts as they do. IDs rise within one topic.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct MessageId(u128);

impl MessageId {
    /// Below every ID that nsqd gives out.
    pub const NONE: Self = Self(u128::from_be_bytes([b'0'; 16]));

    pub fn digits(self) -> [u8; 16] {
        self.0.to_be_bytes()
    }

    /// nsqd numbers up to 4,096 messages in each tick of its clock, from 0. So two IDs of a topic
    /// have fewer messages between them than the difference of their positions.
    pub fn position(self) -> u64 {
        let number = self.number();
        (number >> TICK_SHIFT) * IDS_PER_TICK + number % IDS_PER_TICK
    }

    /// Eight digits at a time, since it runs several times for each message.
    pub fn number(self) -> u64 {
        const ONES: u64 = u64::from_be_bytes([1; 8]);
        let half = |digits: u64| {
            // Only a letter has bit 6 set, and its low bits are 9 less than its value.
            let values = ((digits & (0x0f * ONES)) + 9 * (digits >> 6 & ONES)) & (0x0f * ONES);
            let bytes = (values | values >> 4) & 0x00ff_00ff_00ff_00ff;
            let pairs = (bytes | bytes >> 8) & 0x0000_ffff_0000_ffff;
            (pairs | pairs >> 16) & 0xffff_ffff
        };
        half((self.0 >> 64) as u64) << 32 | half(self.0 as u64)
    }

    /// In lower case, as nsqd writes it.
    pub fn from_number(number: u64) -> Self {
        let digit = |at: usize| b"0123456789abcdef"[(number >> (60 - 4 * at)) as usize % 16];
        std::array::from_fn::<_, 16, _>(digit).into()
    }
}

impl From<[u8; 16]> for MessageId {
    fn from(digits: [u8; 16]) -> Self {
        Self(u128::from_be_bytes(digits))
    }
}

impl fmt::Display for MessageId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&String::from_utf8_lossy(&self.0.to_be_bytes()))
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Message {
    pub id: MessageId,
    /// When nsqd received it, in Unix nanoseconds.
    pub timestamp: i64,
    pub body: Bytes,
    /// Known if it has come out of a pack. Inline, it would make every message half as large again.
    pub source: Option<Arc<Source>>,
}

impl Message {
    pub fn new(id: MessageId, timestamp: i64, body: impl Into<Bytes>) -> Self {
        Self { id, timestamp, body: body.into(), source: None }
    }

    /// Its source, as a message of `origin` that a producer has published.
    pub fn as_source(&self, origin: &Arc<Origin>) -> Source {
        Source::new(origin, self.id.digits(), self.timestamp)
    }

    /// The topic that it was published to, if it has a source.
    pub fn topic(&self) -> Option<&str> {
        self.source.as_ref().map(|it| it.origin.topic.as_str())
    }

    pub fn pack_into(&self, packer: &mut Packer) {
        packer.push(self.id.digits(), self.timestamp, &self.body, self.source.as_deref());
    }
}

impl AsRef<[u8]> for Message {
    fn as_ref(&self) -> &[u8] {
        &self.body
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Frame {
    Message(Message),
    Heartbeat,
    Response(Bytes),
    /// A `FIN` or `TOUCH` named a message that had timed out. The connection stays open.
    NotInFlight(MessageId),
    /// The same for a `REQ`, which says nothing about the message having been handled.
    NotRequeued,
    /// Any other error. nsqd closes the connection after it.
    Fatal(Bytes),
}

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum BadFrame {
    #[error("a frame of {0} bytes is not possible")]
    Size(usize),
    #[error("frame type {0} is unknown")]
    Type(u32),
}

/// How many bytes the frame at the front of `input` takes in all, if it is a possible one.
pub fn frame_length(input: &[u8]) -> Option<usize> {
    declared_size(input).filter(|&size| size <= MAX_FRAME).map(|size| 4 + size)
}

fn declared_size(input: &[u8]) -> Option<usize> {
    input.first_chunk().map(|size| u32::from_be_bytes(*size) as usize)
}

/// Takes one frame off the front of `input`, or nothing if it is still incomplete.
pub fn decode(input: &mut BytesMut) -> Result<Option<Frame>, BadFrame> {
    let Some(size) = declared_size(input) else { return Ok(None) };
    if !(4..=MAX_FRAME).contains(&size) {
        return Err(BadFrame::Size(size));
    }
    if input.len() < 4 + size {
        return Ok(None);
    }
    let mut data = input.split_to(4 + size).freeze();
    data.advance(4);
    Ok(Some(match data.get_u32() {
        0 if data == "_heartbeat_" => Frame::Heartbeat,
        0 => Frame::Response(data),
        1 if data.starts_with(b"E_REQ_FAILED ") => Frame::NotRequeued,
        1 => not_in_flight(&data).map_or(Frame::Fatal(data), Frame::NotInFlight),
        2 if data.len() < MESSAGE_HEADER => return Err(BadFrame::Size(size)),
        2 => {
            let timestamp = data.get_i64();
            let _attempts = data.get_u16();
            Frame::Message(Message::new(MessageId(data.get_u128()), timestamp, data))
        }
        other => return Err(BadFrame::Type(other)),
    }))
}

/// Reads the ID out of `E_FIN_FAILED FIN <id> failed ...` and its sibling for `TOUCH`.
fn not_in_flight(error: &[u8]) -> Option<MessageId> {
    let mut words = error.split(|&byte| byte == b' ');
    matches!(words.next()?, b"E_FIN_FAILED" | b"E_TOUCH_FAILED").then_some(())?;
    <[u8; 16]>::try_from(words.nth(1)?).ok().map(MessageId::from)
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Command<'a> {
    Identify(&'a str),
    Auth(&'a str),
    Sub { topic: &'a str, channel: &'a str },
    Rdy(usize),
    Fin(MessageId),
    Req(MessageId),
    Touch(MessageId),
    Nop,
    Cls,
}

impl Command<'_> {
    pub fn encode(self, out: &mut BytesMut) {
        match self {
            Self::Identify(json) => {
                line(out, &[b"IDENTIFY"]);
                sized(out, json.as_bytes());
            }
            Self::Auth(secret) => {
                line(out, &[b"AUTH"]);
                sized(out, secret.as_bytes());
            }
            Self::Sub { topic, channel } => {
                line(out, &[b"SUB ", topic.as_bytes(), b" ", channel.as_bytes()]);
            }
            Self::Rdy(count) => line(out, &[b"RDY ", count.to_string().as_bytes()]),
            Self::Fin(id) => line(out, &[b"FIN ", &id.0.to_be_bytes()]),
            Self::Req(id) => line(out, &[b"REQ ", &id.0.to_be_bytes(), b" 0"]),
            Self::Touch(id) => line(out, &[b"TOUCH ", &id.0.to_be_bytes()]),
            Self::Nop => line(out, &[b"NOP"]),
            Self::Cls => line(out, &[b"CLS"]),
        }
    }
}

/// `MPUB`, or `PUB` for one body, since `--max-body-size` does not bind that.
pub fn encode_publish<T: AsRef<[u8]>>(topic: &str, bodies: &[T], out: &mut BytesMut) {
    if bodies.len() == 1 {
        line(out, &[b"PUB ", topic.as_bytes()]);
    } else {
        line(out, &[b"MPUB ", topic.as_bytes()]);
        out.put_u32(bodies.iter().fold(4, |size, body| size + 4 + body.as_ref().len() as u32));
        out.put_u32(bodies.len() as u32);
    }
    bodies.iter().for_each(|body| sized(out, body.as_ref()));
}

/// How many of `bodies` one publish can carry within `max_size`. It can always carry one.
pub fn fitting_in_one_publish<T: AsRef<[u8]>>(bodies: &[T], max_size: usize) -> usize {
    /// nsqd drops a client whose command takes two heartbeats to arrive, as a large one can.
    const MAX_PUBLISH: usize = 64 << 10;
    let max_size = max_size.min(MAX_PUBLISH);
    let sizes = bodies.iter().scan(4, |size, body| {
        *size += 4 + body.as_ref().len();
        Some(*size)
    });
    sizes.take_while(|&size| size <= max_size).count().max(1)
}

#[inline]
fn line(out: &mut BytesMut, parts: &[&[u8]]) {
    parts.iter().for_each(|part| out.extend_from_slice(part));
    out.extend_from_slice(b"\n");
}

fn sized(out: &mut BytesMut, body: &[u8]) {
    out.extend_from_slice(&(body.len() as u32).to_be_bytes());
    out.extend_from_slice(body);
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::nsq::transcripts::{frame, message_frame};
    use crate::testing::{id, seeded};

    fn decode_one(bytes: &[u8]) -> Result<Option<Frame>, BadFrame> {
        decode(&mut bytes.into())
    }

    #[test]
    fn only_three_errors_leave_the_connection_open() {
        let late = frame(1, format!("E_TOUCH_FAILED TOUCH {} failed ID not in flight", id(7)));
        assert_eq!(decode_one(&late), Ok(Some(Frame::NotInFlight(id(7)))));
        assert_eq!(decode_one(&frame(1, "E_REQ_FAILED REQ")), Ok(Some(Frame::NotRequeued)));
        assert_eq!(decode_one(&frame(1, "E_INVALID")), Ok(Some(Frame::Fatal("E_INVALID".into()))));
    }

    #[test]
    fn impossible_frames_are_refused_before_their_data_arrives() {
        assert_eq!(decode_one(b"HTTP"), Err(BadFrame::Size(0x4854_5450)));
        assert_eq!(decode_one(&[0, 0, 0, 3]), Err(BadFrame::Size(3)));
        assert_eq!(decode_one(&frame(2, "short")), Err(BadFrame::Size(9)));
        assert_eq!(decode_one(&frame(3, "")), Err(BadFrame::Type(3)));
    }

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn messages_survive_any_split(sent: Vec<(u64, Vec<u8>)>, read_size in 1..200usize) {
            let wire: Vec<u8> = sent.iter().flat_map(|(n, body)| message_frame(*n, body)).collect();
            let (mut input, mut received) = (BytesMut::new(), Vec::new());
            for read in wire.chunks(read_size) {
                input.extend_from_slice(read);
                while let Some(Frame::Message(message)) = decode(&mut input).unwrap() {
                    received.push((message.id, message.body.to_vec()));
                }
            }
            let sent: Vec<_> = sent.into_iter().map(|(n, body)| (id(n), body)).collect();
            prop_assert_eq!(received, sent);
        }

        #[test]
        fn ids_sort_as_their_numbers(a: u64, b: u64) {
            prop_assert_eq!(id(a).cmp(&id(b)), a.cmp(&b));
            prop_assert_eq!((id(a).to_string(), id(a).number()), (format!("{a:016x}"), a));
        }

        #[test]
        fn an_mpub_declares_its_true_size_and_fits(bodies: Vec<Vec<u8>>, max in 0..2000usize) {
            let count = fitting_in_one_publish(&bodies, max);
            prop_assume!(count > 1);
            let mut out = BytesMut::new();
            encode_publish("t", &bodies[..count], &mut out);
            out.advance("MPUB t\n".len());
            let declared = out.get_u32() as usize;
            prop_assert_eq!(declared, out.len());
            prop_assert!(declared <= max);
        }
    }
}
