//! How far a gather or a merge has come, and when it will end.

use std::collections::VecDeque;
use std::time::Duration;

use tokio::time::Instant;

use crate::telemetry::{ShelfProgress, ShelfStep};

/// The rate is that of the last few seconds.
const SPAN: Duration = Duration::from_secs(5);
/// Producers outrun a gather if it has gained nothing on them for this long.
const OUTRUN_AFTER: Duration = Duration::from_secs(3);

#[derive(Default)]
pub struct Estimator {
    latest: Option<ShelfProgress>,
    /// How many messages were left at each time, and how many had been taken from the channel.
    samples: VecDeque<(Instant, u64, u64)>,
}

impl Estimator {
    pub fn sample(&mut self, step: ShelfStep, left: u64, taken: u64, now: Instant) {
        // While nothing is taken, the subscription itself holds a gather up.
        let is_taking = self.samples.back().is_some_and(|&(.., before)| taken > before);
        if self.latest.is_none_or(|it| it.step != step)
            || (step == ShelfStep::Gathering && !is_taking)
        {
            self.samples.clear();
        }
        while self.samples.pop_front_if(|(at, ..)| now - *at > SPAN).is_some() {}
        self.samples.push_back((now, left, taken));
        let (since, before, _) = self.samples[0];
        let (span, gained) = (now - since, before.saturating_sub(left));
        self.latest = Some(ShelfProgress {
            step,
            left,
            time_left: (gained > 0).then(|| span.mul_f64(left as f64 / gained as f64)),
            is_outrun: step == ShelfStep::Gathering
                && left > 0
                && gained == 0
                && span >= OUTRUN_AFTER,
        });
    }

    pub fn latest(&self) -> Option<ShelfProgress> {
        self.latest
    }

    pub fn reset(&mut self) {
        self.latest = None;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The estimate after one sample in each second.
    fn after(samples: &[u64], is_taking: bool) -> ShelfProgress {
        let (mut estimator, start) = (Estimator::default(), Instant::now());
        for (second, &left) in (0..).zip(samples) {
            let (taken, now) = (second * u64::from(is_taking), start + Duration::from_secs(second));
            estimator.sample(ShelfStep::Gathering, left, taken, now);
        }
        estimator.latest().unwrap()
    }

    #[test]
    fn the_time_left_follows_the_net_rate() {
        assert_eq!(after(&[1000], true).time_left, None);
        assert_eq!(after(&[1000, 900, 800], true).time_left, Some(Duration::from_secs(8)));
    }

    #[test]
    fn producers_are_blamed_only_for_a_backlog_that_grows_while_it_is_taken() {
        assert!(after(&[10, 20, 30, 40], true).is_outrun);
        assert!(!after(&[10, 20, 30], true).is_outrun);
        assert!(!after(&[10, 20, 30, 40], false).is_outrun);
    }
}
