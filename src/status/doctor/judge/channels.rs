//! Findings about the cluster's topics and channels.

use std::collections::BTreeMap;

use super::cluster::has_outside_consumers;
use crate::config::{Config, Nsqd};
use crate::nsq::{ChannelStats, ClientStats, TopicStats};
use crate::records::Capability;
use crate::status::Status;
use crate::status::doctor::examine::{NsqdFacts, Stream};
use crate::status::doctor::finding::{Code, Finding, listed};
use crate::telemetry::NoticeKind;

/// One of the cluster's channels, on an nsqd that answered.
struct Queue<'a> {
    nsqd: &'a Nsqd,
    node: &'a NsqdFacts,
    topic_name: String,
    channel_name: &'a str,
    topic: Option<&'a TopicStats>,
    consumer: Consumer<'a>,
}

/// Who should be consuming a channel.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Consumer<'a> {
    Router(Option<&'a str>),
    Owner(Option<&'a str>),
    Outside,
}

impl Queue<'_> {
    fn channel(&self) -> Option<&ChannelStats> {
        self.topic?.channel(self.channel_name)
    }

    fn name(&self) -> String {
        format!("{}/{} on {}", self.topic_name, self.channel_name, self.nsqd)
    }

    fn backlog(&self) -> u64 {
        self.topic.map_or(0, |topic| topic.due(self.channel_name))
    }

    /// Estimated from the mean size of the topic's messages.
    fn backlog_bytes(&self) -> u64 {
        let mean = self.topic.and_then(|it| it.message_bytes.checked_div(it.message_count));
        self.backlog().saturating_mul(mean.unwrap_or(0))
    }
}

/// `status` is `None` if the cluster could not be read.
pub fn judge(config: &Config, stream: &Stream, status: Option<&Status>) -> Vec<Finding> {
    let queues = queues(config, stream, status);
    // Before its first start, a cluster has created nothing.
    let has_started = status.is_some_and(|it| it.layout.is_some());
    let must_exist = if has_started { &queues[..] } else { &[] };
    let findings = [
        strays(config, stream),
        paused(&queues),
        unknown_sources(config, stream, &queues),
        missing_topics(must_exist),
        missing_channels(must_exist),
        foreign_clients(&queues, status),
        shared_outside(&queues),
        unread(&queues),
        unread_outside(&queues),
        spilled(&queues),
        beyond_recovery(config, &queues, status),
    ];
    findings.into_iter().flatten().collect()
}

fn queues<'a>(config: &Config, stream: &'a Stream, status: Option<&'a Status>) -> Vec<Queue<'a>> {
    let queue = |nsqd: &'a Nsqd, topic_name: String, channel_name: &'a str, consumer| {
        // Behind a balancer, the stats are those of any one nsqd.
        let node = stream.nsqds[nsqd].as_ref().ok().filter(|it| it.identities == 1)?;
        let topic = node.stats.topics.iter().find(|it| it.topic_name == topic_name);
        Some(Queue { nsqd, node, topic_name, channel_name, topic, consumer })
    };
    let router = Consumer::Router(
        status.filter(|it| it.routing && !has_halted(it)).and_then(|it| it.leader.as_deref()),
    );
    let sources =
        stream.sources.iter().map(|it| queue(&it.nsqd, it.topic.clone(), &it.name, router));
    let (layout, outside) = (&stream.layout, has_outside_consumers(config, status));
    let shards = layout.shards().map(|shard| {
        let owner = status.and_then(|it| it.shards.get(shard.index())?.owner.as_deref());
        let consumer = if outside { Consumer::Outside } else { Consumer::Owner(owner) };
        queue(layout.home(shard), layout.topic(shard), &layout.shard_channel, consumer)
    });
    sources.chain(shards).flatten().collect()
}

fn has_halted(status: &Status) -> bool {
    status.members.iter().any(|member| member.notices.has(NoticeKind::StrayBacklog))
}

fn names(queues: &[Queue<'_>], chosen: impl Fn(&Queue<'_>) -> bool) -> Option<String> {
    listed(queues.iter().filter(|it| chosen(it)).map(Queue::name), ", ")
}

fn strays(config: &Config, stream: &Stream) -> Option<Finding> {
    let strays = stream.strays.as_ref()?;
    Some(Finding::fault(Code::StrayBacklog, strays.problem(), strays.remedy(config.etcd.is_none())))
}

