//! What packs mean for a subscription: its windows, its proofs of a loss, and its handover.

use tokio::time::Instant;

use super::{Action, Phase, SubscriptionMachine};
use crate::nsq::subscription::unpacker::Doubt;
use crate::nsq::{Message, MessageId};

/// A shard looks for duplicates among this many times its part of the member's window. A router
/// repeats at most its own window, but that may be a whole member's, and all for one shard.
const REMEMBERED_WINDOWS: usize = 16;

/// The latest recovery that took the whole backlog.
#[derive(Clone, Copy)]
pub(super) struct Proof {
    pub began: Instant,
    pub ended: Instant,
    /// No message up to this ID was left in the channel.
    pub through: Option<MessageId>,
}

impl SubscriptionMachine {
    /// A caller that has this many unfinished gets no more.
    pub fn window(&self) -> usize {
        match self.unpacker.is_active() {
            false => self.window,
            // However few it has, they keep their packs held, and so it may have to park them.
            true if self.with_caller() >= self.window => {
                self.unpacker.unfinished().clamp(1, self.unpacked_window())
            }
            true => self.unpacked_window(),
        }
    }

    pub fn done_in_packs(&self) -> usize {
        self.unpacker.done()
    }

    /// How many messages of the channel wait for the caller.
    pub(super) fn with_caller(&self) -> usize {
        self.unpacker.with_caller()
    }

    /// How many messages out of packs the caller may have.
    fn unpacked_window(&self) -> usize {
        self.limits.steady.messages.min(self.links.max_rdy).max(1)
    }

    /// Lowers a window of the channel's messages to what the caller may have of their contents.
    pub(super) fn limit_by_contents(&self, window: usize) -> usize {
        if !self.unpacker.is_active() {
            return window;
        }
        let in_flight = self.links.max_rdy.saturating_sub(self.unpacker.fragments());
        window.min(in_flight).min(self.unpacker.in_packs(self.unpacked_window()))
    }

    /// How many of the lowest that are held back the caller has room for.
    pub(super) fn room_with_caller(&self, window: usize) -> usize {
        let room = window.saturating_sub(self.with_caller());
        if !self.unpacker.is_active() {
            return room;
        }
        let next = self.sorter.messages_from(MessageId::NONE).take(room);
        self.unpacker.fitting(next, self.unpacked_window())
    }

    pub(super) fn unpack(&mut self, messages: Vec<Message>, now: Instant) -> Vec<Message> {
        if self.risk.is_some() {
            self.unpacker.forget_numbers();
            messages.iter().for_each(|it| self.unpacker.note_shared(it.id));
        }
        let unpacked = self.unpacker.unpack(messages, now);
        if self.unpacker.is_active() {
            self.unpacker.remember_at_most(REMEMBERED_WINDOWS * self.limits.steady.messages);
            self.actions.extend(self.unpacker.observations.drain(..).map(Action::Report));
        }
        unpacked
    }

    /// What is missing may be in flight to another client, or behind the backlog. So it counts as
    /// lost only once a recovery has not found it.
    pub(super) fn settle_doubts(&mut self, now: Instant) {
        let is_due = |doubt: Doubt| doubt.due <= now;
        if self.risk.is_some() || !self.shelves.is_listed() || !self.unpacker.doubts().any(is_due) {
            return;
        }
        if let Some(Proof { began, through, .. }) = self.proof {
            let waiting = self.lowest_waiting();
            let is_passed = |id| id <= through && waiting.is_none_or(|it| Some(it) > id);
            self.unpacker.settle_doubts(|doubt| match doubt.after {
                Some(_) => is_due(doubt) && is_passed(doubt.after),
                None => doubt.due <= began && is_passed(through),
            });
            self.actions.extend(self.unpacker.observations.drain(..).map(Action::Report));
        }
        if matches!(self.phase, Phase::Passing) && self.unpacker.doubts().any(is_due) {
            self.recover(now);
        }
    }

    /// A pack that is given back is repeated whole, so the rest of one that was begun is shelved.
    pub(super) fn hold_back_remainders(&mut self) {
        for remainder in self.unpacker.take_remainders() {
            self.last_remainder = Some(remainder.id);
            self.sorter.hold_back(remainder);
        }
    }

    pub(super) fn has_remainder(&self) -> bool {
        self.sorter.ids().next().is_some_and(|lowest| Some(lowest) <= self.last_remainder)
    }
}
