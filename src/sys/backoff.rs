//! Pauses between tries.

use std::time::Duration;

/// Doubles up to a cap. Each pause is cut by up to half at random, so that peers spread out.
#[derive(Clone, Copy, Debug)]
pub struct Backoff {
    first: Duration,
    cap: Duration,
    failures: u32,
}

impl Backoff {
    /// For servers. The low cap keeps the pause after an outage short.
    pub const RECONNECT: Self = Self::new(Duration::from_millis(50), Duration::from_secs(1));

    pub const fn new(first: Duration, cap: Duration) -> Self {
        Self { first, cap, failures: 0 }
    }

    pub fn next_pause(&mut self) -> Duration {
        let full = self.first.saturating_mul(2u32.saturating_pow(self.failures)).min(self.cap);
        self.failures = self.failures.saturating_add(1);
        full.mul_f64(1.0 - fastrand::f64() / 2.0)
    }

    pub async fn pause(&mut self) {
        tokio::time::sleep(self.next_pause()).await;
    }

    pub fn reset(&mut self) {
        self.failures = 0;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pauses_double_up_to_the_cap_for_ever() {
        let mut backoff = Backoff::RECONNECT;
        for full in [50, 100, 200, 400, 800].into_iter().chain([1000; 100]) {
            let pause = backoff.next_pause().as_millis();
            assert!((full / 2..=full).contains(&pause), "{pause} against {full}");
        }
    }
}
