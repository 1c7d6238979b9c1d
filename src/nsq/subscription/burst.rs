//! Tells when messages have stopped arriving, so that nsqd can be made to flush what it has buffered.

use std::time::Duration;

use tokio::time::Instant;

/// The silence that ends a burst of up to this many, which is what a light stream has. Timers round
/// up to whole milliseconds, so the longer silence would take two.
const FEW: u32 = 8;
const SILENCE_AFTER_FEW: Duration = Duration::from_micros(200);
/// A flush costs a busy stream a round trip.
const SILENCE_AFTER_MANY: Duration = Duration::from_millis(1);

#[derive(Default)]
pub struct Burst {
    arrivals: u32,
    ends_at: Option<Instant>,
}

impl Burst {
    pub fn note_arrival(&mut self, now: Instant) {
        self.arrivals = self.arrivals.saturating_add(1);
        let silence = if self.arrivals <= FEW { SILENCE_AFTER_FEW } else { SILENCE_AFTER_MANY };
        self.ends_at = Some(now + silence);
    }

    pub fn end_if_silent(&mut self, now: Instant) {
        if self.ends_at.is_some_and(|at| at <= now) {
            *self = Self::default();
        }
    }

    /// `None` between bursts.
    pub fn ends_at(&self) -> Option<Instant> {
        self.ends_at
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_long_burst_outlasts_half_a_millisecond_of_silence() {
        let (mut burst, now) = (Burst::default(), Instant::now());
        let outlasts = [FEW + 1, 0, FEW].map(|arrivals| {
            (0..arrivals).for_each(|_| burst.note_arrival(now));
            burst.end_if_silent(now + Duration::from_micros(500));
            let outlasts = burst.ends_at().is_some();
            burst.end_if_silent(now + SILENCE_AFTER_MANY);
            outlasts
        });
        assert_eq!(outlasts, [true, false, false]);
    }
}
