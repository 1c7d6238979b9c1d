//! What a subscription tells the log, the metrics and the notices.

use std::time::Duration;

use tokio::time::Instant;

use super::{Action, Order, Phase, SubscriptionMachine};
use crate::nsq::subscription::recovery::{Risk, Wait};
use crate::nsq::subscription::shelves::MAX_BALLAST;
use crate::records::pack::BadPack;
use crate::telemetry::{ShelfProgress, ShelfStep, SubscriptionGauges};

#[derive(Debug, PartialEq)]
pub enum Observation {
    /// What holds the subscription up now, if anything.
    Obstacle(Option<Obstacle>),
    Reconnecting,
    NoSpareLink(String),
    Recovered {
        took: Duration,
        messages: u64,
        /// Whether they took shelves.
        shelved: bool,
        /// False if some messages were passed on before the recovery ended.
        exact: bool,
        /// False if its only cause was that nsqd may have spilled to disk.
        after_fault: bool,
    },
    GaveUpRecovery {
        took: Duration,
    },
    AtRisk(Risk),
    /// A drain ends dirty, because nsqd may have put a message back in its queue.
    TakenBack,
    /// This many were passed on after a message with a higher ID.
    OutOfOrder(usize),
    /// This many were passed on while the order was at risk.
    Unproved(usize),
    /// This many in packs were dropped, since they had come before.
    Duplicates(usize),
    /// nsqd confirmed this many, and no longer has them.
    Lost(u64),
    /// A message where a pack should be is passed on as it is.
    NotUnpacked(BadPack),
}

#[derive(Clone, Debug, PartialEq)]
pub enum Obstacle {
    NoConnection(String),
    NoSnapshot(String),
    NoShelf(String),
    SlowRecovery(Wait),
    /// nsqd lets a connection hold too few messages for the fragments of one.
    NoRoomForFragments,
    Shelves {
        progress: ShelfProgress,
        are_in_memory: bool,
    },
    OrderAtRisk(Risk),
}

impl SubscriptionMachine {
    pub fn gauges(&self) -> SubscriptionGauges {
        use Phase::*;
        let oldest =
            self.held.oldest_timestamp().into_iter().chain(self.shelves.oldest_timestamp());
        let unopened = (self.held.len() + self.shelves.loaded()).saturating_sub(self.with_caller());
        SubscriptionGauges {
            held: self.unpacker.messages_in(unopened as u64) as usize + self.unpacker.unfinished(),
            oldest: oldest.min(),
            recovering: matches!(
                self.phase,
                Recovering(_) | Reconnecting(_) | Draining { order: Order::Disturbed, .. }
            ),
            order_at_risk: self.risk.is_some(),
            progress: self.estimator.latest(),
        }
    }

    pub(super) fn report(&mut self, report: Observation) {
        self.actions.push(Action::Report(report));
    }

    pub(super) fn report_obstacle(&mut self, now: Instant) {
        match &self.phase {
            _ if !self.shelves.any() => self.estimator.reset(),
            Phase::Recovering(_) => {
                self.estimator.sample(
                    ShelfStep::Gathering,
                    self.unpacker.messages_in(self.latest.queued),
                    self.links.received(),
                    now,
                );
            }
            Phase::Merging => self.estimator.sample(
                ShelfStep::Merging,
                self.unpacker
                    .messages_in(self.shelves.unread_messages() + self.shelves.loaded() as u64),
                0,
                now,
            ),
            _ => self.estimator.reset(),
        }
        self.report(Observation::Obstacle(self.obstacle(now)));
    }

    fn obstacle(&self, now: Instant) -> Option<Obstacle> {
        let wait = match &self.phase {
            Phase::Recovering(recovery) => recovery.long_wait(now),
            _ => None,
        };
        let (progress, are_in_memory) =
            (self.estimator.latest(), self.watch.mem_queue_size() > MAX_BALLAST);
        let wait = wait
            .or(self.shelves.long_wait(now))
            .filter(|&it| it != Wait::Backlog || progress.is_none());
        // A pause is what the operator must hear of, even with the order at risk.
        let risk = self.risk.clone().filter(|_| wait != Some(Wait::Paused));
        let is_cramped =
            self.unpacker.fragments() >= self.links.max_rdy.max(1) && self.with_caller() == 0;
        (self.failure.clone())
            .or(is_cramped.then_some(Obstacle::NoRoomForFragments))
            .or(self.shelves.failure().map(|error| Obstacle::NoShelf(error.to_owned())))
            .or(risk.map(Obstacle::OrderAtRisk))
            .or(wait.map(Obstacle::SlowRecovery))
            .or(progress.map(|progress| Obstacle::Shelves { progress, are_in_memory }))
    }
}
