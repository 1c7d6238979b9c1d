//! Routes one source topic on one nsqd, as its machine says.

use std::pin::pin;

use tokio::sync::mpsc::unbounded_channel;
use tokio::time::{Instant, sleep_until};

use super::Homes;
use super::machine::{Action, Event, SourceMachine};
use crate::nsq::{Channel, Message, Receipt};
use crate::records::Mark;
use crate::stream::context::RoleContext;
use crate::stream::dead_letter::DeadLetters;
use crate::sys::slot::completion;
use crate::telemetry::{Hop, Metrics, NoticeKind, observe_ages};

pub(super) async fn run(
    context: &RoleContext,
    channel: &Channel,
    inherited: Mark,
    homes: &Homes,
) -> Mark {
    let (layout, telemetry) = (&context.layout, &context.nsq.telemetry);
    let subject = format!("source {} on {}", channel.topic, channel.nsqd);
    let (mut lapsed, mut drain) =
        (pin!(context.nsq.fence.lapsed()), pin!(context.drain_deadline()));
    if layout.writes_to(&channel.topic) {
        let notice = telemetry.notices.slot(NoticeKind::Config, subject);
        notice.warn("not read, since the stored layout makes it a shard or dead-letter topic");
        tokio::select! {
            _ = drain => return inherited,
            () = lapsed => return inherited,
        }
    }
    tracing::info!("{subject}: routing");
    let mut machine = SourceMachine::new(context.key_rule.clone(), layout.shard_count);
    let mut subscription = context.subscribe(Hop::Router, channel.clone(), inherited, &subject);
    let mut dead_letters = DeadLetters::new(context, &channel.nsqd, &subject);
    let ((reply_to, mut inbox), mut receipts) = (unbounded_channel(), Vec::new());
    let mut alarm = None;
    loop {
        tokio::select! {
            biased;
            () = &mut lapsed => machine.handle(Event::Stop),
            deadline = &mut drain => machine.handle(Event::Drain { deadline }),
            () = completion(&mut alarm) => {}
            _ = inbox.recv_many(&mut receipts, usize::MAX) => {
                count_routed(&telemetry.metrics, &receipts);
                machine.handle(Event::Receipts(std::mem::take(&mut receipts)));
            }
            letters = dead_letters.confirmed() => machine.handle(Event::LettersConfirmed(letters)),
            messages = subscription.next() => {
                machine.handle(messages.map_or(Event::Stop, Event::Delivered));
            }
        }
        alarm = machine.advance(Instant::now()).map(|at| Box::pin(sleep_until(at)));
        for action in machine.take_actions() {
            match action {
                Action::Publish(shard, batch) => {
                    let publisher = &homes.publishers[layout.home_index(shard)];
                    publisher.publish(&homes.topics[shard.index()], batch, &reply_to);
                }
                Action::DeadLetter(letters) => dead_letters.send(letters),
                Action::Finish(ids) => subscription.finish(ids),
                Action::Drop(ids) => {
                    telemetry.metrics.skipped.inc_by(ids.len() as u64);
                    subscription.finish(ids);
                }
                Action::Sample(key, weight) => telemetry.key_sampler.count(&key, weight),
                Action::DrainSubscription => subscription.drain(),
                Action::CloseSubscription => return subscription.close().await,
            }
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
