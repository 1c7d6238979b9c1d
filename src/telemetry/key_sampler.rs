//! Finds the busiest keys from a sample, in bounded memory.

use std::cmp::Reverse;
use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;

const MAX_KEYS: usize = 1024;
const KEYS_SHOWN: usize = 5;
pub const MAX_KEY_CHARS: usize = 200;

/// As much of a key as travels in a heartbeat.
pub fn shortened(key: &str) -> String {
    key.chars().take(MAX_KEY_CHARS).collect()
}

#[derive(Clone, Default)]
pub struct KeySampler(Arc<Mutex<HashMap<String, Estimate>>>);

#[derive(Default)]
struct Estimate {
    messages: f64,
    variance: f64,
}

impl Estimate {
    /// The top of many estimates are those that chance has raised, so that share is taken off.
    fn at_least(&self) -> f64 {
        self.messages - 2.0 * self.variance.sqrt()
    }
}

impl KeySampler {
    /// Counts a sample that stands for `weight` messages.
    pub fn count(&self, key: &str, weight: usize) {
        let (mut estimates, weight) = (self.0.lock(), weight as f64);
        let add = |estimate: &mut Estimate| {
            estimate.messages += weight;
            estimate.variance += weight * (weight - 1.0);
        };
        let key = shortened(key);
        if let Some(estimate) = estimates.get_mut(&key) {
            add(estimate);
        } else if estimates.len() < MAX_KEYS {
            add(estimates.entry(key).or_default());
        }
    }

    /// The busiest keys of the `period` since the last call, each with a low estimate of its messages
    /// a second. A key with too few samples to judge by is left out.
    pub fn take_busiest(&self, period: Duration) -> Vec<(String, u64)> {
        let estimates = std::mem::take(&mut *self.0.lock()).into_iter();
        let mut ranked =
            Vec::from_iter(estimates.map(|(key, it)| (Reverse(it.at_least() as u64), key)));
        ranked.sort();
        let seen = ranked.into_iter().take(KEYS_SHOWN).filter(|(Reverse(count), _)| *count > 0);
        seen.map(|(Reverse(count), key)| (key, per_second(count, period))).collect()
    }
}

/// Rounded, but 0 only if there were none.
pub fn per_second(count: u64, period: Duration) -> u64 {
    ((count as f64 / period.as_secs_f64()).round() as u64).max(count.min(1))
}

#[cfg(test)]
mod tests {
    use super::*;

    const PERIOD: Duration = Duration::from_secs(5);

    #[test]
    fn a_hot_key_stands_out_among_many_and_goes_when_it_stops() {
        for hot in ["hot".to_owned(), "long".repeat(MAX_KEY_CHARS)] {
            let sampler = KeySampler::default();
            for n in 0..25_000 {
                sampler.count(&if n % 50 == 0 { hot.clone() } else { n.to_string() }, 1);
            }
            assert_eq!(sampler.take_busiest(PERIOD)[0], (shortened(&hot), 100));
            assert_eq!(sampler.take_busiest(PERIOD), []);
        }
    }

    #[test]
    fn keys_that_are_all_at_two_a_second_are_shown_at_no_more_however_they_are_sampled() {
        let mut random = fastrand::Rng::with_seed(1);
        for stride in [1, 2, 4, 25, 250] {
            let sampler = KeySampler::default();
            for message in (0..5000).filter(|_| random.usize(..stride) == 0) {
                sampler.count(&(message % 500).to_string(), stride);
            }
            let busiest = sampler.take_busiest(PERIOD);
            assert!(busiest.iter().all(|(_, rate)| *rate <= 2), "{stride}: {busiest:?}");
            assert!(stride > 1 || busiest[0].1 == 2, "{busiest:?}");
        }
    }
}
