//! One reading of every home and source.

use std::collections::{BTreeMap, BTreeSet};

use futures_util::future::join_all;

use crate::config::{Config, Nsqd};
use crate::nsq::{Channel, Http, TopicStats};
use crate::records::Layout;
use crate::stream::sources::{find_sources, redrive_channel};

#[derive(Default)]
pub struct Backlogs {
    pub sources: BTreeSet<Channel>,
    pub notices: Vec<String>,
    topics: BTreeMap<Nsqd, BTreeMap<String, TopicStats>>,
}

impl Backlogs {
    /// A server that does not answer becomes a notice, not an error.
    pub async fn read(config: &Config, layout: &Layout, http: &Http) -> Self {
        let (mut sources, failures) = find_sources(config, &layout.homes, http).await;
        sources.insert(redrive_channel(config, layout));
        let nsqds: BTreeSet<_> =
            layout.homes.iter().chain(sources.iter().map(|it| &it.nsqd)).collect();
        let mut notices: Vec<_> = failures.iter().map(ToString::to_string).collect();
        let mut topics = BTreeMap::new();
        for (&nsqd, answer) in
            nsqds.iter().zip(join_all(nsqds.iter().map(|it| http.topics(it))).await)
        {
            match answer {
                Ok(stats) => {
                    let by_name = stats.into_iter().map(|topic| (topic.topic_name.clone(), topic));
                    topics.insert(nsqd.clone(), by_name.collect());
                }
                Err(error) if layout.homes.contains(nsqd) => {
                    notices.push(format!("the home {nsqd} is down, so its shards wait: {error}"));
                }
                Err(error) => notices.push(format!("nsqd {nsqd}: {error}")),
            }
        }
        Self { sources, notices, topics }
    }

    pub fn answers(&self, nsqd: &Nsqd) -> bool {
        self.topics.contains_key(nsqd)
    }

    pub fn of(&mut self, nsqd: &Nsqd, topic: &str, channel: &str) -> Option<u64> {
        let Some(stats) = self.topics.get(nsqd)?.get(topic) else { return Some(0) };
        if stats.paused || stats.channel(channel).is_some_and(|channel| channel.paused) {
            self.notices
                .push(format!("topic {topic} or its channel {channel} is paused on nsqd {nsqd}"));
        }
        Some(stats.backlog(channel))
    }
}
