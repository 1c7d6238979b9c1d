//! Keeps the stored records of the sources, and finds the channel that each is to be read on.

use std::collections::BTreeSet;
use std::time::Duration;

use anyhow::Result;
use tokio::sync::watch;
use tokio::time::timeout;

use super::known_sources::KnownSources;
use crate::cluster::Cluster;
use crate::nsq::Channel;
use crate::plan::{RoleHolder, abridged};
use crate::records::{Mark, SourceRecord};
use crate::stream::context::RoleContext;
use crate::stream::sources::redrive_channel;
use crate::sys::backoff::Backoff;
use crate::telemetry::NoticeKind;

const NAMED_IN_NOTICE: usize = 3;
/// A first home that is down must not hold up the other homes' shards.
const FIRST_HOME_TIMEOUT: Duration = Duration::from_millis(500);

pub struct SourceRecords {
    pub cluster: Cluster,
    pub holder: RoleHolder,
    pub known: watch::Sender<KnownSources>,
}

impl SourceRecords {
    /// Never returns.
    pub async fn keep_storing(&self, context: &RoleContext) {
        let subject = "source.channel has changed, and the old channel is read until it is deleted";
        let notice = context.nsq.telemetry.notices.slot(NoticeKind::Config, subject);
        let (mut changes, mut backoff) = (self.known.subscribe(), Backoff::RECONNECT);
        loop {
            notice
                .set(old_channels(&changes.borrow_and_update(), &context.config.source_channel()));
            if self.store().await.is_ok() {
                backoff.reset();
                let _ = changes.changed().await;
            } else {
                backoff.pause().await;
            }
        }
    }

    pub async fn store(&self) -> Result<()> {
        let edits = |stored: &_| self.known.borrow().edits(stored);
        while !edits(&self.cluster.view().borrow().state.sources).is_empty() {
            self.cluster
                .update(|state| Ok(self.holder.write(state, edits(&state.sources))?))
                .await?;
        }
        Ok(())
    }
}

fn old_channels(known: &KnownSources, wanted: &str) -> Option<String> {
    let old = known.records().filter(|it| it.channel != wanted);
    let old = Vec::from_iter(old.map(|it| format!("{}/{} on {}", it.topic, it.channel, it.nsqd)));
    let remedy = format!(
        "To move to {wanted}, create that channel, wait for the backlog to go, run `nsqshard drain`, \
         delete the old channel, and run `nsqshard resume`"
    );
    (!old.is_empty()).then(|| format!("{}. {remedy}", abridged(old, NAMED_IN_NOTICE, ", ")))
}

/// For a router that has no records to go by. The redrive topic is the cluster's own, and is read on
/// the sources' channel. So if it lacks the file's, its one unread channel is an earlier file's.
pub async fn infer_earlier_channel(context: &RoleContext) -> Option<SourceRecord> {
    let Channel { nsqd, topic, name } = redrive_channel(&context.config, &context.layout);
    let stats = timeout(FIRST_HOME_TIMEOUT, context.nsq.http.topic(&nsqd, &topic)).await;
    let stats = stats.ok()?.ok().filter(|it| it.channel(&name).is_none())?;
    let unread = Vec::from_iter(stats.channels.iter().filter(|it| it.client_count == 0));
    let [earlier] = unread[..] else { return None };
    Some(SourceRecord {
        nsqd,
        topic,
        channel: earlier.channel_name.clone(),
        mark: Mark::Fresh,
        overtaken: false,
    })
}

/// The first of `earlier` that the source's topic has, or else `source` itself. A new channel would
/// get none of the backlog.
pub async fn channel_to_read(
    context: &RoleContext,
    source: Channel,
    earlier: BTreeSet<String>,
) -> Channel {
    if earlier.is_empty() {
        return source;
    }
    let subject = format!("source {} on {}", source.topic, source.nsqd);
    let (notice, mut backoff) =
        (context.nsq.telemetry.notices.slot(NoticeKind::Nsqd, subject), Backoff::RECONNECT);
    loop {
        match context.nsq.http.topic(&source.nsqd, &source.topic).await {
            Ok(topic) => {
                let existing = earlier.into_iter().find(|name| topic.channel(name).is_some());
                return Channel { name: existing.unwrap_or(source.name), ..source };
            }
            Err(error) => notice.warn(format_args!("waiting: {error}")),
        }
        backoff.pause().await;
    }
}
