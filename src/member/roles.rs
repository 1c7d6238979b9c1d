//! The tasks of the roles that one incarnation holds.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::BoxFuture;
use futures_util::stream::FuturesUnordered;
use futures_util::{FutureExt, StreamExt};
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;

use super::MemberContext;
use crate::cluster::Session;
use crate::nsq::{Client, Http};
use crate::plan::{Duties, RoleCommand, RoleHolder, is_cut_off};
use crate::records::{Epoch, Incarnation, Mark, Role, State, Step};
use crate::stream::context::RoleContext;
use crate::stream::router;
use crate::stream::shelf_requirement::ShelfRequirement;
use crate::stream::worker::{self, SharedHandler, Steering};
use crate::sys::tasks::{self, Threads};

pub struct Roles {
    pub duties: Duties,
    context: Arc<MemberContext>,
    handler: Option<SharedHandler>,
    me: Incarnation,
    nsq: Client,
    parking_http: Http,
    controls: BTreeMap<Role, RoleControls>,
    tasks: FuturesUnordered<BoxFuture<'static, (Role, Mark)>>,
}

struct RoleControls {
    drain: CancellationToken,
    steering: watch::Sender<Steering>,
    cut_off: watch::Sender<bool>,
}

impl Roles {
    pub fn new(
        context: &Arc<MemberContext>,
        handler: Option<SharedHandler>,
        session: &Session,
    ) -> Self {
        Self {
            duties: Duties::new(session.me.clone()),
            context: Arc::clone(context),
            handler,
            me: session.me.clone(),
            nsq: context.nsq_client(&session.fence),
            parking_http: Http::new(&context.config().nsq),
            controls: BTreeMap::new(),
            tasks: FuturesUnordered::new(),
        }
    }

    /// Starts, pauses and drains roles to match `state`.
    pub fn follow(&mut self, state: &State, leaving: bool) {
        while let Some(ended) = self.tasks.next().now_or_never().flatten() {
            self.record(ended);
        }
        for command in self.duties.reconcile(state, leaving) {
            match command {
                RoleCommand::Start { role, epoch, inherited } => {
                    self.start(state, role, epoch, inherited)
                }
                RoleCommand::Drain(role) => {
                    self.controls[&role].cut_off.send_replace(is_cut_off(state, &self.me.id, role));
                    self.controls[&role].drain.cancel();
                }
            }
        }
        for (&role, controls) in &self.controls {
            let new = steering(state, role);
            controls.steering.send_if_modified(|old| std::mem::replace(old, new) != new);
        }
    }

    pub fn resume_leadership(&mut self, state: &State, epoch: Epoch) {
        self.duties.started(Role::Leadership, epoch);
        self.start(state, Role::Leadership, epoch, Mark::Dirty);
    }

    pub fn is_idle(&self) -> bool {
        self.tasks.is_empty()
    }

    /// Ready when a role has ended. Safe to cancel.
    pub async fn ended(&mut self) {
        match self.tasks.next().await {
            Some(ended) => self.record(ended),
            None => std::future::pending().await,
        }
    }

    fn start(&mut self, state: &State, role: Role, epoch: Epoch, inherited: Mark) {
        tracing::info!(epoch = epoch.0, mark = ?inherited, "{role}: granted");
        self.count_move(role, "granted");
        let controls = RoleControls {
            drain: CancellationToken::new(),
            steering: watch::Sender::new(steering(state, role)),
            cut_off: watch::Sender::new(false),
        };
        let drain = controls.drain.clone();
        let task = match (role, self.handler.clone()) {
            (Role::Leadership, _) => {
                let (service, fence) = (Arc::clone(&self.context.service), self.nsq.fence.clone());
                tasks::spawn(service.lead(self.me.clone(), epoch, drain, fence))
            }
            (Role::Router, _) => {
                let (context, holder) =
                    (self.context(state, role, epoch, &controls), self.holder(role, epoch));
                let work = router::run(context, self.context.cluster.clone(), holder, inherited);
                tasks::spawn_on(Threads::Stream, work)
            }
            (Role::Shard(shard), Some(handler)) => {
                let (context, steering) =
                    (self.context(state, role, epoch, &controls), controls.steering.subscribe());
                let work = worker::run(context, handler, shard, epoch, inherited, steering);
                tasks::spawn_on(self.context.handler_threads, work)
            }
            (Role::Shard(_), None) => tasks::spawn(std::future::ready(inherited)),
        };
        self.controls.insert(role, controls);
        // A panic ends the member too.
        self.tasks.push(task.map(move |mark| (role, mark.unwrap_or(Mark::Dirty))).boxed());
    }

    fn holder(&self, role: Role, epoch: Epoch) -> RoleHolder {
        RoleHolder { me: self.me.clone(), role, epoch }
    }

    fn context(
        &self,
        state: &State,
        role: Role,
        epoch: Epoch,
        controls: &RoleControls,
    ) -> RoleContext {
        let discovery =
            if role == Role::Router { router::REGISTRATION_LAG } else { Duration::ZERO };
        let holder = self.holder(role, epoch);
        let layout = state.layout.clone().expect("these roles are needed only under a layout");
        let shelves = ShelfRequirement::start(&self.context.cluster, holder, state, discovery);
        let (drain, cut_off) = (controls.drain.clone(), controls.cut_off.subscribe());
        let context = self.context.for_role(layout, self.nsq.clone(), shelves);
        RoleContext { drain, cut_off, parking_http: self.parking_http.clone(), ..context }
    }

    fn record(&mut self, (role, mark): (Role, Mark)) {
        let how = if self.nsq.fence.holds() { "released" } else { "lost" };
        tracing::info!(?mark, "{role}: {how}");
        self.count_move(role, how);
        self.controls.remove(&role);
        self.duties.ended(role, mark);
    }

    fn count_move(&self, role: Role, kind: &str) {
        if matches!(role, Role::Shard(_)) {
            self.context.telemetry.metrics.shard_moves.with_label_values(&[kind]).inc();
        }
    }
}

fn steering(state: &State, role: Role) -> Steering {
    Steering {
        is_paused: matches!(role, Role::Shard(shard) if state.controls.pauses(shard)),
        is_resharding: matches!(state.reshard_step(), Some(Step::Settling | Step::Draining)),
    }
}
