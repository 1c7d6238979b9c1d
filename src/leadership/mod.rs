//! Ties the leadership to a service beside the member, such as a database: the probe, the rank, and
//! promotion and demotion.

mod hooks;
mod state_file;

use std::future::pending;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use tokio::sync::{Mutex, watch};
use tokio::time::{Instant, sleep, sleep_until, timeout};
use tokio_util::sync::CancellationToken;

use self::hooks::Hooks;
pub use self::hooks::{Leadership, Listener};
use self::state_file::StateFile;
use crate::cluster::View;
use crate::config;
use crate::records::{Bid, Epoch, Incarnation, Mark, Primary, SavedLeadership};
use crate::sys::backoff::Backoff;
use crate::sys::fence::Fence;
use crate::sys::tasks;
use crate::telemetry::{NoticeKind, NoticeSlot, Notices};

/// A rank, such as a replica's log position, may change during an election, so it is read this
/// often.
const RANK_INTERVAL: Duration = Duration::from_secs(1);
const STATE_FILE_INTERVAL: Duration = Duration::from_millis(100);
/// A disk that takes longer fails a promotion.
const STORE_TIMEOUT: Duration = Duration::from_secs(5);
/// A successor allows no time for the state file, so this must fit in the fence's margin.
const STORE_TIMEOUT_IN_DEMOTION: Duration = Duration::from_millis(200);
const AFTER_FAILED_PROMOTION: Backoff =
    Backoff::new(Duration::from_secs(2), Duration::from_mins(1));
const AFTER_FAILED_FOLLOW: Backoff =
    Backoff::new(Duration::from_millis(500), Duration::from_secs(10));

/// What the planner needs to know of the service beside this member.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct ServiceState {
    probe_fails: bool,
    /// Whether a promotion has just failed.
    backs_off: bool,
    /// Whether the probe failed while promoted. The member then steps down even if the probe passes
    /// again.
    resigns: bool,
    pub bid: Option<Bid>,
    pub promoted: Option<Epoch>,
}

impl ServiceState {
    pub fn is_unfit(self) -> bool {
        self.probe_fails || self.backs_off || self.resigns
    }
}

pub struct ServiceController {
    hooks: Hooks,
    state_file: Option<StateFile>,
    state: watch::Sender<ServiceState>,
    vacancy: watch::Sender<Option<Epoch>>,
    /// The fence of the latest session.
    fence: watch::Sender<Fence>,
    /// Held by `rank` and `on_follow`, and from promotion to demotion, so that they never overlap.
    /// Its value is the backoff between failed promotions.
    hook_lock: Mutex<Backoff>,
    notices: Notices,
}

impl ServiceController {
    /// Also returns the leadership that an earlier process held when it died.
    pub fn new(
        member: &str,
        settings: config::Leadership,
        listener: Option<Listener>,
        notices: Notices,
    ) -> Result<(Arc<Self>, Option<SavedLeadership>)> {
        let (state_file, saved) =
            settings.state_file.as_deref().map(StateFile::open).transpose()?.unzip();
        let service = Self {
            state: watch::Sender::new(ServiceState {
                probe_fails: settings.probe.is_some(),
                ..ServiceState::default()
            }),
            hooks: Hooks { member: member.to_owned(), settings, listener },
            state_file,
            vacancy: watch::Sender::new(None),
            fence: watch::Sender::new(Fence::until(Duration::ZERO)),
            hook_lock: Mutex::new(AFTER_FAILED_PROMOTION),
            notices,
        };
        Ok((Arc::new(service), saved.flatten()))
    }

    pub fn state(&self) -> watch::Receiver<ServiceState> {
        self.state.subscribe()
    }

    pub fn demotion(&self) -> Duration {
        self.hooks.demotion()
    }

    pub fn set_vacancy(&self, after: Option<Epoch>) {
        self.vacancy.send_if_modified(|old| std::mem::replace(old, after) != after);
    }

    pub fn set_fence(&self, fence: Fence) {
        self.fence.send_replace(fence);
    }

