//! What the unit tests share.

use proptest::test_runner::{Config as Properties, RngSeed};

use crate::config::{Config, Job, Layout};
use crate::nsq::MessageId;
use crate::plan::Incarnation;

pub const MINIMAL_CONFIG: &str = "cluster: c
nsq: {nsqd: ['127.0.0.1:4150']}
source: {topics: [in]}
shards: {count: 6}
handler: {type: discard}
";

/// The same cases on every run. Set `PROPTEST_RNG_SEED` for others.
pub fn seeded() -> Properties {
    let mut properties = Properties { failure_persistence: None, ..Properties::default() };
    if properties.rng_seed == RngSeed::Random {
        properties.rng_seed = RngSeed::Fixed(1);
    }
    properties
}

pub fn layout(shards: u32) -> Layout {
    let yaml = MINIMAL_CONFIG.replace("count: 6", &format!("count: {shards}"));
    Config::parse("test", &yaml, []).unwrap().layout().unwrap()
}

/// The job `j`, with these further settings.
pub fn job(settings: &str) -> Job {
    let yaml = format!("cluster: c\njobs: [{{name: j, run: [x], {settings}}}]");
    Config::parse("test", &yaml, []).unwrap().jobs.remove(0)
}

pub fn incarnation(id: &str, lease: i64) -> Incarnation {
    Incarnation { id: id.to_owned(), lease, ttl_ms: 5000 }
}

/// The ID that nsqd would write for the number `n`.
pub fn id(n: u64) -> MessageId {
    <[u8; 16]>::try_from(format!("{n:016x}").as_bytes()).unwrap().into()
}
