//! Drives the real [`SourceMachine`] and [`ShardMachine`], each with its subscription.

use std::sync::Arc;
use std::time::Duration;

use super::Sabotage;
use super::clock::{Actor, NEVER, Time, Timer};
use super::nsqd::ConnectionId;
use super::producer::{SOURCE_TOPIC, key_of};
use super::publisher::Publisher;
use super::scenario::Scenario;
use super::shelves::ShelfDriver;
use super::subscriber::{ChannelAddress, Subscriber};
use super::world::Environment;
use crate::config::{Config, OnMissingKey};
use crate::key::{Keys, Shard};
use crate::nsq::parking::{Parking, ParkingAction};
use crate::nsq::subscription::machine::Event as SubscriptionEvent;
use crate::nsq::subscription::shelves::{ShelfAction, ShelfEvent};
use crate::nsq::{Budget, Flow, Message, Packing, Packs, Receipt};
use crate::records::pack::Series;
use crate::records::{Epoch, Grant, Mark, Role, ShelfNames};
use crate::stream::dead_letter::Letter;
use crate::stream::key_rule::KeyRule;
use crate::stream::router::machine::{self as router, SourceMachine};
use crate::stream::worker::dispatcher::{KeyHead, Turn};
use crate::stream::worker::machine::{self as worker, ShardMachine, Steering};

pub const DEAD_LETTER_TOPIC: &str = "dead";

pub fn source_place() -> ChannelAddress {
    ChannelAddress { nsqd: 0, topic: SOURCE_TOPIC.into(), channel: "router".into() }
}

pub fn shard_place(shard: Shard, scenario: &Scenario) -> ChannelAddress {
    let nsqd = scenario.homes[shard.index() % scenario.homes.len()];
    ChannelAddress { nsqd, topic: format!("shard.{shard}").into(), channel: "workers".into() }
}

fn place_of(role: Role, scenario: &Scenario) -> ChannelAddress {
    if let Role::Shard(shard) = role { shard_place(shard, scenario) } else { source_place() }
}

/// What a member tells one of its roles.
pub enum Signal {
    Drain(Duration),
    Paused(bool),
}

/// One grant of the router or of a shard.
pub struct RunningRole {
    pub member: usize,
    pub role: Role,
    pub signals: Vec<Signal>,
    timer: Timer,
    input: Input,
    driver: RoleDriver,
}

/// The channel that a role reads, and the dead-letter topic beside it.
struct Input {
    subscriber: Subscriber,
    parked_shelves: ShelfDriver,
    lease_holds: bool,
    dead_letters: Publisher<Letter>,
    /// Whether the role's machine has stopped, and so closed the subscription.
    is_closed: bool,
}

enum RoleDriver {
    Router(Box<Router>),
    Worker(Box<Worker>),
}

struct Router {
    machine: SourceMachine,
    shards: Vec<ChannelAddress>,
    /// One for each nsqd.
    publishers: Vec<Publisher<Message>>,
    packing: Option<Arc<Packing<Message>>>,
}

struct Worker {
    machine: ShardMachine,
    member: usize,
    grant: Grant,
    concurrency: usize,
    /// With when each ends.
    calls: Vec<(Time, KeyHead)>,
}

/// What a role is started with.
pub struct RoleStart<'a> {
    pub actor: Actor,
    pub member: usize,
    pub role: Role,
    pub epoch: Epoch,
    pub inherited: Mark,
    pub budget: &'a Budget,
}

impl RunningRole {
    pub fn new(
        start: RoleStart<'_>,
        scenario: &Scenario,
        config: &Config,
        env: &Environment,
    ) -> Self {
        let RoleStart { actor, member, role, epoch, inherited, budget } = start;
        let rule = KeyRule {
            keys: Keys::Function(Arc::new(key_of)),
            on_missing_key: OnMissingKey::DeadLetter,
        };
        let (place, now) = (place_of(role, scenario), env.clock.instant());
        let parking = Parking::new(place.origin(), 1, budget, config.msg_timeout(), now);
        let packs = if scenario.is_packed { Packs::Expected } else { Packs::Possible };
        let (flow, driver) = if let Role::Shard(shard) = role {
            let (settings, steering) = (&config.handler, Steering::default());
            let machine = ShardMachine::new(
                shard,
                scenario.shards.try_into().unwrap(),
                (rule, packs),
                settings,
                steering,
                parking,
                now,
            );
            let (grant, concurrency) = (Grant { shard, epoch }, scenario.concurrency);
            let worker = Worker { machine, member, grant, concurrency, calls: Vec::new() };
            ((Flow::Handling, packs), RoleDriver::Worker(Box::new(worker)))
        } else {
            let (shards, homes) = (scenario.shards.try_into().unwrap(), scenario.homes.len());
            let router = Router {
                machine: SourceMachine::new(rule, shards, homes, parking),
                shards: Shard::all(scenario.shards).map(|it| shard_place(it, scenario)).collect(),
                publishers: (0..scenario.nsqds()).map(|nsqd| Publisher::new(actor, nsqd)).collect(),
                packing: scenario
                    .is_packed
                    .then(|| Packing::new(Series::new(epoch.0), place.origin(), true)),
            };
            ((Flow::Forwarding, Packs::Never), RoleDriver::Router(Box::new(router)))
        };
        let names = ShelfNames::of_parked(&place.topic, &place.channel);
        let parked_shelves = ShelfDriver::new(actor, &place, names);
        let dead_letters = Publisher::new(actor, place.nsqd);
        let subscriber = Subscriber::new(actor, place, inherited, flow, budget, env);
        Self {
            member,
            role,
            signals: Vec::new(),
            timer: Timer::new(actor),
            input: Input {
                subscriber,
                parked_shelves,
                lease_holds: true,
                dead_letters,
                is_closed: false,
            },
            driver,
        }
    }

