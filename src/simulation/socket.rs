//! A client's end of a connection, with the heartbeats and deadlines of the real client.

use super::clock::{Actor, SECOND, Time};
use super::nsqd::{ConnectionId, Reply, Request};
use super::world::Environment;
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
    pub fn tcp(owner: Actor, nsqd: usize, client_id: String, env: &mut Environment) -> Self {
        let identify = Request::Identify { client_id, msg_timeout: env.msg_timeout };
        Self::open(owner, nsqd, identify, READ_DEADLINE, env)
    }

    pub fn http(owner: Actor, nsqd: usize, request: Request, env: &mut Environment) -> Self {
        Self::open(owner, nsqd, request, HTTP_TIMEOUT, env)
    }

    fn open(
        owner: Actor,
        nsqd: usize,
        first: Request,
        patience: Time,
        env: &mut Environment,
    ) -> Self {
        let connection = env.network.connect(owner, nsqd, &mut env.clock);
        let socket = Self { connection, deadline: env.clock.now + patience };
        socket.send(first, env);
        socket
    }

    pub fn send(&self, request: Request, env: &mut Environment) {
        env.network.send_request(self.connection, request, &mut env.clock);
    }

    pub fn hang_up(&self, env: &mut Environment) {
        self.send(Request::HangUp, env);
    }

    /// The next reply that has arrived, other than a heartbeat.
    pub fn receive(&mut self, env: &mut Environment) -> Result<Option<Reply>, SocketError> {
        let now = env.clock.now;
        while let Some(reply) = env.network.receive_reply(self.connection, now) {
            self.deadline = now + READ_DEADLINE;
            match reply {
                Reply::Frame(Frame::Heartbeat) => self.send(Request::Command(Command::Nop), env),
                Reply::Closed => return Err(SocketError::Closed),
                other => return Ok(Some(other)),
            }
        }
        if now < self.deadline { Ok(None) } else { Err(SocketError::Silent) }
    }
}
