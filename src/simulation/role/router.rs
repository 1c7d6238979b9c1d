//! Drives the real [`SourceMachine`] of each source, and the real [`TimeOrder`] if there are several.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use super::input::{Input, shelved_by};
use super::{RoleStart, SOURCE_CHANNEL, Signal, key_rule, shard_place};
use crate::key::Shard;
use crate::nsq::stats::by_name;
use crate::nsq::subscription::machine::Event as SubscriptionEvent;
use crate::nsq::{Channel, Flow, Message, Packing, Packs, Receipt};
use crate::records::pack::{Origin, Series};
use crate::simulation::Sabotage;
use crate::simulation::clock::{Actor, NEVER, Time};
use crate::simulation::nsqd::{ConnectionId, Reply, Request};
use crate::simulation::publisher::Publisher;
use crate::simulation::scenario::Scenario;
use crate::simulation::socket::Socket;
use crate::simulation::subscriber::ChannelAddress;
use crate::simulation::world::Environment;
use crate::stream::router::machine::{Action, Event, SourceMachine};
use crate::stream::router::time_order::machine::{self as order, ServerId, SourceId, TimeOrder};

pub struct Router {
    actor: Actor,
    /// In the order of the role's inputs.
    sources: Vec<SourceMachine>,
    order: Option<Order>,
    shards: Vec<ChannelAddress>,
    /// One for each nsqd.
    publishers: Vec<Publisher<Message>>,
    packing: Option<Arc<Packing<Message>>>,
}

struct Order {
    machine: TimeOrder,
    ids: Vec<SourceId>,
    readings: Vec<(ServerId, Socket)>,
}

impl Router {
    pub fn new(
        start: &RoleStart<'_>,
        scenario: &Scenario,
        env: &Environment,
    ) -> (Self, Vec<Input>) {
        let (places, actor) = (scenario.source_places(), start.actor);
        let (shards, homes) = (scenario.shards.try_into().unwrap(), scenario.homes.len());
        let source = |place: &ChannelAddress| {
            let (input, parking) =
                Input::new(start, place.clone(), (Flow::Forwarding, Packs::Never), env);
            (SourceMachine::new(key_rule(), shards, homes, parking), input)
        };
        let (sources, inputs) = places.iter().map(source).unzip();
        let order = (places.len() > 1).then(|| Order::new(&places, scenario, env));
        let origin = if order.is_some() { Origin::default() } else { places[0].origin() };
        let packing = || Packing::new(Series::new(start.epoch.0), origin, order.is_none());
        let router = Self {
            actor,
            sources,
            shards: Shard::all(scenario.shards).map(|it| shard_place(it, scenario)).collect(),
            publishers: (0..scenario.nsqds()).map(|nsqd| Publisher::new(actor, nsqd)).collect(),
            packing: scenario.is_packed.then(packing),
            order,
        };
        (router, inputs)
    }

    pub fn connections(&self) -> impl Iterator<Item = ConnectionId> {
        let readings = self.order.iter().flat_map(|order| &order.readings);
        let publishers = self.publishers.iter().filter_map(Publisher::connection);
        publishers.chain(readings.map(|(_, socket)| socket.connection))
    }

