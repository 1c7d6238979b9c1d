//! One incarnation's life: start and stop roles as the view changes, and write what `plan` says.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use tokio::sync::watch;
use tokio::task::JoinSet;
use tokio::time::sleep;
use tokio_util::sync::CancellationToken;

use super::skips::SkipDesk;
use super::{Parts, Standing};
use crate::clock::{millis, unix_time, uptime};
use crate::cluster::{Prepared, Session, View};
use crate::config::Layout;
use crate::key::Keys;
use crate::nsq::Client;
use crate::plan::{self, Duties, Epoch, Facts, Mark, Order, Report, Role};
use crate::role::Context;
use crate::slot::completion;
use crate::telemetry::Post;
use crate::worker::Crew;
use crate::{router, worker};

/// The loop is level-triggered, and runs at least this often. That also refreshes the notices.
const TICK: Duration = Duration::from_secs(1);

/// When every lease is lost at once, the first member back waits this long for the others before it
/// plans, so that they can regain their shards. It is a little over the longest reconnect pause.
const REGROUP: Duration = Duration::from_millis(1200);

pub struct Term<'a> {
    parts: &'a Parts,
    crew: Option<&'a Crew>,
    handler_ready: watch::Receiver<bool>,
    shutdown: &'a CancellationToken,
    session: Session,
    nsq: Client,
    file_layout: Layout,
    layout_post: Post,
    duties: Duties,
    skips: SkipDesk,
    drains: BTreeMap<Role, CancellationToken>,
    roles: JoinSet<(Role, Mark)>,
    leads: bool,
    plans_from: Duration,
}

impl<'a> Term<'a> {
    pub fn new(
        parts: &'a Parts,
        crew: Option<&'a Crew>,
        handler_ready: watch::Receiver<bool>,
        session: Session,
        shutdown: &'a CancellationToken,
    ) -> Self {
        let config = &parts.config;
        let (http, fence) = (parts.http.clone(), session.fence.clone());
        let nsq = Client::new(config, &parts.id, http, fence, parts.telemetry.clone());
        Self {
            parts,
            crew,
            handler_ready,
            shutdown,
            nsq,
            file_layout: config.layout().expect("a stream"),
            layout_post: parts
                .telemetry
                .board
                .post("the stored layout is used, and the file disagrees"),
            duties: Duties::new(session.me.clone()),
            session,
            drains: BTreeMap::new(),
            skips: SkipDesk::default(),
            roles: JoinSet::new(),
            leads: false,
            plans_from: Duration::ZERO,
        }
    }

    /// Returns, with every role ended, once the member has handed over or lost its lease.
    pub async fn run(mut self, past: &mut Vec<Duties>) -> Duties {
        if !past.is_empty() {
            self.plans_from = uptime() + REGROUP;
        }
        let mut views = self.parts.cluster.view();
        let rollback = views.borrow().rollback;
        let mut writing = None;
        let write_post = self.parts.telemetry.board.post("writing to etcd");
        loop {
            let leaving = self.shutdown.is_cancelled();
            let pause = {
                let view = views.borrow_and_update();
                if !view.state.is_present(&self.session.me)
                    || view.rollback != rollback
                    || !view.is_whole
                {
                    self.session.fence.lapse();
                }
                if !self.session.fence.holds() {
                    tracing::warn!("the lease is lost or cannot be proved; stopping all work");
                    self.parts.telemetry.metrics.fenced.inc();
                    break;
                }
                self.follow(&view, leaving);
                let now = uptime();
                if writing.is_none() {
                    let mut changes = releases(past, &view);
                    changes.extend(self.plan(&view, leaving, now));
                    if !changes.is_empty() {
                        writing = Some(self.parts.cluster.clone().commit(changes).boxed());
                    } else if leaving && self.roles.is_empty() {
                        break;
                    }
                }
                let deadlines = view.next_deadline(now).into_iter().chain([self.plans_from]);
                deadlines.filter(|&at| at > now).map(|at| at - now).fold(TICK, Duration::min)
            };
            self.report(leaving);
            tokio::select! {
                _ = views.changed() => {}
                _ = self.handler_ready.changed() => {}
                written = completion(&mut writing) => match written {
                    Ok(()) => write_post.clear(),
                    Err(error) => write_post.warn(error),
                },
                () = self.skips.answered() => {}
                Some(ended) = self.roles.join_next() => self.on_ended(ended),
                () = self.shutdown.cancelled(), if !leaving => tracing::info!("handing over"),
                () = self.session.fence.lapsed() => {}
                () = sleep(pause) => {}
            }
            while let Some(ended) = self.roles.try_join_next() {
                self.on_ended(ended);
            }
        }
        self.set_leads(false);
        self.report(self.shutdown.is_cancelled());
        while let Some(ended) = self.roles.join_next().await {
            self.on_ended(ended);
        }
        self.report(self.shutdown.is_cancelled());
        self.duties
    }

