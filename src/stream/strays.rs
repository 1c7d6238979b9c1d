//! Finds backlogs on shard topics that the layout does not use. Nobody reads those, and newer
//! messages of their keys would overtake them.

use std::collections::BTreeSet;
use std::time::Duration;

use futures_util::future::join_all;
use tokio::time::timeout;

use crate::config::{Config, Nsqd};
use crate::key::Shard;
use crate::nsq::shelf::whole_backlog;
use crate::nsq::{Channel, Http, HttpError};
use crate::plan::abridged;
use crate::records::Layout;

/// Routing waits for this search, so a home that is down must not prolong it.
const PATIENCE: Duration = Duration::from_secs(1);
const NAMED: usize = 4;

pub struct Strays {
    /// Each channel that has a backlog, with its size.
    backlogs: Vec<(Channel, u64)>,
    /// The least that would cover every shard topic that exists.
    shard_count: u32,
}

impl Strays {
    /// Looks on the homes of the layout and of the file, as far as they answer.
    pub async fn find(config: &Config, layout: &Layout, http: &Http) -> Option<Self> {
        let mut searches = Vec::new();
        for nsqd in BTreeSet::from_iter(layout.homes.iter().chain(&config.nsq.nsqd)) {
            searches.push(unused_on(nsqd, layout, http));
        }
        let unused = Vec::from_iter(join_all(searches).await.into_iter().flatten().flatten());
        let shard_count =
            unused.iter().map(|(shard, ..)| shard.0 + 1).fold(layout.shard_count.get(), u32::max);
        let backlogs = unused.into_iter().map(|(_, channel, backlog)| (channel, backlog));
        let backlogs = Vec::from_iter(backlogs.filter(|(_, backlog)| *backlog > 0));
        (!backlogs.is_empty()).then_some(Self { backlogs, shard_count })
    }

    pub fn problem(&self) -> String {
        let describe =
            |(it, backlog): &(Channel, u64)| format!("{backlog} on {} on {}", it.topic, it.nsqd);
        let backlogs = abridged(self.backlogs.iter().map(describe).collect(), NAMED, ", ");
        format!("messages wait on shard topics outside the layout: {backlogs}")
    }

    pub fn remedy(&self, standalone: bool) -> String {
        let count = self.shard_count;
        let keep = match standalone {
            true => format!(
                "Restart with shards.count {count} and the old key and homes, and `drain` before any change"
            ),
            false => format!(
                "If etcd was emptied, or restored from before a reshard, give the file the key and \
                 homes that were last in use, and run `nsqshard reshard {count}`"
            ),
        };
        format!("{keep}. If those messages are not wanted, delete those topics and their shelves")
    }
}

async fn unused_on(
    nsqd: &Nsqd,
    layout: &Layout,
    http: &Http,
) -> Result<Vec<(Shard, Channel, u64)>, HttpError> {
    let Ok(topics) = timeout(PATIENCE, http.topics_with(nsqd, &layout.shard_channel)).await else {
        return Ok(Vec::new());
    };
    let mut elsewhere = Vec::new();
    for topic in topics? {
        let shard = layout.shard_named(&topic.topic_name);
        elsewhere.extend(shard.filter(|&it| !layout.has(it) || layout.home(it) != nsqd));
    }
    // One nsqd can have two names.
    let mut its_names = BTreeSet::new();
    for home in BTreeSet::from_iter(
        elsewhere.iter().filter(|&&it| layout.has(it)).map(|&it| layout.home(it)),
    ) {
        if let Ok(Ok(identity)) = timeout(PATIENCE, http.identity(home)).await
            && identity == http.identity(nsqd).await?
        {
            its_names.insert(home);
        }
    }
    let mut unused = Vec::new();
    for shard in elsewhere {
        if !layout.has(shard) || !its_names.contains(layout.home(shard)) {
            let channel = Channel {
                nsqd: nsqd.clone(),
                topic: layout.topic(shard),
                name: layout.shard_channel.clone(),
            };
            let backlog = whole_backlog(http, &channel).await?;
            unused.push((shard, channel, backlog));
        }
    }
    Ok(unused)
}
