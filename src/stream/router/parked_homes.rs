//! Shows what one source has parked for each home, as a notice and in a gauge.

use std::sync::Arc;
use std::time::Duration;

use prometheus::IntGauge;
use tokio::time::Instant;

use super::machine::SourceMachine;
use crate::records::Layout;
use crate::stream::context::RoleContext;
use crate::telemetry::{NoticeKind, NoticeSlot};

const INTERVAL: Duration = Duration::from_millis(500);

pub struct ParkedHomes {
    layout: Arc<Layout>,
    notice: NoticeSlot,
    /// Shared by all sources, of which this one has added `counted`.
    gauge: IntGauge,
    counted: i64,
    show_at: Instant,
}

impl ParkedHomes {
    pub fn new(context: &RoleContext, subject: &str) -> Self {
        let telemetry = &context.nsq.telemetry;
        Self {
            layout: Arc::clone(&context.layout),
            notice: telemetry.notices.slot(NoticeKind::Parking, subject),
            gauge: telemetry.metrics.parked_home_messages.clone(),
            counted: 0,
            show_at: Instant::now(),
        }
    }

    pub fn show(&mut self, machine: &SourceMachine, now: Instant) {
        if now < self.show_at {
            return;
        }
        self.show_at = now + INTERVAL;
        let homes =
            Vec::from_iter(machine.parked().map(|(home, _)| self.layout.homes[home].to_string()));
        let count = machine.parked().map(|(_, count)| count as i64).sum();
        self.gauge.add(count - std::mem::replace(&mut self.counted, count));
        match &homes[..] {
            [] => self.notice.clear(),
            _ => self.notice.warn_with_detail(
                format_args!("messages for the home {} are parked", homes.join(" and ")),
                &format!(": {count} wait"),
            ),
        }
    }
}

impl Drop for ParkedHomes {
    fn drop(&mut self) {
        self.gauge.sub(self.counted);
    }
}