    fn follow(&mut self, view: &View, leaving: bool) {
        self.set_leads(view.state.leads(&self.session.me));
        self.skips.take_requests(&view.state, &self.session.me, &self.parts.skips);
        let Some(layout) = &view.state.layout else { return };
        match layout.disagreement(&self.file_layout) {
            None => self.layout_post.clear(),
            Some(disagreement) => self.layout_post.warn(disagreement),
        }
        for order in self.duties.reconcile(&view.state, leaving) {
            match order {
                Order::Start { role, epoch, inherited } => {
                    self.start(role, epoch, inherited, layout)
                }
                Order::Drain(role) => self.drains[&role].cancel(),
            }
        }
    }

    fn plan(&self, view: &View, leaving: bool, now: Duration) -> Vec<Prepared> {
        let mut changes = self.duties.releases(&view.state);
        changes.extend(self.skips.replies(&view.state));
        let facts = Facts {
            me: &self.session.me,
            leaving,
            leader_consumes: self.parts.config.leader_consumes,
            layout: &self.file_layout,
            unix_ms: millis(unix_time()),
            epoch_floor: view.rollback.epoch_floor,
            has_stopped: &|who| view.stopped_at(who) <= now,
        };
        if view.rollback.settled_at.max(self.plans_from) <= now {
            changes.extend(plan::next_changes(&view.state, &facts));
        }
        changes.into_iter().map(|change| view.prepare(change)).collect()
    }

    fn start(&mut self, role: Role, epoch: Epoch, inherited: Mark, layout: &Layout) {
        tracing::info!(epoch, mark = ?inherited, "{role}: granted");
        self.count_move(role, "granted");
        let context = Context {
            config: Arc::clone(&self.parts.config),
            layout: Arc::new(layout.clone()),
            keys: self
                .parts
                .key_function
                .clone()
                .map_or_else(|| Keys::Path(layout.key.clone()), Keys::Function),
            nsq: self.nsq.clone(),
            drain: CancellationToken::new(),
        };
        self.drains.insert(role, context.drain.clone());
        let work = match (role, self.crew) {
            (Role::Router, _) => router::run(context, inherited).boxed(),
            (Role::Shard(shard), Some(crew)) => {
                worker::run(context, crew.clone(), shard, epoch, inherited).boxed()
            }
            (Role::Shard(_), None) => std::future::ready(inherited).boxed(),
        };
        self.roles.spawn(async move { (role, work.await) });
    }

    fn on_ended(&mut self, ended: Result<(Role, Mark), tokio::task::JoinError>) {
        let (role, mark) = ended.expect("a role's task does not panic");
        let how = if self.session.fence.holds() { "released" } else { "lost" };
        tracing::info!(?mark, "{role}: {how}");
        self.count_move(role, how);
        self.drains.remove(&role);
        self.duties.ended(role, mark);
    }

    fn count_move(&self, role: Role, kind: &str) {
        if role != Role::Router {
            self.parts.telemetry.metrics.shard_moves.with_label_values(&[kind]).inc();
        }
    }

    fn set_leads(&mut self, leads: bool) {
        if std::mem::replace(&mut self.leads, leads) != leads {
            tracing::info!("{}", if leads { "elected leader" } else { "no longer the leader" });
            self.parts.telemetry.metrics.leader.set(leads.into());
        }
    }

    fn report(&mut self, leaving: bool) {
        let consumes = *self.handler_ready.borrow_and_update();
        let shards: Vec<_> = self.duties.shards().collect();
        self.parts.telemetry.metrics.shards_owned.set(shards.len() as i64);
        let notices = self.parts.telemetry.board.notices();
        self.parts.report.send_if_modified(|old| {
            let new = Report { consumes, leaving, shards, notices, ..old.clone() };
            // Notices can wait for the next heartbeat. The rest is written at once.
            let urgent =
                (consumes, leaving, &new.shards) != (old.consumes, old.leaving, &old.shards);
            let changed = std::mem::replace(old, new) != *old;
            urgent || (changed && self.parts.standalone)
        });
        self.parts.standing.send_replace(match self.crew {
            _ if leaving => Standing::Leaving,
            _ if !self.session.fence.holds() => Standing::Joining,
            Some(_) if !consumes => Standing::WaitingForHandler,
            _ => Standing::Ready,
        });
    }
}

/// Releases what ended incarnations still hold, which spares their successors the wait of a TTL.
/// `view` must show them gone, so that no grant to them is still to come.
pub fn releases(past: &mut Vec<Duties>, view: &View) -> Vec<Prepared> {
    let mut changes = Vec::new();
    past.retain_mut(|duties| {
        duties.reconcile(&view.state, true);
        let before = changes.len();
        changes.extend(duties.releases(&view.state).into_iter().map(|change| view.prepare(change)));
        changes.len() > before
    });
    changes
}
