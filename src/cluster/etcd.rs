//! Calls to etcd, each with a deadline. A failed call moves every caller to the next endpoint,
//! because etcd-client's own balancer keeps sending to a dead one.

use std::collections::BTreeMap;
use std::error::Error as _;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use anyhow::Context;
use etcd_client::{
    Client, Compare, CompareOp, ConnectOptions, GetOptions, Identity, KeyValue, PutOptions,
    ResponseHeader, TlsOptions, Txn, TxnOp,
};
use futures_util::future::{BoxFuture, FutureExt, Shared};
use parking_lot::Mutex;
use tokio::time::timeout;

use super::view::{Prepared, Record};
use crate::config::{self, Address};
use crate::records::{Edit, Guard, Lease, format};
use crate::sys::{text_file, tls};

const LOGIN_TIMEOUT: Duration = Duration::from_secs(5);
const SILENCE: &str = "no answer in time";

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("etcd at {endpoint}: {cause}")]
    Unavailable { endpoint: Address, cause: String },
    #[error("cannot read the etcd record {key:?}: {cause}")]
    Unreadable { key: String, cause: String },
}

/// A connection that is being made, or has been. It outlives the call that began it, since etcd may
/// take longer to hash a password than that call's deadline allows.
type Login = Shared<BoxFuture<'static, Result<Client, String>>>;

pub struct Etcd {
    settings: config::Etcd,
    /// A login is dropped when a call fails, so that the next reads the certificates and password
    /// anew.
    logins: Mutex<BTreeMap<Address, Login>>,
    current: AtomicUsize,
    /// The revision of each record that was passed over, so that it is warned of only once.
    passed_over: Mutex<BTreeMap<String, i64>>,
    pub prefix: String,
    pub lease_ttl: Duration,
}

impl Etcd {
    /// Connects to an endpoint only when a call needs it.
    pub fn new(cluster: &str, settings: &config::Etcd) -> Self {
        Self {
            settings: settings.clone(),
            logins: Mutex::default(),
            current: 0.into(),
            passed_over: Mutex::default(),
            prefix: format!("/nsqshard/{cluster}/"),
            lease_ttl: settings.lease_ttl,
        }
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
        let (endpoints, index) = (&self.settings.endpoints, self.current.load(Relaxed));
        self.call_on(&endpoints[index], deadline, call).await.inspect_err(|_| {
            // Moves to the next endpoint, unless another failed call has done so already.
            let next = (index + 1) % endpoints.len();
            let _ = self.current.compare_exchange(index, next, Relaxed, Relaxed);
        })
    }

    /// Calls this endpoint, whichever the other calls use.
    pub async fn call_on<T>(
        &self,
        endpoint: &Address,
        deadline: Duration,
        call: impl AsyncFnOnce(Client) -> Result<T, etcd_client::Error>,
    ) -> Result<T, Error> {
        let begin = || log_in(endpoint.clone(), self.settings.clone()).boxed().shared();
        let login = self.logins.lock().entry(endpoint.clone()).or_insert_with(begin).clone();
        let attempt = async {
            let client = login.clone().await?;
            match call(client).await {
                Ok(answer) => Ok(answer),
                Err(error) => Err(explain(endpoint, &self.settings, error).boxed().await),
            }
        };
        let outcome = timeout(deadline, attempt).await.unwrap_or_else(|_| Err(SILENCE.into()));
        outcome.map_err(|cause| {
            if login.peek().is_some() {
                self.logins.lock().retain(|_, other| !other.ptr_eq(&login));
            }
            Error::Unavailable { endpoint: endpoint.clone(), cause }
        })
    }

