//! Publishes the scenario's bursts to the source topic, over one connection.

use std::sync::Arc;

use bytes::Bytes;

use super::clock::{Actor, NEVER, Time, Timer};
use super::publisher::Publisher;
use super::scenario::Scenario;
use super::world::Environment;
use crate::key::Keyed;
use crate::nsq::{Body, Receipt};

pub const SOURCE_TOPIC: &str = "source";

impl Body for Bytes {}

/// Message `n` is `<n mod keys> <n>`.
pub fn body(n: u64, keys: u64) -> Bytes {
    let width = if is_long(n) { 40 } else { 0 };
    format!("{} {n:0width$}", n % keys).into()
}

/// These do not fit the smallest packs.
pub fn is_long(n: u64) -> bool {
    n % 11 == 10
}

pub fn key_of(body: &[u8]) -> Keyed {
    split(body).map_or(Keyed::Missing, |(key, _)| Keyed::By(key.to_owned()))
}

pub fn number_of(body: &[u8]) -> Option<u64> {
    split(body)?.1.parse().ok()
}

fn split(body: &[u8]) -> Option<(&str, &str)> {
    str::from_utf8(body).ok()?.split_once(' ')
}

pub struct Producer {
    publisher: Publisher<Bytes>,
    timer: Timer,
    topic: Arc<str>,
    keys: u64,
    /// The latest first.
    bursts: Vec<(Time, u64)>,
    unconfirmed: usize,
    /// How many numbered messages there are so far.
    pub published: u64,
    /// The others, which have no key.
    pub keyless: Vec<Bytes>,
}

impl Producer {
    pub fn new(scenario: &Scenario) -> Self {
        Self {
            publisher: Publisher::new(Actor::Producer, 0),
            timer: Timer::new(Actor::Producer),
            topic: SOURCE_TOPIC.into(),
            keys: scenario.keys,
            bursts: scenario.bursts.iter().rev().copied().collect(),
            unconfirmed: 0,
            published: 0,
            keyless: Vec::new(),
        }
    }

    pub fn is_done(&self) -> bool {
        self.bursts.is_empty() && self.unconfirmed == 0
    }

    pub fn poll(&mut self, env: &mut Environment) {
        for Receipt::Confirmed(bodies) | Receipt::TooLarge(bodies) in self.publisher.receipts(env) {
            self.unconfirmed -= bodies.len();
        }
        while let Some((_, count)) = self.bursts.pop_if(|(at, _)| *at <= env.clock.now) {
            let numbers = self.published..self.published + count;
            let mut bodies = Vec::from_iter(numbers.map(|n| body(n, self.keys)));
            self.published += count;
            if env.rng.u8(..8) == 0 {
                self.keyless.push(format!("keyless-{}", self.keyless.len()).into());
                bodies.extend(self.keyless.last().cloned());
            }
            self.unconfirmed += bodies.len();
            self.publisher.publish(&self.topic, bodies, None);
        }
        let next_burst = self.bursts.last().map_or(NEVER, |(at, _)| *at);
        self.timer.set(self.publisher.flush(env).min(next_burst), &mut env.clock);
    }
}
