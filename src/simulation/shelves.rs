//! Does what a subscription's shelves ask for, over simulated connections.

use std::collections::BTreeMap;

use bytes::Bytes;

use super::clock::Actor;
use super::nsqd::{ConnectionId, Flags, Reply, Request};
use super::opening::{Opening, client_id};
use super::socket::{Socket, SocketError};
use super::subscriber::ChannelAddress;
use super::world::Environment;
use crate::nsq::shelf::ShelfTopics;
use crate::nsq::subscription::shelves::{
    ReaderAction, ReaderEvent, ShelfAction, ShelfEvent, ShelfFailure, ShelfFlags,
};
use crate::nsq::subscription::snapshot::ChannelSnapshot;
use crate::records::{Shelf, ShelfNames};

/// An HTTP request that is under way.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Question {
    List,
    Require,
    Snapshot(Shelf),
    Delete(Shelf),
}

/// The connection that writes or reads one shelf.
#[derive(Default)]
struct Link {
    opening: Option<Opening>,
    socket: Option<Socket>,
}

pub struct ShelfDriver {
    owner: Actor,
    place: ChannelAddress,
    names: ShelfNames,
    questions: BTreeMap<Question, Socket>,
    writer: Link,
    /// The write that is under way. Its bodies are gone once they have been sent.
    write: Option<(Shelf, Vec<Bytes>)>,
    readers: BTreeMap<Shelf, Link>,
}

impl ShelfDriver {
    pub fn new(owner: Actor, place: &ChannelAddress, names: ShelfNames) -> Self {
        let (questions, writer, write, readers) = Default::default();
        Self { owner, place: place.clone(), names, questions, writer, write, readers }
    }

    pub fn perform(&mut self, action: ShelfAction, env: &mut Environment) {
        match action {
            ShelfAction::List => self.ask(Question::List, env),
            ShelfAction::Require => self.ask(Question::Require, env),
            ShelfAction::Lift => {}
            ShelfAction::Write(shelf, bodies) => {
                env.trace(format_args!(
                    "{:?} writes {} to {}",
                    self.owner,
                    bodies.len(),
                    self.names.topic(shelf)
                ));
                self.write = Some((shelf, bodies));
                env.clock.wake(self.owner, env.clock.now);
            }
            ShelfAction::CloseWriter => self.writer.hang_up(env),
            ShelfAction::Reader(shelf, ReaderAction::ReadSnapshot) => {
                self.ask(Question::Snapshot(shelf), env)
            }
            ShelfAction::Reader(shelf, ReaderAction::Open) => {
                env.trace(format_args!("{:?} reads {}", self.owner, self.names.topic(shelf)));
                self.readers.entry(shelf).or_default().opening = Some(self.open(shelf, false, env));
            }
            ShelfAction::Reader(shelf, ReaderAction::Send(command)) => {
                let socket = self.readers[&shelf].socket.as_ref().expect("the reader is open");
                socket.send(Request::Command(command), env);
            }
            ShelfAction::Reader(shelf, ReaderAction::Disconnect) => {
                self.questions.remove(&Question::Snapshot(shelf));
                self.readers.remove(&shelf).iter_mut().for_each(|link| link.hang_up(env));
            }
            ShelfAction::Delete(shelf) => {
                env.trace(format_args!("{:?} deletes {}", self.owner, self.names.topic(shelf)));
                env.totals.shelves += 1;
                self.ask(Question::Delete(shelf), env);
            }
        }
    }

    /// All that has arrived from nsqd. Nothing is written unless `lease_holds`.
    pub fn receive(&mut self, lease_holds: bool, env: &mut Environment) -> Vec<ShelfEvent> {
        let mut answers = Vec::new();
        self.questions.retain(|&question, socket| {
            let answer = socket.receive(env).transpose();
            answer.map(|answer| answers.push((question, answer))).is_none()
        });
        let mut events =
            Vec::from_iter(answers.into_iter().map(|(of, answer)| self.event_of(of, answer)));
        for (&shelf, link) in &mut self.readers {
            let mut tell = |event| events.push(ShelfEvent::Reader(shelf, event));
            if let Err(error) = link.read(&mut tell, env) {
                tell(ReaderEvent::Failed(format!("{error:?}")));
            }
        }
        let written = if lease_holds { self.keep_writing(env) } else { Err(SocketError::Closed) };
        if written.is_err() {
            self.writer.hang_up(env);
        }
        if written != Ok(false) && self.write.take().is_some() {
            events.push(ShelfEvent::Written(written.map(drop).map_err(failure)));
        }
        events
    }

