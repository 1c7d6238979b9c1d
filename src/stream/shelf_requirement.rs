//! Locks out the versions that would not see a role's shelves, for as long as it may have any.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::sleep;

use crate::cluster::Cluster;
use crate::nsq::Channel;
use crate::nsq::subscription::{ShelfFailure, ShelfPermit};
use crate::plan::{RequirementRefusal, RoleHolder};
use crate::records::{Capability, State};
use crate::sys::backoff::Backoff;
use crate::sys::tasks::{self, Task};

/// Lasts as long as one grant of a role.
pub struct ShelfRequirement(Option<(Arc<Shared>, Task)>);

struct AlreadyStored;

struct Shared {
    cluster: Cluster,
    holder: RoleHolder,
    /// Those that have not said that they have no shelves.
    channels: Mutex<BTreeSet<Channel>>,
    channel_left: Notify,
    /// Locked for the whole of each write, so that a lift cannot overtake a later requirement.
    may_be_stored: tokio::sync::Mutex<bool>,
}

struct Permit {
    shared: Arc<Shared>,
    channel: Channel,
}

impl ShelfRequirement {
    /// `state` is the one in which `holder` was granted the role. The last holder's shelves may be
    /// on a channel that takes as long as `discovery` to be found.
    pub fn start(
        cluster: &Cluster,
        holder: RoleHolder,
        state: &State,
        discovery: Duration,
    ) -> Self {
        let roles = state.requirements.get(&Capability::shelves());
        let is_inherited = roles.is_some_and(|roles| roles.contains_key(&holder.role));
        let delay = if is_inherited { discovery } else { Duration::ZERO };
        let (channels, channel_left) = Default::default();
        let shared = Arc::new(Shared {
            cluster: cluster.clone(),
            holder,
            channels,
            channel_left,
            may_be_stored: is_inherited.into(),
        });
        let lifter = tasks::spawn(Arc::clone(&shared).lift_whenever_unused(delay));
        Self(Some((shared, lifter)))
    }

    /// For work on the shelves of roles that nobody holds, whose requirements therefore stay.
    pub fn already_stored() -> Self {
        Self(None)
    }

    pub fn permit(&self, channel: &Channel) -> Box<dyn ShelfPermit> {
        let Some((shared, _)) = &self.0 else { return Box::new(AlreadyStored) };
        shared.channels.lock().insert(channel.clone());
        Box::new(Permit { shared: Arc::clone(shared), channel: channel.clone() })
    }
}

impl Shared {
    async fn require(self: Arc<Self>) -> Result<(), ShelfFailure> {
        let mut may_be_stored = self.may_be_stored.lock().await;
        *may_be_stored = true;
        let required = self.cluster.require(&self.holder, &Capability::shelves()).await;
        required.map_err(|error| match error.downcast_ref() {
            Some(RequirementRefusal::Lacking { .. }) => ShelfFailure::Refused(format!("{error:#}")),
            _ => ShelfFailure::Failed(format!("{error:#}")),
        })
    }

    async fn lift_whenever_unused(self: Arc<Self>, delay: Duration) {
        sleep(delay).await;
        loop {
            self.channel_left.notified().await;
            let mut backoff = Backoff::RECONNECT;
            while self.lift_if_unused().await.is_err() {
                backoff.pause().await;
            }
        }
    }

    async fn lift_if_unused(&self) -> anyhow::Result<()> {
        let mut may_be_stored = self.may_be_stored.lock().await;
        if *may_be_stored && self.channels.lock().is_empty() {
            self.cluster.lift(&self.holder, &Capability::shelves()).await?;
            *may_be_stored = false;
        }
        Ok(())
    }
}

impl ShelfPermit for Permit {
    fn require(&self) -> BoxFuture<'static, Result<(), ShelfFailure>> {
        self.shared.channels.lock().insert(self.channel.clone());
        Arc::clone(&self.shared).require().boxed()
    }

    fn lift(&self) {
        self.shared.channels.lock().remove(&self.channel);
        self.shared.channel_left.notify_one();
    }
}

impl ShelfPermit for AlreadyStored {
    fn require(&self) -> BoxFuture<'static, Result<(), ShelfFailure>> {
        std::future::ready(Ok(())).boxed()
    }

    fn lift(&self) {}
}
