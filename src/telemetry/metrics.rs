//! The metrics, by name. `docs/metrics.md` describes each.

use std::sync::LazyLock;
use std::time::Duration;

use prometheus::core::Collector;
use prometheus::{
    Gauge, GaugeVec, Histogram, HistogramOpts, HistogramVec, IntCounter, IntCounterVec, IntGauge,
    IntGaugeVec, Opts, Registry, TextEncoder,
};

use crate::sys::clock::unix_time;

const LATENCY_BUCKETS: [f64; 14] =
    [0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 5.0, 30.0, 300.0];

/// A process has one log, however many members it runs.
pub static DROPPED_LOG_LINES: LazyLock<IntCounter> = LazyLock::new(|| {
    let opts = opts("dropped_log_lines_total", "Log lines that could not be written.");
    IntCounter::with_opts(opts).expect("the name is valid")
});

/// Which hop a subscription serves: the `stage` label.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Hop {
    Router,
    Worker,
}

impl Hop {
    pub const ALL: [Self; 2] = [Self::Router, Self::Worker];

    pub fn label(self) -> [&'static str; 1] {
        match self {
            Self::Router => ["router"],
            Self::Worker => ["worker"],
        }
    }
}

/// Why a recovery had no proof of order: the `reason` label.
#[derive(Clone, Copy)]
pub enum Unproved {
    WindowFull,
    ForeignClient,
    Stranded,
    Shelf,
    SilentSource,
}

impl Unproved {
    const ALL: [Self; 5] =
        [Self::WindowFull, Self::ForeignClient, Self::Stranded, Self::Shelf, Self::SilentSource];

    pub fn label(self) -> &'static str {
        match self {
            Self::WindowFull => "window_full",
            Self::ForeignClient => "foreign_client",
            Self::Stranded => "stranded",
            Self::Shelf => "shelf",
            Self::SilentSource => "silent_source",
        }
    }
}

pub struct Metrics {
    registry: Registry,
    pub routed: IntCounter,
    pub handled: IntCounter,
    pub dead_lettered: IntCounterVec,
    pub handler_failures: IntCounterVec,
    pub skipped: IntCounter,
    pub out_of_order: IntCounterVec,
    pub unproved: IntCounterVec,
    pub late: IntCounter,
    pub split_keys: IntCounter,
    pub duplicates: IntCounter,
    pub lost: IntCounterVec,
    pub route_latency: Histogram,
    pub handle_latency: Histogram,
    pub end_to_end_latency: Histogram,

    pub held: IntGaugeVec,
    pub oldest_held_age: GaugeVec,
    pub recovering: IntGaugeVec,
    pub order_at_risk: IntGaugeVec,
    pub awaited_sources: IntGauge,
    pub clock_skew: GaugeVec,
    pub clock_spread: Gauge,
    pub shelving: IntGaugeVec,
    pub shelving_left: IntGaugeVec,
    pub shelving_time_left: GaugeVec,
    pub outrun: IntGaugeVec,
    pub recovery_duration: HistogramVec,
    pub inexact_recoveries: IntCounterVec,
    pub leader: IntGauge,
    pub shards_owned: IntGauge,
    pub rate_share: Gauge,
    pub shard_moves: IntCounterVec,
    pub reconnects: IntCounterVec,
    pub fenced: IntCounter,
    pub cut_off_nsqds: IntGauge,
    pub home_restarts: IntCounter,
    pub stuck_keys: IntGauge,
    pub exhausted_keys: IntGauge,
    pub parked_keys: IntGauge,
    pub parked_key_messages: IntGauge,
    pub parked_home_messages: IntGauge,
    pub config_refused: IntGauge,
    pub routing_halted: IntGauge,
}

impl Metrics {
    pub fn encode(&self, gauges: &ScrapeGauges) -> prometheus::Result<String> {
        TextEncoder::new().encode_to_string(&[self.registry.gather(), gauges.0.gather()].concat())
    }

    pub fn count_nsqd_reconnect(&self) {
        self.reconnects.with_label_values(&["nsqd"]).inc();
    }

    /// The sum over all of a family's series, of a counter's value or a histogram's count.
    pub fn total(family: &impl Collector) -> u64 {
        let families = family.collect();
        let series = families.iter().flat_map(|family| family.get_metric());
        series
            .map(|it| it.get_counter().get_value() as u64 + it.get_histogram().get_sample_count())
            .sum()
    }
}

