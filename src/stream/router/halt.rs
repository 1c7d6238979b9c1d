//! Keeps the router from routing past a backlog on shard topics outside the layout.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use tokio::time::sleep;

use crate::config::Nsqd;
use crate::stream::context::RoleContext;
use crate::stream::strays::Strays;
use crate::sys::backoff::Backoff;
use crate::telemetry::NoticeKind;

const POLL: Duration = Duration::from_secs(1);

/// Returns the nsqds that could not be searched, or `None` if the role has ended first.
pub async fn wait_for_no_strays(context: &RoleContext, standalone: bool) -> Option<BTreeSet<Nsqd>> {
    let telemetry = &context.nsq.telemetry;
    let notice = telemetry.notices.slot(NoticeKind::StrayBacklog, "routing has halted");
    let wait = async {
        loop {
            // The file's homes may change meanwhile.
            let config = Arc::clone(&context.live.borrow());
            let strays = Strays::search(&config, &context.layout, &context.nsq.http).await;
            if !strays.exist() {
                notice.clear();
                return strays.unanswered;
            }
            notice.warn(format_args!("{}. {}", strays.problem(), strays.remedy(standalone)));
            telemetry.metrics.routing_halted.set(1);
            sleep(POLL).await;
        }
    };
    let unanswered = context.until_ended(wait).await;
    telemetry.metrics.routing_halted.set(0);
    unanswered
}

/// For a home that did not answer when routing began. Returns once it is found to have no strays,
/// and otherwise drains `context`.
pub async fn search_late(context: RoleContext, home: Nsqd) {
    let subject = format!("publishing to nsqd {home}");
    let notice = context.nsq.telemetry.notices.slot(NoticeKind::Publishing, subject);
    let mut backoff = Backoff::RECONNECT;
    loop {
        match Strays::search_on(&home, &context.layout, &context.nsq.http).await {
            Ok(strays) if strays.exist() => break,
            Ok(_) => return notice.clear(),
            Err(error) => notice.warn(format_args!("waiting: {error}")),
        }
        backoff.pause().await;
    }
    context.drain.cancel();
    std::future::pending().await
}
