//! Pairs a few letters of one nsqd with their notes, in memory.

use std::collections::BTreeMap;

use crate::nsq::MessageId;
use crate::records::{Fingerprint, Note};

/// Among letters with the same body, the oldest gets the oldest note.
pub struct Notes(BTreeMap<(Fingerprint, MessageId), Note>);

impl Notes {
    pub fn new() -> Self {
        Self(BTreeMap::new())
    }

    pub fn insert(&mut self, body: Fingerprint, id: MessageId, note: Note) {
        self.0.insert((body, id), note);
    }

    pub fn keep_oldest(&mut self, body: Fingerprint, count: usize) {
        for id in Vec::from_iter(self.ids(body).skip(count)) {
            self.0.remove(&(body, id));
        }
    }

    pub fn take_oldest(&mut self, body: Fingerprint) -> Option<Note> {
        let id = self.ids(body).next()?;
        self.0.remove(&(body, id))
    }

    fn ids(&self, body: Fingerprint) -> impl Iterator<Item = MessageId> {
        let from_here = self.0.range((body, MessageId::NONE)..).map(|(key, _)| key);
        from_here.take_while(move |(of, _)| *of == body).map(|&(_, id)| id)
    }
}
