//! The bodies that `load` publishes.

use std::num::NonZeroU64;

use anyhow::{Result, bail, ensure};
use bytes::Bytes;
use serde::de::IgnoredAny;

use crate::key::KeyPath;

pub enum Workload {
    /// `{"ID":"key-7","seq":0,"pad":"xx…"}`, round-robin over the keys. Each key counts from 0.
    Made { before_key: String, after_key: String, keys: NonZeroU64, size: usize },
    /// The lines of a file, from the top again when they run out.
    Replayed(Vec<Bytes>),
}

impl Workload {
    pub fn made(path: &KeyPath, keys: NonZeroU64, size: usize) -> Result<Self> {
        let fields = path.fields();
        ensure!(
            !["seq", "pad"].contains(&fields[0].as_str()),
            "source.key is {path}, a field that made-up messages need for themselves; use --file"
        );
        let before_key =
            fields.iter().map(|name| format!("{{{}:", serde_json::json!(name))).collect();
        Ok(Self::Made { before_key, after_key: "}".repeat(fields.len() - 1), keys, size })
    }

    /// Checks every line first, so that a bad file publishes nothing.
    pub fn replayed(text: String, max_size: usize) -> Result<Self> {
        let text = Bytes::from(text);
        let mut bodies = Vec::new();
        for (number, line) in (1..).zip(text.split(|&byte| byte == b'\n').map(<[u8]>::trim_ascii)) {
            if line.is_empty() {
                continue;
            }
            ensure!(
                line.len() <= max_size,
                "line {number} is above nsqd's limit of {max_size} bytes"
            );
            if let Err(error) = serde_json::from_slice::<IgnoredAny>(line) {
                bail!(
                    "line {number} is not one JSON value (column {}); write one message per line",
                    error.column()
                );
            }
            ensure!(
                line.starts_with(b"{"),
                "line {number} is not a JSON object; write one message per line"
            );
            bodies.push(text.slice_ref(line));
        }
        ensure!(!bodies.is_empty(), "it holds no messages");
        Ok(Self::Replayed(bodies))
    }

    pub fn body(&self, index: u64) -> Bytes {
        match self {
            Self::Replayed(bodies) => bodies[index as usize % bodies.len()].clone(),
            Self::Made { before_key, after_key, keys, size } => {
                let (key, seq) = (index % *keys, index / *keys);
                let mut body =
                    format!(r#"{before_key}"key-{key}"{after_key},"seq":{seq}"#).into_bytes();
                if body.len() + r#","pad":""}"#.len() <= *size {
                    body.extend(br#","pad":""#);
                    body.resize(size - 2, b'x');
                    body.push(b'"');
                }
                body.push(b'}');
                body.into()
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn made_bodies_follow_the_key_path_and_the_size() {
        let made = |size| {
            Workload::made(&"user.id".parse().unwrap(), 3.try_into().unwrap(), size).unwrap()
        };
        assert_eq!(made(0).body(7), r#"{"user":{"id":"key-1"},"seq":2}"#);
        assert_eq!(made(42).body(7), r#"{"user":{"id":"key-1"},"seq":2,"pad":"xx"}"#);
    }

    #[test]
    fn a_file_is_replayed_without_its_line_ends_or_refused_by_line() {
        let replayed = Workload::replayed("{\"ID\":1}\r\n\r\n {\"ID\":2}".to_owned(), 100).unwrap();
        assert_eq!(
            [0, 1, 2].map(|n| replayed.body(n)),
            [r#"{"ID":1}"#, r#"{"ID":2}"#, r#"{"ID":1}"#]
        );
        for (text, expected) in [
            ("{}\n{\n}", "line 2 is not one"),
            ("[{}]", "line 1 is not a JSON object"),
            ("\n", "it holds no"),
        ] {
            let error = Workload::replayed(text.to_owned(), 100).err().unwrap().to_string();
            assert!(error.starts_with(expected), "{error}");
        }
    }
}
