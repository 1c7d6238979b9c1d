//! One reading of what the shard topics and their shelves still hold.

use std::time::Duration;

use anyhow::{Result, anyhow};
use futures_util::future::join_all;
use tokio::time::{Instant, timeout_at};

use crate::config::{Config, Nsqd};
use crate::key::Shard;
use crate::nsq::parking::{Pace, ParkingDriver};
use crate::nsq::shelf::ShelfTopics;
use crate::nsq::{Client, Http, HttpError, Message, TopicStats};
use crate::records::{Layout, State};
use crate::stream::context::shard_channel;
use crate::stream::shelf_requirement::ShelfRequirement;

const NAMING_PATIENCE: Duration = Duration::from_secs(5);

/// Of the shards whose topics exist.
pub struct ShardBacklog(Vec<ShardReading>);

pub struct ShardReading {
    pub shard: Shard,
    /// The one that is furthest behind.
    pub channel: String,
    /// Without what is parked. It counts packs, where the shards are packed, as do the next two.
    pub backlog: u64,
    /// Both since its nsqd started.
    pub published: u64,
    finished: u64,
    /// An estimate.
    parked: u64,
}

impl ShardBacklog {
    /// With `every_channel`, a shard's backlog is that of its slowest channel, ours or not.
    pub async fn read(
        http: &Http,
        layout: &Layout,
        abandoned: &[Nsqd],
        every_channel: bool,
    ) -> Result<Self> {
        let homes = layout.homes.iter().filter(|home| !abandoned.contains(home));
        let answers =
            join_all(homes.map(|it| Self::read_on(http, layout, it, every_channel))).await;
        let answers = answers.into_iter().collect::<Result<Vec<_>>>()?;
        Ok(Self(answers.into_iter().flatten().collect()))
    }

    pub async fn read_on(
        http: &Http,
        layout: &Layout,
        home: &Nsqd,
        every_channel: bool,
    ) -> Result<Vec<ShardReading>> {
        let topics = http.topics(home).await.map_err(|error| Self::silent_home(home, &error))?;
        let shelves = ShelfTopics::among(&topics);
        let read = |topic: &TopicStats| {
            let name = &topic.topic_name;
            let shard =
                layout.shard_named(name).filter(|&it| layout.has(it) && layout.home(it) == home)?;
            let backlog_of = |channel| {
                topic.backlog(channel) + shelves.backlog(name, channel)
                    - shelves.parked(name, channel)
            };
            let others = topic.slowest_channel().filter(|_| every_channel).into_iter();
            let channel =
                others.chain([layout.shard_channel.as_str()]).max_by_key(|it| backlog_of(it))?;
            let backlog = backlog_of(channel);
            Some(ShardReading {
                shard,
                channel: channel.to_owned(),
                backlog,
                published: topic.message_count,
                finished: topic
                    .channel(channel)
                    .map_or(0, |it| it.message_count.saturating_sub(backlog)),
                parked: shelves.parked(name, &layout.shard_channel),
            })
        };
        Ok(topics.iter().filter_map(read).collect())
    }

    /// For showing it. A backlog of packs becomes an estimate of their messages.
    pub fn in_messages(mut self, layout: &Layout, state: &State) -> Self {
        self.0
            .iter_mut()
            .for_each(|it| it.backlog = state.messages_in(layout, it.shard, it.backlog));
        self
    }

    pub fn total(&self) -> u64 {
        self.0.iter().map(|it| it.backlog).sum()
    }

    pub fn finished(&self) -> u64 {
        self.0.iter().map(|it| it.finished).sum()
    }

    pub fn largest(&self) -> Option<&ShardReading> {
        self.0.iter().filter(|it| it.backlog > 0).max_by_key(|it| (it.backlog, it.shard))
    }

    /// The shards that have parked messages, with about how many.
    pub fn parked(&self) -> impl Iterator<Item = (Shard, u64)> {
        self.0.iter().filter(|it| it.parked > 0).map(|it| (it.shard, it.parked))
    }

    pub fn silent_home(home: &Nsqd, error: &HttpError) -> anyhow::Error {
        anyhow!(
            "the home {home} does not answer ({error}); if it is gone for good, take it out of the \
             file and run `nsqshard reshard N --abandon {home}`"
        )
    }
}

/// One of the keys that are parked on a shard that nobody owns. Its messages are left in place.
pub async fn a_parked_key(
    config: &Config,
    client: &Client,
    layout: &Layout,
    shard: Shard,
) -> Option<String> {
    let channel = shard_channel(layout, shard);
    let permit = ShelfRequirement::already_stored().permit(&channel);
    let (mut parking, mut driver) =
        ParkingDriver::start(client, &channel, layout.generation, permit, shard);
    let rules = layout.rules(config);
    let key_of = |it: &Message| rules.extract(it.topic(), &it.body).ok().map(Into::into);
    let give_up_at = Instant::now() + NAMING_PATIENCE;
    while parking.lanes().next().is_none()
        && parking.take_strays().is_empty()
        && Instant::now() < give_up_at
    {
        let wake_at = parking.advance(Pace::Stopped, Instant::now());
        parking.take_actions().into_iter().for_each(|action| _ = driver.perform(action));
        let events = timeout_at(wake_at, driver.next()).await.unwrap_or_default();
        events.into_iter().for_each(|event| parking.handle(event, key_of, Instant::now()));
    }
    parking.close(Instant::now());
    parking.take_actions().into_iter().for_each(|action| _ = driver.perform(action));
    driver.close().await;
    parking.lanes().next().map(ToString::to_string)
}
