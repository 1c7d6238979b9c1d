//! What a member tells its operator: metrics, and notices of what holds messages up.

mod board;
mod metrics;
mod tally;

use std::sync::Arc;

pub use self::board::{Board, Post, Reading};
pub use self::metrics::{Metrics, Snapshot, Stage, age, observe_ages};
pub use self::tally::{Tally, shortened};

/// One member's metrics and notices. Nothing is global, so members can share a process.
#[derive(Clone, Default)]
pub struct Telemetry {
    pub metrics: Arc<Metrics>,
    pub board: Board,
    pub tally: Tally,
}