    pub fn poll(
        &mut self,
        signals: Vec<Signal>,
        lease_holds: bool,
        inputs: &mut [Input],
        env: &mut Environment,
    ) -> Time {
        let now = env.clock.instant();
        for (index, machine) in self.sources.iter_mut().enumerate() {
            if !lease_holds {
                machine.handle(Event::Stop, now);
            }
            for signal in &signals {
                let Signal::Drain(timeout) = *signal else { continue };
                let withheld = self.order.as_mut().and_then(|it| it.machine.close(it.ids[index]));
                withheld.into_iter().for_each(|it| machine.handle(Event::Withheld(it), now));
                machine.handle(Event::Drain { deadline: now + timeout }, now);
            }
        }
        let receipts = Vec::from_iter(self.publishers.iter_mut().flat_map(|it| it.receipts(env)));
        if env.sabotage != Some(Sabotage::FinishBeforeConfirm) {
            receipts.into_iter().for_each(|receipt| self.confirm(receipt, env));
        }
        self.order.iter_mut().for_each(|order| order.receive_readings(env));
        let mut wake_at = self.advance_order(inputs, env);
        for index in 0..inputs.len() {
            wake_at = wake_at.min(self.poll_source(index, &mut inputs[index], env));
            wake_at = wake_at.min(self.advance_order(inputs, env));
        }
        for publisher in self.publishers.iter_mut().filter(|_| lease_holds) {
            wake_at = wake_at.min(publisher.flush(env));
        }
        wake_at
    }

    fn confirm(&mut self, receipt: Receipt<Message>, env: &Environment) {
        match &mut self.order {
            Some(order) => {
                order.machine.handle(order::Event::Receipt(receipt), env.clock.instant())
            }
            None => self.sources[0].handle(Event::Receipts(vec![receipt]), env.clock.instant()),
        }
    }

    fn poll_source(&mut self, index: usize, input: &mut Input, env: &mut Environment) -> Time {
        let (machine, now) = (&mut self.sources[index], env.clock.instant());
        if let Some(order) = &self.order {
            machine.handle(Event::Waiting(order.machine.waiting(order.ids[index])), now);
        }
        input
            .confirmed_letters(env)
            .for_each(|it| machine.handle(Event::LettersConfirmed(it), now));
        machine.handle(Event::Window(input.subscriber.window(env)), now);
        let standing = input.subscriber.standing;
        if !input.subscriber.delivered.is_empty() {
            machine.handle(Event::Delivered(std::mem::take(&mut input.subscriber.delivered)), now);
        }
        if input.subscriber.final_mark.is_some() {
            machine.handle(Event::Drained, now);
        }
        input.shelf_events(env).into_iter().for_each(|it| machine.handle(Event::Shelf(it), now));
        let wake_at = machine.advance(now).map_or(NEVER, |at| env.clock.time_of(at));
        let mut batches = Vec::new();
        for action in machine.take_actions() {
            batches.extend(perform(action, input, env));
        }
        match &mut self.order {
            Some(order) => {
                let offer = order::Offer { batches, standing, progress: machine.progress() };
                order.machine.handle(order::Event::Offer(order.ids[index], offer), now);
            }
            None => batches.into_iter().for_each(|(shard, batch)| self.publish(shard, batch, env)),
        }
        wake_at
    }

    fn advance_order(&mut self, inputs: &mut [Input], env: &mut Environment) -> Time {
        let (Some(order), now) = (&mut self.order, env.clock.instant()) else { return NEVER };
        let wake_at = order.machine.advance(now).map_or(NEVER, |at| env.clock.time_of(at));
        let mut batches = Vec::new();
        for action in order.machine.take_actions() {
            let index_of = |id| order.ids.iter().position(|&it| it == id);
            match action {
                order::Action::Publish(shard, batch) => batches.push((shard, batch)),
                order::Action::Receipt(id, receipt) => {
                    self.sources[index_of(id).unwrap()].handle(Event::Receipts(vec![receipt]), now)
                }
                order::Action::Read(id, nsqd, _) => {
                    let request = Request::TopicsWith { channel: SOURCE_CHANNEL.into() };
                    let socket = Socket::http(self.actor, nsqd.http.port.into(), request, env);
                    order.readings.push((id, socket));
                }
                order::Action::Locate(id) => {
                    if let Some(index) = index_of(id) {
                        inputs[index].subscriber.tell(SubscriptionEvent::Locate, env);
                    }
                }
                order::Action::CountLate(count) => env.totals.counted_late += count,
                order::Action::CountUnproved(_) => {}
                order::Action::Report(report) => {
                    let name = |it: &Channel| format!("{}{}", it.topic, it.nsqd);
                    let awaited =
                        Vec::from_iter(report.awaited.iter().map(|(why, it)| (why, name(it))));
                    let passed_over = Vec::from_iter(report.passed_over.iter().map(name));
                    env.trace(format_args!("awaiting {awaited:?}, passing over {passed_over:?}"));
                    env.totals.passed_over += report.passed_over.len();
                }
                other => panic!("{other:?}, though every source is known from the start"),
            }
        }
        for (machine, &id) in self.sources.iter_mut().zip(&order.ids) {
            machine.handle(Event::Waiting(order.machine.waiting(id)), now);
        }
        env.totals.interleaved += batches.iter().map(|(_, batch)| batch.len()).sum::<usize>();
        batches.into_iter().for_each(|(shard, batch)| self.publish(shard, batch, env));
        wake_at
    }

