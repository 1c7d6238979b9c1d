//! What the router and each worker are given to work with.

use std::fmt::Display;
use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use tokio::sync::watch;
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

use crate::config::{Config, Live};
use crate::key::Shard;
use crate::nsq::parking::{Parking, ParkingDriver};
use crate::nsq::{Channel, Client, Flow, Http, Subscription};
use crate::records::{Layout, Mark, ShelfNames};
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
    pub fn subscribe(
        &self,
        hop: Hop,
        channel: Channel,
        inherited: Mark,
        subject: impl Display,
    ) -> Subscription {
        let flow = match hop {
            Hop::Router => Flow::Forwarding,
            Hop::Worker => Flow::Handling,
        };
        let metrics = self.nsq.telemetry.subscription(hop);
        let permit = Some(self.shelves.permit(&channel));
        Subscription::start(&self.nsq, channel, inherited, flow, permit, subject, metrics)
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
