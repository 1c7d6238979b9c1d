//! Makes a member give up its work while a thread of its data path is blocked. The lease has a
//! thread of its own, so it would otherwise be renewed for shards that do not flow.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::sleep;

use super::MemberContext;
use crate::sys::tasks::{self, Threads};
use crate::telemetry::NoticeKind;

const SAMPLE_INTERVAL: Duration = Duration::from_secs(1);
/// A short `handler.timeout` must not make a starved machine look stalled.
const MIN_PATIENCE: Duration = Duration::from_secs(10);

pub async fn run(context: Arc<MemberContext>) {
    let notice = context.telemetry.notices.slot(NoticeKind::Process, "this member does no work");
    let watched = [Threads::Stream, context.handler_threads];
    let _wakers = watched.map(|threads| tasks::spawn_on(threads, keep_waking()));
    loop {
        sleep(SAMPLE_INTERVAL).await;
        // A call that blocks its thread cannot be cut off at its timeout.
        let patience = context.config().handler.timeout.max(MIN_PATIENCE);
        let is_stalled = context.supervisor.sample_stalls() * SAMPLE_INTERVAL >= patience;
        notice.set(is_stalled.then(|| {
            format!(
                "a thread has been blocked for over {}, as by a handler that neither returns nor \
                 awaits",
                humantime::format_duration(patience)
            )
        }));
        context.is_stalled.send_if_modified(|old| std::mem::replace(old, is_stalled) != is_stalled);
    }
}

async fn keep_waking() {
    loop {
        sleep(SAMPLE_INTERVAL / 2).await;
    }
}
