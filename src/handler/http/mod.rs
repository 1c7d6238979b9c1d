//! POSTs each delivery as JSON, over pooled connections.

mod body;

use std::collections::HashMap;
use std::error::Error;
use std::io::{self, ErrorKind};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, SystemTime};

use parking_lot::Mutex;
use reqwest::header::{CONTENT_TYPE, HeaderMap, HeaderValue, RETRY_AFTER};
use reqwest::{Client, Response, Url};
use tokio::io::AsyncReadExt;
use tokio::net::TcpStream;
use tokio::time::timeout;

use self::body::Sent;
use super::erased::timed_out;
use super::{Delivery, Failure, Handler};
use crate::config::Live;
use crate::key::Shard;
use crate::nsq::MessageId;
use crate::sys::tls;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(2);
/// The status alone decides. The body is read for a failure's reason, and so that its connection
/// can be used again, but only this far and this long.
const MAX_ANSWER: usize = 64 << 10;
const ANSWER_PATIENCE: Duration = Duration::from_millis(250);
/// How long a server gets to show that it hangs up on everyone.
const HANG_UP_PATIENCE: Duration = Duration::from_millis(500);
/// Forgetting a suspect costs its message one more call, and nothing else.
const MAX_SUSPECTS: usize = 4096;

/// The count of [`Http::answers`] at the last two times that a new connection was reset under a
/// message.
type Resets = [Option<u64>; 2];

pub struct Http {
    pooled: Client,
    /// Opens a connection for each call.
    unpooled: Client,
    /// The messages under which a connection has broken. They go by `unpooled` from then on.
    suspects: Mutex<HashMap<(Shard, MessageId), Resets>>,
    answers: AtomicU64,
    tls: tls::Files,
    config: Live,
}

impl Http {
    pub fn new(config: Live) -> anyhow::Result<Self> {
        let tls = tls::Files::new("handler", config.borrow().handler.tls.as_ref());
        let client = || {
            tls::http_client(&tls)
                .connect_timeout(CONNECT_TIMEOUT)
                .user_agent(concat!("nsqshard/", env!("CARGO_PKG_VERSION")))
        };
        let (pooled, unpooled) = (client().build()?, client().pool_max_idle_per_host(0).build()?);
        Ok(Self { pooled, unpooled, suspects: Mutex::default(), answers: 0.into(), tls, config })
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
    async fn deliver(&self, delivery: &Delivery) -> Result<Response, Failure> {
        let name = (delivery.shard, delivery.message.id);
        if !self.suspects.lock().contains_key(&name) {
            match self.post(&self.pooled, delivery).await? {
                Ok(response) => return Ok(response),
                Err(error) if error.is_connect() || !delivery.fence.holds() => {
                    return Err(unavailable(error));
                }
                Err(_) => self.suspect(name),
            }
        }
        // Boxed, to keep the future of every call small.
        Box::pin(async {
            match self.post(&self.unpooled, delivery).await? {
                Ok(response) => Ok(response),
                Err(error) if was_reset(&error) && self.is_singled_out(name) => {
                    Err(error.without_url().into())
                }
                Err(error) => Err(self.failure(error).await),
            }
        })
        .await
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
        delivery: &Delivery,
    ) -> Result<reqwest::Result<Response>, Failure> {
        let (url, mut headers, limit) = {
            let settings = &self.config.borrow().handler;
            (settings.url.clone(), settings.headers.clone(), settings.timeout)
        };
        headers.entry(CONTENT_TYPE).or_insert(HeaderValue::from_static("application/json"));
        let json = serde_json::to_vec(delivery).expect("a delivery is plain data");
        let (request, sent) = (client.post(url.expect("validation requires it")), Sent::default());
        let request = request.headers(headers).body(sent.watch(json.into()));
        timeout(limit, request.send()).await.map_err(|_| match sent.get() {
            true => timed_out(limit),
            false => Failure::unavailable("no connection within handler.timeout"),
        })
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
        } else if !was_reset(&error) && hangs_up_unasked(url).await {
            return Failure::unavailable("the server closes each connection before any request");
        }
        if was_reset(&error) { unavailable(error) } else { error.without_url().into() }
    }
}

impl Handler for Http {
    async fn handle(&self, delivery: Delivery) -> Result<(), Failure> {
        let response = self.deliver(&delivery).await?;
        self.answers.fetch_add(1, Relaxed);
        let (status, delay) =
            (response.status(), retry_after(response.headers(), SystemTime::now()));
        let answer = read_some(response).await;
        let reason =
            || format!("HTTP {} {}", status.as_u16(), String::from_utf8_lossy(answer.trim_ascii()));
        match status.as_u16() {
            200..300 => Ok(()),
            422 => Err(Failure::reject(reason())),
            429 | 502..=504 => {
                Err(delay.into_iter().fold(Failure::unavailable(reason()), Failure::after))
            }
            _ => Err(Failure::retry(reason())),
        }
    }

    async fn ready(&self) -> Result<(), Failure> {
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

async fn read_some(mut response: Response) -> Vec<u8> {
    let mut answer = Vec::new();
    let read = async {
        while answer.len() < MAX_ANSWER
            && let Ok(Some(chunk)) = response.chunk().await
        {
            answer.extend_from_slice(&chunk);
        }
    };
    let _ = timeout(ANSWER_PATIENCE, read).await;
    answer
}

fn retry_after(headers: &HeaderMap, now: SystemTime) -> Option<Duration> {
    let text = headers.get(RETRY_AFTER)?.to_str().ok()?.trim();
    let until_date = || httpdate::parse_http_date(text).ok()?.duration_since(now).ok();
    text.parse().map(Duration::from_secs).ok().or_else(until_date)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn retry_after_is_seconds_or_a_date() {
        let cases = [("7", Some(7)), ("Thu, 01 Jan 1970 00:01:00 GMT", Some(60)), ("soon", None)];
        for (text, seconds) in cases {
            let headers = HeaderMap::from_iter([(RETRY_AFTER, text.parse().unwrap())]);
            assert_eq!(
                retry_after(&headers, SystemTime::UNIX_EPOCH),
                seconds.map(Duration::from_secs)
            );
        }
    }
}
