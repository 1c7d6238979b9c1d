//! The rules that span settings, or that a setting's type cannot state.

use std::collections::BTreeSet;
use std::fmt::Display;
use std::ops::RangeInclusive;
use std::time::Duration;

use super::error::Fault;
use super::{Config, HandlerKind, Job, ShardFormat, Sharding, Tls, check_name, shard_topic};
use crate::key::Shard;

pub const MAX_SHARDS: u32 = 1024;
/// Every member sees every heartbeat, so etcd's work grows with the square of this.
pub const MAX_MEMBERS: usize = 256;
const MAX_HOMES: usize = 128;
/// The leader subscribes to each source topic on every nsqd that has it.
const MAX_SOURCE_TOPICS: usize = 64;
const MAX_JOBS: usize = 100;
const MAX_ITEMS: u32 = 10_000_000;
/// One etcd record lists all of a job's items in progress, so this bounds its size.
const MAX_JOB_CONCURRENCY: usize = 32;
const MAX_ADDRESS: usize = 300;
const MAX_CONCURRENCY: usize = 100_000;
const MAX_BATCH: usize = 10_000;
const MAX_LINGER: Duration = Duration::from_mins(1);
const MAX_WINDOW: usize = 10_000_000;
const DURATIONS: RangeInclusive<Duration> = Duration::from_millis(1)..=Duration::from_hours(24);
/// Keeps `msg_timeout` under nsqd's default `--max-msg-timeout`.
const MAX_LEASE_TTL: u64 = 600;

impl Config {
    pub(super) fn validate(&self) -> Result<(), Fault> {
        self.validate_sections()?;
        require(
            "etcd",
            self.etcd.is_some() || self.shards.is_some() || !self.jobs.is_empty(),
            "is required, unless the file has a stream (nsq, source, shards and handler) or jobs",
        )
    }

    /// The rules for the sections that are there.
    pub(super) fn validate_sections(&self) -> Result<(), Fault> {
        name("cluster", &self.cluster)?;
        at_most("handler.concurrency", self.handler.concurrency.get(), MAX_CONCURRENCY)?;
        at_most("window.messages", self.window.messages.get(), MAX_WINDOW)?;
        at_most("recovery.messages", self.recovery.messages.get(), MAX_WINDOW)?;
        require("window.bytes", self.window.bytes >= 1 << 10, "must be at least 1KiB")?;
        require("recovery.bytes", self.recovery.bytes >= 1 << 10, "must be at least 1KiB")?;
        for (setting, duration) in [
            ("drain_timeout", self.drain_timeout),
            ("source.max_wait", self.source.max_wait),
            ("handler.backoff", self.handler.backoff),
            ("handler.max_backoff", self.handler.max_backoff),
            ("handler.timeout", self.handler.timeout),
            ("handler.unavailable_after", self.handler.unavailable_after),
        ] {
            lasts(setting, duration)?;
        }
        let cap = humantime::format_duration(self.handler.max_backoff);
        let under_cap = self.handler.backoff <= self.handler.max_backoff;
        require(
            "handler.backoff",
            under_cap,
            format!("must be at most handler.max_backoff, {cap}"),
        )?;

        if let Some(etcd) = &self.etcd {
            distinct("etcd.endpoints", &etcd.endpoints)?;
            let ttl = etcd.lease_ttl;
            let fits = ttl.subsec_nanos() == 0 && (2..=MAX_LEASE_TTL).contains(&ttl.as_secs());
            require("etcd.lease_ttl", fits, "must be whole seconds, from 2s to 10m")?;
            let paired = etcd.user.is_some() == etcd.password.is_some();
            require("etcd.user", paired, "and etcd.password go together")?;
            key_pair("etcd.tls", &etcd.tls)?;
        }
        for (setting, address) in [
            ("admin.listen", Some(&self.admin.listen)),
            ("handler.listen", self.handler.listen.as_ref()),
            ("handler.advertise", self.handler.advertise.as_ref()),
        ] {
            let is_plain = address.is_none_or(|it| !it.https);
            require(setting, is_plain, "must be host:port, since a member serves no TLS")?;
        }
        key_pair("nsq.tls", &self.nsq.tls)?;
        key_pair("handler.tls", &self.handler.tls)?;
        if let Some(sharding) = self.sharding() {
            self.validate_sharding(&sharding)?;
        }
        self.validate_handler()?;
        self.validate_jobs()?;
        self.validate_leadership()
    }

    /// Whether `sharding`, with the file's count or that of a reshard, fits the other settings.
    pub fn validate_sharding(&self, sharding: &Sharding) -> Result<(), Fault> {
        let shard_count = sharding.shard_count.get();
        at_most("shards.count", shard_count, MAX_SHARDS)?;
        let topic_of = |shard| shard_topic(&sharding.shard_topic, shard);
        let is_shard_topic =
            |topic: &str| Shard::all(shard_count).any(|shard| topic_of(shard) == topic);
        let is_written = |topic: &str| topic == sharding.dead_letter_topic || is_shard_topic(topic);
        lists_at_most("nsq.nsqd", &sharding.homes, MAX_HOMES)?;
        lists_at_most("source.topics", &self.source.topics, MAX_SOURCE_TOPICS)?;
        distinct("nsq.nsqd", &sharding.homes)?;
        distinct("source.topics", &self.source.topics)?;
        for own in [self.redrive_topic(), self.why_topic()] {
            name("cluster", &own)?;
            let is_apart = !is_written(&own) && !self.source.topics.contains(&own);
            require(
                "cluster",
                is_apart,
                format!("{own:?} is the cluster's own topic, and no setting may name it"),
            )?;
        }
        name("source.channel", &self.source_channel())?;
        name("shards.channel", &sharding.shard_channel)?;
        name("dead_letter.topic", &sharding.dead_letter_topic)?;
        name("shards.topic", &topic_of(Shard(shard_count - 1)))?;
        require("shards.topic", sharding.shard_topic.contains("{shard}"), "must contain {shard}")?;
        let dead_is_apart = !is_shard_topic(&sharding.dead_letter_topic);
        require("dead_letter.topic", dead_is_apart, "must not be a shard topic")?;
        for topic in &self.source.topics {
            name("source.topics", topic)?;
            let problem = format!("{topic:?} must not also be a shard or dead-letter topic");
            require("source.topics", !is_written(topic), problem)?;
        }
        validate_topic_rules(sharding)
    }

