//! The messages of the packs that have been read, and which packs each of them keeps in flight.
//!
//! A message can be on several shelves after a crash. Every one of its packs is kept until it is
//! settled, since a frozen member may wake and delete one of those shelves.

use std::collections::btree_map::Entry as Slot;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use bytes::Bytes;

use crate::nsq::{Message, MessageId};
use crate::records::Shelf;
use crate::records::pack::{Entry, Source, join};

/// The memory that a message takes beyond its body: here, in the sorter and in its pack.
pub const MESSAGE_OVERHEAD: usize = 350;

/// Numbers the packs in the order of their arrival.
type PackNumber = u64;

struct Pack {
    shelf: Shelf,
    id: MessageId,
    /// Its messages and fragments that are not settled.
    unsettled: usize,
    memory: usize,
}

/// A message less its ID, since a merge keeps some 200,000 of these.
struct Unsettled {
    timestamp: i64,
    body: Bytes,
    source: Option<Arc<Source>>,
    pack: PackNumber,
}

#[derive(Default)]
pub struct Unpacked {
    packs: BTreeMap<PackNumber, Pack>,
    next_pack: PackNumber,
    messages: BTreeMap<MessageId, Unsettled>,
    /// The packs of a message beyond its first, once for each entry in them.
    further_packs: BTreeSet<(MessageId, PackNumber)>,
    /// Of the messages that are still incomplete.
    fragments: BTreeMap<(Shelf, MessageId), Vec<(Entry, PackNumber)>>,
    memory: usize,
    /// Packs that may be finished in nsqd.
    settled_packs: Vec<(Shelf, MessageId)>,
}

impl Unpacked {
    /// Returns the messages that were not here before.
    pub fn add(&mut self, shelf: Shelf, id: MessageId, entries: Vec<Entry>) -> Vec<Message> {
        let memory = entries.iter().map(|it| it.bytes.len() + MESSAGE_OVERHEAD).sum();
        let number = self.next_pack;
        (self.next_pack, self.memory) = (number + 1, self.memory + memory);
        // The extra count keeps the pack until all of its entries have been looked at.
        self.packs.insert(number, Pack { shelf, id, unsettled: entries.len() + 1, memory });
        let new = entries.into_iter().filter_map(|entry| match entry.is_fragment() {
            true => self.add_fragment(shelf, entry, number),
            false => self.add_message(shelf, message_of(entry), &[number]),
        });
        let new = new.collect();
        self.release(number);
        new
    }

    fn add_message(
        &mut self,
        shelf: Shelf,
        message: Message,
        packs: &[PackNumber],
    ) -> Option<Message> {
        let id = message.id;
        let (is_new, further) = match self.messages.entry(id) {
            Slot::Vacant(slot) => {
                let Message { timestamp, body, source, .. } = message.clone();
                slot.insert(Unsettled { timestamp, body, source, pack: packs[0] });
                (true, &packs[1..])
            }
            // A write that was sent twice. One copy on a shelf is enough.
            Slot::Occupied(slot) if self.packs[&slot.get().pack].shelf == shelf => {
                packs.iter().for_each(|&pack| self.release(pack));
                return None;
            }
            Slot::Occupied(_) => (false, packs),
        };
        for &pack in further {
            if !self.further_packs.insert((id, pack)) {
                self.release(pack);
            }
        }
        is_new.then_some(message)
    }

    fn add_fragment(&mut self, shelf: Shelf, entry: Entry, pack: PackNumber) -> Option<Message> {
        let (key, part, size) = ((shelf, entry.id.into()), message_of(entry.clone()), entry.size);
        let fragments = self.fragments.entry(key).or_default();
        let place = |it: &Entry| (it.offset, it.bytes.len());
        match fragments.binary_search_by_key(&place(&entry), |(it, _)| place(it)) {
            Err(index) => fragments.insert(index, (entry, pack)),
            Ok(_) => {
                self.release(pack);
                return None;
            }
        }
        let body = join(fragments.iter().map(|(entry, _)| entry), size)?;
        let packs = Vec::from_iter(self.fragments.remove(&key)?.into_iter().map(|(_, pack)| pack));
        self.add_message(shelf, Message { body, ..part }, &packs)
    }

    /// For a shelf that is whole. A message with a part missing was never confirmed there, or has
    /// been settled already.
    pub fn drop_fragments(&mut self, shelf: Shelf) {
        let dropped = Vec::from_iter(self.fragments.extract_if(.., |(of, _), _| *of == shelf));
        dropped.into_iter().flat_map(|(_, all)| all).for_each(|(_, pack)| self.release(pack));
    }

