//! Decides whether a handler is in doubt, which keeps the shards of other members away from it.
//!
//! A doubt begins at the first sign of trouble, long before the member stops being ready. It
//! outlasts the member's next try, since trying again is no evidence of a recovery.

use std::time::Duration;

use tokio::time::Instant;

/// When a shared outage ends, every member's calls are tried again within 2 s. The first to succeed
/// stays in doubt for longer than that, so that it does not take the shards of the rest.
const RECOVERY: Duration = Duration::from_secs(3);
/// A member may get no call with which to prove itself. Its doubt then ends after this many times
/// `unavailable_after` with no sign of trouble.
const QUIET_PATIENCES: u32 = 30;

/// What the probe and the calls have shown since the last observation.
#[derive(Clone, Copy, Default)]
pub struct Signs {
    pub probe_failed: bool,
    /// Calls went unanswered across keys, and none was answered.
    pub unavailable: bool,
    pub answered: bool,
    pub succeeded: bool,
}

#[derive(Default)]
pub struct DoubtPolicy {
    /// A handler that is only slow to start is not in doubt.
    has_started: bool,
    /// Whether calls have failed since the last success. A passing probe then proves nothing: an NSQ
    /// client that has backed off sends `RDY 1` only to try one message.
    calls_fail: bool,
    /// While in doubt: the latest sign of trouble.
    troubled_at: Option<Instant>,
    succeeded_at: Option<Instant>,
}

impl DoubtPolicy {
    pub fn observe(&mut self, signs: Signs, patience: Duration, now: Instant) {
        self.has_started |= !signs.probe_failed;
        let has_failed = !signs.succeeded && (signs.answered || signs.unavailable);
        self.calls_fail = has_failed || (self.calls_fail && !signs.succeeded);
        if signs.succeeded {
            self.succeeded_at = Some(now);
        }
        if signs.probe_failed || signs.unavailable || (has_failed && self.is_in_doubt()) {
            self.troubled_at = self.has_started.then_some(now);
        } else {
            let lasts = if self.calls_fail { QUIET_PATIENCES * patience } else { RECOVERY };
            self.troubled_at.take_if(|at| now - *at >= lasts);
        }
    }

    pub fn is_in_doubt(&self) -> bool {
        self.troubled_at.is_some()
    }

    /// Whether a call has succeeded too lately for an outage to have made other members unready since.
    pub fn has_just_succeeded(&self, patience: Duration, now: Instant) -> bool {
        self.succeeded_at.is_some_and(|at| now - at <= patience / 2)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each letter is 2 s: a passing probe alone (`.`), or with a call that succeeded (`s`), failed
    /// (`f`) or found the handler unavailable (`u`), or a failing probe (`x`). Returns `D` for each
    /// that ends in doubt.
    fn doubts(events: &str) -> String {
        let (mut policy, mut now) = (DoubtPolicy::default(), Instant::now());
        let step = |event| {
            now += Duration::from_secs(2);
            let signs = Signs {
                probe_failed: event == 'x',
                unavailable: event == 'u',
                answered: "sf".contains(event),
                succeeded: event == 's',
            };
            policy.observe(signs, Duration::from_millis(400), now);
            if policy.is_in_doubt() { 'D' } else { '-' }
        };
        events.chars().map(step).collect()
    }

    #[test]
    fn a_slow_start_and_ordinary_failures_raise_no_doubt() {
        assert_eq!(doubts("xx.sfff."), "--------");
    }

    #[test]
    fn a_passing_probe_lifts_a_doubt_only_if_no_call_has_failed() {
        assert_eq!(doubts("sxx..."), "-DDD--");
        assert_eq!(doubts("sfx...fx..s"), "--DDDDDDDD-");
    }

    #[test]
    fn after_unavailable_calls_it_takes_a_success_or_a_long_quiet() {
        assert_eq!(doubts("suuss"), "-DDD-");
        assert_eq!(doubts("su......"), "-DDDDDD-");
    }
}
