//! When an nsqd's counters are read. One reading serves all of its sources.

use std::time::Duration;

use tokio::time::Instant;

use super::shard_queue::Times;
use super::source::{Presence, Source};
use super::{Action, Server, ServerId, TimeOrder};
use crate::nsq::Channel;
use crate::nsq::stats::TopicsByName;

/// The pause between two readings of an nsqd grows with the work of reading all of them, so that
/// this takes about a tenth of a core at most.
const PAUSE_PER_SERVER: Duration = Duration::from_millis(1);
const PAUSE_PER_TOPIC: Duration = Duration::from_micros(25);
/// While its sources are only catching up, or it does not answer, the pause doubles up to this.
const LONG_PAUSE: Duration = Duration::from_millis(100);

#[derive(Default)]
pub struct Polling {
    asked_at: Option<Instant>,
    is_under_way: bool,
    /// When the first reading was asked for that has not succeeded.
    pub unanswered_since: Option<Instant>,
    /// How many readings in a row were asked for with the last one still of no use.
    fruitless: u32,
    /// Whether the latest is of all topics, and how many were in the last answer.
    is_of_all: bool,
    topics: usize,
}

impl TimeOrder {
    /// Returns when the next is due.
    pub(super) fn ask_for_readings(&mut self, now: Instant) -> Option<Instant> {
        let work = |it: &Server| PAUSE_PER_SERVER + PAUSE_PER_TOPIC * it.polling.topics as u32;
        let pause: Duration = self.servers.values().map(work).sum();
        let newest = Vec::from_iter(self.homes.iter().map(|home| home.newest));
        let mut wake_at = None;
        for (&id, server) in &mut self.servers {
            let Some(fruitless) = server.next_reading(&newest) else { continue };
            let pause = (pause * (1 << fruitless.min(8))).min(LONG_PAUSE).max(pause);
            let polling = &mut server.polling;
            match polling.asked_at.map(|at| at + pause).filter(|&at| at > now) {
                Some(at) => wake_at = Some(wake_at.map_or(at, |it: Instant| it.min(at))),
                None => {
                    (polling.asked_at, polling.is_under_way) = (Some(now), true);
                    polling.unanswered_since.get_or_insert(now);
                    polling.fruitless = fruitless;
                    // A topic that lacks the channel is left out of the shorter answer.
                    let has_channel = |it: &Source| {
                        it.presence == Presence::Read
                            && !it.is_missing
                            && it.channel.name == self.channel
                    };
                    let channel =
                        server.sources.iter().all(has_channel).then(|| self.channel.clone());
                    polling.is_of_all = channel.is_none();
                    self.actions.push(Action::Read(id, server.nsqd.clone(), channel));
                }
            }
        }
        wake_at
    }

    pub(super) fn on_reading(&mut self, id: ServerId, topics: Option<&TopicsByName>) {
        let Some(Server { polling, sources, .. }) = self.servers.get_mut(&id) else { return };
        polling.is_under_way = false;
        let (Some(topics), Some(asked_at)) = (topics, polling.asked_at) else { return };
        (polling.unanswered_since, polling.topics) = (None, topics.len());
        for source in sources {
            let (topic, was_missing) = (topics.get(&source.channel.topic), source.is_missing);
            self.has_news |= source.observe(topic, asked_at);
            match (source.presence, topic) {
                (Presence::Absent, Some(_)) => {
                    self.actions.push(Action::Found(source.channel.clone()))
                }
                // One reading may be older than the source.
                (Presence::Read, None) if polling.is_of_all && was_missing => {
                    self.actions.push(Action::Gone(Channel {
                        name: self.channel.clone(),
                        ..source.channel.clone()
                    }))
                }
                _ => {}
            }
        }
    }
}

impl Server {
    /// If it needs one: how many fruitless ones that makes in a row. `newest` is of each home.
    fn next_reading(&self, newest: &[Option<Times>]) -> Option<u32> {
        if self.polling.is_under_way {
            return None;
        }
        let mut wanted =
            self.sources.iter().filter(|it| it.is_passed_over || it.needs_reading(newest));
        let again = Some(self.polling.fruitless.saturating_add(1));
        match wanted.clone().next() {
            _ if self.polling.unanswered_since.is_some() => again,
            None => None,
            Some(_) if wanted.all(|it| it.is_passed_over || it.is_behind()) => again,
            Some(_) => Some(0),
        }
    }
}
