//! Finds a key in a protobuf body by field numbers, with no schema.

use std::borrow::Cow;

use bytes::Buf;
use prost::encoding::{DecodeContext, WireType, decode_key, decode_varint, skip_field};

use super::path::Segment;
use super::{KeyPath, NoKey, key_of_bytes};

pub const FIELD_NUMBERS: std::ops::RangeInclusive<u64> = 1..=(1 << 29) - 1;

enum Value<'a> {
    Number(u64),
    /// A string, bytes or a message.
    Bytes(&'a [u8]),
    Group,
}

struct Malformed;

pub fn find<'a>(path: &KeyPath, body: &'a [u8]) -> Result<Cow<'a, str>, NoKey> {
    match last_at(path.segments(), body).map_err(|Malformed| NoKey::NotProtobuf)? {
        Some(Value::Number(number)) => Ok(number.to_string().into()),
        Some(Value::Bytes(bytes)) => Ok(key_of_bytes(bytes)),
        Some(Value::Group) => Err(NoKey::Unusable),
        None => Err(NoKey::Missing),
    }
}

/// As in any protobuf reader, the last value of a field wins, and the parts of a message are merged.
fn last_at<'a>(path: &[Segment], mut message: &'a [u8]) -> Result<Option<Value<'a>>, Malformed> {
    let (wanted, inner) = path.split_first().expect("a path has a segment");
    let mut found = None;
    while !message.is_empty() {
        let (number, value) = read_field(&mut message).ok_or(Malformed)?;
        found = match value {
            _ if Some(number.into()) != wanted.number => found,
            _ if inner.is_empty() => Some(value),
            // What is no message may be a string.
            Value::Bytes(bytes) => last_at(inner, bytes).unwrap_or(None).or(found),
            Value::Number(_) | Value::Group => found,
        };
    }
    Ok(found)
}

fn read_field<'a>(rest: &mut &'a [u8]) -> Option<(u32, Value<'a>)> {
    let (number, wire_type) = decode_key(rest).ok()?;
    let value = match wire_type {
        WireType::Varint => Value::Number(decode_varint(rest).ok()?),
        WireType::ThirtyTwoBit => Value::Number(rest.try_get_u32_le().ok()?.into()),
        WireType::SixtyFourBit => Value::Number(rest.try_get_u64_le().ok()?),
        WireType::LengthDelimited => {
            let length = decode_varint(rest).ok()?.try_into().ok()?;
            Value::Bytes(rest.split_off(..length)?)
        }
        WireType::StartGroup | WireType::EndGroup => {
            skip_field(wire_type, number, rest, DecodeContext::default()).ok()?;
            Value::Group
        }
    };
    Some((number, value))
}
