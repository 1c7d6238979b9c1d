//! Turns a subscription's reports into log lines, metrics and a notice.

use std::time::Duration;

use super::machine::{Observation, Obstacle};
use super::recovery::Risk;
use crate::nsq::Channel;
use crate::records::pack::BadPack;
use crate::telemetry::{
    NoticeKind, NoticeSlot, Notices, ShelfProgress, ShelfStep, SubscriptionMetrics, Unproved,
};

const BRIEF: Duration = Duration::from_millis(250);
const STRAY_SHOWN: Duration = Duration::from_mins(1);
const LOSS_SHOWN: Duration = Duration::from_mins(10);

pub struct Reporter {
    subject: String,
    notice: NoticeSlot,
    stray_notice: NoticeSlot,
    loss_notice: NoticeSlot,
    pub metrics: SubscriptionMetrics,
}

impl Reporter {
    pub fn new(subject: String, notices: &Notices, metrics: SubscriptionMetrics) -> Self {
        let [notice, stray_notice, loss_notice] =
            [NoticeKind::Order, NoticeKind::Packs, NoticeKind::Loss]
                .map(|it| notices.slot(it, &subject));
        Self { subject, notice, stray_notice, loss_notice, metrics }
    }

    pub fn publish(&self, report: Observation, channel: &Channel) {
        match report {
            Observation::Obstacle(obstacle) => {
                obstacle.map_or_else(|| self.notice.clear(), |it| self.warn(it, channel));
                self.stray_notice.clear_after(STRAY_SHOWN);
                self.loss_notice.clear_after(LOSS_SHOWN);
            }
            Observation::Reconnecting => self.metrics.count_reconnect(),
            Observation::NoSpareLink(error) => {
                tracing::warn!("{}: no further connection for recovery: {error}", channel.topic);
            }
            Observation::Recovered { took, messages, shelved, exact, after_fault } => {
                let seconds = took.as_secs_f64();
                // With a small memory queue, brief ones are how every message is passed on.
                if after_fault || shelved || !exact || took > BRIEF {
                    tracing::info!(
                        messages,
                        seconds,
                        exact,
                        shelved,
                        "{}: order recovered",
                        self.subject
                    );
                }
                self.metrics.count_recovery(took);
            }
            Observation::GaveUpRecovery { took } => self.metrics.count_recovery(took),
            Observation::AtRisk(risk) => self.metrics.count_inexact_recovery(match risk {
                Risk::WindowFull(_) | Risk::TooFewLinks { .. } => Unproved::WindowFull,
                Risk::ForeignClient(_) => Unproved::ForeignClient,
                Risk::Stranded => Unproved::Stranded,
                Risk::Shelf(_) => Unproved::Shelf,
            }),
            Observation::TakenBack => tracing::info!(
                "{}: nsqd may have taken a message back, so the next consumer recovers the order",
                self.subject
            ),
            Observation::OutOfOrder(messages) => self.metrics.count_out_of_order(messages),
            Observation::Unproved(messages) => self.metrics.count_unproved(messages),
            Observation::Duplicates(messages) => self.metrics.count_duplicates(messages),
            Observation::Lost(messages) => {
                let loss = self.metrics.count_loss(channel.nsqd.to_string(), messages);
                // Each is logged, even if it reads like the last.
                self.loss_notice.forget();
                self.loss_notice.warn(loss);
            }
            Observation::NotUnpacked(why) => {
                let fate = match why {
                    BadPack::NotAPack => "is handled as it is, with no source",
                    _ => "becomes a dead letter",
                };
                let topic = &channel.topic;
                self.stray_notice.warn(format_args!("a message in {topic} {fate}, since {why}"));
            }
        }
    }

    fn warn(&self, obstacle: Obstacle, channel: &Channel) {
        use NoticeKind::{Nsqd, Order};
        let (kind, problem) = match obstacle {
            Obstacle::NoConnection(error) => {
                (Nsqd, format!("waiting for nsqd {}: {error}", channel.nsqd))
            }
            Obstacle::NoSnapshot(error) => (Nsqd, format!("waiting: {error}")),
            Obstacle::NoShelf(error) => (Nsqd, format!("waiting to use a shelf: {error}")),
            Obstacle::NoRoomForFragments => (
                Nsqd,
                "waiting: nsqd's --max-rdy-count is too small for the parts of a message"
                    .to_owned(),
            ),
            Obstacle::Shelves { progress, are_in_memory } => {
                return self.show_progress(progress, are_in_memory);
            }
            Obstacle::SlowRecovery(wait) => (Order, format!("recovering order: {wait}")),
            Obstacle::OrderAtRisk(risk) => (Order, format!("order is not guaranteed: {risk}")),
        };
        self.notice.warn_of(kind, problem, "");
    }

    fn show_progress(&self, progress: ShelfProgress, are_in_memory: bool) {
        let ShelfProgress { step, left, time_left, is_outrun } = progress;
        let problem = match step {
            ShelfStep::Gathering if is_outrun => {
                "gathering a backlog that producers add to faster than it can be read, so new \
                 messages wait until they slow down"
            }
            ShelfStep::Gathering => "gathering a backlog to put it in order",
            ShelfStep::Merging => "merging a backlog from its shelves",
        };
        let estimate = time_left.map(|it| format!(", about {} s", it.as_secs() + 1));
        let mut detail = format!(": {left} messages left{}", estimate.unwrap_or_default());
        if are_in_memory {
            detail += "; with so large a --mem-queue-size, nsqd keeps the shelves in its memory";
        }
        self.notice.warn_of(NoticeKind::Order, problem, &detail);
    }
}
