//! When a home's messages are parked, and how they are published once it is back.

use tokio::time::Instant;

use super::{Action, Home, Phase, SourceMachine};
use crate::key::shard_of;
use crate::nsq::Message;
use crate::nsq::parking::Pace;
use crate::nsq::subscription::shelves::ShelfEvent;
use crate::stream::key_rule::KeyOutcome;

/// How many parked messages may be on their way to a home that is back.
const REPLAY_WINDOW: usize = 2500;

impl SourceMachine {
    pub(super) fn on_shelf_event(&mut self, event: ShelfEvent, now: Instant) {
        let lane_of = |message: &Message| {
            let KeyOutcome::Key(key) = self.rule.apply(message, &mut 0) else { return None };
            Some(
                self.homes[shard_of(&key, self.shard_count).index() % self.homes.len()]
                    .lane
                    .clone(),
            )
        };
        self.parking.handle(event, lane_of, now);
        let mut unplaced = self.parking.take_strays();
        unplaced.append(&mut self.early);
        self.accept(unplaced, now);
    }

    /// Parks what is unconfirmed too. The publisher goes on trying it, which shows when the home is
    /// back.
    pub(super) fn park(&mut self, home: usize, now: Instant) {
        let Home { lane, unconfirmed, is_parked } = &mut self.homes[home];
        if !std::mem::replace(is_parked, true) {
            unconfirmed.detach().for_each(|it| self.parking.park_borrowed(lane, it.clone(), now));
        }
    }

    /// Returns when to call again.
    pub(super) fn tend_parked_homes(&mut self, now: Instant) -> Instant {
        // Each parked home is asked on every turn anyway.
        self.parking.take_ready_lanes();
        for index in 0..self.homes.len() {
            let Home { lane, unconfirmed, .. } = &self.homes[index];
            let room = REPLAY_WINDOW.saturating_sub(unconfirmed.len());
            if unconfirmed.is_silent(now) {
                self.park(index, now);
            } else if self.parking.parked_at(lane).is_some() && room >= REPLAY_WINDOW / 2 {
                self.park(index, now);
                let borrowed = self.parking.borrow(&self.homes[index].lane, room);
                self.homes[index].is_parked = !borrowed.is_last;
                self.route(borrowed.messages, false, now);
            } else if self.parking.parked_at(lane).is_none() {
                self.homes[index].is_parked = false;
            }
        }
        let pace = match self.phase {
            // With no home left that answers, the backlog may as well stay at the source.
            Phase::Routing if self.homes.iter().all(|it| it.unconfirmed.is_silent(now)) => {
                Pace::Stopped
            }
            Phase::Routing => Pace::Fast { window: self.window },
            _ => Pace::Flush,
        };
        let wake_at = self.parking.advance(pace, now);
        self.actions.extend(self.parking.take_actions().into_iter().map(Action::Parking));
        wake_at
    }
}
