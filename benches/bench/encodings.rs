//! Routing by a key in each encoding, beside JSON.

use std::io::Write;

use prost::Message;
use serde::Serialize;

use crate::stand::{Format, IN_MEMORY, KEYS, Stand};
use crate::support::wire::Wire;
use crate::{Target, median, row};

const COUNT: u64 = 500_000;

/// About 200 bytes in each encoding.
#[derive(Serialize, prost::Message)]
struct Body {
    #[serde(rename = "ID")]
    #[prost(string, tag = "1")]
    id: String,
    #[prost(uint64, tag = "2")]
    seq: u64,
    #[prost(string, tag = "3")]
    pad: String,
}

type Encode = fn(&Body) -> Vec<u8>;

fn json(body: &Body) -> Vec<u8> {
    serde_json::to_vec(body).unwrap()
}

fn gzip(body: &Body) -> Vec<u8> {
    let mut encoder = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
    encoder.write_all(&json(body)).unwrap();
    encoder.finish().unwrap()
}

fn rate(rule: &str, bodies: &[Vec<u8>]) -> f64 {
    let stand = Stand::new(IN_MEMORY);
    stand.reconfigure("[in]", &format!("[{{name: in, {rule}}}]"));
    let _router = stand.with(Format::Packed).router();
    stand.fill_by(COUNT, || {
        let mut wire = [Wire::to(&stand.nsqd.tcp, "in")];
        for _ in 0..COUNT / KEYS {
            wire[0].bodies.extend(bodies);
            Wire::publish_all(&mut wire);
        }
    });
    let rate = stand.time(COUNT, || COUNT - stand.nsqd.backlog("in"));
    assert_eq!(stand.nsqd.backlog("test.dead"), 0);
    rate
}

pub fn routing() {
    let contestants: [(&str, Encode, Target); _] = [
        ("encoding: json", json, Target::None),
        ("encoding: msgpack", |it| rmp_serde::to_vec_named(it).unwrap(), Target::AtLeast(0.9)),
        ("encoding: protobuf, key: 1", Message::encode_to_vec, Target::AtLeast(0.9)),
        ("compression: gzip", gzip, Target::None),
        ("compression: zstd", |it| zstd::bulk::compress(&json(it), 1).unwrap(), Target::None),
        (
            "compression: snappy",
            |it| snap::raw::Encoder::new().compress_vec(&json(it)).unwrap(),
            Target::None,
        ),
    ];
    let body = |key| Body { id: format!("key-{key}"), seq: 1, pad: "x".repeat(164) };
    let round = |_| {
        contestants.map(|(rule, encode, _)| {
            rate(rule, &Vec::from_iter((0..KEYS).map(|key| encode(&body(key)))))
        })
    };
    let rounds = Vec::from_iter((0..5).map(round));
    let of = |n: usize| median(rounds.iter().map(|round| round[n]));
    for (n, (rule, _, target)) in contestants.into_iter().enumerate().skip(1) {
        row(&format!("Routing with `{rule}`, beside JSON, messages/s"), of(n), Some(of(0)), target);
    }
}
