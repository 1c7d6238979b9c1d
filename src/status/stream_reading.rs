//! One reading of every home and source, from which the status and `doctor` both work.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use futures_util::future::join_all;
use tokio::time::timeout;

use crate::config::{Config, Nsqd};
use crate::nsq::{Http, HttpError, Stats};
use crate::records::{Layout, State};
use crate::stream::sources::{
    Sources, as_recorded, find_sources, possible_leftovers, redrive_channel, with_recorded,
};

/// A former home is often switched off, and must not hold up every status.
const FORMER_HOME_TIMEOUT: Duration = Duration::from_millis(500);

pub struct StreamReading {
    /// Every channel that the router should be reading.
    pub sources: Sources,
    pub lookupd_failures: Vec<HttpError>,
    /// Of each home, and of each nsqd in `sources`.
    pub stats: BTreeMap<Nsqd, Result<Stats, HttpError>>,
}

#[derive(Clone, Copy)]
pub enum Detail {
    Backlogs,
    /// Also each channel's clients, and the health of each nsqd's disk.
    Everything,
}

impl StreamReading {
    pub async fn take(
        config: &Config,
        state: &State,
        layout: &Layout,
        http: &Http,
        detail: Detail,
    ) -> Self {
        let (mut sources, lookupd_failures) = find_sources(config, &layout.homes, http).await;
        sources.insert(redrive_channel(config, layout));
        let mut sources = with_recorded(config, state, sources);
        let in_use: BTreeSet<_> =
            layout.homes.iter().chain(sources.iter().map(|it| &it.nsqd)).cloned().collect();
        let read = async |nsqd: &Nsqd| {
            let stats = read_stats(http, nsqd, detail);
            let stats = match in_use.contains(nsqd) {
                true => stats.await,
                false => timeout(FORMER_HOME_TIMEOUT, stats).await.ok()?,
            };
            Some((nsqd.clone(), stats))
        };
        let nsqds = BTreeSet::from_iter(in_use.iter().chain(&layout.former_homes));
        let readings = Vec::from_iter(nsqds.into_iter().map(read));
        let mut stats = BTreeMap::from_iter(join_all(readings).await.into_iter().flatten());

        let leftovers = possible_leftovers(config, layout).into_values().flatten();
        let leftovers = leftovers.map(|channel| as_recorded(state, channel));
        sources.extend(leftovers.filter(|channel| {
            let Some(Ok(stats)) = stats.get(&channel.nsqd) else { return false };
            stats.topics.iter().any(|topic| topic.topic_name == channel.topic)
        }));
        stats.retain(|nsqd, _| in_use.contains(nsqd) || sources.iter().any(|it| it.nsqd == *nsqd));
        Self { sources, lookupd_failures, stats }
    }
}

async fn read_stats(http: &Http, nsqd: &Nsqd, detail: Detail) -> Result<Stats, HttpError> {
    match detail {
        Detail::Backlogs => Ok(Stats { topics: http.topics(nsqd).await?, ..Stats::default() }),
        Detail::Everything => http.everything(nsqd).await,
    }
}
