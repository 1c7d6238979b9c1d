//! A member's lease: joining under it, and giving it up.

use std::sync::Arc;
use std::time::Duration;

use etcd_client::Client;
use tokio::sync::watch;
use tokio::time::{sleep, timeout};

use super::etcd::{Error, Etcd};
use super::heartbeats::{Heartbeats, member_record, trusted_part};
use super::{Cluster, PAUSE_AFTER_FAILURE};
use crate::config::MAX_MEMBERS;
use crate::records::{Beat, Edit, Epoch, Incarnation, Lease, Report, format};
use crate::sys::backoff::Backoff;
use crate::sys::clock::{millis, uptime};
use crate::sys::fence::Fence;
use crate::sys::tasks::{self, Task};
use crate::telemetry::NoticeSlot;

/// A lease that is not revoked ends by itself.
const REVOKE_TIMEOUT: Duration = Duration::from_secs(2);

/// One process's place in the cluster, across its sessions.
pub struct Membership {
    cluster: Cluster,
    id: String,
    demote_ms: u64,
    report: watch::Receiver<Report>,
    notice: NoticeSlot,
    /// The latest leases that this process asked for. A member key under one of them is its own.
    leases: Vec<Lease>,
}

/// One incarnation. It is over, for good, when its fence lapses.
pub struct Session {
    pub me: Incarnation,
    pub fence: Fence,
    _heartbeats: Task,
}

impl Membership {
    pub fn new(
        cluster: Cluster,
        id: String,
        demote_ms: u64,
        report: watch::Receiver<Report>,
        notice: NoticeSlot,
    ) -> Self {
        Self { cluster, id, demote_ms, report, notice, leases: Vec::new() }
    }

    /// Takes over the lease of a dead process, if that lease still leads under `epoch`. The caller
    /// must have proof of the death, and must set a deadline: this retries until etcd answers.
    pub async fn resume(&mut self, me: Incarnation, epoch: Epoch) -> Option<Session> {
        let etcd = self.cluster.etcd.clone()?;
        self.leases = vec![me.lease];
        let mut views = self.cluster.view();
        let revision = {
            let view = views.wait_for(|view| view.is_whole).await.ok()?;
            let leads =
                me.id == self.id && view.state.leads(&me) && view.state.leadership_epoch() == epoch;
            // A successor would allow only as long for the demotion as the old record says.
            (leads && me.demote_ms >= self.demote_ms)
                .then(|| view.revision_at(&format::name(&Edit::Beat(me.lease, None))))?
        };
        let proved_at = uptime();
        let mut heartbeats = self.heartbeats(etcd, me, revision, proved_at);
        while heartbeats.fence.holds() {
            match heartbeats.beat().await {
                Ok(is_mine) => return is_mine.then(|| Session::start(heartbeats, proved_at)),
                Err(_) => sleep(PAUSE_AFTER_FAILURE).await,
            }
        }
        None
    }

    fn heartbeats(
        &self,
        etcd: Arc<Etcd>,
        me: Incarnation,
        revision: i64,
        proved_at: Duration,
    ) -> Heartbeats {
        let (fence, report) = (Fence::until(proved_at + trusted_part(&me)), self.report.clone());
        Heartbeats {
            etcd,
            me,
            fence,
            report,
            view: self.cluster.view(),
            revision,
            sent: None,
            in_full_until: Duration::ZERO,
        }
    }

    /// Joins under a new lease, with no deadline. Returns once the view shows the new incarnation.
    pub async fn join(&mut self) -> anyhow::Result<Session> {
        let mut backoff = Backoff::RECONNECT;
        loop {
            let joined = match self.cluster.etcd.clone() {
                Some(etcd) => {
                    let replaced = self.wait_for_the_id().await?;
                    self.join_etcd(etcd, replaced).await
                }
                None => Ok(Some(self.join_memory())),
            };
            match joined {
                Ok(Some(session)) if self.is_seen(&session).await => {
                    self.notice.clear();
                    return Ok(session);
                }
                Ok(_) => {}
                Err(error) => self.notice.warn(format_args!("waiting: {error}")),
            }
            backoff.pause().await;
        }
    }