fn paused(queues: &[Queue<'_>]) -> Option<Finding> {
    let paused = queues.iter().filter_map(|it| match it.topic?.paused {
        true => Some(format!("the topic {} on {}", it.topic_name, it.nsqd)),
        false => it.channel()?.paused.then(|| format!("the channel {}", it.name())),
    });
    Some(Finding::fault(
        Code::NsqdPaused,
        format!("nsqd has paused {}", listed(paused, ", ")?),
        "Unpause it in nsqadmin, or POST to that nsqd's /topic/unpause or /channel/unpause",
    ))
}

fn unknown_sources(config: &Config, stream: &Stream, queues: &[Queue<'_>]) -> Option<Finding> {
    let is_whole =
        |node: &anyhow::Result<NsqdFacts>| node.as_ref().is_ok_and(|it| it.identities == 1);
    if !stream.lookupd_failures.is_empty() || !stream.nsqds.values().all(is_whole) {
        return None;
    }
    let exists =
        |name: &String| queues.iter().any(|it| it.topic_name == *name && it.topic.is_some());
    let unknown = config.source.topics.iter().filter(|name| !exists(name)).cloned();
    Some(Finding::warning(
        Code::MissingTopic,
        format!("no nsqd that the router can find has the source topic {}", listed(unknown, ", ")?),
        "Start its producers. If they are running, check source.topics, and that their nsqd is \
         known to nsq.lookupd or, with no lookupd, listed in nsq.nsqd",
    ))
}

fn missing_topics(queues: &[Queue<'_>]) -> Option<Finding> {
    let missing = queues
        .iter()
        .filter(|it| it.topic.is_none() && !matches!(it.consumer, Consumer::Router(_)));
    let missing = listed(missing.map(|it| format!("{} on {}", it.topic_name, it.nsqd)), ", ")?;
    Some(Finding::fault(
        Code::MissingTopic,
        format!("a shard topic is missing: {missing}"),
        "Have a member route, which creates it again. Find out who deleted it or its nsqd's data: \
         what it held is lost",
    ))
}

fn missing_channels(queues: &[Queue<'_>]) -> Option<Finding> {
    let missing = names(queues, |it| it.topic.is_some() && it.channel().is_none())?;
    Some(Finding::fault(
        Code::MissingChannel,
        format!("a channel is missing: {missing}"),
        "Have a member read it, which creates it. A new topic with a rule of its own needs `nsqshard \
         reshard N` first. Until then, the topic's messages go only to any other channel that it has",
    ))
}

fn foreign_clients(queues: &[Queue<'_>], status: Option<&Status>) -> Option<Finding> {
    let is_ours = |client: &ClientStats| {
        let id = client.client_id.split('/').next().unwrap_or_default();
        client.user_agent.starts_with("nsqshard/")
            && status.is_none_or(|it| it.members.iter().any(|member| member.id == id))
    };
    let foreign = queues.iter().filter(|it| it.consumer != Consumer::Outside).filter_map(|queue| {
        let ClientStats { client_id, remote_address, user_agent, .. } =
            queue.channel()?.clients.iter().find(|it| !is_ours(it))?;
        Some(format!("{client_id:?} ({user_agent:?}) at {remote_address} reads {}", queue.name()))
    });
    Some(Finding::fault(
        Code::ForeignClient,
        format!("a client that is no member takes messages: {}", listed(foreign, ", ")?),
        "Stop it, or give it a channel of its own. What it has finished never reaches the handler",
    ))
}

fn shared_outside(queues: &[Queue<'_>]) -> Option<Finding> {
    let shared = names(queues, |it| {
        it.consumer == Consumer::Outside && it.channel().is_some_and(|it| it.clients.len() > 1)
    })?;
    Some(Finding::warning(
        Code::ForeignClient,
        format!("several clients share {shared}, which splits each key between them"),
        "Run one consumer for each shard, if order matters",
    ))
}

fn unread(queues: &[Queue<'_>]) -> Option<Finding> {
    let unread = queues.iter().filter_map(|queue| {
        let (Consumer::Router(Some(id)) | Consumer::Owner(Some(id))) = queue.consumer else {
            return None;
        };
        queue.channel()?.clients.is_empty().then(|| format!("{id} to {}", queue.name()))
    });
    Some(Finding::fault(
        Code::NoConsumer,
        format!("a member is not connected to its channel: {}", listed(unread, ", ")?),
        "If it is dead or frozen, another takes over within etcd.lease_ttl. Otherwise read its log, \
         and move its work with `nsqshard cordon ID`",
    ))
}

fn unread_outside(queues: &[Queue<'_>]) -> Option<Finding> {
    let unread = names(queues, |it| {
        it.consumer == Consumer::Outside && it.channel().is_some_and(|it| it.clients.is_empty())
    })?;
    Some(Finding::fault(
        Code::NoConsumer,
        format!("handler.type is none, and no outside consumer reads {unread}"),
        "Start a consumer for each shard, or correct shards.channel",
    ))
}

fn spilled(queues: &[Queue<'_>]) -> Option<Finding> {
    let spilled = names(queues, |it| {
        let on_disk = it.topic.map_or(0, |it| it.backend_depth)
            + it.channel().map_or(0, |it| it.backend_depth);
        // With no memory queue the disk is the only one, and keeps the order.
        on_disk > 0 && it.node.mem_queue_size > 0 && it.consumer == Consumer::Outside
    })?;
    Some(Finding::warning(
        Code::Spilled,
        format!(
            "an outside consumer gets a backlog that has spilled to disk, where nsqd reorders it: {spilled}"
        ),
        "Use handler.type nsq, with which members restore the order for your NSQ consumers",
    ))
}

fn beyond_recovery(
    config: &Config,
    queues: &[Queue<'_>],
    status: Option<&Status>,
) -> Option<Finding> {
    let lacking =
        status?.members.iter().filter(|it| !it.capabilities.contains(&Capability::shelves()));
    let lacking = listed(lacking.map(|it| it.id.clone()), ", ")?;
    // One member recovers all the sources, and may be given all of another's shards.
    let mut groups = BTreeMap::<_, (u64, u64)>::new();
    for queue in queues {
        let group = match queue.consumer {
            Consumer::Router(_) => "the sources".to_owned(),
            Consumer::Owner(Some(id)) => format!("the shards of {id}"),
            Consumer::Owner(None) => queue.topic_name.clone(),
            Consumer::Outside => continue,
        };
        let (messages, bytes) = groups.entry(group).or_default();
        (*messages, *bytes) = (*messages + queue.backlog(), *bytes + queue.backlog_bytes());
    }
    let window = config.recovery;
    let beyond = groups.into_iter().filter_map(|(group, (messages, bytes))| {
        (messages > window.messages.get() as u64 || bytes > window.bytes as u64)
            .then(|| format!("{messages} messages on {group}"))
    });
    Some(Finding::warning(
        Code::BeyondRecovery,
        format!(
            "a backlog has outgrown the recovery window, and would lose its order, since the version of {lacking} allows no shelves: {}",
            listed(beyond, ", ")?
        ),
        "Finish the upgrade, or work the backlog off",
    ))
}
