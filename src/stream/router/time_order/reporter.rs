//! Turns what the machine reports into notices and metrics.

use std::time::Duration;

use prometheus::{IntCounter, IntGauge};

use super::machine::{Cause, Report};
use crate::nsq::Channel;
use crate::plan::abridged;
use crate::telemetry::{
    Hop, NoticeKind, NoticeSlot, SubscriptionGauges, SubscriptionMetrics, Telemetry, Unproved,
};

pub const SUBJECT: &str = "ordering by time";
const NAMED_IN_NOTICE: usize = 3;
const LATE_SHOWN: Duration = Duration::from_mins(10);

pub struct Reporter {
    max_wait: Duration,
    awaited_notice: NoticeSlot,
    risk_notice: NoticeSlot,
    late_notice: NoticeSlot,
    metrics: SubscriptionMetrics,
    awaited: IntGauge,
    is_at_risk: bool,
    late_total: IntCounter,
    /// Those that the notice is of.
    late: usize,
}

impl Reporter {
    pub fn new(telemetry: &Telemetry, max_wait: Duration) -> Self {
        let slot = || telemetry.notices.slot(NoticeKind::Order, SUBJECT);
        Self {
            max_wait,
            risk_notice: slot(),
            awaited_notice: slot(),
            late_notice: slot(),
            metrics: telemetry.subscription(Hop::Router),
            awaited: telemetry.metrics.awaited_sources.clone(),
            is_at_risk: false,
            late_total: telemetry.metrics.late.clone(),
            late: 0,
        }
    }

    pub fn publish(&mut self, Report { awaited, passed_over, .. }: Report) {
        let max_wait = humantime::format_duration(self.max_wait);
        self.awaited.set(awaited.len() as i64);
        self.awaited_notice.set(awaited.first().map(|&(gravest, _)| {
            let sources = awaited.iter().filter(|(cause, _)| *cause == gravest).map(|(_, it)| it);
            let why = match gravest {
                Cause::Silent => format!("no answer, for up to {max_wait}"),
                Cause::Paused => "paused in nsqd".to_owned(),
                Cause::Gathering => "gathering a backlog".to_owned(),
                Cause::Behind => "far behind".to_owned(),
            };
            format!("the other sources wait for {} ({why})", named(sources))
        }));

        let is_at_risk = !passed_over.is_empty();
        if is_at_risk && !self.is_at_risk {
            self.metrics.count_inexact_recovery(Unproved::SilentSource);
        }
        self.is_at_risk = is_at_risk;
        self.metrics.set(SubscriptionGauges { order_at_risk: is_at_risk, ..Default::default() });
        self.risk_notice.set(is_at_risk.then(|| {
            format!(
                "order is not guaranteed: routing goes on without {}, after no answer for \
                 source.max_wait, {max_wait}",
                named(passed_over.iter())
            )
        }));
    }

    pub fn count_late(&mut self, messages: usize) {
        self.metrics.count_out_of_order(messages);
        self.late_total.inc_by(messages as u64);
        self.late += messages;
        self.late_notice.warn_with_detail(
            "messages came after later ones, from a source that was silent or unknown",
            &format!(": {}", self.late),
        );
    }

    pub fn count_unproved(&self, messages: usize) {
        self.metrics.count_unproved(messages);
    }

    pub fn tick(&mut self) {
        if self.late_notice.clear_after(LATE_SHOWN) {
            self.late = 0;
        }
    }
}

impl Drop for Reporter {
    fn drop(&mut self) {
        self.awaited.set(0);
    }
}

fn named<'a>(sources: impl Iterator<Item = &'a Channel>) -> String {
    let names = sources.map(|it| format!("{} on {}", it.topic, it.nsqd));
    abridged(names.collect(), NAMED_IN_NOTICE, ", ")
}
