//! How many connections a subscription should have, and the `RDY` of each.
//!
//! nsqd caps what one connection may have in flight, so a recovery opens spare ones. Otherwise only
//! the first has any `RDY`, since two would interleave the stream.

use std::time::Duration;

use tokio::time::Instant;

use super::held::Held;
use super::link_rate::LinkRate;

/// Bounds the sockets of one recovery when `--max-rdy-count` is small.
const MAX_LINKS: usize = 512;
const MAX_FAILED_SPARES: u32 = 3;
const PAUSE_AFTER_FAILED_SPARE: Duration = Duration::from_millis(100);

/// A connection's position among the subscription's connections.
pub type Link = usize;

/// How much more a subscription wants from nsqd.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Demand {
    None,
    /// Up to this many held in all, over the first link.
    Steady(usize),
    /// The same, one message at a time. nsqd flushes its buffer whenever a client is at its limit,
    /// so this brings what is buffered, and then the next message, without the 250 ms timer.
    Flush(usize),
    /// Up to this many held in all, over every link.
    Gather(usize),
}

#[derive(Default)]
struct LinkState {
    /// As last sent.
    rdy: usize,
    /// Messages, redeliveries included.
    received: u64,
    /// Whether it has had a `RDY` above 0 since its last barrier.
    needs_barrier: bool,
    unanswered_barriers: u32,
}

#[derive(Default)]
pub struct Links {
    all: Vec<LinkState>,
    /// nsqd's `--max-rdy-count`, as of the latest connection.
    pub max_rdy: usize,
    failed_spares: u32,
    /// Why the latest of them failed.
    spare_error: String,
    rate: LinkRate,
}

impl Links {
    pub fn len(&self) -> usize {
        self.all.len()
    }

    pub fn add(&mut self) {
        self.all.push(LinkState::default());
    }

    pub fn lose_all(&mut self) {
        (self.all, self.failed_spares) = Default::default();
    }

    pub fn note_message(&mut self, link: Link, now: Instant) {
        self.all[link].received += 1;
        self.rate.note_arrival(now);
    }

    /// How many messages of this size to ask for at once, at the most.
    pub fn room(&mut self, size: usize, now: Instant) -> usize {
        self.rate.room(size, now)
    }

    pub fn received(&self) -> u64 {
        self.all.iter().map(|link| link.received).sum()
    }

    /// The spares that must answer a barrier before `RDY 0` in `/stats` can be believed. Until
    /// then, an earlier `RDY` may still be on its way to nsqd.
    pub fn start_barriers(&mut self) -> Vec<Link> {
        let spares = self.all.iter_mut().enumerate().skip(1).filter(|(_, it)| it.needs_barrier);
        let start = |(link, state): (Link, &mut LinkState)| {
            state.needs_barrier = false;
            state.unanswered_barriers += 1;
            link
        };
        spares.map(start).collect()
    }

    pub fn note_barrier(&mut self, link: Link) {
        self.all[link].unanswered_barriers = self.all[link].unanswered_barriers.saturating_sub(1);
    }

    pub fn awaits_barrier(&self) -> bool {
        self.all.iter().any(|link| link.unanswered_barriers > 0)
    }

    /// Returns when to try again. nsqd may cap a channel's clients, so after a few tries the
    /// recovery makes do with the links that it has.
    pub fn spare_failed(&mut self, error: &str) -> Option<Duration> {
        error.clone_into(&mut self.spare_error);
        self.failed_spares += 1;
        (self.failed_spares < MAX_FAILED_SPARES)
            .then(|| self.failed_spares * PAUSE_AFTER_FAILED_SPARE)
    }

    /// What could be in flight on all the links that can be had.
    pub fn most_in_flight(&self) -> usize {
        let links = if self.failed_spares < MAX_FAILED_SPARES { MAX_LINKS } else { self.len() };
        self.max_rdy.saturating_mul(links)
    }

    /// Why there are no more links, if that is what keeps more than `held` from being taken.
    pub fn shortage(&self, held: &Held) -> Option<&str> {
        let is_short =
            self.failed_spares >= MAX_FAILED_SPARES && held.len() >= self.most_in_flight();
        is_short.then_some(&self.spare_error)
    }

    /// Whether these links are nearly full, and cannot hold `limit` messages.
    pub fn need_spare(&self, limit: usize, held: &Held) -> bool {
        let capacity = self.max_rdy.saturating_mul(self.len());
        capacity < limit && held.in_flight() + self.max_rdy / 2 >= capacity
    }

    /// Forgets the last spares, as far as nothing is in flight on them. Returns how many.
    pub fn shed_spares(&mut self, held: &Held) -> usize {
        let idle = (1..self.len()).rev().take_while(|&link| held.in_flight_on(link) == 0).count();
        self.all.truncate(self.len() - idle);
        self.failed_spares = 0;
        idle
    }

    /// Yields each link whose `RDY` must change, with its new count.
    pub fn rdy_changes(
        &mut self,
        demand: Demand,
        held: &Held,
    ) -> impl Iterator<Item = (Link, usize)> {
        let mut room = match demand {
            Demand::None => 0,
            Demand::Flush(limit) => limit.saturating_sub(held.len()).min(1),
            Demand::Steady(limit) | Demand::Gather(limit) => limit.saturating_sub(held.len()),
        };
        let max_rdy = self.max_rdy;
        self.all.iter_mut().enumerate().filter_map(move |(link, state)| {
            let in_flight = held.in_flight_on(link);
            let wanted = match demand {
                Demand::Steady(limit) | Demand::Flush(limit) if link == 0 => {
                    // At a full window `RDY` stays at the limit, so each `FIN` lets nsqd send one more.
                    (in_flight + room).saturating_sub(held.len().saturating_sub(limit))
                }
                Demand::Gather(_) if room > 0 => in_flight + room,
                _ => 0,
            };
            let wanted = wanted.min(max_rdy);
            room = room.saturating_sub(wanted.saturating_sub(in_flight));
            state.needs_barrier |= wanted > 0;
            (std::mem::replace(&mut state.rdy, wanted) != wanted).then_some((link, wanted))
        })
    }
}
