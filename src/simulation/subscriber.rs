//! Drives the real [`SubscriptionMachine`] over simulated connections.

use std::sync::Arc;
use std::time::Duration;

use super::Sabotage;
use super::clock::{Actor, SECOND, Time};
use super::nsqd::{ConnectionId, Reply, Request};
use super::opening::{Opened, Opening, client_id};
use super::shelves::ShelfDriver;
use super::socket::{Socket, SocketError};
use super::world::Environment;
use crate::config::{Address, Nsqd};
use crate::nsq::codec::Frame;
use crate::nsq::subscription::machine::{
    Action, Event, Observation, Standing, SubscriptionMachine,
};
use crate::nsq::subscription::recovery::Risk;
use crate::nsq::subscription::shelves::{ShelfAction, ShelfFault};
use crate::nsq::subscription::snapshot::ChannelSnapshot;
use crate::nsq::{Budget, Channel, Flow, Message, Packs, ServerLimits};
use crate::records::pack::Origin;
use crate::records::{Mark, ShelfNames};

const CLOSE_TIMEOUT: Time = 2 * SECOND;

/// A channel on one of the simulated nsqds.
#[derive(Clone)]
pub struct ChannelAddress {
    pub nsqd: usize,
    pub topic: Arc<str>,
    pub channel: Arc<str>,
}

impl ChannelAddress {
    pub fn origin(&self) -> Origin {
        self.as_channel().origin()
    }

    /// With a short address, whose port is the nsqd's index.
    pub fn as_channel(&self) -> Channel {
        let address = Address::new("", self.nsqd as u16);
        let nsqd = Nsqd { tcp: address.clone(), http: address };
        Channel { nsqd, topic: self.topic.to_string(), name: self.channel.to_string() }
    }
}

pub struct Subscriber {
    machine: SubscriptionMachine,
    owner: Actor,
    place: ChannelAddress,
    inherited: Mark,
    links: Vec<Socket>,
    opening: Option<Opening>,
    reading: Option<Socket>,
    shelves: ShelfDriver,
    lease_holds: bool,
    /// Once it is closing: until when it waits, and whether nsqd has been quiet so far.
    closing: Option<(Time, bool)>,
    was_told: bool,
    hides_first_snapshot: bool,
    /// For the caller to take.
    pub delivered: Vec<Message>,
    /// As of the last of those.
    pub standing: Standing,
    /// Whether it has shelved anything since it was told to drain.
    has_handed_over: Option<bool>,
    /// Set once it has closed.
    pub final_mark: Option<Mark>,
}

impl Subscriber {
    pub fn new(
        owner: Actor,
        place: ChannelAddress,
        inherited: Mark,
        flow: (Flow, Packs),
        budget: &Budget,
        env: &Environment,
    ) -> Self {
        let skips_recovery = env.sabotage == Some(Sabotage::NoRecovery);
        let inherited = if skips_recovery { Mark::Clean } else { inherited };
        let (msg_timeout, now) = (Duration::from_nanos(env.msg_timeout), env.clock.instant());
        Self {
            machine: SubscriptionMachine::new(
                place.origin(),
                inherited,
                flow,
                budget,
                msg_timeout,
                now,
            ),
            shelves: ShelfDriver::new(owner, &place, ShelfNames::new(&place.topic, &place.channel)),
            lease_holds: true,
            owner,
            place,
            inherited,
            links: Vec::new(),
            opening: None,
            reading: None,
            closing: None,
            was_told: false,
            hides_first_snapshot: skips_recovery,
            delivered: Vec::new(),
            standing: Standing::default(),
            has_handed_over: None,
            final_mark: None,
        }
    }

    pub fn tell(&mut self, event: Event, env: &mut Environment) {
        if matches!(event, Event::Drain) {
            env.totals.interrupted_recoveries += usize::from(self.owes_recovery());
            self.has_handed_over = Some(false);
        }
        self.machine.handle(event, env.clock.instant());
        self.was_told = true;
        self.perform_all(env);
    }

    pub fn close(&mut self, env: &mut Environment) {
        self.tell(if self.lease_holds { Event::Close } else { Event::Fenced }, env);
    }

    /// Passes on all that has arrived from nsqd.
    pub fn receive(&mut self, lease_holds: bool, env: &mut Environment) {
        self.lease_holds = lease_holds;
        if self.closing.is_some() {
            return self.await_close(env);
        }
        if let Err(error) = self.receive_frames(env) {
            self.machine.handle(Event::Broken(format!("{error:?}")), env.clock.instant());
        }
        self.perform_all(env);
        if let Some(opened) = self.receive_handshake(env) {
            self.tell(Event::Opened(opened.map_err(|error| format!("{error:?}"))), env);
        }
        if let Some(snapshot) = self.receive_snapshot(env) {
            self.tell(Event::Snapshot(snapshot), env);
        }
        for event in self.shelves.receive(lease_holds, env) {
            self.machine.handle(Event::Shelf(event), env.clock.instant());
        }
    }

    pub fn window(&self, env: &Environment) -> usize {
        if env.sabotage == Some(Sabotage::NoParking) { usize::MAX } else { self.machine.window() }
    }

    /// Whether it has had an event since it last advanced.
    pub fn needs_advance(&self) -> bool {
        self.was_told
    }

    /// Returns when it must next be woken.
    pub fn advance(&mut self, env: &mut Environment) -> Time {
        self.was_told = false;
        let wake_at = self.machine.advance(env.clock.instant());
        self.perform_all(env);
        env.clock.time_of(wake_at)
    }