    /// Renews a lease once. Returns whether etcd still had it.
    pub async fn renew(&self, lease: Lease) -> Result<bool, Error> {
        let renew = async |mut client: Client| {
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
        self.call(self.attempt_timeout(), renew).await
    }

    /// As [`Self::list`], from the first endpoint that answers.
    pub async fn list_from_any_endpoint(&self) -> Result<(i64, Vec<Record>), Error> {
        let mut listing = self.list().await;
        for _ in 1..self.settings.endpoints.len() {
            if listing.is_err() {
                listing = self.list().await;
            }
        }
        listing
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
            // A compare over a prefix holds only if it holds for every key there.
            Guard::NoNewMember => {
                let members = self.key(&format::member(""));
                Some(Compare::create_revision(members, CompareOp::Less, seen + 1).with_prefix())
            }
            // Its key is in `unchanged`, which is compared below.
            Guard::Unchanged(_) => None,
        });
        let unchanged = unchanged.iter().map(|(name, revision)| {
            Compare::mod_revision(self.key(name), CompareOp::Equal, *revision)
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
        let answer =
            self.call(self.attempt_timeout(), async |mut client| client.txn(txn).await).await?;
        Ok((answer.succeeded(), revision(answer.header())))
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

async fn log_in(endpoint: Address, settings: config::Etcd) -> Result<Client, String> {
    let (options, user) =
        credentials(&endpoint, &settings).map_err(|error| format!("{error:#}"))?;
    // An endpoint cut off from its peers must fail rather than go quiet. The pings only clear
    // out dead connections, and etcd drops a client that sends them faster than every 5 s.
    let options = options
        .with_require_leader(true)
        .with_connect_timeout(Duration::from_secs(2))
        .with_keep_alive(Duration::from_secs(6), Duration::from_secs(2))
        .with_auto_token_refresh(true);
    let connect = async {
        let connected = Client::connect([endpoint.to_string()], Some(options)).await;
        let mut client = connected.map_err(|error| error.to_string())?;
        match client.update_user(user).await {
            // Not an error, so that members can be given their password before `auth enable`.
            Err(etcd_client::Error::GRpcStatus(status))
                if status.message().ends_with("authentication is not enabled") =>
            {
                Ok(client)
            }
            Err(error) => Err(explain(&endpoint, &settings, error).await),
            Ok(()) => Ok(client),
        }
    };
    timeout(LOGIN_TIMEOUT, connect).await.unwrap_or_else(|_| Err(SILENCE.into()))
}

/// The certificates, and the user with the password, as their files are now.
fn credentials(
    endpoint: &Address,
    settings: &config::Etcd,
) -> anyhow::Result<(ConnectOptions, Option<(String, String)>)> {
    let mut options = ConnectOptions::default();
    if let Some(files) = tls_files(endpoint, settings) {
        let roots = files.roots()?.roots.clone();
        let mut tls = TlsOptions::new().domain_name(&endpoint.host).trust_anchors(roots);
        if let Some((cert, key)) = files.identity_pem()? {
            tls = tls.identity(Identity::from_pem(cert, key));
        }
        options = options.with_tls(tls);
    }
    let password = settings.password.as_ref().map(text_file::reveal).transpose();
    Ok((options, settings.user.clone().zip(password.context("etcd.password")?)))
}

fn tls_files(endpoint: &Address, settings: &config::Etcd) -> Option<tls::Files> {
    let paths = settings.tls.as_ref();
    (endpoint.https || paths.is_some()).then(|| tls::Files::new("etcd", paths))
}

async fn explain(endpoint: &Address, settings: &config::Etcd, error: etcd_client::Error) -> String {
    let etcd_client::Error::GRpcStatus(status) = error else { return error.to_string() };
    let Some(broken) = status.source() else {
        return match status.message() {
            "etcdserver: user name is empty" => "it requires etcd.user and etcd.password".into(),
            message => message.into(),
        };
    };
    let cause = tls::root_cause(broken);
    let Some(files) = tls_files(endpoint, settings) else {
        let hung_up = status.message() != "tcp connect error" && status.message() != "dns error";
        return if hung_up { format!("{cause}; if it serves TLS, set etcd.tls") } else { cause };
    };
    // HTTP/2 reports a refused client certificate as a broken connection.
    files.refusal(&endpoint.host, endpoint.port).await.unwrap_or(cause)
}
