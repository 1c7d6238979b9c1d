//! One incarnation's life: act on each change of the view, and write what `plan` says.

use std::cell::Cell;
use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use tokio::sync::watch;
use tokio::time::sleep;
use tokio_util::task::AbortOnDropHandle;

use super::roles::Roles;
use super::skips::SkipDesk;
use super::{Career, Parts, Standing, preflight, reshard};
use crate::cluster::{Prepared, Rollback, Session, View};
use crate::config::{Config, LeaderConsumes};
use crate::leadership::Condition;
use crate::plan::{self, Duties, Facts};
use crate::records::{Epoch, Incarnation, Layout, Report, State};
use crate::sys::clock::{millis, unix_time, uptime};
use crate::sys::slot::completion;
use crate::telemetry::Post;

/// The loop is level-triggered, and runs at least this often. That also refreshes the notices.
const TICK: Duration = Duration::from_secs(1);

/// When every lease is lost at once, the first member back waits this long for the others before it
/// plans, so that they can regain their shards. It is a little over the longest reconnect pause.
/// Members that have a rank wait at their start too, so that those started together are compared.
const REGROUP: Duration = Duration::from_millis(1200);

/// Times are on the [`uptime`] clock.
pub struct Term<'a> {
    career: &'a mut Career,
    parts: Arc<Parts>,
    session: Session,
    roles: Roles,
    skips: SkipDesk,
    condition: watch::Receiver<Condition>,
    /// Since when this member has led, and its part in any reshard.
    leading: Option<(Duration, AbortOnDropHandle<()>)>,
    vacancy: Option<(Epoch, Duration)>,
    plans_from: Duration,
    layout_post: Post,
    limit_post: Post,
}

impl<'a> Term<'a> {
    pub fn new(career: &'a mut Career, session: Session) -> Self {
        let parts = Arc::clone(&career.parts);
        let regroups = !career.past.is_empty() || !parts.config().leadership.rank.is_empty();
        let board = &parts.telemetry.board;
        Self {
            roles: Roles::new(&parts, career.crew.clone(), &session),
            skips: SkipDesk::default(),
            condition: parts.steward.condition(),
            leading: None,
            vacancy: None,
            plans_from: if regroups { uptime() + REGROUP } else { Duration::ZERO },
            layout_post: board.post("the stored layout is used, and the file disagrees"),
            limit_post: board.post("the open-file limit is too low"),
            career,
            parts,
            session,
        }
    }

    /// Returns, with every role and job ended, once the member has handed over or lost its lease.
    pub async fn run(mut self) {
        let (mut views, mut live) = (self.parts.cluster.view(), self.parts.live.clone());
        let rollback = views.borrow().rollback;
        // Resumed from the state file. Whatever comes next, only that role's end demotes it.
        if let Some(epoch) = self.condition.borrow().promoted {
            self.roles.resume_leadership(&views.borrow().state, epoch);
        }
        let (mut writing, write_post) = (None, self.parts.telemetry.board.post("writing to etcd"));
        loop {
            let (leaving, config) = (self.career.shutdown.is_cancelled(), self.parts.config());
            let alarm = Alarm::new(uptime());
            {
                let view = views.borrow_and_update();
                if !self.stands(&view, rollback) {
                    break;
                }
                self.follow(&view.state, &config, leaving);
                if writing.is_none() {
                    let changes = self.plan(&view, &config, leaving, &alarm);
                    if !changes.is_empty() {
                        writing = Some(self.parts.cluster.clone().commit(changes).boxed());
                    } else if leaving && self.is_idle() {
                        break;
                    }
                }
            }
            self.report();
            tokio::select! {
                _ = views.changed() => {}
                Ok(()) = live.changed() => {}
                Ok(()) = self.career.handler_ready.changed() => {}
                _ = self.condition.changed() => {}
                written = completion(&mut writing) => match written {
                    Ok(_) => write_post.clear(),
                    Err(error) => write_post.warn(error),
                },
                () = self.skips.answered() => {}
                () = self.roles.ended() => {}
                () = self.career.jobs.ended() => {}
                () = self.career.shutdown.cancelled(), if !leaving => tracing::info!("handing over"),
                () = self.session.fence.lapsed() => {}
                () = sleep(alarm.pause.get()) => {}
            }
        }
        self.wind_up().await;
    }

    async fn wind_up(mut self) {
        self.set_leads(false);
        self.parts.steward.set_vacancy(None);
        self.report();
        while !self.is_idle() {
            tokio::select! {
                () = self.roles.ended() => {}
                () = self.career.jobs.ended() => {}
            }
        }
        self.report();
        self.career.past.push(self.roles.duties);
    }

    fn is_idle(&self) -> bool {
        self.roles.is_idle() && self.career.jobs.is_idle()
    }

    /// Whether this incarnation may still act.
    fn stands(&self, view: &View, rollback: Rollback) -> bool {
        if !view.state.is_present(&self.session.me) || view.rollback != rollback || !view.is_whole {
            self.session.fence.lapse();
        }
        let stands = self.session.fence.holds();
        if !stands {
            tracing::warn!("the lease is lost or cannot be proved; stopping all work");
            self.parts.telemetry.metrics.fenced.inc();
        }
        stands
    }

