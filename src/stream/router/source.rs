//! Routes one source topic on one nsqd, or what an earlier layout has left parked, as its machine
//! says.

use std::future::pending;
use std::ops::ControlFlow;
use std::pin::pin;

use futures_util::FutureExt;
use tokio::sync::mpsc::UnboundedReceiver;
use tokio::time::{Instant, sleep_until};

use super::homes::{Homes, Sender};
use super::keyless::KeylessWatch;
use super::machine::{Action, Event, SourceMachine};
use super::parked_homes::ParkedHomes;
use super::split_keys::SplitKeyWatch;
use super::time_order::Inlet;
use super::time_order::machine::Offer;
use crate::nsq::parking::ParkingDriver;
use crate::nsq::{Channel, Message, Receipt, Subscription};
use crate::records::Mark;
use crate::stream::context::RoleContext;
use crate::stream::dead_letter::DeadLetters;
use crate::stream::key_rule::KeyRule;
use crate::telemetry::{Metrics, NoticeKind, observe_ages};

/// No layout has it, so the shelves of any count as holding every lane.
const NO_GENERATION: u64 = 0;

/// How a source's messages stand to those of the others.
pub(super) enum Order {
    ByTime(Inlet),
    /// They go their own way, so a key that other sources have too loses its order.
    Own(SplitKeyWatch),
    /// As for redriven letters, which are late in any case.
    None,
}

enum Input<'a> {
    Channel(&'a mut Subscription),
    /// Only what is parked, until none is left.
    Parked,
}

struct Driver<'a> {
    context: &'a RoleContext,
    homes: &'a Homes,
    machine: SourceMachine,
    sender: Sender,
    inbox: UnboundedReceiver<Receipt<Message>>,
    inlet: Option<Inlet>,
    split_keys: Option<SplitKeyWatch>,
    keyless: Option<KeylessWatch>,
    parking: ParkingDriver,
    parked_homes: ParkedHomes,
    dead_letters: DeadLetters,
    subject: String,
}

pub(super) async fn run(
    context: &RoleContext,
    channel: &Channel,
    inherited: Mark,
    homes: &Homes,
    order: Order,
    keyless: Option<KeylessWatch>,
) -> Mark {
    let subject = format!("source {} on {}", channel.topic, channel.nsqd);
    if context.layout.writes_to(&channel.topic) {
        let notice = context.nsq.telemetry.notices.slot(NoticeKind::Config, subject);
        notice.warn("not read, since the stored layout makes it a shard or dead-letter topic");
        return context.until_ended(pending()).await.unwrap_or(inherited);
    }
    tracing::info!("{subject}: routing");
    let mut subscription = context.subscribe_to_source(channel.clone(), inherited, &subject);
    let is_source = !context.is_redrive(channel);
    let mut driver =
        Driver::new(context, homes, channel, context.layout.generation, is_source, &subject);
    driver.keyless = keyless;
    match order {
        Order::ByTime(inlet) => {
            inlet.connect(channel, driver.sender.clone(), subscription.prompter());
            driver.inlet = Some(inlet);
        }
        Order::Own(watch) => driver.split_keys = Some(watch),
        Order::None => {}
    }
    driver.serve(Input::Channel(&mut subscription)).await;
    tokio::join!(subscription.close(), driver.parking.close()).0
}

/// Routes what is parked for `channel`, and returns when none is left or the lease has ended.
pub(super) async fn move_parked(context: &RoleContext, channel: &Channel, homes: &Homes) {
    let subject = format!("the parked messages of {} on {}", channel.topic, channel.nsqd);
    let mut driver = Driver::new(context, homes, channel, NO_GENERATION, false, &subject);
    driver.serve(Input::Parked).await;
    driver.parking.close().await;
}

impl<'a> Driver<'a> {
    /// `is_source` is whether producers publish to `channel`, rather than the cluster itself.
    fn new(
        context: &'a RoleContext,
        homes: &'a Homes,
        channel: &Channel,
        generation: u64,
        is_source: bool,
        subject: &str,
    ) -> Self {
        let layout = &context.layout;
        let (parked, parking) = context.parking(channel, generation, subject);
        let origin = channel.origin();
        let source = (is_source && layout.is_packed()).then(|| origin.clone().into());
        let rule = KeyRule { origin: source.clone(), ..context.key_rule.clone() };
        let (sender, inbox) = homes.sender(origin, is_source);
        Self {
            sender,
            inbox,
            inlet: None,
            split_keys: None,
            keyless: None,
            context,
            homes,
            machine: SourceMachine::new(rule, layout.shard_count, layout.homes.len(), parked),
            parking,
            parked_homes: ParkedHomes::new(context, subject),
            dead_letters: DeadLetters::new(context, &channel.nsqd, source, subject),
            subject: subject.to_owned(),
        }
    }