    /// Carries on a dead process's leadership, with no hook.
    pub fn resume(&self, epoch: Epoch) {
        self.update(|it| (it.promoted, it.probe_fails) = (Some(epoch), false));
    }

    /// Holds the leadership until `drain` or the fence ends it. Returns after the demotion.
    pub async fn lead(
        self: Arc<Self>,
        me: Incarnation,
        epoch: Epoch,
        drain: CancellationToken,
        fence: Fence,
    ) -> Mark {
        let mut backoff = self.hook_lock.lock().await;
        let notice = self
            .notices
            .slot(NoticeKind::Leadership, "not leading for a while, since the promotion failed");
        let trusted_until_ms = fence.deadline_ms();
        let mut saved =
            SavedLeadership { incarnation: me, epoch, promoted: false, trusted_until_ms };
        let hold = async {
            match self.promote(&mut saved).await {
                Ok(()) => {
                    backoff.reset();
                    self.keep_storing(&mut saved, &fence).await;
                }
                Err(error) => {
                    notice.warn(error);
                    self.update(|it| it.backs_off = true);
                }
            }
            pending().await
        };
        tokio::select! {
            biased;
            () = fence.lapsed() => {}
            () = drain.cancelled() => {}
            () = hold => {}
        }
        let mark = if fence.holds() { Mark::Clean } else { Mark::Dirty };
        self.demote(saved).await;
        if self.state.borrow().backs_off {
            tasks::spawn(Arc::clone(&self).back_off(backoff.next_pause(), notice)).detach();
        }
        mark
    }

    async fn promote(&self, saved: &mut SavedLeadership) -> Result<()> {
        let epoch = saved.epoch;
        if self.state.borrow().promoted == Some(epoch) {
            self.hooks.resume(epoch).await?;
        } else {
            self.store(Some(saved), STORE_TIMEOUT).await?;
            self.hooks.promote(epoch).await?;
        }
        saved.promoted = true;
        self.store(Some(saved), STORE_TIMEOUT).await?;
        self.update(|it| it.promoted = Some(epoch));
        Ok(())
    }

    /// Keeps the state file's deadline current. A failed write leaves an earlier one, which is
    /// safe.
    async fn keep_storing(&self, saved: &mut SavedLeadership, fence: &Fence) {
        while self.state_file.is_some() {
            saved.trusted_until_ms = fence.deadline_ms();
            let _ = self.store(Some(saved), Duration::MAX).await;
            sleep(STATE_FILE_INTERVAL).await;
        }
    }

    pub async fn demote(&self, saved: SavedLeadership) {
        self.update(|it| it.promoted = None);
        let saved = SavedLeadership { promoted: false, ..saved };
        let noted = self.store(Some(&saved), STORE_TIMEOUT_IN_DEMOTION).await;
        let demoted = self.hooks.demote(saved.epoch).await;
        let cleared = self.store(None, STORE_TIMEOUT_IN_DEMOTION).await;
        if let Err(error) = noted.and(cleared) {
            tracing::warn!("{error:#}");
        }
        if let Err(error) = demoted {
            tracing::error!(
                "the demotion failed, and a successor will go ahead regardless: {error:#}"
            );
        }
        self.update(|it| it.resigns = false);
    }

    async fn back_off(self: Arc<Self>, pause: Duration, _notice: NoticeSlot) {
        sleep(pause).await;
        self.update(|it| it.backs_off = false);
    }

    /// Probes, bids and follows, for as long as the member runs.
    pub async fn run(self: Arc<Self>, views: watch::Receiver<View>) {
        tokio::join!(
            self.keep_probing(views.clone()),
            self.keep_bidding(),
            self.keep_following(views)
        );
    }