    /// Returns the mark for the next holder, once the role has ended.
    pub fn poll(&mut self, lease_holds: bool, env: &mut Environment) -> Option<Mark> {
        let (input, signals) = (&mut self.input, std::mem::take(&mut self.signals));
        input.lease_holds = lease_holds;
        input.subscriber.receive(lease_holds, env);
        let mut wake_at = input.subscriber.advance(env);
        wake_at = wake_at.min(match &mut self.driver {
            RoleDriver::Router(router) => router.poll(signals, lease_holds, input, env),
            RoleDriver::Worker(worker) => worker.poll(signals, lease_holds, input, env),
        });
        if lease_holds {
            wake_at = wake_at.min(input.dead_letters.flush(env));
        }
        if input.subscriber.needs_advance() {
            wake_at = wake_at.min(input.subscriber.advance(env));
        }
        let has_more = !input.subscriber.delivered.is_empty();
        self.timer.set(if has_more { env.clock.now } else { wake_at }, &mut env.clock);
        input.subscriber.final_mark.filter(|_| input.is_closed)
    }

    pub fn connections(&self) -> Vec<ConnectionId> {
        let publishers = match &self.driver {
            RoleDriver::Router(router) => &router.publishers[..],
            RoleDriver::Worker(_) => &[],
        };
        let publishers = publishers.iter().filter_map(Publisher::connection);
        let input = self.input.subscriber.connections().chain(self.input.dead_letters.connection());
        input.chain(self.input.parked_shelves.connections()).chain(publishers).collect()
    }
}

impl Input {
    fn close(&mut self, env: &mut Environment) {
        self.is_closed = true;
        self.subscriber.close(env);
        self.parked_shelves.take_readers(env).iter().for_each(|socket| socket.hang_up(env));
    }

    fn shelf_events(&mut self, env: &mut Environment) -> Vec<ShelfEvent> {
        let is_heard = self.lease_holds && !self.is_closed;
        if is_heard { self.parked_shelves.receive(true, env) } else { Vec::new() }
    }

    fn park(&mut self, action: ParkingAction, env: &mut Environment) {
        match action {
            ParkingAction::Shelf(ShelfAction::Delete(_)) if !self.lease_holds => {}
            ParkingAction::Shelf(action) => self.parked_shelves.perform(action, env),
            ParkingAction::Finish(ids) => self.subscriber.tell(SubscriptionEvent::Finish(ids), env),
            ParkingAction::Obstacle(_) => {}
            ParkingAction::Fault(_) => env.totals.risks += usize::from(!env.has_nsqd_crashed),
        }
    }

    fn dead_letter(&mut self, letters: Vec<Letter>) {
        self.dead_letters.publish(&DEAD_LETTER_TOPIC.into(), letters, None);
    }

    fn confirmed_letters(
        &mut self,
        env: &mut Environment,
    ) -> impl Iterator<Item = Vec<Letter>> + use<> {
        let receipts = self.dead_letters.receipts(env).into_iter();
        receipts.map(|(Receipt::Confirmed(letters) | Receipt::TooLarge(letters))| letters)
    }
}

impl Router {
    fn poll(
        &mut self,
        signals: Vec<Signal>,
        lease_holds: bool,
        input: &mut Input,
        env: &mut Environment,
    ) -> Time {
        use router::Event;
        let (machine, now) = (&mut self.machine, env.clock.instant());
        if !lease_holds {
            machine.handle(Event::Stop, now);
        }
        for signal in signals {
            if let Signal::Drain(timeout) = signal {
                machine.handle(Event::Drain { deadline: now + timeout }, now);
            }
        }
        for publisher in &mut self.publishers {
            let receipts = publisher.receipts(env);
            if !receipts.is_empty() && env.sabotage != Some(Sabotage::FinishBeforeConfirm) {
                machine.handle(Event::Receipts(receipts), now);
            }
        }
        input
            .confirmed_letters(env)
            .for_each(|it| machine.handle(Event::LettersConfirmed(it), now));
        machine.handle(Event::Window(input.subscriber.window(env)), now);
        if !input.subscriber.delivered.is_empty() {
            machine.handle(Event::Delivered(std::mem::take(&mut input.subscriber.delivered)), now);
        }
        if input.subscriber.final_mark.is_some() {
            machine.handle(Event::Drained, now);
        }
        input.shelf_events(env).into_iter().for_each(|it| machine.handle(Event::Shelf(it), now));
        let mut wake_at = machine.advance(now).map_or(NEVER, |at| env.clock.time_of(at));
        self.machine.take_actions().into_iter().for_each(|it| self.perform(it, input, env));
        for publisher in self.publishers.iter_mut().filter(|_| lease_holds) {
            wake_at = wake_at.min(publisher.flush(env));
        }
        wake_at
    }

