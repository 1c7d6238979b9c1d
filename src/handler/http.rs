//! POSTs each delivery as JSON, over pooled connections.

use std::io;
use std::time::{Duration, SystemTime};

use reqwest::header::{HeaderMap, RETRY_AFTER};
use reqwest::{Client, Method, RequestBuilder, Response, Url};
use tokio::net::TcpStream;
use tokio::time::timeout;

use super::{Delivery, Failure, Handler};
use crate::config::{self, Live};
use crate::sys::tls;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(2);
/// An answer is read so that its connection can be used again, but only this far.
const MAX_ANSWER: usize = 64 << 10;

pub struct Http {
    client: Client,
    tls: tls::Files,
    config: Live,
}

impl Http {
    pub fn new(config: Live) -> anyhow::Result<Self> {
        let tls = tls::Files::new("handler", config.borrow().handler.tls.as_ref());
        let client = tls::http_client(&tls)
            .connect_timeout(CONNECT_TIMEOUT)
            .user_agent(concat!("nsqshard/", env!("CARGO_PKG_VERSION")));
        Ok(Self { client: client.build()?, tls, config })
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

    /// A refused certificate is not the message's fault, and must not use up its attempts.
    async fn failure(&self, error: reqwest::Error) -> Failure {
        if tls::fault(&error).is_some() {
            return Failure::unavailable(tls::root_cause(&error));
        }
        let never_sent = error.is_connect();
        // The refusal may show only as a broken connection.
        if let Some(url) = error.url().filter(|url| !never_sent && url.scheme() == "https")
            && let Some(refusal) = self.tls.refusal(host(url), port(url)).await
        {
            return Failure::unavailable(refusal);
        }
        // The URL is left out, since it may hold a password.
        let failure = Failure::from(error.without_url());
        if never_sent { Failure::unavailable(failure.reason) } else { failure }
    }

    async fn send(&self, request: RequestBuilder) -> Result<Response, Failure> {
        match request.send().await {
            Ok(response) => Ok(response),
            // Boxed, to keep the future of every call small.
            Err(error) => Err(Box::pin(self.failure(error)).await),
        }
    }

    /// A request to the URL that `pick` takes from the settings in force, if there is one.
    fn request(
        &self,
        method: Method,
        pick: fn(&config::Handler) -> &Option<Url>,
    ) -> Option<RequestBuilder> {
        let config = self.config.borrow();
        let url = pick(&config.handler).clone()?;
        Some(self.client.request(method, url).headers(config.handler.headers.clone()))
    }
}

impl Handler for Http {
    async fn handle(&self, delivery: Delivery) -> Result<(), Failure> {
        let request = self.request(Method::POST, |it| &it.url).expect("validation requires it");
        let response = self.send(request.json(&delivery)).await?;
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
        let Some(request) = self.request(Method::GET, |it| &it.health_url) else {
            let url = self.config.borrow().handler.url.clone().expect("validation requires it");
            return self.probe(&url).await.map_err(|error| {
                Failure::unavailable(format_args!(
                    "{}:{}: {}",
                    host(&url),
                    port(&url),
                    tls::root_cause(&error)
                ))
            });
        };
        match self.send(request.timeout(CONNECT_TIMEOUT)).await?.status() {
            status if status.is_success() => Ok(()),
            status => Err(Failure::unavailable(format_args!("the health URL answers {status}"))),
        }
    }
}

fn host(url: &Url) -> &str {
    url.host_str().unwrap_or_default().trim_matches(['[', ']'])
}

fn port(url: &Url) -> u16 {
    url.port_or_known_default().unwrap_or_default()
}

async fn read_some(mut response: Response) -> Vec<u8> {
    let mut answer = Vec::new();
    while answer.len() < MAX_ANSWER
        && let Ok(Some(chunk)) = response.chunk().await
    {
        answer.extend_from_slice(&chunk);
    }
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
