//! `locate`: where a key lives, or which key a sample message has.

use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use bytesize::ByteSize;
use tokio::time::timeout;

use super::output::{print, printable};
use super::remote::Remote;
use super::status::fetch;
use crate::cluster::RecordReader;
use crate::config::Config;
use crate::key::{Rule, Selector, shard_of};
use crate::records::{KeyAction, Layout};
use crate::status::Place;

/// Where a key lives is worth knowing even if its owner is dead.
const OWNER_PATIENCE: Duration = Duration::from_secs(2);
const MAX_SAMPLE: ByteSize = ByteSize::mib(64);

#[derive(clap::Args)]
pub struct Options {
    #[arg(
        allow_negative_numbers = true,
        required_unless_present = "body",
        conflicts_with = "body"
    )]
    key: Option<String>,
    /// Show the key of the message in this file, or - for stdin, by the config alone
    #[arg(long, value_name = "FILE")]
    body: Option<PathBuf>,
    /// The source topic that the message is for, if the topics' rules differ
    #[arg(long, conflicts_with = "key")]
    topic: Option<String>,
}

pub async fn run(config: &Config, Options { key, body, topic }: Options) -> Result<()> {
    let file = Layout::of_file(config).context(super::NO_STREAM)?;
    let Some(body) = body else {
        return locate_key(config, &file, &key.expect("clap requires one of the two")).await;
    };
    let rule = rule_for(config, topic.as_ref())?;
    let body = read_sample(&body).with_context(|| format!("cannot read {}", body.display()))?;
    match rule.extract(&body) {
        Ok(key) => print(format_args!(
            "{}\nrule   {}",
            lines(&key, &Place::of(&key, &file)),
            printable(&rule.to_string())
        )),
        Err(_) => bail!("it has no key by the rule {rule}: {}", why_none(&rule, &body)),
    }
}

fn rule_for(config: &Config, topic: Option<&String>) -> Result<Rule> {
    let (topics, rules) = (&config.source.topics, config.source.rules());
    let rule = rules.of(topic.unwrap_or(&topics[0]));
    match topic {
        Some(topic) => super::require_source_topic(config, topic)?,
        None => ensure!(
            topics.iter().all(|it| rules.of(it) == rule),
            "the topics' rules differ, so name one with --topic: {}",
            topics.join(", ")
        ),
    }
    Ok(rule.clone())
}

/// Byte for byte, as nsqd would have it.
fn read_sample(path: &Path) -> Result<Vec<u8>> {
    let input: Box<dyn Read> =
        if path == "-" { Box::new(std::io::stdin()) } else { Box::new(File::open(path)?) };
    let mut body = Vec::new();
    input.take(MAX_SAMPLE.0 + 1).read_to_end(&mut body)?;
    ensure!(body.len() as u64 <= MAX_SAMPLE.0, "it is larger than {MAX_SAMPLE}");
    Ok(body)
}

/// For each path that gives no key, unless all fail alike.
fn why_none(rule: &Rule, body: &[u8]) -> String {
    let outcome = |key| Rule { key, ..rule.clone() }.extract(body).err();
    let paths = rule.key.paths().iter();
    let reasons = Vec::from_iter(paths.map(|it| (it, outcome(Selector::Path(it.clone())))));
    match outcome(rule.key.clone()) {
        Some(why) if reasons.iter().all(|(_, it)| *it == reasons[0].1) => why.to_string(),
        _ => {
            let failed =
                reasons.iter().filter_map(|&(path, why)| Some(format!("at {path}, {}", why?)));
            Vec::from_iter(failed).join("; ")
        }
    }
}

async fn locate_key(config: &Config, file: &Layout, key: &str) -> Result<()> {
    let etcd = RecordReader::new(config);
    let (place, waiting) = match fetch(config, etcd.as_ref()).await {
        Ok(mut status) => {
            let count = status.shard_count.try_into().context("the cluster has no shards")?;
            let it = status.shards.swap_remove(shard_of(key, count).index());
            let waiting = waiting(config, key, it.backlog.is_some()).await;
            (Place { shard: it.shard, topic: it.topic, home: it.home, owner: it.owner }, waiting)
        }
        Err(error) => {
            tracing::warn!(
                "{error:#}; going by the file, which the cluster's layout may differ from"
            );
            let unknown = "unknown".to_owned();
            (Place { owner: Some(unknown.clone()), ..Place::of(key, file) }, unknown)
        }
    };
    let (owner, waiting) = (place.owner.as_deref().unwrap_or("none"), printable(&waiting));
    print(format_args!("{}\nowner  {owner}\nwaits  {waiting}", lines(key, &place)))
}

fn lines(key: &str, Place { shard, topic, home, .. }: &Place) -> String {
    format!("key    {key:?}\nshard  {shard}\ntopic  {topic}\nhome   {home}")
}

/// How many of a key's messages wait, and why.
async fn waiting(config: &Config, key: &str, home_answers: bool) -> String {
    let report = async { Remote::open(config).await?.act_on_key(key, KeyAction::Show(0)).await };
    let report = timeout(OWNER_PATIENCE, report).await.context("its owner did not answer");
    match report.flatten().map(|report| report.waiting) {
        Ok(Some(waiting)) => waiting.summary(),
        _ if !home_answers => "all of its messages, since its home does not answer".to_owned(),
        Ok(None) => "none at its owner".to_owned(),
        Err(error) => format!("unknown: {error:#}"),
    }
}
