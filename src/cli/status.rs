//! `status` and `locate`.

use std::fmt::Display;
use std::time::Duration;

use anyhow::{Context, Result};
use comfy_table::{Table, presets};

use super::print;
use crate::admin::Status;
use crate::cluster;
use crate::config::Config;
use crate::key::{Shard, shard_of};
use crate::nsq::Http;

pub async fn show(config: &Config, json: bool) -> Result<()> {
    let status = fetch(config).await?;
    print(if json { serde_json::to_string_pretty(&status)? } else { render(&status) })
}

pub async fn locate(config: &Config, key: &str) -> Result<()> {
    let (shard, topic, home, owner) = match fetch(config).await {
        Ok(mut status) => {
            let found = status.shards.swap_remove(shard_of(key, status.shard_count) as usize);
            (found.shard, found.topic, found.home, found.owner.unwrap_or_else(|| "none".to_owned()))
        }
        Err(error) => {
            tracing::warn!(
                "{error:#}; going by the file, which the cluster's layout may differ from"
            );
            let layout = config.layout().expect("a stream");
            let shard = shard_of(key, layout.shard_count);
            (shard, layout.topic(shard), layout.home(shard).to_string(), "unknown".to_owned())
        }
    };
    print(format_args!(
        "key    {key:?}\nshard  {shard}\ntopic  {topic}\nhome   {home}\nowner  {owner}"
    ))
}

async fn fetch(config: &Config) -> Result<Status> {
    match &config.etcd {
        Some(etcd) => {
            Ok(Status::gather(config, &cluster::read(config, etcd).await?, &Http::new(&config.nsq))
                .await)
        }
        None => {
            anyhow::bail!("todo")
        }
    }
}

fn render(status: &Status) -> String {
    let leader = status.leader.as_deref();
    let members = status.members.iter().map(|member| {
        let role = if leader == Some(&member.id) { "leader" } else { "follower" };
        let role = format!("{role}{}", if member.leaving { ", leaving" } else { "" });
        [member.id.clone(), role, ranges(&member.shards), member.admin.clone()]
    });
    let shards = status.shards.iter().map(|it| {
        [
            it.shard.to_string(),
            or_dash(it.owner.as_ref()),
            or_dash(it.backlog),
            it.topic.clone(),
            it.home.clone(),
        ]
    });
    let sources =
        status.sources.iter().map(|it| [it.topic.clone(), or_dash(it.backlog), it.nsqd.clone()]);
    let of_members = status.members.iter().flat_map(|member| {
        member.notices.iter().map(|notice| format!("! {}: {notice}", member.id))
    });
    let notices: Vec<_> =
        status.notices.iter().map(|notice| format!("! {notice}")).chain(of_members).collect();
    let sections = [
        format!(
            "cluster {}: {} shards, leader {}",
            status.cluster,
            status.shard_count,
            leader.unwrap_or("none")
        ),
        table(["MEMBER", "ROLE", "SHARDS", "ADMIN"], members),
        table(["SHARD", "OWNER", "BACKLOG", "TOPIC", "HOME"], shards),
        table(["SOURCE", "BACKLOG", "NSQD"], sources),
        notices.join("\n"),
    ];
    sections.join("\n\n").trim_end().to_owned()
}

pub fn table<const N: usize>(header: [&str; N], rows: impl Iterator<Item = [String; N]>) -> String {
    let mut table = Table::new();
    table.load_style(presets::NOTHING).set_header(header).add_rows(rows);
    table.column_iter_mut().for_each(|column| _ = column.set_padding((0, 2)));
    table.trim_fmt()
}

fn or_dash(value: Option<impl Display>) -> String {
    value.map_or_else(|| "-".to_owned(), |value| value.to_string())
}

/// `[0, 1, 2, 5]` reads as `0-2,5`.
fn ranges(shards: &[Shard]) -> String {
    let runs = shards.chunk_by(|a, b| a + 1 == *b).map(|run| match run {
        [first, .., last] => format!("{first}-{last}"),
        _ => run[0].to_string(),
    });
    or_dash((!shards.is_empty()).then(|| runs.collect::<Vec<_>>().join(",")))
}
