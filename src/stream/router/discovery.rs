//! Follows which nsqds hold the source topics, for as long as the router runs.
//!
//! lookupd only adds sources. It forgets all when it restarts, and an nsqd takes up to 15 s to tell
//! it again, so a source is given up only on its own nsqd's evidence.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use parking_lot::Mutex;
use tokio::sync::watch;
use tokio::time::{Instant, sleep};

use super::known_sources::KnownSources;
use crate::config::{Source, SourceOrder};
use crate::nsq::{Channel, Http, HttpError};
use crate::stream::context::RoleContext;
use crate::stream::sources::{Sources, ask, on_each, possible_leftovers, still_wanted};
use crate::sys::tasks::{self, Task};
use crate::telemetry::NoticeKind;

/// How long a source that is not on record can take to be listed by a restarted lookupd.
pub const REGISTRATION_LAG: Duration = Duration::from_secs(30);
const POLL_INTERVAL: Duration = Duration::from_secs(1);
/// Sources tend to appear together, so an answer with a new one is soon followed by another.
const FOLLOW_UP: Duration = Duration::from_millis(50);
/// How long an nsqd that no lookupd lists is still dialled: long enough for it to restart.
const UNREACHABLE_PATIENCE: Duration = Duration::from_secs(60);

#[derive(Default)]
struct Findings {
    /// Of the file's source topics.
    sources: Sources,
    /// What a change of homes has left behind, by poller.
    leftovers: BTreeMap<usize, Sources>,
    /// The pollers that have yet to end a try with nothing new.
    searching: BTreeSet<Poller>,
}

#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum Poller {
    Lookupd(usize),
    Leftovers(usize),
}

/// Takes what has been seen on an nsqd itself, before any poll has found it.
pub struct Tips(Option<watch::Sender<Findings>>);

impl Tips {
    pub fn add(&self, source: Channel) {
        self.change(|sources| sources.insert(source));
    }

    pub fn remove(&self, source: &Channel) {
        self.change(|sources| sources.remove(source));
    }

    fn change(&self, change: impl FnOnce(&mut Sources) -> bool) {
        if let Some(findings) = &self.0 {
            findings.send_if_modified(|it| change(&mut it.sources));
        }
    }
}

pub struct Discovery {
    found: watch::Receiver<Findings>,
    _pollers: Vec<Task>,
    shared: Arc<Shared>,
}

struct Shared {
    context: RoleContext,
    known: watch::Receiver<KnownSources>,
    findings: watch::Sender<Findings>,
    /// The latest answer of each lookupd that has given one.
    listings: Mutex<BTreeMap<usize, Sources>>,
}

impl Discovery {
    pub fn start(context: &RoleContext, known: watch::Receiver<KnownSources>) -> Self {
        let (config, layout) = (&context.config, &context.layout);
        let lookupds = config.nsq.lookupd.len();
        let sources = match lookupds {
            0 => on_each(config, &layout.homes),
            _ => still_wanted(config, known.borrow().records()),
        };
        let leftovers =
            Vec::from_iter(possible_leftovers(config, layout).into_values().enumerate());
        let with_sources = leftovers
            .iter()
            .filter(|(_, it)| !it.iter().all(|channel| context.is_redrive(channel)));
        let searching = with_sources.map(|&(index, _)| Poller::Leftovers(index));
        let searching = searching.chain((0..lookupds).map(Poller::Lookupd)).collect();
        let (findings, mut found) =
            watch::channel(Findings { sources, searching, ..Findings::default() });
        found.mark_changed();
        let shared = Arc::new(Shared {
            context: context.clone(),
            known,
            findings,
            listings: Mutex::default(),
        });
        // Each lookupd is polled apart, so a silent one delays no other.
        let mut pollers = Vec::from_iter(
            (0..lookupds).map(|index| tasks::spawn(shared.clone().poll_lookupd(index))),
        );
        pollers.extend((lookupds > 0).then(|| tasks::spawn(shared.clone().poll_unlisted())));
        pollers.extend(
            leftovers.into_iter().map(|(index, channels)| {
                tasks::spawn(shared.clone().poll_leftovers(index, channels))
            }),
        );
        Self { found, _pollers: pollers, shared }
    }

    /// Every source, with the file's channel: at once, and then after each answer. With whether more
    /// may be about to follow. Safe to cancel.
    pub async fn next(&mut self) -> (Sources, bool) {
        self.found.changed().await.expect("this holds the sender");
        let Findings { sources, leftovers, searching } = &*self.found.borrow_and_update();
        (
            sources.iter().chain(leftovers.values().flatten()).cloned().collect(),
            !searching.is_empty(),
        )
    }

    /// With no lookupd they are not taken, since the sources are then those of the homes.
    pub fn tips(&self) -> Tips {
        let has_lookupd = !self.shared.context.config.nsq.lookupd.is_empty();
        Tips(has_lookupd.then(|| self.shared.findings.clone()))
    }
}

