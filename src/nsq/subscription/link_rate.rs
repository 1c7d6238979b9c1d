//! Keeps a subscription from asking for more than a slow link soon carries. What waits in the
//! sockets' buffers is in flight and cannot be touched, and nsqd gives up a write that blocks for
//! one heartbeat.

use std::time::Duration;

use tokio::time::Instant;

const INTERVAL: Duration = Duration::from_millis(250);
/// Small, since all the shards of a member may share the link.
const MIN_BYTES: usize = 32 << 10;

/// The messages that have arrived in this interval and the one before.
#[derive(Default)]
pub struct LinkRate {
    began: Option<Instant>,
    arrivals: [usize; 2],
}

impl LinkRate {
    pub fn note_arrival(&mut self, now: Instant) {
        self.roll(now);
        self.arrivals[0] += 1;
    }

    /// How many messages of this size may be on their way. On a fast link that doubles with each
    /// round trip.
    pub fn room(&mut self, size: usize, now: Instant) -> usize {
        self.roll(now);
        (self.arrivals[0] + self.arrivals[1]).max(MIN_BYTES / size.max(1)).max(1)
    }

    fn roll(&mut self, now: Instant) {
        let age = now - *self.began.get_or_insert(now);
        if age >= INTERVAL {
            let earlier = if age < 2 * INTERVAL { self.arrivals[0] } else { 0 };
            *self = Self { began: Some(now), arrivals: [0, earlier] };
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The room for messages of 1 KiB, after a second in which this many arrived each millisecond.
    fn room_after(per_millisecond: u64) -> [usize; 2] {
        let (mut rate, start) = (LinkRate::default(), Instant::now());
        let at = |millis| start + Duration::from_millis(millis);
        (0..1000 * per_millisecond).for_each(|n| rate.note_arrival(at(n / per_millisecond)));
        [999, 2000].map(|millis| rate.room(1 << 10, at(millis)))
    }

    #[test]
    fn it_asks_for_what_the_link_has_just_carried_in_half_a_second() {
        assert_eq!([0, 1, 100].map(room_after), [[32, 32], [500, 32], [50_000, 32]]);
    }
}
