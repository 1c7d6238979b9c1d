//! A channel's shelves as others see them: listing, counting and deleting.

use std::time::Duration;

use futures_util::future::join_all;
use tokio::time::{sleep, timeout};

use super::{Channel, Http, HttpError, TopicStats};
use crate::config::{Address, Nsqd};
use crate::records::{Shelf, ShelfNames};

/// A lookupd that is down forgets everything anyway, so it must not hold up a handover.
const LOOKUPD_TIMEOUT: Duration = Duration::from_millis(500);
const FINISH_POLL: Duration = Duration::from_millis(5);
/// A client that finishes nothing during this many readings is cut off or frozen. It is not a time,
/// since that would also pass while nsqd itself is stalled.
const FINISH_READINGS: usize = 400;

#[derive(Clone, Debug, PartialEq)]
pub struct ListedShelf {
    pub topic: String,
    pub shelf: Shelf,
    /// An estimate, since nsqd counts packs and ballast. It is 0 only if the shelf is empty.
    pub messages: u64,
    pub has_client: bool,
}

impl ListedShelf {
    /// `None` if `topic` is not one of the shelves that `names` stands for.
    fn new(names: &ShelfNames, topic: &TopicStats) -> Option<Self> {
        let (shelf, channel) = (names.parse(&topic.topic_name)?, topic.channel(&names.channel)?);
        // A reader finishes the ballast before any pack. A restart of nsqd forgets how much.
        let finished =
            channel.message_count.saturating_sub(channel.depth + channel.in_flight_count as u64);
        let (left, ballast) = (topic.backlog(&names.channel), u64::from(shelf.ballast));
        let packs = left.checked_sub(ballast.saturating_sub(finished)).unwrap_or(left);
        let messages = (packs * u64::from(shelf.messages_per_pack)).max(left.min(1));
        Some(Self {
            topic: topic.topic_name.clone(),
            shelf,
            messages,
            has_client: channel.client_count > 0,
        })
    }
}

/// The topics of one nsqd that may be shelves.
pub struct ShelfTopics<'a>(Vec<&'a TopicStats>);

impl<'a> ShelfTopics<'a> {
    pub fn among(topics: &'a [TopicStats]) -> Self {
        Self(topics.iter().filter(|it| ShelfNames::resembles(&it.topic_name)).collect())
    }

    pub fn named(&self, names: &ShelfNames) -> Vec<ListedShelf> {
        self.0.iter().filter_map(|topic| ListedShelf::new(names, topic)).collect()
    }

    /// All of a channel's, those of its parked messages too.
    pub fn of(&self, topic: &str, channel: &str) -> Vec<ListedShelf> {
        let both = [ShelfNames::new(topic, channel), ShelfNames::of_parked(topic, channel)];
        both.iter().flat_map(|names| self.named(names)).collect()
    }

    /// What belongs to the backlog of `channel`, beyond what nsqd shows for it.
    pub fn backlog(&self, topic: &str, channel: &str) -> u64 {
        messages_on(&self.of(topic, channel))
    }

    /// The part of [`Self::backlog`] that is parked.
    pub fn parked(&self, topic: &str, channel: &str) -> u64 {
        messages_on(&self.named(&ShelfNames::of_parked(topic, channel)))
    }
}

fn messages_on(shelves: &[ListedShelf]) -> u64 {
    shelves.iter().map(|shelf| shelf.messages).sum()
}

pub async fn list(
    http: &Http,
    nsqd: &Nsqd,
    names: &ShelfNames,
) -> Result<Vec<ListedShelf>, HttpError> {
    Ok(ShelfTopics::among(&http.topics_with(nsqd, &names.channel).await?).named(names))
}

