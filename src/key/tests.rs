//! The rules, against bodies that each encoding's own crate has written.

use std::collections::BTreeMap;
use std::io::Write;

use proptest::collection::vec;
use proptest::prelude::*;
use prost::Message;
use serde_json::{Value, json};

use super::*;
use crate::testing::seeded;

fn rule(rule: Value) -> Rule {
    serde_json::from_value(rule).unwrap()
}

fn key_in(encoding: &str, key: impl Into<Value>, body: &[u8]) -> Result<String, NoKey> {
    rule(json!({"key": key.into(), "encoding": encoding})).extract(body).map(String::from)
}

#[derive(Clone, PartialEq, prost::Message)]
struct Order {
    #[prost(string, optional, tag = "1")]
    name: Option<String>,
    #[prost(uint64, optional, tag = "2")]
    varint: Option<u64>,
    #[prost(fixed64, optional, tag = "3")]
    wide: Option<u64>,
    #[prost(fixed32, optional, tag = "4")]
    narrow: Option<u32>,
    #[prost(int64, tag = "5")]
    signed: i64,
    #[prost(sint64, tag = "6")]
    zigzag: i64,
    #[prost(bytes, tag = "7")]
    bytes: Vec<u8>,
    #[prost(double, repeated, tag = "8")]
    prices: Vec<f64>,
    #[prost(message, optional, boxed, tag = "536870911")]
    parent: Option<Box<Order>>,
}

fn order() -> impl Strategy<Value = Order> {
    let fields = any::<(Option<String>, Option<u64>, Option<u64>, Option<u32>, i64, Vec<u8>)>();
    let leaf = fields.prop_map(|(name, varint, wide, narrow, signed, bytes)| {
        let prices = vec![1.5; bytes.len() % 3];
        Order { name, varint, wide, narrow, signed, bytes, prices, ..Order::default() }
    });
    (leaf.clone(), prop::option::of(leaf))
        .prop_map(|(order, parent)| Order { parent: parent.map(Box::new), ..order })
}

fn any_value() -> impl Strategy<Value = Value> {
    let leaf = prop_oneof![
        Just(Value::Null),
        any::<bool>().prop_map(Value::from),
        any::<i64>().prop_map(Value::from),
        any::<u64>().prop_map(Value::from),
        any::<u8>().prop_map(Value::from),
        "\\PC{0,40}".prop_map(Value::from),
    ];
    leaf.prop_recursive(3, 40, 4, |inner| {
        prop_oneof![
            vec(inner.clone(), 0..4).prop_map(Value::from),
            vec(("[ab01]", inner), 0..5).prop_map(Value::from_iter),
        ]
    })
}

