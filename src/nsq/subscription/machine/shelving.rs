//! When messages go onto shelves, and when they come off them.

use tokio::time::Instant;

use super::{Action, Pending, Phase, SubscriptionMachine};
use crate::nsq::subscription::recovery::Risk;
use crate::nsq::subscription::shelves::{Bounds, Outcome, ShelfEvent, ShelfFailure};
use crate::nsq::{Flow, Load, MessageId};
use crate::records::Mark;

/// While it gathers, a subscription has this much on its way from the channel to a shelf: one
/// half is being written as the other arrives.
pub(super) const GATHER_WINDOW: Load = Load { messages: 2500, bytes: 4 << 20 };
/// The next shelf is loaded early once no more than this part of the merge's memory is in use.
const EARLY_LOAD_PART: usize = 4;
/// Fewer than this part of the loaded messages are not worth a shelf of their own.
const MIN_EVICTED_PART: usize = 16;

impl SubscriptionMachine {
    pub(super) fn on_shelf_event(&mut self, event: ShelfEvent, now: Instant) {
        match self.shelves.handle(event, now) {
            Outcome::None => {}
            Outcome::Unpacked { messages, are_proved } => {
                if let Some(last) = messages.last() {
                    self.held.expect_size(last.body.len());
                    self.sorter.prove_through(are_proved.then_some(last.id));
                }
                let new = messages.into_iter().filter(|message| !self.held.contains(message.id));
                new.for_each(|message| self.sorter.hold_back(message));
            }
            Outcome::Shelved(messages) if messages.is_empty() => {}
            Outcome::Shelved(messages) => {
                // These cannot wait to be finished, or they would be taken for their own copies
                // when their shelf is read. A `FIN` spoils the counts of a verifying reading.
                if let (true, Phase::Recovering(recovery)) = (self.is_verifying(), &mut self.phase)
                {
                    recovery.verify_again();
                    self.reading = Pending::Idle;
                }
                self.finished.extend(messages.iter().map(|message| message.id));
                self.send_finishes(now);
            }
            Outcome::NotShelved(messages) => {
                messages.into_iter().for_each(|it| self.sorter.hold_back(it))
            }
        }
        if let Some(risk) = self.shelves.take_risk() {
            self.mark_at_risk(risk);
        }
    }

    /// Whether messages reach the caller through the sorter.
    pub(super) fn is_sorting(&self) -> bool {
        matches!(self.phase, Phase::Merging | Phase::Recovering(_) | Phase::Reconnecting(_))
    }

    pub(super) fn release_proved(&mut self, window: usize) {
        if self.shelves.is_listed() {
            self.sorter.prove_through(self.shelves.proved_start());
            // What stays in the sorter can still be moved to a shelf, to make room for another.
            // And a router publishes all that it is given at once, ahead of any other source.
            let is_paced = self.shelves.any() || self.flow == Flow::Forwarding;
            let count = if is_paced { window.saturating_sub(self.with_caller) } else { usize::MAX };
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
            self.risk.take_if(|risk| matches!(risk, Risk::UnguardedShelves(_) | Risk::BadPack(_)));
            self.sorter.forget_proof();
            self.phase = Phase::Passing;
        }
    }

    /// Why a backlog cannot be shelved, if waiting would not help.
    pub(super) fn shelf_refusal(&self) -> Option<&str> {
        match self.shelves.write_failure()? {
            ShelfFailure::Refused(reason) => Some(reason),
            ShelfFailure::Failed(_) => None,
        }
    }

    /// Whether the backlog is too large to be sorted among the `limit` messages that can be held.
    pub(super) fn must_gather(&self, limit: usize) -> bool {
        let backlog = self.latest.queued.saturating_add(self.latest.in_flight as u64);
        self.shelves.any() || self.held.len() >= limit || backlog > limit as u64
    }

    /// How many unproved messages a gather holds at most.
    pub(super) fn gather_window(&self) -> usize {
        GATHER_WINDOW.fits(self.held.mean_size()).max(1)
    }

