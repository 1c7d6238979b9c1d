//! Runs the `leadership` commands, and tells an embedding program the same things.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};
use tokio::time::{Instant, sleep, sleep_until};

use crate::config::{self, Probe};
use crate::handler::{Answer, guard};
use crate::records::{Epoch, Primary};
use crate::sys::child::{self, End, Kind, Variables};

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
    /// This member must stop acting as the leader. Sent after every promotion, a failed one too.
    #[non_exhaustive]
    Demoted {
        /// The epoch of the leadership that has ended.
        epoch: u64,
    },
    /// Another member has been promoted.
    #[non_exhaustive]
    Following {
        /// The leader's id.
        leader: String,
        /// The leader's `leadership.advertise`.
        address: Option<String>,
        /// The epoch of its leadership.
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
    pub async fn promote(&self, epoch: Epoch) -> Result<()> {
        let config::Leadership { on_promote, advertise, timeout, .. } = &self.settings;
        let (variables, deadline) =
            (self.variables(&self.member, advertise.as_deref(), epoch), Instant::now() + *timeout);
        hook("on_promote", on_promote, &variables, deadline).await?;
        self.tell(Leadership::Promoted { epoch: epoch.0 }, deadline).await
    }

    /// Calls only the listener: the service has stayed promoted, but a restarted program must be
    /// told.
    pub async fn resume(&self, epoch: Epoch) -> Result<()> {
        self.tell(Leadership::Promoted { epoch: epoch.0 }, Instant::now() + self.settings.timeout)
            .await
    }

    /// Hook and listener run together, so that a fault in one cannot keep the other leading.
    pub async fn demote(&self, epoch: Epoch) -> Result<()> {
        let (variables, deadline) =
            (self.variables("", None, epoch), Instant::now() + self.settings.demote_timeout);
        let (ran, told) = tokio::join!(
            hook("on_demote", &self.settings.on_demote, &variables, deadline),
            self.tell(Leadership::Demoted { epoch: epoch.0 }, deadline)
        );
        ran.and(told)
    }

    pub async fn follow(&self, primary: &Primary) -> Result<()> {
        let Primary { id: leader, address, epoch, .. } = primary.clone();
        let variables = self.variables(&leader, address.as_deref(), epoch);
        let deadline = Instant::now() + self.settings.timeout;
        hook("on_follow", &self.settings.on_follow, &variables, deadline).await?;
        self.tell(Leadership::Following { leader, address, epoch: epoch.0 }, deadline).await
    }

    pub async fn probe(
        &self,
        probe: &Probe,
        leader: &str,
        epoch: Epoch,
        promoted: bool,
    ) -> Result<()> {
        let mut variables = self.variables(leader, None, epoch);
        variables.push(("NSQSHARD_PROMOTED", if promoted { "1" } else { "" }.to_owned()));
        run(&probe.run, &variables, sleep(probe.timeout)).await.map(drop)
    }

    pub async fn rank(&self, after: Epoch) -> Result<i64> {
        let variables = self.variables("", None, after);
        let printed =
            run(&self.settings.rank, &variables, sleep(self.settings.rank_timeout)).await?;
        printed.trim().parse().map_err(|_| anyhow!("it printed {printed:?}, not a whole number"))
    }

    /// How long a successor must allow for this member's demotion.
    pub fn demotion(&self) -> Duration {
        let has_any = !self.settings.on_demote.is_empty() || self.listener.is_some();
        if has_any { self.settings.demote_timeout } else { Duration::ZERO }
    }

    async fn tell(&self, change: Leadership, deadline: Instant) -> Result<()> {
        let Some(listener) = &self.listener else { return Ok(()) };
        let called = guard(Some(deadline - Instant::now()), async { listener(change).await });
        called.await.map_err(|failure| anyhow!("on_leadership: {:?}", failure.reason))
    }

    fn variables(
        &self,
        leader: &str,
        address: Option<&str>,
        epoch: Epoch,
    ) -> Vec<(&'static str, String)> {
        let mut variables = child::variables(&self.member, leader, epoch.0);
        variables.push(("NSQSHARD_LEADER_ADDRESS", address.unwrap_or_default().to_owned()));
        variables
    }
}

async fn hook(
    name: &'static str,
    words: &[String],
    variables: &Variables,
    deadline: Instant,
) -> Result<()> {
    if !words.is_empty() {
        tracing::info!("running {name}");
        run(words, variables, sleep_until(deadline)).await.context(name)?;
    }
    Ok(())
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
