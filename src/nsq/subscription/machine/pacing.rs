//! What a subscription sends unprompted: `RDY`, `FIN`, `TOUCH`, and its requests.

use std::time::Duration;

use tokio::time::Instant;

use super::shelving::GATHER_WINDOW;
use super::{Action, IDLE_TICK, Pending, Phase, SubscriptionMachine};
use crate::nsq::Load;
use crate::nsq::codec::Command;
use crate::nsq::subscription::links::Demand;
use crate::nsq::subscription::recovery::{OwnCounts, Risk, SETTLING};
use crate::nsq::subscription::spill::Pauses;

/// While nothing waits for them, readings look for a foreign client or an overcount.
const STEADY_POLL: Duration = Duration::from_secs(5);
/// A merge looks for the next backlog.
const MERGE_POLL: Duration = Duration::from_secs(1);
const DRAIN_POLL: Duration = Duration::from_millis(1);

impl SubscriptionMachine {
    /// Books what is held against the member's budget. Returns how many the caller may have.
    pub(super) fn account(&mut self, now: Instant) -> usize {
        let Load { messages, bytes } = self.held.load();
        let load = Load { messages, bytes: bytes + self.shelves.memory() };
        self.limits = self.share.account(load, self.shelves.any(), now);
        self.watch.pauses = Pauses::of(self.flow, self.limits.peers);
        let size = self.held.mean_size();
        let window = self.limits.steady.fits(size).min(self.share.useful(size));
        self.limit_by_contents(window.min(self.links.max_rdy)).max(1)
    }

    /// How many messages of the channel a recovery may hold.
    pub(super) fn recovery_limit(&self) -> usize {
        let Load { messages, bytes } = self.limits.recovering;
        let bytes = bytes.saturating_sub(self.shelves.memory()).max(self.limits.steady.bytes);
        let limit = Load { messages, bytes }.fits(self.held.mean_size()).max(1);
        (limit + self.unpacker.fragments()).min(self.links.most_in_flight()).max(1)
    }

    pub(super) fn control_flow(&mut self, window: usize, now: Instant) {
        if self.held.len() >= window {
            self.watch.note_full_window();
        }
        let within_reach = self.held.len() + self.links.room(self.held.mean_size(), now);
        let steady = window + self.unpacker.fragments();
        let demand = match self.phase {
            Phase::Passing if self.burst.ends_at().is_some() => {
                Demand::Steady(steady.min(within_reach))
            }
            Phase::Passing => Demand::Flush(steady),
            // A caller that is stuck could not use the backlog, and others may need the memory.
            Phase::Recovering(_)
                if !self.is_verifying() && (self.with_caller() < window || self.has_proved()) =>
            {
                self.make_room_unproved(window);
                let wanted = self.wanted_in_recovery();
                if self.held.len() < wanted
                    && self.opening.is_idle()
                    && self.links.need_spare(wanted, &self.held)
                {
                    self.opening = Pending::Due(now);
                }
                // Other recoveries see the same free memory, so each asks for a little at a time.
                let step = (GATHER_WINDOW.bytes / self.held.mean_size().max(1)).max(1);
                Demand::Gather(wanted.min(self.held.len() + step).min(within_reach))
            }
            _ => Demand::None,
        };
        let changes = self.links.rdy_changes(demand, &self.held);
        self.actions.extend(changes.map(|(link, rdy)| Action::Send(link, Command::Rdy(rdy))));
    }

    /// If shelves are refused, a full recovery window gives up the proof of order.
    fn make_room_unproved(&mut self, window: usize) {
        if self.held.len() >= self.recovery_limit()
            && let Some(reason) = self.shelves.refusal().map(str::to_owned)
            && self.sorter.release_lowest(self.room_with_caller(window)) > 0
        {
            self.mark_at_risk(match self.links.shortage(&self.held) {
                Some(error) => Risk::TooFewLinks { error: error.to_owned(), refusal: reason },
                None => Risk::WindowFull(reason),
            });
        }
    }

    /// How many messages of the channel to hold in all.
    fn wanted_in_recovery(&self) -> usize {
        let limit = self.recovery_limit();
        if self.shelves.refusal().is_some() || !self.must_gather(limit) {
            return limit;
        }
        let on_their_way = self.sorter.unproved() + self.shelves.unconfirmed();
        limit.min(self.held.len() + self.gather_window().saturating_sub(on_their_way))
    }

    pub(super) fn send_finishes(&mut self, now: Instant) {
        self.shelves.settle(&self.unpacker.finished);
        self.actions.reserve(self.unpacker.finished.len());
        let due = self.held.finish(self.unpacker.finished.drain(..), now);
        self.actions.extend(due.map(|(link, id)| Action::Send(link, Command::Fin(id))));
    }

    pub(super) fn send_requests(&mut self, now: Instant) {
        if self.opening.send_if_due(now, || ()) {
            self.actions.push(Action::Open);
        }
        let is_urgent = self.is_flowing() && self.watch.needs_reading();
        let is_settling =
            self.is_flowing() && self.standing.is_some() && self.locator.is_settling();
        match self.reading {
            Pending::Idle | Pending::Due(_) if is_urgent => self.reading = Pending::Due(now),
            Pending::Idle if is_settling => self.reading = Pending::Due(now + SETTLING),
            Pending::Due(at) if is_settling => self.reading = Pending::Due(at.min(now + SETTLING)),
            Pending::Idle => {
                let pause = self.pause_before_reading(now).map(|it| self.overcount.limit_pause(it));
                self.reading = pause.map_or(Pending::Idle, |pause| Pending::Due(now + pause));
            }
            _ => {}
        }
        let own = || OwnCounts::new(&self.held, &self.links, self.sorter.highest());
        if self.reading.send_if_due(now, own) {
            self.watch.note_request();
            self.actions.push(Action::ReadSnapshot);
        }
    }

    fn pause_before_reading(&self, now: Instant) -> Option<Duration> {
        match &self.phase {
            Phase::Passing => Some(STEADY_POLL),
            Phase::Merging => Some(MERGE_POLL),
            Phase::Recovering(recovery) if !self.links.awaits_barrier() => {
                Some(recovery.next_reading(now))
            }
            // Before `CLOSE_WAIT`, a `RDY` that is still on its way could bring more messages.
            Phase::Draining { unanswered: 0, .. } => {
                let is_done = self.with_caller() <= self.given_back;
                (is_done || self.watch.waiting() > 0).then_some(DRAIN_POLL)
            }
            _ => None,
        }
    }

    pub(super) fn tick(&mut self, now: Instant) {
        self.touch(now);
        self.shelves.touch(now);
        self.settle_doubts(now);
        if matches!(self.phase, Phase::Passing | Phase::Merging) {
            let closed = self.links.shed_spares(&self.held);
            self.actions.extend((0..closed).map(|_| Action::CloseSpare));
        }
        self.report_obstacle(now);
        if self.links.len() > 0 && self.failure.is_none() {
            self.backoff.reset();
        }
        self.tick_at = now + IDLE_TICK;
    }

    fn touch(&mut self, now: Instant) {
        let (is_verifying, before) = (self.is_verifying(), self.actions.len());
        let due = self.held.touch(is_verifying, now);
        self.actions.extend(due.map(|(link, id)| Action::Send(link, Command::Touch(id))));
        if is_verifying && self.actions.len() > before {
            self.recover(now);
        }
    }
}
