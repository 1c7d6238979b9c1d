//! Which sources hold the others up, and when one that does not answer is passed over.

use std::time::Duration;

use tokio::time::Instant;

use super::shard_queue::Head;
use super::source::{Presence, Source};
use super::{Action, SourceId, TimeOrder};
use crate::nsq::Channel;
use crate::nsq::subscription::machine::Condition;
use crate::stream::router::machine::Supply;

pub const BUSY_INTERVAL: Duration = Duration::from_millis(100);
const IDLE_INTERVAL: Duration = Duration::from_secs(1);
/// A wait that is longer than this is explained.
const EXPLAIN_AFTER: Duration = Duration::from_secs(1);

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Report {
    /// Those that have long held a message up, with the gravest cause first.
    pub awaited: Vec<(Cause, Channel)>,
    pub passed_over: Vec<Channel>,
    /// Those that may still have messages which others have overtaken.
    pub overtaken: Vec<Channel>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Cause {
    Silent,
    Paused,
    Gathering,
    Behind,
}

impl TimeOrder {
    /// Returns when to call again.
    pub(super) fn watch(&mut self, now: Instant) -> Instant {
        let last_watch = std::mem::replace(&mut self.watched_at, now).max(now - BUSY_INTERVAL);
        let heads = Vec::from_iter(self.homes.iter().map(|home| home.deciding_heads()));
        let (mut report, mut wake_at) = (Report::default(), now + IDLE_INTERVAL);
        self.homes.iter_mut().for_each(|home| home.is_parked = false);
        for (&server, nsqd) in &mut self.servers {
            let is_unanswered = nsqd.polling.unanswered_since.is_some_and(|at| at < last_watch);
            for (topic, source) in nsqd.sources.iter_mut().enumerate() {
                source.is_unanswered = is_unanswered;
                report.overtaken.extend(source.may_be_late().then(|| source.channel.clone()));
                let held_since = held_since(source, &heads);
                note_silence(source, held_since.map(|at| at.max(last_watch)));

                // Its offset may have changed, or it may have been paused or unpaused.
                let is_idle = source.silent_since.is_some_and(|at| at < last_watch)
                    || (source.condition() == Condition::Paused && held_since.is_some());
                self.actions.extend(is_idle.then_some(Action::Locate(SourceId { server, topic })));

                let overdue_at = source.silent_since.map(|at| at + self.max_wait);
                if overdue_at.is_some_and(|at| at <= now) {
                    self.has_news |= !std::mem::replace(&mut source.is_passed_over, true);
                    report.passed_over.push(source.channel.clone());
                    continue;
                }
                wake_at = wake_at.min(overdue_at.unwrap_or(wake_at));
                for (home, own) in self.homes.iter_mut().zip(&source.homes) {
                    home.is_parked |= own.supply == Supply::Parked;
                }
                if held_since.is_some_and(|at| now - at > EXPLAIN_AFTER) {
                    report.awaited.push((cause(source, now), source.channel.clone()));
                }
            }
        }
        report.awaited.sort_by_key(|&(cause, _)| cause);
        let is_busy = heads.iter().any(Option::is_some) || !report.passed_over.is_empty();
        if report != self.report {
            self.report = report.clone();
            self.actions.push(Action::Report(report));
        }
        if is_busy { wake_at.min(now + BUSY_INTERVAL) } else { wake_at }
    }

    /// For a source that has stopped failing. Those that failed with it are likely to follow at once,
    /// and it must not overtake them: the others of its nsqd, or all if none had answered.
    pub(super) fn await_companions(&mut self, id: SourceId) {
        let elsewhere = self.servers.iter().filter(|&(&server, _)| server != id.server);
        let mut others = elsewhere.flat_map(|(_, server)| &server.sources);
        let had_all_failed = others.all(|it| it.has_fault() || it.presence != Presence::Read);
        let companions =
            self.servers.iter_mut().filter(|&(&server, _)| had_all_failed || server == id.server);
        companions.flat_map(|(_, server)| &mut server.sources).for_each(Source::await_again);
    }
}

/// Since when one of each home's `heads` has waited, that `source` may precede. A sound source is
/// not blamed for what it has parked, which waits for the home.
fn held_since(source: &Source, heads: &[Option<[Head; 2]>]) -> Option<Instant> {
    let homes = source.homes.iter().zip(heads);
    let homes = homes.filter(|(home, _)| home.supply != Supply::Parked || source.has_fault());
    let held = homes.flat_map(|(home, heads)| {
        heads.iter().flatten().filter(|head| home.rest.may_precede(head.times))
    });
    held.map(|head| head.arrived).min()
}

fn note_silence(source: &mut Source, held_since: Option<Instant>) {
    if source.has_fault() || source.is_passed_over {
        source.silent_since = source.silent_since.or(held_since);
    } else {
        let unexplained = held_since.filter(|_| !source.has_cause());
        source.silent_since = unexplained.map(|at| source.silent_since.unwrap_or(at));
    }
}

fn cause(source: &Source, now: Instant) -> Cause {
    match source.condition() {
        _ if source.silent_since.is_some_and(|at| now - at > EXPLAIN_AFTER / 2) => Cause::Silent,
        Condition::Failing => Cause::Silent,
        Condition::Paused => Cause::Paused,
        Condition::Gathering => Cause::Gathering,
        Condition::Merging | Condition::Open => Cause::Behind,
    }
}
