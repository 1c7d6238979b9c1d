//! What the router and each worker are given to work with.

use std::fmt::Display;
use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use tokio::sync::watch;
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

use crate::config::{Config, Live};
use crate::key::{Keys, Shard};
use crate::nsq::parking::{Parking, ParkingDriver};
use crate::nsq::{Channel, Client, Flow, Http, Packs, Subscription};
use crate::records::{Layout, Mark, Role, ShelfNames};
use crate::stream::key_rule::KeyRule;
use crate::stream::shelf_requirement::ShelfRequirement;
use crate::telemetry::Hop;

/// A drain cannot complete without both of nsqd's ports, and holds up a member that has them.
pub const DRAIN_WHEN_CUT_OFF: Duration = Duration::from_secs(1);

#[derive(Clone)]
pub struct RoleContext {
    /// As it was at the grant.
    pub config: Arc<Config>,
    pub live: Live,
    pub layout: Arc<Layout>,
    pub key_rule: KeyRule,
    pub nsq: Client,
    /// For the requests that a role's own task makes. That task may share its thread with a busy
    /// handler, and so may the connections that it opens: no subscription must reuse those.
    pub parking_http: Http,
    pub shelves: Arc<ShelfRequirement>,
    /// Asks for a planned handover.
    pub drain: CancellationToken,
    /// Whether the role needs an nsqd from which this member is cut off.
    pub cut_off: watch::Receiver<bool>,
}

impl RoleContext {
    pub fn subscribe_to_source(
        &self,
        channel: Channel,
        inherited: Mark,
        subject: &str,
    ) -> Subscription {
        let packs = match self.is_redrive(&channel) {
            true if self.layout.is_packed() => Packs::Expected,
            // A reshard does not wait for a redrive.
            true => Packs::Possible,
            false => Packs::Never,
        };
        self.subscribe(channel, inherited, None, packs, subject)
    }

    pub fn subscribe_to_shard(&self, shard: Shard, inherited: Mark) -> Subscription {
        let channel = shard_channel(&self.layout, shard);
        self.subscribe(channel, inherited, Some(shard), self.packs(), Role::Shard(shard))
    }

    fn subscribe(
        &self,
        channel: Channel,
        inherited: Mark,
        shard: Option<Shard>,
        packs: Packs,
        subject: impl Display,
    ) -> Subscription {
        let (hop, flow) = match shard {
            None => (Hop::Router, Flow::Forwarding),
            Some(_) => (Hop::Worker, Flow::Handling),
        };
        let mut metrics = self.nsq.telemetry.subscription(hop);
        if packs == Packs::Expected {
            metrics = metrics.counting_losses(shard);
        }
        let permit = Some(self.shelves.permit(&channel));
        Subscription::start(&self.nsq, channel, inherited, (flow, packs), permit, subject, metrics)
    }

    /// What the shard topics hold. Packs can outlast their layout when a standalone
    /// member's file changes, or etcd goes back. Only a key function could take one for a body.
    pub fn packs(&self) -> Packs {
        match self.key_rule.keys {
            _ if self.layout.is_packed() => Packs::Expected,
            Keys::Rules(_) => Packs::Possible,
            Keys::Function(_) => Packs::Never,
        }
    }

    pub fn is_redrive(&self, channel: &Channel) -> bool {
        channel.topic == self.config.redrive_topic()
    }

    /// For the messages of `channel` that are set aside.
    pub fn parking(
        &self,
        channel: &Channel,
        generation: u64,
        subject: impl Display,
    ) -> (Parking, ParkingDriver) {
        let name = ShelfNames::of_parked(&channel.topic, &channel.name).channel;
        let permit = self.shelves.permit(&Channel { name, ..channel.clone() });
        let mut client = self.nsq.clone();
        client.http = self.parking_http.clone();
        ParkingDriver::start(&client, channel, generation, permit, subject)
    }

    /// Whether a drain was asked for, or the lease is lost.
    pub fn has_ended(&self) -> bool {
        self.drain.is_cancelled() || !self.nsq.fence.holds()
    }

    /// `None` if the role [ends](Self::has_ended) first.
    pub async fn until_ended<T>(&self, work: impl Future<Output = T>) -> Option<T> {
        tokio::select! {
            biased;
            () = self.drain.cancelled() => None,
            () = self.nsq.fence.lapsed() => None,
            done = work => Some(done),
        }
    }

    /// Ready once, when a drain is asked for, with the time by which it must end.
    pub fn drain_deadline(&self) -> impl Future<Output = Instant> {
        let deadline = |()| {
            let limit = if *self.cut_off.borrow() { DRAIN_WHEN_CUT_OFF } else { Duration::MAX };
            Instant::now() + self.live.borrow().drain_timeout.min(limit)
        };
        self.drain.cancelled().map(deadline).fuse()
    }
}

/// What the owner of `shard` reads.
pub fn shard_channel(layout: &Layout, shard: Shard) -> Channel {
    let (nsqd, name) = (layout.home(shard).clone(), layout.shard_channel.clone());
    Channel { nsqd, topic: layout.topic(shard), name }
}