/// In each format that a rule takes, with the setting that names it.
fn compressed(body: &[u8]) -> [(&'static str, Vec<u8>); 4] {
    let mut gzip = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
    let mut stream = snap::write::FrameEncoder::new(Vec::new());
    gzip.write_all(body).and(stream.write_all(body)).unwrap();
    [
        ("gzip", gzip.finish().unwrap()),
        ("zstd", zstd::encode_all(body, 1).unwrap()),
        ("snappy", snap::raw::Encoder::new().compress_vec(body).unwrap()),
        ("snappy", stream.into_inner().unwrap()),
    ]
}

fn key_under(compression: &str, body: &[u8]) -> Result<String, NoKey> {
    let rule = rule(json!({"key": "ID", "encoding": "json", "compression": compression}));
    rule.extract(body).map(String::from)
}

#[test]
fn first_of_takes_the_first_path_that_has_a_key() {
    let key = |body: &str| {
        key_in("json", json!({"first_of": ["after.id", "before.id"]}), body.as_bytes())
    };
    assert_eq!(key(r#"{"before":{"id":1},"after":{"id":2}}"#).as_deref(), Ok("2"));
    assert_eq!(key(r#"{"before":{"id":1},"after":null}"#).as_deref(), Ok("1"));
    assert_eq!(key(r#"{"before":{"id":1},"after":{"id":null}}"#).as_deref(), Ok("1"));
    assert_eq!(key(r#"{"after":{"id":[]}}"#), Err(NoKey::Unusable));
    assert_eq!(key("{}"), Err(NoKey::Missing));
}

#[test]
fn join_needs_every_field() {
    let body = br#"{"tenant":"acme","order":{"id":7}}"#;
    for (selector, key) in [
        (json!({"join": ["tenant", "order.id"]}), Ok("acme:7")),
        (json!({"join": ["order.id", "tenant"], "separator": ""}), Ok("7acme")),
        (json!({"join": ["tenant", "region"]}), Err(NoKey::Missing)),
    ] {
        assert_eq!(key_in("json", selector, body), key.map(String::from));
    }
}

#[test]
fn messagepack_has_more_kinds_of_value_than_json() {
    let deep = [&b"\x82\xa1x"[..], &[0x91; 100_000], b"\xc0\xa2ID\x07"].concat();
    for (path, body, key) in [
        ("ID", &b"\x82\xa1t\xd6\xff\0\0\0\0\xa2id\xa1k"[..], Ok("k")),
        ("ID", b"\x81\xc4\x02ID\xc4\x02\xff\x01", Ok("ff01")),
        ("ID", b"\x81\xa2ID\xcb\x41\xf0\0\0\0\0\0\0", Ok("4294967296")),
        ("3", b"\x81\x03\xa1k", Ok("k")),
        ("ID", &deep, Ok("7")),
        ("ID", b"\x81\xa2ID\xa1\xff", Err(NoKey::Unusable)),
        ("ID", b"\x81\xa2ID\x01\x01", Err(NoKey::NotMessagePack)),
        ("ID", b"\xdf\xff\xff\xff\xff", Err(NoKey::NotMessagePack)),
        ("ID", br#"{"ID":1}"#, Err(NoKey::NotMessagePack)),
    ] {
        assert_eq!(key_in("msgpack", path, body), key.map(String::from), "{body:x?}");
    }
}

/// `docs/keys.md` lists these.
#[test]
fn protobuf_cannot_tell_signs_defaults_or_text_without_a_schema() {
    let body = Order { signed: -1, zigzag: 5, bytes: vec![0xff, 1], ..Order::default() };
    let keys = ["5", "6", "7"].map(|path| key_in("protobuf", path, &body.encode_to_vec()).unwrap());
    assert_eq!(keys, ["18446744073709551615", "10", "ff01"]);
    let zero = Order { signed: 0, ..body }.encode_to_vec();
    assert_eq!(key_in("protobuf", "5", &zero), Err(NoKey::Missing));
    assert_eq!(key_in("protobuf", "1", br#"{"ID":1}"#), Err(NoKey::NotProtobuf));
}

#[test]
fn a_body_may_expand_to_the_limit_and_no_further() {
    let mut body = br#"{"ID":"k"}"#.to_vec();
    body.resize(compression::MAX_EXPANDED_MIB << 20, b' ');
    for expected in [Ok("k".to_owned()), Err(NoKey::ExpandsTooFar)] {
        compressed(&body).iter().for_each(|(name, it)| assert_eq!(key_under(name, it), expected));
        body.push(b' ');
    }
    let long = json!({"ID": "k".repeat(rule::MAX_EXPANDED_KEY + 1)}).to_string();
    assert_eq!(key_under("gzip", &compressed(long.as_bytes())[0].1), Err(NoKey::TooLong));
}

#[test]
fn a_message_of_no_known_topic_keeps_the_usual_key_or_has_the_one_that_the_rules_agree_on() {
    let by_its_name =
        |name: &str| (name.to_owned(), rule(json!({"key": name, "encoding": "json"})));
    let own = BTreeMap::from(["b", "c"].map(by_its_name));
    for (topics, body, key) in [
        ("b", r#"{"ID":1,"b":2}"#, Ok("2")),
        ("ab", r#"{"ID":1,"b":2}"#, Ok("1")),
        ("abc", r#"{"b":2}"#, Ok("2")),
        ("abc", r#"{"b":2,"c":3}"#, Err(NoKey::Ambiguous)),
        ("ab", "{}", Err(NoKey::NoRuleFits)),
    ] {
        let topics = Vec::from_iter(topics.chars().map(String::from));
        let rules = TopicRules::new(&Selector::default(), &own, &topics);
        assert_eq!(rules.extract(None, body.as_bytes()), key.map(Into::into), "{body}");
    }
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn json_and_messagepack_give_what_a_full_parse_has_at_the_path(
        value in any_value(),
        path in vec("[ab01]", 0..3),
    ) {
        let body = json!({"x": value});
        let found = body.pointer(&path.iter().fold("/x".to_owned(), |all, it| all + "/" + it));
        let expected = match found {
            Some(Value::String(text)) => Ok(text.clone()),
            Some(Value::Number(number)) => Ok(number.to_string()),
            Some(_) => Err(NoKey::Unusable),
            None => Err(NoKey::Missing),
        };
        let path = path.iter().fold("x".to_owned(), |all, it| all + "." + it);
        prop_assert_eq!(&key_in("json", &*path, body.to_string().as_bytes()), &expected);
        prop_assert_eq!(&key_in("msgpack", &*path, &rmp_serde::to_vec(&body).unwrap()), &expected);
    }

    #[test]
    fn protobuf_gives_what_prost_decodes_even_from_a_body_in_parts(parts in vec(order(), 1..4)) {
        let body = Vec::from_iter(parts.iter().flat_map(Message::encode_to_vec));
        let merged = Order::decode(&body[..]).unwrap();
        let parent = merged.parent.clone().unwrap_or_default();
        for (prefix, order) in [("", &merged), ("536870911.", &parent)] {
            let numbers = [order.varint, order.wide, order.narrow.map(u64::from)];
            let keys = numbers.map(|number| number.map(|it| it.to_string()));
            for (field, key) in (1..).zip([order.name.clone()].into_iter().chain(keys)) {
                let found = key_in("protobuf", format!("{prefix}{field}"), &body);
                prop_assert_eq!(found, key.ok_or(NoKey::Missing));
            }
        }
    }

    #[test]
    fn a_string_or_a_natural_number_is_one_key_in_every_encoding(name: String, number: u64) {
        let value = json!({"1": name, "2": number});
        let order = Order { name: Some(name.clone()), varint: Some(number), ..Order::default() };
        for (encoding, body) in [
            ("json", value.to_string().into_bytes()),
            ("msgpack", rmp_serde::to_vec(&value).unwrap()),
            ("protobuf", order.encode_to_vec()),
        ] {
            let key = key_in(encoding, json!({"join": ["1", "2"]}), &body);
            prop_assert_eq!(key, Ok(format!("{name}:{number}")));
        }
    }

    #[test]
    fn a_compressed_body_has_its_key_unless_it_is_cut(key: String, cut: prop::sample::Index) {
        for (name, body) in compressed(json!({"ID": key}).to_string().as_bytes()) {
            prop_assert!(key_under(name, &body[..cut.index(body.len())]).is_err());
            prop_assert_eq!(key_under(name, &body), Ok(key.clone()));
        }
    }

    #[test]
    fn a_messagepack_body_cut_short_has_no_key(value in any_value(), cut: prop::sample::Index) {
        let body = rmp_serde::to_vec(&json!({"ID": 1, "z": value})).unwrap();
        let cut = &body[..cut.index(body.len())];
        prop_assert_eq!(key_in("msgpack", "ID", cut), Err(NoKey::NotMessagePack));
    }
}
