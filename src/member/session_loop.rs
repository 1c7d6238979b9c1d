//! The loop of one session: act on each change of the view, and write what `plan` says.

use std::cell::Cell;
use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use tokio::sync::watch;
use tokio::time::sleep;

use super::first_election::FirstElection;
use super::key_requests::OpenRequests;
use super::layout_notices::LayoutNotices;
use super::rate::RateKeeper;
use super::roles::Roles;
use super::{MemberContext, ProcessState, Readiness, etcd_room, reshard};
use crate::cluster::{Prepared, Rollback, Session, View};
use crate::config::{Config, LeaderConsumes};
use crate::leadership::ServiceState;
use crate::plan::{self, Duties, Facts};
use crate::records::{Epoch, Incarnation, Report, State};
use crate::sys::clock::{millis, unix_time, uptime};
use crate::sys::slot::completion;
use crate::sys::tasks::{self, Task, Threads};
use crate::telemetry::NoticeKind;

/// The loop is level-triggered, and runs at least this often. That also refreshes the notices.
const TICK: Duration = Duration::from_secs(1);

/// When every lease is lost at once, the first member back waits this long for the others before it
/// plans, so that they can regain their shards. The wait is a little over the longest reconnect
/// pause. Members that have a rank wait at their start too, so that those started together are
/// compared.
const REGROUP: Duration = Duration::from_millis(1200);

/// In what looks like a shared outage, a handler with no calls of its own to go by is in doubt too,
/// so that it is tried with one shard and not with all. That shard may be idle, so this ends after
/// so many times `unavailable_after`, and the time for one call.
const SHARED_DOUBT_PATIENCES: u32 = 6;

/// Times are on the [`uptime`] clock.
pub struct SessionLoop<'a> {
    process: &'a mut ProcessState,
    context: Arc<MemberContext>,
    session: Session,
    roles: Roles,
    requests: OpenRequests,
    service_state: watch::Receiver<ServiceState>,
    /// Since when this member has led, and the tasks that run meanwhile.
    leading: Option<(Duration, [Task; 2])>,
    first_election: FirstElection,
    /// While there is no leader: the last leader's epoch, and since when this member has seen that.
    vacancy: Option<(Epoch, Duration)>,
    plans_from: Duration,
    /// Until when this member shares the doubt of all other owners, while they are in doubt.
    shares_doubt_until: Option<Duration>,
    layout_notices: LayoutNotices,
    /// Unless the member only routes.
    rate: Option<RateKeeper>,
}

impl<'a> SessionLoop<'a> {
    pub fn new(process: &'a mut ProcessState, session: Session) -> Self {
        let context = Arc::clone(&process.context);
        let regroups = !process.past.is_empty() || !context.config().leadership.rank.is_empty();
        let first_election =
            FirstElection::new(&context, &session.me, &context.cluster.view().borrow().state);
        Self {
            first_election,
            roles: Roles::new(&context, process.handler.clone(), &session),
            requests: OpenRequests::default(),
            service_state: context.service.state(),
            leading: None,
            vacancy: None,
            plans_from: if regroups { uptime() + REGROUP } else { Duration::ZERO },
            shares_doubt_until: None,
            layout_notices: LayoutNotices::new(&context),
            rate: process.handler.as_ref().map(|it| RateKeeper::new(&context, it.throttle.clone())),
            process,
            context,
            session,
        }
    }

    /// Returns, with every role and job ended, once the member has handed over or lost its lease.
    pub async fn run(mut self) {
        let (mut views, mut live) = (self.context.cluster.view(), self.context.live.clone());
        let rollback = views.borrow().rollback;
        // A leadership resumed from the state file is started as a role before anything can end the
        // loop, since only the end of that role runs the demotion.
        if let Some(epoch) = self.service_state.borrow().promoted {
            self.roles.resume_leadership(&views.borrow().state, epoch);
        }
        let (mut writing, write_notice) =
            (None, self.context.telemetry.notices.slot(NoticeKind::Etcd, "writing to etcd"));
        let mut leaving = false;
        loop {
            if !leaving && self.process.shutdown.is_cancelled() {
                tracing::info!("handing over");
                leaving = true;
            }
            let config = self.context.config();
            let wake = NextWake::new(uptime());
            {
                let view = views.borrow_and_update();
                if !self.may_act(&view, rollback) {
                    break;
                }
                self.follow(&view.state, &config, leaving, &wake);
                if writing.is_none() {
                    let changes = self.plan(&view, &config, leaving, &wake);
                    if !changes.is_empty() {
                        writing = Some(self.context.cluster.clone().commit(changes).boxed());
                    } else if leaving && self.is_idle() {
                        break;
                    }
                }
            }
            self.report();
            tokio::select! {
                _ = views.changed() => {}
                Ok(()) = live.changed() => {}
                Ok(()) = self.process.handler_state.changed() => {}
                () = self.process.nsqds.changed() => {}
                () = self.first_election.changed() => {}
                _ = self.service_state.changed() => {}
                written = completion(&mut writing) => match written {
                    Ok(_) => write_notice.clear(),
                    Err(error) => write_notice.warn(error),
                },
                () = self.requests.answered() => {}
                () = self.roles.ended() => {}
                () = self.process.jobs.ended() => {}
                () = self.process.shutdown.cancelled(), if !leaving => {}
                () = self.session.fence.lapsed() => {}
                () = sleep(wake.pause.get()) => {}
            }
        }
        self.wind_up().await;
    }