/// Gauges that are read for one scrape, so that a series goes when its subject does.
#[derive(Default)]
pub struct ScrapeGauges(Registry);

impl ScrapeGauges {
    pub fn gauge(&self, name: &str, help: &str, value: u64) {
        add(&self.0, IntGauge::with_opts(opts(name, help))).set(value as i64);
    }

    /// Values with the same label are added up.
    pub fn gauges(
        &self,
        name: &str,
        help: &str,
        label: &str,
        series: impl Iterator<Item = (impl ToString, u64)>,
    ) {
        let family = add(&self.0, IntGaugeVec::new(opts(name, help), &[label]));
        series
            .for_each(|(of, value)| family.with_label_values(&[of.to_string()]).add(value as i64));
    }
}

impl Default for Metrics {
    fn default() -> Self {
        let registry = Registry::new();
        add(&registry, Ok(DROPPED_LOG_LINES.clone()));

        let timing =
            |name, help| HistogramOpts::from(opts(name, help)).buckets(LATENCY_BUCKETS.into());
        let counter = |name, help| add(&registry, IntCounter::with_opts(opts(name, help)));
        let gauge = |name, help| add(&registry, IntGauge::with_opts(opts(name, help)));
        let gauges =
            |name, help, label| add(&registry, IntGaugeVec::new(opts(name, help), &[label]));
        let phase_labels = &["stage", "phase"];
        let by_phase =
            |name, help| add(&registry, IntGaugeVec::new(opts(name, help), phase_labels));
        let histogram = |name, help| add(&registry, Histogram::with_opts(timing(name, help)));
        // Every series starts at zero, so that `rate()` sees its first event.
        let counters = |name, help, label, values: &[&str]| {
            let family = add(&registry, IntCounterVec::new(opts(name, help), &[label]));
            values.iter().for_each(|value| family.with_label_values(&[value]).reset());
            family
        };
        let hops = &Hop::ALL.map(|hop| hop.label()[0]);
        let recovery_duration =
            timing("recovery_duration_seconds", "How long order recoveries took.");
        let recovery_duration = add(&registry, HistogramVec::new(recovery_duration, &["stage"]));
        hops.iter().for_each(|hop| _ = recovery_duration.with_label_values(&[hop]));
        Self {
            routed: counter("routed_messages_total", "Messages confirmed by a shard topic."),
            handled: counter("handled_messages_total", "Messages that the handler completed."),
            dead_lettered: counters(
                "dead_lettered_messages_total",
                "Messages confirmed by the dead-letter topic.",
                "reason",
                &[
                    "no_key",
                    "too_large",
                    "rejected",
                    "max_attempts",
                    "skipped",
                    "dropped",
                    "bad_pack",
                ],
            ),
            handler_failures: counters(
                "handler_failures_total",
                "Handler calls that did not succeed.",
                "outcome",
                &["retry", "reject", "postpone", "unavailable"],
            ),
            skipped: counter("skipped_messages_total", "Messages with no key that were dropped."),
            out_of_order: counters(
                "out_of_order_messages_total",
                "Messages passed on after a later one.",
                "stage",
                hops,
            ),
            unproved: counters(
                "unproved_messages_total",
                "Messages passed on while their order was at risk.",
                "stage",
                hops,
            ),
            late: counter(
                "late_messages_total",
                "Messages of a source that was passed over or unknown, routed after later ones.",
            ),
            split_keys: counter(
                "split_key_samples_total",
                "Sampled messages whose key last came from another source, with no order by time.",
            ),
            duplicates: counter(
                "dropped_duplicates_total",
                "Second copies of messages that were recognised in packs.",
            ),
            lost: counters(
                "lost_messages_total",
                "Messages in packs that nsqd confirmed and did not deliver.",
                "shard",
                &[],
            ),
            route_latency: histogram(
                "route_latency_seconds",
                "From arrival on the source topic to confirmation by the shard topic.",
            ),
            handle_latency: histogram(
                "handle_latency_seconds",
                "From arrival on the shard topic to completion by the handler.",
            ),
            end_to_end_latency: histogram(
                "end_to_end_latency_seconds",
                "From arrival on the source topic to completion by the handler, with packed shards.",
            ),
            held: gauges("held_messages", "Messages in this member's memory.", "stage"),
            oldest_held_age: add(
                &registry,
                GaugeVec::new(
                    opts("oldest_held_message_age_seconds", "Time since nsqd received it."),
                    &["stage"],
                ),
            ),
            recovering: gauges("recovering_subscriptions", "In order recovery now.", "stage"),
            order_at_risk: gauges(
                "order_at_risk_subscriptions",
                "Delivering now without a proof of order.",
                "stage",
            ),
            awaited_sources: gauge(
                "awaited_sources",
                "Sources that have held the others up for 1 s.",
            ),
            clock_skew: add(
                &registry,
                GaugeVec::new(
                    opts(
                        "source_clock_skew_seconds",
                        "How far an nsqd's clock is ahead of the leader's.",
                    ),
                    &["nsqd"],
                ),
            ),
            clock_spread: add(
                &registry,
                Gauge::with_opts(opts(
                    "source_clock_spread_seconds",
                    "How far apart those clocks are, at the least.",
                )),
            ),
            shelving: by_phase("shelving_subscriptions", "Gathering or merging a backlog now."),
            shelving_left: by_phase(
                "shelving_messages_left",
                "Messages that the phase has yet to get through.",
            ),
            shelving_time_left: add(
                &registry,
                GaugeVec::new(
                    opts("shelving_seconds_left", "The longest estimate for the phase."),
                    phase_labels,
                ),
            ),
            outrun: gauges(
                "outrun_subscriptions",
                "Gathering more slowly than producers publish.",
                "stage",
            ),
            recovery_duration,
            inexact_recoveries: counters(
                "inexact_recoveries_total",
                "Order recoveries that had to deliver without a proof of order.",
                "reason",
                &Unproved::ALL.map(Unproved::label),
            ),
            leader: gauge("leader", "1 on the leader, 0 on a follower."),
            rate_share: add(
                &registry,
                Gauge::with_opts(opts(
                    "handler_rate_share",
                    "The messages a second that this member has of handler.rate.",
                )),
            ),
            shards_owned: gauge("shards_owned", "Shards that this member is consuming."),
            shard_moves: counters(
                "shard_moves_total",
                "Shards that this member was granted, released or lost.",
                "kind",
                &["granted", "released", "lost"],
            ),
            reconnects: counters(
                "reconnects_total",
                "Connections that failed and are tried again.",
                "server",
                &["nsqd", "etcd"],
            ),
            fenced: counter("fenced_total", "Times this member stopped for want of its lease."),
            cut_off_nsqds: gauge(
                "cut_off_nsqds",
                "Nsqds that others reach and this member cannot.",
            ),
            home_restarts: counter("home_restarts_total", "Restarts of a home, seen as leader."),
            stuck_keys: gauge("stuck_keys", "Keys that are failing, or have waited for 5 s."),
            exhausted_keys: gauge("exhausted_keys", "Keys that wait for `keys retry`."),
            parked_keys: gauge("parked_keys", "Keys whose messages are set aside on shelves."),
            parked_key_messages: gauge("parked_key_messages", "The messages of those keys."),
            parked_home_messages: gauge(
                "parked_home_messages",
                "Messages that the router has set aside for homes that do not answer.",
            ),
            config_refused: gauge("config_refused", "1 while the changed file is refused."),
            routing_halted: gauge(
                "routing_halted",
                "1 while a backlog outside the layout keeps the router from starting.",
            ),
            registry,
        }
    }
}

fn opts(name: &str, help: &str) -> Opts {
    Opts::new(name, help).namespace("nsqshard")
}

fn add<M: Collector + Clone + 'static>(registry: &Registry, metric: prometheus::Result<M>) -> M {
    let metric = metric.expect("metric names are valid");
    registry.register(Box::new(metric.clone())).expect("metric names are distinct");
    metric
}

/// Seconds since an nsqd timestamp, or 0 if nsqd's clock is ahead.
pub fn age(timestamp: i64, now: Duration) -> f64 {
    (now.as_nanos() as i64).saturating_sub(timestamp).max(0) as f64 / 1e9
}

/// Observes a batch with one reading of the clock and one update of the shared counters.
pub fn observe_ages(histogram: &Histogram, timestamps: impl Iterator<Item = i64>) {
    let (now, local) = (unix_time(), histogram.local());
    timestamps.for_each(|timestamp| local.observe(age(timestamp, now)));
    local.flush();
}
