//! Topics and channels, with the goroutines that move messages between their queues.

use std::collections::BTreeMap;

use bytes::Bytes;
use fastrand::Rng;

use super::queue::Queue;
use super::{ConnectionId, Flags};
use crate::nsq::codec::TICK_SHIFT;
use crate::nsq::{Message, MessageId};
use crate::simulation::clock::{MILLISECOND, NEVER, Time};
use crate::testing::id;

const SCAN_INTERVAL: Time = 100 * MILLISECOND;

pub struct Topic {
    pub name: String,
    pub queue: Queue,
    /// Taken from the queue, and in no channel yet. `/stats` counts it nowhere.
    pub moving: Option<Message>,
    pub channels: Vec<Channel>,
    pub message_count: u64,
    pub paused: bool,
    last_id: u64,
}

pub struct Channel {
    pub name: String,
    pub queue: Queue,
    pub in_flight: BTreeMap<MessageId, InFlight>,
    /// Has timed out, and is not in the queue yet. With whether it has been counted.
    pub returning: Option<(InFlight, bool)>,
    pub counters: Counters,
    /// nsqd learns of a new channel late, and finds no timeout in it before then.
    pub scanned_from: Time,
    /// No timeout is found before then.
    pub scan_at: Time,
}

#[derive(Clone, Copy, Default)]
pub struct Counters {
    pub messages: u64,
    pub requeues: u64,
    pub timeouts: u64,
}

pub struct InFlight {
    pub message: Message,
    pub client: ConnectionId,
    pub delivered: Time,
    pub deadline: Time,
}

impl Topic {
    pub fn new(name: &str, flags: &Flags) -> Self {
        let queue = Queue::new(flags.mem_queue_size);
        Self {
            name: name.to_owned(),
            queue,
            moving: None,
            channels: Vec::new(),
            message_count: 0,
            paused: false,
            last_id: 0,
        }
    }

    /// No run publishes more in one tick than an ID can count. The IDs leave the skew out, so they
    /// rise even when the clock steps back.
    pub fn publish(&mut self, body: Bytes, now: Time, skew: i64) {
        self.last_id = (self.last_id + 1).max(((now >> 20) + 1) << TICK_SHIFT);
        self.queue.put(Message::new(id(self.last_id), now as i64 + skew, body));
        self.message_count += 1;
    }

    /// A topic with no channel keeps its messages.
    pub fn can_pump(&self) -> bool {
        self.moving.is_some()
            || (!self.paused && !self.channels.is_empty() && !self.queue.is_empty())
    }

    pub fn pump(&mut self, rng: &mut Rng) {
        let Some(message) = self.moving.take() else { return self.moving = self.queue.take(rng) };
        for channel in &mut self.channels {
            channel.queue.put(message.clone());
            channel.counters.messages += 1;
        }
    }
}

impl Channel {
    pub fn new(name: &str, flags: &Flags, scanned_from: Time) -> Self {
        Self {
            name: name.to_owned(),
            queue: Queue::new(flags.mem_queue_size),
            in_flight: BTreeMap::new(),
            returning: None,
            counters: Counters::default(),
            scanned_from,
            scan_at: NEVER,
        }
    }

    /// A second copy of an ID that is in flight is dropped.
    pub fn put_in_flight(&mut self, entry: InFlight) {
        self.expect_timeout_at(entry.deadline);
        self.in_flight.entry(entry.message.id).or_insert(entry);
    }

    /// Only the connection that was given a message can take it out of flight.
    pub fn take_in_flight(&mut self, id: MessageId, client: ConnectionId) -> Option<InFlight> {
        self.in_flight.get(&id).filter(|entry| entry.client == client)?;
        self.in_flight.remove(&id)
    }

    fn expect_timeout_at(&mut self, deadline: Time) {
        let found_at = deadline.next_multiple_of(SCAN_INTERVAL).max(self.scanned_from);
        self.scan_at = self.scan_at.min(found_at);
    }

    pub fn can_scan(&self, now: Time) -> bool {
        self.scan_at <= now
    }

    /// One of the three steps of a timeout. Returns the client whose slot this step has freed.
    pub fn scan(&mut self, now: Time) -> Option<ConnectionId> {
        match self.returning.take() {
            Some((entry, false)) => {
                self.counters.timeouts += 1;
                return Some(self.returning.insert((entry, true)).0.client);
            }
            Some((entry, true)) => self.queue.put(entry.message),
            None => match self.in_flight.iter().map(|(&id, entry)| (entry.deadline, id)).min() {
                Some((deadline, id)) if deadline <= now => {
                    self.returning = self.in_flight.remove(&id).map(|entry| (entry, false));
                }
                next => {
                    self.scan_at = NEVER;
                    next.into_iter().for_each(|(deadline, _)| self.expect_timeout_at(deadline));
                }
            },
        }
        None
    }

    pub fn is_empty(&self) -> bool {
        self.queue.is_empty() && self.in_flight.is_empty() && self.returning.is_none()
    }

    /// Takes out all that is not in the queue, in the random order of a Go map.
    pub fn take_unqueued(&mut self, rng: &mut Rng) -> Vec<Message> {
        let returning = self.returning.take().map(|(entry, _)| entry);
        let entries = std::mem::take(&mut self.in_flight).into_values().chain(returning);
        let mut messages = Vec::from_iter(entries.map(|entry| entry.message));
        rng.shuffle(&mut messages);
        self.scan_at = NEVER;
        messages
    }
}
