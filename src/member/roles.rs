//! The tasks of the roles that one incarnation holds.

use std::collections::BTreeMap;
use std::sync::Arc;

use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use tokio::sync::watch;
use tokio::task::{JoinError, JoinSet};
use tokio_util::sync::CancellationToken;

use super::Parts;
use crate::cluster::Session;
use crate::key::Keys;
use crate::nsq::Client;
use crate::plan::{Duties, Order};
use crate::records::{Epoch, Incarnation, Mark, Role, State};
use crate::stream::context::Context;
use crate::stream::router;
use crate::stream::worker::{self, Crew};

pub struct Roles {
    pub duties: Duties,
    parts: Arc<Parts>,
    crew: Option<Crew>,
    me: Incarnation,
    nsq: Client,
    sources: router::Remembered,
    reins: BTreeMap<Role, Reins>,
    tasks: JoinSet<(Role, Mark)>,
}

struct Reins {
    drain: CancellationToken,
    paused: watch::Sender<bool>,
}

impl Roles {
    pub fn new(parts: &Arc<Parts>, crew: Option<Crew>, session: &Session) -> Self {
        let (http, fence) = (parts.http.clone(), session.fence.clone());
        Self {
            duties: Duties::new(session.me.clone()),
            parts: Arc::clone(parts),
            crew,
            me: session.me.clone(),
            nsq: Client::new(&parts.config(), &parts.id, http, fence, parts.telemetry.clone()),
            sources: router::Remembered::default(),
            reins: BTreeMap::new(),
            tasks: JoinSet::new(),
        }
    }

    /// Starts, pauses and drains roles to match `state`.
    pub fn follow(&mut self, state: &State, leaving: bool) {
        while let Some(ended) = self.tasks.try_join_next() {
            self.record(ended);
        }
        for order in self.duties.reconcile(state, leaving) {
            match order {
                Order::Start { role, epoch, inherited } => {
                    self.start(state, role, epoch, inherited)
                }
                Order::Drain(role) => self.reins[&role].drain.cancel(),
            }
        }
        for (&role, reins) in &self.reins {
            let paused = is_paused(state, role);
            reins.paused.send_if_modified(|old| std::mem::replace(old, paused) != paused);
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
        tracing::info!(epoch, mark = ?inherited, "{role}: granted");
        self.count_move(role, "granted");
        let reins = Reins {
            drain: CancellationToken::new(),
            paused: watch::Sender::new(is_paused(state, role)),
        };
        let drain = reins.drain.clone();
        let work: BoxFuture<'_, _> = match (role, self.crew.clone()) {
            (Role::Leadership, _) => Arc::clone(&self.parts.steward)
                .lead(self.me.clone(), epoch, drain, self.nsq.fence.clone())
                .boxed(),
            (Role::Router, _) => {
                router::run(self.context(state, drain), inherited, self.sources.clone()).boxed()
            }
            (Role::Shard(shard), Some(crew)) => {
                let paused = reins.paused.subscribe();
                worker::run(self.context(state, drain), crew, shard, epoch, inherited, paused)
                    .boxed()
            }
            (Role::Shard(_), None) => std::future::ready(inherited).boxed(),
        };
        self.reins.insert(role, reins);
        self.tasks.spawn(async move { (role, work.await) });
    }

    fn context(&self, state: &State, drain: CancellationToken) -> Context {
        let layout = state.layout.clone().expect("these roles are needed only under a layout");
        let function = self.parts.key_function.clone();
        Context {
            config: self.parts.config(),
            live: self.parts.live.clone(),
            keys: function.map_or_else(|| Keys::Path(layout.key.clone()), Keys::Function),
            layout: Arc::new(layout),
            nsq: self.nsq.clone(),
            drain,
        }
    }

    fn record(&mut self, ended: Result<(Role, Mark), JoinError>) {
        let (role, mark) = ended.expect("a role's task does not panic");
        let how = if self.nsq.fence.holds() { "released" } else { "lost" };
        tracing::info!(?mark, "{role}: {how}");
        self.count_move(role, how);
        self.reins.remove(&role);
        self.duties.ended(role, mark);
    }

    fn count_move(&self, role: Role, kind: &str) {
        if matches!(role, Role::Shard(_)) {
            self.parts.telemetry.metrics.shard_moves.with_label_values(&[kind]).inc();
        }
    }
}

fn is_paused(state: &State, role: Role) -> bool {
    matches!(role, Role::Shard(shard) if state.controls.pauses(shard))
}
