//! POSTs over pooled connections, and tells a server that failed on a request from one that is down.

use std::collections::HashMap;
use std::error::Error;
use std::io::{self, ErrorKind};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use bytes::Bytes;
use parking_lot::Mutex;
use reqwest::header::{CONTENT_TYPE, HeaderMap, HeaderValue};
use reqwest::{Client, Response, Url};
use tokio::io::AsyncReadExt;
use tokio::net::TcpStream;
use tokio::time::timeout;

use super::body::Sent;
use crate::config::Live;
use crate::handler::erased::timed_out;
use crate::handler::{Delivery, Failure};
use crate::key::Shard;
use crate::nsq::MessageId;
use crate::sys::tls;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(2);
/// How long a server gets to show that it hangs up on everyone.
const HANG_UP_PATIENCE: Duration = Duration::from_millis(500);
/// For this long after that, a hang-up is taken for the same outage, which may have ended since.
const HANG_UP_MEMORY: Duration = Duration::from_secs(3);
/// Forgetting a suspect costs its message one more call, and nothing else.
const MAX_SUSPECTS: usize = 4096;

/// The count of [`Transport::answers`] at the last two times that a new connection was reset under a
/// message.
type Resets = [Option<u64>; 2];

/// A body in JSON, and the headers that go with it.
pub struct Payload {
    pub json: Bytes,
    pub headers: HeaderMap,
}

pub struct Transport {
    pooled: Client,
    /// Opens a connection for each call.
    unpooled: Client,
    /// The messages under which a connection has broken. They go by `unpooled` from then on.
    suspects: Mutex<HashMap<(Shard, MessageId), Resets>>,
    answers: AtomicU64,
    /// When the server was last found to hang up on everyone.
    hung_up_at: Mutex<Option<Instant>>,
    tls: tls::Files,
    config: Live,
}

impl Transport {
    pub fn new(config: Live) -> anyhow::Result<Self> {
        let tls = tls::Files::new("handler", config.borrow().handler.tls.as_ref());
        let client = || {
            tls::http_client(&tls)
                .connect_timeout(CONNECT_TIMEOUT)
                .user_agent(concat!("nsqshard/", env!("CARGO_PKG_VERSION")))
        };
        let (pooled, unpooled) = (client().build()?, client().pool_max_idle_per_host(0).build()?);
        let (suspects, answers, hung_up_at) = Default::default();
        Ok(Self { pooled, unpooled, suspects, answers, hung_up_at, tls, config })
    }

    pub async fn ready(&self) -> Result<(), Failure> {
        let config = Arc::clone(&self.config.borrow());
        let Some(health_url) = config.handler.health_url.clone() else {
            let url = config.handler.url.clone().expect("validation requires it");
            return self.probe(&url).await.map_err(|error| {
                Failure::unavailable(format_args!(
                    "{}:{}: {}",
                    host(&url),
                    port(&url),
                    tls::root_cause(&error)
                ))
            });
        };
        let request = self.pooled.get(health_url).headers(config.handler.headers.clone());
        match request.timeout(CONNECT_TIMEOUT).send().await.map(|response| response.status()) {
            Ok(status) if status.is_success() => Ok(()),
            Ok(status) => {
                Err(Failure::unavailable(format_args!("the health URL answers {status}")))
            }
            Err(error) => Err(self.failure(error).await),
        }
    }

    /// Whether `url` takes a connection, and our certificates if it is HTTPS.
    async fn probe(&self, url: &Url) -> io::Result<()> {
        let connect = async {
            let stream = TcpStream::connect((host(url), port(url))).await?;
            if url.scheme() == "https" { self.tls.probe(host(url), stream).await } else { Ok(()) }
        };
        timeout(CONNECT_TIMEOUT, connect)
            .await
            .map_err(|_| io::Error::other("no answer in time"))?
    }

    /// A server may close an idle connection just as a call goes out on it, and that looks the same
    /// as a handler that failed on the message. So only a new connection can cost an attempt.
    /// A batch goes by its first delivery.
    pub async fn deliver(
        &self,
        delivery: &Delivery,
        payload: &Payload,
    ) -> Result<Response, Failure> {
        let name = (delivery.shard, delivery.message.id);
        if !self.suspects.lock().contains_key(&name) {
            match self.post(&self.pooled, payload).await? {
                Ok(response) => return Ok(response),
                Err(error) if error.is_connect() || !delivery.fence.holds() => {
                    return Err(unavailable(error));
                }
                Err(_) => self.suspect(name),
            }
        }
        // Boxed, to keep the future of every call small.
        Box::pin(async {
            match self.post(&self.unpooled, payload).await? {
                Ok(response) => Ok(response),
                Err(error) if was_reset(&error) && self.is_singled_out(name) => {
                    Err(error.without_url().into())
                }
                Err(error) => Err(self.failure(error).await),
            }
        })
        .await
    }

