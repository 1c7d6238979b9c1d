//! Calls to etcd, each with a deadline. A failed call moves every caller to the next endpoint,
//! because etcd-client's own balancer keeps sending to a dead one.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use etcd_client::{
    Client, Compare, CompareOp, ConnectOptions, GetOptions, KeyValue, PutOptions, ResponseHeader,
    Txn, TxnOp,
};

use super::keys;
use super::view::{Prepared, Record};
use crate::config::{self, Address};
use crate::plan::{Edit, Guard, State};

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("etcd at {endpoint}: {cause}")]
    Unavailable { endpoint: Address, cause: String },
    #[error("cannot read the etcd record {key:?}: {cause}")]
    Unreadable { key: String, cause: String },
}

pub struct Etcd {
    endpoints: Vec<(Address, Client)>,
    current: AtomicUsize,
    pub prefix: String,
    pub lease_ttl: Duration,
}

impl Etcd {
    pub async fn new(cluster: &str, settings: &config::Etcd) -> Result<Self, Error> {
        // An endpoint cut off from its peers must fail rather than go quiet. The pings only clear
        // out dead connections, and etcd drops a client that sends them faster than every 5 s.
        let options = ConnectOptions::default()
            .with_require_leader(true)
            .with_connect_timeout(Duration::from_secs(2))
            .with_keep_alive(Duration::from_secs(6), Duration::from_secs(2));
        let mut endpoints = Vec::new();
        for endpoint in &settings.endpoints {
            let client = Client::connect([endpoint.to_string()], Some(options.clone())).await;
            endpoints
                .push((endpoint.clone(), client.map_err(|error| unavailable(endpoint, &error))?));
        }
        let prefix = format!("/nsqshard/{cluster}/");
        Ok(Self { endpoints, current: 0.into(), prefix, lease_ttl: settings.lease_ttl })
    }

    pub fn heartbeat_interval(&self) -> Duration {
        self.lease_ttl / 5
    }

    /// Short enough to try several endpoints before the lease is in doubt.
    pub fn attempt_timeout(&self) -> Duration {
        (self.lease_ttl / 10).max(Duration::from_millis(400))
    }

    pub async fn call<T>(
        &self,
        deadline: Duration,
        call: impl AsyncFnOnce(Client) -> Result<T, etcd_client::Error>,
    ) -> Result<T, Error> {
        let index = self.current.load(Relaxed);
        let (endpoint, client) = &self.endpoints[index];
        let error = match tokio::time::timeout(deadline, call(client.clone())).await {
            Ok(Ok(answer)) => return Ok(answer),
            Ok(Err(error)) => unavailable(endpoint, &error),
            Err(_) => {
                Error::Unavailable { endpoint: endpoint.clone(), cause: "no answer in time".into() }
            }
        };
        // Unless another failed call has moved on already.
        let _ = self.current.compare_exchange(
            index,
            (index + 1) % self.endpoints.len(),
            Relaxed,
            Relaxed,
        );
        Err(error)
    }

    /// Reads the records once, from the first endpoint that answers.
    pub async fn read(&self) -> Result<State, Error> {
        let mut listing = self.list().await;
        for _ in 1..self.endpoints.len() {
            if listing.is_err() {
                listing = self.list().await;
            }
        }
        let mut state = State::default();
        listing?.1.into_iter().for_each(|record| _ = state.apply(record.edit));
        Ok(state)
    }

    /// Every record, by a linearizable read, and the revision that they stand at.
    pub async fn list(&self) -> Result<(i64, Vec<Record>), Error> {
        let get = async |mut client: Client| {
            client.get(self.prefix.as_str(), Some(GetOptions::new().with_prefix())).await
        };
        let listing = self.call(3 * self.attempt_timeout(), get).await?;
        let records = listing.kvs().iter().filter_map(|pair| self.decode(pair, false).transpose());
        Ok((revision(listing.header()), records.collect::<Result<_, _>>()?))
    }

    pub fn decode(&self, pair: &KeyValue, deleted: bool) -> Result<Option<Record>, Error> {
        let key = String::from_utf8_lossy(pair.key());
        let name = key.strip_prefix(&self.prefix).unwrap_or_default();
        let edit = keys::decode(name, (!deleted).then_some(pair.value()));
        let edit = edit.map_err(|cause| Error::Unreadable { key: key.to_string(), cause })?;
        Ok(edit.map(|edit| Record { edit, revision: pair.mod_revision() }))
    }

    /// Returns the change's revision, or `None` if etcd refused it.
    pub async fn commit(
        &self,
        Prepared { change, revisions }: &Prepared,
    ) -> Result<Option<i64>, Error> {
        let guards = change.guards.iter().map(|guard| match guard {
            Guard::Leads(who) => self.is_leased_to(keys::LEADER, who.lease),
            Guard::Present(who) => self.is_leased_to(&keys::member(&who.id), who.lease),
        });
        let unchanged = change.edits.iter().zip(revisions).map(|(edit, &seen)| {
            Compare::mod_revision(self.key(&keys::name(edit)), CompareOp::Equal, seen)
        });
        let (applied, revision) =
            self.write(guards.chain(unchanged).collect(), &change.edits).await?;
        Ok(applied.then_some(revision))
    }

    /// Returns whether the compares held, and the revision afterwards.
    pub async fn write(
        &self,
        compares: Vec<Compare>,
        edits: &[Edit],
    ) -> Result<(bool, i64), Error> {
        let operation = |edit| match (self.key(&keys::name(edit)), keys::value(edit)) {
            (key, None) => TxnOp::delete(key, None),
            (key, Some(value)) => {
                TxnOp::put(key, value, keys::lease(edit).map(|id| PutOptions::new().with_lease(id)))
            }
        };
        let txn =
            Txn::new().when(compares).and_then(edits.iter().map(operation).collect::<Vec<_>>());
        let answer =
            self.call(self.attempt_timeout(), async |mut client| client.txn(txn).await).await?;
        Ok((answer.succeeded(), revision(answer.header())))
    }

    pub fn is_leased_to(&self, name: &str, lease: i64) -> Compare {
        Compare::lease(self.key(name), CompareOp::Equal, lease)
    }

    pub fn key(&self, name: &str) -> String {
        format!("{}{name}", self.prefix)
    }
}

fn revision(header: Option<&ResponseHeader>) -> i64 {
    header.map_or(0, ResponseHeader::revision)
}

fn unavailable(endpoint: &Address, error: &etcd_client::Error) -> Error {
    let cause = match error {
        etcd_client::Error::GRpcStatus(status) => status.message().to_owned(),
        other => other.to_string(),
    };
    Error::Unavailable { endpoint: endpoint.clone(), cause }
}
