//! Finds the nsqds that hold the source topics.

use std::collections::{BTreeMap, BTreeSet};

use futures_util::future::join_all;

use crate::config::{Address, Config, Nsqd};
use crate::nsq::{Channel, Http, HttpError};
use crate::records::{Layout, SourceRecord, State, source_name};

pub type Sources = BTreeSet<Channel>;

/// One lookupd's answers for all the source topics.
#[derive(Default)]
pub(super) struct Listing {
    pub sources: Sources,
    /// Those for which it does not know the file's channel.
    pub topics_without_channel: Vec<String>,
    /// Broadcast addresses that are not hosts. Their nsqds are not among the sources.
    pub misnamed: BTreeSet<String>,
}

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
            Ok(mut found) => sources.append(&mut found.sources),
            Err(failure) => failures.push(failure),
        }
    }
    (sources, failures)
}

/// Those on record that a router reads even if no lookupd lists them, with the file's channel.
pub fn still_wanted<'a>(
    config: &Config,
    records: impl Iterator<Item = &'a SourceRecord>,
) -> Sources {
    let is_wanted = |it: &&SourceRecord| {
        !config.nsq.lookupd.is_empty() && config.source.topics.contains(&it.topic)
    };
    records.filter(is_wanted).map(|it| source(config, it.nsqd.clone(), &it.topic)).collect()
}

/// Adds the sources on record to `found`, and gives each the channel that the router reads.
pub fn with_recorded(config: &Config, state: &State, mut found: Sources) -> Sources {
    found.extend(still_wanted(config, state.sources.values().map(AsRef::as_ref)));
    found.into_iter().map(|source| as_recorded(state, source)).collect()
}

/// `source`, with the channel that the router reads, which may be that of an earlier file.
pub fn as_recorded(state: &State, source: Channel) -> Channel {
    let record = state.sources.get(&source_name(&source.nsqd, &source.topic));
    Channel { name: record.map_or(source.name, |it| it.channel.clone()), ..source }
}

/// The source that the router always reads, whatever lookupd says.
pub fn redrive_channel(config: &Config, layout: &Layout) -> Channel {
    source(config, layout.homes[0].clone(), &config.redrive_topic())
}

/// What a change of homes may have left behind, by nsqd. The router reads each of these channels
/// whose topic exists.
pub fn possible_leftovers(config: &Config, layout: &Layout) -> BTreeMap<Nsqd, Sources> {
    // After a reshard, any home may once have been the first, which takes the redriven messages.
    let later_homes = layout.homes.iter().skip(1).filter(|_| layout.generation > 1);
    let leftovers = |home: &Nsqd| {
        let mut channels = Sources::from([source(config, home.clone(), &config.redrive_topic())]);
        if config.nsq.lookupd.is_empty() && layout.former_homes.contains(home) {
            channels.extend(on_each(config, std::slice::from_ref(home)));
        }
        (home.clone(), channels)
    };
    later_homes.chain(&layout.former_homes).map(leftovers).collect()
}

pub(super) fn on_each(config: &Config, nsqds: &[Nsqd]) -> Sources {
    let topics = config.source.topics.iter();
    topics.flat_map(|topic| nsqds.iter().map(|nsqd| source(config, nsqd.clone(), topic))).collect()
}

pub(super) async fn ask(
    config: &Config,
    lookupd: &Address,
    http: &Http,
) -> Result<Listing, HttpError> {
    let mut listing = Listing::default();
    for topic in &config.source.topics {
        let known = http.lookup(lookupd, topic).await?;
        listing.sources.extend(known.nsqds.into_iter().map(|nsqd| source(config, nsqd, topic)));
        listing.misnamed.extend(known.misnamed.into_iter().map(|nsqd| nsqd.tcp.host));
        if !known.channels.contains(&config.source_channel()) {
            listing.topics_without_channel.push(topic.clone());
        }
    }
    Ok(listing)
}

fn source(config: &Config, nsqd: Nsqd, topic: &str) -> Channel {
    Channel { nsqd, topic: topic.to_owned(), name: config.source_channel() }
}