/// Everything that the consumer of `channel` has yet to finish, on its shelves too.
pub async fn whole_backlog(http: &Http, channel: &Channel) -> Result<u64, HttpError> {
    let Channel { nsqd, topic, name } = channel;
    let mut backlog = http.topic(nsqd, topic).await?.backlog(name);
    for names in [ShelfNames::new(topic, name), ShelfNames::of_parked(topic, name)] {
        backlog += messages_on(&list(http, nsqd, &names).await?);
    }
    Ok(backlog)
}

/// Waits for nsqd to act on the `FIN`s that are on their way, since it panics if a channel is deleted
/// in the middle of one. It counts a message against its client until the `FIN` is complete.
pub async fn await_finishes(http: &Http, nsqd: &Nsqd, topic: &str) -> Result<(), HttpError> {
    await_zero(|| async {
        let channels = http.topic(nsqd, topic).await?.channels;
        Ok(channels.iter().flat_map(|it| &it.clients).map(|it| it.in_flight_count.max(0)).sum())
    })
    .await
}

/// Also returns once the count has stopped falling.
async fn await_zero<F>(mut read_count: impl FnMut() -> F) -> Result<(), HttpError>
where
    F: Future<Output = Result<i64, HttpError>>,
{
    let (mut least, mut since_fall) = (i64::MAX, 0);
    loop {
        let count = read_count().await?;
        since_fall = if count < least { 0 } else { since_fall + 1 };
        least = least.min(count);
        if count == 0 || since_fall == FINISH_READINGS {
            return Ok(());
        }
        sleep(FINISH_POLL).await;
    }
}

/// The lookupds are told first, so that a crash leaves the shelf where its next reader finds it.
/// They are told again in case nsqd was just registering it.
pub async fn delete(
    http: &Http,
    lookupds: &[Address],
    nsqd: &Nsqd,
    topic: &str,
) -> Result<(), HttpError> {
    let forget = || {
        join_all(lookupds.iter().map(|it| timeout(LOOKUPD_TIMEOUT, http.forget_topic(it, topic))))
    };
    forget().await;
    http.delete_topic(nsqd, topic).await?;
    forget().await;
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::nsq::ChannelStats;

    /// For a shelf with 100 of ballast and 7 messages in a pack.
    fn estimate(in_topic: u64, in_flight_count: usize, message_count: u64) -> u64 {
        let names = ShelfNames::new("t", "c");
        let channel_name = names.channel.clone();
        let channel =
            ChannelStats { channel_name, in_flight_count, message_count, ..Default::default() };
        let topic_name = names.topic(Shelf::new([b'0'; 16], 7, 100));
        let topic = TopicStats {
            topic_name,
            depth: in_topic,
            channels: vec![channel],
            ..Default::default()
        };
        ShelfTopics::among(&[topic]).backlog("t", "c")
    }

    #[test]
    fn ballast_is_not_counted_at_any_stage() {
        let (unread, half_read, read, restarted) =
            ((103, 0, 0), (50, 3, 53), (0, 3, 103), (3, 0, 0));
        for (in_topic, in_flight, given) in [unread, half_read, read, restarted] {
            assert_eq!(estimate(in_topic, in_flight, given), 21);
        }
    }

    #[test]
    fn only_an_empty_shelf_counts_as_nothing() {
        assert_eq!([estimate(100, 0, 0), estimate(0, 0, 103)], [1, 0]);
    }

    async fn readings_taken(mut counts: impl Iterator<Item = i64>) -> usize {
        let mut taken = 0;
        let read_count = || {
            taken += 1;
            std::future::ready(Ok(counts.next().unwrap()))
        };
        await_zero(read_count).await.unwrap();
        taken
    }

    #[tokio::test(start_paused = true)]
    async fn a_deletion_waits_for_a_slow_client_but_not_for_one_that_finishes_nothing() {
        assert_eq!(readings_taken([0].into_iter()).await, 1);
        assert_eq!(readings_taken((0..2_000).rev()).await, 2_000);
        assert_eq!(readings_taken([7, 8].into_iter().cycle()).await, 1 + FINISH_READINGS);
    }
}