impl Shared {
    async fn poll_lookupd(self: Arc<Self>, index: usize) {
        let (config, nsq) = (&self.context.config, &self.context.nsq);
        let (lookupd, channel) = (&config.nsq.lookupd[index], config.source_channel());
        let notice = nsq.telemetry.notices.slot(NoticeKind::Sources, "finding sources");
        loop {
            let (answer, mut has_news) = (ask(config, lookupd, &nsq.http).await, false);
            self.findings.send_modify(|it| {
                let listed = answer.iter().flat_map(|listing| &listing.sources);
                listed.for_each(|source| has_news |= it.sources.insert(source.clone()));
                match has_news {
                    true => it.searching.insert(Poller::Lookupd(index)),
                    false => it.searching.remove(&Poller::Lookupd(index)),
                };
            });
            match answer {
                Err(error) => notice.warn(format_args!("waiting: {error}")),
                Ok(listing) => {
                    self.listings.lock().insert(index, listing.sources);
                    let mut problem = self.findings.borrow().sources.is_empty().then(|| {
                        format!("lookupd {lookupd} knows no nsqd with a source topic yet")
                    });
                    if let Some(host) = listing.misnamed.first() {
                        problem = Some(format!(
                            "a source nsqd is not read, since its --broadcast-address {host:?} is \
                             not a host name or an IP address"
                        ));
                    }
                    // An nsqd that creates a topic gives it the channels that lookupd knows, before
                    // it passes on a message. Otherwise another's channel would take the first ones.
                    let is_in_use = self.known.borrow().records().all(|it| it.channel == channel);
                    for topic in listing.topics_without_channel.iter().filter(|_| is_in_use) {
                        if let Err(error) =
                            nsq.http.register_channel(lookupd, topic, &channel).await
                        {
                            problem =
                                Some(format!("a new nsqd's first messages may be missed: {error}"));
                        }
                    }
                    notice.set(problem);
                }
            }
            sleep(if has_news { FOLLOW_UP } else { POLL_INTERVAL }).await;
        }
    }

    async fn poll_unlisted(self: Arc<Self>) {
        let mut failing_since = BTreeMap::<Channel, Instant>::new();
        let patience = match &self.context.config.source {
            Source { order: SourceOrder::Time, max_wait, .. } => UNREACHABLE_PATIENCE + *max_wait,
            _ => UNREACHABLE_PATIENCE,
        };
        loop {
            sleep(POLL_INTERVAL).await;
            // Until a lookupd has answered, a source that was given up would not be found again.
            if self.listings.lock().is_empty() {
                continue;
            }
            let listed = Sources::from_iter(self.listings.lock().values().flatten().cloned());
            let unlisted = &self.findings.borrow().sources - &listed;
            failing_since.retain(|source, _| unlisted.contains(source));
            let mut readings = Vec::new();
            unlisted
                .iter()
                .for_each(|it| readings.push(is_still_there(&self.context.nsq.http, it, &listed)));
            for (source, reading) in unlisted.iter().zip(join_all(readings).await) {
                let since = failing_since.remove(source).unwrap_or_else(Instant::now);
                match reading {
                    Ok(true) => {}
                    Err(_) if since.elapsed() < patience => {
                        _ = failing_since.insert(source.clone(), since)
                    }
                    Ok(false) | Err(_) => {
                        self.findings.send_modify(|it| _ = it.sources.remove(source))
                    }
                }
            }
        }
    }

    /// Reports those of `channels` whose topic exists, so that a change of homes strands no message.
    async fn poll_leftovers(self: Arc<Self>, index: usize, channels: Sources) {
        let http = &self.context.nsq.http;
        loop {
            let topics = join_all(channels.iter().map(|it| http.topic(&it.nsqd, &it.topic))).await;
            let present = std::iter::zip(&channels, topics)
                .filter(|(_, topic)| topic.as_ref().is_ok_and(|it| it.exists()));
            let sources: Sources = present.map(|(channel, _)| channel.clone()).collect();
            self.findings.send_if_modified(|all| {
                let is_first = all.searching.remove(&Poller::Leftovers(index));
                all.leftovers.insert(index, sources.clone()).unwrap_or_default() != sources
                    || is_first
                    || !sources.is_empty()
            });
            sleep(POLL_INTERVAL).await;
        }
    }
}

/// Whether the nsqd has the topic, and is not listed under a new name, which would be a second
/// consumer of the channel.
async fn is_still_there(
    http: &Http,
    source: &Channel,
    listed: &Sources,
) -> Result<bool, HttpError> {
    let (topic, info) =
        tokio::try_join!(http.topic(&source.nsqd, &source.topic), http.info(&source.nsqd))?;
    for other in listed
        .iter()
        .filter(|it| it.topic == source.topic && it.nsqd.tcp.host == info.broadcast_address)
    {
        if http.info(&other.nsqd).await.is_ok_and(|other| other == info) {
            return Ok(false);
        }
    }
    Ok(topic.exists())
}
