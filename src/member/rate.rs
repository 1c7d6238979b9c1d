//! Keeps a member's throttle at its share of `handler.rate`, and that share at what it needs.

use std::sync::Arc;
use std::time::Duration;

use prometheus::Gauge;

use super::MemberContext;
use crate::plan::{Facts, RateClaim, abridged};
use crate::records::{Change, Incarnation, State};
use crate::stream::worker::Throttle;
use crate::sys::clock::uptime;
use crate::telemetry::{NoticeKind, NoticeSlot};

const READING_INTERVAL: Duration = Duration::from_millis(500);
/// All write one record. So after a write, each waits for up to this long for each that takes part.
const WRITE_SPACING: Duration = Duration::from_millis(10);
/// A member that has just been granted its first shard has no share yet.
const OUTSIDER_PATIENCE: Duration = Duration::from_secs(5);
const OUTSIDERS_NAMED: usize = 4;

/// Times are on the [`uptime`] clock.
pub struct RateKeeper {
    throttle: Arc<Throttle>,
    claim: RateClaim,
    read_at: Duration,
    writes_from: Duration,
    /// Since when a member has consumed with no share.
    outsiders_since: Option<Duration>,
    notice: NoticeSlot,
    share: Gauge,
}

impl RateKeeper {
    pub fn new(context: &MemberContext, throttle: Arc<Throttle>) -> Self {
        Self {
            throttle,
            claim: RateClaim::default(),
            read_at: uptime(),
            writes_from: Duration::ZERO,
            outsiders_since: None,
            notice: context.telemetry.notices.slot(NoticeKind::Config, "handler.rate"),
            share: context.telemetry.metrics.rate_share.clone(),
        }
    }

    /// Call it before any shard starts. Returns when to call it again, if there is a rate.
    pub fn follow(
        &mut self,
        state: &State,
        me: &Incarnation,
        rate: Option<f64>,
    ) -> Option<Duration> {
        self.set_throttle(state, me, rate);
        self.report_outsiders(state, me);
        let (rate, now) = (rate?, uptime());
        if now >= self.read_at + READING_INTERVAL {
            let period = now - std::mem::replace(&mut self.read_at, now);
            self.claim.observe(self.throttle.read_use(), period, rate);
        }
        let next_reading = self.read_at + READING_INTERVAL;
        Some(if self.writes_from > now { self.writes_from.min(next_reading) } else { next_reading })
    }

    pub fn change(
        &mut self,
        state: &State,
        facts: &Facts<'_>,
        owns_shards: bool,
    ) -> Option<Change> {
        let (rate, now) = (facts.config.handler.rate, uptime());
        if now < self.writes_from && !facts.leaving {
            return None;
        }
        let change = self.claim.change(state, facts, owns_shards && rate.is_some())?;
        self.set_throttle(state, facts.me, rate);
        self.writes_from =
            now + WRITE_SPACING.mul_f64(fastrand::f64() * state.rate.shares.len() as f64);
        Some(change)
    }

    fn set_throttle(&mut self, state: &State, me: &Incarnation, rate: Option<f64>) {
        let per_second = rate.map(|rate| rate * self.claim.allowed(state, me));
        self.throttle.set(per_second);
        self.share.set(per_second.unwrap_or(0.0));
    }

    /// One member does, so that `status` says it once.
    fn report_outsiders(&mut self, state: &State, me: &Incarnation) {
        let reports = state.rate.shares.first().is_some_and(|it| it.holder == *me);
        let owners = state.members.values().filter(|it| reports && !it.report.shards.is_empty());
        let outsiders = owners.filter(|it| state.rate.of(&it.incarnation).is_none());
        let ids = Vec::from_iter(outsiders.map(|it| it.incarnation.id.clone()));
        self.outsiders_since =
            (!ids.is_empty()).then(|| self.outsiders_since.unwrap_or_else(uptime));
        let lasts = self.outsiders_since.is_some_and(|since| uptime() >= since + OUTSIDER_PATIENCE);
        self.notice.set(lasts.then(|| {
            format!("not kept, since it is not set on {}", abridged(ids, OUTSIDERS_NAMED, ", "))
        }));
    }
}
