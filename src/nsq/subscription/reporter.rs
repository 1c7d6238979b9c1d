//! Turns a subscription's reports into log lines, metrics and a notice.

use super::machine::{Observation, Obstacle};
use super::recovery::Risk;
use crate::nsq::Channel;
use crate::telemetry::{NoticeKind, NoticeSlot, Notices, SubscriptionMetrics, Unproved};

pub struct Reporter {
    subject: String,
    notice: NoticeSlot,
    pub metrics: SubscriptionMetrics,
}

impl Reporter {
    pub fn new(subject: String, notices: &Notices, metrics: SubscriptionMetrics) -> Self {
        Self { notice: notices.slot(NoticeKind::Order, &subject), subject, metrics }
    }

    pub fn publish(&self, report: Observation, channel: &Channel) {
        match report {
            Observation::Obstacle(None) => self.notice.clear(),
            Observation::Obstacle(Some(obstacle)) => self.warn(obstacle, channel),
            Observation::Reconnecting => self.metrics.count_reconnect(),
            Observation::NoSpareLink(error) => {
                tracing::warn!("{}: no further connection for recovery: {error}", channel.topic);
            }
            Observation::Recovered { took, messages, exact } => {
                let seconds = took.as_secs_f64();
                tracing::info!(messages, seconds, exact, "{}: order recovered", self.subject);
                self.metrics.count_recovery(took);
            }
            Observation::GaveUpRecovery { took } => self.metrics.count_recovery(took),
            Observation::AtRisk(risk) => self.metrics.count_inexact_recovery(match risk {
                Risk::WindowFull => Unproved::WindowFull,
                Risk::ForeignClient(_) => Unproved::ForeignClient,
                Risk::Stranded => Unproved::Stranded,
            }),
            Observation::TakenBack => tracing::info!(
                "{}: nsqd may have taken a message back, so the next consumer recovers the order",
                self.subject
            ),
            Observation::OutOfOrder(messages) => self.metrics.count_out_of_order(messages),
        }
    }

    fn warn(&self, obstacle: Obstacle, channel: &Channel) {
        use NoticeKind::{Nsqd, Order};
        let (kind, problem) = match obstacle {
            Obstacle::NoConnection(error) => {
                (Nsqd, format!("waiting for nsqd {}: {error}", channel.nsqd))
            }
            Obstacle::NoSnapshot(error) => (Nsqd, format!("waiting: {error}")),
            Obstacle::SlowRecovery(wait) => (Order, format!("recovering order: {wait}")),
            Obstacle::OrderAtRisk(risk) => (Order, format!("order is not guaranteed: {risk}")),
        };
        self.notice.warn_of(kind, problem);
    }
}