    async fn wind_up(mut self) {
        self.set_leads(false);
        self.context.service.set_vacancy(None);
        self.report();
        while !self.is_idle() {
            tokio::select! {
                () = self.roles.ended() => {}
                () = self.process.jobs.ended() => {}
            }
        }
        self.report();
        self.process.past.push(self.roles.duties);
    }

    fn is_idle(&self) -> bool {
        self.roles.is_idle() && self.process.jobs.is_idle()
    }

    /// Also ends the session, by lapsing its fence, if it cannot go on.
    fn may_act(&self, view: &View, rollback: Rollback) -> bool {
        let is_broken =
            *self.context.is_stalled.borrow() || self.context.supervisor.panic().is_some();
        if is_broken
            || !view.state.is_present(&self.session.me)
            || view.rollback != rollback
            || !view.is_whole
        {
            self.session.fence.lapse();
        }
        let holds = self.session.fence.holds();
        if !holds {
            let why = if is_broken {
                "a task has stalled or panicked"
            } else {
                "the lease is lost or cannot be proved"
            };
            tracing::warn!("{why}; stopping all work");
            self.context.telemetry.metrics.fenced.inc();
        }
        holds
    }

    fn follow(&mut self, state: &State, config: &Arc<Config>, leaving: bool, wake: &NextWake) {
        self.set_leads(state.leads(&self.session.me));
        let Session { me, fence, .. } = &self.session;
        self.requests.take(state, me, &self.context);
        if let Some(at) =
            self.rate.as_mut().and_then(|it| it.follow(state, me, config.handler.rate))
        {
            wake.has_passed(at);
        }
        self.roles.follow(state, leaving);
        self.process.jobs.follow(state, me, config, fence);
        if let Some(stored) = &state.layout {
            self.layout_notices.update(config, stored);
        }
        let (patience, call) = (config.handler.unavailable_after, config.handler.timeout);
        let until = || uptime() + SHARED_DOUBT_PATIENCES * patience + call;
        self.shares_doubt_until = plan::all_other_owners_are_in_doubt(state, &me.id)
            .then(|| self.shares_doubt_until.unwrap_or_else(until));
        self.process.nsqds.follow(state);
        self.announce_restarts(state);
    }

    fn announce_restarts(&mut self, state: &State) {
        let (ProcessState { nsqds, events, .. }, unix_ms) =
            (&mut *self.process, millis(unix_time()));
        for (home, start_time) in nsqds.take_restarts(state) {
            events.home_restarted(&home, start_time, unix_ms);
        }
        for text in events.announce_restarts(state, &self.session.me, unix_ms) {
            tracing::warn!("{text}");
            self.context.telemetry.metrics.home_restarts.inc();
        }
    }