    /// The message has been handled, or is on another shelf.
    pub fn settle(&mut self, id: MessageId) {
        let Some(Unsettled { pack, .. }) = self.messages.remove(&id) else { return };
        self.release(pack);
        if !self.further_packs.is_empty() {
            let further = self.further_packs.extract_if((id, 0)..=(id, PackNumber::MAX), |_| true);
            Vec::from_iter(further).into_iter().for_each(|(_, pack)| self.release(pack));
        }
    }

    fn release(&mut self, number: PackNumber) {
        let Slot::Occupied(mut pack) = self.packs.entry(number) else { return };
        pack.get_mut().unsettled -= 1;
        if pack.get().unsettled == 0 {
            let Pack { shelf, id, memory, .. } = pack.remove();
            self.memory -= memory;
            self.settled_packs.push((shelf, id));
        }
    }

    pub fn take_settled_packs(&mut self) -> Vec<(Shelf, MessageId)> {
        std::mem::take(&mut self.settled_packs)
    }

    pub fn contains(&self, id: MessageId) -> bool {
        self.messages.contains_key(&id)
    }

    pub fn len(&self) -> usize {
        self.messages.len()
    }

    pub fn messages(&self) -> impl Iterator<Item = Message> {
        self.messages.iter().map(|(&id, it)| Message {
            id,
            timestamp: it.timestamp,
            body: it.body.clone(),
            source: it.source.clone(),
        })
    }

    pub fn oldest_timestamp(&self) -> Option<i64> {
        self.messages.first_key_value().map(|(_, it)| it.timestamp)
    }

    /// A pack counts in full until its last message is settled, as it does in nsqd.
    pub fn memory(&self) -> usize {
        self.memory
    }
}

fn message_of(Entry { id, timestamp, bytes, source, .. }: Entry) -> Message {
    Message { id: id.into(), timestamp, body: bytes, source: source.map(Arc::new) }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::id;

    fn shelf(start: u64) -> Shelf {
        Shelf::new(id(start).digits(), 1, 0)
    }

    /// These bytes of the message `n`, whose body is `abcd`.
    fn part(n: u64, bytes: std::ops::Range<usize>) -> Entry {
        let (offset, bytes) = (bytes.start, Bytes::from("abcd").slice(bytes));
        Entry { id: id(n).digits(), timestamp: 0, size: 4, offset, bytes, source: None }
    }

    #[test]
    fn a_message_keeps_its_pack_on_every_shelf_until_it_is_settled() {
        let (mut unpacked, a, b) = (Unpacked::default(), shelf(1), shelf(1));
        assert_eq!(unpacked.add(a, id(10), vec![part(1, 0..4), part(2, 0..4)]).len(), 2);
        assert_eq!(unpacked.add(b, id(20), vec![part(1, 0..4)]), []);
        assert_eq!(unpacked.add(a, id(11), vec![part(1, 0..4)]), []);
        assert_eq!(unpacked.take_settled_packs(), [(a, id(11))]);
        unpacked.settle(id(1));
        assert_eq!(unpacked.take_settled_packs(), [(b, id(20))]);
        unpacked.settle(id(2));
        assert_eq!((unpacked.take_settled_packs(), unpacked.memory()), (vec![(a, id(10))], 0));
    }

    #[test]
    fn fragments_make_a_message_in_any_order_and_of_any_split() {
        let (mut unpacked, a) = (Unpacked::default(), shelf(1));
        for (pack, bytes) in [(10, 3..4), (11, 0..2), (12, 3..4)] {
            assert_eq!(unpacked.add(a, id(pack), vec![part(1, bytes)]), []);
        }
        assert_eq!(unpacked.add(a, id(13), vec![part(1, 1..3)])[0].body, "abcd");
        unpacked.settle(id(1));
        assert_eq!((unpacked.take_settled_packs().len(), unpacked.memory()), (4, 0));
    }

    #[test]
    fn an_incomplete_message_lets_go_of_its_packs_once_the_shelf_is_whole() {
        let (mut unpacked, a) = (Unpacked::default(), shelf(1));
        unpacked.add(a, id(10), vec![part(1, 0..2)]);
        unpacked.drop_fragments(a);
        assert_eq!(unpacked.take_settled_packs(), [(a, id(10))]);
    }
}
