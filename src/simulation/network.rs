//! Connections between clients and nsqds. Each direction keeps its order, and takes a random time.

use std::collections::{BTreeMap, VecDeque};

use fastrand::Rng;

use super::clock::{Actor, Clock, MICROSECOND, MILLISECOND, Time};
use super::nsqd::{ConnectionId, Reply, Request};

/// What can happen to a connection.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Damage {
    /// Some of what is on its way is lost, and both ends are told.
    Reset,
    /// Some of what is on its way is lost, as is all that follows. Nobody is told.
    Silence,
    /// Nothing is delivered for this long, and nothing is lost.
    Stall(Time),
}

struct Pipe<T> {
    /// With the time at which each arrives.
    items: VecDeque<(Time, T)>,
    reader: Actor,
    /// When the latest item was sent, and when it arrives.
    latest: (Time, Time),
    is_broken: bool,
}

impl<T> Pipe<T> {
    fn to(reader: Actor) -> Self {
        Self { items: VecDeque::new(), reader, latest: (0, 0), is_broken: false }
    }

    fn send(&mut self, item: T, clock: &mut Clock, rng: &mut Rng) {
        if self.is_broken {
            return;
        }
        // What is sent at one moment mostly arrives together.
        if self.items.is_empty() || self.latest.0 < clock.now || rng.u8(..16) == 0 {
            let longest = if rng.u8(..32) == 0 { 20 * MILLISECOND } else { 500 * MICROSECOND };
            self.latest = (clock.now, self.latest.1.max(clock.now + rng.u64(MICROSECOND..longest)));
            clock.wake(self.reader, self.latest.1);
        }
        self.items.push_back((self.latest.1, item));
    }

    fn receive(&mut self, now: Time) -> Option<T> {
        self.items.pop_front_if(|(at, _)| *at <= now).map(|(_, item)| item)
    }

    /// `end` is what tells the reader that the stream is over.
    fn suffer(&mut self, damage: Damage, end: T, clock: &mut Clock, rng: &mut Rng) {
        if let Damage::Stall(lasting) = damage {
            let until = clock.now + lasting;
            self.items.iter_mut().for_each(|(at, _)| *at = until.max(*at));
            self.latest.1 = self.latest.1.max(until);
            return clock.wake(self.reader, until);
        }
        if !self.is_broken {
            self.items.truncate(rng.usize(..=self.items.len()));
        }
        if damage == Damage::Reset {
            self.send(end, clock, rng);
        }
        self.is_broken = true;
    }
}

struct Connection {
    nsqd: usize,
    requests: Pipe<Request>,
    replies: Pipe<Reply>,
}

pub struct Network {
    connections: Vec<Connection>,
    /// What befalls each new connection of these roles.
    pub cut_off: BTreeMap<usize, Damage>,
    rng: Rng,
}

impl Network {
    pub fn new(rng: Rng) -> Self {
        Self { connections: Vec::new(), cut_off: BTreeMap::new(), rng }
    }

    pub fn connect(&mut self, client: Actor, nsqd: usize, clock: &mut Clock) -> ConnectionId {
        let (id, replies) = (self.connections.len(), Pipe::to(client));
        self.connections.push(Connection { nsqd, requests: Pipe::to(Actor::Server(id)), replies });
        if let Actor::Role(role) = client
            && let Some(&damage) = self.cut_off.get(&role)
        {
            self.damage(id, damage, clock);
        }
        id
    }

    pub fn nsqd_of(&self, connection: ConnectionId) -> usize {
        self.connections[connection].nsqd
    }

    pub fn send_request(&mut self, connection: ConnectionId, request: Request, clock: &mut Clock) {
        let (pipe, is_last) =
            (&mut self.connections[connection].requests, matches!(request, Request::HangUp));
        pipe.send(request, clock, &mut self.rng);
        pipe.is_broken |= is_last;
    }

    pub fn send_reply(&mut self, connection: ConnectionId, reply: Reply, clock: &mut Clock) {
        let (pipe, is_last) =
            (&mut self.connections[connection].replies, matches!(reply, Reply::Closed));
        pipe.send(reply, clock, &mut self.rng);
        pipe.is_broken |= is_last;
    }

    pub fn receive_request(&mut self, connection: ConnectionId, now: Time) -> Option<Request> {
        self.connections[connection].requests.receive(now)
    }

    pub fn receive_reply(&mut self, connection: ConnectionId, now: Time) -> Option<Reply> {
        self.connections[connection].replies.receive(now)
    }

    pub fn damage(&mut self, connection: ConnectionId, damage: Damage, clock: &mut Clock) {
        let Connection { requests, replies, .. } = &mut self.connections[connection];
        requests.suffer(damage, Request::HangUp, clock, &mut self.rng);
        replies.suffer(damage, Reply::Closed, clock, &mut self.rng);
    }
}