    /// For what is sent only once, and so must not meet a connection that was closed as idle.
    pub async fn post_on_a_new_connection(&self, payload: &Payload) -> Result<Response, Failure> {
        self.post(&self.unpooled, payload).await?.map_err(unavailable)
    }

    /// For a reset. Whether the server has answered others between this message's resets, as one
    /// does that refuses a body unread. Once is not enough: that also happens as an outage ends.
    fn is_singled_out(&self, name: (Shard, MessageId)) -> bool {
        let (now, mut suspects) = (Some(self.answers.load(Relaxed)), self.suspects.lock());
        let Some(resets) = suspects.get_mut(&name) else { return false };
        let [earlier, last] = std::mem::replace(resets, [resets[1], now]);
        earlier.is_some() && earlier != last && last != now
    }

    fn suspect(&self, name: (Shard, MessageId)) {
        let mut suspects = self.suspects.lock();
        if suspects.len() == MAX_SUSPECTS {
            suspects.clear();
        }
        suspects.insert(name, [None; 2]);
    }

    /// The outer error is that of `handler.timeout`.
    async fn post(
        &self,
        client: &Client,
        payload: &Payload,
    ) -> Result<reqwest::Result<Response>, Failure> {
        let (url, mut headers, limit) = {
            let settings = &self.config.borrow().handler;
            (settings.url.clone(), settings.headers.clone(), settings.timeout)
        };
        headers.entry(CONTENT_TYPE).or_insert(HeaderValue::from_static("application/json"));
        headers.extend(payload.headers.clone());
        let (request, sent) = (client.post(url.expect("validation requires it")), Sent::default());
        let request = request.headers(headers).body(sent.watch(payload.json.clone()));
        let response = timeout(limit, request.send()).await.map_err(|_| match sent.get() {
            true => timed_out(limit),
            false => Failure::unavailable("no connection within handler.timeout"),
        })?;
        self.answers.fetch_add(response.is_ok().into(), Relaxed);
        Ok(response)
    }

    /// For a request on a new connection. It uses an attempt only if the server has read it.
    async fn failure(&self, error: reqwest::Error) -> Failure {
        let Some(url) = error.url().filter(|_| !error.is_connect() && tls::fault(&error).is_none())
        else {
            return unavailable(error);
        };
        if url.scheme() == "https" {
            // A refused certificate may show only as a broken connection.
            if let Some(refusal) = self.tls.refusal(host(url), port(url)).await {
                return Failure::unavailable(refusal);
            }
        } else if !was_reset(&error) && self.hangs_up_on_everyone(url).await {
            return Failure::unavailable("the server closes each connection before any request");
        }
        if was_reset(&error) { unavailable(error) } else { error.without_url().into() }
    }

    async fn hangs_up_on_everyone(&self, url: &Url) -> bool {
        let has_lately = self.hung_up_at.lock().is_some_and(|at| at.elapsed() < HANG_UP_MEMORY);
        let does_now = hangs_up_unasked(url).await;
        if does_now {
            *self.hung_up_at.lock() = Some(Instant::now());
        }
        does_now || has_lately
    }
}

fn unavailable(error: reqwest::Error) -> Failure {
    match tls::fault(&error) {
        Some(_) => Failure::unavailable(tls::root_cause(&error)),
        // The URL is left out, since it may hold a password.
        None => Failure::unavailable(Failure::from(error.without_url()).reason),
    }
}

/// TCP resets a connection that is closed with its input unread, or that was never accepted.
fn was_reset(error: &reqwest::Error) -> bool {
    let mut causes = std::iter::successors(error.source(), |&cause| cause.source());
    let cause = causes.find_map(|cause| cause.downcast_ref::<io::Error>());
    cause.is_some_and(|it| matches!(it.kind(), ErrorKind::ConnectionReset | ErrorKind::BrokenPipe))
}

/// As a TCP proxy does while the service behind it is down.
async fn hangs_up_unasked(url: &Url) -> bool {
    let hangs_up = async {
        let Ok(mut stream) = TcpStream::connect((host(url), port(url))).await else { return false };
        matches!(stream.read(&mut [0]).await, Ok(0) | Err(_))
    };
    timeout(HANG_UP_PATIENCE, hangs_up).await.unwrap_or(false)
}

fn host(url: &Url) -> &str {
    url.host_str().unwrap_or_default().trim_matches(['[', ']'])
}

fn port(url: &Url) -> u16 {
    url.port_or_known_default().unwrap_or_default()
}
