//! Finds a key in a JSON body, without building the rest of it.

mod non_finite;

use std::borrow::Cow;
use std::fmt;

use serde::de::{
    self, DeserializeSeed, Deserializer as _, IgnoredAny, MapAccess, SeqAccess, Visitor,
};
use serde_json::value::RawValue;

use super::path::{Segment, Spelling};
use super::{KeyPath, NoKey};

/// Borrows the key from `body`, unless it has escapes to decode.
pub fn find<'a>(path: &KeyPath, body: &'a [u8]) -> Result<Cow<'a, str>, NoKey> {
    if let Ok(text) = str::from_utf8(body) {
        return find_in_text(path, text);
    }
    // Stray bytes in another field must not cost the message its key.
    match find_in_text(path, &String::from_utf8_lossy(body))? {
        key if key.contains(char::REPLACEMENT_CHARACTER) => Err(NoKey::Unusable),
        key => Ok(Cow::Owned(key.into_owned())),
    }
}

fn find_in_text<'a>(path: &KeyPath, body: &'a str) -> Result<Cow<'a, str>, NoKey> {
    match find_in_json(path, body) {
        Err(NoKey::NotAnObject) => {
            let json = non_finite::replace(body).ok_or(NoKey::NotAnObject)?;
            find_in_json(path, &json).map(|key| Cow::Owned(key.into_owned()))
        }
        found => found,
    }
}

fn find_in_json<'a>(path: &KeyPath, body: &'a str) -> Result<Cow<'a, str>, NoKey> {
    let mut value = body.strip_prefix('\u{feff}').unwrap_or(body);
    for (depth, segment) in path.segments().iter().enumerate() {
        value = match part_of(value, segment) {
            Ok(Some(part)) => part.get(),
            Err(_) if depth == 0 => return Err(NoKey::NotAnObject),
            Ok(None) | Err(_) => return Err(NoKey::Missing),
        };
    }
    match value.as_bytes() {
        [b'-' | b'0'..=b'9', ..] => Ok(Cow::Borrowed(value)),
        [b'"', inner @ .., b'"'] if !inner.contains(&b'\\') => {
            Ok(Cow::Borrowed(&value[1..=inner.len()]))
        }
        _ => serde_json::from_str(value).map(Cow::Owned).map_err(|_| NoKey::Unusable),
    }
}

/// Checks that `json` is exactly one object, or one array if the segment is a number.
fn part_of<'a>(json: &'a str, segment: &Segment) -> serde_json::Result<Option<&'a RawValue>> {
    let mut parser = serde_json::Deserializer::from_str(json);
    let part = match segment.number {
        Some(_) => parser.deserialize_any(FindPart(segment))?,
        None => parser.deserialize_map(FindPart(segment))?,
    };
    parser.end()?;
    Ok(part)
}

struct FindPart<'s>(&'s Segment);

impl<'de> Visitor<'de> for FindPart<'_> {
    type Value = Option<&'de RawValue>;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an object or an array")
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<Self::Value, A::Error> {
        let (mut index, mut found) = (0, None);
        while let Some(item) = items.next_element()? {
            found = found.or((Some(index) == self.0.number).then_some(item));
            index += 1;
        }
        Ok(found)
    }

    fn visit_map<A: MapAccess<'de>>(self, mut fields: A) -> Result<Self::Value, A::Error> {
        let (mut best, mut found) = (Spelling::OtherCase, None);
        while let Some(spelling) = fields.next_key_seed(CompareName(self.0))? {
            if spelling >= best {
                (best, found) = (spelling, Some(fields.next_value()?));
            } else {
                fields.next_value::<IgnoredAny>()?;
            }
        }
        Ok(found)
    }
}

struct CompareName<'s>(&'s Segment);

impl<'de> DeserializeSeed<'de> for CompareName<'_> {
    type Value = Spelling;

    fn deserialize<D: de::Deserializer<'de>>(self, name: D) -> Result<Spelling, D::Error> {
        // As bytes, so that a lone surrogate in another field's name is no error.
        name.deserialize_bytes(self)
    }
}

impl Visitor<'_> for CompareName<'_> {
    type Value = Spelling;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a field name")
    }

    fn visit_bytes<E>(self, name: &[u8]) -> Result<Spelling, E> {
        Ok(self.0.compare(name))
    }
}

#[cfg(test)]
mod tests {
    use std::num::NonZeroU32;

