//! Wires one process together, and takes it through one session after another.

mod preflight;
mod skips;
mod term;

use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use tokio::sync::{Semaphore, watch};
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;
use tokio_util::task::AbortOnDropHandle;

use self::term::Term;
use crate::cluster::{Cluster, Membership};
use crate::config::Config;
use crate::handler::{AnyHandler, Health};
use crate::key::KeyFunction;
use crate::nsq::Http;
use crate::plan::{Duties, Report};
use crate::telemetry::Telemetry;
use crate::worker::{Crew, Skips};

/// What a shutdown may take beyond `drain_timeout`: running calls, requeueing and the last writes.
const LEAVE_ALLOWANCE: Duration = Duration::from_secs(10);

/// One member's parts. The admin API reads them too.
pub struct Parts {
    pub id: String,
    pub config: Arc<Config>,
    pub standalone: bool,
    pub key_function: Option<KeyFunction>,
    pub handler: Option<AnyHandler>,
    pub cluster: Cluster,
    pub http: Http,
    pub skips: Skips,
    pub telemetry: Telemetry,
    pub report: watch::Sender<Report>,
    pub standing: watch::Sender<Standing>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Standing {
    Joining,
    WaitingForHandler,
    Ready,
    Leaving,
}

/// Runs until `shutdown`, then hands everything over.
pub async fn run(parts: &Parts, shutdown: &CancellationToken) -> Result<()> {
    let deadline = async {
        shutdown.cancelled().await;
        tokio::time::sleep(parts.config.drain_timeout + LEAVE_ALLOWANCE).await;
        tracing::warn!("leaving took too long; the lease will end by itself");
    };
    tokio::select! {
        ended = serve(parts, shutdown) => ended,
        () = deadline => Ok(()),
    }
}

async fn serve(parts: &Parts, shutdown: &CancellationToken) -> Result<()> {
    let (ready, handler_ready) = watch::channel(false);
    let crew = parts.handler.clone().map(|handler| Crew {
        handler,
        health: Health::default(),
        skips: parts.skips.clone(),
        slots: Arc::new(Semaphore::new(parts.config.handler.concurrency.get())),
    });
    let _monitor = crew.clone().map(|Crew { handler, health, .. }| {
        let (patience, post) =
            (parts.config.handler.unavailable_after, parts.telemetry.board.post("handler"));
        AbortOnDropHandle::new(tokio::spawn(health.monitor(handler, patience, ready.clone(), post)))
    });
    let _spill_check = AbortOnDropHandle::new(tokio::spawn(preflight::warn_of_spilling(parts)));
    if parts.standalone {
        shutdown.run_until_cancelled(preflight::require_free_source(parts)).await.transpose()?;
    }

    let post = parts.telemetry.board.post("joining the cluster");
    let mut membership =
        Membership::new(parts.cluster.clone(), parts.id.clone(), parts.report.subscribe(), post);
    // Earlier incarnations whose claims may still need releasing.
    let mut past = Vec::<Duties>::new();
    while let Some(session) = shutdown.run_until_cancelled(membership.join()).await {
        tracing::info!(id = parts.id, "joined the cluster {}", parts.config.cluster);
        let term = Term::new(parts, crew.as_ref(), handler_ready.clone(), session, shutdown);
        let duties = term.run(&mut past).await;
        past.push(duties);
    }

    membership.leave().await;
    let last_releases = term::releases(&mut past, &parts.cluster.view().borrow());
    let _ = timeout(Duration::from_secs(1), parts.cluster.clone().commit(last_releases)).await;
    tracing::info!("left the cluster");
    Ok(())
}
