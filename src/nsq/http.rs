//! The HTTP APIs of nsqd and nsqlookupd.

use std::collections::BTreeSet;
use std::error::Error as _;
use std::time::Duration;

use reqwest::{Method, Response, StatusCode};
use serde::Deserialize;
use serde::de::DeserializeOwned;

use crate::config::{self, Address, Nsqd};

const TIMEOUT: Duration = Duration::from_secs(2);

#[derive(Debug, thiserror::Error)]
#[error("no valid answer from http://{server}{path}: {cause}")]
pub struct HttpError {
    server: Address,
    path: &'static str,
    cause: String,
    status: Option<StatusCode>,
}

impl HttpError {
    fn new(server: &Address, path: &'static str, error: reqwest::Error) -> Self {
        let (status, error) = (error.status(), error.without_url());
        let root = std::iter::successors(error.source(), |&cause| cause.source()).last();
        let cause = root.map_or_else(|| error.to_string(), ToString::to_string);
        Self { server: server.clone(), path, cause, status }
    }
}

#[derive(Clone, Debug, Default, Deserialize)]
pub struct TopicStats {
    pub topic_name: String,
    pub depth: u64,
    pub backend_depth: u64,
    pub paused: bool,
    #[serde(deserialize_with = "or_empty")]
    pub channels: Vec<ChannelStats>,
}

#[derive(Clone, Debug, Default, Deserialize)]
pub struct ChannelStats {
    pub channel_name: String,
    pub depth: u64,
    pub backend_depth: u64,
    pub in_flight_count: usize,
    pub deferred_count: u64,
    pub message_count: u64,
    pub requeue_count: u64,
    pub timeout_count: u64,
    pub paused: bool,
    #[serde(deserialize_with = "or_empty")]
    pub clients: Vec<ClientStats>,
}

#[derive(Clone, Debug, Default, Deserialize)]
pub struct ClientStats {
    pub client_id: String,
    pub remote_address: String,
    pub ready_count: i64,
    pub in_flight_count: i64,
}

impl TopicStats {
    pub fn channel(&self, name: &str) -> Option<&ChannelStats> {
        self.channels.iter().find(|channel| channel.channel_name == name)
    }

    /// Everything that the consumers of `channel` have yet to finish.
    pub fn backlog(&self, channel: &str) -> u64 {
        let unfinished =
            |of: &ChannelStats| of.depth + of.in_flight_count as u64 + of.deferred_count;
        self.depth + self.channel(channel).map_or(0, unfinished)
    }

    /// The channel that is furthest behind.
    pub fn slowest_channel(&self) -> Option<&str> {
        self.channels
            .iter()
            .map(|it| it.channel_name.as_str())
            .max_by_key(|name| self.backlog(name))
    }

    /// What deleting the topic would take from the channel that is furthest behind.
    pub fn worst_backlog(&self) -> u64 {
        self.backlog(self.slowest_channel().unwrap_or_default())
    }
}

/// Go writes an empty list as `null`.
fn or_empty<'de, D: serde::Deserializer<'de>, T: Deserialize<'de>>(
    input: D,
) -> Result<Vec<T>, D::Error> {
    Option::deserialize(input).map(Option::unwrap_or_default)
}

#[derive(Clone)]
pub struct Http(reqwest::Client);

impl Http {
    pub fn new(_settings: &config::Nsq) -> Self {
        // No proxy: the TCP connections to the same servers use none.
        let client = reqwest::Client::builder().no_proxy().timeout(TIMEOUT).build();
        Self(client.expect("a client with no TLS always builds"))
    }

    /// Every topic on `nsqd`, without client lists.
    pub async fn topics(&self, nsqd: &Nsqd) -> Result<Vec<TopicStats>, HttpError> {
        self.stats(nsqd, ("include_clients", "false")).await
    }

    /// A topic that does not exist reads as empty.
    pub async fn topic(&self, nsqd: &Nsqd, topic: &str) -> Result<TopicStats, HttpError> {
        Ok(self.stats(nsqd, ("topic", topic)).await?.pop().unwrap_or_default())
    }

    async fn stats(&self, nsqd: &Nsqd, filter: (&str, &str)) -> Result<Vec<TopicStats>, HttpError> {
        #[derive(Deserialize)]
        struct Stats {
            #[serde(deserialize_with = "or_empty")]
            topics: Vec<TopicStats>,
        }
        let query = [("format", "json"), ("include_mem", "false"), filter];
        Ok(self.get::<Stats>(&nsqd.http, "/stats", &query).await?.topics)
    }

