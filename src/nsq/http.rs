//! The HTTP APIs of nsqd and nsqlookupd.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use bytes::Bytes;
use parking_lot::Mutex;
use reqwest::header::DATE;
use reqwest::{Method, Response, StatusCode};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use tokio::sync::Semaphore;
use tokio::time::timeout;

use super::stats::{Info, Lookup, Stats, TopicStats, TopicsByName, by_name, or_empty};
use crate::config::{self, Address, Nsqd};
use crate::sys::tls;

const TIMEOUT: Duration = Duration::from_secs(2);
/// Otherwise a thousand shards that start together would each open, and keep, a connection.
const READS_PER_SERVER: usize = 16;

#[derive(Debug, thiserror::Error)]
#[error("no valid answer from {}{path}: {cause}", server.url())]
pub struct HttpError {
    server: Address,
    path: &'static str,
    cause: String,
    status: Option<StatusCode>,
}

impl HttpError {
    fn new(server: &Address, path: &'static str, error: reqwest::Error) -> Self {
        let (status, error) = (error.status(), error.without_url());
        let cause = tls::root_cause(&error);
        Self { server: server.clone(), path, cause, status }
    }
}

pub struct Counters {
    answer: Bytes,
    pub topics: Arc<TopicsByName>,
}

#[derive(Clone)]
pub struct Http {
    client: reqwest::Client,
    tls: tls::Files,
    has_tls: bool,
    /// For each HTTP port that requires TLS, the HTTPS port that it named.
    upgrades: Arc<Mutex<BTreeMap<Address, Address>>>,
    /// Limits the concurrent reads of each server.
    read_slots: Arc<Mutex<BTreeMap<Address, Arc<Semaphore>>>>,
}

impl Http {
    pub fn new(settings: &config::Nsq) -> Self {
        let tls = tls::Files::new("nsq", settings.tls.as_ref());
        let client = tls::http_client(&tls);
        Self {
            client: client.timeout(TIMEOUT).build().expect("it reads no file until it connects"),
            tls,
            has_tls: settings.tls.is_some(),
            upgrades: Arc::default(),
            read_slots: Arc::default(),
        }
    }

    /// Every topic on `nsqd`, without client lists.
    pub async fn topics(&self, nsqd: &Nsqd) -> Result<Vec<TopicStats>, HttpError> {
        Ok(self.stats(nsqd, &[("include_clients", "false")]).await?.topics)
    }

    /// Every topic on `nsqd` with its clients, and the health of its disk.
    pub async fn everything(&self, nsqd: &Nsqd) -> Result<Stats, HttpError> {
        self.stats(nsqd, &[("include_clients", "true")]).await
    }

    /// A topic that does not exist reads as empty.
    pub async fn topic(&self, nsqd: &Nsqd, topic: &str) -> Result<TopicStats, HttpError> {
        let mut stats = self.stats(nsqd, &[("topic", topic)]).await?;
        let absent = TopicStats { nsqd_started_by: stats.started_by(), ..TopicStats::default() };
        Ok(stats.topics.pop().unwrap_or(absent))
    }

    /// The topics that have `channel`, with only that channel and without client lists.
    pub async fn topics_with(
        &self,
        nsqd: &Nsqd,
        channel: &str,
    ) -> Result<Vec<TopicStats>, HttpError> {
        Ok(self.stats(nsqd, &[("channel", channel), ("include_clients", "false")]).await?.topics)
    }

    async fn stats(&self, nsqd: &Nsqd, filters: &[(&str, &str)]) -> Result<Stats, HttpError> {
        parse_stats(nsqd, &self.unparsed_stats(nsqd, filters).await?)
    }

    /// [`Self::topics_with`] or [`Self::topics`], for a caller that asks often. Parsing is most of
    /// the work, and is left out if nothing has changed since the `last` answer.
    pub async fn counters(
        &self,
        nsqd: &Nsqd,
        channel: Option<&str>,
        last: Option<Counters>,
    ) -> Result<Counters, HttpError> {
        let filters = channel.map(|it| ("channel", it)).into_iter();
        let filters = Vec::from_iter(filters.chain([("include_clients", "false")]));
        let answer = self.unparsed_stats(nsqd, &filters).await?;
        if let Some(same) = last.filter(|it| it.answer == answer) {
            return Ok(same);
        }
        Ok(Counters { topics: by_name(parse_stats(nsqd, &answer)?.topics).into(), answer })
    }

    async fn unparsed_stats(
        &self,
        nsqd: &Nsqd,
        filters: &[(&str, &str)],
    ) -> Result<Bytes, HttpError> {
        let query = [&[("format", "json"), ("include_mem", "false")], filters].concat();
        self.get_bytes(&nsqd.http, "/stats", &query).await
    }

