//! What a subscription sends unprompted: `RDY`, `FIN`, `TOUCH`, and its requests.

use std::time::Duration;

use tokio::time::Instant;

use super::{Action, IDLE_TICK, Observation, Obstacle, Pending, Phase, SubscriptionMachine};
use crate::nsq::codec::Command;
use crate::nsq::subscription::links::Demand;
use crate::nsq::subscription::recovery::{OwnCounts, Risk, Wait};

/// Outside recovery, readings only look for a foreign client or an overcount.
const STEADY_POLL: Duration = Duration::from_secs(5);
const DRAIN_POLL: Duration = Duration::from_millis(1);

impl SubscriptionMachine {
    pub(super) fn control_flow(&mut self, now: Instant) {
        let limits = self.share.account(self.held.load());
        let size = self.held.mean_size();
        let window = limits.steady.fits(size).min(self.share.useful(size));
        let window = window.min(self.links.max_rdy).max(1);
        let demand = match self.phase {
            Phase::Passing if self.flush_at.is_some() => Demand::Steady(window),
            Phase::Passing => Demand::Flush(window),
            // A caller that is stuck could not use the backlog, and others may need the memory.
            Phase::Recovering(_) if !self.is_verifying() && self.with_caller() < window => {
                let limit = limits.recovering.fits(size).min(self.links.most_in_flight()).max(1);
                self.make_room(limit, window, now);
                Demand::Gather(limit)
            }
            _ => Demand::None,
        };
        let changes = self.links.rdy_changes(demand, &self.held);
        self.actions.extend(changes.map(|(link, rdy)| Action::Send(link, Command::Rdy(rdy))));
    }

    /// Lets a gather go on: over one more link, or at `limit` by giving up the proof of order.
    fn make_room(&mut self, limit: usize, window: usize, now: Instant) {
        if self.held.len() >= limit {
            if self.sorter.release_lowest(window - self.with_caller()) > 0 {
                self.mark_at_risk(Risk::WindowFull);
            }
        } else if matches!(self.opening, Pending::Idle) && self.links.need_spare(limit, &self.held)
        {
            self.opening = Pending::Due(now);
        }
    }

    pub(super) fn send_finishes(&mut self, now: Instant) {
        self.actions.reserve(self.finished.len());
        for id in self.finished.drain(..) {
            if let Some(link) = self.held.finish(id, now) {
                self.actions.push(Action::Send(link, Command::Fin(id)));
            }
        }
    }

    pub(super) fn send_requests(&mut self, now: Instant) {
        if self.opening.is_due(now) {
            self.opening = Pending::Sent(());
            self.actions.push(Action::Open);
        }
        if matches!(self.reading, Pending::Idle) {
            let pause = match &self.phase {
                Phase::Passing => Some(STEADY_POLL),
                Phase::Recovering(recovery) => Some(recovery.next_reading(now)),
                // Before `CLOSE_WAIT`, a `RDY` that is still on its way could bring more messages.
                Phase::Draining { unanswered: 0, .. } => {
                    (self.with_caller() == 0).then_some(DRAIN_POLL)
                }
                _ => None,
            };
            let pause = pause.map(|pause| self.overcount.limit_pause(pause));
            self.reading = pause.map_or(Pending::Idle, |pause| Pending::Due(now + pause));
        }
        if self.reading.is_due(now) {
            let (in_flight, received) = (self.held.in_flight(), self.links.received());
            self.reading = Pending::Sent(OwnCounts { in_flight, received });
            self.actions.push(Action::ReadSnapshot);
        }
    }

    pub(super) fn tick(&mut self, now: Instant) {
        self.touch(now);
        if matches!(self.phase, Phase::Passing) {
            let closed = self.links.shed_spares(&self.held);
            self.actions.extend((0..closed).map(|_| Action::CloseSpare));
        }
        self.report(Observation::Obstacle(self.obstacle(now)));
        if self.links.len() > 0 && self.failure.is_none() {
            self.backoff.reset();
        }
        self.tick_at = now + IDLE_TICK;
    }

    /// nsqd leaves a message out of its count while touching it, which could hide a stranded one.
    /// So while verifying only urgent touches are sent, and they start the verifying over.
    fn touch(&mut self, now: Instant) {
        let (verifying, before) = (self.is_verifying(), self.actions.len());
        let age = self.held.msg_timeout * if verifying { 3 } else { 2 } / 4;
        let due = self.held.touch(age, now);
        self.actions.extend(due.map(|(link, id)| Action::Send(link, Command::Touch(id))));
        if verifying && self.actions.len() > before {
            self.disturb(now);
        }
    }

    fn obstacle(&self, now: Instant) -> Option<Obstacle> {
        let wait = match &self.phase {
            Phase::Recovering(recovery) => recovery.long_wait(now),
            _ => None,
        };
        // A pause is what the operator must hear of, even with the order at risk.
        let risk = self.risk.clone().filter(|_| wait != Some(Wait::Paused));
        self.failure
            .clone()
            .or(risk.map(Obstacle::OrderAtRisk))
            .or(wait.map(Obstacle::SlowRecovery))
    }
}