    pub fn connections(&self) -> impl Iterator<Item = ConnectionId> {
        let others =
            self.opening.iter().flat_map(Opening::connections).chain(self.shelves.connections());
        self.links.iter().chain(&self.reading).map(|socket| socket.connection).chain(others)
    }

    fn owes_recovery(&self) -> bool {
        self.machine.gauges().recovering || (self.links.is_empty() && self.inherited == Mark::Dirty)
    }

    fn receive_frames(&mut self, env: &mut Environment) -> Result<(), SocketError> {
        for (link, socket) in self.links.iter_mut().enumerate() {
            while let Some(reply) = socket.receive(env)? {
                let Reply::Frame(frame) = reply else { panic!("{reply:?} after SUB") };
                self.machine.handle(Event::Frame(link, frame), env.clock.instant());
            }
        }
        Ok(())
    }

    fn receive_handshake(
        &mut self,
        env: &mut Environment,
    ) -> Option<Result<(ServerLimits, usize), SocketError>> {
        Some(Opening::poll(&mut self.opening, env)?.map(|Opened { socket, limits, reply }| {
            let Reply::Flags(flags) = reply else { panic!("{reply:?} for the flags") };
            self.links.push(socket);
            (
                limits,
                if env.sabotage == Some(Sabotage::NoSpillWatch) { 0 } else { flags.mem_queue_size },
            )
        }))
    }

    fn receive_snapshot(
        &mut self,
        env: &mut Environment,
    ) -> Option<Result<ChannelSnapshot, String>> {
        let answer = self.reading.as_mut()?.receive(env).transpose()?;
        self.reading = None;
        Some(match answer {
            Ok(_) if std::mem::take(&mut self.hides_first_snapshot) => {
                Ok(ChannelSnapshot::default())
            }
            Ok(Reply::Stats(topic)) => {
                Ok(ChannelSnapshot::new(&topic, &self.place.channel, &client_id(self.owner)))
            }
            failure => Err(format!("{failure:?}")),
        })
    }

    fn perform_all(&mut self, env: &mut Environment) {
        self.machine.take_actions().into_iter().for_each(|action| self.perform(action, env));
    }

    fn perform(&mut self, action: Action, env: &mut Environment) {
        let (owner, nsqd) = (self.owner, self.place.nsqd);
        match action {
            Action::Deliver(mut messages) => self.delivered.append(&mut messages),
            Action::Stand(standing) => self.standing = standing,
            Action::Send(link, command) => self.links[link].send(Request::Command(command), env),
            Action::Open => {
                env.totals.spare_links += usize::from(!self.links.is_empty());
                self.opening = Some(Opening::start(owner, self.place.clone(), Request::Flags, env));
            }
            Action::CancelOpen => Opening::cancel(&mut self.opening, env),
            Action::CloseSpare => self.links.pop().expect("there is a spare").hang_up(env),
            Action::Disconnect => {
                self.perform(Action::CancelOpen, env);
                self.links.drain(..).for_each(|socket| socket.hang_up(env));
            }
            Action::ReadSnapshot => {
                let request = Request::Stats { topic: Arc::clone(&self.place.topic) };
                self.reading = Some(Socket::http(owner, nsqd, request, env));
            }
            Action::Shelf(ShelfAction::Delete(_)) if !self.lease_holds => {}
            Action::Shelf(action) => {
                self.has_handed_over =
                    self.has_handed_over.map(|it| it || matches!(action, ShelfAction::Write(..)));
                self.shelves.perform(action, env);
            }
            Action::Close => {
                self.perform(Action::CancelOpen, env);
                self.links.extend(self.shelves.take_readers(env));
                self.links.iter().for_each(|socket| socket.hang_up(env));
                (self.closing, self.reading) = (Some((env.clock.now + CLOSE_TIMEOUT, true)), None);
                env.clock.wake(owner, env.clock.now);
            }
            Action::Report(Observation::Obstacle(_)) => {}
            Action::Report(report) => {
                env.totals.recoveries +=
                    usize::from(matches!(report, Observation::Recovered { .. }));
                match report {
                    Observation::Lost(count) => env.totals.reported_lost += count as usize,
                    Observation::Duplicates(count) => env.totals.dropped_duplicates += count,
                    Observation::NotUnpacked(_) => panic!("only the router publishes to a shard"),
                    _ => {}
                }
                let is_risk = match report {
                    Observation::AtRisk(Risk::Shelf(ShelfFault::Dropped(_))) => {
                        !env.has_nsqd_crashed
                    }
                    _ => matches!(report, Observation::AtRisk(_)),
                };
                env.totals.risks += usize::from(is_risk);
                env.trace(format_args!("{owner:?} on {}: {report:?}", self.place.topic));
            }
        }
    }

    /// Reads each link to its end, which shows that nsqd has acted on every command.
    fn await_close(&mut self, env: &mut Environment) {
        let Some((deadline, quiet)) = &mut self.closing else { return };
        self.links.retain_mut(|socket| {
            loop {
                match socket.receive(env) {
                    Ok(None) => break true,
                    Ok(Some(reply)) => *quiet &= matches!(reply, Reply::Frame(Frame::Response(_))),
                    Err(error) => {
                        *quiet &= error == SocketError::Closed;
                        break false;
                    }
                }
            }
        });
        if self.links.is_empty() || *deadline <= env.clock.now {
            let mark = *self
                .final_mark
                .get_or_insert(self.machine.final_mark(*quiet && self.links.is_empty()));
            env.totals.clean_marks_with_shelves +=
                usize::from(self.has_handed_over.take() == Some(true) && mark == Mark::Clean);
        }
    }
}
