//! The calls that a cluster makes of etcd.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use etcd_client::{
    Client, Compare, CompareOp, GetOptions, KeyValue, LeaseGrantOptions, PutOptions,
    ResponseHeader, Txn, TxnOp,
};
use parking_lot::Mutex;

use super::connections::Connections;
use super::view::{Prepared, Record};
use crate::config::{self, Address};
use crate::records::{Edit, Guard, Lease, format};

/// Records in one page of a listing.
const PAGE: i64 = 500;
/// In place of the client's 4 MiB, which a page or a watch's answer can pass.
pub const MAX_ANSWER_BYTES: usize = i32::MAX as usize;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("etcd at {endpoint}: {cause}")]
    Unavailable { endpoint: Address, cause: String },
    #[error("etcd did not answer a write in time, and refused it when it was sent again")]
    Unconfirmed,
    #[error("cannot read the etcd record {key:?}: {cause}")]
    Unreadable { key: String, cause: String },
}

pub struct Written {
    pub is_applied: bool,
    pub revision: i64,
    /// If so, a refusal may be of the second copy of a write that was applied.
    was_repeated: bool,
}

pub struct Etcd {
    pub connections: Connections,
    /// The revision of each record that was passed over, so that it is warned of only once.
    passed_over: Mutex<BTreeMap<String, i64>>,
    pub prefix: String,
    pub lease_ttl: Duration,
}

impl Etcd {
    pub fn new(cluster: &str, settings: &config::Etcd) -> Self {
        Self {
            connections: Connections::new(settings),
            passed_over: Mutex::default(),
            prefix: format!("/nsqshard/{cluster}/"),
            lease_ttl: settings.lease_ttl,
        }
    }

    pub fn heartbeat_interval(&self) -> Duration {
        self.lease_ttl / 5
    }

    /// Returns the lease and its TTL, since etcd silently raises one that is below its minimum.
    pub async fn grant(&self, ttl: Duration) -> Result<(Lease, Duration), Error> {
        let grant = |mut client: Client| async move {
            // The id has 53 bits, so that any JSON tool reads it exactly.
            let options = LeaseGrantOptions::new().with_id(fastrand::i64(1..1 << 53));
            client.lease_grant(ttl.as_secs() as i64, Some(options)).await
        };
        let granted = self.connections.call(grant).await?;
        Ok((Lease(granted.id()), Duration::from_secs(granted.ttl().unsigned_abs())))
    }

    /// Renews a lease once. Returns whether etcd still had it.
    pub async fn renew(&self, lease: Lease) -> Result<bool, Error> {
        let renew = |mut client: Client| async move {
            let mut renewed = client.lease_keep_alive(lease.0).await;
            // etcd-client replaces an expired token itself, except when it learns so on a stream.
            if let Err(etcd_client::Error::GRpcStatus(status)) = &renewed
                && status.message() == "etcdserver: invalid auth token"
            {
                client.refresh_token().await?;
                renewed = client.lease_keep_alive(lease.0).await;
            }
            match renewed {
                Err(etcd_client::Error::LeaseKeepAliveError(why)) if why == "lease not found" => {
                    Ok(false)
                }
                renewed => renewed.map(|_| true),
            }
        };
        self.connections.call(renew).await
    }

    /// Every record, by a linearizable read, and the revision that they stand at.
    pub async fn list(&self) -> Result<(i64, Vec<Record>), Error> {
        // The prefix ends in a slash, which `0` follows.
        let end = format!("{}0", self.prefix.trim_end_matches('/'));
        let (mut start, mut listed_at, mut records) =
            (self.prefix.clone().into_bytes(), 0, Vec::new());
        loop {
            let options = GetOptions::new()
                .with_range(end.as_str())
                .with_limit(PAGE)
                .with_revision(listed_at);
            let get = |client: Client| {
                let (start, options) = (start.clone(), options.clone());
                let mut client = client.kv_client().max_decoding_message_size(MAX_ANSWER_BYTES);
                async move { client.get(start, Some(options)).await }
            };
            let page = self.connections.call(get).await?;
            if listed_at == 0 {
                listed_at = revision(page.header());
            }
            for pair in page.kvs() {
                records.extend(self.decode(pair, false)?);
            }
            match page.kvs().last().filter(|_| page.more()) {
                Some(last) => start = [last.key(), b"\0"].concat(),
                None => return Ok((listed_at, records)),
            }
        }
    }