    /// The same for one nsqd under any of its names, and different for any other.
    pub async fn identity(&self, nsqd: &Nsqd) -> Result<String, HttpError> {
        self.get::<serde_json::Value>(&nsqd.http, "/info", &[]).await.map(|info| info.to_string())
    }

    pub async fn mem_queue_size(&self, nsqd: &Nsqd) -> Result<usize, HttpError> {
        self.get(&nsqd.http, "/config/mem_queue_size", &[]).await
    }

    pub async fn max_msg_size(&self, nsqd: &Nsqd) -> Result<usize, HttpError> {
        self.get(&nsqd.http, "/config/max_msg_size", &[]).await
    }

    pub async fn max_body_size(&self, nsqd: &Nsqd) -> Result<usize, HttpError> {
        self.get(&nsqd.http, "/config/max_body_size", &[]).await
    }

    /// Creates what is missing of these (topic, channel) pairs.
    pub async fn ensure(&self, nsqd: &Nsqd, wanted: &[(String, String)]) -> Result<(), HttpError> {
        // Each creation makes nsqd rewrite its metadata file, so look first.
        let topics = if wanted.is_empty() { Vec::new() } else { self.topics(nsqd).await? };
        let existing: BTreeSet<_> = (topics.iter())
            .flat_map(|topic| topic.channels.iter().map(|of| (&topic.topic_name, &of.channel_name)))
            .collect();
        for (topic, channel) in wanted.iter().filter(|(t, c)| !existing.contains(&(t, c))) {
            let query = [("topic", topic.as_str()), ("channel", channel.as_str())];
            self.request(Method::POST, &nsqd.http, "/topic/create", &query).await?;
            self.request(Method::POST, &nsqd.http, "/channel/create", &query).await?;
        }
        Ok(())
    }

    /// Whatever is in it is lost.
    pub async fn delete_topic(&self, nsqd: &Nsqd, topic: &str) -> Result<(), HttpError> {
        self.request(Method::POST, &nsqd.http, "/topic/delete", &[("topic", topic)]).await.map(drop)
    }

    pub async fn delete_channel(
        &self,
        nsqd: &Nsqd,
        topic: &str,
        channel: &str,
    ) -> Result<(), HttpError> {
        let query = [("topic", topic), ("channel", channel)];
        self.request(Method::POST, &nsqd.http, "/channel/delete", &query).await.map(drop)
    }

    /// Every nsqd that `lookupd` knows to hold `topic`.
    pub async fn lookup(&self, lookupd: &Address, topic: &str) -> Result<Vec<Nsqd>, HttpError> {
        #[derive(Deserialize)]
        struct Lookup {
            #[serde(deserialize_with = "or_empty")]
            producers: Vec<Producer>,
        }
        #[derive(Deserialize)]
        struct Producer {
            broadcast_address: String,
            tcp_port: u16,
            http_port: u16,
        }
        let as_nsqd = |Producer { broadcast_address: host, tcp_port, http_port }| Nsqd {
            tcp: Address { host: host.clone(), port: tcp_port },
            http: Address { host, port: http_port },
        };
        match self.get::<Lookup>(lookupd, "/lookup", &[("topic", topic)]).await {
            Ok(found) => Ok(found.producers.into_iter().map(as_nsqd).collect()),
            Err(error) if error.status == Some(StatusCode::NOT_FOUND) => {
                // An nsqd's port gives 404 too, but only a lookupd lists nodes.
                self.request(Method::GET, lookupd, "/nodes", &[]).await.map(|_| Vec::new())
            }
            Err(error) => Err(error),
        }
    }

    async fn get<T: DeserializeOwned>(
        &self,
        server: &Address,
        path: &'static str,
        query: &[(&str, &str)],
    ) -> Result<T, HttpError> {
        let response = self.request(Method::GET, server, path, query).await?;
        response.json().await.map_err(|error| HttpError::new(server, path, error))
    }

    async fn request(
        &self,
        method: Method,
        server: &Address,
        path: &'static str,
        query: &[(&str, &str)],
    ) -> Result<Response, HttpError> {
        let sent = self.0.request(method, format!("http://{server}{path}")).query(query).send();
        let response = sent.await.and_then(Response::error_for_status);
        response.map_err(|error| HttpError::new(server, path, error))
    }
}
