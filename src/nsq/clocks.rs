//! How far the clocks of some nsqds are from this machine's, and so from each other.
//!
//! nsqd tells the time only in the `Date` of an HTTP answer, in whole seconds. So it is asked at
//! chosen moments, to find the one at which its second turns.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, UNIX_EPOCH};

use futures_util::future::join_all;
use serde::Serialize;
use tokio::time::{Instant, sleep};

use super::Http;
use crate::config::Nsqd;
use crate::sys::clock::unix_time;

/// In seconds. Clocks that are further apart are reported. The alert has the same figure.
const TOLERANCE: f64 = 0.05;
/// Each request tries to cut this part off the range that is left, but at least [`PRECISION`] and
/// at most [`MAX_STEP`] seconds.
const STEP_PART: f64 = 4.0;
const MAX_STEP: f64 = 1.0 / 16.0;
const PRECISION: f64 = 0.002;
const PATIENCE: Duration = Duration::from_secs(3);

/// How far a clock is ahead of this machine's, in seconds, give or take `error`.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub struct Skew {
    pub seconds: f64,
    pub error: f64,
}

/// The skew of each nsqd that has answered.
#[derive(Debug, Default)]
pub struct Clocks(BTreeMap<Nsqd, Skew>);

impl Clocks {
    pub async fn measure(http: &Http, nsqds: &BTreeSet<Nsqd>) -> Self {
        let skews = join_all(nsqds.iter().map(|nsqd| measure(http, nsqd))).await;
        Self(nsqds.iter().zip(skews).filter_map(|(it, skew)| Some((it.clone(), skew?))).collect())
    }

    pub fn skews(&self) -> impl Iterator<Item = (&Nsqd, Skew)> {
        self.0.iter().map(|(nsqd, &skew)| (nsqd, skew))
    }

    /// How far the two that are furthest apart certainly are, in seconds.
    pub fn spread(&self) -> f64 {
        let certain = |[(_, high), (_, low)]: [(_, Skew); 2]| high.least() - low.most();
        self.extremes().map_or(0.0, certain).max(0.0)
    }

    /// Names those two, if that is too far.
    pub fn disagreement(&self) -> Option<String> {
        let [(ahead, high), (behind, low)] =
            self.extremes().filter(|_| self.spread() > TOLERANCE)?;
        Some(format!(
            "the clock of nsqd {ahead} is {:.3} s ahead of that of {behind}, so messages of a key \
             that are closer in time can change places",
            high.seconds - low.seconds
        ))
    }

    fn extremes(&self) -> Option<[(&Nsqd, Skew); 2]> {
        let ahead = self.skews().max_by(|a, b| a.1.least().total_cmp(&b.1.least()))?;
        Some([ahead, self.skews().min_by(|a, b| a.1.most().total_cmp(&b.1.most()))?])
    }
}

impl Skew {
    fn least(self) -> f64 {
        self.seconds - self.error
    }

    fn most(self) -> f64 {
        self.seconds + self.error
    }
}

async fn measure(http: &Http, nsqd: &Nsqd) -> Option<Skew> {
    let (now, deadline) = (|| unix_time().as_secs_f64(), Instant::now() + PATIENCE);
    let mut range = Range { low: f64::NEG_INFINITY, high: f64::INFINITY };
    loop {
        let asked_at = now();
        let shown = http.date(nsqd).await.ok()??.duration_since(UNIX_EPOCH).ok()?;
        range = range.narrowed(shown.as_secs_f64(), asked_at, now());
        let pause = range.pause(now());
        if range.skew().error <= PRECISION || Instant::now() + pause > deadline {
            return Some(range.skew());
        }
        sleep(pause).await;
    }
}

/// Where a skew lies.
#[derive(Clone, Copy)]
struct Range {
    low: f64,
    high: f64,
}

impl Range {
    /// The clock showed the second `shown` at some time between these two.
    fn narrowed(self, shown: f64, asked_at: f64, answered_at: f64) -> Self {
        let new = Self { low: shown - answered_at, high: shown + 1.0 - asked_at };
        let both = Self { low: self.low.max(new.low), high: self.high.min(new.high) };
        // Otherwise a clock has stepped.
        if both.low <= both.high { both } else { new }
    }

    /// Until the clock turns, if the skew is near the top of the range. If it has not turned by
    /// then, the next try follows at once, and else only in a second.
    fn pause(self, now: f64) -> Duration {
        let tried = self.high - ((self.high - self.low) / STEP_PART).clamp(PRECISION, MAX_STEP);
        Duration::from_secs_f64((-now - tried).rem_euclid(1.0))
    }

    fn skew(self) -> Skew {
        Skew { seconds: self.low.midpoint(self.high), error: (self.high - self.low) / 2.0 }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::nsqds;

    #[test]
    fn whole_seconds_give_a_skew_to_a_few_milliseconds() {
        for skew in (-40..40).map(|n| f64::from(n) * 0.0737).chain([3600.0]) {
            let mut range = Range { low: f64::NEG_INFINITY, high: f64::INFINITY };
            let mut now = 1000.3_f64;
            while now < 1000.3 + PATIENCE.as_secs_f64() {
                range = range.narrowed((now + 0.0002 + skew).floor(), now, now + 0.0004);
                now += 0.0004 + range.pause(now + 0.0004).as_secs_f64();
            }
            let found = range.skew();
            assert!(
                (found.seconds - skew).abs() <= found.error && found.error < 0.004,
                "{found:?}"
            );
        }
    }

    #[test]
    fn only_a_gap_that_no_error_explains_is_reported() {
        let disagreement = |error| {
            let skews = [-0.1, 0.0, 0.1].map(|seconds| Skew { seconds, error });
            Clocks(nsqds("abc").into_iter().zip(skews).collect()).disagreement()
        };
        assert!(disagreement(0.01).unwrap().contains("c:4150 is 0.200 s ahead of that of a:4150"));
        assert_eq!(disagreement(0.09), None);
    }
}
