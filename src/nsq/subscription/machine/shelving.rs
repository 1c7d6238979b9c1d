//! What goes onto shelves: the batches of a gather, what a merge evicts, and what a handover leaves.

use tokio::time::Instant;

use super::{Action, Pending, Phase, SubscriptionMachine};
use crate::nsq::subscription::recovery::Risk;
use crate::nsq::subscription::shelves::{Bounds, Outcome, ShelfEvent};
use crate::nsq::{Load, MessageId};
use crate::records::Mark;

/// While it gathers, a subscription has this much on its way from the channel to a shelf: one
/// half is being written as the other arrives.
pub(super) const GATHER_WINDOW: Load = Load { messages: 2500, bytes: 4 << 20 };

impl SubscriptionMachine {
    pub(super) fn on_shelf_event(&mut self, event: ShelfEvent, now: Instant) {
        match self.shelves.handle(event, now) {
            Outcome::None => {}
            Outcome::Unpacked { messages, is_inherited, are_proved } => {
                if let Some(last) = messages.last() {
                    if is_inherited {
                        self.unpacker.note_shared(last.id);
                        if let Some(recovered) = &mut self.recovered {
                            recovered.highest = recovered.highest.max(Some(last.id));
                        }
                    }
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
                self.unpacker.finished.extend(messages.iter().map(|message| message.id));
                self.send_finishes(now);
            }
            Outcome::NotShelved(messages) => {
                messages.into_iter().for_each(|it| self.sorter.hold_back(it))
            }
        }
        if let Some(fault) = self.shelves.take_fault() {
            self.mark_at_risk(Risk::Shelf(fault));
        }
    }

    /// Whether the backlog cannot be sorted in memory, where `limit` messages can be held.
    pub(super) fn must_gather(&self, limit: usize) -> bool {
        let backlog = self.latest.queued.saturating_add(self.latest.in_flight as u64);
        // Touching more than there is time for would never end, since every timeout adds work.
        let keeps_timing_out = self.held.timeouts() > GATHER_WINDOW.messages;
        self.shelves.any() || keeps_timing_out || self.held.len() >= limit || backlog > limit as u64
    }

    /// How many unproved messages a gather holds at most.
    pub(super) fn gather_window(&self) -> usize {
        GATHER_WINDOW.fits(self.held.mean_size()).max(1)
    }

    /// Starts the next load and the next write. Returns when the shelves are due next.
    pub(super) fn tend_shelves(&mut self, window: usize, now: Instant) -> Option<Instant> {
        let room = self.plan_loading(window, now);
        if !self.shelves.is_writing() {
            self.write(now);
        }
        let wake_at = self.shelves.advance(room, now);
        self.actions.extend(self.shelves.take_actions().map(Action::Shelf));
        wake_at
    }

    fn write(&mut self, now: Instant) {
        if let Some(start) = self.evicting_from {
            if self.sorter.ids_from(start).next().is_some() && self.shelves.refusal().is_none() {
                self.evicting_from = self.shelve(start, now).or(Some(start));
                return;
            }
            self.evicting_from = None;
            self.shelves.stop_writing();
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
            None => self.shelves.stop_writing(),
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
        self.shelves.loaded() > 0
            || self.has_remainder()
            || (mark == Mark::Clean && self.sorter.len() > 0)
    }

    /// Returns the highest ID that it took out of the sorter.
    fn shelve(&mut self, start: MessageId, now: Instant) -> Option<MessageId> {
        let is_gather = matches!(self.phase, Phase::Recovering(_)) && self.evicting_from.is_none();
        let bounds = Bounds {
            // The rest is for what earlier shelves have left, and for loading early.
            memory: (self.limits.merging / 3 * 2).max(1),
            to_come: if is_gather { self.latest.queued as usize } else { 0 },
            ..Bounds::default()
        };
        self.shelves.shelve(&mut self.sorter, start, bounds, now)
    }
}
