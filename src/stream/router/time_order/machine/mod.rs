//! The decisions of the order by time. Offers, readings and the time go in, and actions come out.
//!
//! Each home has an order of its own, so that one which is down holds up no other.

mod home;
mod polling;
mod shard_queue;
mod source;
#[cfg(test)]
mod tests;
mod watch;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use tokio::time::Instant;

use self::home::Home;
use self::polling::Polling;
use self::shard_queue::{Arrival, Rests, Times};
use self::source::{ForHome, Presence, Source};
use self::watch::BUSY_INTERVAL;
pub use self::watch::{Cause, Report};
use crate::config::Nsqd;
use crate::key::Shard;
use crate::nsq::stats::TopicsByName;
use crate::nsq::subscription::machine::{Condition, Standing};
use crate::nsq::{Channel, Message, Receipt};
use crate::records::pack::{self, Origin};
use crate::stream::router::machine::Progress;

/// Everything waits for no longer while sources are being looked for.
const SEARCH_PATIENCE: Duration = Duration::from_millis(500);

/// Never used again, so a late reading cannot be taken for another's.
pub type ServerId = u64;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct SourceId {
    server: ServerId,
    topic: usize,
}

/// What one turn of a source's machine would publish, and where that leaves the source.
pub struct Offer {
    pub batches: Vec<(Shard, Vec<Message>)>,
    pub standing: Standing,
    pub progress: Progress,
}

pub enum Event {
    /// Whether more sources may be about to be found.
    Searching(bool),
    /// It is read on this channel.
    Subscribed(SourceId, String),
    Offer(SourceId, Offer),
    /// `None` if it failed.
    Reading(ServerId, Option<Arc<TopicsByName>>),
    /// For [`Action::Publish`].
    Receipt(Receipt<Message>),
    /// It is no longer read. What it has waiting is dropped.
    Ended(SourceId),
}

#[derive(Debug, PartialEq)]
pub enum Action {
    /// Each message names its source.
    Publish(Shard, Vec<Message>),
    /// A batch of the only source, which is published as if it had not come here.
    PublishAlone(SourceId, Shard, Vec<Message>),
    Receipt(SourceId, Receipt<Message>),
    /// Reads the counters of the topics that have this channel, or else of all.
    Read(ServerId, Nsqd, Option<String>),
    /// Has the source's subscription find its position.
    Locate(SourceId),
    /// A known nsqd has a source topic that is not read yet.
    Found(Channel),
    /// It no longer has one that is read.
    Gone(Channel),
    CountLate(usize),
    /// This many were published while a source was passed over.
    CountUnproved(usize),
    Report(Report),
}

/// An nsqd that has a source. It may get any of the other topics at any time.
struct Server {
    nsqd: Nsqd,
    /// One for each topic.
    sources: Vec<Source>,
    polling: Polling,
}

pub struct TimeOrder {
    topics: Vec<String>,
    channel: String,
    max_wait: Duration,
    servers: BTreeMap<ServerId, Server>,
    next_server: ServerId,
    /// Who gets an origin's receipts. An nsqd whose HTTP port has changed is here twice for a
    /// while, with one origin, which goes to the source that offered last.
    ids: BTreeMap<Arc<Origin>, SourceId>,
    homes: Vec<Home>,
    searching_until: Option<Instant>,
    /// For a handover, in which nothing more is published.
    is_closed: bool,
    /// The highest timestamp that has been published.
    latest: Option<i64>,
    /// Whether a message may have become free to go.
    has_news: bool,
    watched_at: Instant,
    watch_at: Instant,
    report: Report,
    actions: Vec<Action>,
}

impl TimeOrder {
    /// `channel` is the one that the file names. It begins by [searching](Event::Searching).
    pub fn new(
        (topics, channel): (Vec<String>, String),
        homes: usize,
        max_wait: Duration,
        now: Instant,
    ) -> Self {
        Self {
            topics,
            channel,
            max_wait,
            servers: BTreeMap::new(),
            next_server: 0,
            ids: BTreeMap::new(),
            homes: (0..homes).map(|_| Home::default()).collect(),
            searching_until: Some(now + SEARCH_PATIENCE),
            is_closed: false,
            latest: None,
            has_news: false,
            watched_at: now,
            watch_at: now,
            report: Report::default(),
            actions: Vec::new(),
        }
    }

