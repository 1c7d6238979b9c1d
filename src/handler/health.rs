//! Decides whether a member's handler can take shards, from its probe and from its calls.

use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use prometheus::IntCounter;
use tokio::sync::watch;
use tokio::time::{Instant, sleep};

use super::doubt::{DoubtPolicy, Signs};
use super::{AnyHandler, Lifecycle};
use crate::config::Live;
use crate::sys::backoff::Backoff;
use crate::telemetry::NoticeSlot;

const PROBE_INTERVAL: Duration = Duration::from_secs(1);
const PROBE_INTERVAL_UNREADY: Duration = Duration::from_millis(100);

#[derive(Clone, Copy, Default, PartialEq)]
pub struct HandlerState {
    pub ready: bool,
    pub in_doubt: bool,
    pub has_just_succeeded: bool,
}

#[derive(Clone, Default)]
pub struct HandlerHealth {
    calls: Arc<Mutex<CallEvidence>>,
    /// The key of the latest call, if that went unanswered.
    suspect: Arc<Mutex<Option<Arc<str>>>>,
}

/// What calls have shown since the last probe.
#[derive(Default)]
struct CallEvidence {
    answered: bool,
    unavailable: Option<String>,
}

impl HandlerHealth {
    /// The handler answered for a message, whether it succeeded or not.
    pub fn answered(&self) {
        self.calls.lock().answered = true;
        *self.suspect.lock() = None;
    }

    /// A call found it unavailable, or timed out. That counts against the handler only once a call
    /// for another key goes unanswered too.
    pub fn unanswered(&self, key: &Arc<str>, reason: &str) {
        if self.suspect.lock().replace(Arc::clone(key)).is_some_and(|other| other != *key) {
            self.unavailable(reason);
        }
    }

    pub fn unavailable(&self, reason: &str) {
        self.calls.lock().unavailable = Some(reason.to_owned());
    }

    /// `handled` counts the calls that succeed.
    pub async fn monitor(
        self,
        handler: AnyHandler,
        config: Live,
        handled: IntCounter,
        state: watch::Sender<HandlerState>,
        notice: NoticeSlot,
    ) {
        let patience = || config.borrow().handler.unavailable_after;
        let mut policy = ReadinessPolicy::new(patience());
        let (mut doubt, mut successes) = (DoubtPolicy::default(), handled.get());
        loop {
            policy.patience = patience();
            let probe = handler.notify(Lifecycle::Ready).await.map_err(|failure| failure.reason);
            let (calls, now) = (std::mem::take(&mut *self.calls.lock()), Instant::now());
            let signs = Signs {
                probe_failed: probe.is_err(),
                unavailable: calls.unavailable.is_some() && !calls.answered,
                answered: calls.answered,
                succeeded: std::mem::replace(&mut successes, handled.get()) != successes,
            };
            doubt.observe(signs, policy.patience, now);
            policy.observe(probe, calls, now);
            match &policy.outage {
                Some((_, reason)) => notice.warn(format_args!("not available: {reason:?}")),
                None => notice.clear(),
            }
            let new = HandlerState {
                ready: policy.ready,
                in_doubt: doubt.is_in_doubt(),
                has_just_succeeded: doubt.has_just_succeeded(policy.patience, now),
            };
            state.send_if_modified(|old| std::mem::replace(old, new) != new);
            sleep(if policy.ready { PROBE_INTERVAL } else { PROBE_INTERVAL_UNREADY }).await;
        }
    }
}

struct ReadinessPolicy {
    patience: Duration,
    ready: bool,
    outage: Option<(Instant, String)>,
    /// Whether the latest call found it unavailable, which a passing probe does not disprove.
    calls_fail: bool,
    /// Shards are asked for again from then on, as only real calls can show that it has recovered.
    try_again_at: Option<Instant>,
    retry_backoff: Backoff,
}

impl ReadinessPolicy {
    fn new(patience: Duration) -> Self {
        let retry_backoff = Backoff::new(2 * patience, 30 * patience);
        Self {
            patience,
            ready: false,
            outage: None,
            calls_fail: false,
            try_again_at: None,
            retry_backoff,
        }
    }

    fn observe(&mut self, probe: Result<(), String>, calls: CallEvidence, now: Instant) {
        if calls.answered {
            self.retry_backoff.reset();
        }
        let probe_failed = probe.is_err();
        self.calls_fail |= calls.unavailable.is_some();
        if calls.answered || probe_failed || self.try_again_at.is_some_and(|at| at <= now) {
            (self.calls_fail, self.try_again_at) = (false, None);
        }
        if !probe_failed && !self.calls_fail {
            (self.ready, self.outage) = (true, None);
            return;
        }
        let (since, reason) = self.outage.get_or_insert((now, String::new()));
        if let Some(latest) = probe.err().or(calls.unavailable) {
            *reason = latest;
        }
        self.ready &= now - *since < self.patience;
        if !self.ready && self.calls_fail && self.try_again_at.is_none() {
            self.try_again_at = Some(now + self.retry_backoff.next_pause());
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each letter is 4 s: a passing probe alone (`.`), or with a call that was answered (`a`) or
    /// unavailable (`u`), or a failing probe (`x`). Returns `R` for each that ends ready.
    fn readiness(events: &str) -> String {
        let (mut policy, mut now) = (ReadinessPolicy::new(Duration::from_secs(10)), Instant::now());
        let step = |event| {
            now += Duration::from_secs(4);
            let calls = CallEvidence {
                answered: event == 'a',
                unavailable: (event == 'u').then(String::new),
            };
            policy.observe(if event == 'x' { Err(String::new()) } else { Ok(()) }, calls, now);
            if policy.ready { 'R' } else { '-' }
        };
        events.chars().map(step).collect()
    }

    #[test]
    fn it_is_ready_only_after_a_probe_and_rides_out_a_blip() {
        assert_eq!(readiness("xx.xx.xxxx."), "--RRRRRRR-R");
        assert_eq!(readiness(".uuauua"), "RRRRRRR");
    }

    #[test]
    fn after_unavailable_calls_it_rests_and_then_tries_again() {
        let seen = readiness(".uuuu.....");
        assert!(seen.starts_with("RRRR---") && seen.ends_with('R'), "{seen}");
    }
}
