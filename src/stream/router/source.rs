//! Routes one source topic on one nsqd.

use std::pin::pin;

use tokio::sync::mpsc::{UnboundedSender, unbounded_channel};

use super::Homes;
use crate::key::shard_of;
use crate::nsq::{Channel, Message, MessageId, Receipt, Subscription};
use crate::records::Mark;
use crate::stream::context::RoleContext;
use crate::stream::dead_letter::{DeadLetters, Letter, Reason};
use crate::telemetry::{Hop, NoticeKind, observe_ages};

/// For the busiest keys.
const SAMPLES_PER_BATCH: usize = 4;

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
        tokio::select! {
            () = context.drain.cancelled() => return inherited,
            () = context.nsq.fence.lapsed() => return inherited,
        }
    }
    tracing::info!("{subject}: routing");
    let mut subscription =
        Subscription::start(&context.nsq, channel.clone(), inherited, Hop::Router, &subject);
    let (receipts, mut inbox) = unbounded_channel();
    let mut source = Source {
        context,
        homes,
        dead_letters: DeadLetters::new(context, &channel.nsqd, &subject),
        by_shard: vec![Vec::new(); homes.topics.len()],
        receipts,
    };
    let mut lapsed = pin!(context.nsq.fence.lapsed());
    let mut expired = pin!(context.drain_expired());
    let mut drain = pin!(context.drain.cancelled());
    let (mut draining, mut received) = (false, Vec::new());
    loop {
        // Only what nsqd has confirmed is finished: a crash repeats a message instead of losing it.
        let finished = tokio::select! {
            biased;
            () = &mut lapsed => break,
            () = &mut expired => break,
            () = &mut drain, if !draining => {
                draining = true;
                subscription.drain();
                continue;
            }
            _ = inbox.recv_many(&mut received, usize::MAX) => source.settle(received.drain(..)),
            letters = source.dead_letters.confirmed() => letters.iter().map(|it| it.message.id).collect(),
            messages = subscription.next() => match messages {
                Some(messages) => source.route(messages),
                None => break,
            },
        };
        subscription.finish(finished);
    }
    subscription.close().await
}

struct Source<'a> {
    context: &'a RoleContext,
    homes: &'a Homes,
    dead_letters: DeadLetters,
    by_shard: Vec<Vec<Message>>,
    receipts: UnboundedSender<Receipt<Message>>,
}

impl Source<'_> {
    /// Publishes one batch per shard. Returns the messages that are skipped.
    fn route(&mut self, messages: Vec<Message>) -> Vec<MessageId> {
        let RoleContext { layout, keys, nsq, .. } = self.context;
        let (mut touched, mut skipped, mut letters) = (Vec::new(), Vec::new(), Vec::new());
        let likely_batch = 1 + messages.len() / self.by_shard.len() * 5 / 4;
        let stride = messages.len().div_ceil(SAMPLES_PER_BATCH).max(1);
        let mut next_sample = fastrand::usize(..stride);
        for (index, message) in messages.into_iter().enumerate() {
            let is_sampled = index == next_sample;
            next_sample += usize::from(is_sampled) * stride;
            match keys.extract(&message.body) {
                Ok(key) => {
                    if is_sampled {
                        nsq.telemetry.key_sampler.count(&key, stride);
                    }
                    let shard = shard_of(&key, layout.shard_count);
                    let batch = &mut self.by_shard[shard.index()];
                    if batch.is_empty() {
                        touched.push(shard);
                        batch.reserve(likely_batch);
                    }
                    batch.push(message);
                }
                Err(why) if self.context.skips(why) => skipped.push(message.id),
                Err(why) => letters.push(Letter { message, key: None, reason: Reason::NoKey(why) }),
            }
        }
        for shard in touched {
            let batch = std::mem::take(&mut self.by_shard[shard.index()]);
            let publisher = &self.homes.publishers[layout.home_index(shard)];
            publisher.publish(&self.homes.topics[shard.index()], batch, &self.receipts);
        }
        self.dead_letters.send(letters);
        skipped
    }

    /// Returns the messages that have reached their shard.
    fn settle(&self, receipts: impl Iterator<Item = Receipt<Message>>) -> Vec<MessageId> {
        let metrics = &self.context.nsq.telemetry.metrics;
        let mut routed = Vec::new();
        for receipt in receipts {
            match receipt {
                Receipt::Confirmed(messages) => {
                    observe_ages(&metrics.route_latency, messages.iter().map(|it| it.timestamp));
                    routed.extend(messages.iter().map(|it| it.id));
                }
                Receipt::TooLarge(messages) => {
                    let letter = |message| Letter { message, key: None, reason: Reason::TooLarge };
                    self.dead_letters.send(messages.into_iter().map(letter).collect());
                }
            }
        }
        metrics.routed.inc_by(routed.len() as u64);
        routed
    }
}