    /// Starts the next load and the next write. Returns when the shelves are due next.
    pub(super) fn tend_shelves(&mut self, window: usize, now: Instant) -> Option<Instant> {
        if self.is_sorting() && self.should_load(window) {
            self.shelves.load_next(now);
        }
        let room = self.room_to_load();
        if !self.shelves.is_writing() {
            self.write(now);
        }
        let wake_at = self.shelves.advance(room, now);
        self.actions.extend(self.shelves.take_actions().map(Action::Shelf));
        wake_at
    }

    fn should_load(&self, window: usize) -> bool {
        let is_wanted = || {
            (self.is_blocked() && self.with_caller < window)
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

    /// How many more bytes the load that is under way may take. With none, it makes room.
    fn room_to_load(&mut self) -> usize {
        let room = self.merge_memory().saturating_sub(self.shelves.memory());
        let has_room = room > 0 && !self.shelves.is_reader_full();
        if self.evicting_from.is_some() || !self.shelves.is_loading() {
            return 0;
        }
        if has_room || !self.is_blocked() || self.with_caller >= self.sorter.len().max(1) {
            return room;
        }
        self.evicting_from = self.eviction_start().filter(|_| self.shelf_refusal().is_none());
        // If nothing can go, only loading more can end the wait.
        usize::from(self.evicting_from.is_none())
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

    fn write(&mut self, now: Instant) {
        if let Some(start) = self.evicting_from {
            if self.sorter.ids_from(start).next().is_some() && self.shelf_refusal().is_none() {
                self.evicting_from = self.shelve(start, now).or(Some(start));
                return;
            }
            self.evicting_from = None;
            self.shelves.close_open_shelf();
        }
        let start = match self.phase {
            Phase::Recovering(_) => self.next_batch(),
            Phase::HandingOver { mark, .. } if !self.shelves.is_loading() => {
                self.next_to_hand_over(mark)
            }
            Phase::Passing => return self.shelves.lift_if_none(now),
            _ => None,
        };
        match start {
            Some(start) => _ = self.shelve(start, now),
            None if matches!(self.phase, Phase::Recovering(_)) => {}
            None => self.shelves.close_open_shelf(),
        }
    }

    /// Where the gather's next write starts, once there is enough for one.
    fn next_batch(&self) -> Option<MessageId> {
        let (limit, lowest) = (self.recovery_limit(), self.sorter.unproved_ids().next()?);
        let batch = self.gather_window().min(limit).div_ceil(2);
        let is_due = self.sorter.unproved() >= batch || self.held.len() >= limit;
        if !is_due || !self.must_gather(limit) || self.is_verifying() {
            return None;
        }
        // A few that are too old for the open shelf wait for more of their kind.
        let takes_most = |&start: &MessageId| {
            let stragglers = self.sorter.unproved_ids().take_while(|&id| id < start).take(batch);
            start > lowest && stragglers.count() * 2 < batch.min(self.sorter.unproved())
        };
        Some(self.shelves.open_start().filter(takes_most).unwrap_or(lowest))
    }

    fn next_to_hand_over(&mut self, mark: Mark) -> Option<MessageId> {
        if self.sorter.len() == 0 {
            // What the caller has left unfinished.
            self.shelves.unsettled().for_each(|message| self.sorter.hold_back(message));
        }
        self.must_hand_over(mark).then_some(MessageId::NONE)
    }

    /// A pack that is given back is repeated whole, and a message that is given back disturbs the
    /// order of the channel.
    pub(super) fn must_hand_over(&self, mark: Mark) -> bool {
        self.shelves.loaded() > 0 || (mark == Mark::Clean && self.sorter.len() > 0)
    }

    /// Returns the highest ID that it took out of the sorter.
    fn shelve(&mut self, start: MessageId, now: Instant) -> Option<MessageId> {
        let bounds = Bounds {
            // The rest is for what earlier shelves have left, and for loading early.
            memory: (self.limits.merging / 3 * 2).max(1),
            mem_queue_size: self.watch.mem_queue_size(),
            max_rdy: self.links.max_rdy,
        };
        self.shelves.shelve(&mut self.sorter, start, bounds, now)
    }
}