    fn plan(
        &mut self,
        view: &View,
        config: &Config,
        leaving: bool,
        wake: &NextWake,
    ) -> Vec<Prepared> {
        if let Some(change) = view.newest_layout.restoration(&view.state) {
            tracing::warn!("etcd has gone back to an older layout; storing the newer one again");
            return vec![view.prepare(change)];
        }
        let (state, me, now) = (&view.state, self.session.me.clone(), wake.now);
        let has_stopped = |who: &Incarnation, since| wake.has_passed(view.stopped_at(who) + since);
        let mut facts = Facts {
            me: &me,
            config,
            leader_consumes: if self.context.standalone {
                LeaderConsumes::Always
            } else {
                config.leader_consumes
            },
            leaving,
            unix_ms: millis(unix_time()),
            epoch_floor: view.rollback.epoch_floor,
            has_stopped: &has_stopped,
            vacant_for: Duration::ZERO,
            led_for: self
                .leading
                .as_ref()
                .map_or(Duration::ZERO, |(since, _)| now.saturating_sub(*since)),
            promoted: self.service_state.borrow().promoted,
        };
        facts.vacant_for = self.note_vacancy(plan::vacancy(state, &facts), config, wake);

        let mut changes = self.roles.duties.releases(state);
        changes.extend(self.requests.replies(state));
        if wake.has_passed(view.rollback.settled_at) {
            let plans_from = self.plans_from.max(self.first_election.allowed_at(state));
            if state.leads(&me) || wake.has_passed(plans_from) {
                changes.extend(plan::next_changes(state, &facts));
            }
            changes.extend(self.process.jobs.changes(state, &facts));
            let owns_shards = self.roles.duties.shards().next().is_some();
            changes.extend(self.rate.as_mut().and_then(|it| it.change(state, &facts, owns_shards)));
        }
        changes.extend(self.process.events.observe(state, &me, facts.unix_ms));
        if self.leading.is_some() && !config.jobs.is_empty() {
            // Wake at the next whole second, when a job may be due.
            wake.has_passed(now + Duration::from_millis(1000 - facts.unix_ms % 1000));
        }
        let mut prepared = releases(&mut self.process.past, view);
        prepared.extend(changes.into_iter().map(|change| view.prepare(change)));
        prepared
    }

    /// Returns how long this member has seen the vacancy.
    fn note_vacancy(&mut self, after: Option<Epoch>, config: &Config, wake: &NextWake) -> Duration {
        self.context.service.set_vacancy(after);
        let known = self.vacancy.filter(|&(known, _)| Some(known) == after);
        self.vacancy = known.or(after.map(|after| (after, wake.now)));
        let Some((_, since)) = self.vacancy else { return Duration::ZERO };
        wake.has_passed(since + config.leadership.grace);
        wake.has_passed(since + config.leadership.rank_timeout);
        wake.now - since
    }

    fn set_leads(&mut self, leads: bool) {
        if leads == self.leading.is_some() {
            return;
        }
        tracing::info!("{}", if leads { "elected leader" } else { "no longer the leader" });
        self.context.telemetry.metrics.leader.set(leads.into());
        self.leading = leads.then(|| {
            let Session { me, fence, .. } = &self.session;
            let supervisor =
                reshard::supervise(Arc::clone(&self.context), me.clone(), fence.clone());
            let estimates = etcd_room::keep_estimating(Arc::clone(&self.context));
            (uptime(), [tasks::spawn_on(Threads::Stream, supervisor), tasks::spawn(estimates)])
        });
    }

    fn report(&self) {
        let (context, leaving) = (&self.context, self.process.shutdown.is_cancelled());
        let (handler, service_state) =
            (*self.process.handler_state.borrow(), *self.service_state.borrow());
        let shares_doubt = self.shares_doubt_until.is_some_and(|until| uptime() < until);
        let shards: Vec<_> = self.roles.duties.shards().collect();
        context.telemetry.metrics.shards_owned.set(shards.len() as i64);
        let notices = context.telemetry.notices.list().into();
        context.report.send_if_modified(|old| {
            // Notices can wait for the next heartbeat. The rest is written at once.
            let has_news = std::mem::replace(&mut old.notices, notices) != old.notices;
            let new = Report {
                consumes: handler.ready,
                handler_in_doubt: handler.in_doubt
                    || (shares_doubt && handler.ready && !handler.has_just_succeeded),
                reach: self.process.nsqds.reach.clone(),
                leaving,
                shards,
                unfit: service_state.is_unfit(),
                bid: service_state.bid,
                etcd_room: old.etcd_room.filter(|_| self.leading.is_some()),
                ..old.clone()
            };
            std::mem::replace(old, new) != *old || (has_news && context.standalone)
        });
        context.readiness.send_replace(match self.process.handler {
            _ if leaving => Readiness::Leaving,
            _ if !self.session.fence.holds() => Readiness::Joining,
            Some(_) if !handler.ready => Readiness::WaitingForHandler,
            _ if self.process.nsqds.makes_unready => Readiness::WaitingForNsqd,
            _ => Readiness::Ready,
        });
    }
}

/// How long the loop may sleep: until the earliest future time that this turn has asked about.
struct NextWake {
    now: Duration,
    pause: Cell<Duration>,
}

impl NextWake {
    fn new(now: Duration) -> Self {
        Self { now, pause: Cell::new(TICK) }
    }

    /// If `at` is still to come, this also makes the loop wake by then.
    fn has_passed(&self, at: Duration) -> bool {
        if at > self.now {
            self.pause.update(|pause| pause.min(at - self.now));
        }
        at <= self.now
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
