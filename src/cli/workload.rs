//! The bodies that `load` publishes.

use std::num::NonZeroU64;

use anyhow::{Context, Result, bail, ensure};
use bytes::Bytes;
use serde::de::IgnoredAny;
use serde_json::json;

use crate::key::Selector;

pub enum Workload {
    /// `{"ID":"key-7","seq":0,"pad":"xx…"}`, round-robin over the keys. Each key counts from 0.
    Made { before_key: String, after_key: String, keys: NonZeroU64, size: usize },
    /// The lines of a file, from the top again when they run out.
    Replayed(Vec<Bytes>),
}

impl Workload {
    /// The last path has the key's number. In a `join`, the others have a constant.
    pub fn made(key: &Selector, keys: NonZeroU64, size: usize) -> Result<Self> {
        const PLACEHOLDER: &str = "\0";
        let paths =
            if matches!(key, Selector::Join { .. }) { key.paths() } else { &key.paths()[..1] };
        let mut fields = json!({});
        for (count, path) in (1..).zip(paths) {
            let mut names = path.segments().iter().map(|it| &it.name);
            let field = names.try_fold(&mut fields, |object, name| {
                Some(object.as_object_mut()?.entry(name).or_insert(json!({})))
            });
            let is_own = ["seq", "pad"].contains(&path.segments()[0].name.as_str());
            *field.filter(|_| !is_own).with_context(|| {
                format!("the key is {path}, a field that made-up messages need for themselves; use --file")
            })? = json!(if count == paths.len() { PLACEHOLDER } else { "load" });
        }
        let (fields, placeholder) = (fields.to_string(), json!(PLACEHOLDER).to_string());
        let (before, after) = fields.split_once(&placeholder).expect("the last path has it");
        let (before_key, after_key) = (before.to_owned(), after[..after.len() - 1].to_owned());
        Ok(Self::Made { before_key, after_key, keys, size })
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
        let made_for = |key, size| {
            Workload::made(&serde_json::from_value(key).unwrap(), 3.try_into().unwrap(), size)
                .unwrap()
        };
        let made = |size| made_for(json!("user.id"), size);
        let joined = made_for(json!({"join": ["a.z", "a.b"]}), 0);
        assert_eq!(joined.body(7), r#"{"a":{"b":"key-1","z":"load"},"seq":2}"#);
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
