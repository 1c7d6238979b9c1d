//! The messages that the caller has not been given yet.

use std::collections::BTreeMap;

use crate::nsq::{Message, MessageId};

#[derive(Default)]
pub struct Sorter {
    held_back: BTreeMap<MessageId, Message>,
    passing: Vec<Message>,
    highest_passed: Option<MessageId>,
}

impl Sorter {
    pub fn pass(&mut self, message: Message) {
        self.passing.push(message);
    }

    pub fn hold_back(&mut self, message: Message) {
        self.held_back.insert(message.id, message);
    }

    pub fn held_back(&self) -> usize {
        self.held_back.len()
    }

    /// Passes on what was held back, in the order of its IDs.
    pub fn release_all(&mut self) {
        self.passing.extend(std::mem::take(&mut self.held_back).into_values());
    }

    /// The same for at most `count` of them. Returns how many there were.
    pub fn release_lowest(&mut self, count: usize) -> usize {
        let count = count.min(self.held_back.len());
        let lowest = std::iter::from_fn(|| self.held_back.pop_first()).take(count);
        self.passing.extend(lowest.map(|(_, message)| message));
        count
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
