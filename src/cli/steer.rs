//! The commands that steer a running cluster.

use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use tokio::time::{Instant, sleep};

use super::backlog_bar::BacklogBar;
use super::output::print;
use super::remote::{POLL, Remote};
use crate::config::Config;
use crate::key::Shard;
use crate::plan::Command;
use crate::status::Status;

/// What a handover may take beyond its drain and a lease.
const HANDOVER_ALLOWANCE: Duration = Duration::from_secs(10);

#[derive(clap::Subcommand)]
pub enum Steer {
    /// Take a member's shards, jobs and leadership away, and give it none
    Cordon {
        #[arg(value_name = "ID")]
        member: String,
    },
    /// Undo `cordon`
    Uncordon {
        #[arg(value_name = "ID")]
        member: String,
    },
    /// Stop routing, dispatch and jobs
    Pause {
        /// Stop only this shard's dispatch
        #[arg(long)]
        shard: Option<Shard>,
    },
    /// Undo `pause` and `drain`
    Resume {
        /// Resume only this shard
        #[arg(long)]
        shard: Option<Shard>,
    },
    /// Hand the leadership to another member
    TransferLeader {
        /// The member to lead [default: whichever wins the election]
        #[arg(value_name = "ID")]
        to: Option<String>,
    },
    /// Stop routing, and wait until the shards are empty
    Drain {
        /// How long to wait while the backlog does not shrink
        #[arg(long, default_value = "30s", value_parser = humantime::parse_duration)]
        timeout: Duration,
    },
    /// Dead-letter the message that a key is stuck on
    Skip {
        #[arg(allow_negative_numbers = true)]
        key: String,
        /// Only if it is still stuck on the message with this ID, which `status` shows
        #[arg(long, value_name = "ID")]
        message: Option<String>,
    },
}

pub async fn run(config: &Config, steer: Steer) -> Result<()> {
    let remote = Remote::open(config).await?;
    let hooks = &config.leadership;
    let hooks = hooks.demote_timeout + hooks.rank_timeout + hooks.timeout;
    let patience = config.drain_timeout + config.lease_ttl() + hooks + HANDOVER_ALLOWANCE;
    let scope =
        |shard: Option<Shard>| shard.map_or("the cluster".to_owned(), |it| format!("shard {it}"));
    print(match steer {
        Steer::Cordon { member } => cordon(&remote, member, patience).await?,
        Steer::Uncordon { member } => {
            remote.steer(&Command::Uncordon { member: member.clone() }).await?;
            format!("{member} may lead and consume again")
        }
        Steer::Pause { shard } => {
            remote.steer(&Command::Pause { shard }).await?;
            format!("paused {}", scope(shard))
        }
        Steer::Resume { shard } => {
            remote.steer(&Command::Resume { shard }).await?;
            let is_halted =
                remote.records().await?.reshard.is_some_and(|it| it.step.halts_routing());
            let caveat = if is_halted { "; routing waits until the reshard ends" } else { "" };
            format!("resumed {}{caveat}", scope(shard))
        }
        Steer::TransferLeader { to } => transfer(&remote, to, patience).await?,
        Steer::Drain { timeout } => drain(&remote, timeout).await?,
        Steer::Skip { key, message } => {
            super::keys::skip(&remote, &key, message.as_deref()).await?
        }
    })
}

async fn cordon(remote: &Remote<'_>, id: String, patience: Duration) -> Result<String> {
    let before = remote.records().await?.members.into_iter().find(|it| it.id == id);
    remote.steer(&Command::Cordon { member: id.clone() }).await?;
    if let Some(warning) = before.and_then(|it| it.cordon_warning) {
        tracing::warn!("{warning} `nsqshard uncordon {id}` undoes this");
    }
    let let_go = |status: Status| {
        let consumes = status.members.iter().any(|it| it.id == id && !it.shards.is_empty());
        (!consumes && status.leader.as_ref() != Some(&id)).then_some(())
    };
    let has_let_go = remote.wait_for(patience, let_go).await?.is_some();
    ensure!(has_let_go, "{id} is cordoned, but has not let go yet; see `status`");
    Ok(format!("{id} is cordoned, and neither leads nor consumes"))
}

async fn transfer(remote: &Remote<'_>, to: Option<String>, patience: Duration) -> Result<String> {
    let before = remote.records().await?;
    remote.steer(&Command::TransferLeader { to: to.clone() }).await?;
    if let Some(to) = to.as_ref().filter(|_| to == before.leader) {
        return Ok(format!("{to} leads already"));
    }
    let successor = |status: Status| {
        // With no epoch to go by, the old leader's own promotion must not pass for a new one.
        let is_new = before.leader_epoch.is_some() || status.leader != before.leader;
        status.leader.filter(|_| is_new && status.leader_epoch > before.leader_epoch)
    };
    let leader = remote.wait_for(patience, successor).await?;
    let leader = leader.context("no new leader has been promoted yet; see `status`")?;
    match to {
        Some(to) if to != leader => {
            bail!("{to} did not take over, and {leader} leads; see `status`")
        }
        None if before.leader.as_ref() == Some(&leader) => {
            bail!("no other member took over, and {leader} leads again; see `status`")
        }
        _ => Ok(format!("{leader} leads")),
    }
}

async fn drain(remote: &Remote<'_>, timeout: Duration) -> Result<String> {
    remote.steer(&Command::Drain {}).await?;
    let bar = BacklogBar::new();
    let (mut lowest, mut shrank, mut was_empty) = (u64::MAX, Instant::now(), false);
    loop {
        let status = remote.status().await?;
        let backlog: Option<u64> = status.shards.iter().map(|it| it.backlog).sum();
        // Two readings must be empty, since a message that is moving inside nsqd can be missed
        // once.
        let is_empty = status.draining && !status.routing && backlog == Some(0);
        if is_empty && was_empty {
            return Ok("routing has stopped, and the shards are empty; `resume` starts it again"
                .to_owned());
        }
        if let Some(backlog) = backlog.filter(|it| *it < lowest) {
            (lowest, shrank) = (backlog, Instant::now());
        }
        match backlog {
            Some(backlog) => bar.show(backlog),
            None => bar.say(obstacle(&status)),
        }
        ensure!(
            is_empty || shrank.elapsed() < timeout,
            "{}; `resume` starts routing again",
            obstacle(&status)
        );
        was_empty = is_empty;
        sleep(POLL).await;
    }
}

fn obstacle(status: &Status) -> String {
    let worst = status.shards.iter().max_by_key(|it| it.backlog.unwrap_or(u64::MAX));
    match worst.map(|it| (it, it.backlog)) {
        _ if !status.draining => "the drain was undone".to_owned(),
        Some((shard, None)) => format!("the home {} does not answer", shard.home),
        Some((shard, Some(backlog @ 1..))) => {
            let mut stuck = status.members.iter().flat_map(|it| &it.activity.stuck_keys);
            let why = match stuck.find(|it| it.shard == shard.shard) {
                _ if shard.paused => ": it is paused".to_owned(),
                Some(stuck) => format!(": {} {}", stuck.headline(), stuck.detail()),
                None if shard.owner.is_none() => ": it has no owner".to_owned(),
                None => String::new(),
            };
            format!("shard {} still has a backlog of {backlog}{why}", shard.shard)
        }
        _ => "the router has not stopped".to_owned(),
    }
}
