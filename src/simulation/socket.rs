//! A client's end of a connection, with the heartbeats and deadlines of the real client.

use super::clock::{Actor, SECOND, Time};
use super::nsqd::{ConnectionId, Reply, Request};
use super::world::Surroundings;
use crate::nsq::codec::{Command, Frame};

const READ_DEADLINE: Time = 4 * SECOND;
const HTTP_TIMEOUT: Time = 2 * SECOND;

pub struct Socket {
    pub connection: ConnectionId,
    deadline: Time,
}

#[derive(Debug, PartialEq)]
pub enum SocketError {
    Closed,
    Silent,
}

impl Socket {
    pub fn tcp(owner: Actor, nsqd: usize, client_id: String, around: &mut Surroundings) -> Self {
        let identify = Request::Identify { client_id, msg_timeout: around.msg_timeout };
        Self::open(owner, nsqd, identify, READ_DEADLINE, around)
    }

    pub fn http(owner: Actor, nsqd: usize, request: Request, around: &mut Surroundings) -> Self {
        Self::open(owner, nsqd, request, HTTP_TIMEOUT, around)
    }

    fn open(
        owner: Actor,
        nsqd: usize,
        first: Request,
        patience: Time,
        around: &mut Surroundings,
    ) -> Self {
        let connection = around.network.connect(owner, nsqd);
        let socket = Self { connection, deadline: around.clock.now + patience };
        socket.send(first, around);
        socket
    }

    pub fn send(&self, request: Request, around: &mut Surroundings) {
        around.network.send_request(self.connection, request, &mut around.clock);
    }

    pub fn hang_up(&self, around: &mut Surroundings) {
        self.send(Request::HangUp, around);
    }

    /// The next reply that has arrived, other than a heartbeat.
    pub fn receive(&mut self, around: &mut Surroundings) -> Result<Option<Reply>, SocketError> {
        let now = around.clock.now;
        while let Some(reply) = around.network.receive_reply(self.connection, now) {
            self.deadline = now + READ_DEADLINE;
            match reply {
                Reply::Frame(Frame::Heartbeat) => self.send(Request::Command(Command::Nop), around),
                Reply::Closed => return Err(SocketError::Closed),
                other => return Ok(Some(other)),
            }
        }
        if now < self.deadline { Ok(None) } else { Err(SocketError::Silent) }
    }
}
