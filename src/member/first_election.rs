//! Holds back the election while etcd has no record of any earlier leader. That is how a new
//! cluster looks, but also one whose etcd was emptied, and whose leader may still trust its lease.

use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::{BoxFuture, join_all};

use super::MemberContext;
use crate::records::{Epoch, Incarnation, Layout, State};
use crate::sys::clock::uptime;
use crate::sys::slot::completion;

pub struct FirstElection {
    wait: Duration,
    /// On the [`uptime`] clock.
    allowed_at: Duration,
    is_new_stream: Option<BoxFuture<'static, bool>>,
}

impl FirstElection {
    /// A forgotten leader is taken to have the same TTL and time for its demotion as `me`.
    pub fn new(context: &Arc<MemberContext>, me: &Incarnation, state: &State) -> Self {
        let has_no_record = state.leadership_epoch() == Epoch::NONE && !context.standalone;
        let wait = Duration::from_millis(me.ttl_ms + me.demote_ms);
        let is_new_stream = has_no_record.then(|| is_new_stream(Arc::clone(context)).boxed());
        Self { wait, allowed_at: uptime() + wait, is_new_stream }
    }

    pub fn allowed_at(&self, state: &State) -> Duration {
        if state.leadership_epoch() == Epoch::NONE { self.allowed_at } else { Duration::ZERO }
    }

    /// Ready when [`Self::allowed_at`] may have changed. Safe to cancel.
    pub async fn changed(&mut self) {
        if completion(&mut self.is_new_stream).await {
            self.allowed_at = Duration::ZERO;
        } else {
            let wait = humantime::format_duration(self.wait);
            tracing::info!("the first election waits {wait}, in case etcd has forgotten a leader");
        }
    }
}

/// Any earlier leader would have created the shard topics.
async fn is_new_stream(context: Arc<MemberContext>) -> bool {
    let Some(layout) = Layout::of_file(&context.config()) else { return false };
    let mut readings = Vec::new();
    for home in &layout.homes {
        readings.push(context.http.topics_with(home, &layout.shard_channel));
    }
    join_all(readings).await.into_iter().all(|topics| {
        topics.is_ok_and(|topics| {
            topics.iter().all(|it| layout.shard_named(&it.topic_name).is_none())
        })
    })
}