    /// From now on the others wait for this source. `None` if its topic is no source topic. An
    /// earlier router may have gone on without it, up to the timestamp `overtaken`.
    pub fn add(
        &mut self,
        channel: &Channel,
        overtaken: Option<i64>,
        now: Instant,
    ) -> Option<SourceId> {
        let topic = self.topics.iter().position(|it| *it == channel.topic)?;
        let known = self.servers.iter().find(|(_, it)| it.nsqd == channel.nsqd).map(|(&id, _)| id);
        let server = known.unwrap_or_else(|| self.add_server(&channel.nsqd));
        let id = SourceId { server, topic };
        let source = source_mut(&mut self.servers, id);
        source.start_reading();
        // Once a reading has shown its topic to be absent, the others have waited for it.
        if !source.has_been_complete() {
            source.note_overtaken(overtaken.max(self.latest), now);
        }
        // Even if it catches up at once, a report names it first.
        self.watch_at = self.watch_at.min(now);
        Some(id)
    }

    /// Call [`Self::advance`] after each event, or each run of them.
    pub fn handle(&mut self, event: Event, now: Instant) {
        match event {
            Event::Searching(true) => _ = self.searching_until.get_or_insert(now + SEARCH_PATIENCE),
            Event::Searching(false) => self.has_news |= self.searching_until.take().is_some(),
            Event::Subscribed(id, channel) => {
                let source = source_mut(&mut self.servers, id);
                source.channel.name = channel;
                let needs_position = source.may_be_late() || !self.has_one_source();
                self.actions.extend(needs_position.then_some(Action::Locate(id)));
            }
            Event::Offer(id, offer) => self.on_offer(id, offer, now),
            Event::Reading(id, topics) => self.on_reading(id, topics.as_deref()),
            Event::Receipt(receipt) => self.on_receipt(receipt),
            Event::Ended(id) => self.remove(id),
        }
    }

    /// Does whatever is due, and returns when something will be due next.
    pub fn advance(&mut self, now: Instant) -> Option<Instant> {
        if self.is_closed {
            return None;
        }
        if self.watch_at <= now {
            self.watch_at = self.watch(now);
        }
        self.has_news |= self.searching_until.take_if(|until| *until <= now).is_some();
        if self.searching_until.is_none() && std::mem::take(&mut self.has_news) {
            (0..self.homes.len()).for_each(|home| self.release(home, now));
        }
        if self.homes.iter().any(|home| home.newest.is_some()) {
            self.watch_at = self.watch_at.min(now + BUSY_INTERVAL);
        }
        [self.ask_for_readings(now), self.searching_until, Some(self.watch_at)]
            .into_iter()
            .flatten()
            .min()
    }

    pub fn take_actions(&mut self) -> Vec<Action> {
        std::mem::take(&mut self.actions)
    }

    /// For each home, how many of the source's messages wait here. Those for a home that has parked
    /// messages are left out, so that the source takes that home to be silent, and parks them too.
    pub fn waiting(&self, id: SourceId) -> Vec<usize> {
        let own = &self.servers[&id.server].sources[id.topic].homes;
        let count = |(home, own): (&Home, &ForHome)| if home.is_parked { 0 } else { own.waiting };
        self.homes.iter().zip(own).map(count).collect()
    }

    /// For a handover: a source that is draining can no longer show that it has nothing older. Returns
    /// how many of the source's messages will not be published, for each home. `None` if it is alone.
    pub fn close(&mut self, id: SourceId) -> Option<Vec<usize>> {
        if self.is_bypassed() {
            return None;
        }
        self.is_closed = true;
        Some(source_mut(&mut self.servers, id).homes.iter().map(|home| home.waiting).collect())
    }

    pub fn has_server(&self, id: ServerId) -> bool {
        self.servers.contains_key(&id)
    }

    pub fn nsqds(&self) -> impl Iterator<Item = &Nsqd> {
        self.servers.values().map(|server| &server.nsqd)
    }

    fn has_one_source(&self) -> bool {
        self.servers.len() * self.topics.len() == 1
    }

    fn is_bypassed(&self) -> bool {
        self.has_one_source()
            && !self.is_closed
            && self.searching_until.is_none()
            && self.homes.iter().all(|home| home.newest.is_none())
    }

    fn add_server(&mut self, nsqd: &Nsqd) -> ServerId {
        if self.has_one_source() {
            self.actions.extend(self.ids.values().copied().map(Action::Locate));
        }
        let (server, mut sources) = (self.next_server, Vec::new());
        for (topic, name) in self.topics.iter().enumerate() {
            let channel =
                Channel { nsqd: nsqd.clone(), topic: name.clone(), name: self.channel.clone() };
            let source = Source::new(channel, Presence::Absent, self.homes.len());
            self.ids.entry(Arc::clone(&source.origin)).or_insert(SourceId { server, topic });
            sources.push(source);
        }
        self.servers
            .insert(server, Server { nsqd: nsqd.clone(), sources, polling: Polling::default() });
        self.next_server += 1;
        server
    }

