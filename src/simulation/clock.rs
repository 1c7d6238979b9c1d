//! Virtual time. It jumps from one wake-up to the next.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::time::Duration;

use tokio::time::Instant;

use super::nsqd::ConnectionId;

/// Nanoseconds since the start of the run.
pub type Time = u64;

pub const MICROSECOND: Time = 1000;
pub const MILLISECOND: Time = 1000 * MICROSECOND;
pub const SECOND: Time = 1000 * MILLISECOND;
pub const NEVER: Time = Time::MAX;

/// Something that can be woken.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Actor {
    /// Makes the scenario's faults happen.
    Faults,
    Producer,
    /// etcd, and each member's planning.
    Cluster,
    /// One grant of the router or of a shard, by its index.
    Role(usize),
    Nsqd(usize),
    /// nsqd's end of a connection.
    Server(ConnectionId),
}

pub struct Clock {
    pub now: Time,
    /// The machines take instants, but only ever compare them.
    origin: Instant,
    wake_ups: BinaryHeap<Reverse<(Time, Actor)>>,
}

impl Clock {
    pub fn new() -> Self {
        Self { now: 0, origin: Instant::now(), wake_ups: BinaryHeap::new() }
    }

    pub fn instant(&self) -> Instant {
        self.origin + Duration::from_nanos(self.now)
    }

    pub fn time_of(&self, instant: Instant) -> Time {
        nanos(instant - self.origin)
    }

    pub fn wake(&mut self, actor: Actor, at: Time) {
        if at != NEVER {
            self.wake_ups.push(Reverse((at.max(self.now), actor)));
        }
    }

    /// Moves on to the next wake-up, and returns whose it is.
    pub fn advance(&mut self) -> Option<Actor> {
        let next = self.wake_ups.pop()?;
        while self.wake_ups.peek() == Some(&next) {
            self.wake_ups.pop();
        }
        let actor;
        Reverse((self.now, actor)) = next;
        Some(actor)
    }
}

/// One actor's timer. Setting it to the same time again costs nothing.
pub struct Timer {
    actor: Actor,
    at: Time,
}

impl Timer {
    pub fn new(actor: Actor) -> Self {
        Self { actor, at: NEVER }
    }

    pub fn set(&mut self, at: Time, clock: &mut Clock) {
        if at < self.at || self.at <= clock.now {
            self.at = at;
            clock.wake(self.actor, at);
        }
    }
}

pub fn nanos(duration: Duration) -> Time {
    duration.as_nanos() as Time
}
