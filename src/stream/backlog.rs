//! One reading of what the shard topics and their shelves still hold.

use std::collections::HashMap;
use std::time::Duration;

use anyhow::{Result, anyhow};
use futures_util::future::join_all;
use tokio::time::{Instant, timeout_at};

use crate::config::Nsqd;
use crate::key::{Keys, Shard};
use crate::nsq::parking::{Pace, ParkingDriver};
use crate::nsq::shelf::ShelfTopics;
use crate::nsq::{Client, Http, HttpError, Message};
use crate::records::Layout;
use crate::stream::context::shard_channel;
use crate::stream::shelf_requirement::ShelfRequirement;

const NAMING_PATIENCE: Duration = Duration::from_secs(5);

#[derive(Default)]
pub struct ShardBacklog {
    /// Without what is parked, here and below.
    pub backlog: u64,
    /// How many messages have been finished since each nsqd started.
    pub finished: u64,
    /// The largest backlog, with its shard and channel.
    pub largest: Option<(u64, Shard, String)>,
    /// The shards that have parked messages, with an estimate of how many.
    pub parked: Vec<(Shard, u64)>,
}

impl ShardBacklog {
    /// With `every_channel`, a shard's backlog is that of its slowest channel, ours or not.
    pub async fn read(
        http: &Http,
        layout: &Layout,
        abandoned: &[Nsqd],
        every_channel: bool,
    ) -> Result<Self> {
        let homes: Vec<_> = layout.homes.iter().filter(|home| !abandoned.contains(home)).collect();
        let answers = join_all(homes.iter().map(|home| http.topics(home))).await;
        let shards: HashMap<_, _> = layout.places().zip(layout.shards()).collect();
        let mut total = Self::default();
        for (home, topics) in homes.into_iter().zip(answers) {
            let topics = topics.map_err(|error| Self::silent_home(home, &error))?;
            let shelves = ShelfTopics::among(&topics);
            for topic in &topics {
                let Some(&shard) = shards.get(&(home, topic.topic_name.clone())) else { continue };
                let name = &topic.topic_name;
                let backlog_of = |channel| {
                    topic.backlog(channel) + shelves.backlog(name, channel)
                        - shelves.parked(name, channel)
                };
                let parked = shelves.parked(name, &layout.shard_channel);
                total.parked.extend((parked > 0).then_some((shard, parked)));
                let others = topic.slowest_channel().filter(|_| every_channel).into_iter();
                let channel =
                    others.chain([layout.shard_channel.as_str()]).max_by_key(|it| backlog_of(it));
                let channel = channel.expect("there is the shard's own");
                let backlog = backlog_of(channel);
                total.backlog += backlog;
                total.finished +=
                    topic.channel(channel).map_or(0, |it| it.message_count.saturating_sub(backlog));
                if backlog > 0 {
                    total.largest = total.largest.max(Some((backlog, shard, channel.to_owned())));
                }
            }
        }
        Ok(total)
    }

    pub fn silent_home(home: &Nsqd, error: &HttpError) -> anyhow::Error {
        anyhow!(
            "the home {home} does not answer ({error}); if it is gone for good, take it out of the \
             file and run `nsqshard reshard N --abandon {home}`"
        )
    }
}

/// One of the keys that are parked on a shard that nobody owns. Its messages are left in place.
pub async fn a_parked_key(client: &Client, layout: &Layout, shard: Shard) -> Option<String> {
    let channel = shard_channel(layout, shard);
    let permit = ShelfRequirement::already_stored().permit(&channel);
    let (mut parking, mut driver) =
        ParkingDriver::start(client, &channel, layout.generation, permit, shard);
    let keys = Keys::Path(layout.key.clone());
    let key_of = |message: &Message| keys.extract(&message.body).ok().map(Into::into);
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
