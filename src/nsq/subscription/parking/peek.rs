//! Copies of a lane's oldest messages, for a person to look at. They stay parked.

use std::collections::{BTreeMap, BTreeSet};

use super::{LaneName, Parking};
use crate::nsq::{Body, Message, MessageId};
use crate::records::Shelf;

/// Large bodies lower the count.
const MAX_BYTES: usize = 16 << 20;

pub struct Peek {
    ticket: u64,
    lane: LaneName,
    count: usize,
    oldest: BTreeMap<MessageId, Message>,
    /// The shelves that may hold more of them, each with an ID that those are not below.
    unread: BTreeSet<(MessageId, Shelf)>,
}

impl Peek {
    pub fn offer(&mut self, lane: &str, message: &Message) {
        if *self.lane == *lane && self.wants(message.id) {
            let mut copy = message.clone();
            copy.detach();
            self.count = self.count.min((MAX_BYTES / copy.body.len().max(1)).max(1));
            self.oldest.insert(copy.id, copy);
            while self.oldest.len() > self.count {
                self.oldest.pop_last();
            }
        }
    }

    pub fn note_read(&mut self, shelf: Shelf) {
        self.unread.retain(|&(_, it)| it != shelf);
    }

    pub fn wanted_shelf(&self) -> Option<Shelf> {
        self.unread.first().filter(|&&(first, _)| self.wants(first)).map(|&(_, shelf)| shelf)
    }

    fn wants(&self, id: MessageId) -> bool {
        self.oldest.len() < self.count || self.oldest.keys().next_back() > Some(&id)
    }
}

impl Parking {
    /// The answer comes from [`Self::take_peeked`], with `ticket`.
    pub fn peek(&mut self, ticket: u64, name: &str, count: usize) {
        let (lane, filter) = (self.lanes.get(name), self.filter_of(name));
        let inherited = self.inherited_shelves(filter).map(|it| (it.start.into(), it));
        // What this load has already passed on to another shelf is among the lane's runs.
        let unread = lane.iter().flat_map(|lane| lane.runs()).chain(inherited).collect();
        let mut peek = Peek { ticket, lane: name.into(), count, oldest: BTreeMap::new(), unread };
        for id in lane.iter().flat_map(|lane| lane.lent().chain(lane.waiting())) {
            peek.offer(name, &self.held[id].message);
        }
        self.peeks.push(peek);
    }

    pub fn take_peeked(&mut self) -> Vec<(u64, Vec<Message>)> {
        let done = self.peeks.extract_if(.., |peek| peek.wanted_shelf().is_none());
        done.map(|peek| (peek.ticket, peek.oldest.into_values().collect())).collect()
    }
}
