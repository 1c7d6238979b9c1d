//! What `exec` and `http` are told of a shard, with `handler.events`.

use serde::Serialize;

#[derive(Clone, Copy, Serialize)]
pub struct ShardEvent {
    pub event: &'static str,
    pub shard: u32,
    pub epoch: u64,
}

impl ShardEvent {
    pub fn granted(shard: u32, epoch: u64) -> Self {
        Self { event: "granted", shard, epoch }
    }

    pub fn released(shard: u32, epoch: u64) -> Self {
        Self { event: "released", shard, epoch }
    }

    pub fn lost(shard: u32, epoch: u64) -> Self {
        Self { event: "lost", shard, epoch }
    }

    /// For `released` and `lost`, which are not retried.
    pub fn log_failure(self, failure: super::Failure) {
        let Self { event, shard, .. } = self;
        tracing::warn!("shard {shard}: the handler failed on `{event}`: {:?}", failure.reason);
    }
}
