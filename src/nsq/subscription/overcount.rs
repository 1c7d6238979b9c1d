//! Notices when nsqd counts more in flight on a connection than the channel holds.
//!
//! After a crash, nsqd reads its disk queues from their last sync, so a channel can get one ID twice.
//! If both copies are in flight at once, nsqd keeps one and counts two against the connection's
//! `RDY`, for as long as that connection lasts. Delivery, recovery and drains would all stall.

use std::time::Duration;

use tokio::time::Instant;

use super::snapshot::ChannelSnapshot;

/// nsqd reads the two counts at different moments, so a `FIN` or a `TOUCH` in progress looks the
/// same. It is believed only once every reading has shown it for this long, and [`IDLE_READINGS`]
/// of them have.
const PATIENCE: Duration = Duration::from_secs(1);
/// A reading is idle if no message has arrived since the one before.
const IDLE_READINGS: usize = 20;
const POLL: Duration = Duration::from_millis(50);

#[derive(Default)]
pub struct Overcount {
    /// Since when every reading has shown it.
    since: Option<Instant>,
    idle_readings: usize,
    was_idle: bool,
    has_arrival: bool,
}

impl Overcount {
    pub fn is_proved_by(&mut self, snapshot: &ChannelSnapshot, now: Instant) -> bool {
        if snapshot.my_in_flight <= snapshot.in_flight as i64 {
            *self = Self::default();
            return false;
        }
        self.was_idle = !std::mem::take(&mut self.has_arrival);
        self.idle_readings += usize::from(self.was_idle);
        now - *self.since.get_or_insert(now) >= PATIENCE && self.idle_readings >= IDLE_READINGS
    }

    pub fn note_arrival(&mut self) {
        self.has_arrival = true;
    }

    /// Shortens the pause before the next reading while a stall is suspected.
    pub fn limit_pause(&self, pause: Duration) -> Duration {
        if self.was_idle { pause.min(POLL) } else { pause }
    }
}