    /// Gives up at a record that cannot be read, so that a member that does no work sends no
    /// heartbeats either.
    async fn is_seen(&self, session: &Session) -> bool {
        let mut views = self.cluster.view();
        let decided = views.wait_for(|view| !view.is_whole || view.state.is_present(&session.me));
        tokio::select! {
            view = decided => view.is_ok_and(|view| view.is_whole),
            () = session.fence.lapsed() => false,
        }
    }

    async fn join_etcd(
        &mut self,
        etcd: Arc<Etcd>,
        replaced: Option<Lease>,
    ) -> Result<Option<Session>, Error> {
        let sent = uptime();
        let (lease, ttl) = etcd.grant(etcd.lease_ttl).await?;
        let me = Incarnation {
            id: self.id.clone(),
            lease,
            ttl_ms: millis(ttl),
            demote_ms: self.demote_ms,
        };

        self.leases = replaced.into_iter().chain([lease]).collect();
        // Replacing its own key in one step keeps the member's place in the plan.
        let is_free = etcd.is_leased_to(&format::member(&self.id), replaced.unwrap_or(Lease::NONE));
        let record = member_record(&me, &mut self.report);
        let edits = [Edit::Member(me.id.clone(), Some(record)), Edit::Beat(lease, Some(Beat))];
        let written = etcd.write(vec![is_free], &edits).await?;
        if !written.is_applied {
            return Ok(None);
        }
        let session =
            Session::start(self.heartbeats(Arc::clone(&etcd), me, written.revision, sent), sent);
        if let Some(lease) = replaced {
            // The leader key may still be attached to the old lease.
            revoke(&etcd, lease).await;
        }
        Ok(Some(session))
    }

    /// Waits until no other process has this id. Returns this process's earlier lease, if the
    /// member key is still under that.
    async fn wait_for_the_id(&self) -> anyhow::Result<Option<Lease>> {
        let mut view = self.cluster.view();
        loop {
            let holder = {
                let view = view.borrow_and_update();
                let others = view.state.members.keys().filter(|id| **id != self.id).count();
                anyhow::ensure!(
                    others < MAX_MEMBERS,
                    "the cluster has {others} members, which is the limit"
                );
                view.is_whole
                    .then(|| view.state.members.get(&self.id).map(|it| it.incarnation.lease))
            };
            match holder {
                Some(Some(lease)) if !self.leases.contains(&lease) => self.notice.warn(format_args!(
                    "waiting: another process holds the id {}. If that one has died, its lease ends \
                     within the TTL; if not, choose another id with --id",
                    self.id
                )),
                Some(own) => return Ok(own),
                None => {}
            }
            view.changed().await.expect("the cluster holds the sender");
        }
    }

    fn join_memory(&self) -> Session {
        let me = Incarnation { id: self.id.clone(), lease: Lease::NONE, ttl_ms: 0, demote_ms: 0 };
        let (view, mut report, who) = (self.cluster.view.clone(), self.report.clone(), me.clone());
        let heartbeats = tasks::spawn(async move {
            report.mark_changed();
            while report.changed().await.is_ok() {
                let record = Edit::Member(who.id.clone(), Some(member_record(&who, &mut report)));
                view.send_if_modified(|view| view.put(record));
            }
        });
        Session { me, fence: Fence::unlimited(), _heartbeats: heartbeats }
    }

    /// Revokes the lease, and lets the view catch up: after that it shows every grant ever made.
    pub async fn leave(&self) {
        let Some(etcd) = &self.cluster.etcd else { return };
        for &lease in &self.leases {
            if revoke(etcd, lease).await {
                let mut view = self.cluster.view();
                let is_gone = view.wait_for(|view| {
                    view.state.members.get(&self.id).is_none_or(|it| it.incarnation.lease != lease)
                });
                let _ = timeout(super::CATCH_UP, is_gone).await;
            }
        }
    }
}

impl Session {
    fn start(heartbeats: Heartbeats, proved_at: Duration) -> Self {
        let (me, fence) = (heartbeats.me.clone(), heartbeats.fence.clone());
        Self { me, fence, _heartbeats: tasks::spawn(heartbeats.run(proved_at)) }
    }
}

async fn revoke(etcd: &Etcd, lease: Lease) -> bool {
    let revoke = |mut client: Client| async move { client.lease_revoke(lease.0).await };
    matches!(timeout(REVOKE_TIMEOUT, etcd.connections.call(revoke)).await, Ok(Ok(_)))
}