    fn validate_jobs(&self) -> Result<(), Fault> {
        lists_at_most("jobs", &self.jobs, MAX_JOBS)?;
        if !self.jobs.is_empty() {
            distinct("jobs", &Vec::from_iter(self.jobs.iter().map(|job| &job.name)))?;
        }
        self.jobs.iter().enumerate().try_for_each(|(index, job): (_, &Job)| {
            let setting = |name| format!("jobs[{index}].{name}");
            name(&setting("name"), &job.name)?;
            command(&setting("run"), &job.run)?;
            at_most(&setting("items"), job.items.map_or(1, u32::from), MAX_ITEMS)?;
            at_most(&setting("concurrency"), job.concurrency.get(), MAX_JOB_CONCURRENCY)?;
            lasts(&setting("timeout"), job.timeout)?;
            lasts(&setting("backoff"), job.backoff)
        })
    }

    fn validate_leadership(&self) -> Result<(), Fault> {
        let settings = &self.leadership;
        lasts("leadership.timeout", settings.timeout)?;
        lasts("leadership.demote_timeout", settings.demote_timeout)?;
        lasts("leadership.rank_timeout", settings.rank_timeout)?;
        lasts("leadership.grace", settings.grace.max(*DURATIONS.start()))?;
        if let Some(probe) = &settings.probe {
            command("leadership.probe.run", &probe.run)?;
            lasts("leadership.probe.interval", probe.interval)?;
            lasts("leadership.probe.timeout", probe.timeout)?;
        }
        let is_short = settings.advertise.as_ref().is_none_or(|it| it.len() <= MAX_ADDRESS);
        require("leadership.advertise", is_short, format!("must be at most {MAX_ADDRESS} bytes"))?;
        require(
            "leadership.state_file",
            settings.state_file.is_none() || self.shards.is_none(),
            "is only for a cluster without shards: a restarted router must recover its order",
        )
    }

    fn validate_handler(&self) -> Result<(), Fault> {
        let (handler, missing) = (&self.handler, "is required for this handler.type");
        if let Some(batch) = handler.batch {
            at_most("handler.batch.messages", batch.messages.get(), MAX_BATCH)?;
            require("handler.batch.bytes", batch.bytes >= 1 << 10, "must be at least 1KiB")?;
            require("handler.batch.linger", batch.linger <= MAX_LINGER, "must be at most 1m")?;
        }
        match handler.kind {
            HandlerKind::Http => require("handler.url", handler.url.is_some(), missing),
            HandlerKind::Exec => require("handler.run", !handler.run.is_empty(), missing),
            HandlerKind::Nsq => {
                require("handler.listen", handler.listen.is_some(), missing)?;
                require("handler.events", !handler.events, "cannot be told to NSQ consumers")?;
                if let Some(channel) = &handler.channel {
                    // No nsqd sees this name, so an ephemeral one loses nothing.
                    name("handler.channel", channel.strip_suffix("#ephemeral").unwrap_or(channel))?;
                }
                let problem = "must list one topic for the nsq handler, whose consumers subscribe to its name";
                require("source.topics", self.source.topics.len() == 1, problem)
            }
            HandlerKind::Stdout | HandlerKind::Discard | HandlerKind::None => Ok(()),
        }
    }
}

fn validate_topic_rules(sharding: &Sharding) -> Result<(), Fault> {
    sharding.topic_rules.iter().try_for_each(|(topic, rule)| {
        if let Some(path) = rule.impossible_path().map(ToString::to_string) {
            let problem = format!(
                "{topic:?} is protobuf, so its key must be field numbers such as \"2.1\", not {path:?}"
            );
            return Err(Fault::new("source.topics", problem));
        }
        let problem = format!(
            "{topic:?} has a key, encoding or compression of its own, which needs shards.format: packed"
        );
        require("source.topics", sharding.shard_format == ShardFormat::Packed, problem)
    })
}

fn require(setting: &str, holds: bool, problem: impl Display) -> Result<(), Fault> {
    if holds {
        return Ok(());
    }
    Err(Fault::new(setting, problem))
}

fn at_most<T: PartialOrd + Display>(setting: &str, value: T, most: T) -> Result<(), Fault> {
    require(setting, value <= most, format!("{value} must be from 1 to {most}"))
}

fn lists_at_most<T>(setting: &str, items: &[T], most: usize) -> Result<(), Fault> {
    require(setting, items.len() <= most, format!("lists {}, and the limit is {most}", items.len()))
}

fn lasts(setting: &str, duration: Duration) -> Result<(), Fault> {
    require(setting, DURATIONS.contains(&duration), "must be from 1ms to 24h")
}

fn command(setting: &str, words: &[String]) -> Result<(), Fault> {
    require(setting, !words.is_empty(), "must list a program and its arguments, as in [./x.sh, -v]")
}

fn key_pair(setting: &str, tls: &Option<Tls>) -> Result<(), Fault> {
    let paired = tls.as_ref().is_none_or(|tls| tls.cert_file.is_some() == tls.key_file.is_some());
    require(setting, paired, "must have both cert_file and key_file, or neither")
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
