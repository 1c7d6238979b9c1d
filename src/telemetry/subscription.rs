//! The metrics of one subscription, with their labels already chosen.

use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use prometheus::IntCounter;

use super::{Hop, Loss, Losses, Metrics, Telemetry, Unproved, age};
use crate::key::Shard;
use crate::sys::clock::unix_time;

#[derive(Clone, Copy, Debug, Default)]
pub struct SubscriptionGauges {
    pub held: usize,
    /// nsqd's timestamp on the oldest held message, in Unix nanoseconds.
    pub oldest: Option<i64>,
    pub recovering: bool,
    pub order_at_risk: bool,
    pub progress: Option<ShelfProgress>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ShelfStep {
    Gathering,
    Merging,
}

/// How far a subscription has come with a backlog that needs shelves.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ShelfProgress {
    pub step: ShelfStep,
    /// The messages that this step has yet to get through.
    pub left: u64,
    /// `None` while it gains no ground.
    pub time_left: Option<Duration>,
    /// Whether producers publish faster than it gathers.
    pub is_outrun: bool,
}

/// Its gauges count towards its hop's until it is dropped.
pub struct SubscriptionMetrics {
    metrics: Arc<Metrics>,
    losses: Losses,
    hop: Hop,
    shard: Option<Shard>,
    gauges: Arc<Mutex<(Hop, SubscriptionGauges)>>,
}

impl SubscriptionMetrics {
    /// For a subscription to packs, which can tell of a loss. `None` stands for the redrive topic.
    pub fn counting_losses(self, shard: Option<Shard>) -> Self {
        let counting = Self { shard, ..self };
        // The series starts at zero, so that `increase()` sees the first loss.
        counting.lost();
        counting
    }

    fn lost(&self) -> IntCounter {
        let shard = self.shard.map_or_else(|| "redrive".to_owned(), |it| it.to_string());
        self.metrics.lost.with_label_values(&[shard])
    }

    pub fn count_loss(&self, nsqd: String, messages: u64) -> Loss {
        let loss =
            Loss { nsqd, shard: self.shard, messages, noticed_at: unix_time().as_secs() as i64 };
        self.lost().inc_by(messages);
        self.losses.add(loss.clone());
        loss
    }

    pub fn count_duplicates(&self, messages: usize) {
        self.metrics.duplicates.inc_by(messages as u64);
    }

    pub fn set(&self, gauges: SubscriptionGauges) {
        self.gauges.lock().1 = gauges;
    }

    pub fn count_out_of_order(&self, messages: usize) {
        self.metrics.out_of_order.with_label_values(&self.hop.label()).inc_by(messages as u64);
    }

    pub fn count_unproved(&self, messages: usize) {
        self.metrics.unproved.with_label_values(&self.hop.label()).inc_by(messages as u64);
    }

    pub fn count_recovery(&self, took: Duration) {
        let durations = self.metrics.recovery_duration.with_label_values(&self.hop.label());
        durations.observe(took.as_secs_f64());
    }

    pub fn count_inexact_recovery(&self, reason: Unproved) {
        self.metrics.inexact_recoveries.with_label_values(&[reason.label()]).inc();
    }

    pub fn count_reconnect(&self) {
        self.metrics.count_nsqd_reconnect();
    }
}

impl Telemetry {
    pub fn subscription(&self, hop: Hop) -> SubscriptionMetrics {
        let gauges = self.subscriptions.add((hop, SubscriptionGauges::default()));
        let (metrics, losses) = (Arc::clone(&self.metrics), self.losses.clone());
        SubscriptionMetrics { metrics, losses, hop, shard: None, gauges }
    }

    /// Sums the subscriptions' gauges into each hop's, for a scrape.
    pub fn sum_subscriptions(&self) {
        for hop in Hop::ALL {
            let own = self.subscriptions.collect(|&(of, gauges)| (of == hop).then_some(gauges));
            let sum = |figure: fn(&SubscriptionGauges) -> i64| own.iter().map(figure).sum();
            let oldest = own.iter().filter_map(|it| it.oldest).min();
            let oldest_age = oldest.map_or(0.0, |at| age(at, unix_time()));
            let (metrics, label) = (&self.metrics, hop.label());
            metrics.oldest_held_age.with_label_values(&label).set(oldest_age);
            metrics.held.with_label_values(&label).set(sum(|it| it.held as i64));
            metrics.recovering.with_label_values(&label).set(sum(|it| it.recovering.into()));
            metrics.order_at_risk.with_label_values(&label).set(sum(|it| it.order_at_risk.into()));
            self.sum_progress(hop, own.iter().filter_map(|it| it.progress));
        }
    }

    fn sum_progress(&self, hop: Hop, all: impl Iterator<Item = ShelfProgress> + Clone) {
        let (metrics, [stage]) = (&self.metrics, hop.label());
        for (step, phase) in [(ShelfStep::Gathering, "gathering"), (ShelfStep::Merging, "merging")]
        {
            let (own, labels) = (all.clone().filter(|it| it.step == step), [stage, phase]);
            let time_left = own.clone().filter_map(|it| it.time_left).max().unwrap_or_default();
            metrics.shelving.with_label_values(&labels).set(own.clone().count() as i64);
            metrics
                .shelving_left
                .with_label_values(&labels)
                .set(own.map(|it| it.left as i64).sum());
            metrics.shelving_time_left.with_label_values(&labels).set(time_left.as_secs_f64());
        }
        metrics
            .outrun
            .with_label_values(&[stage])
            .set(all.filter(|it| it.is_outrun).count() as i64);
    }
}
