//! The connections to etcd, and which of them a call takes. etcd-client's own balancer is not used,
//! because it keeps sending to a dead endpoint.

use std::collections::BTreeMap;
use std::error::Error as _;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use anyhow::Context;
use etcd_client::{Client, ConnectOptions, Identity, TlsOptions};
use futures_util::StreamExt;
use futures_util::future::{BoxFuture, FutureExt, Shared};
use futures_util::stream::FuturesUnordered;
use parking_lot::Mutex;
use tokio::time::{Instant, sleep_until, timeout};

use super::etcd::Error;
use crate::config::{self, Address};
use crate::sys::tasks::{self, Threads};
use crate::sys::{text_file, tls};

const LOGIN_TIMEOUT: Duration = Duration::from_secs(5);
const MIN_CALL_TIMEOUT: Duration = Duration::from_secs(3);
const SILENCE: &str = "no answer in time";

/// A connection that is being made, or has been. It outlives the call that began it, since etcd may
/// take long to hash a password.
type Login = Shared<BoxFuture<'static, Result<Client, String>>>;

pub struct Connections {
    pub settings: config::Etcd,
    /// A login is dropped when a call fails, so that the next reads the certificates and password
    /// anew.
    logins: Mutex<BTreeMap<Address, Login>>,
    /// The endpoint that answered last.
    current: AtomicUsize,
    /// How long its answers have lately taken, at the most.
    latency: Mutex<Duration>,
}

impl Connections {
    /// Connects to an endpoint only when a call needs it.
    pub fn new(settings: &config::Etcd) -> Self {
        let (logins, current, latency) = Default::default();
        Self { settings: settings.clone(), logins, current, latency }
    }

    /// How long a call waits before it tries elsewhere too. That is short enough to try several
    /// endpoints before the lease is in doubt, but does not double the load on a slow etcd.
    pub fn patience(&self) -> Duration {
        let ttl = self.settings.lease_ttl;
        (2 * *self.latency.lock()).min(ttl / 3).max(ttl / 10).max(Duration::from_millis(400))
    }

    /// Takes the first answer that comes within the TTL. While there is none, it sends the call to
    /// the next endpoint as well, or over a new connection. So etcd may get it more than once.
    pub async fn call<T, F>(&self, call: impl Fn(Client) -> F) -> Result<T, Error>
    where
        F: Future<Output = Result<T, etcd_client::Error>>,
    {
        let (endpoints, first, call) =
            (&self.settings.endpoints, self.current.load(Relaxed), &call);
        let deadline = Instant::now() + self.settings.lease_ttl.max(MIN_CALL_TIMEOUT);
        let (mut attempts, mut tried, mut next_at) = (FuturesUnordered::new(), 0, Instant::now());
        loop {
            let now = Instant::now();
            if next_at <= now && (now < deadline || attempts.is_empty()) {
                let index = (first + tried) % endpoints.len();
                if tried >= endpoints.len() {
                    self.logins
                        .lock()
                        .retain(|to, it| *to != endpoints[index] || it.peek().is_none());
                }
                let answer = self.call_on(&endpoints[index], deadline - now, call);
                attempts.push(answer.map(move |answer| (index, now.elapsed(), answer)));
                (tried, next_at) = (tried + 1, now + self.patience());
            }
            tokio::select! {
                biased;
                Some((index, took, answer)) = attempts.next() => match answer {
                    Ok(answer) => {
                        self.current.store(index, Relaxed);
                        let mut latency = self.latency.lock();
                        *latency = took.max(*latency * 7 / 8);
                        return Ok(answer);
                    }
                    Err(_) if tried < endpoints.len() && Instant::now() < deadline => next_at = Instant::now(),
                    Err(error) if attempts.is_empty() => return Err(error),
                    Err(_) => {}
                },
                () = sleep_until(next_at), if next_at < deadline => {}
            }
        }
    }

    /// Calls this endpoint alone, whichever the other calls use.
    pub async fn call_on<T, F>(
        &self,
        endpoint: &Address,
        limit: Duration,
        call: impl FnOnce(Client) -> F,
    ) -> Result<T, Error>
    where
        F: Future<Output = Result<T, etcd_client::Error>>,
    {
        let begin = || {
            // The connection's own tasks will run where this does.
            let login =
                tasks::spawn_on(Threads::Control, log_in(endpoint.clone(), self.settings.clone()));
            login.map(|it| it.unwrap_or_else(|error| Err(error.to_string()))).boxed().shared()
        };
        let login = self.logins.lock().entry(endpoint.clone()).or_insert_with(begin).clone();
        let attempt = async {
            let client = login.clone().await?;
            match call(client).await {
                Ok(answer) => Ok(answer),
                Err(error) => Err(explain(endpoint, &self.settings, error).boxed().await),
            }
        };
        let outcome = timeout(limit, attempt).await.unwrap_or_else(|_| Err(SILENCE.into()));
        outcome.map_err(|cause| {
            if login.peek().is_some() {
                self.logins.lock().retain(|_, other| !other.ptr_eq(&login));
            }
            Error::Unavailable { endpoint: endpoint.clone(), cause }
        })
    }
}

async fn log_in(endpoint: Address, settings: config::Etcd) -> Result<Client, String> {
    let (options, user) =
        credentials(&endpoint, &settings).await.map_err(|error| format!("{error:#}"))?;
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
async fn credentials(
    endpoint: &Address,
    settings: &config::Etcd,
) -> anyhow::Result<(ConnectOptions, Option<(String, String)>)> {
    let mut options = ConnectOptions::default();
    if let Some(files) = tls_files(endpoint, settings) {
        let (roots, identity) =
            files.off_runtime(|it| Ok((it.roots()?.roots.clone(), it.identity_pem()?))).await?;
        let mut tls = TlsOptions::new().domain_name(&endpoint.host).trust_anchors(roots);
        if let Some((cert, key)) = identity {
            tls = tls.identity(Identity::from_pem(cert, key));
        }
        options = options.with_tls(tls);
    }
    let Some((user, password)) = settings.user.clone().zip(settings.password.as_ref()) else {
        return Ok((options, None));
    };
    let password = text_file::reveal_off_runtime(password).await.context("etcd.password")?;
    Ok((options, Some((user, password))))
}

pub fn tls_files(endpoint: &Address, settings: &config::Etcd) -> Option<tls::Files> {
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