    fn perform(&mut self, action: router::Action, input: &mut Input, env: &mut Environment) {
        use router::{Action, Event};
        match action {
            Action::Publish(shard, batch) => {
                if env.sabotage == Some(Sabotage::FinishBeforeConfirm) {
                    let receipts = vec![Receipt::Confirmed(batch.clone())];
                    self.machine.handle(Event::Receipts(receipts), env.clock.instant());
                }
                let ChannelAddress { nsqd, topic, .. } = &self.shards[shard.index()];
                self.publishers[*nsqd].publish(topic, batch, self.packing.clone());
            }
            Action::DeadLetter(letters) => input.dead_letter(letters),
            Action::Finish(ids) => input.subscriber.tell(SubscriptionEvent::Finish(ids), env),
            Action::ReportDrainTimeout => env.totals.drain_timeouts += 1,
            Action::Sample(..) | Action::CountKeyless(_) => {}
            Action::Parking(action) => {
                env.totals.parked_for_homes += shelved_by(&action);
                input.park(action, env);
            }
            Action::DrainSubscription => input.subscriber.tell(SubscriptionEvent::Drain, env),
            Action::CloseSubscription => input.close(env),
        }
    }
}

impl Worker {
    fn poll(
        &mut self,
        signals: Vec<Signal>,
        lease_holds: bool,
        input: &mut Input,
        env: &mut Environment,
    ) -> Time {
        use worker::Event;
        let (machine, now) = (&mut self.machine, env.clock.instant());
        if !lease_holds {
            machine.handle(Event::LeaseLost, now);
            self.calls.clear();
        }
        for signal in signals {
            let event = match signal {
                Signal::Drain(timeout) => Event::Drain { deadline: now + timeout },
                Signal::Paused(is_paused) => {
                    Event::Steered(Steering { is_paused, is_resharding: false })
                }
            };
            machine.handle(event, now);
        }
        input
            .confirmed_letters(env)
            .for_each(|it| machine.handle(Event::LettersConfirmed(it), now));
        machine.handle(Event::Window(input.subscriber.window(env)), now);
        if !input.subscriber.delivered.is_empty() {
            machine.handle(Event::Delivered(std::mem::take(&mut input.subscriber.delivered)), now);
        }
        if input.subscriber.final_mark.is_some() {
            machine.handle(Event::Drained, now);
        }
        input.shelf_events(env).into_iter().for_each(|it| machine.handle(Event::Shelf(it), now));
        let time = env.clock.now;
        for (_, head) in self.calls.extract_if(.., |(ends_at, _)| *ends_at <= time) {
            let answer = env.handler.end(self.grant, &head.message, time, &mut env.rng);
            machine.handle(Event::Answered(head, answer), now);
        }
        let wake_at = env.clock.time_of(machine.advance(now));
        self.machine.take_actions().into_iter().for_each(|it| self.perform(it, input, env));
        while self.calls.len() < self.concurrency
            && let Some(head) =
                [Turn::Retry, Turn::First].into_iter().find_map(|it| self.machine.start_call(it))
        {
            let ends_at =
                env.handler.start(self.member, self.grant, &head.message, time, &mut env.rng);
            self.calls.push((ends_at, head));
        }
        self.calls.iter().map(|(ends_at, _)| *ends_at).fold(wake_at, Time::min)
    }

    fn perform(&mut self, action: worker::Action, input: &mut Input, env: &mut Environment) {
        use worker::Action;
        match action {
            Action::DeadLetter(letters) => input.dead_letter(letters),
            Action::Finish(ids) => input.subscriber.tell(SubscriptionEvent::Finish(ids), env),
            Action::ShowWaiting(_) | Action::CountKeyless(_) | Action::Peeked(..) => {}
            Action::CountMisplaced(_) => panic!("a message was routed to the wrong shard"),
            Action::Parking(action) => {
                env.totals.parked_for_keys += shelved_by(&action);
                input.park(action, env);
            }
            Action::DrainSubscription => input.subscriber.tell(SubscriptionEvent::Drain, env),
            Action::ReportDrainTimeout => env.totals.drain_timeouts += 1,
            Action::CloseSubscription => {
                self.calls.clear();
                input.close(env);
            }
        }
    }
}

fn shelved_by(action: &ParkingAction) -> usize {
    if let ParkingAction::Finish(ids) = action { ids.len() } else { 0 }
}
