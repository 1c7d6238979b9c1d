//! The bodies of the `cargo fuzz` targets, kept here because they need private items.

use std::fmt::Debug;

use bytes::{Bytes, BytesMut};
use serde_json::Value;

use crate::handler::nsq::protocol;
use crate::key::{Compression, Encoding, KeyPath, Rule, Selector};
use crate::nsq::codec;
use crate::records::pack::{self, Entry};

pub fn frames(data: &[u8]) {
    splitting_changes_nothing(data, codec::decode);
}

pub fn commands(data: &[u8]) {
    splitting_changes_nothing(data, protocol::parse);
}

/// The reader never panics, and what it accepts is written again with the same content.
pub fn packs(content: &[u8]) {
    let _ = pack::unpack(&Bytes::copy_from_slice(content));
    // No fuzzer would find the checksum.
    let stored = Bytes::from([content, &crc32fast::hash(content).to_be_bytes()].concat());
    let Ok(read) = pack::unpack(&stored) else { return };
    assert_eq!(pack::declared_entries(&stored), read.stamp.map(|_| read.entries.len()));
    if !read.entries.iter().any(Entry::is_fragment) {
        assert_eq!(pack::unpack(&read.without(|_| false)), Ok(read));
    }
}

/// A parser never panics, and how the bytes are split into reads changes nothing.
fn splitting_changes_nothing<T: PartialEq + Debug, E: PartialEq + Debug>(
    data: &[u8],
    parse: fn(&mut BytesMut) -> Result<Option<T>, E>,
) {
    let Some((&read_size, wire)) = data.split_first() else { return };
    let parse_all = |read_size: usize| {
        let (mut input, mut items) = (BytesMut::new(), Vec::new());
        for read in wire.chunks(read_size) {
            input.extend_from_slice(read);
            loop {
                match parse(&mut input) {
                    Ok(Some(item)) => items.push(item),
                    Ok(None) => break,
                    Err(error) => return (items, Some(error)),
                }
            }
        }
        (items, None)
    };
    assert_eq!(parse_all(usize::from(read_size) + 1), parse_all(usize::MAX));
}

/// Extraction never panics under any rule, and in JSON agrees with a full parse where that succeeds.
pub fn keys(body: &[u8]) {
    let paths =
        ["ID", "a.b", "a.0", "1", "2.1"].map(|it| it.parse::<KeyPath>().expect("a valid path"));
    for path in &paths {
        let key = Rule::of_json(Selector::Path(path.clone())).extract(body);
        let Ok(parsed) = serde_json::from_slice::<Value>(body) else { continue };
        match parsed.pointer(&format!("/{path}").replace('.', "/")) {
            Some(Value::String(text)) => assert_eq!(key.as_deref(), Ok(text.as_str())),
            Some(Value::Number(_)) => {
                assert!(key.is_ok_and(|digits| digits.parse::<f64>().is_ok()))
            }
            Some(_) => assert!(key.is_err()),
            None => assert!(key.is_err() || parsed.is_object()),
        }
    }
    for encoding in [Encoding::Json, Encoding::Msgpack, Encoding::Protobuf] {
        let extract = |key| Rule { key, encoding, compression: None }.extract(body).ok();
        let each = paths.clone().map(Selector::Path).map(extract);
        let first = extract(Selector::FirstOf { first_of: paths.to_vec() });
        assert_eq!(first, each.iter().find_map(Clone::clone));
        let joined = extract(Selector::Join { join: paths[3..].to_vec(), separator: "+".into() });
        let parts = each[3].as_ref().zip(each[4].as_ref());
        assert_eq!(joined, parts.map(|(first, second)| format!("{first}+{second}").into()));
    }
    for compression in [Compression::Gzip, Compression::Zstd, Compression::Snappy] {
        let mut expanded = Vec::new();
        let is_refused = compression.expand(body, &mut expanded).is_err();
        assert!(expanded.len() <= (16 << 20) + usize::from(is_refused));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// So that the targets keep up with the code on a machine that has no `cargo fuzz`.
    #[test]
    fn the_targets_hold_for_each_prefix_of_some_valid_inputs() {
        let inputs: [&[u8]; 6] = [
            b"\x02\x00\x00\x00\x06\x00\x00\x00\x00OK",
            b"\x02SUB orders billing\nRDY 1\n",
            br#"{"ID": "7", "a": {"b": 8, "0": "x"}, "1": "y", "2": [0, "z"]}"#,
            b"\x82\xa2ID\x07\xa1a\x91\xa1x",
            b"\x08\x07\x12\x02\x08\x01",
            b"\x28\xb5\x2f\xfd\x20\x02\x11\x00\x00{}",
        ];
        for input in inputs {
            for prefix in (0..=input.len()).map(|end| &input[..end]) {
                [frames, commands, packs, keys].iter().for_each(|target| target(prefix));
            }
        }
    }
}
