//! Watches nsqds, for the member's report of which it can reach, and for restarts of the homes.

mod evidence;
mod probe;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::{Instant, sleep_until};

use self::evidence::Evidence;
use self::probe::Probe;
use super::MemberContext;
use crate::config::Nsqd;
use crate::nsq::{Client, Http};
use crate::plan::{self, abridged};
use crate::records::{Reach, State};
use crate::sys::fence::Fence;
use crate::sys::tasks::{self, Task};
use crate::telemetry::{NoticeKind, NoticeSlot};

/// How long an nsqd is still watched once it is not needed. A new leader finds its sources sooner,
/// and so keeps its evidence of them.
const KEPT_FOR: Duration = Duration::from_secs(10);
const NAMED_IN_NOTICE: usize = 3;

pub struct NsqdWatch {
    client: Client,
    watched: BTreeMap<Nsqd, Watched>,
    news: Arc<Notify>,
    notice: NoticeSlot,
    /// When a failing nsqd will next turn unreachable.
    due: Option<Instant>,
    pub reach: Reach,
    /// Whether the member reaches no home, or is cut off from an nsqd that another member reaches.
    pub makes_unready: bool,
}

struct Watched {
    evidence: Arc<Mutex<Evidence>>,
    needed_at: Instant,
    _probe: Task,
}

impl NsqdWatch {
    pub fn new(context: &MemberContext) -> Self {
        let (config, telemetry) = (context.config(), context.telemetry.clone());
        // Its own HTTP client, so that a probe never queues behind the subscriptions' reads.
        let http = Http::new(&config.nsq);
        Self {
            notice: telemetry.notices.slot(NoticeKind::Nsqd, "reaching nsqd"),
            client: Client::new(&config, &context.id, http, Fence::unlimited(), telemetry),
            watched: BTreeMap::new(),
            news: Arc::default(),
            due: None,
            reach: Reach::default(),
            makes_unready: false,
        }
    }

    /// Starts and stops probes to match `state`, and sums up what they have shown.
    pub fn follow(&mut self, state: &State) {
        let now = Instant::now();
        for nsqd in plan::to_watch(state, &self.client.name) {
            let start = |nsqd: &Nsqd| Watched::start(&self.client, nsqd, &self.news);
            self.watched.entry(nsqd).or_insert_with_key(start).needed_at = now;
        }
        self.watched.retain(|_, it| now - it.needed_at < KEPT_FOR);
        self.sum_up(state, now);

        let cut_off = plan::cut_off_from(state, &self.reach).len();
        self.client.telemetry.metrics.cut_off_nsqds.set(cut_off as i64);
        // A new member is not ready before the first answer, or a rollout would go on without one.
        let is_reached = |home| {
            !self.reach.unreachable.contains(home)
                && self.watched[home].evidence.lock().has_ever_answered()
        };
        let reaches_no_home =
            state.layout.as_ref().is_some_and(|it| !it.homes.iter().any(is_reached));
        self.makes_unready = reaches_no_home || cut_off > 0;
    }

    fn sum_up(&mut self, state: &State, now: Instant) {
        let disputed = plan::disputed(state);
        let leads = state.leader.as_ref().is_some_and(|it| it.id == self.client.name);
        let mut problems = Vec::new();
        (self.reach, self.due) = Default::default();
        for (nsqd, watched) in &self.watched {
            let mut evidence = watched.evidence.lock();
            evidence.set_disputed(disputed.contains(nsqd), now);
            match evidence.unreachable_from() {
                Some((at, _)) if now < at => self.due = Some(self.due.map_or(at, |it| it.min(at))),
                Some((_, cause)) => {
                    self.reach.unreachable.insert(nsqd.clone());
                    problems.push(format!("cannot reach {nsqd} ({cause})"));
                }
                None if evidence.is_proved(leads) => _ = self.reach.proved.insert(nsqd.clone()),
                None => {}
            }
        }
        self.notice.set((!problems.is_empty()).then(|| abridged(problems, NAMED_IN_NOTICE, "; ")));
    }

    /// The homes that have restarted since the last call, each with its new start time.
    pub fn take_restarts(&self, state: &State) -> Vec<(Nsqd, i64)> {
        let restart = |(nsqd, watched): (&Nsqd, &Watched)| {
            let start_time = watched.evidence.lock().restarted_at.take()?;
            state.layout.as_ref()?.homes.contains(nsqd).then(|| (nsqd.clone(), start_time))
        };
        self.watched.iter().filter_map(restart).collect()
    }

    /// Ready when [`Self::follow`] may find something new. Safe to cancel.
    pub async fn changed(&self) {
        tokio::select! {
            () = self.news.notified() => {}
            () = sleep_until(self.due.unwrap_or_else(Instant::now)), if self.due.is_some() => {}
        }
    }
}

impl Watched {
    fn start(client: &Client, nsqd: &Nsqd, news: &Arc<Notify>) -> Self {
        let evidence = Arc::default();
        let probe = Probe {
            client: client.clone(),
            nsqd: nsqd.clone(),
            evidence: Arc::clone(&evidence),
            news: Arc::clone(news),
        };
        let _probe = tasks::spawn(probe.run());
        Self { evidence, needed_at: Instant::now(), _probe }
    }
}
