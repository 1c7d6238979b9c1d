//! Finds the busiest keys from a sample, in bounded memory.

use std::collections::HashMap;
use std::sync::Arc;

use parking_lot::Mutex;

const MAX_KEYS: usize = 1024;
const KEYS_SHOWN: usize = 5;
const MAX_KEY_CHARS: usize = 200;

/// As much of a key as travels in a heartbeat.
pub fn shortened(key: &str) -> String {
    key.chars().take(MAX_KEY_CHARS).collect()
}

#[derive(Clone, Default)]
pub struct KeySampler(Arc<Mutex<HashMap<String, f64>>>);

impl KeySampler {
    /// Counts a sample that stands for `weight` messages.
    pub fn count(&self, key: &str, weight: usize) {
        let mut counts = self.0.lock();
        if let Some(count) = counts.get_mut(key) {
            *count += weight as f64;
        } else if counts.len() < MAX_KEYS {
            *counts.entry(shortened(key)).or_default() += weight as f64;
        }
    }

    /// The busiest keys, with their messages a second. It must be called once a second: it halves
    /// the counts, so that each settles at its key's rate.
    pub fn busiest(&self) -> Vec<(String, u64)> {
        let mut counts = self.0.lock();
        let mut ranked: Vec<_> = counts.drain().map(|(key, count)| (key, count / 2.0)).collect();
        ranked.retain(|(_, rate)| *rate >= 0.25);
        ranked.sort_by(|a, b| b.1.total_cmp(&a.1).then_with(|| a.0.cmp(&b.0)));
        ranked.truncate(MAX_KEYS / 2);
        let busiest = ranked
            .iter()
            .take(KEYS_SHOWN)
            .map(|(key, rate)| (key.clone(), rate.ceil() as u64))
            .collect();
        counts.extend(ranked);
        busiest
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_hot_key_stands_out_among_many_and_fades_when_it_stops() {
        let (key_sampler, mut busiest) = (KeySampler::default(), Vec::new());
        for second in 0..10 {
            for n in 0..5000 {
                key_sampler.count(
                    &if n % 50 == 0 { "hot".to_owned() } else { format!("{second}-{n}") },
                    1,
                );
            }
            busiest = key_sampler.busiest();
        }
        assert_eq!(busiest[0], ("hot".to_owned(), 100));
        (0..9).for_each(|_| _ = key_sampler.busiest());
        assert_eq!(key_sampler.busiest(), []);
    }
}
