//! What a member tells its operator: metrics, and notices of what holds messages up.

mod key_sampler;
mod metrics;
mod notices;

use std::sync::Arc;

pub use self::key_sampler::{KeySampler, shortened};
pub use self::metrics::{Hop, Metrics, ScrapeGauges, age, observe_ages};
pub use self::notices::{NoticeSlot, Notices, Reading};

/// One member's metrics and notices. Nothing is global, so members can share a process.
#[derive(Clone, Default)]
pub struct Telemetry {
    pub metrics: Arc<Metrics>,
    pub notices: Notices,
    pub key_sampler: KeySampler,
}
