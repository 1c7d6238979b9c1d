//! Keeps measuring the clocks of the source nsqds, for two gauges and a notice.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use tokio::time::{Instant, sleep};

use super::reporter::SUBJECT;
use crate::config::Nsqd;
use crate::nsq::Client;
use crate::nsq::clocks::Clocks;
use crate::telemetry::{Metrics, NoticeKind};

const INTERVAL: Duration = Duration::from_mins(1);
/// How soon a new nsqd is measured.
const POLL: Duration = Duration::from_secs(1);

/// They are emptied when this is dropped, since only a router has figures.
struct Gauges(Arc<Metrics>);

impl Gauges {
    fn show(&self, clocks: &Clocks) {
        self.0.clock_skew.reset();
        for (nsqd, skew) in clocks.skews() {
            self.0.clock_skew.with_label_values(&[nsqd.to_string()]).set(skew.seconds);
        }
        self.0.clock_spread.set(clocks.spread());
    }
}

impl Drop for Gauges {
    fn drop(&mut self) {
        self.show(&Clocks::default());
    }
}

/// Never returns. One nsqd alone has no other to agree with, and is not measured.
pub async fn keep_measuring(client: Client, nsqds: impl Fn() -> BTreeSet<Nsqd>) {
    let notice = client.telemetry.notices.slot(NoticeKind::Clocks, SUBJECT);
    let gauges = Gauges(Arc::clone(&client.telemetry.metrics));
    let (mut measured, mut due) = (BTreeSet::new(), Instant::now());
    loop {
        sleep(POLL).await;
        let nsqds = Some(nsqds()).filter(|it| it.len() > 1).unwrap_or_default();
        if nsqds == measured && Instant::now() < due {
            continue;
        }
        let clocks = Clocks::measure(&client.http, &nsqds).await;
        gauges.show(&clocks);
        match clocks.disagreement() {
            Some(detail) => notice.warn_with_detail("the clocks disagree", &format!(": {detail}")),
            None => notice.clear(),
        }
        (measured, due) = (nsqds, Instant::now() + INTERVAL);
    }
}
