//! When proved messages are passed on, when shelves are loaded, and how a merge makes room.

use tokio::time::Instant;

use super::{Phase, SubscriptionMachine};
use crate::nsq::subscription::recovery::Risk;
use crate::nsq::{Flow, MessageId};

/// The next shelf is loaded early once no more than this part of the merge's memory is in use.
const EARLY_LOAD_PART: usize = 4;
/// Fewer than this part of the loaded messages are not worth a shelf of their own.
const MIN_EVICTED_PART: usize = 16;
/// Any room at all lets a reader take a pack.
const ONE_PACK: usize = 1;

impl SubscriptionMachine {
    /// Whether messages reach the caller through the sorter.
    pub(super) fn is_sorting(&self) -> bool {
        matches!(self.phase, Phase::Merging | Phase::Recovering(_) | Phase::Reconnecting(_))
    }

    pub(super) fn release_proved(&mut self, window: usize) {
        if self.shelves.is_listed() {
            self.sorter.prove_through(self.shelves.proved_start());
            // What stays in the sorter can still be moved to a shelf, to make room for another.
            // And a router publishes all that it is given at once, ahead of any other source.
            let is_paced =
                self.shelves.any() || self.flow == Flow::Forwarding || self.unpacker.is_active();
            let count = if is_paced { self.room_with_caller(window) } else { usize::MAX };
            self.sorter.release_proved(count, self.shelves.unread_starts().next());
        }
    }

    /// Whether something that is proved has yet to reach the caller.
    pub(super) fn has_proved(&self) -> bool {
        self.sorter.has_proved() || self.next_proved_shelf().is_some()
    }

    /// Where the lowest unread shelf starts, if its turn can come without another proof.
    fn next_proved_shelf(&self) -> Option<MessageId> {
        self.shelves.unread_starts().next().filter(|&start| self.sorter.is_proved(start))
    }

    pub(super) fn end_merge_if_done(&mut self, now: Instant) {
        if !self.shelves.is_listed()
            || self.shelves.is_writing()
            || self.next_proved_shelf().is_some()
        {
            return;
        }
        if self.sorter.has_proved() {
            // The next backlog is gathered while the last of this one is handled.
            if self.latest.on_disk && !self.watch.is_clear() && self.risk.is_none() {
                self.recover(now);
            }
        } else if self.sorter.len() > 0 || self.shelves.unread_starts().next().is_some() {
            self.recover(now);
        } else {
            self.risk.take_if(|risk| matches!(risk, Risk::Shelf(_)));
            self.sorter.forget_proof();
            self.locator.forget_backlog();
            self.phase = Phase::Passing;
        }
    }

    /// Starts the next load, or an eviction if the one under way lacks room. Returns how many more
    /// bytes that load may take.
    pub(super) fn plan_loading(&mut self, window: usize, now: Instant) -> usize {
        if self.is_sorting() && self.should_load(window) {
            self.shelves.load_next(now);
        }
        if self.evicting_from.is_some() || !self.shelves.is_loading() {
            return 0;
        }
        let room = self.merge_memory().saturating_sub(self.shelves.memory());
        let caller_will_make_room =
            !self.is_blocked() || self.with_caller() >= self.sorter.len().max(1);
        if room > 0 && !self.shelves.is_reader_full() {
            return room;
        }
        if caller_will_make_room {
            // However few it has, they keep their packs in memory, and so it may have to park them.
            self.window = if self.is_blocked() { window.min(self.with_caller()) } else { window };
            return room;
        }
        self.evicting_from = self.eviction_start().filter(|_| self.shelves.refusal().is_none());
        // If nothing can go, only loading more can end the wait.
        if self.evicting_from.is_some() { 0 } else { ONE_PACK }
    }

    fn should_load(&self, window: usize) -> bool {
        let is_wanted = || {
            (self.is_blocked() && self.with_caller() < window)
                || self.shelves.memory() <= self.merge_memory() / EARLY_LOAD_PART
        };
        self.next_proved_shelf().is_some()
            && self.shelves.is_listed()
            && !self.shelves.is_loading()
            && is_wanted()
    }

    /// Whether nothing can be released until another shelf has been loaded.
    fn is_blocked(&self) -> bool {
        !self.is_sorting()
            || self.sorter.ids().next().is_none_or(|it| Some(it) >= self.next_proved_shelf())
    }

    fn merge_memory(&self) -> usize {
        self.limits.merging.min(self.limits.recovering.bytes)
    }

    /// Evicts what cannot be needed until two more shelves are done, or else the higher half. The
    /// lowest message always stays, so the merge cannot go round in circles.
    fn eviction_start(&self) -> Option<MessageId> {
        let (count, lowest) = (self.sorter.len(), self.sorter.ids().next()?);
        let is_enough = |&start: &_| {
            start > lowest && self.sorter.ids_from(start).nth(count / MIN_EVICTED_PART).is_some()
        };
        let far = self.shelves.unread_starts().nth(2).filter(is_enough);
        far.or_else(|| self.sorter.ids().nth((count / 2).max(1)))
    }
}
