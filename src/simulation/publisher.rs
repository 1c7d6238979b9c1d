//! Drives the real [`Outbox`] over a simulated connection.

use std::sync::Arc;

use bytes::Bytes;

use super::clock::{Actor, NEVER, SECOND, Time, nanos};
use super::nsqd::{ConnectionId, Reply, Request};
use super::socket::{Socket, SocketError};
use super::world::Environment;
use crate::nsq::publisher::outbox::{Batch, Next, Outbox, SizeLimits};
use crate::nsq::{Body, Packing, Receipt};
use crate::sys::backoff::Backoff;

/// Small enough that large batches are split.
const MAX_PUBLISH: usize = 200;
const PACK_SIZE: usize = 300;

pub struct Publisher<T> {
    owner: Actor,
    pub nsqd: usize,
    outbox: Outbox<T, ()>,
    /// With whether nsqd has answered its `IDENTIFY`.
    socket: Option<(Socket, bool)>,
    backoff: Backoff,
    connect_at: Time,
    /// If so, it connects again even with nothing to publish, as the router does.
    has_packed: bool,
}

impl<T: Body> Publisher<T> {
    pub fn new(owner: Actor, nsqd: usize) -> Self {
        Self {
            owner,
            nsqd,
            outbox: Outbox::default(),
            socket: None,
            backoff: Backoff::RECONNECT,
            connect_at: 0,
            has_packed: false,
        }
    }

    pub fn publish(&mut self, topic: &Arc<str>, bodies: Vec<T>, packing: Option<Arc<Packing<T>>>) {
        self.has_packed |= packing.is_some();
        self.outbox.push(Batch { topic: Arc::clone(topic), bodies, packing, reply_to: () });
    }

    pub fn receipts(&mut self, env: &mut Environment) -> Vec<Receipt<T>> {
        let mut receipts = Vec::new();
        if self.read(&mut receipts, env).is_err() {
            self.hang_up(env);
            self.outbox.rewind();
            self.connect_at = env.clock.now + nanos(self.backoff.next_pause());
        }
        receipts
    }

    fn read(
        &mut self,
        receipts: &mut Vec<Receipt<T>>,
        env: &mut Environment,
    ) -> Result<(), SocketError> {
        let Some((socket, is_open)) = &mut self.socket else { return Ok(()) };
        while let Some(reply) = socket.receive(env)? {
            if let Reply::Identified(_) = reply {
                *is_open = true;
            } else {
                receipts.extend(
                    self.outbox.confirm().expect("each OK is for a publish").map(|it| it.1),
                );
                self.backoff.reset();
            }
        }
        Ok(())
    }

    /// Sends what it can. Returns when it must next be woken.
    pub fn flush(&mut self, env: &mut Environment) -> Time {
        match &self.socket {
            None if !self.outbox.has_unsent() && !self.has_packed => return NEVER,
            None if env.clock.now < self.connect_at => return self.connect_at,
            None => {
                self.socket = Some((Socket::tcp(self.owner, self.nsqd, String::new(), env), false))
            }
            Some((_, false)) => {}
            Some((socket, true)) => {
                let limits =
                    SizeLimits { message: env.max_msg_size, publish: MAX_PUBLISH, pack: PACK_SIZE };
                while let Some(next) = self.outbox.next(limits) {
                    let (topic, bodies) = match next {
                        Next::Publish(Batch { topic, bodies, .. }) => {
                            let copy = |it: &T| Bytes::copy_from_slice(it.as_ref());
                            (Arc::clone(topic), bodies.iter().map(copy).collect())
                        }
                        Next::PublishPacks(topic, packs) => (topic, packs),
                        Next::Receipt(..) => panic!("no body is too large"),
                    };
                    socket.send(Request::Publish { topic, bodies }, env);
                }
            }
        }
        // To notice a connection that has gone silent.
        env.clock.now + SECOND
    }

    pub fn hang_up(&mut self, env: &mut Environment) {
        self.socket.take().inspect(|(socket, _)| socket.hang_up(env));
    }

    pub fn connection(&self) -> Option<ConnectionId> {
        self.socket.as_ref().map(|(socket, _)| socket.connection)
    }
}
