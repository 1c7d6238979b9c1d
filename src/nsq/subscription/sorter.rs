//! The messages that the caller has not been given yet, from the channel and from shelves alike.

use std::collections::BTreeMap;

use crate::nsq::{Message, MessageId};

#[derive(Default)]
pub struct Sorter {
    held_back: BTreeMap<MessageId, Message>,
    /// How many of them are above `proved_through`.
    unproved: usize,
    /// No message up to this ID is left in the channel: each is here, on a shelf or passed on.
    proved_through: Option<MessageId>,
    highest_held_back: Option<MessageId>,
    passing: Vec<Message>,
    highest_passed: Option<MessageId>,
}

impl Sorter {
    pub fn pass(&mut self, messages: impl Iterator<Item = Message>) {
        self.passing.extend(messages);
    }

    pub fn hold_back(&mut self, message: Message) {
        let id = message.id;
        self.highest_held_back = self.highest_held_back.max(Some(id));
        if self.held_back.insert(id, message).is_none() && !self.is_proved(id) {
            self.unproved += 1;
        }
    }

    pub fn len(&self) -> usize {
        self.held_back.len()
    }

    pub fn unproved(&self) -> usize {
        self.unproved
    }

    pub fn has_proved(&self) -> bool {
        self.len() > self.unproved
    }

    pub fn is_proved(&self, id: MessageId) -> bool {
        Some(id) <= self.proved_through
    }

    /// The highest ID since [`Self::forget_proof`], even if that message has been shelved.
    pub fn highest(&self) -> Option<MessageId> {
        self.highest_held_back
    }

    pub fn highest_passed(&self) -> Option<MessageId> {
        self.highest_passed
    }

    pub fn is_all_proved(&self) -> bool {
        self.highest_held_back <= self.proved_through
    }

    pub fn prove_through(&mut self, id: Option<MessageId>) {
        if id > self.proved_through {
            let newly = self.unproved_ids().take_while(|&it| Some(it) <= id).count();
            (self.unproved, self.proved_through) = (self.unproved - newly, id);
        }
    }

    /// For when nothing is held back or shelved. IDs can fall if nsqd restarts.
    pub fn forget_proof(&mut self) {
        (self.proved_through, self.highest_held_back) = (None, None);
    }

    /// In rising order, as are the next three.
    pub fn ids(&self) -> impl DoubleEndedIterator<Item = MessageId> {
        self.held_back.keys().copied()
    }

    pub fn ids_from(&self, start: MessageId) -> impl Iterator<Item = MessageId> {
        self.held_back.range(start..).map(|(&id, _)| id)
    }

    pub fn messages_from(&self, start: MessageId) -> impl Iterator<Item = &Message> {
        self.held_back.range(start..).map(|(_, message)| message)
    }

    pub fn unproved_ids(&self) -> impl Iterator<Item = MessageId> {
        let start = self.proved_through.unwrap_or(MessageId::NONE);
        self.ids_from(start).skip_while(|&id| self.is_proved(id))
    }

    /// Takes messages out, from `start` upwards, for as long as `accept` does.
    pub fn withdraw(
        &mut self,
        start: MessageId,
        mut accept: impl FnMut(&Message) -> bool,
    ) -> Vec<Message> {
        let end = self.messages_from(start).take_while(|it| accept(it)).last();
        let Some(end) = end.map(|message| message.id) else { return Vec::new() };
        let taken = self.held_back.extract_if(start..=end, |_, _| true).map(|(_, message)| message);
        let taken = Vec::from_iter(taken);
        self.unproved -= taken.iter().filter(|it| !self.is_proved(it.id)).count();
        taken
    }

    /// Passes on up to `count` of the lowest that are proved, and below `limit` if there is one.
    pub fn release_proved(&mut self, count: usize, limit: Option<MessageId>) {
        for _ in 0..count.min(self.len() - self.unproved) {
            let is_free = |id: &MessageId| limit.is_none_or(|limit| *id < limit);
            let Some(lowest) = self.held_back.first_entry().filter(|it| is_free(it.key())) else {
                break;
            };
            self.passing.push(lowest.remove());
        }
    }

    /// The same with no proof. Returns how many there were.
    pub fn release_lowest(&mut self, count: usize) -> usize {
        let mut room = 0..count;
        let mut lowest = self.withdraw(MessageId::NONE, |_| room.next().is_some());
        let released = lowest.len();
        self.passing.append(&mut lowest);
        released
    }

    /// The next batch for the caller, and how many in it follow a message with a higher ID.
    pub fn take(&mut self) -> (Vec<Message>, usize) {
        let is_late = |message: &&Message| {
            self.highest_passed = self.highest_passed.max(Some(message.id));
            self.highest_passed != Some(message.id)
        };
        let late = self.passing.iter().filter(is_late).count();
        (std::mem::take(&mut self.passing), late)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::{id, message};

    #[test]
    fn only_what_is_proved_and_below_the_limit_is_released() {
        let mut sorter = Sorter::default();
        [5, 1, 4, 2, 3].into_iter().for_each(|n| sorter.hold_back(message(n)));
        sorter.prove_through(Some(id(3)));
        sorter.release_proved(9, Some(id(3)));
        assert_eq!(sorter.take().0, [message(1), message(2)]);
        assert_eq!(sorter.withdraw(id(5), |_| true), [message(5)]);
        sorter.release_proved(9, None);
        assert_eq!((sorter.take().0, sorter.unproved()), (vec![message(3)], 1));
        assert!(!sorter.is_all_proved());
    }
}
