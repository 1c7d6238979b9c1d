//! Keeps the record by which a backlog of packs is shown in messages.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use futures_util::future::join_all;
use tokio::time::{sleep, timeout};

use super::fill_history::{Counts, FillHistory};
use super::source_records::SourceRecords;
use crate::key::Shard;
use crate::records::{Edit, Layout, PackFill};
use crate::stream::backlog::{ShardBacklog, ShardReading};
use crate::stream::context::RoleContext;

/// For each so many shards, since both a reading and the record grow with their number.
const INTERVAL: Duration = Duration::from_millis(500);
const SHARDS_PER_INTERVAL: u32 = 64;
/// A home that is down must not hold up the others' figures, or a handover.
const READING_TIMEOUT: Duration = Duration::from_millis(300);

/// How many messages the router has published to each shard.
pub struct Published(Vec<AtomicU64>);

impl Published {
    pub fn new(layout: &Layout) -> Arc<Self> {
        Arc::new(Self(layout.shards().map(|_| AtomicU64::new(0)).collect()))
    }

    pub fn add(&self, shard: Shard, messages: usize) {
        self.0[shard.index()].fetch_add(messages as u64, Ordering::Relaxed);
    }

    fn to(&self, shard: Shard) -> u64 {
        self.0[shard.index()].load(Ordering::Relaxed)
    }
}

pub struct FillMeter<'a> {
    context: &'a RoleContext,
    records: &'a SourceRecords,
    published: &'a Published,
    /// What the last router left, for the packs that it published.
    inherited: Arc<PackFill>,
    histories: Vec<FillHistory>,
    /// How many had been published when a reading last found no backlog.
    empty_at: Option<u64>,
}

impl<'a> FillMeter<'a> {
    pub fn new(
        context: &'a RoleContext,
        records: &'a SourceRecords,
        published: &'a Published,
    ) -> Self {
        let inherited = Arc::clone(&records.cluster.view().borrow().state.pack_fill);
        let histories = context.layout.shards().map(|_| FillHistory::default()).collect();
        Self { context, records, published, inherited, histories, empty_at: None }
    }

    /// Never returns.
    pub async fn keep_measuring(&mut self) {
        let interval =
            INTERVAL * self.context.layout.shard_count.get().div_ceil(SHARDS_PER_INTERVAL);
        loop {
            self.measure(false).await;
            sleep(interval).await;
        }
    }

    /// `is_last` is for when routing has ended, so that no later reading will correct this one.
    pub async fn measure(&mut self, is_last: bool) {
        let RoleContext { layout, nsq, .. } = self.context;
        let total = layout.shards().map(|shard| self.published.to(shard)).sum();
        if !layout.is_packed() || self.empty_at == Some(total) {
            return;
        }
        let read =
            |home| timeout(READING_TIMEOUT, ShardBacklog::read_on(&nsq.http, layout, home, false));
        let readings = join_all(layout.homes.iter().map(read)).await;
        let readings = Vec::from_iter(readings.into_iter().flatten().flatten().flatten());
        let is_empty =
            readings.len() == layout.shards().len() && readings.iter().all(|it| it.backlog == 0);
        self.empty_at = is_empty.then_some(total);

        let stored = Arc::clone(&self.records.cluster.view().borrow().state.pack_fill);
        let mut fill = PackFill { generation: layout.generation, shards: Vec::new() };
        if stored.generation == fill.generation {
            fill.shards.clone_from(&stored.shards);
        }
        readings.iter().for_each(|reading| self.correct(&mut fill, reading, is_last));
        if !fill.shards.is_empty() && fill != *stored {
            let SourceRecords { cluster, holder, .. } = self.records;
            let edit = Edit::PackFill(Some(Arc::new(fill)));
            // The next reading tries again.
            let _ = cluster.update(|state| Ok(holder.write(state, vec![edit.clone()])?)).await;
        }
    }

    fn correct(&mut self, fill: &mut PackFill, reading: &ShardReading, is_last: bool) {
        let (&ShardReading { shard, backlog, published, .. }, layout) =
            (reading, &self.context.layout);
        let history = &mut self.histories[shard.index()];
        let new =
            history.add(Counts { packs: published, messages: self.published.to(shard) }, backlog);
        let messages =
            history.messages_in(backlog, |it| self.inherited.messages(layout, shard, it));
        // A backlog that is only passing through is not worth a write to etcd.
        let tolerance = if backlog > new || is_last { messages / 50 } else { messages / 4 + 100 };
        if fill.messages(layout, shard, backlog).abs_diff(messages) > tolerance {
            fill.set(shard, backlog, messages);
        }
    }
}