    pub fn decode(&self, pair: &KeyValue, deleted: bool) -> Result<Option<Record>, Error> {
        let key = String::from_utf8_lossy(pair.key());
        let name = key.strip_prefix(&self.prefix).unwrap_or_default();
        let revision = pair.mod_revision();
        let edit = match format::decode(name, (!deleted).then_some(pair.value())) {
            Ok(edit) => edit,
            Err(cause) => {
                let error = Error::Unreadable { key: key.to_string(), cause };
                let Some(omission) = format::omission(name) else { return Err(error) };
                if self.passed_over.lock().insert(name.to_owned(), revision) != Some(revision) {
                    tracing::warn!("{error}; passing over it");
                }
                Some(omission)
            }
        };
        Ok(edit.map(|edit| Record { edit, revision, exists: !deleted }))
    }

    /// Returns the change's revision, or `None` if etcd refused it.
    pub async fn commit(
        &self,
        Prepared { change, seen, unchanged }: &Prepared,
    ) -> Result<Option<i64>, Error> {
        let guards = change.guards.iter().filter_map(|guard| match guard {
            Guard::Leads(who) => Some(self.is_leased_to(format::LEADER, who.lease)),
            Guard::Present(who) => Some(self.is_leased_to(&format::member(&who.id), who.lease)),
            Guard::NoNewMember => Some(self.no_member_since(*seen)),
            // Its key is in `unchanged`, which is compared below.
            Guard::Unchanged(_) => None,
        });
        let unchanged = unchanged.iter().map(|(name, revision)| {
            Compare::mod_revision(self.key(name), CompareOp::Equal, *revision)
        });
        match self.write(guards.chain(unchanged).collect(), &change.edits).await? {
            Written { is_applied: false, was_repeated: true, .. } => Err(Error::Unconfirmed),
            Written { is_applied, revision, .. } => Ok(is_applied.then_some(revision)),
        }
    }

    /// It is applied if the compares hold.
    pub async fn write(&self, compares: Vec<Compare>, edits: &[Edit]) -> Result<Written, Error> {
        let operation = |edit| match (self.key(&format::name(edit)), format::value(edit)) {
            (key, None) => TxnOp::delete(key, None),
            (key, Some(value)) => TxnOp::put(
                key,
                value,
                format::lease(edit).map(|id| PutOptions::new().with_lease(id.0)),
            ),
        };
        let txn =
            Txn::new().when(compares).and_then(edits.iter().map(operation).collect::<Vec<_>>());
        let sent = AtomicUsize::new(0);
        let send = |mut client: Client| {
            sent.fetch_add(1, Relaxed);
            let txn = txn.clone();
            async move { client.txn(txn).await }
        };
        let answer = self.connections.call(send).await?;
        let (is_applied, was_repeated) = (answer.succeeded(), sent.into_inner() > 1);
        Ok(Written { is_applied, revision: revision(answer.header()), was_repeated })
    }

    /// A compare over a prefix holds only if it holds for every key there.
    pub fn no_member_since(&self, revision: i64) -> Compare {
        let members = self.key(&format::member(""));
        Compare::create_revision(members, CompareOp::Less, revision + 1).with_prefix()
    }

    pub fn is_leased_to(&self, name: &str, lease: Lease) -> Compare {
        Compare::lease(self.key(name), CompareOp::Equal, lease.0)
    }

    pub fn key(&self, name: &str) -> String {
        format!("{}{name}", self.prefix)
    }
}

fn revision(header: Option<&ResponseHeader>) -> i64 {
    header.map_or(0, ResponseHeader::revision)
}
