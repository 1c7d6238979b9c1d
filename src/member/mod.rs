//! Wires one process together, and takes it through one session after another.

mod activity;
mod etcd_room;
mod first_election;
mod key_requests;
mod layout_notices;
mod nsqds;
pub mod preflight;
mod rate;
mod reshard;
mod roles;
mod session_loop;
mod stall_watch;

use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use tokio::sync::watch;
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;

use self::nsqds::NsqdWatch;
use self::session_loop::SessionLoop;
use crate::cluster::{Cluster, Membership, Session};
use crate::config::{Config, Live};
use crate::handler::{AnyHandler, HandlerState};
use crate::jobs::Runner;
use crate::key::{KeyFunction, Keys};
use crate::leadership::ServiceController;
use crate::nsq::{Client, Http};
use crate::plan::{Duties, EventRecorder};
use crate::records::{Layout, Report, SavedLeadership};
use crate::stream::context::RoleContext;
use crate::stream::key_rule::KeyRule;
use crate::stream::shelf_requirement::ShelfRequirement;
use crate::stream::worker::{KeyRequests, SharedHandler, WaitingKeys};
use crate::sys::clock::{millis, uptime};
use crate::sys::fence::Fence;
use crate::sys::tasks::{self, Supervisor, Threads};
use crate::telemetry::{NoticeKind, Telemetry};

/// What a shutdown may take beyond `drain_timeout`: running calls, requeueing and the last writes.
const LEAVE_ALLOWANCE: Duration = Duration::from_secs(10);
const LAST_WRITE_TIMEOUT: Duration = Duration::from_secs(2);

/// What all of one member's tasks share, the admin API among them.
pub struct MemberContext {
    pub id: String,
    pub live: Live,
    pub standalone: bool,
    pub key_function: Option<KeyFunction>,
    pub handler: Option<AnyHandler>,
    /// Where the handler is called.
    pub handler_threads: Threads,
    pub supervisor: Supervisor,
    /// Whether a thread has been blocked for so long that the member gives up its work.
    pub is_stalled: watch::Sender<bool>,
    pub service: Arc<ServiceController>,
    pub cluster: Cluster,
    pub http: Http,
    pub key_requests: KeyRequests,
    pub waiting_keys: WaitingKeys,
    pub telemetry: Telemetry,
    pub report: watch::Sender<Report>,
    pub readiness: watch::Sender<Readiness>,
}

impl MemberContext {
    pub fn config(&self) -> Arc<Config> {
        Arc::clone(&self.live.borrow())
    }

    fn nsq_client(&self, fence: &Fence) -> Client {
        let (http, telemetry) = (self.http.clone(), self.telemetry.clone());
        Client::new(&self.config(), &self.id, http, fence.clone(), telemetry)
    }