    fn publish(&mut self, shard: Shard, batch: Vec<Message>, env: &Environment) {
        if env.sabotage == Some(Sabotage::FinishBeforeConfirm) {
            self.confirm(Receipt::Confirmed(batch.clone()), env);
        }
        let ChannelAddress { nsqd, topic, .. } = &self.shards[shard.index()];
        self.publishers[*nsqd].publish(topic, batch, self.packing.clone());
    }
}

impl Order {
    fn new(places: &[ChannelAddress], scenario: &Scenario, env: &Environment) -> Self {
        let (now, homes) =
            (env.clock.instant(), scenario.homes.len().min(scenario.shards as usize));
        let topics = BTreeSet::from_iter(places.iter().map(|it| it.topic.to_string()));
        let names = (Vec::from_iter(topics), SOURCE_CHANNEL.to_owned());
        let mut machine =
            TimeOrder::new(names, homes, Duration::from_nanos(scenario.max_wait), now);
        let ids =
            Vec::from_iter(places.iter().filter_map(|it| machine.add(&it.as_channel(), None, now)));
        for &id in &ids {
            machine.handle(order::Event::Subscribed(id, SOURCE_CHANNEL.to_owned()), now);
        }
        machine.handle(order::Event::Searching(false), now);
        Self { machine, ids, readings: Vec::new() }
    }

    fn receive_readings(&mut self, env: &mut Environment) {
        self.readings.retain_mut(|(id, socket)| {
            let mut topics = match socket.receive(env) {
                Ok(None) => return true,
                Ok(Some(Reply::Topics(topics))) => Some(topics),
                _ => None,
            };
            if env.sabotage == Some(Sabotage::NoProofOfEmptiness) {
                for topic in topics.iter_mut().flatten() {
                    (topic.message_count, topic.depth, topic.backend_depth) = (0, 0, 0);
                    topic.channels.clear();
                }
            }
            let topics = topics.map(|it| by_name(it).into());
            self.machine.handle(order::Event::Reading(*id, topics), env.clock.instant());
            false
        });
    }
}

/// Returns what is to be published.
fn perform(
    action: Action,
    input: &mut Input,
    env: &mut Environment,
) -> Option<(Shard, Vec<Message>)> {
    match action {
        Action::Publish(shard, batch) => return Some((shard, batch)),
        Action::DeadLetter(letters) => input.dead_letter(letters),
        Action::Finish(ids) => input.subscriber.tell(SubscriptionEvent::Finish(ids), env),
        Action::ReportDrainTimeout => env.totals.drain_timeouts += 1,
        Action::Sample(..) | Action::CountKeyless(_) => {}
        Action::Parking(action) => {
            env.totals.parked_for_homes += shelved_by(&action);
            input.park(action, env);
        }
        Action::DrainSubscription => input.subscriber.tell(SubscriptionEvent::Drain, env),
        Action::GiveBack(count) => {
            env.totals.given_back += 1;
            input.subscriber.tell(SubscriptionEvent::GiveBack(count), env);
        }
        Action::CloseSubscription => input.close(env),
    }
    None
}