    /// The whole second that nsqd's clock shows, if the answer has a `Date`.
    pub async fn date(&self, nsqd: &Nsqd) -> Result<Option<SystemTime>, HttpError> {
        let answer = self.request(Method::GET, &nsqd.http, "/info", &[]).await?;
        let date = answer.headers().get(DATE).and_then(|it| it.to_str().ok());
        Ok(date.and_then(|it| httpdate::parse_http_date(it).ok()))
    }

    /// The same for one nsqd under any of its names, and different for any other.
    pub async fn identity(&self, nsqd: &Nsqd) -> Result<String, HttpError> {
        self.get::<serde_json::Value>(&nsqd.http, "/info", &[]).await.map(|info| info.to_string())
    }

    pub async fn info(&self, nsqd: &Nsqd) -> Result<Info, HttpError> {
        self.get(&nsqd.http, "/info", &[]).await
    }

    pub async fn max_output_buffer_size(&self, nsqd: &Nsqd) -> Result<usize, HttpError> {
        self.get(&nsqd.http, "/config/max_output_buffer_size", &[]).await
    }

    pub async fn max_msg_timeout(&self, nsqd: &Nsqd) -> Result<Duration, HttpError> {
        self.get(&nsqd.http, "/config/max_msg_timeout", &[]).await.map(Duration::from_nanos)
    }

    pub async fn max_heartbeat_interval(&self, nsqd: &Nsqd) -> Result<Duration, HttpError> {
        self.get(&nsqd.http, "/config/max_heartbeat_interval", &[]).await.map(Duration::from_nanos)
    }

    pub async fn mem_queue_size(&self, nsqd: &Nsqd) -> Result<usize, HttpError> {
        self.get(&nsqd.http, "/config/mem_queue_size", &[]).await
    }

    pub async fn max_msg_size(&self, nsqd: &Nsqd) -> Result<usize, HttpError> {
        self.get(&nsqd.http, "/config/max_msg_size", &[]).await
    }

    pub async fn max_rdy_count(&self, nsqd: &Nsqd) -> Result<usize, HttpError> {
        self.get(&nsqd.http, "/config/max_rdy_count", &[]).await
    }

    pub async fn max_body_size(&self, nsqd: &Nsqd) -> Result<usize, HttpError> {
        self.get(&nsqd.http, "/config/max_body_size", &[]).await
    }

