//! Drives the real [`Outbox`] over a simulated connection.

use std::sync::Arc;

use bytes::Bytes;

use super::clock::{Actor, NEVER, SECOND, Time, nanos};
use super::nsqd::{ConnectionId, Reply, Request};
use super::socket::{Socket, SocketError};
use super::world::Environment;
use crate::nsq::publisher::outbox::{Batch, Next, Outbox, SizeLimits};
use crate::nsq::{Body, Receipt};
use crate::sys::backoff::Backoff;

/// Small enough that large batches are split.
const LIMITS: SizeLimits = SizeLimits { message: 100, publish: 200 };

pub struct Publisher<T> {
    owner: Actor,
    nsqd: usize,
    outbox: Outbox<T, ()>,
    /// With whether nsqd has answered its `IDENTIFY`.
    socket: Option<(Socket, bool)>,
    backoff: Backoff,
    connect_at: Time,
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
        }
    }

    pub fn publish(&mut self, topic: &Arc<str>, bodies: Vec<T>) {
        self.outbox.push(Batch { topic: Arc::clone(topic), bodies, reply_to: () });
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
                receipts.push(self.outbox.confirm().expect("each OK is for a publish").1);
                self.backoff.reset();
            }
        }
        Ok(())
    }

    /// Sends what it can. Returns when it must next be woken.
    pub fn flush(&mut self, env: &mut Environment) -> Time {
        match &self.socket {
            None if !self.outbox.has_unsent() => return NEVER,
            None if env.clock.now < self.connect_at => return self.connect_at,
            None => {
                self.socket = Some((Socket::tcp(self.owner, self.nsqd, String::new(), env), false))
            }
            Some((_, false)) => {}
            Some((socket, true)) => {
                while let Some(next) = self.outbox.next(LIMITS) {
                    let Next::Publish(Batch { topic, bodies, .. }) = next else {
                        panic!("no body is too large")
                    };
                    let bodies =
                        bodies.iter().map(|it| Bytes::copy_from_slice(it.as_ref())).collect();
                    socket.send(Request::Publish { topic: Arc::clone(topic), bodies }, env);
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
