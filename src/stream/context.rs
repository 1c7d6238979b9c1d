//! What the router and the workers have in common: their surroundings, and how they are stopped.

use std::sync::Arc;

use tokio_util::sync::CancellationToken;

use crate::config::{Config, Live, OnMissingKey};
use crate::key::{Keys, NoKey};
use crate::nsq::Client;
use crate::records::Layout;

#[derive(Clone)]
pub struct RoleContext {
    /// As it was at the grant.
    pub config: Arc<Config>,
    pub live: Live,
    pub layout: Arc<Layout>,
    pub keys: Keys,
    pub nsq: Client,
    /// Asks for a planned handover.
    pub drain: CancellationToken,
}

impl RoleContext {
    /// Ready when a drain has been asked for and has had its time.
    pub async fn drain_expired(&self) {
        self.drain.cancelled().await;
        let limit = self.live.borrow().drain_timeout;
        tokio::time::sleep(limit).await;
    }

    /// Whether a message with no key is finished rather than dead-lettered. It is counted if so.
    pub fn skips(&self, why: NoKey) -> bool {
        let skips =
            why == NoKey::Skipped || self.config.source.on_missing_key == OnMissingKey::Skip;
        if skips {
            self.nsq.telemetry.metrics.skipped.inc();
        }
        skips
    }
}