    fn remove(&mut self, id: SourceId) {
        for home in &mut self.homes {
            home.queues.values_mut().for_each(|queue| queue.remove(id));
            home.drop_empty_queues();
        }
        let source = source_mut(&mut self.servers, id);
        let channel = Channel { name: self.channel.clone(), ..source.channel.clone() };
        *source = Source::new(channel, Presence::Ended, self.homes.len());
        if !self.servers[&id.server].sources.iter().any(|it| it.presence == Presence::Read) {
            self.servers.remove(&id.server);
            self.ids.retain(|_, it| it.server != id.server);
        }
        self.has_news = true;
    }

    fn on_offer(&mut self, id: SourceId, offer: Offer, now: Instant) {
        let (is_bypassed, homes) = (self.is_bypassed(), self.homes.len());
        let source = source_mut(&mut self.servers, id);
        if !offer.batches.is_empty() {
            self.ids.insert(Arc::clone(&source.origin), id);
        }
        for (shard, batch) in offer.batches {
            let index = shard.index() % homes;
            let published = batch.iter().map(|it| it.timestamp).fold(i64::MIN, i64::max);
            let late = source.count_late(index, &batch);
            self.actions.extend((late > 0).then_some(Action::CountLate(late)));
            if is_bypassed {
                self.latest = self.latest.max(Some(published));
                self.actions.push(Action::PublishAlone(id, shard, batch));
                continue;
            }
            let (home, own) = (&mut self.homes[index], &mut source.homes[index]);
            let published_by = offer.standing.published_by.unwrap_or(now);
            home.note_newest(Times { published, published_by });
            own.waiting += batch.len();
            let arrival = Arrival { at: now, published_by, complete_at: own.rest.complete_at };
            home.queues.entry(shard).or_default().push(id, batch, arrival);
            self.has_news = true;
        }
        let was_failing = source.condition() == Condition::Failing;
        self.has_news |= source.update(offer.standing, offer.progress);
        if was_failing && source.condition() != Condition::Failing {
            self.await_companions(id);
        }
    }

    fn release(&mut self, index: usize, now: Instant) {
        let home = &mut self.homes[index];
        if home.queues.is_empty() {
            return;
        }
        let sources = self.servers.values().flat_map(|server| &server.sources);
        let awaited = sources.filter(|source| !source.is_passed_over);
        let unoffered = Rests::new(awaited.map(|source| source.homes[index].rest));
        let mut released = 0;
        for (&shard, queue) in &mut home.queues {
            let batch = queue.release(&unoffered, |id, message| {
                let source = source_mut(&mut self.servers, id);
                source.homes[index].waiting -= 1;
                let key = message.source.take().and_then(|it| it.key.clone());
                message.source =
                    Some(pack::Source { key, ..message.as_source(&source.origin) }.into());
                self.latest = self.latest.max(Some(message.timestamp));
            });
            released += batch.len();
            self.actions.extend((!batch.is_empty()).then_some(Action::Publish(shard, batch)));
        }
        home.drop_empty_queues();
        if released > 0 && !self.report.passed_over.is_empty() {
            self.actions.push(Action::CountUnproved(released));
            let sources = self.servers.values_mut().flat_map(|server| &mut server.sources);
            sources
                .filter(|it| it.is_passed_over)
                .for_each(|it| it.note_overtaken(self.latest, now));
        }
    }

    /// Gives each source its part.
    fn on_receipt(&mut self, receipt: Receipt<Message>) {
        let (messages, kind): (_, fn(_) -> _) = match receipt {
            Receipt::Confirmed(messages) => (messages, Receipt::Confirmed),
            Receipt::TooLarge(messages) => (messages, Receipt::TooLarge),
        };
        let mut parts = Vec::<(Arc<Origin>, Vec<Message>)>::new();
        for mut message in messages {
            let source = message.source.take().expect("it was given one on its way out");
            match parts.iter_mut().find(|(origin, _)| Arc::ptr_eq(origin, &source.origin)) {
                Some((_, part)) => part.push(message),
                None => parts.push((Arc::clone(&source.origin), vec![message])),
            }
        }
        for (origin, part) in parts {
            self.actions.extend(self.ids.get(&origin).map(|&id| Action::Receipt(id, kind(part))));
        }
    }
}

fn source_mut(servers: &mut BTreeMap<ServerId, Server>, id: SourceId) -> &mut Source {
    &mut servers.get_mut(&id.server).expect("an nsqd outlasts its sources").sources[id.topic]
}
