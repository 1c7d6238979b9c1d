//! The tasks of the roles that one incarnation holds.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use tokio::sync::watch;
use tokio::task::{JoinError, JoinSet};
use tokio_util::sync::CancellationToken;

use super::MemberContext;
use crate::cluster::Session;
use crate::nsq::Client;
use crate::plan::{Duties, RoleCommand, RoleHolder, is_cut_off};
use crate::records::{Epoch, Incarnation, Mark, Role, State, Step};
use crate::stream::context::RoleContext;
use crate::stream::router;
use crate::stream::shelf_requirement::ShelfRequirement;
use crate::stream::worker::{self, SharedHandler, Steering};

pub struct Roles {
    pub duties: Duties,
    context: Arc<MemberContext>,
    handler: Option<SharedHandler>,
    me: Incarnation,
    nsq: Client,
    pub sources: router::KnownSources,
    controls: BTreeMap<Role, RoleControls>,
    tasks: JoinSet<(Role, Mark)>,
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
            sources: router::KnownSources::default(),
            controls: BTreeMap::new(),
            tasks: JoinSet::new(),
        }
    }

    /// Starts, pauses and drains roles to match `state`.
    pub fn follow(&mut self, state: &State, leaving: bool) {
        while let Some(ended) = self.tasks.try_join_next() {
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
        match self.tasks.join_next().await {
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
        let work: BoxFuture<'_, _> = match (role, self.handler.clone()) {
            (Role::Leadership, _) => Arc::clone(&self.context.service)
                .lead(self.me.clone(), epoch, drain, self.nsq.fence.clone())
                .boxed(),
            (Role::Router, _) => router::run(
                self.context(state, role, epoch, &controls),
                inherited,
                self.sources.clone(),
            )
            .boxed(),
            (Role::Shard(shard), Some(handler)) => {
                let steering = controls.steering.subscribe();
                worker::run(
                    self.context(state, role, epoch, &controls),
                    handler,
                    shard,
                    epoch,
                    inherited,
                    steering,
                )
                .boxed()
            }
            (Role::Shard(_), None) => std::future::ready(inherited).boxed(),
        };
        self.controls.insert(role, controls);
        self.tasks.spawn(async move { (role, work.await) });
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
        let holder = RoleHolder { me: self.me.clone(), role, epoch };
        let layout = state.layout.clone().expect("these roles are needed only under a layout");
        let shelves = ShelfRequirement::start(&self.context.cluster, holder, state, discovery);
        let (drain, cut_off) = (controls.drain.clone(), controls.cut_off.subscribe());
        RoleContext { drain, cut_off, ..self.context.for_role(layout, self.nsq.clone(), shelves) }
    }

    fn record(&mut self, ended: Result<(Role, Mark), JoinError>) {
        let (role, mark) = ended.expect("a role's task does not panic");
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
