//! The rules that span settings, or that a setting's type cannot state.

use std::collections::BTreeSet;
use std::fmt::Display;
use std::ops::RangeInclusive;
use std::time::Duration;

use super::parse::Fault;
use super::{Config, HandlerKind, check_name};

const MAX_SHARDS: u32 = 1024;
const MAX_CONCURRENCY: usize = 100_000;
const MAX_WINDOW: usize = 10_000_000;
const DURATIONS: RangeInclusive<Duration> = Duration::from_millis(1)..=Duration::from_hours(24);
/// Keeps `msg_timeout` under nsqd's default `--max-msg-timeout`.
const MAX_LEASE_TTL: u64 = 600;

impl Config {
    pub(super) fn validate(&self) -> Result<(), Fault> {
        let layout = self.layout();
        let shard_count = layout.shard_count.get();
        at_most("shards.count", shard_count, MAX_SHARDS)?;
        at_most("handler.concurrency", self.handler.concurrency.get(), MAX_CONCURRENCY)?;
        at_most("window.messages", self.window.messages.get(), MAX_WINDOW)?;
        at_most("recovery.messages", self.recovery.messages.get(), MAX_WINDOW)?;
        require("window.bytes", self.window.bytes >= 1 << 10, "must be at least 1KiB")?;
        require("recovery.bytes", self.recovery.bytes >= 1 << 10, "must be at least 1KiB")?;
        for (setting, duration) in [
            ("drain_timeout", self.drain_timeout),
            ("handler.backoff", self.handler.backoff),
            ("handler.max_backoff", self.handler.max_backoff),
            ("handler.timeout", self.handler.timeout),
            ("handler.unavailable_after", self.handler.unavailable_after),
        ] {
            require(setting, DURATIONS.contains(&duration), "must be from 1ms to 24h")?;
        }
        let cap = humantime::format_duration(self.handler.max_backoff);
        let under_cap = self.handler.backoff <= self.handler.max_backoff;
        require(
            "handler.backoff",
            under_cap,
            format!("must be at most handler.max_backoff, {cap}"),
        )?;

        distinct("nsq.nsqd", &layout.homes)?;
        distinct("source.topics", &self.source.topics)?;
        if let Some(etcd) = &self.etcd {
            distinct("etcd.endpoints", &etcd.endpoints)?;
            let ttl = etcd.lease_ttl;
            let fits = ttl.subsec_nanos() == 0 && (2..=MAX_LEASE_TTL).contains(&ttl.as_secs());
            require("etcd.lease_ttl", fits, "must be whole seconds, from 2s to 10m")?;
        }

        name("cluster", &self.cluster)?;
        for own in [self.redrive_topic(), self.why_topic()] {
            name("cluster", &own)?;
            let is_apart = !layout.writes_to(&own) && !self.source.topics.contains(&own);
            require(
                "cluster",
                is_apart,
                format!("{own:?} is the cluster's own topic, and no setting may name it"),
            )?;
        }
        name("source.channel", &self.source_channel())?;
        name("shards.channel", &layout.shard_channel)?;
        name("dead_letter.topic", &layout.dead_letter_topic)?;
        name("shards.topic", &layout.topic(shard_count - 1))?;
        require("shards.topic", layout.shard_topic.contains("{shard}"), "must contain {shard}")?;
        let dead_is_apart = layout.shards().all(|n| layout.topic(n) != layout.dead_letter_topic);
        require("dead_letter.topic", dead_is_apart, "must not be a shard topic")?;
        for topic in &self.source.topics {
            name("source.topics", topic)?;
            let problem = format!("{topic:?} must not also be a shard or dead-letter topic");
            require("source.topics", !layout.writes_to(topic), problem)?;
        }
        self.validate_handler()
    }

    fn validate_handler(&self) -> Result<(), Fault> {
        let (handler, missing) = (&self.handler, "is required for this handler.type");
        match handler.kind {
            HandlerKind::Http => require("handler.url", handler.url.is_some(), missing),
            HandlerKind::Exec => require("handler.run", !handler.run.is_empty(), missing),
            HandlerKind::Nsq => {
                require("handler.listen", handler.listen.is_some(), missing)?;
                let problem = "must list one topic for the nsq handler, whose consumers subscribe to its name";
                require("source.topics", self.source.topics.len() == 1, problem)
            }
            HandlerKind::Stdout | HandlerKind::Discard | HandlerKind::None => Ok(()),
        }
    }
}

fn require(setting: &str, holds: bool, problem: impl Display) -> Result<(), Fault> {
    if holds {
        return Ok(());
    }
    Err(Fault { setting: setting.to_owned(), problem: problem.to_string() })
}

fn at_most<T: PartialOrd + Display>(setting: &str, value: T, most: T) -> Result<(), Fault> {
    require(setting, value <= most, format!("{value} must be from 1 to {most}"))
}

fn name(setting: &str, name: &str) -> Result<(), Fault> {
    check_name(name).or_else(|problem| require(setting, false, problem))
}

fn distinct<T: Display>(setting: &str, items: &[T]) -> Result<(), Fault> {
    require(setting, !items.is_empty(), "must list at least one")?;
    let mut seen = BTreeSet::new();
    items.iter().map(T::to_string).try_for_each(|item| {
        require(setting, seen.insert(item.clone()), format!("lists {item:?} twice"))
    })
}
