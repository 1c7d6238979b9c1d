//! A member's status and metrics, for the program that it runs in.

use std::fmt;
use std::sync::Arc;

use parking_lot::Mutex;

use crate::admin;
use crate::member::MemberContext;
use crate::sys::tasks::Threads;

/// Reads a member's status and metrics with no HTTP. [`Member::monitor`](super::Member::monitor)
/// gives one, and a clone is cheap.
///
/// Each method gives `None` before the member has started, and again once it has ended or been
/// dropped. It can be awaited on any runtime, since the work is done on the member's.
#[derive(Clone)]
pub struct Monitor(Arc<Mutex<Option<Arc<MemberContext>>>>);

/// The monitor answers until this is dropped.
pub(super) struct Attachment(Monitor);

impl Monitor {
    /// The JSON of `/v1/status`, with nothing redacted. Until the member has joined its cluster,
    /// `served_by.joined` is false. Each call asks the nsqds for their backlogs.
    pub async fn status(&self) -> Option<String> {
        self.ask(async |member| serde_json::to_string(&admin::full_status(&member).await).ok())
            .await
    }

    /// The text of `/metrics`, in Prometheus's format. On the leader, each call asks the nsqds for
    /// their backlogs.
    pub async fn metrics(&self) -> Option<String> {
        self.ask(async |member| admin::metrics_text(&member).await.ok()).await
    }

    async fn ask<F>(&self, question: impl FnOnce(Arc<MemberContext>) -> F) -> Option<String>
    where
        F: Future<Output = Option<String>> + Send + 'static,
    {
        let member = self.0.lock().clone()?;
        // The member reuses the connections that this opens, so its own runtime must drive them.
        let answer = member.supervisor.clone().spawn(Threads::Stream, question(member));
        answer.await.ok()?
    }

    pub(super) fn new() -> Self {
        Self(Arc::default())
    }

    pub(super) fn attach(&self, member: &Arc<MemberContext>) -> Attachment {
        *self.0.lock() = Some(Arc::clone(member));
        Attachment(self.clone())
    }
}

impl Drop for Attachment {
    fn drop(&mut self) {
        let Self(Monitor(running)) = self;
        // Dropped after the lock is released, since it may drop the program's own handler.
        let _ended = running.lock().take();
    }
}

impl fmt::Debug for Monitor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Monitor").finish_non_exhaustive()
    }
}