    /// The role is never asked to drain, unless the caller replaces `drain` and `cut_off`.
    fn for_role(&self, layout: Layout, nsq: Client, shelves: ShelfRequirement) -> RoleContext {
        let (config, function) = (self.config(), self.key_function.clone());
        let keys =
            function.map_or_else(|| Keys::Rules(layout.rules(&config).into()), Keys::Function);
        RoleContext {
            key_rule: KeyRule::new(keys, config.source.on_missing_key),
            config,
            live: self.live.clone(),
            layout: Arc::new(layout),
            parking_http: nsq.http.clone(),
            nsq,
            shelves: Arc::new(shelves),
            drain: CancellationToken::new(),
            cut_off: watch::channel(false).1,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Readiness {
    Joining,
    WaitingForHandler,
    WaitingForNsqd,
    Ready,
    Leaving,
}

/// What a process carries from one session to the next.
struct ProcessState {
    context: Arc<MemberContext>,
    shutdown: CancellationToken,
    handler: Option<SharedHandler>,
    handler_state: watch::Receiver<HandlerState>,
    nsqds: NsqdWatch,
    jobs: Runner,
    events: EventRecorder,
    /// Earlier incarnations whose claims may still need releasing.
    past: Vec<Duties>,
}

/// Runs until `shutdown`, then hands everything over. `saved` is the leadership that an earlier
/// process held when it died.
pub async fn run(
    context: &Arc<MemberContext>,
    saved: Option<SavedLeadership>,
    shutdown: &CancellationToken,
) -> Result<()> {
    let deadline = async {
        shutdown.cancelled().await;
        sleep(context.config().drain_timeout.max(context.service.demotion()) + LEAVE_ALLOWANCE)
            .await;
        tracing::warn!("leaving took too long; the lease will end by itself");
    };
    tokio::select! {
        ended = serve(context, saved, shutdown) => ended,
        () = deadline => Ok(()),
    }
}

async fn serve(
    context: &Arc<MemberContext>,
    saved: Option<SavedLeadership>,
    shutdown: &CancellationToken,
) -> Result<()> {
    let mut background = vec![tasks::spawn(stall_watch::run(Arc::clone(context)))];
    let (verdicts, handler_state) = watch::channel(HandlerState::default());
    let handler = context.handler.clone().map(|handler| {
        SharedHandler::new(handler, context.key_requests.clone(), context.waiting_keys.clone())
    });
    if let Some(handler) = handler.clone() {
        let notice = context.telemetry.notices.slot(NoticeKind::Handler, "handler");
        background.push(tasks::spawn(handler.clone().follow_concurrency(context.live.clone())));
        let monitor = handler.health.monitor(
            handler.inner,
            context.live.clone(),
            context.telemetry.metrics.handled.clone(),
            verdicts,
            notice,
        );
        background.push(tasks::spawn_on(context.handler_threads, monitor));
    }
    if context.config().sharding().is_some() {
        if context.handler.is_none() {
            background.push(tasks::spawn(preflight::warn_of_spilling(Arc::clone(context))));
        }
        background
            .push(tasks::spawn(activity::keep_reporting(Arc::clone(context), handler.clone())));
        if context.standalone {
            shutdown
                .run_until_cancelled(preflight::require_free_source(context))
                .await
                .transpose()?;
        }
    }

    let mut membership = Membership::new(
        context.cluster.clone(),
        context.id.clone(),
        millis(context.service.demotion()),
        context.report.subscribe(),
        context.telemetry.notices.slot(NoticeKind::Etcd, "joining the cluster"),
    );
    let mut session = resume(context, &mut membership, saved, shutdown).await;
    background.push(tasks::spawn(Arc::clone(&context.service).run(context.cluster.view())));
    let mut process = ProcessState {
        context: Arc::clone(context),
        shutdown: shutdown.clone(),
        handler,
        handler_state,
        nsqds: NsqdWatch::new(context),
        jobs: Runner::new(shutdown.clone()),
        events: EventRecorder::default(),
        past: Vec::new(),
    };
    loop {
        if session.is_none() {
            let join = async {
                let _ = context.is_stalled.subscribe().wait_for(|is_stalled| !is_stalled).await;
                let unfit = context.service.state().borrow().is_unfit();
                context.report.send_modify(|report| report.unfit = unfit);
                membership.join().await
            };
            session = shutdown.run_until_cancelled(join).await.transpose()?;
        }
        let Some(session) = session.take() else { break };
        tracing::info!(id = context.id, "joined the cluster {}", context.config().cluster);
        context.service.set_fence(session.fence.clone());
        SessionLoop::new(&mut process, session).run().await;
    }

    membership.leave().await;
    let last_releases = session_loop::releases(&mut process.past, &context.cluster.view().borrow());
    let _ = timeout(LAST_WRITE_TIMEOUT, context.cluster.clone().commit(last_releases)).await;
    tracing::info!("left the cluster");
    Ok(())
}

/// Takes over the leadership that a killed process held, or else runs the demotion that it never
/// ran.
async fn resume(
    context: &MemberContext,
    membership: &mut Membership,
    saved: Option<SavedLeadership>,
    shutdown: &CancellationToken,
) -> Option<Session> {
    let saved = saved?;
    if let Some(left) = saved.time_left(millis(uptime()))
        && let resumed = timeout(left, membership.resume(saved.incarnation.clone(), saved.epoch))
        && let Some(Ok(Some(session))) = shutdown.run_until_cancelled(resumed).await
    {
        tracing::info!(epoch = saved.epoch.0, "resumed the leadership from the state file");
        context.service.resume(saved.epoch);
        return Some(session);
    }
    context.service.demote(saved).await;
    None
}
