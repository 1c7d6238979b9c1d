//! Finds the nsqds that hold the source topics.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use futures_util::future::join_all;
use tokio::sync::watch;
use tokio::time::{Instant, sleep};
use tokio_util::task::AbortOnDropHandle;

use crate::config::{Address, Config, Layout, Nsqd};
use crate::nsq::{Channel, Http, HttpError};
use crate::role::Context;

const POLL_INTERVAL: Duration = Duration::from_secs(1);
/// How long an nsqd that no lookupd lists is still dialled. It covers a restart.
const UNREACHABLE_PATIENCE: Duration = Duration::from_secs(60);

type Sources = BTreeSet<Channel>;
/// What each poller has found.
type Findings = watch::Sender<BTreeMap<usize, Sources>>;

/// The source channels as of now, and the failure of each lookupd that did not answer.
pub async fn find_sources(
    config: &Config,
    homes: &[Nsqd],
    http: &Http,
) -> (Sources, Vec<HttpError>) {
    if config.nsq.lookupd.is_empty() {
        return (on_each(config, homes), Vec::new());
    }
    let answers =
        join_all(config.nsq.lookupd.iter().map(|lookupd| ask(config, lookupd, http))).await;
    let (mut sources, mut failures) = (Sources::new(), Vec::new());
    for answer in answers {
        match answer {
            Ok(mut found) => sources.append(&mut found),
            Err(failure) => failures.push(failure),
        }
    }
    (sources, failures)
}

/// The source that the router always reads, whatever lookupd says.
pub fn redrive_channel(config: &Config, layout: &Layout) -> Channel {
    source(config, layout.homes[0].clone(), &config.redrive_topic())
}

fn on_each(config: &Config, nsqds: &[Nsqd]) -> Sources {
    let topics = config.source.topics.iter();
    topics.flat_map(|topic| nsqds.iter().map(|nsqd| source(config, nsqd.clone(), topic))).collect()
}

async fn ask(config: &Config, lookupd: &Address, http: &Http) -> Result<Sources, HttpError> {
    let mut sources = Sources::new();
    for topic in &config.source.topics {
        let holders = http.lookup(lookupd, topic).await?;
        sources.extend(holders.into_iter().map(|nsqd| source(config, nsqd, topic)));
    }
    Ok(sources)
}

fn source(config: &Config, nsqd: Nsqd, topic: &str) -> Channel {
    Channel { nsqd, topic: topic.to_owned(), name: config.source_channel() }
}

/// Follows the sources over time. Each lookupd is polled apart, so a silent one delays no other.
pub struct Discovery {
    found: watch::Receiver<BTreeMap<usize, Sources>>,
    _pollers: Vec<AbortOnDropHandle<()>>,
    /// Keeps the channel open when there is no lookupd to poll.
    _fixed: Findings,
}

impl Discovery {
    pub fn start(context: &Context) -> Self {
        let (report, found) = watch::channel(BTreeMap::new());
        let config = &context.config;
        if config.nsq.lookupd.is_empty() {
            report.send_replace([(0, on_each(config, &context.layout.homes))].into());
        }
        let poller = |index| {
            AbortOnDropHandle::new(tokio::spawn(poll(context.clone(), index, report.clone())))
        };
        let lookupds = config.nsq.lookupd.len();
        let mut pollers: Vec<_> = (0..lookupds).map(poller).collect();
        for (index, home) in (lookupds + 1..).zip(&context.layout.former_homes) {
            let poller = poll_former_home(context.clone(), home.clone(), index, report.clone());
            pollers.push(AbortOnDropHandle::new(tokio::spawn(poller)));
        }
        Self { found, _pollers: pollers, _fixed: report }
    }

    /// The union of what the lookupds say, after each answer. Safe to cancel.
    pub async fn next(&mut self) -> Sources {
        self.found.changed().await.expect("this holds a sender");
        self.found.borrow_and_update().values().flatten().cloned().collect()
    }
}

async fn poll(context: Context, index: usize, report: Findings) {
    let (config, http) = (&context.config, &context.nsq.http);
    let post = context.nsq.telemetry.board.post("finding sources");
    let mut last_seen = BTreeMap::<Channel, Instant>::new();
    loop {
        let listed = ask(config, &config.nsq.lookupd[index], http).await;
        match &listed {
            Ok(listed) if listed.is_empty() => post.warn(format_args!(
                "lookupd {} knows no nsqd with a source topic yet",
                config.nsq.lookupd[index]
            )),
            Ok(_) => post.clear(),
            Err(error) => post.warn(format_args!("waiting: {error}")),
        }
        if let Ok(listed) = listed {
            // Absence from lookupd proves nothing, so a source is read until it is empty or gone.
            let unlisted: Vec<_> =
                last_seen.keys().filter(|it| !listed.contains(it)).cloned().collect();
            let readings =
                join_all(unlisted.iter().map(|it| http.topic(&it.nsqd, &it.topic))).await;
            for (channel, reading) in unlisted.into_iter().zip(readings) {
                match reading.map(|topic| topic.backlog(&channel.name)) {
                    Ok(1..) => last_seen.insert(channel, Instant::now()),
                    Err(_) if last_seen[&channel].elapsed() < UNREACHABLE_PATIENCE => None,
                    Ok(0) | Err(_) => last_seen.remove(&channel),
                };
            }
            last_seen.extend(listed.into_iter().map(|channel| (channel, Instant::now())));
            report.send_modify(|all| _ = all.insert(index, last_seen.keys().cloned().collect()));
        }
        sleep(POLL_INTERVAL).await;
    }
}

/// Retiring a home must not strand what was published or redriven there.
async fn poll_former_home(context: Context, home: Nsqd, index: usize, report: Findings) {
    let config = &context.config;
    let mut wanted = vec![config.redrive_topic()];
    if config.nsq.lookupd.is_empty() {
        wanted.extend(config.source.topics.clone());
    }
    loop {
        let topics = context.nsq.http.topics(&home).await.unwrap_or_default();
        let present = topics.iter().filter(|topic| wanted.contains(&topic.topic_name));
        let sources =
            present.map(|topic| source(config, home.clone(), &topic.topic_name)).collect();
        report.send_modify(|all| _ = all.insert(index, sources));
        sleep(POLL_INTERVAL).await;
    }
}