    fn follow(&mut self, state: &State, config: &Config, leaving: bool) {
        self.set_leads(state.leads(&self.session.me));
        let Session { me, fence, .. } = &self.session;
        self.skips.take_requests(state, me, &self.parts.skips);
        self.roles.follow(state, leaving);
        self.career.jobs.follow(state, me, config, fence);
        let Some(stored) = &state.layout else { return };
        let remedy = match self.parts.standalone {
            true => "Drain and restart to apply the file",
            false => "`nsqshard reshard N` applies a count, and the file's key and homes",
        };
        self.layout_post.set(match Layout::of_file(config) {
            Some(file) => stored.disagreement(&file).map(|how| format!("{how}. {remedy}")),
            None => {
                Some("it has no stream, so nothing is routed while this member leads".to_owned())
            }
        });
        self.limit_post.set(preflight::open_file_shortage(config, stored));
    }

    fn plan(
        &mut self,
        view: &View,
        config: &Config,
        leaving: bool,
        alarm: &Alarm,
    ) -> Vec<Prepared> {
        let (state, me, now) = (&view.state, self.session.me.clone(), alarm.now);
        let has_stopped = |who: &Incarnation, since| alarm.has_passed(view.stopped_at(who) + since);
        let mut facts = Facts {
            me: &me,
            config,
            leader_consumes: if self.parts.standalone {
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
            promoted: self.condition.borrow().promoted,
        };
        facts.vacant_for = self.note_vacancy(plan::vacancy(state, &facts), config, alarm);

        let mut changes = self.roles.duties.releases(state);
        changes.extend(self.skips.replies(state));
        if alarm.has_passed(view.rollback.settled_at) {
            if state.leads(&me) || alarm.has_passed(self.plans_from) {
                changes.extend(plan::next_changes(state, &facts));
            }
            changes.extend(self.career.jobs.changes(state, &facts));
        }
        changes.extend(self.career.chronicle.observe(state, &me, facts.unix_ms));
        if self.leading.is_some() && !config.jobs.is_empty() {
            // Schedules have whole seconds.
            alarm.has_passed(now + Duration::from_millis(1000 - facts.unix_ms % 1000));
        }
        let mut prepared = releases(&mut self.career.past, view);
        prepared.extend(changes.into_iter().map(|change| view.prepare(change)));
        prepared
    }

    /// Returns how long this member has seen the vacancy.
    fn note_vacancy(&mut self, after: Option<Epoch>, config: &Config, alarm: &Alarm) -> Duration {
        self.parts.steward.set_vacancy(after);
        let known = self.vacancy.filter(|&(known, _)| Some(known) == after);
        self.vacancy = known.or(after.map(|after| (after, alarm.now)));
        let Some((_, since)) = self.vacancy else { return Duration::ZERO };
        alarm.has_passed(since + config.leadership.grace);
        alarm.has_passed(since + config.leadership.rank_timeout);
        alarm.now - since
    }

    fn set_leads(&mut self, leads: bool) {
        if leads == self.leading.is_some() {
            return;
        }
        tracing::info!("{}", if leads { "elected leader" } else { "no longer the leader" });
        self.parts.telemetry.metrics.leader.set(leads.into());
        self.leading = leads.then(|| {
            let Session { me, fence, .. } = &self.session;
            let supervisor = reshard::supervise(Arc::clone(&self.parts), me.clone(), fence.clone());
            (uptime(), AbortOnDropHandle::new(tokio::spawn(supervisor)))
        });
    }

    fn report(&self) {
        let (parts, leaving) = (&self.parts, self.career.shutdown.is_cancelled());
        let (consumes, condition) = (*self.career.handler_ready.borrow(), *self.condition.borrow());
        let shards: Vec<_> = self.roles.duties.shards().collect();
        parts.telemetry.metrics.shards_owned.set(shards.len() as i64);
        let notices = parts.telemetry.board.notices();
        parts.report.send_if_modified(|old| {
            // Notices can wait for the next heartbeat. The rest is written at once.
            let has_news = std::mem::replace(&mut old.notices, notices) != old.notices;
            let new = Report {
                consumes,
                leaving,
                shards,
                unfit: condition.is_unfit(),
                bid: condition.bid,
                ..old.clone()
            };
            std::mem::replace(old, new) != *old || (has_news && parts.standalone)
        });
        parts.standing.send_replace(match self.career.crew {
            _ if leaving => Standing::Leaving,
            _ if !self.session.fence.holds() => Standing::Joining,
            Some(_) if !consumes => Standing::WaitingForHandler,
            _ => Standing::Ready,
        });
    }
}

/// Wakes the loop at the earliest of the times that a turn has found still to come.
struct Alarm {
    now: Duration,
    pause: Cell<Duration>,
}

impl Alarm {
    fn new(now: Duration) -> Self {
        Self { now, pause: Cell::new(TICK) }
    }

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
