//! The bodies of the `cargo fuzz` targets, kept here because they need private items.

use bytes::BytesMut;
use serde_json::Value;

use crate::key::KeyPath;
use crate::nsq::codec;

/// The decoder never panics, and how the bytes are split into reads changes nothing.
pub fn frames(data: &[u8]) {
    let Some((&read_size, wire)) = data.split_first() else { return };
    let decode = |read_size: usize| {
        let (mut input, mut frames) = (BytesMut::new(), Vec::new());
        for read in wire.chunks(read_size) {
            input.extend_from_slice(read);
            loop {
                match codec::decode(&mut input) {
                    Ok(Some(frame)) => frames.push(frame),
                    Ok(None) => break,
                    Err(error) => return (frames, Some(error)),
                }
            }
        }
        (frames, None)
    };
    assert_eq!(decode(usize::from(read_size) + 1), decode(usize::MAX));
}

/// Extraction never panics, and agrees with a full parse wherever that succeeds.
pub fn keys(body: &[u8]) {
    for path in ["ID", "a.b"] {
        let key = path.parse::<KeyPath>().expect("a valid path").extract(body);
        let Ok(parsed) = serde_json::from_slice::<Value>(body) else { continue };
        match path.split('.').try_fold(&parsed, |value, name| value.get(name)) {
            Some(Value::String(text)) => assert_eq!(key.as_deref(), Ok(text.as_str())),
            Some(Value::Number(_)) => {
                assert!(key.is_ok_and(|digits| digits.parse::<f64>().is_ok()))
            }
            Some(_) => assert!(key.is_err()),
            None => assert!(key.is_err() || parsed.is_object()),
        }
    }
}
