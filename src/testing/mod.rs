//! What the unit tests share.

use std::collections::BTreeSet;
use std::path::Path;
use std::process::{Child, Command};
use std::sync::Once;
use std::time::Duration;

use proptest::test_runner::{Config as Properties, RngSeed};
use tokio::time::Instant;

use crate::config::{Address, Config, Job, LeaderConsumes, Nsqd, OnMissingKey};
use crate::key::Keys;
use crate::nsq::parking::{Pace, Parking};
use crate::nsq::subscription::shelves::ShelfEvent;
use crate::nsq::{Budget, Load, Message, MessageId};
use crate::plan::{self, Facts};
use crate::records::pack::Origin;
use crate::records::{Epoch, Incarnation, Layout, Lease, MemberRecord, Reach, Report, State};
use crate::stream::key_rule::KeyRule;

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

pub fn config(shards: u32) -> Config {
    let yaml = MINIMAL_CONFIG.replace("count: 6", &format!("count: {shards}"));
    Config::parse("test", &yaml, []).unwrap()
}

pub fn layout(shards: u32) -> Layout {
    Layout::of_file(&config(shards)).unwrap()
}

/// The job `j`, with these further settings.
pub fn job(settings: &str) -> Job {
    let yaml = format!("cluster: c\njobs: [{{name: j, run: [x], {settings}}}]");
    Config::parse("test", &yaml, []).unwrap().jobs.remove(0)
}

pub fn incarnation(id: &str, lease: i64) -> Incarnation {
    Incarnation { id: id.to_owned(), lease: Lease(lease), ttl_ms: 5000, demote_ms: 0 }
}

/// A clock that stands still, so that epochs must rise without its help, and nobody has stopped.
pub fn facts<'a>(me: &'a Incarnation, config: &'a Config) -> Facts<'a> {
    Facts {
        me,
        config,
        leader_consumes: LeaderConsumes::Auto,
        leaving: false,
        unix_ms: 0,
        epoch_floor: Epoch::NONE,
        has_stopped: &|_, _| false,
        vacant_for: Duration::ZERO,
        led_for: Duration::ZERO,
        promoted: None,
    }
}

/// These members, each with lease 1 and a ready handler, just after `a` was elected.
pub fn led_by_a(ids: &[&str]) -> State {
    let mut state = State::default();
    for id in ids {
        let report = Report { consumes: true, ..Report::default() };
        state
            .members
            .insert((*id).to_owned(), MemberRecord { incarnation: incarnation(id, 1), report });
    }
    let election = plan::next_changes(&state, &facts(&incarnation("a", 1), &config(1))).remove(0);
    election.edits.into_iter().for_each(|edit| _ = state.apply(edit));
    state
}

/// One nsqd for each letter.
pub fn nsqds(hosts: &str) -> BTreeSet<Nsqd> {
    let at = |host: char, port| Address::new(&host.to_string(), port);
    hosts.chars().map(|host| Nsqd { tcp: at(host, 4150), http: at(host, 4151) }).collect()
}

pub fn set_reach(state: &mut State, id: &str, unreachable: &str, proved: &str) {
    state.members.get_mut(id).unwrap().report.reach =
        Reach { unreachable: nsqds(unreachable), proved: nsqds(proved) };
}

/// The ID that nsqd would write for the number `n`.
pub fn id(n: u64) -> MessageId {
    MessageId::from_number(n)
}

/// A message with no key.
pub fn message(n: u64) -> Message {
    Message::new(id(n), 0, "x")
}

/// A message in which [`key_rule`] finds `key`.
pub fn keyed(n: u64, key: &str) -> Message {
    Message { body: format!(r#"{{"ID":"{key}"}}"#).into(), ..message(n) }
}

pub fn origin(topic: &str) -> Origin {
    Origin { nsqd: "n:1".to_owned(), topic: topic.to_owned() }
}

pub fn key_rule() -> KeyRule {
    KeyRule::new(Keys::Rules(config(1).source.rules().into()), OnMissingKey::DeadLetter)
}

/// Of a channel that has no parked shelves.
pub fn parking(now: Instant) -> Parking {
    let room = Load { messages: 100_000, bytes: 100 << 20 };
    let mut parking =
        Parking::new(origin("t"), 1, &Budget::new(room, room), Duration::from_secs(3), now);
    parking.advance(Pace::Stopped, now);
    parking.handle(ShelfEvent::Listed(Ok(Vec::new())), |_| None, now);
    parking.advance(Pace::Stopped, now);
    parking.take_actions();
    parking
}

/// One of the servers that `scripts/build-servers` pins, built on first use.
pub fn server(name: &str) -> Command {
    static BUILD: Once = Once::new();
    let root = Path::new(env!("CARGO_MANIFEST_DIR"));
    BUILD.call_once(|| {
        let built = Command::new(root.join("scripts/build-servers")).status();
        assert!(built.unwrap().success(), "the servers did not build; is Go installed?");
    });
    Command::new(root.join(".tools/bin").join(name))
}

/// Killed when it is dropped.
pub struct Process(pub Child);

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}
