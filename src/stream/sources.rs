//! Finds the nsqds that hold the source topics.

use std::collections::{BTreeMap, BTreeSet};

use futures_util::future::join_all;

use crate::config::{Address, Config, Nsqd};
use crate::nsq::{Channel, Http, HttpError};
use crate::records::Layout;

pub type Sources = BTreeSet<Channel>;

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
) -> Result<Sources, HttpError> {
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
