//! Drives the real [`SourceMachine`] and [`ShardMachine`], each with its subscription.

use std::sync::Arc;
use std::time::Duration;

use super::Sabotage;
use super::clock::{Actor, NEVER, Time, Timer};
use super::nsqd::ConnectionId;
use super::producer::{SOURCE_TOPIC, key_of};
use super::publisher::Publisher;
use super::scenario::Scenario;
use super::subscriber::{ChannelAddress, Subscriber};
use super::world::Environment;
use crate::config::{Config, OnMissingKey};
use crate::key::{Keys, Shard};
use crate::nsq::subscription::machine::Event as SubscriptionEvent;
use crate::nsq::{Budget, Flow, Message, Receipt};
use crate::records::{Epoch, Grant, Mark, Role};
use crate::stream::dead_letter::Letter;
use crate::stream::key_rule::KeyRule;
use crate::stream::router::machine::{self as router, SourceMachine};
use crate::stream::worker::dispatcher::KeyHead;
use crate::stream::worker::machine::{self as worker, ShardMachine};

pub const DEAD_LETTER_TOPIC: &str = "dead";

pub fn source_place() -> ChannelAddress {
    ChannelAddress { nsqd: 0, topic: SOURCE_TOPIC.into(), channel: "router".into() }
}

pub fn shard_place(shard: Shard, scenario: &Scenario) -> ChannelAddress {
    let nsqd = scenario.homes[shard.index() % scenario.homes.len()];
    ChannelAddress { nsqd, topic: format!("shard.{shard}").into(), channel: "workers".into() }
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
    dead_letters: Publisher<Letter>,
    /// Whether the role's machine has stopped, and so closed the subscription.
    is_closed: bool,
}

enum RoleDriver {
    Router(Router),
    Worker(Box<Worker>),
}

struct Router {
    machine: SourceMachine,
    shards: Vec<ChannelAddress>,
    /// One for each nsqd.
    publishers: Vec<Publisher<Message>>,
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
        let (place, flow, driver) = if let Role::Shard(shard) = role {
            let machine =
                ShardMachine::new(shard, rule, &config.handler, false, env.clock.instant());
            let (grant, concurrency) = (Grant { shard, epoch }, scenario.concurrency);
            let worker = Worker { machine, member, grant, concurrency, calls: Vec::new() };
            (shard_place(shard, scenario), Flow::Handling, RoleDriver::Worker(Box::new(worker)))
        } else {
            let router = Router {
                machine: SourceMachine::new(rule, scenario.shards.try_into().unwrap()),
                shards: Shard::all(scenario.shards).map(|it| shard_place(it, scenario)).collect(),
                publishers: (0..scenario.nsqds()).map(|nsqd| Publisher::new(actor, nsqd)).collect(),
            };
            (source_place(), Flow::Forwarding, RoleDriver::Router(router))
        };
        let dead_letters = Publisher::new(actor, place.nsqd);
        let subscriber = Subscriber::new(actor, place, inherited, flow, budget, env);
        Self {
            member,
            role,
            signals: Vec::new(),
            timer: Timer::new(actor),
            input: Input { subscriber, dead_letters, is_closed: false },
            driver,
        }
    }

    /// Returns the mark for the next holder, once the role has ended.
    pub fn poll(&mut self, lease_holds: bool, env: &mut Environment) -> Option<Mark> {
        let (input, signals) = (&mut self.input, std::mem::take(&mut self.signals));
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
        input.chain(publishers).collect()
    }
}

impl Input {
    fn close(&mut self, env: &mut Environment) {
        self.is_closed = true;
        self.subscriber.close(env);
    }

    fn dead_letter(&mut self, letters: Vec<Letter>) {
        self.dead_letters.publish(&DEAD_LETTER_TOPIC.into(), letters);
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
            machine.handle(Event::Stop);
        }
        for signal in signals {
            if let Signal::Drain(timeout) = signal {
                machine.handle(Event::Drain { deadline: now + timeout });
            }
        }
        for publisher in &mut self.publishers {
            let receipts = publisher.receipts(env);
            if !receipts.is_empty() && env.sabotage != Some(Sabotage::FinishBeforeConfirm) {
                machine.handle(Event::Receipts(receipts));
            }
        }
        input.confirmed_letters(env).for_each(|it| machine.handle(Event::LettersConfirmed(it)));
        if !input.subscriber.delivered.is_empty() {
            machine.handle(Event::Delivered(std::mem::take(&mut input.subscriber.delivered)));
        }
        if input.subscriber.final_mark.is_some() {
            machine.handle(Event::Stop);
        }
        let mut wake_at = machine.advance(now).map_or(NEVER, |at| env.clock.time_of(at));
        while let actions = self.machine.take_actions()
            && !actions.is_empty()
        {
            actions.into_iter().for_each(|action| self.perform(action, input, env));
        }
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
                    self.machine.handle(Event::Receipts(vec![Receipt::Confirmed(batch.clone())]));
                }
                let ChannelAddress { nsqd, topic, .. } = &self.shards[shard.index()];
                self.publishers[*nsqd].publish(topic, batch);
            }
            Action::DeadLetter(letters) => input.dead_letter(letters),
            Action::Finish(ids) | Action::Drop(ids) => {
                input.subscriber.tell(SubscriptionEvent::Finish(ids), env)
            }
            Action::Sample(..) => {}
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
                Signal::Paused(paused) => Event::Paused(paused),
            };
            machine.handle(event, now);
        }
        input
            .confirmed_letters(env)
            .for_each(|it| machine.handle(Event::LettersConfirmed(it), now));
        if !input.subscriber.delivered.is_empty() {
            machine.handle(Event::Delivered(std::mem::take(&mut input.subscriber.delivered)), now);
        }
        if input.subscriber.final_mark.is_some() {
            machine.handle(Event::Drained, now);
        }
        let time = env.clock.now;
        for (_, head) in self.calls.extract_if(.., |(ends_at, _)| *ends_at <= time) {
            let answer = env.handler.end(self.grant, &head.message, time, &mut env.rng);
            machine.handle(Event::Answered(head, answer), now);
        }
        let wake_at = env.clock.time_of(machine.advance(now));
        self.machine.take_actions().into_iter().for_each(|it| self.perform(it, input, env));
        while self.calls.len() < self.concurrency
            && let Some(head) = self.machine.start_call()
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
            Action::Finish(ids) | Action::Drop(ids) => {
                input.subscriber.tell(SubscriptionEvent::Finish(ids), env)
            }
            Action::ShowStuck(_) => {}
            Action::DrainSubscription => input.subscriber.tell(SubscriptionEvent::Drain, env),
            Action::ReportDrainTimeout => env.totals.drain_timeouts += 1,
            Action::CloseSubscription => {
                self.calls.clear();
                input.close(env);
            }
        }
    }
}
