//! Finds backlogs on shard topics that the layout does not use. Nobody reads those, and newer
//! messages of their keys would overtake them.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::RangeInclusive;
use std::time::Duration;

use futures_util::future::join_all;
use tokio::time::timeout;

use crate::config::{Config, Nsqd};
use crate::nsq::shelf::whole_backlog;
use crate::nsq::{Channel, Http, HttpError};
use crate::plan::abridged;
use crate::records::Layout;

/// Routing waits for a search, so a home that is down must not prolong it.
const PATIENCE: Duration = Duration::from_secs(1);
const NAMED: usize = 4;

/// The result of a search.
#[derive(Default)]
pub struct Strays {
    /// Each channel outside the layout that has a backlog, with its size.
    backlogs: Vec<(Channel, u64)>,
    /// One more than the highest shard whose topic has had messages.
    used: u32,
    /// The same for those that exist. A reshard that was given up leaves empty ones.
    existing: u32,
    pub unanswered: BTreeSet<Nsqd>,
}

impl Strays {
    /// On the homes of the layout and of the file.
    pub async fn search(config: &Config, layout: &Layout, http: &Http) -> Self {
        let (nsqds, mut searches) =
            (BTreeSet::from_iter(layout.homes.iter().chain(&config.nsq.nsqd)), Vec::new());
        nsqds
            .iter()
            .for_each(|nsqd| searches.push(timeout(PATIENCE, Self::search_on(nsqd, layout, http))));
        let mut all = Self::default();
        for (nsqd, found) in nsqds.into_iter().zip(join_all(searches).await) {
            let Ok(Ok(mut found)) = found else {
                all.unanswered.insert(nsqd.clone());
                continue;
            };
            all.backlogs.append(&mut found.backlogs);
            (all.used, all.existing) = (all.used.max(found.used), all.existing.max(found.existing));
        }
        all
    }

    pub async fn search_on(nsqd: &Nsqd, layout: &Layout, http: &Http) -> Result<Self, HttpError> {
        let (mut found, name) = (Self::default(), &layout.shard_channel);
        let mut is_this_nsqd = BTreeMap::from([(nsqd, true)]);
        for topic in http.topics_with(nsqd, name).await? {
            let Some(shard) = layout.shard_named(&topic.topic_name) else { continue };
            let mut backlog = topic.backlog(name);
            let home = Some(layout.home(shard)).filter(|_| layout.has(shard));
            // The layout may have this nsqd under another name.
            if let Some(home) = home.filter(|it| !is_this_nsqd.contains_key(it)) {
                is_this_nsqd.insert(home, may_be_the_same(home, nsqd, http).await?);
            }
            if !home.is_some_and(|it| is_this_nsqd[it]) {
                let channel =
                    Channel { nsqd: nsqd.clone(), topic: layout.topic(shard), name: name.clone() };
                backlog = whole_backlog(http, &channel).await?;
                found.backlogs.extend((backlog > 0).then_some((channel, backlog)));
            }
            found.existing = found.existing.max(shard.0 + 1);
            if backlog > 0 || topic.message_count > 0 {
                found.used = found.used.max(shard.0 + 1);
            }
        }
        Ok(found)
    }

    pub fn exist(&self) -> bool {
        !self.backlogs.is_empty()
    }

    /// The shard counts that the layout which filled them can have had.
    fn counts(&self) -> RangeInclusive<u32> {
        self.used..=self.existing
    }

    /// Whether `layout` reads them all, and can be the one that filled them.
    pub fn fit(&self, layout: &Layout) -> bool {
        let is_read =
            |(it, _): &(Channel, u64)| layout.topics_on(&it.nsqd).any(|topic| topic == it.topic);
        self.counts().contains(&layout.shard_count.get()) && self.backlogs.iter().all(is_read)
    }

    pub fn problem(&self) -> String {
        let describe =
            |(it, backlog): &(Channel, u64)| format!("{backlog} on {} on {}", it.topic, it.nsqd);
        let backlogs = abridged(self.backlogs.iter().map(describe).collect(), NAMED, ", ");
        format!("messages wait on shard topics outside the layout: {backlogs}")
    }

    pub fn remedy(&self, standalone: bool) -> String {
        let (least, most) = self.counts().into_inner();
        let (count, which) = match least == most && self.unanswered.is_empty() {
            true => (least.to_string(), String::new()),
            false => (
                "N".to_owned(),
                format!(
                    ", where N is the count that was last in use, {least} or more. Any other reorders keys"
                ),
            ),
        };
        let keep = match standalone {
            true => format!(
                "Restart with the key and homes that were last in use, and shards.count {count}"
            ),
            false => format!(
                "If etcd was emptied, or restored from before a reshard, give the file the key and \
                 homes that were last in use, and run `nsqshard reshard {count}`"
            ),
        };
        format!(
            "{keep}{which}. If those messages are not wanted, delete those topics and their shelves"
        )
    }
}

async fn may_be_the_same(home: &Nsqd, nsqd: &Nsqd, http: &Http) -> Result<bool, HttpError> {
    let Ok(identity) = http.identity(home).await else { return Ok(true) };
    Ok(identity == http.identity(nsqd).await?)
}
