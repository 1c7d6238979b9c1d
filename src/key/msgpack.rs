//! Finds a key in a MessagePack body, without building the rest of it.

use std::borrow::Cow;

use bytes::Buf;
use rmp::{Marker, decode};

use super::path::{Segment, Spelling};
use super::{KeyPath, NoKey, key_of_bytes};

/// A value, without the items that it holds.
enum Head<'a> {
    Map(u32),
    Array(u32),
    Text(&'a [u8]),
    Binary(&'a [u8]),
    Integer(i128),
    Float(f64),
    Other,
}

pub fn find<'a>(path: &KeyPath, body: &'a [u8]) -> Result<Cow<'a, str>, NoKey> {
    let mut value = body;
    for segment in path.segments() {
        value = part_of(value, segment)?;
    }
    match read_head(&mut value) {
        Some(Head::Text(text)) => str::from_utf8(text).map(Cow::from).map_err(|_| NoKey::Unusable),
        Some(Head::Binary(bytes)) => Ok(key_of_bytes(bytes)),
        Some(Head::Integer(number)) => Ok(number.to_string().into()),
        // Some JavaScript encoders write every large integer as a float.
        Some(Head::Float(number)) if number.is_finite() => Ok(number.to_string().into()),
        _ => Err(NoKey::Unusable),
    }
}

/// Also checks that `rest` is exactly one value.
fn part_of<'a>(mut rest: &'a [u8], segment: &Segment) -> Result<&'a [u8], NoKey> {
    let mut found = None;
    let mut read = || {
        match read_head(&mut rest)? {
            Head::Map(entries) => {
                let mut best = Spelling::OtherCase;
                for _ in 0..entries {
                    let (name, value) = (take_value(&mut rest)?, take_value(&mut rest)?);
                    let spelling = compare(segment, name);
                    if spelling >= best {
                        (best, found) = (spelling, Some(value));
                    }
                }
            }
            Head::Array(items) => {
                for index in 0..u64::from(items) {
                    let item = take_value(&mut rest)?;
                    found = found.or((Some(index) == segment.number).then_some(item));
                }
            }
            _ => {}
        }
        rest.is_empty().then_some(())
    };
    read().ok_or(NoKey::NotMessagePack)?;
    found.ok_or(NoKey::Missing)
}

fn compare(segment: &Segment, mut name: &[u8]) -> Spelling {
    match read_head(&mut name) {
        Some(Head::Text(name) | Head::Binary(name)) => segment.compare(name),
        Some(Head::Integer(it)) if Some(it) == segment.number.map(i128::from) => Spelling::Exact,
        _ => Spelling::Different,
    }
}

/// It counts items and does not recurse, so any depth will do. rmp's own `MessageLen` recurses, and
/// panics at an extension type, such as a timestamp.
fn take_value<'a>(rest: &mut &'a [u8]) -> Option<&'a [u8]> {
    let (start, mut unread) = (*rest, 1u64);
    while unread > 0 {
        unread -= 1;
        match read_head(rest)? {
            Head::Map(entries) => unread += 2 * u64::from(entries),
            Head::Array(items) => unread += u64::from(items),
            _ => {}
        }
    }
    Some(&start[..start.len() - rest.len()])
}

fn read_head<'a>(rest: &mut &'a [u8]) -> Option<Head<'a>> {
    use Marker::*;
    let take = |length: u32, rest: &mut &'a [u8]| rest.split_off(..length as usize);
    Some(match Marker::from_u8(*rest.first()?) {
        FixMap(_) | Map16 | Map32 => Head::Map(decode::read_map_len(rest).ok()?),
        FixArray(_) | Array16 | Array32 => Head::Array(decode::read_array_len(rest).ok()?),
        FixStr(_) | Str8 | Str16 | Str32 => {
            Head::Text(take(decode::read_str_len(rest).ok()?, rest)?)
        }
        Bin8 | Bin16 | Bin32 => Head::Binary(take(decode::read_bin_len(rest).ok()?, rest)?),
        FixPos(_) | FixNeg(_) | U8 | U16 | U32 | U64 | I8 | I16 | I32 | I64 => {
            Head::Integer(decode::read_int(rest).ok()?)
        }
        F32 => Head::Float(decode::read_f32(rest).ok()?.into()),
        F64 => Head::Float(decode::read_f64(rest).ok()?),
        FixExt1 | FixExt2 | FixExt4 | FixExt8 | FixExt16 | Ext8 | Ext16 | Ext32 => {
            take(decode::read_ext_meta(rest).ok()?.size, rest)?;
            Head::Other
        }
        Null | True | False => {
            rest.advance(1);
            Head::Other
        }
        Reserved => return None,
    })
}
