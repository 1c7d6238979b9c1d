//! The longest-waiting key of each shard that a member owns, for its heartbeat.

use std::collections::BTreeMap;
use std::sync::Arc;

use parking_lot::Mutex;

use crate::key::Shard;
use crate::records::{Role, StuckKey};
use crate::telemetry::{NoticeKind, NoticeSlot, Notices};

#[derive(Clone, Default)]
pub struct StuckKeys(Arc<Mutex<BTreeMap<Shard, StuckKey>>>);

impl StuckKeys {
    pub fn list(&self) -> Vec<StuckKey> {
        self.0.lock().values().cloned().collect()
    }

    pub(super) fn slot(&self, shard: Shard, notices: &Notices) -> StuckKeySlot {
        let notice = notices.slot(NoticeKind::StuckKey { shard }, Role::Shard(shard));
        StuckKeySlot { table: self.clone(), shard, notice }
    }
}

/// One shard's entry and its notice. Dropping it takes both away.
pub(super) struct StuckKeySlot {
    table: StuckKeys,
    shard: Shard,
    notice: NoticeSlot,
}

impl StuckKeySlot {
    pub fn set(&self, stuck: Option<StuckKey>) {
        let Some(stuck) = stuck else {
            self.table.0.lock().remove(&self.shard);
            return self.notice.clear();
        };
        let detail = format!(" {}", stuck.detail());
        self.notice.warn_with_detail(format_args!("key {:?} is stuck", stuck.key), &detail);
        self.table.0.lock().insert(self.shard, stuck);
    }
}

impl Drop for StuckKeySlot {
    fn drop(&mut self) {
        self.table.0.lock().remove(&self.shard);
    }
}
