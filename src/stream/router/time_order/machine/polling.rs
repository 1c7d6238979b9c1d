//! When an nsqd's counters are read. One reading serves all of its sources.

use std::time::Duration;

use tokio::time::Instant;

use super::shard_queue::Times;
use super::source::{Presence, Source};
use super::{Action, Server, ServerId, TimeOrder};
use crate::nsq::TopicStats;

/// The pause between two readings of an nsqd grows with the work of reading all of them, so that
/// this takes about a tenth of a core at most.
const PAUSE_PER_SERVER: Duration = Duration::from_millis(1);
const PAUSE_PER_SOURCE: Duration = Duration::from_micros(25);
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
}

impl TimeOrder {
    /// Returns when the next is due.
    pub(super) fn ask_for_readings(&mut self, now: Instant) -> Option<Instant> {
        let pause = (PAUSE_PER_SERVER + PAUSE_PER_SOURCE * self.topics.len() as u32)
            * self.servers.len() as u32;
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
                    let is_usual = server.sources.iter().all(|it| it.channel.name == self.channel);
                    let channel = is_usual.then(|| self.channel.clone());
                    self.actions.push(Action::Read(id, server.nsqd.clone(), channel));
                }
            }
        }
        wake_at
    }

    pub(super) fn on_reading(&mut self, id: ServerId, topics: Option<Vec<TopicStats>>) {
        let Some(Server { polling, sources, .. }) = self.servers.get_mut(&id) else { return };
        polling.is_under_way = false;
        let (Some(mut topics), Some(asked_at)) = (topics, polling.asked_at) else { return };
        polling.unanswered_since = None;
        topics.sort_unstable_by(|a, b| a.topic_name.cmp(&b.topic_name));
        for source in sources {
            let found = topics.binary_search_by(|it| it.topic_name.cmp(&source.channel.topic));
            self.has_news |= source.observe(found.ok().map(|index| &topics[index]), asked_at);
            if found.is_ok() && source.presence == Presence::Absent {
                self.actions.push(Action::Found(source.channel.clone()));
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
        let holds_up = |source: &&Source| {
            let mut homes = source.homes.iter().zip(newest);
            homes.any(|(home, newest)| newest.is_some_and(|it| home.rest.may_precede(it)))
        };
        let mut wanted = self.sources.iter().filter(|it| it.is_passed_over || holds_up(it));
        let again = Some(self.polling.fruitless.saturating_add(1));
        match wanted.clone().next() {
            _ if self.polling.unanswered_since.is_some() => again,
            None => None,
            Some(_) if wanted.all(|it| it.is_passed_over || it.is_behind()) => again,
            Some(_) => Some(0),
        }
    }
}
