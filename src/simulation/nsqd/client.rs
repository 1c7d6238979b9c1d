//! One TCP client: its commands, its message pump and its output buffer.

use fastrand::Rng;

use super::topic::{Channel, InFlight};
use super::{ConnectionId, Flags, Output, Reply};
use crate::nsq::Message;
use crate::nsq::codec::{Command, Frame};
use crate::simulation::clock::{MILLISECOND, NEVER, SECOND, Time};

/// As nsqshard asks in `IDENTIFY`.
const HEARTBEAT: Time = SECOND;
const FLUSH_INTERVAL: Time = 250 * MILLISECOND;

pub struct Client {
    pub connection: ConnectionId,
    pub name: String,
    /// The indexes of its topic and channel.
    pub subscribed: Option<(usize, usize)>,
    pub rdy: usize,
    pub in_flight: usize,
    pub sent: u64,
    /// Taken from the queue, and not yet in flight. It is sent even after `RDY 0` or `CLS`.
    pub chosen: Option<Message>,
    closing: bool,
    msg_timeout: Time,
    buffered: Vec<Frame>,
    flush_at: Time,
    heartbeat_at: Time,
    /// nsqd hangs up then, unless a command comes first.
    pub read_deadline: Time,
}

impl Client {
    pub fn new(connection: ConnectionId, name: String, msg_timeout: Time, now: Time) -> Self {
        Self {
            connection,
            name,
            subscribed: None,
            rdy: 0,
            in_flight: 0,
            sent: 0,
            chosen: None,
            closing: false,
            msg_timeout,
            buffered: Vec::new(),
            flush_at: NEVER,
            heartbeat_at: now + HEARTBEAT,
            read_deadline: now + 2 * HEARTBEAT,
        }
    }

    pub fn heard(&mut self, now: Time) {
        self.read_deadline = now + 2 * HEARTBEAT;
    }

    pub fn obey(
        &mut self,
        command: Command<'_>,
        channel: &mut Channel,
        flags: &Flags,
        now: Time,
        output: &mut Output,
    ) {
        match command {
            Command::Rdy(count) => {
                assert!(count <= flags.max_rdy_count, "RDY {count} is fatal");
                self.rdy = if self.closing { 0 } else { count };
            }
            Command::Cls => {
                assert!(!self.closing, "a second CLS is fatal");
                (self.rdy, self.closing) = (0, true);
                self.send(Frame::Response("CLOSE_WAIT".into()), output);
            }
            Command::Fin(id) | Command::Req(id) | Command::Touch(id) => {
                match (channel.take_in_flight(id, self.connection), command) {
                    (None, Command::Req(_)) => self.send(Frame::NotRequeued, output),
                    (None, _) => self.send(Frame::NotInFlight(id), output),
                    (Some(entry), Command::Touch(_)) => {
                        let latest = entry.delivered + flags.max_msg_timeout;
                        let deadline = (now + self.msg_timeout).min(latest);
                        channel.put_in_flight(InFlight { deadline, ..entry });
                    }
                    (Some(entry), Command::Req(_)) => {
                        self.in_flight -= 1;
                        channel.counters.requeues += 1;
                        channel.queue.put(entry.message);
                    }
                    (Some(_), _) => self.in_flight -= 1,
                }
            }
            other => panic!("{other:?} is not sent after SUB"),
        }
    }

    fn is_ready(&self) -> bool {
        self.in_flight < self.rdy
    }

    pub fn can_pump(&self, channel: &Channel) -> bool {
        let has_work =
            if self.is_ready() { !channel.queue.is_empty() } else { !self.buffered.is_empty() };
        has_work || self.chosen.is_some()
    }

    /// The buffer is flushed when the client is at its `RDY`, and not when the queue runs empty.
    pub fn pump(&mut self, channel: &mut Channel, now: Time, rng: &mut Rng, output: &mut Output) {
        match self.chosen.take() {
            Some(message) => {
                self.buffered.push(Frame::Message(message.clone()));
                self.flush_at = self.flush_at.min(now.next_multiple_of(FLUSH_INTERVAL));
                self.in_flight += 1;
                self.sent += 1;
                let (client, deadline) = (self.connection, now + self.msg_timeout);
                channel.put_in_flight(InFlight { message, client, delivered: now, deadline });
            }
            None if self.is_ready() => self.chosen = channel.queue.take(rng),
            None => self.flush(output),
        }
    }

    /// Any frame but a message takes the buffer with it.
    pub fn send(&mut self, frame: Frame, output: &mut Output) {
        self.buffered.push(frame);
        self.flush(output);
    }

    fn flush(&mut self, output: &mut Output) {
        output.extend(self.buffered.drain(..).map(|frame| (self.connection, Reply::Frame(frame))));
        self.flush_at = NEVER;
    }

    pub fn run_timers(&mut self, now: Time, output: &mut Output) {
        if self.heartbeat_at <= now {
            self.heartbeat_at += HEARTBEAT;
            self.send(Frame::Heartbeat, output);
        } else if self.flush_at <= now {
            self.flush(output);
        }
    }

    pub fn next_timer(&self) -> Time {
        self.flush_at.min(self.heartbeat_at).min(self.read_deadline)
    }
}
