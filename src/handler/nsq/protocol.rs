//! The server's side of nsqd's wire format: commands in, frames out. It does no I/O.

use std::time::Duration;

use bytes::{Buf, BufMut, BytesMut};
use serde::Deserialize;

use super::wire_id::WireId;
use crate::handler::Delivery;

pub const MAX_RDY: usize = 2500;
const MAX_LINE: usize = 1 << 10;
const MAX_BODY: usize = 64 << 10;
/// go-nsq and pynsq finish a message unhandled when its count is above this.
const MAX_ATTEMPTS_SHOWN: u32 = 5;

#[derive(Debug, PartialEq, Eq)]
pub enum Command {
    Identify(Identity),
    Auth,
    Sub { topic: String, channel: String },
    Rdy(usize),
    Fin(WireId),
    Req(WireId, Duration),
    Touch(WireId),
    Nop,
    Cls,
}

/// Times are in milliseconds, with 0 for the default.
#[derive(Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(default)]
pub struct Identity {
    pub feature_negotiation: bool,
    pub heartbeat_interval: Option<i64>,
    pub msg_timeout: Option<u64>,
    pub sample_rate: Option<i64>,
}

/// The text of an error frame, after which the connection is closed.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct Refusal(pub String);

pub fn refuse<T>(text: impl Into<String>) -> Result<T, Refusal> {
    Err(Refusal(text.into()))
}

/// Takes one command off the front of `input`, or nothing if it is still incomplete.
pub fn parse(input: &mut BytesMut) -> Result<Option<Command>, Refusal> {
    let Some(end) = input.iter().take(MAX_LINE).position(|&byte| byte == b'\n') else {
        return if input.len() < MAX_LINE {
            Ok(None)
        } else {
            refuse("E_INVALID the command is too long")
        };
    };
    let mut words = input[..end].trim_ascii_end().split(|&byte| byte == b' ');
    let mut used = end + 1;
    let command = match (words.next().unwrap_or_default(), words.next(), words.next()) {
        (b"FIN", Some(id), _) => Command::Fin(wire_id(id)?),
        (b"TOUCH", Some(id), _) => Command::Touch(wire_id(id)?),
        (b"REQ", Some(id), Some(delay)) => {
            Command::Req(wire_id(id)?, Duration::from_millis(number(delay)?))
        }
        (b"RDY", count, _) => match count.map_or(Ok(1), number)? {
            count if count <= MAX_RDY as u64 => Command::Rdy(count as usize),
            count => {
                return refuse(format!("E_INVALID RDY count {count} out of range 0-{MAX_RDY}"));
            }
        },
        (b"SUB", Some(topic), Some(channel)) => {
            let text = |word| String::from_utf8_lossy(word).into_owned();
            Command::Sub { topic: text(topic), channel: text(channel) }
        }
        (b"NOP", ..) => Command::Nop,
        (b"CLS", ..) => Command::Cls,
        (b"IDENTIFY", ..) => {
            let Some(body) = body("IDENTIFY", input, &mut used)? else { return Ok(None) };
            Command::Identify(
                serde_json::from_slice(body).or(refuse("E_BAD_BODY IDENTIFY is not valid JSON"))?,
            )
        }
        (b"PUB" | b"MPUB" | b"DPUB", ..) => {
            return refuse("E_INVALID this is nsqshard, which only delivers; publish to nsqd");
        }
        (b"AUTH", ..) => match body("AUTH", input, &mut used)? {
            Some(_) => Command::Auth,
            None => return Ok(None),
        },
        (name, ..) => {
            return refuse(format!(
                "E_INVALID invalid or incomplete command {}",
                name.escape_ascii()
            ));
        }
    };
    input.advance(used);
    Ok(Some(command))
}

/// The body that starts at `used`, which is moved past it, or nothing if it is still incomplete.
fn body<'a>(command: &str, input: &'a [u8], used: &mut usize) -> Result<Option<&'a [u8]>, Refusal> {
    let Some((size, rest)) = input[*used..].split_first_chunk() else { return Ok(None) };
    let size = u32::from_be_bytes(*size) as usize;
    if size > MAX_BODY {
        return refuse(format!("E_BAD_BODY {command} body too big {size} > {MAX_BODY}"));
    }
    *used += 4 + size;
    Ok(rest.get(..size))
}

fn wire_id(word: &[u8]) -> Result<WireId, Refusal> {
    word.try_into().or_else(|_| refuse("E_INVALID a message ID has 16 bytes"))
}

fn number(word: &[u8]) -> Result<u64, Refusal> {
    let parsed = str::from_utf8(word).ok().and_then(|digits| digits.parse().ok());
    parsed
        .ok_or_else(|| Refusal(format!("E_INVALID {} is not a whole number", word.escape_ascii())))
}

pub fn respond(out: &mut BytesMut, text: &str) {
    frame(out, 0, &[text.as_bytes()]);
}

pub fn error(out: &mut BytesMut, text: &str) {
    frame(out, 1, &[text.as_bytes()]);
}

pub fn message(out: &mut BytesMut, id: &WireId, delivery: &Delivery) {
    let attempts = (delivery.attempts.min(MAX_ATTEMPTS_SHOWN) as u16).to_be_bytes();
    frame(out, 2, &[&delivery.timestamp().to_be_bytes(), &attempts, id, delivery.body()]);
}

fn frame(out: &mut BytesMut, kind: u32, parts: &[&[u8]]) {
    out.put_u32(parts.iter().fold(4, |size, part| size + part.len() as u32));
    out.put_u32(kind);
    parts.iter().for_each(|part| out.extend_from_slice(part));
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn commands_are_read_byte_by_byte() {
        let wire = b"IDENTIFY\n\0\0\0\x14{\"msg_timeout\":null}RDY\r\nREQ 0123456789abcdef 50\n";
        let mut input = BytesMut::new();
        let feed = |&byte: &u8| {
            input.put_u8(byte);
            parse(&mut input).unwrap()
        };
        let req = Command::Req(*b"0123456789abcdef", Duration::from_millis(50));
        assert_eq!(
            Vec::from_iter(wire.iter().filter_map(feed)),
            [Command::Identify(Identity::default()), Command::Rdy(1), req]
        );
    }

    #[test]
    fn bad_commands_are_refused_before_their_bodies_arrive() {
        for (wire, expected) in [
            (&b"MPUB t\n"[..], "publish to nsqd"),
            (b"IDENTIFY\n\xff\0\0\0", "too big"),
            (b"AUTH\n\xff\0\0\0", "too big"),
            (b"RDY 2501\n", "out of range"),
            (b"FIN 1\n", "16 bytes"),
            (&[b'x'; MAX_LINE], "too long"),
        ] {
            assert!(parse(&mut wire.into()).unwrap_err().0.contains(expected), "{expected}");
        }
    }
}
