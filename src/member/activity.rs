//! Sums up each second for the member's report, from which the status and the web page are drawn.

use std::cmp::Reverse;
use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use prometheus::Histogram;
use tokio::time::{Instant, sleep};

use super::MemberContext;
use crate::plan::abridged;
use crate::records::{Activity, BusyKey, KeyState};
use crate::stream::worker::WaitingKeys;
use crate::sys::clock::rfc3339;
use crate::telemetry::{Loss, Metrics};

const INTERVAL: Duration = Duration::from_secs(1);
const STUCK_KEYS_SHOWN: usize = 5;
/// Losses stay in the report until a leader is sure to have seen them.
const LOSS_KEPT: Duration = Duration::from_mins(10);
const LOSSES_KEPT: usize = 8;
const SHARDS_NAMED: usize = 12;

pub async fn keep_reporting(context: Arc<MemberContext>) {
    let telemetry = &context.telemetry;
    let metrics = &telemetry.metrics;
    let (mut routed, mut handled) =
        (LatencyTotals::of(&metrics.route_latency), LatencyTotals::of(&metrics.handle_latency));
    let mut losses = VecDeque::new();
    loop {
        sleep(INTERVAL).await;
        losses.extend(describe(telemetry.losses.take()).map(|text| (Instant::now(), text)));
        losses.drain(..losses.len().saturating_sub(LOSSES_KEPT));
        losses.retain(|(at, _)| at.elapsed() < LOSS_KEPT);
        count_waiting_keys(&context.waiting_keys, metrics);
        let mut stuck_keys = context.waiting_keys.worst_of_each_shard();
        stuck_keys.sort_by_key(|stuck| Reverse(stuck.seconds));
        stuck_keys.truncate(STUCK_KEYS_SHOWN);
        let (routed_per_second, route_latency_us) = routed.advance(&metrics.route_latency);
        let (handled_per_second, handle_latency_us) = handled.advance(&metrics.handle_latency);
        let busiest = telemetry.key_sampler.busiest().into_iter();
        let activity = Activity {
            routed_per_second,
            handled_per_second,
            route_latency_us,
            handle_latency_us,
            dead_lettered: Metrics::total(&metrics.dead_lettered),
            recoveries: Metrics::total(&metrics.recovery_duration),
            stuck_keys,
            busiest_keys: busiest.map(|(key, per_second)| BusyKey { key, per_second }).collect(),
        };
        // The activity waits for the next heartbeat, except on a standalone member, which sends
        // none.
        context.report.send_if_modified(|report| {
            report.activity = Some(activity);
            report.losses = losses.iter().map(|(_, text)| text.clone()).collect();
            context.standalone
        });
    }
}

/// One text for each nsqd, since a crash strikes all its shards at once.
fn describe(losses: Vec<Loss>) -> impl Iterator<Item = String> {
    let mut by_nsqd = BTreeMap::<_, Vec<_>>::new();
    losses.into_iter().for_each(|it| by_nsqd.entry(it.nsqd.clone()).or_default().push(it));
    by_nsqd.into_iter().map(|(nsqd, mut losses)| {
        losses.sort_by_key(|it| it.shard);
        let part = |Loss { shard, messages, .. }: &Loss| match shard {
            Some(shard) => format!("{messages} of shard {shard}"),
            None => format!("{messages} that were redriven"),
        };
        let total: u64 = losses.iter().map(|it| it.messages).sum();
        let parts = abridged(losses.iter().map(part).collect(), SHARDS_NAMED, ", ");
        let at = rfc3339(losses[0].noticed_at);
        format!(
            "nsqd {nsqd} has lost {total} messages that it had confirmed: {parts}; noticed at {at}"
        )
    })
}

fn count_waiting_keys(table: &WaitingKeys, metrics: &Metrics) {
    let lists = table.by_shard();
    let keys = || lists.iter().flat_map(|keys| keys.iter());
    let parked = || keys().filter(|it| it.parked);
    metrics.stuck_keys.set(keys().filter(|it| it.state.is_stuck()).count() as i64);
    metrics.exhausted_keys.set(keys().filter(|it| it.state == KeyState::Exhausted).count() as i64);
    metrics.parked_keys.set(parked().count() as i64);
    metrics.parked_key_messages.set(parked().map(|it| it.messages as i64).sum());
}

/// A latency histogram's totals at one time.
struct LatencyTotals {
    messages: u64,
    seconds: f64,
    at: Instant,
}

impl LatencyTotals {
    fn of(latency: &Histogram) -> Self {
        Self {
            messages: latency.get_sample_count(),
            seconds: latency.get_sample_sum(),
            at: Instant::now(),
        }
    }

    /// The messages a second since the last reading, and their mean latency in microseconds.
    fn advance(&mut self, latency: &Histogram) -> (u64, Option<u64>) {
        let before = std::mem::replace(self, Self::of(latency));
        let messages = (self.messages - before.messages) as f64;
        let mean =
            (messages > 0.0).then(|| (1e6 * (self.seconds - before.seconds) / messages) as u64);
        ((messages / (self.at - before.at).as_secs_f64()).round() as u64, mean)
    }
}
