//! Routes one source topic on one nsqd, or what an earlier layout has left parked, as its machine
//! says.

use std::future::pending;
use std::pin::pin;
use std::sync::Arc;

use futures_util::FutureExt;
use tokio::sync::mpsc::unbounded_channel;
use tokio::time::{Instant, sleep_until};

use super::Homes;
use super::machine::{Action, Event, SourceMachine};
use super::parked_homes::ParkedHomes;
use crate::nsq::parking::ParkingDriver;
use crate::nsq::{Channel, Message, Packing, Receipt, Subscription};
use crate::records::Mark;
use crate::stream::context::RoleContext;
use crate::stream::dead_letter::DeadLetters;
use crate::telemetry::{Metrics, NoticeKind, observe_ages};

/// No layout has it, so the shelves of any count as holding every lane.
const NO_GENERATION: u64 = 0;

enum Input<'a> {
    Channel(&'a mut Subscription),
    /// Only what is parked, until none is left.
    Parked,
}

struct Driver<'a> {
    context: &'a RoleContext,
    homes: &'a Homes,
    machine: SourceMachine,
    packing: Option<Arc<Packing<Message>>>,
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
        let (layout, rule) = (&context.layout, context.key_rule.clone());
        let (parked, parking) = context.parking(channel, generation, subject);
        let origin = channel.origin();
        let source = (is_source && layout.is_packed()).then(|| origin.clone().into());
        Self {
            packing: layout.is_packed().then(|| Packing::new(homes.series, origin, is_source)),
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
        let Self { context, homes, machine, packing, parking, parked_homes, dead_letters, subject } =
            self;
        let (layout, telemetry) = (&context.layout, &context.nsq.telemetry);
        let (mut lapsed, mut drain) =
            (pin!(context.nsq.fence.lapsed()), pin!(context.drain_deadline()));
        let ((reply_to, mut inbox), mut receipts) = (unbounded_channel(), Vec::new());
        let mut alarm = pin!(sleep_until(Instant::now()));
        loop {
            let mut shelf_events = Vec::new();
            let event = tokio::select! {
                biased;
                () = &mut lapsed => Some(Event::Stop),
                deadline = &mut drain => Some(Event::Drain { deadline }),
                () = &mut alarm => None,
                _ = inbox.recv_many(&mut receipts, usize::MAX) => {
                    input.tell(|_| count_routed(&telemetry.metrics, &receipts));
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
            let events = event.into_iter().chain(shelf_events.into_iter().map(Event::Shelf));
            events.for_each(|event| machine.handle(event, now));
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
            parked_homes.show(machine, now);
            for action in machine.take_actions() {
                match action {
                    Action::Publish(shard, batch) => {
                        homes.published.add(shard, batch.len());
                        let publisher = &homes.publishers[layout.home_index(shard)];
                        let topic = &homes.topics[shard.index()];
                        publisher.publish_as(packing.as_ref(), topic, batch, &reply_to);
                    }
                    Action::DeadLetter(letters) => dead_letters.send(letters),
                    Action::Finish(ids) => input.tell(|it| it.finish(ids)),
                    Action::CountKeyless(count) => telemetry.metrics.skipped.inc_by(count as u64),
                    Action::Sample(key, weight) => telemetry.key_sampler.count(&key, weight),
                    Action::Parking(action) => {
                        let shelved = parking.perform(action);
                        input.tell(|it| it.finish(shelved));
                    }
                    Action::DrainSubscription => input.tell(Subscription::drain),
                    Action::ReportDrainTimeout => {
                        tracing::warn!("{subject}: the drain ran out of time")
                    }
                    Action::CloseSubscription => return,
                }
            }
        }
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
