//! Notices when nsqd counts more in flight on a connection than the channel holds.
//!
//! After a crash, nsqd reads its disk queues from their last sync, so a channel can get one ID twice.
//! If both copies are in flight at once, nsqd keeps one and counts two against the connection's
//! `RDY`, for as long as that connection lasts. Delivery, recovery and drains would all stall.

use std::time::Duration;

use tokio::time::Instant;

use super::snapshot::ChannelSnapshot;

/// One reading proves nothing, as nsqd reads the two counts at different moments.
const PATIENCE: Duration = Duration::from_secs(1);

#[derive(Default)]
pub struct Overcount {
    since: Option<Instant>,
}

impl Overcount {
    /// Whether every reading for a while has shown it, with no message arriving meanwhile.
    pub fn is_proved_by(&mut self, snapshot: &ChannelSnapshot, now: Instant) -> bool {
        let shows = snapshot.my_in_flight > snapshot.in_flight as i64;
        self.since = shows.then(|| self.since.unwrap_or(now));
        self.since.take_if(|since| now - *since >= PATIENCE).is_some()
    }

    pub fn note_arrival(&mut self) {
        self.since = None;
    }
}