    /// Creates what is missing of these (topic, channel) pairs.
    pub async fn ensure(&self, nsqd: &Nsqd, wanted: &[(String, String)]) -> Result<(), HttpError> {
        // Each creation makes nsqd rewrite its metadata file, so look first.
        let mut topics = Vec::new();
        for channel in BTreeSet::from_iter(wanted.iter().map(|(_, channel)| channel)) {
            topics.append(&mut self.topics_with(nsqd, channel).await?);
        }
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

    /// A paused topic takes messages, and passes none on to its channels.
    pub async fn set_paused(
        &self,
        nsqd: &Nsqd,
        topic: &str,
        paused: bool,
    ) -> Result<(), HttpError> {
        let path = if paused { "/topic/pause" } else { "/topic/unpause" };
        self.request(Method::POST, &nsqd.http, path, &[("topic", topic)]).await.map(drop)
    }

    /// Whatever is in it is lost. It is no error if the topic does not exist.
    pub async fn delete_topic(&self, nsqd: &Nsqd, topic: &str) -> Result<(), HttpError> {
        self.delete(&nsqd.http, "/topic/delete", &[("topic", topic)]).await
    }

    /// A lookupd remembers a deleted topic until it is told this, or restarts.
    pub async fn forget_topic(&self, lookupd: &Address, topic: &str) -> Result<(), HttpError> {
        self.request(Method::POST, lookupd, "/topic/delete", &[("topic", topic)]).await.map(drop)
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

    /// Every nsqd of `lookupd` that creates `topic` from now on gives it this channel.
    pub async fn register_channel(
        &self,
        lookupd: &Address,
        topic: &str,
        channel: &str,
    ) -> Result<(), HttpError> {
        let query = [("topic", topic), ("channel", channel)];
        self.request(Method::POST, lookupd, "/channel/create", &query).await.map(drop)
    }

    /// Undoes [`Self::register_channel`]. Deleting the channel on every nsqd does not.
    pub async fn forget_channel(
        &self,
        lookupd: &Address,
        topic: &str,
        channel: &str,
    ) -> Result<(), HttpError> {
        self.delete(lookupd, "/channel/delete", &[("topic", topic), ("channel", channel)]).await
    }

    async fn delete(
        &self,
        server: &Address,
        path: &'static str,
        query: &[(&str, &str)],
    ) -> Result<(), HttpError> {
        match self.request(Method::POST, server, path, query).await {
            Err(error) if error.status != Some(StatusCode::NOT_FOUND) => Err(error),
            _ => Ok(()),
        }
    }

    pub async fn lookup(&self, lookupd: &Address, topic: &str) -> Result<Lookup, HttpError> {
        #[derive(Deserialize)]
        struct Answer {
            #[serde(deserialize_with = "or_empty")]
            producers: Vec<Producer>,
            #[serde(default, deserialize_with = "or_empty")]
            channels: Vec<String>,
        }
        #[derive(Deserialize)]
        struct Producer {
            broadcast_address: String,
            tcp_port: u16,
            http_port: u16,
        }
        let as_nsqd = |Producer { broadcast_address: host, tcp_port, http_port }| Nsqd {
            tcp: Address::new(&host, tcp_port),
            http: Address::new(&host, http_port),
        };
        match self.get(lookupd, "/lookup", &[("topic", topic)]).await {
            Ok(Answer { producers, channels }) => {
                let reads_back = |it: &Nsqd| it.tcp.to_string().parse() == Ok(it.tcp.clone());
                let (nsqds, misnamed) = producers.into_iter().map(as_nsqd).partition(reads_back);
                Ok(Lookup { nsqds, misnamed, channels })
            }
            Err(error) if error.status == Some(StatusCode::NOT_FOUND) => {
                // An nsqd's port gives 404 too, but only a lookupd lists nodes.
                self.request(Method::GET, lookupd, "/nodes", &[]).await.map(|_| Lookup::default())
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
        parse(server, path, &self.get_bytes(server, path, query).await?)
    }

    async fn get_bytes(
        &self,
        server: &Address,
        path: &'static str,
        query: &[(&str, &str)],
    ) -> Result<Bytes, HttpError> {
        let read_slots = self.read_slots_at(server);
        let _slot = timeout(TIMEOUT, read_slots.acquire()).await.map_err(|_| HttpError {
            server: server.clone(),
            path,
            cause: "operation timed out".to_owned(),
            status: None,
        })?;
        let response = self.request(Method::GET, server, path, query).await?;
        response.bytes().await.map_err(|error| HttpError::new(server, path, error))
    }

    fn read_slots_at(&self, server: &Address) -> Arc<Semaphore> {
        let mut read_slots = self.read_slots.lock();
        read_slots.retain(|_, it| Arc::strong_count(it) > 1);
        let fresh = || Arc::new(Semaphore::new(READS_PER_SERVER));
        Arc::clone(read_slots.entry(server.clone()).or_insert_with(fresh))
    }

    async fn request(
        &self,
        method: Method,
        server: &Address,
        path: &'static str,
        query: &[(&str, &str)],
    ) -> Result<Response, HttpError> {
        let send = async |to: &Address| {
            let request = self.client.request(method.clone(), to.url() + path).query(query);
            let error = match request.send().await {
                Ok(response) => return Ok(response),
                Err(error) => error,
            };
            // nsqd may come back with other ports.
            self.upgrades.lock().remove(server);
            let is_unexplained = to.https && !error.is_connect() && !error.is_timeout();
            let mut error = HttpError::new(to, path, error);
            if is_unexplained
                && let Some(refusal) = Box::pin(self.tls.refusal(&to.host, to.port)).await
            {
                error.cause = refusal;
            }
            Err(error)
        };
        let mut to = self.upgrades.lock().get(server).unwrap_or(server).clone();
        let mut response = send(&to).await?;
        if response.status() == StatusCode::FORBIDDEN && !to.https {
            to = self.https_address(server, response).await.map_err(|cause| HttpError {
                server: server.clone(),
                path,
                cause: cause.to_owned(),
                status: Some(StatusCode::FORBIDDEN),
            })?;
            self.upgrades.lock().insert(server.clone(), to.clone());
            response = send(&to).await?;
        }
        response.error_for_status().map_err(|error| HttpError::new(&to, path, error))
    }

    /// Where nsqd's 403 `TLS_REQUIRED` says to go.
    async fn https_address(
        &self,
        server: &Address,
        refusal: Response,
    ) -> Result<Address, &'static str> {
        #[derive(Deserialize)]
        struct TlsRequired {
            https_port: u16,
        }
        match refusal.json().await.map(|TlsRequired { https_port }| https_port) {
            Err(_) => Err("403 Forbidden"),
            Ok(_) if !self.has_tls => Err("nsqd requires TLS; set nsq.tls"),
            Ok(0) => Err("nsqd requires TLS but has no HTTPS port; start it with --https-address"),
            Ok(port) => Ok(Address { port, https: true, ..server.clone() }),
        }
    }
}

fn parse<T: DeserializeOwned>(
    server: &Address,
    path: &'static str,
    answer: &[u8],
) -> Result<T, HttpError> {
    let failure = |cause| HttpError { server: server.clone(), path, cause, status: None };
    serde_json::from_slice(answer).map_err(|error| failure(error.to_string()))
}

fn parse_stats(nsqd: &Nsqd, answer: &[u8]) -> Result<Stats, HttpError> {
    let mut stats: Stats = parse(&nsqd.http, "/stats", answer)?;
    let started_by = stats.started_by();
    stats.topics.iter_mut().for_each(|topic| topic.nsqd_started_by = started_by);
    Ok(stats)
}
