//! When a key is parked, and how its messages come back to the dispatcher.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::Instant;

use super::{Action, Phase, ShardMachine};
use crate::nsq::Message;
use crate::nsq::parking::{Borrowed, Pace};
use crate::nsq::subscription::shelves::ShelfEvent;
use crate::stream::key_rule::KeyOutcome;
use crate::stream::worker::dispatcher::KeyQueue;

/// The keys that are failing may together have this part of the window.
const FAILING_PART: usize = 4;
/// Any other key may have this part of it, once it is crowded.
const HOT_PART: usize = 16;
/// The window is crowded when so many looks in a row find it nearly full, with slots free.
const CROWDED_LOOKS: u32 = 3;
const LOOK_INTERVAL: Duration = Duration::from_millis(200);
/// A call that has been ready for this long is waiting for a slot.
const SLOT_WAIT: Duration = Duration::from_millis(2);
/// With no success for this long, the fault may be the handler's, and so parking slows down.
const NO_SUCCESS: Duration = Duration::from_secs(1);
/// How many of a key's messages go to the dead-letter topic at once.
const DROP_BATCH: usize = 1000;

impl ShardMachine {
    pub(super) fn enqueue(&mut self, key: &str, message: Message, now: Instant) {
        if !self.dropping.is_empty()
            && let Some(end) = self.dropping.get_mut(key)
        {
            end.get_or_insert(message.id);
        }
        if self.parking.is_parked(key) {
            self.park(key, now);
            self.parking.park(key, message, now);
        } else {
            self.dispatcher.push(key, message, false, now);
        }
    }

    pub(super) fn on_shelf_event(&mut self, event: ShelfEvent, now: Instant) {
        let key_of = |message: &Message| match self.rule.apply_to_routed(message) {
            KeyOutcome::Key(key) => Some(key.into()),
            KeyOutcome::Drop | KeyOutcome::DeadLetter(_) => None,
        };
        self.parking.handle(event, key_of, now);
        let mut unplaced = self.parking.take_strays();
        unplaced.append(&mut self.early);
        self.accept(unplaced, now);
    }

    /// Returns when to call again.
    pub(super) fn tend_parked_keys(&mut self, now: Instant) -> Instant {
        let is_leaving = self.phase != Phase::Running;
        let must_empty = is_leaving || self.steering.is_resharding;
        if (std::mem::take(&mut self.may_need_parking) && must_empty)
            || self.dispatcher.blocked() >= self.window.div_ceil(FAILING_PART).max(1)
        {
            self.park_failing_keys(now);
        }
        if self.look_at <= now {
            self.look_for_crowding(now);
        }
        for key in self.parking.take_ready_lanes() {
            self.park(&key, now);
            self.borrow(&key, 1, now);
        }
        if is_leaving && !self.parking.is_empty() {
            self.dispatcher.give_up_parked().iter().for_each(|key| self.parking.give_back(key));
        }
        let window = self.window;
        let pace = match () {
            _ if must_empty => Pace::Flush,
            _ if self.is_held_up() => Pace::Stopped,
            _ if now - self.succeeded_at > NO_SUCCESS => Pace::Slow { window },
            _ => Pace::Fast { window },
        };
        let wake_at = self.parking.advance(pace, now);
        self.take_parking_actions();
        if self.dispatcher.is_empty() { wake_at } else { wake_at.min(self.look_at) }
    }

    pub(super) fn take_parking_actions(&mut self) {
        self.actions.extend(self.parking.take_actions().into_iter().map(Action::Parking));
        let peeked = self.parking.take_peeked().into_iter();
        self.actions.extend(peeked.map(|(ticket, messages)| Action::Peeked(ticket, messages)));
    }

    /// Gives the dispatcher `count` messages of a parked key that it has none of, or what its run
    /// has room for. A key that may be failing should get one, since what it has stays in memory.
    pub(super) fn borrow(&mut self, key: &Arc<str>, count: usize, now: Instant) {
        let is_dropping = self.dropping.contains_key(key);
        let count = match self.dispatcher.queue(key) {
            None if is_dropping => DROP_BATCH,
            None => count,
            Some(_) => self.dispatcher.room_in_run(key),
        };
        if count == 0 {
            return;
        }
        let Borrowed { messages, is_last } = self.parking.borrow(key, count);
        if is_last {
            self.dispatcher.unpark(key);
        }
        messages.into_iter().for_each(|it| self.dispatcher.push(key, it, !is_last, now));
        if is_dropping {
            self.go_on_dropping(key, is_last);
        }
    }

    /// Parks all that the dispatcher has of a key. What is being tried, or is next, stays there too.
    pub(super) fn park(&mut self, key: &str, now: Instant) {
        let Some((borrowed, rest)) = self.dispatcher.park(key) else { return };
        borrowed.into_iter().for_each(|it| self.parking.park_borrowed(key, it, now));
        rest.into_iter().for_each(|it| self.parking.park(key, it, now));
    }

    pub(super) fn park_failing_keys(&mut self, now: Instant) {
        self.park_where(|queue| queue.error().is_some(), now);
    }

    pub(super) fn has_parked_call(&self) -> bool {
        !self.parking.is_empty() && self.dispatcher.queues().any(|(_, queue)| queue.is_parked)
    }

    pub(super) fn has_healthy_parked_key(&self, now: Instant) -> bool {
        self.dispatcher.queues().any(|(_, queue)| queue.is_parked && !queue.is_stuck(now))
    }

    /// Whether every key waits alike, so that parking one would free no other.
    fn is_held_up(&self) -> bool {
        self.steering.is_paused || self.dispatcher.is_in_outage()
    }

    fn look_for_crowding(&mut self, now: Instant) {
        self.look_at = now + LOOK_INTERVAL;
        let unparked = self.dispatcher.queues().filter(|(_, queue)| !queue.is_parked);
        let held = unparked.map(|(_, queue)| queue.len()).sum::<usize>() + self.parking.unwritten();
        let lacks_slots = self.dispatcher.ready_since().is_some_and(|it| now - it >= SLOT_WAIT);
        let is_crowded = held >= self.nearly_full() && !lacks_slots;
        self.crowded_looks = if is_crowded { self.crowded_looks + 1 } else { 0 };
        let share = self.window.div_ceil(HOT_PART);
        if self.crowded_looks >= CROWDED_LOOKS {
            self.park_where(|queue| queue.error().is_some() || queue.len() > share, now);
        } else if self.steering.is_resharding {
            self.park_failing_keys(now);
        }
    }

    fn park_where(&mut self, is_due: impl Fn(&KeyQueue) -> bool, now: Instant) {
        if self.is_held_up() || !self.parking.has_room_for_lanes() {
            return;
        }
        let due = self.dispatcher.queues().filter(|(_, queue)| !queue.is_parked && is_due(queue));
        for key in Vec::from_iter(due.map(|(key, _)| Arc::clone(key))) {
            self.park(&key, now);
        }
    }
}