    /// Returns whether the write has been confirmed.
    fn keep_writing(&mut self, env: &mut Environment) -> Result<bool, SocketError> {
        let mut is_confirmed = false;
        self.writer
            .read(&mut |event| is_confirmed |= matches!(event, ReaderEvent::Frame(_)), env)?;
        match (&mut self.write, &self.writer) {
            (Some((shelf, bodies)), Link { socket: Some(socket), .. }) if !bodies.is_empty() => {
                let (topic, bodies) = (self.names.topic(*shelf).into(), std::mem::take(bodies));
                socket.send(Request::Publish { topic, bodies }, env);
            }
            (&mut Some((shelf, _)), Link { socket: None, opening: None }) => {
                self.writer.opening = Some(self.open(shelf, true, env));
            }
            _ => {}
        }
        Ok(is_confirmed)
    }

    fn open(&self, shelf: Shelf, paused: bool, env: &mut Environment) -> Opening {
        let (topic, channel) = (self.names.topic(shelf).into(), self.names.channel.as_str().into());
        let place = ChannelAddress { nsqd: self.place.nsqd, topic, channel };
        let request = Request::SetPaused { topic: place.topic.clone(), paused };
        let probe = Request::Publish { topic: place.topic.clone(), bodies: vec!["...".into()] };
        let mut opening = Opening::start(self.owner, place, request, env);
        opening.probe = (!paused).then_some(probe);
        opening
    }

    fn ask(&mut self, question: Question, env: &mut Environment) {
        let request = match question {
            Question::List => Request::TopicsWith { channel: self.names.channel.as_str().into() },
            Question::Require => Request::Flags,
            Question::Snapshot(shelf) => Request::Stats { topic: self.names.topic(shelf).into() },
            Question::Delete(shelf) => Request::Delete { topic: self.names.topic(shelf).into() },
        };
        self.questions.insert(question, Socket::http(self.owner, self.place.nsqd, request, env));
    }

    fn event_of(&self, question: Question, answer: Result<Reply, SocketError>) -> ShelfEvent {
        let text = |error| format!("{error:?}");
        match (question, answer) {
            (Question::List, Ok(Reply::Topics(topics))) => {
                ShelfEvent::Listed(Ok(ShelfTopics::among(&topics).named(&self.names)))
            }
            (Question::List, other) => ShelfEvent::Listed(Err(text(other))),
            (Question::Require, Ok(Reply::Flags(flags))) => {
                let Flags { max_msg_size, mem_queue_size, max_rdy_count, .. } = flags;
                ShelfEvent::Required(Ok(ShelfFlags { max_msg_size, mem_queue_size, max_rdy_count }))
            }
            (Question::Require, other) => ShelfEvent::Required(Err(failure(other))),
            (Question::Snapshot(shelf), Ok(Reply::Stats(topic))) => {
                let snapshot =
                    ChannelSnapshot::new(&topic, &self.names.channel, &client_id(self.owner));
                ShelfEvent::Reader(shelf, ReaderEvent::Snapshot(snapshot))
            }
            (Question::Snapshot(shelf), other) => {
                ShelfEvent::Reader(shelf, ReaderEvent::Failed(text(other)))
            }
            (Question::Delete(shelf), Ok(_)) => ShelfEvent::Deleted(shelf, Ok(())),
            (Question::Delete(shelf), other) => ShelfEvent::Deleted(shelf, Err(text(other))),
        }
    }

    pub fn connections(&self) -> impl Iterator<Item = ConnectionId> {
        let links = self.readers.values().chain([&self.writer]);
        let opening = links.clone().flat_map(|link| &link.opening).flat_map(Opening::connections);
        let sockets = links.flat_map(|link| &link.socket).chain(self.questions.values());
        sockets.map(|socket| socket.connection).chain(opening)
    }

    /// Cancels everything else.
    pub fn take_readers(&mut self, env: &mut Environment) -> Vec<Socket> {
        self.questions.clear();
        self.writer.hang_up(env);
        self.readers.values_mut().for_each(|link| Opening::cancel(&mut link.opening, env));
        std::mem::take(&mut self.readers).into_values().filter_map(|link| link.socket).collect()
    }
}

impl Link {
    fn read(
        &mut self,
        tell: &mut impl FnMut(ReaderEvent),
        env: &mut Environment,
    ) -> Result<(), SocketError> {
        if let Some(opened) = Opening::poll(&mut self.opening, env).transpose()? {
            self.socket = Some(opened.socket);
            tell(ReaderEvent::Opened(opened.limits, 1));
        }
        while let Some(socket) = &mut self.socket
            && let Some(reply) = socket.receive(env)?
        {
            let Reply::Frame(frame) = reply else { panic!("{reply:?} after SUB") };
            tell(ReaderEvent::Frame(frame));
        }
        Ok(())
    }

    fn hang_up(&mut self, env: &mut Environment) {
        Opening::cancel(&mut self.opening, env);
        self.socket.take().inspect(|socket| socket.hang_up(env));
    }
}

fn failure(error: impl std::fmt::Debug) -> ShelfFailure {
    ShelfFailure::Failed(format!("{error:?}"))
}
