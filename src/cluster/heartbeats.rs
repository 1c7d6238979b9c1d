//! Proves a member's lease again and again, and stores its report when that has changed.

use std::sync::Arc;
use std::time::Duration;

use etcd_client::{Compare, CompareOp};
use tokio::sync::watch;
use tokio::time::{sleep, timeout};

use super::etcd::{Error, Etcd};
use super::{PAUSE_AFTER_FAILURE, View};
use crate::records::{Beat, Capability, Edit, Incarnation, MemberRecord, Report, VERSION, format};
use crate::sys::clock::uptime;
use crate::sys::fence::Fence;

/// A member that cannot read beats may be about to join again, and goes on watching meanwhile.
const REJOIN_ALLOWANCE: Duration = Duration::from_mins(5);

pub struct Heartbeats {
    pub etcd: Arc<Etcd>,
    pub me: Incarnation,
    pub fence: Fence,
    pub report: watch::Receiver<Report>,
    pub view: watch::Receiver<View>,
    /// The revision of the last confirmed heartbeat. An older key means that etcd was restored.
    pub revision: i64,
    /// The member record as it was last sent.
    pub sent: Option<MemberRecord>,
    /// Until when, on the [`uptime`] clock, every heartbeat has the member record.
    pub in_full_until: Duration,
}

impl Heartbeats {
    /// `proved_at` is from just before the last heartbeat was sent.
    pub async fn run(mut self, mut proved_at: Duration) {
        let (fence, mut failing) = (self.fence.clone(), false);
        while fence.holds() {
            if failing {
                sleep(PAUSE_AFTER_FAILURE).await;
            } else {
                let due_in = (proved_at + self.etcd.heartbeat_interval()).saturating_sub(uptime());
                let _ = timeout(due_in, self.news()).await;
            }
            proved_at = uptime();
            let beat = tokio::select! {
                biased;
                () = fence.lapsed() => return,
                beat = self.beat() => beat,
            };
            match &beat {
                Ok(true) => fence.extend(proved_at + trusted_part(&self.me)),
                Ok(false) => fence.lapse(),
                Err(error) if !failing => tracing::warn!("a heartbeat failed: {error}"),
                Err(_) => {}
            }
            failing = beat.is_err();
        }
    }

    /// Ready when the report has changed, or a member has joined that has missed the beats so far.
    async fn news(&mut self) {
        let had_beats = all_read_beats(&self.view.borrow());
        tokio::select! {
            _ = self.report.changed() => {}
            _ = async { self.view.wait_for(|view| !all_read_beats(view)).await.map(drop) }, if had_beats => {}
        }
    }

    /// Returns whether the lease is still this member's. A renewal alone is no proof, since an
    /// etcd leader that has been cut off still answers them; a write needs a quorum.
    pub async fn beat(&mut self) -> Result<bool, Error> {
        let (etcd, lease) = (Arc::clone(&self.etcd), self.me.lease);
        let (renewed, written) = tokio::join!(etcd.renew(lease), self.write());
        match (renewed, written) {
            (Ok(false), _) | (_, Ok(false)) => Ok(false),
            (renewed, written) => renewed.and(written),
        }
    }

    /// etcd keeps every write until it is compacted, so the member record is left out if it can be.
    async fn write(&mut self) -> Result<bool, Error> {
        let record = member_record(&self.me, &mut self.report);
        let was_sent = self.sent.replace(record.clone()).as_ref() == Some(&record);
        let no_new_member = {
            let view = self.view.borrow();
            let is_stored = was_sent && view.state.members.get(&self.me.id) == Some(&record);
            if !all_read_beats(&view) {
                self.in_full_until = uptime() + REJOIN_ALLOWANCE;
            }
            (is_stored && self.in_full_until <= uptime())
                .then(|| self.etcd.no_member_since(view.revision))
        };
        if let Some(compare) = no_new_member
            && self.write_with(Some(compare), None).await?
        {
            return Ok(true);
        }
        self.write_with(None, Some(Edit::Member(self.me.id.clone(), Some(record)))).await
    }

    async fn write_with(
        &mut self,
        compare: Option<Compare>,
        edit: Option<Edit>,
    ) -> Result<bool, Error> {
        let beat = Edit::Beat(self.me.lease, Some(Beat));
        let is_mine = [
            self.etcd.is_leased_to(&format::member(&self.me.id), self.me.lease),
            Compare::mod_revision(
                self.etcd.key(&format::name(&beat)),
                CompareOp::Greater,
                self.revision - 1,
            ),
        ];
        let (compares, edits) = (
            is_mine.into_iter().chain(compare).collect(),
            Vec::from_iter(edit.into_iter().chain([beat])),
        );
        let written = self.etcd.write(compares, &edits).await?;
        if written.is_applied {
            self.revision = written.revision;
        }
        Ok(written.is_applied)
    }
}

/// Any other member sees a heartbeat only when the member record is written.
fn all_read_beats(view: &View) -> bool {
    let beats = Capability::beats();
    view.state.members.values().all(|member| member.report.capabilities.contains(&beats))
}

/// The TTL, less a margin for clock drift and for the time it takes to stop.
pub fn trusted_part(me: &Incarnation) -> Duration {
    let ttl = Duration::from_millis(me.ttl_ms);
    ttl.saturating_sub((ttl / 10).max(Duration::from_millis(500)))
}

pub fn member_record(me: &Incarnation, report: &mut watch::Receiver<Report>) -> MemberRecord {
    let report = Report {
        version: Some(VERSION.to_owned()),
        capabilities: Capability::supported(),
        ..report.borrow_and_update().clone()
    };
    MemberRecord { incarnation: me.clone(), report }
}
