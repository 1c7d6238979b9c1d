//! The cluster's status: its records, joined with the backlogs that the nsqds report.

use std::collections::{BTreeMap, BTreeSet};
use std::num::NonZeroU32;

use futures_util::future::join_all;
use serde::{Deserialize, Serialize};

use crate::config::{Config, Nsqd};
use crate::key::Shard;
use crate::nsq::{Http, TopicStats};
use crate::plan::{Epoch, Role, State};
use crate::router::{find_sources, redrive_channel};

#[derive(Debug, Serialize, Deserialize)]
pub struct Status {
    pub cluster: String,
    pub leader: Option<String>,
    pub shard_count: NonZeroU32,
    pub members: Vec<MemberStatus>,
    pub shards: Vec<ShardStatus>,
    pub sources: Vec<SourceStatus>,
    pub notices: Vec<String>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct MemberStatus {
    pub id: String,
    pub shards: Vec<Shard>,
    pub consumes: bool,
    pub leaving: bool,
    pub admin: String,
    pub notices: Vec<String>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct ShardStatus {
    pub shard: Shard,
    pub topic: String,
    pub home: String,
    pub owner: Option<String>,
    pub epoch: Option<Epoch>,
    /// `None` while its nsqd does not answer.
    pub backlog: Option<u64>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct SourceStatus {
    pub topic: String,
    pub nsqd: String,
    pub backlog: Option<u64>,
}

impl Status {
    /// A server that does not answer becomes a notice, not an error.
    pub async fn gather(config: &Config, state: &State, http: &Http) -> Self {
        let layout = state.layout.clone().unwrap_or_else(|| config.layout().expect("a stream"));
        let (mut sources, failures) = find_sources(config, &layout.homes, http).await;
        sources.insert(redrive_channel(config, &layout));
        let nsqds = layout.homes.iter().chain(sources.iter().map(|source| &source.nsqd));
        let mut backlogs = Backlogs::read(nsqds.collect(), http).await;
        backlogs.notices.extend(failures.iter().map(ToString::to_string));
        if state.layout.is_none() {
            backlogs
                .notices
                .push("no member has started this cluster; the layout is the file's".to_owned());
        }

        let shards = layout.shards().map(|shard| {
            let (topic, home, claim) =
                (layout.topic(shard), layout.home(shard), state.owner(Role::Shard(shard)));
            ShardStatus {
                shard,
                home: home.to_string(),
                owner: claim.map(|claim| claim.holder.id.clone()),
                epoch: claim.map(|claim| claim.epoch),
                backlog: backlogs.of(home, &topic, &layout.shard_channel),
                topic,
            }
        });
        let shards = shards.collect();
        let sources = sources.iter().map(|source| SourceStatus {
            topic: source.topic.clone(),
            nsqd: source.nsqd.to_string(),
            backlog: backlogs.of(&source.nsqd, &source.topic, &source.name),
        });
        let members = state.members.iter().map(|(id, member)| {
            let report = member.report.clone();
            MemberStatus {
                id: id.clone(),
                shards: report.shards,
                consumes: report.consumes,
                leaving: report.leaving,
                admin: report.admin,
                notices: report.notices,
            }
        });
        Self {
            cluster: config.cluster.clone(),
            leader: state.leader.as_ref().map(|leader| leader.id.clone()),
            shard_count: layout.shard_count,
            members: members.collect(),
            shards,
            sources: sources.collect(),
            notices: backlogs.notices,
        }
    }
}

struct Backlogs {
    topics: BTreeMap<Nsqd, BTreeMap<String, TopicStats>>,
    notices: Vec<String>,
}

impl Backlogs {
    async fn read(nsqds: BTreeSet<&Nsqd>, http: &Http) -> Self {
        let mut backlogs = Self { topics: BTreeMap::new(), notices: Vec::new() };
        let answers = join_all(nsqds.iter().map(|nsqd| http.topics(nsqd))).await;
        for (nsqd, answer) in nsqds.into_iter().zip(answers) {
            match answer {
                Ok(topics) => {
                    let by_name = topics.into_iter().map(|topic| (topic.topic_name.clone(), topic));
                    backlogs.topics.insert(nsqd.clone(), by_name.collect());
                }
                Err(error) => backlogs.notices.push(format!("nsqd {nsqd}: {error}")),
            }
        }
        backlogs
    }

    fn of(&mut self, nsqd: &Nsqd, topic: &str, channel: &str) -> Option<u64> {
        let Some(stats) = self.topics.get(nsqd)?.get(topic) else { return Some(0) };
        if stats.paused || stats.channel(channel).is_some_and(|channel| channel.paused) {
            self.notices
                .push(format!("topic {topic} or its channel {channel} is paused on nsqd {nsqd}"));
        }
        Some(stats.backlog(channel))
    }
}