    use base64::prelude::*;
    use proptest::prelude::*;
    use serde_json::{Value, json};

    use super::*;
    use crate::key::shard_of;
    use crate::testing::seeded;

    fn key_of(body: &[u8]) -> Result<Cow<'_, str>, NoKey> {
        find(&KeyPath::default(), body)
    }

    #[test]
    fn placement_matches_the_published_cases() {
        for line in include_str!("../../../tests/data/key-cases.jsonl").lines() {
            let case: Value = serde_json::from_str(line).unwrap();
            let body = match case["body"].as_str() {
                Some(text) => text.as_bytes().to_vec(),
                None => BASE64_STANDARD.decode(case["body_base64"].as_str().unwrap()).unwrap(),
            };
            let path: KeyPath = case["path"].as_str().unwrap().parse().unwrap();
            let key = find(&path, &body).ok();
            assert_eq!(key.as_deref(), case["key"].as_str(), "{line}");
            if let Some(key) = key {
                assert_eq!(shard_of(&key, NonZeroU32::MAX).0, case["crc32"], "{line}");
                assert_eq!(shard_of(&key, 6.try_into().unwrap()).0, case["shard_of_6"], "{line}");
            }
        }
    }

    #[test]
    fn other_fields_never_matter() {
        let deep = format!(r#"{{"x":{}{},"ID":"k"}}"#, "[".repeat(50_000), "]".repeat(50_000));
        let bodies: [&[u8]; 5] = [
            deep.as_bytes(),
            br#"{"x":1e999,"ID":"k"}"#,
            br#"{"\ud800":"\udc00","ID":"k"}"#,
            b"{\"name\":\"caf\xe9\",\"ID\":\"k\"}",
            b"{\"ID\":\"k\",\"id\":\"\xff\"}",
        ];
        for body in bodies {
            assert_eq!(key_of(body).as_deref(), Ok("k"));
        }
    }

    #[test]
    fn a_number_in_a_path_is_an_index_or_a_name() {
        for (path, body, key) in [
            ("data.0.id", r#"{"data":[{"id":"1"}]}"#, Ok("1")),
            ("data.0.id", r#"{"data":{"0":{"id":"1"}}}"#, Ok("1")),
            ("1", r#" [NaN, "b", "c"] "#, Ok("b")),
            ("a.2", r#"{"a":[0,1]}"#, Err(NoKey::Missing)),
            ("a.01", r#"{"a":[0,1]}"#, Err(NoKey::Missing)),
            ("0", r#"["a""#, Err(NoKey::NotAnObject)),
        ] {
            assert_eq!(find(&path.parse().unwrap(), body.as_bytes()), key.map(Cow::from), "{body}");
        }
    }

    #[test]
    fn a_number_is_kept_as_written() {
        assert_eq!(key_of(br#"{"ID": -1.50e3 }"#).as_deref(), Ok("-1.50e3"));
    }

    #[test]
    fn a_key_that_is_not_unicode_is_unusable() {
        assert_eq!(key_of(b"{\"ID\":\"caf\xe9\"}"), Err(NoKey::Unusable));
        assert_eq!(key_of(br#"{"ID":"\ud800"}"#), Err(NoKey::Unusable));
    }

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn any_string_is_found_among_any_fields(key: String, name: String, other: Vec<String>) {
            let body = json!({ format!("_{name}"): other, "a": {"ID": 1}, "user": {"ID": key} });
            let path: KeyPath = "user.ID".parse().unwrap();
            for text in [body.to_string(), format!("{body:#}")] {
                prop_assert_eq!(find(&path, text.as_bytes()), Ok(Cow::from(&key)));
            }
        }

        #[test]
        fn a_number_that_is_not_finite_changes_no_key(
            key in r#"(NaN|-?Infinity|["\\]|\PC){0,8}"#,
            word in "NaN|-?Infinity",
        ) {
            let text = json!(key);
            let body = format!(r#"{{"a":{word},{text}:[{word}],"ID":{text},"z":{word}}}"#);
            prop_assert_eq!(key_of(body.as_bytes()), Ok(Cow::from(&key)));
        }

        #[test]
        fn a_body_cut_short_has_no_key(key: String, cut: prop::sample::Index) {
            let body = json!({"ID": key, "z": [1, {"y": "}"}]}).to_string();
            let cut = &body.as_bytes()[..cut.index(body.len())];
            prop_assert_eq!(key_of(cut), Err(NoKey::NotAnObject));
        }
    }
}