    async fn serve(&mut self, mut input: Input<'_>) {
        let context = self.context;
        let (mut lapsed, mut drain) =
            (pin!(context.nsq.fence.lapsed()), pin!(context.drain_deadline()));
        let (mut alarm, mut receipts) = (pin!(sleep_until(Instant::now())), Vec::new());
        loop {
            let Self { machine, inbox, inlet, parking, dead_letters, .. } = self;
            let mut shelf_events = Vec::new();
            let event = tokio::select! {
                biased;
                () = &mut lapsed => Some(Event::Stop),
                deadline = &mut drain => {
                    if let Some(counts) = inlet.as_ref().and_then(Inlet::withheld) {
                        machine.handle(Event::Withheld(counts), Instant::now());
                    }
                    Some(Event::Drain { deadline })
                }
                () = &mut alarm => None,
                _ = inbox.recv_many(&mut receipts, usize::MAX) => {
                    input.tell(|_| count_routed(&context.nsq.telemetry.metrics, &receipts));
                    Some(Event::Receipts(std::mem::take(&mut receipts)))
                }
                letters = dead_letters.confirmed() => Some(Event::LettersConfirmed(letters)),
                event = input.next(), if machine.is_routing() => Some(event),
                events = parking.next() => {
                    shelf_events = events;
                    None
                }
            };
            // A busy stream would starve the last branch.
            shelf_events.extend(parking.next().now_or_never().into_iter().flatten());
            let now = Instant::now();
            let waiting = inlet.as_ref().map(|it| Event::Waiting(it.waiting()));
            let shelf_events = shelf_events.into_iter().map(Event::Shelf);
            waiting
                .into_iter()
                .chain(event)
                .chain(shelf_events)
                .for_each(|it| machine.handle(it, now));
            input.tell(|it| machine.handle(Event::Window(it.window()), now));
            if matches!(input, Input::Parked) && machine.has_nothing_parked() {
                machine.handle(Event::Stop, now);
            }
            // A deadline that has moved later only costs one early wake, which is cheaper.
            if let Some(at) =
                machine.advance(now).filter(|&at| at < alarm.deadline() || alarm.is_elapsed())
            {
                alarm.as_mut().reset(at);
            }
            self.keyless.iter().for_each(|watch| watch.count(machine.take_tally()));
            self.parked_homes.show(machine, now);
            if self.perform_all(&input, now).is_break() {
                return;
            }
            if self.machine.has_unrouted() {
                tokio::task::yield_now().await;
            }
        }
    }

    fn perform_all(&mut self, input: &Input<'_>, now: Instant) -> ControlFlow<()> {
        let (telemetry, mut batches) = (&self.context.nsq.telemetry, Vec::new());
        for action in self.machine.take_actions() {
            match action {
                Action::Publish(shard, batch) if self.inlet.is_some() => {
                    batches.push((shard, batch))
                }
                Action::Publish(shard, batch) => self.homes.publish(&self.sender, shard, batch),
                Action::DeadLetter(letters) => self.dead_letters.send(letters),
                Action::Finish(ids) => input.tell(|it| it.finish(ids)),
                Action::CountKeyless(count) => telemetry.metrics.skipped.inc_by(count as u64),
                Action::Sample(key, weight) => {
                    telemetry.key_sampler.count(&key, weight);
                    self.split_keys.iter().for_each(|watch| watch.note(&key));
                }
                Action::Parking(action) => {
                    let shelved = self.parking.perform(action);
                    input.tell(|it| it.finish(shelved));
                }
                Action::DrainSubscription => input.tell(Subscription::drain),
                Action::GiveBack(count) => input.tell(|it| it.give_back(count)),
                Action::ReportDrainTimeout => {
                    tracing::warn!("{}: the drain ran out of time", self.subject)
                }
                Action::CloseSubscription => return ControlFlow::Break(()),
            }
        }
        if let (Some(inlet), Input::Channel(subscription)) = (&self.inlet, input) {
            let (standing, progress) = (subscription.standing(), self.machine.progress());
            let waiting = inlet.offer(Offer { batches, standing, progress });
            self.machine.handle(Event::Waiting(waiting), now);
        }
        ControlFlow::Continue(())
    }
}

impl Input<'_> {
    async fn next(&mut self) -> Event {
        let Self::Channel(subscription) = self else { return pending().await };
        subscription.next().await.map_or(Event::Drained, Event::Delivered)
    }

    fn tell(&self, request: impl FnOnce(&Subscription)) {
        if let Self::Channel(subscription) = self {
            request(subscription);
        }
    }
}

fn count_routed(metrics: &Metrics, receipts: &[Receipt<Message>]) {
    let routed = receipts.iter().flat_map(|receipt| match receipt {
        Receipt::Confirmed(messages) => &messages[..],
        Receipt::TooLarge(_) => &[],
    });
    metrics.routed.inc_by(routed.clone().count() as u64);
    observe_ages(&metrics.route_latency, routed.map(|message| message.timestamp));
}
