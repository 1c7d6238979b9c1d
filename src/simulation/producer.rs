//! Publishes the scenario's bursts over one connection, or else a few messages at a time
//! to any of the sources, each time once the last are confirmed.

use std::sync::Arc;

use bytes::Bytes;

use super::clock::{Actor, NEVER, Time, Timer};
use super::history::Publish;
use super::nsqd::Nsqd;
use super::publisher::Publisher;
use super::scenario::{Scenario, up_to};
use super::subscriber::ChannelAddress;
use super::world::Environment;
use crate::key::Keyed;
use crate::nsq::{Body, Receipt};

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
    /// One for each source.
    publishers: Vec<(Arc<str>, Publisher<Bytes>)>,
    timer: Timer,
    keys: u64,
    /// The latest first.
    bursts: Vec<(Time, u64)>,
    /// How many of the bursts so far have yet to be sent.
    due: u64,
    unconfirmed: usize,
    /// One for each numbered message so far.
    pub publishes: Vec<Publish>,
    /// The others, which have no key.
    pub keyless: Vec<Bytes>,
}

impl Producer {
    pub fn new(scenario: &Scenario) -> Self {
        let publisher = |it: ChannelAddress| (it.topic, Publisher::new(Actor::Producer, it.nsqd));
        Self {
            publishers: scenario.source_places().into_iter().map(publisher).collect(),
            timer: Timer::new(Actor::Producer),
            keys: scenario.keys,
            bursts: scenario.bursts.iter().rev().copied().collect(),
            due: 0,
            unconfirmed: 0,
            publishes: Vec::new(),
            keyless: Vec::new(),
        }
    }

    pub fn published(&self) -> u64 {
        self.publishes.len() as u64
    }

    pub fn is_done(&self) -> bool {
        self.bursts.is_empty() && self.due == 0 && self.unconfirmed == 0
    }

    pub fn poll(&mut self, nsqds: &[Nsqd], env: &mut Environment) {
        for (_, publisher) in &mut self.publishers {
            for Receipt::Confirmed(bodies) | Receipt::TooLarge(bodies) in publisher.receipts(env) {
                self.unconfirmed -= bodies.len();
                for n in bodies.iter().filter_map(|it| number_of(it)) {
                    let publish = &mut self.publishes[n as usize];
                    publish.confirmed = env.clock.now;
                    // It may have been sent again, to an nsqd whose clock has stepped meanwhile.
                    if publish.skew != nsqds[publisher.nsqd].skew {
                        (publish.sent, publish.confirmed) = (0, NEVER);
                    }
                }
            }
        }
        while let Some((_, count)) = self.bursts.pop_if(|(at, _)| *at <= env.clock.now) {
            self.due += count;
            if self.publishers.len() == 1 {
                self.send(0, self.due, nsqds, env);
            }
        }
        if self.due > 0 && self.unconfirmed == 0 {
            let source = env.rng.usize(..self.publishers.len());
            let count = 1 + up_to(&mut env.rng, &[1, self.due.min(12)]);
            self.send(source, count, nsqds, env);
        }
        let next_burst = self.bursts.last().map_or(NEVER, |(at, _)| *at);
        let wake_at =
            self.publishers.iter_mut().map(|(_, it)| it.flush(env)).fold(next_burst, Time::min);
        self.timer.set(wake_at, &mut env.clock);
    }

    fn send(&mut self, source: usize, count: u64, nsqds: &[Nsqd], env: &mut Environment) {
        let numbers = self.published()..self.published() + count;
        let (topic, publisher) = &mut self.publishers[source];
        let (skew, sent) = (nsqds[publisher.nsqd].skew, env.clock.now);
        self.publishes
            .resize(numbers.end as usize, Publish { source, skew, sent, confirmed: NEVER });
        let mut bodies = Vec::from_iter(numbers.map(|n| body(n, self.keys)));
        if env.rng.u8(..8) == 0 {
            self.keyless.push(format!("keyless-{}", self.keyless.len()).into());
            bodies.extend(self.keyless.last().cloned());
        }
        (self.due, self.unconfirmed) = (self.due - count, self.unconfirmed + bodies.len());
        publisher.publish(topic, bodies, None);
    }
}