    async fn keep_probing(&self, views: watch::Receiver<View>) {
        let Some(probe) = &self.hooks.settings.probe else { return };
        let (notice, mut failures) = (
            self.notices.slot(NoticeKind::Leadership, "not a candidate, since the probe fails"),
            0,
        );
        loop {
            let next = Instant::now() + probe.interval;
            let (leader, epoch) = {
                let state = &views.borrow().state;
                (
                    state.leader.as_ref().map(|it| it.id.clone()).unwrap_or_default(),
                    state.leadership_epoch(),
                )
            };
            let promoted = self.state.borrow().promoted.is_some();
            match self.hooks.probe(probe, &leader, epoch, promoted).await {
                Ok(()) => {
                    failures = 0;
                    notice.clear();
                    self.update(|it| it.probe_fails = false);
                }
                Err(error) => {
                    failures += 1;
                    if failures >= probe.failures.get() || self.state.borrow().probe_fails {
                        notice.warn(error);
                        self.update(|it| {
                            (it.probe_fails, it.bid) = (true, None);
                            it.resigns |= it.promoted.is_some();
                        });
                    }
                }
            }
            sleep_until(next).await;
        }
    }

    async fn keep_bidding(&self) {
        let (mut vacancy, notice) =
            (self.vacancy.subscribe(), self.notices.slot(NoticeKind::Leadership, "rank"));
        while !self.hooks.settings.rank.is_empty() {
            let after = *vacancy.borrow_and_update();
            tokio::select! {
                _ = vacancy.changed() => self.update(|it| it.bid = None),
                Some(()) = async { self.bid(after?, &notice).await; Some(()) } => {}
            }
        }
    }

    async fn bid(&self, after: Epoch, notice: &NoticeSlot) {
        self.wait_for(|it| !it.is_unfit()).await;
        let rank = {
            let _turn = self.hook_lock.lock().await;
            self.hooks.rank(after).await
        };
        let rank = rank.inspect(|_| notice.clear()).inspect_err(|error| notice.warn(error)).ok();
        self.update(|it| it.bid = Some(Bid { after, rank }));
        sleep(RANK_INTERVAL).await;
    }

    /// Follows each new primary, and the same one again after the service or the lease was down.
    /// Without a lease, the view may show a primary that has been deposed.
    async fn keep_following(&self, mut views: watch::Receiver<View>) {
        let mut fences = self.fence.subscribe();
        loop {
            self.wait_for(|it| !it.probe_fails).await;
            let Ok(fence) = fences.wait_for(Fence::holds).await.map(|it| it.clone()) else {
                return;
            };
            let primary = views.borrow().state.primary.clone();
            let follow = async {
                if let Some(primary) = primary.as_ref().filter(|it| it.id != self.hooks.member) {
                    self.follow(primary).await;
                }
                pending().await
            };
            tokio::select! {
                biased;
                () = fence.lapsed() => {}
                _ = views.wait_for(|view| view.state.primary != primary) => {}
                () = self.wait_for(|it| it.probe_fails) => {}
                () = follow => {}
            }
        }
    }

    async fn follow(&self, primary: &Primary) {
        let (notice, mut backoff) = (
            self.notices.slot(NoticeKind::Leadership, format_args!("following {}", primary.id)),
            AFTER_FAILED_FOLLOW,
        );
        let _turn = self.hook_lock.lock().await;
        while let Err(error) = self.hooks.follow(primary).await {
            notice.warn(error);
            backoff.pause().await;
        }
        notice.clear();
    }

    async fn wait_for(&self, holds: impl FnMut(&ServiceState) -> bool) {
        let _ = self.state().wait_for(holds).await;
    }

    fn update(&self, edit: impl FnOnce(&mut ServiceState)) {
        self.state.send_if_modified(|state| {
            let before = *state;
            edit(state);
            before != *state
        });
    }

    async fn store(&self, saved: Option<&SavedLeadership>, limit: Duration) -> Result<()> {
        let Some(file) = &self.state_file else { return Ok(()) };
        let stored = timeout(limit, file.store(saved)).await;
        let stored = stored.unwrap_or_else(|_| Err(anyhow!("its disk has not answered in time")));
        stored.context("cannot write leadership.state_file")
    }
}
