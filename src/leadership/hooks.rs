//! Runs the `leadership` commands, and tells an embedding program the same things.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};
use tokio::time::{Instant, sleep, sleep_until};

use crate::child::{self, End, Kind, Variables};
use crate::config::{self, Probe};
use crate::handler::{Answer, guard};
use crate::plan::Epoch;

/// A change in who leads, as one member sees it. The epoch rises with each election.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Leadership {
    /// This member was elected, and the last leader's demotion has ended or run out of time.
    #[non_exhaustive]
    Promoted {
        /// The fencing token of this leadership.
        epoch: u64,
    },
    /// This member must stop acting as the leader. It follows every promotion, a failed one too.
    #[non_exhaustive]
    Demoted {
        /// That of the leadership that has ended.
        epoch: u64,
    },
    /// Another member has been promoted.
    #[non_exhaustive]
    Following {
        /// Its id.
        leader: String,
        /// Its `leadership.advertise`.
        address: Option<String>,
        /// That of its leadership.
        epoch: u64,
    },
}

pub type Listener = Arc<dyn Fn(Leadership) -> Answer + Send + Sync>;

pub(super) struct Hooks {
    pub member: String,
    pub settings: config::Leadership,
    pub listener: Option<Listener>,
}

impl Hooks {
    /// Runs the hook for `change` and then the listener, within one time limit.
    pub async fn announce(&self, change: Leadership) -> Result<()> {
        let (settings, me) = (&self.settings, self.member.as_str());
        let (name, words, limit, leader, address, epoch) = match &change {
            Leadership::Promoted { epoch } => (
                "on_promote",
                &settings.on_promote,
                settings.timeout,
                me,
                &settings.advertise,
                epoch,
            ),
            Leadership::Demoted { epoch } => {
                ("on_demote", &settings.on_demote, settings.demote_timeout, "", &None, epoch)
            }
            Leadership::Following { leader, address, epoch } => (
                "on_follow",
                &settings.on_follow,
                settings.timeout,
                leader.as_str(),
                address,
                epoch,
            ),
        };
        let deadline = Instant::now() + limit;
        if !words.is_empty() {
            let mut variables = child::variables(me, leader, *epoch);
            variables.push(("NSQSHARD_LEADER_ADDRESS", address.clone().unwrap_or_default()));
            tracing::info!(epoch, "running {name}");
            run(words, &variables, sleep_until(deadline)).await.context(name)?;
        }
        if let Some(listener) = &self.listener {
            let called = guard(Some(deadline - Instant::now()), async { listener(change).await });
            called.await.map_err(|failure| anyhow!("on_leadership: {:?}", failure.reason))?;
        }
        Ok(())
    }

    pub async fn probe(&self, probe: &Probe, leader: &str, epoch: Epoch) -> Result<()> {
        let variables = child::variables(&self.member, leader, epoch);
        run(&probe.run, &variables, sleep(probe.timeout)).await.map(drop)
    }

    pub async fn rank(&self, after: Epoch) -> Result<i64> {
        let variables = child::variables(&self.member, "", after);
        let printed =
            run(&self.settings.rank, &variables, sleep(self.settings.rank_timeout)).await?;
        printed.trim().parse().map_err(|_| anyhow!("it printed {printed:?}, not a whole number"))
    }

    /// How long a successor must allow for this member's demotion.
    pub fn demotion(&self) -> Duration {
        let has_any = !self.settings.on_demote.is_empty() || self.listener.is_some();
        if has_any { self.settings.demote_timeout } else { Duration::ZERO }
    }
}

/// Returns the command's stdout.
async fn run(
    words: &[String],
    variables: &Variables,
    limit: impl Future<Output = ()>,
) -> Result<String> {
    let finished = child::run(Kind::Hook, words, variables, limit).await;
    let said = match finished.output.as_str() {
        "" => String::new(),
        output => format!(": {output:?}"),
    };
    match finished.end {
        End::Exited(status) if status.success() => Ok(finished.stdout),
        End::Exited(status) => bail!("it ended with {status}{said}"),
        End::Stopped => bail!("it ran out of time, and was killed{said}"),
        End::NotStarted => bail!(finished.output),
    }
}
