//! What is known of one source topic on one nsqd.

use std::collections::VecDeque;
use std::sync::Arc;

use tokio::time::Instant;

use super::shard_queue::{Rest, Times};
use crate::nsq::subscription::machine::{Condition, Standing};
use crate::nsq::subscription::position::Position;
use crate::nsq::subscription::snapshot::ChannelSnapshot;
use crate::nsq::{Channel, Message, TopicStats};
use crate::records::pack::Origin;
use crate::stream::router::machine::{HomeProgress, Progress, Supply};

/// Beyond this many readings that a source has yet to catch up with, a new one replaces the last.
const MAX_TARGETS: usize = 16;

pub struct Source {
    pub channel: Channel,
    pub origin: Arc<Origin>,
    pub presence: Presence,
    /// Whether it is read, and the last reading lacked its topic.
    pub is_missing: bool,
    pub homes: Vec<ForHome>,
    standing: Standing,
    is_occupied: bool,
    /// When each reading was asked for, and where it says that the source must get to.
    targets: VecDeque<(Instant, Position)>,
    /// The subscription has delivered all that nsqd had confirmed by then.
    complete_at: Option<Instant>,
    is_failing: bool,
    /// Whether its nsqd owes a reading.
    pub is_unanswered: bool,
    /// Since when it has held messages up by failing, or by doing nothing for no known cause.
    pub silent_since: Option<Instant>,
    /// Whether the others go on without it.
    pub is_passed_over: bool,
    overtaken: Option<Overtaken>,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Presence {
    /// Its nsqd is not known to have the topic.
    Absent,
    Read,
    /// The router has given it up.
    Ended,
}

#[derive(Clone, Copy)]
pub struct ForHome {
    pub supply: Supply,
    pub rest: Rest,
    /// How many of its messages are in the queues of the home's shards.
    pub waiting: usize,
}

/// Others went on without this source `until` then, and up to this timestamp.
#[derive(Clone, Copy)]
struct Overtaken {
    through: i64,
    until: Instant,
}

impl Source {
    pub fn new(channel: Channel, presence: Presence, homes: usize) -> Self {
        let rest = Rest { from: i64::MIN, complete_at: None };
        Self {
            origin: channel.origin().into(),
            channel,
            presence,
            is_missing: false,
            homes: vec![ForHome { supply: Supply::Subscription, rest, waiting: 0 }; homes],
            standing: Standing::default(),
            is_occupied: false,
            targets: VecDeque::new(),
            complete_at: None,
            is_failing: false,
            is_unanswered: false,
            silent_since: None,
            is_passed_over: false,
            overtaken: None,
        }
    }

    pub fn start_reading(&mut self) {
        self.presence = Presence::Read;
        self.homes.iter_mut().for_each(|home| home.supply = Supply::Unknown);
    }

    /// Returns whether it may now hold up less than before.
    pub fn update(&mut self, standing: Standing, progress: Progress) -> bool {
        self.is_failing = standing.condition == Condition::Failing || progress.is_failing;
        let has_received = standing.position != self.standing.position;
        (self.standing, self.is_occupied) = (standing, progress.is_occupied);
        let mut has_moved = false;
        for (home, HomeProgress { supply, reached }) in self.homes.iter_mut().zip(progress.homes) {
            has_moved |= reached > std::mem::replace(&mut home.rest.from, reached);
            home.supply = supply;
        }
        self.complete_at = self.complete_at.max(standing.complete_at);
        has_moved |= self.catch_up();
        if !self.has_fault() && (has_moved || has_received || self.has_cause()) {
            self.await_again();
        }
        has_moved
    }

    /// For a reading that was asked for at `asked_at`. Returns the same as [`Self::update`].
    pub fn observe(&mut self, topic: Option<&TopicStats>, asked_at: Instant) -> bool {
        let reading = topic.map(|it| ChannelSnapshot::new(it, &self.channel.name, ""));
        self.is_missing = self.presence == Presence::Read && topic.is_none();
        let is_empty = reading.as_ref().is_none_or(|it| it.topic_count + it.queued == 0);
        if self.presence != Presence::Read && is_empty {
            self.complete_at = Some(asked_at);
        } else if let Some(reading) = reading {
            self.targets.truncate(MAX_TARGETS - 1);
            self.targets.push_back((asked_at, Position::after(&reading)));
        }
        let (has_moved, was_unanswered) =
            (self.catch_up(), std::mem::take(&mut self.is_unanswered));
        if !self.is_failing && (has_moved || was_unanswered) {
            self.await_again();
        }
        has_moved
    }

    /// Returns whether it is complete up to a later time now, for any home.
    fn catch_up(&mut self) -> bool {
        let has_reached = |&(_, target): &(Instant, Position)| {
            self.standing.position.is_some_and(|it| it.has_reached(target))
        };
        let reached = self.targets.iter().rfind(|it| has_reached(it));
        self.complete_at = self.complete_at.max(reached.map(|&(asked_at, _)| asked_at));
        self.targets.retain(|&(asked_at, _)| Some(asked_at) > self.complete_at);
        let mut has_moved = false;
        for home in self.homes.iter_mut().filter(|it| it.supply == Supply::Subscription) {
            has_moved |= home.rest.complete_at < self.complete_at;
            home.rest.complete_at = self.complete_at;
        }
        has_moved
    }

    /// Whether one could free a message, or show that no more are late. `newest` is of those that
    /// wait for each home.
    pub fn needs_reading(&self, newest: &[Option<Times>]) -> bool {
        if self.overtaken.is_some_and(|it| self.complete_at < Some(it.until)) {
            return true;
        }
        let rests = self.homes.iter().map(|it| Rest { complete_at: self.complete_at, ..it.rest });
        rests.zip(newest).any(|(rest, newest)| newest.is_some_and(|it| rest.may_precede(it)))
    }

    pub fn has_been_complete(&self) -> bool {
        self.complete_at.is_some()
    }

    /// Whether a reading has shown messages that it has yet to offer.
    pub fn is_behind(&self) -> bool {
        !self.targets.is_empty()
    }

    pub fn condition(&self) -> Condition {
        if self.is_failing { Condition::Failing } else { self.standing.condition }
    }

    pub fn has_fault(&self) -> bool {
        self.is_failing || self.is_unanswered
    }

    /// Whether it has a sound reason to offer nothing.
    pub fn has_cause(&self) -> bool {
        self.is_occupied || !matches!(self.standing.condition, Condition::Open | Condition::Failing)
    }

    /// Gives it the whole of `max_wait` again.
    pub fn await_again(&mut self) {
        (self.silent_since, self.is_passed_over) = (None, false);
    }

    /// Messages up to the timestamp `through` have been passed on with no regard for this source.
    pub fn note_overtaken(&mut self, through: Option<i64>, now: Instant) {
        let through = through.max(self.overtaken.map(|it| it.through));
        self.overtaken = through.map(|through| Overtaken { through, until: now });
    }

    /// Whether it may still have messages that others have overtaken.
    pub fn may_be_late(&self) -> bool {
        self.presence == Presence::Read
            && (0..self.homes.len()).any(|it| self.late_below(it).is_some())
    }

    fn late_below(&self, home: usize) -> Option<i64> {
        let Overtaken { through, until } = self.overtaken?;
        (self.homes[home].rest.complete_at < Some(until)).then_some(through)
    }

    /// How many of `batch` follow a later message of another source.
    pub fn count_late(&self, home: usize, batch: &[Message]) -> usize {
        self.late_below(home).map_or(0, |at| batch.iter().filter(|it| it.timestamp < at).count())
    }
}
