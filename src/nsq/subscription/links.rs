//! A subscription's connections, and the `RDY` that each should have.
//!
//! nsqd caps what one connection may have in flight, so recovery opens more. Otherwise only the
//! first has any `RDY`, since two would interleave the stream.

use std::task::{Context, Poll};

use futures_util::future::join_all;
use tokio::time::Instant;

use super::held::{Held, Link};
use crate::nsq::Error;
use crate::nsq::codec::{Command, Frame};
use crate::nsq::connection::Connection;

/// How much more a subscription wants from nsqd.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Appetite {
    None,
    /// Up to this many held in all, over the first connection.
    Steady(usize),
    /// The same, one message at a time. nsqd flushes its buffer whenever a client is at its limit,
    /// so this brings what is buffered, and then the next message, without the 250 ms timer.
    Flush(usize),
    /// Up to this many held in all, over every connection.
    Gather(usize),
}

#[derive(Default)]
pub struct Links {
    connections: Vec<Connection>,
    rdy: Vec<usize>,
    pub max_rdy: usize,
    /// How many connections there may be.
    pub at_most: usize,
}

impl Links {
    pub fn add(&mut self, connection: Connection) {
        self.connections.push(connection);
        self.rdy.push(0);
    }

    pub fn len(&self) -> usize {
        self.connections.len()
    }

    pub fn send(&mut self, link: Link, command: Command<'_>) {
        self.connections[link].send(command);
    }

    pub fn send_to_all(&mut self, command: Command<'_>) {
        self.connections.iter_mut().for_each(|connection| connection.send(command));
    }

    pub fn set_appetite(&mut self, appetite: Appetite, held: &Held) {
        let mut room = match appetite {
            Appetite::None => 0,
            Appetite::Flush(limit) => limit.saturating_sub(held.len()).min(1),
            Appetite::Steady(limit) | Appetite::Gather(limit) => limit.saturating_sub(held.len()),
        };
        for link in 0..self.len() {
            let in_flight = held.in_flight_on(link);
            let wanted = match appetite {
                Appetite::Steady(limit) | Appetite::Flush(limit) if link == 0 => {
                    // Not 0 at a full window: then each `FIN` frees a slot with no further command.
                    (in_flight + room).saturating_sub(held.len().saturating_sub(limit))
                }
                Appetite::Gather(_) if room > 0 => in_flight + room,
                _ => 0,
            };
            let wanted = wanted.min(self.max_rdy);
            room = room.saturating_sub(wanted.saturating_sub(in_flight));
            if std::mem::replace(&mut self.rdy[link], wanted) != wanted {
                self.send(link, Command::Rdy(wanted));
            }
        }
    }

    /// Writes to every connection, and is ready once any has new input.
    pub fn poll_exchange(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), Error>> {
        let mut read = false;
        for connection in &mut self.connections {
            read |= connection.poll_exchange(cx)?.is_ready();
        }
        if read { Poll::Ready(Ok(())) } else { Poll::Pending }
    }

    pub fn next_frame(&mut self, link: Link) -> Result<Option<Frame>, Error> {
        self.connections[link].next_frame()
    }

    pub fn any_silent(&self, now: Instant) -> bool {
        self.connections.iter().any(|connection| connection.read_deadline() <= now)
    }

    /// Closes the last connections, as far as nothing is in flight on them. Keeps the first.
    pub fn shed_spares(&mut self, held: &Held) {
        while self.len() > 1 && held.in_flight_on(self.len() - 1) == 0 {
            self.rdy.pop();
            let spare = self.connections.pop().expect("there is more than one");
            tokio::spawn(tokio::time::timeout(super::task::CLOSE_TIMEOUT, spare.close()));
        }
    }

    /// Returns whether nsqd acted on every command, and sent nothing more.
    pub async fn close(self) -> bool {
        let closed = join_all(self.connections.into_iter().map(Connection::close)).await;
        closed.into_iter().all(|quiet| matches!(quiet, Ok(true)))
    }
}
