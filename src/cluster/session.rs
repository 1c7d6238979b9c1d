//! A member's lease: joining under it, proving it with heartbeats, and giving it up.

use std::sync::Arc;
use std::time::Duration;

use etcd_client::{Client, Compare, CompareOp, LeaseGrantOptions};
use tokio::sync::watch;
use tokio::time::{sleep, timeout};
use tokio_util::task::AbortOnDropHandle;

use super::etcd::{Error, Etcd};
use super::{Cluster, PAUSE_AFTER_FAILURE};
use crate::config::MAX_MEMBERS;
use crate::records::{
    Capability, Edit, Epoch, Incarnation, Lease, MemberRecord, Report, VERSION, format,
};
use crate::sys::backoff::Backoff;
use crate::sys::clock::{millis, uptime};
use crate::sys::fence::Fence;
use crate::telemetry::NoticeSlot;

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
    _heartbeats: AbortOnDropHandle<()>,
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
        let (etcd, ttl) = (self.cluster.etcd.clone()?, Duration::from_millis(me.ttl_ms));
        self.leases = vec![me.lease];
        let mut views = self.cluster.view();
        let revision = {
            let view = views.wait_for(|view| view.is_whole).await.ok()?;
            let leads =
                me.id == self.id && view.state.leads(&me) && view.state.leadership_epoch() == epoch;
            // A successor would allow only as long for the demotion as the old record says.
            (leads && me.demote_ms >= self.demote_ms)
                .then(|| view.revision_at(&format::member(&me.id)))?
        };
        let fence = Fence::until(uptime() + trusted_part(ttl));
        let mut heartbeats = Heartbeats { etcd, me, fence, report: self.report.clone(), revision };
        loop {
            match heartbeats.beat().await {
                Ok(is_mine) => return is_mine.then(|| heartbeats.start()),
                Err(_) => sleep(PAUSE_AFTER_FAILURE).await,
            }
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
        // The id has 53 bits, so that any JSON tool reads it exactly.
        let lease = Lease(fastrand::i64(1..1 << 53));
        let sent = uptime();
        let (asked, options) =
            (etcd.lease_ttl.as_secs() as i64, LeaseGrantOptions::new().with_id(lease.0));
        let grant = async |mut client: Client| client.lease_grant(asked, Some(options)).await;
        // etcd silently raises a TTL that is below its minimum.
        let ttl = Duration::from_secs(
            etcd.call(etcd.attempt_timeout(), grant).await?.ttl().unsigned_abs(),
        );
        let me = Incarnation {
            id: self.id.clone(),
            lease,
            ttl_ms: millis(ttl),
            demote_ms: self.demote_ms,
        };

        self.leases = replaced.into_iter().chain([lease]).collect();
        // Replacing its own key in one step keeps the member's place in the plan.
        let is_free = etcd.is_leased_to(&format::member(&self.id), replaced.unwrap_or(Lease::NONE));
        let (joined, revision) =
            etcd.write(vec![is_free], &[record(&me, &mut self.report)]).await?;
        if !joined {
            return Ok(None);
        }
        let (fence, report) = (Fence::until(sent + trusted_part(ttl)), self.report.clone());
        let session = Heartbeats { etcd: Arc::clone(&etcd), me, fence, report, revision }.start();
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
        let heartbeats = tokio::spawn(async move {
            report.mark_changed();
            while report.changed().await.is_ok() {
                let record = record(&who, &mut report);
                view.send_if_modified(|view| view.put(record));
            }
        });
        Session { me, fence: Fence::unlimited(), _heartbeats: AbortOnDropHandle::new(heartbeats) }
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

struct Heartbeats {
    etcd: Arc<Etcd>,
    me: Incarnation,
    fence: Fence,
    report: watch::Receiver<Report>,
    /// The revision of the last confirmed heartbeat. An older member key means that etcd was
    /// restored.
    revision: i64,
}

impl Heartbeats {
    fn start(self) -> Session {
        let (me, fence) = (self.me.clone(), self.fence.clone());
        Session { me, fence, _heartbeats: AbortOnDropHandle::new(tokio::spawn(self.run())) }
    }

    async fn run(mut self) {
        let (mut failing, mut sent) = (false, uptime());
        while self.fence.holds() {
            if failing {
                sleep(PAUSE_AFTER_FAILURE).await;
            } else {
                let due_in = (sent + self.etcd.heartbeat_interval()).saturating_sub(uptime());
                let _ = timeout(due_in, self.report.changed()).await;
            }
            sent = uptime();
            let beat = self.beat().await;
            match &beat {
                Ok(true) => {
                    self.fence.extend(sent + trusted_part(Duration::from_millis(self.me.ttl_ms)))
                }
                Ok(false) => self.fence.lapse(),
                Err(error) if !failing => tracing::warn!("a heartbeat failed: {error}"),
                Err(_) => {}
            }
            failing = beat.is_err();
        }
    }

    /// Returns whether the lease is still this member's. A renewal alone is no proof, since an
    /// etcd leader that has been cut off still answers them; a write needs a quorum.
    async fn beat(&mut self) -> Result<bool, Error> {
        let lease = self.me.lease;
        if !self.etcd.renew(lease).await? || !self.fence.holds() {
            return Ok(false);
        }
        let name = format::member(&self.me.id);
        let compares = vec![
            self.etcd.is_leased_to(&name, lease),
            Compare::mod_revision(self.etcd.key(&name), CompareOp::Greater, self.revision - 1),
        ];
        let written;
        (written, self.revision) =
            self.etcd.write(compares, &[record(&self.me, &mut self.report)]).await?;
        Ok(written)
    }
}

/// The TTL, less a margin for clock drift and for the time it takes to stop.
fn trusted_part(ttl: Duration) -> Duration {
    ttl.saturating_sub((ttl / 10).max(Duration::from_millis(500)))
}

fn record(me: &Incarnation, report: &mut watch::Receiver<Report>) -> Edit {
    let report = Report {
        version: Some(VERSION.to_owned()),
        capabilities: Capability::supported(),
        ..report.borrow_and_update().clone()
    };
    Edit::Member(me.id.clone(), Some(MemberRecord { incarnation: me.clone(), report }))
}

/// Tried once: a lease that is not revoked ends by itself.
async fn revoke(etcd: &Etcd, lease: Lease) -> bool {
    etcd.call(etcd.attempt_timeout(), async |mut client| client.lease_revoke(lease.0).await)
        .await
        .is_ok()
}
