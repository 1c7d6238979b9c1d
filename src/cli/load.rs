//! `load`, the load-test producer. It uses one connection, so each key's messages have an order.

use std::collections::BTreeSet;
use std::num::NonZeroU64;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use bytes::Bytes;
use bytesize::ByteSize;
use hdrhistogram::Histogram;
use indicatif::{ProgressBar, ProgressStyle};
use tokio::sync::mpsc::unbounded_channel;
use tokio::time::{Instant, sleep_until};

use super::output::print;
use super::workload::Workload;
use crate::config::{Config, Nsqd};
use crate::key::Rule;
use crate::nsq::{Body, Client, Http, Publisher, Receipt};
use crate::stream::sources::find_sources;
use crate::sys::text_file;

const MAX_BATCH: usize = 500;
const MAX_BATCH_BYTES: usize = 256 << 10;
const MAX_UNCONFIRMED_BATCHES: u64 = 8;

#[derive(clap::Args)]
pub struct Options {
    /// How many messages to publish [default with --file: each line once]
    #[arg(long, value_name = "N", required_unless_present = "file")]
    count: Option<u64>,
    /// How many distinct keys to make up
    #[arg(long, value_name = "K", default_value = "100", conflicts_with = "file")]
    keys: NonZeroU64,
    /// Messages a second [default: as fast as nsqd confirms them]
    #[arg(long, value_name = "R")]
    rate: Option<NonZeroU64>,
    /// Pad each body to this size, such as 200 or 4KiB
    #[arg(long, value_name = "B", default_value = "200", conflicts_with = "file")]
    size: ByteSize,
    /// Publish the lines of this file, one JSON object each, up to 1 GiB
    #[arg(long, value_name = "JSONL")]
    file: Option<PathBuf>,
    /// Which of source.topics to publish to [default: the first]
    #[arg(long)]
    topic: Option<String>,
    /// Publish even though other consumers of the topic will get these messages
    #[arg(long)]
    yes: bool,
}

struct Sent {
    body: Bytes,
    at: Instant,
}

impl Body for Sent {}

impl AsRef<[u8]> for Sent {
    fn as_ref(&self) -> &[u8] {
        &self.body
    }
}

pub async fn run(config: &Config, options: Options) -> Result<()> {
    config.sharding().context(super::NO_STREAM)?;
    let client = Client::for_command(config);
    let topic = options.topic.as_ref().unwrap_or(&config.source.topics[0]);
    super::require_source_topic(config, topic)?;
    let rule = config.source.rules().of(topic).clone();
    let is_json = rule == Rule::of_json(rule.key.clone());
    ensure!(is_json, "load publishes plain JSON, and the key of {topic} is {rule}");
    let (sources, _) = find_sources(config, &[], &client.http).await;
    let holders: Vec<_> =
        sources.iter().filter(|it| it.topic == *topic).map(|it| &it.nsqd).collect();
    // A home that lookupd does not list is not read as a source.
    let nsqd = holders.first().copied().unwrap_or(&config.nsq.nsqd[0]);
    let max_size = client
        .http
        .max_msg_size(nsqd)
        .await
        .with_context(|| format!("cannot reach nsqd {nsqd}"))?;
    let workload = match &options.file {
        Some(path) => Workload::replayed(text_file::read(path, ByteSize::gib(1))?, max_size)
            .with_context(|| format!("nothing of {} was published", path.display()))?,
        None => {
            ensure!(
                options.size.0 <= max_size as u64,
                "--size is above nsqd's limit of {max_size} bytes"
            );
            Workload::made(&rule.key, options.keys, options.size.0 as usize)?
        }
    };
    if !options.yes {
        require_no_other_channel(config, &client.http, nsqd, &holders, topic).await?;
    }
    let count = match &workload {
        Workload::Replayed(lines) => options.count.unwrap_or(lines.len() as u64),
        Workload::Made { .. } => options.count.unwrap_or_default(),
    };

    let started = Instant::now();
    let publisher = Publisher::start(&client, nsqd, Vec::new());
    let latency = publish(&publisher, topic, &workload, count, options.rate).await?;
    let seconds = started.elapsed().as_secs_f64();
    let [p50, p99, max] = [0.5, 0.99, 1.0].map(|at| latency.value_at_quantile(at) as f64 / 1e3);
    print(format_args!(
        "published {count} messages to {topic} on {nsqd} in {seconds:.2} s: {:.0} a second\n\
         publish latency: p50 {p50:.2} ms, p99 {p99:.2} ms, max {max:.2} ms",
        count as f64 / seconds
    ))
}

/// Every channel of a topic gets every message, so test data would reach real consumers.
async fn require_no_other_channel(
    config: &Config,
    http: &Http,
    nsqd: &Nsqd,
    holders: &[&Nsqd],
    topic: &str,
) -> Result<()> {
    let here = http.topic(nsqd, topic).await?;
    let mut others = BTreeSet::new();
    // An nsqd that creates a topic also creates the channels that lookupd knows.
    for lookupd in config.nsq.lookupd.iter().filter(|_| !here.exists()) {
        others.extend(http.lookup(lookupd, topic).await.unwrap_or_default().channels);
    }
    let mut channels = here.channels;
    for holder in holders {
        channels.extend(http.topic(holder, topic).await.unwrap_or_default().channels);
    }
    others.extend(channels.into_iter().map(|channel| channel.channel_name));
    others.remove(&config.source_channel());
    ensure!(
        others.is_empty(),
        "topic {topic} has channels that are not this cluster's ({}), and they would get every test \
         message; add --yes to publish anyway",
        Vec::from_iter(others).join(", ")
    );
    Ok(())
}

/// Returns the microseconds from publish to confirmation.
async fn publish(
    publisher: &Publisher<Sent>,
    topic: &str,
    workload: &Workload,
    count: u64,
    rate: Option<NonZeroU64>,
) -> Result<Histogram<u64>> {
    let style = ProgressStyle::with_template(
        "{wide_bar} {human_pos}/{human_len}, {per_sec:0}, {eta} left",
    )?;
    let progress = ProgressBar::new(count).with_style(style);
    let mut latency = Histogram::<u64>::new(3)?;
    let (topic, started) = (topic.into(), Instant::now());
    let due = |index: u64| {
        started
            + rate.map_or(Duration::ZERO, |rate| {
                Duration::from_secs_f64(index as f64 / rate.get() as f64)
            })
    };
    let batch_size = (MAX_BATCH_BYTES / workload.body(0).len()).clamp(1, MAX_BATCH);
    let (receipts, mut inbox) = unbounded_channel();
    let mut sent = 0;
    while latency.len() < count {
        let (now, has_room) = (
            Instant::now(),
            sent < count && sent - latency.len() < MAX_UNCONFIRMED_BATCHES * batch_size as u64,
        );
        if has_room && due(sent) <= now {
            let batch = (sent..count).take(batch_size).take_while(|&index| due(index) <= now);
            let batch: Vec<_> =
                batch.map(|index| Sent { body: workload.body(index), at: now }).collect();
            sent += batch.len() as u64;
            publisher.publish(&topic, batch, &receipts);
            continue;
        }
        tokio::select! {
            () = sleep_until(due(sent)), if has_room => {}
            Some(receipt) = inbox.recv() => match receipt {
                Receipt::Confirmed(batch) => {
                    latency.record_n(batch[0].at.elapsed().as_micros() as u64, batch.len() as u64)?;
                    progress.inc(batch.len() as u64);
                }
                Receipt::TooLarge(_) => bail!("a message is above nsqd's --max-msg-size"),
            },
        }
    }
    progress.finish_and_clear();
    Ok(latency)
}
