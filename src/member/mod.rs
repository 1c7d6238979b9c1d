//! Wires one process together, and takes it through one session after another.

mod preflight;
mod pulse;
mod reshard;
mod roles;
mod skips;
mod term;

use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use tokio::sync::watch;
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;

use self::term::Term;
use crate::cluster::{Cluster, Membership, Session};
use crate::config::{Config, Live};
use crate::handler::AnyHandler;
use crate::jobs::Runner;
use crate::key::KeyFunction;
use crate::leadership::Steward;
use crate::nsq::Http;
use crate::plan::{Chronicle, Duties};
use crate::records::{Office, Report};
use crate::stream::worker::{Crew, Skips};
use crate::sys::clock::{millis, uptime};
use crate::telemetry::Telemetry;

/// What a shutdown may take beyond `drain_timeout`: running calls, requeueing and the last writes.
const LEAVE_ALLOWANCE: Duration = Duration::from_secs(10);

/// One member's parts. The admin API reads them too.
pub struct Parts {
    pub id: String,
    pub live: Live,
    pub standalone: bool,
    pub key_function: Option<KeyFunction>,
    pub handler: Option<AnyHandler>,
    pub steward: Arc<Steward>,
    pub cluster: Cluster,
    pub http: Http,
    pub skips: Skips,
    pub telemetry: Telemetry,
    pub report: watch::Sender<Report>,
    pub standing: watch::Sender<Standing>,
}

impl Parts {
    pub fn config(&self) -> Arc<Config> {
        Arc::clone(&self.live.borrow())
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Standing {
    Joining,
    WaitingForHandler,
    Ready,
    Leaving,
}

/// What a process carries from one term to the next.
struct Career {
    parts: Arc<Parts>,
    shutdown: CancellationToken,
    crew: Option<Crew>,
    handler_ready: watch::Receiver<bool>,
    jobs: Runner,
    chronicle: Chronicle,
    /// Earlier incarnations whose claims may still need releasing.
    past: Vec<Duties>,
}

/// Runs until `shutdown`, then hands everything over. `office` is what a dead predecessor held.
pub async fn run(
    parts: &Arc<Parts>,
    office: Option<Office>,
    shutdown: &CancellationToken,
) -> Result<()> {
    let deadline = async {
        shutdown.cancelled().await;
        sleep(parts.config().drain_timeout.max(parts.steward.demotion()) + LEAVE_ALLOWANCE).await;
        tracing::warn!("leaving took too long; the lease will end by itself");
    };
    tokio::select! {
        ended = serve(parts, office, shutdown) => ended,
        () = deadline => Ok(()),
    }
}

async fn serve(
    parts: &Arc<Parts>,
    office: Option<Office>,
    shutdown: &CancellationToken,
) -> Result<()> {
    let (mut background, (ready, handler_ready)) = (JoinSet::new(), watch::channel(false));
    let crew = parts.handler.clone().map(|handler| Crew::new(handler, parts.skips.clone()));
    if let Some(crew) = crew.clone() {
        let post = parts.telemetry.board.post("handler");
        background.spawn(crew.clone().follow_concurrency(parts.live.clone()));
        background.spawn(crew.health.monitor(crew.handler, parts.live.clone(), ready, post));
    }
    if parts.config().sharding().is_some() {
        background.spawn(preflight::warn_of_spilling(Arc::clone(parts)));
        background.spawn(pulse::keep_taking(Arc::clone(parts)));
        if parts.standalone {
            shutdown
                .run_until_cancelled(preflight::require_free_source(parts))
                .await
                .transpose()?;
        }
    }

    let mut membership = Membership::new(
        parts.cluster.clone(),
        parts.id.clone(),
        millis(parts.steward.demotion()),
        parts.report.subscribe(),
        parts.telemetry.board.post("joining the cluster"),
    );
    let mut session = resume(parts, &mut membership, office, shutdown).await;
    background.spawn(Arc::clone(&parts.steward).attend(parts.cluster.view()));
    let mut career = Career {
        parts: Arc::clone(parts),
        shutdown: shutdown.clone(),
        crew,
        handler_ready,
        jobs: Runner::new(shutdown.clone()),
        chronicle: Chronicle::default(),
        past: Vec::new(),
    };
    loop {
        if session.is_none() {
            let unfit = parts.steward.condition().borrow().is_unfit();
            parts.report.send_modify(|report| report.unfit = unfit);
            session = shutdown.run_until_cancelled(membership.join()).await.transpose()?;
        }
        let Some(session) = session.take() else { break };
        tracing::info!(id = parts.id, "joined the cluster {}", parts.config().cluster);
        parts.steward.set_fence(session.fence.clone());
        Term::new(&mut career, session).run().await;
    }

    membership.leave().await;
    let last_releases = term::releases(&mut career.past, &parts.cluster.view().borrow());
    let _ = timeout(Duration::from_secs(1), parts.cluster.clone().commit(last_releases)).await;
    tracing::info!("left the cluster");
    Ok(())
}

/// Takes over the leadership that a killed process held, or else demotes what that left behind.
async fn resume(
    parts: &Parts,
    membership: &mut Membership,
    office: Option<Office>,
    shutdown: &CancellationToken,
) -> Option<Session> {
    let office = office?;
    if let Some(left) = office.time_left(millis(uptime()))
        && let resumed = timeout(left, membership.resume(office.incarnation.clone(), office.epoch))
        && let Some(Ok(Some(session))) = shutdown.run_until_cancelled(resumed).await
    {
        tracing::info!(epoch = office.epoch, "resumed the leadership from the state file");
        parts.steward.resume(office.epoch);
        return Some(session);
    }
    parts.steward.demote(office).await;
    None
}
