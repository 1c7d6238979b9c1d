//! The router's way to the shard topics.

use std::collections::BTreeSet;
use std::sync::Arc;

use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};

use super::fill_meter::Published;
use super::halt;
use crate::config::Nsqd;
use crate::key::Shard;
use crate::nsq::{Message, Packing, Publisher, Receipt};
use crate::records::pack::{Origin, Series};
use crate::records::{Epoch, Layout};
use crate::stream::context::RoleContext;

/// One publisher per home. Each shard is written over one connection, which keeps its order.
pub struct Homes {
    layout: Arc<Layout>,
    publishers: Vec<Publisher<Message>>,
    topics: Vec<Arc<str>>,
    /// Of the packs, if the shards are packed.
    series: Series,
    published: Arc<Published>,
}

/// How one caller's batches are packed, and where their receipts go.
#[derive(Clone)]
pub struct Sender {
    packing: Option<Arc<Packing<Message>>>,
    pub reply_to: UnboundedSender<Receipt<Message>>,
}

impl Homes {
    /// Nothing is published to one of `unsearched` until it is known to have no stray backlog.
    pub fn connect(
        context: &RoleContext,
        Epoch(epoch): Epoch,
        published: Arc<Published>,
        unsearched: &BTreeSet<Nsqd>,
    ) -> Self {
        let (client, layout) = (&context.nsq, &context.layout);
        let publisher = |home| match unsearched.contains(home) {
            true => Publisher::start_after(
                halt::search_late(context.clone(), home.clone()),
                client,
                home,
                layout.channels_on(home),
            ),
            false => Publisher::start(client, home, layout.channels_on(home)),
        };
        Self {
            layout: Arc::clone(layout),
            publishers: layout.homes.iter().map(publisher).collect(),
            topics: layout.shards().map(|shard| layout.topic(shard).into()).collect(),
            series: Series::new(epoch),
            published,
        }
    }

    /// For messages that were read from `origin`. `is_source` is whether producers publish there.
    pub fn sender(
        &self,
        origin: Origin,
        is_source: bool,
    ) -> (Sender, UnboundedReceiver<Receipt<Message>>) {
        let packing = self.layout.is_packed().then(|| Packing::new(self.series, origin, is_source));
        let (reply_to, receipts) = unbounded_channel();
        (Sender { packing, reply_to }, receipts)
    }

    pub fn publish(&self, sender: &Sender, shard: Shard, batch: Vec<Message>) {
        self.published.add(shard, batch.len());
        let (publisher, topic) =
            (&self.publishers[self.layout.home_index(shard)], &self.topics[shard.index()]);
        publisher.publish_as(sender.packing.as_ref(), topic, batch, &sender.reply_to);
    }
}
