//! How a subscribed connection is opened: `IDENTIFY`, `SUB`, perhaps a publish, and one HTTP request.

use super::clock::Actor;
use super::nsqd::{ConnectionId, Reply, Request};
use super::socket::{Socket, SocketError};
use super::subscriber::ChannelAddress;
use super::world::Environment;
use crate::nsq::ServerLimits;

pub struct Opening {
    owner: Actor,
    place: ChannelAddress,
    socket: Socket,
    limits: Option<ServerLimits>,
    pub probe: Option<Request>,
    last_request: Option<Request>,
    http: Option<Socket>,
}

pub struct Opened {
    pub socket: Socket,
    pub limits: ServerLimits,
    /// To the HTTP request.
    pub reply: Reply,
}

impl Opening {
    pub fn start(
        owner: Actor,
        place: ChannelAddress,
        last_request: Request,
        env: &mut Environment,
    ) -> Self {
        let socket = Socket::tcp(owner, place.nsqd, client_id(owner), env);
        Self {
            owner,
            place,
            socket,
            limits: None,
            probe: None,
            last_request: Some(last_request),
            http: None,
        }
    }

    /// Empties `slot` once it has an outcome.
    pub fn poll(
        slot: &mut Option<Self>,
        env: &mut Environment,
    ) -> Option<Result<Opened, SocketError>> {
        let reply = slot.as_mut()?.step(env).transpose()?;
        let Self { socket, limits, .. } = slot.take()?;
        let reply = reply.inspect_err(|_| socket.hang_up(env));
        Some(reply.map(|reply| Opened {
            socket,
            limits: limits.expect("it has identified"),
            reply,
        }))
    }

    fn step(&mut self, env: &mut Environment) -> Result<Option<Reply>, SocketError> {
        if let Some(http) = &mut self.http {
            return http.receive(env);
        }
        match self.socket.receive(env)? {
            None => {}
            Some(Reply::Identified(limits)) => {
                let ChannelAddress { topic, channel, .. } = self.place.clone();
                self.socket.send(Request::Sub { topic, channel }, env);
                self.limits = Some(limits);
            }
            Some(_) if let Some(probe) = self.probe.take() => self.socket.send(probe, env),
            Some(_) => {
                let request = self.last_request.take().expect("`SUB` is answered once");
                self.http = Some(Socket::http(self.owner, self.place.nsqd, request, env));
            }
        }
        Ok(None)
    }

    pub fn cancel(slot: &mut Option<Self>, env: &mut Environment) {
        slot.take().inspect(|opening| opening.socket.hang_up(env));
    }

    pub fn connections(&self) -> impl Iterator<Item = ConnectionId> {
        self.http.iter().chain([&self.socket]).map(|socket| socket.connection)
    }
}

pub fn client_id(owner: Actor) -> String {
    format!("{owner:?}")
}
