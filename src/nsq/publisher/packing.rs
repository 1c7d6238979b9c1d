//! Turns a publisher's batches into numbered packs. It does no I/O.

use std::borrow::Borrow;
use std::collections::BTreeMap;
use std::sync::Arc;

use bytes::Bytes;

use crate::nsq::Message;
use crate::records::pack::{Origin, Packer, Series, Stamp};

/// What a full memory queue of packs may take in nsqd.
const QUEUE_BYTES: usize = 20 << 20;
/// Smaller packs would save nsqd too little, and larger ones no more.
const MIN_PACK: usize = 2 << 10;
const MAX_PACK: usize = 32 << 10;

/// nsqd's memory queue counts messages, so the longer it is, the smaller the packs are.
pub fn pack_size(mem_queue_size: usize) -> usize {
    1 << (QUEUE_BYTES / mem_queue_size.max(1)).clamp(MIN_PACK, MAX_PACK).ilog2()
}

/// How the messages of a batch are packed. All that go to one topic must be of one series.
pub struct Packing<T> {
    series: Series,
    origin: Origin,
    is_from_source: bool,
    message_of: fn(&T) -> &Message,
}

impl<T: Borrow<Message>> Packing<T> {
    /// `origin` is where the messages were read, and `is_from_source` whether producers publish there.
    pub fn new(series: Series, origin: Origin, is_from_source: bool) -> Arc<Self> {
        Arc::new(Self { series, origin, is_from_source, message_of: T::borrow })
    }
}

/// The largest that a pack should be, and the largest that it can be.
#[derive(Clone, Copy)]
pub struct PackSizes {
    pub usual: usize,
    pub max: usize,
}

/// How far each topic's series has come.
pub struct Numbering<T>(BTreeMap<Arc<str>, Numbers<T>>);

struct Numbers<T> {
    /// That of its first batch.
    packing: Arc<Packing<T>>,
    sent: u64,
    confirmed: u64,
}

impl<T> Numbering<T> {
    pub fn new() -> Self {
        Self(BTreeMap::new())
    }

    /// `None` if nsqd takes no message that is large enough for a pack.
    pub fn pack(
        &mut self,
        topic: &Arc<str>,
        packing: &Arc<Packing<T>>,
        bodies: &[T],
        sizes: PackSizes,
    ) -> Option<Vec<Bytes>> {
        let start = || Numbers { packing: Arc::clone(packing), sent: 0, confirmed: 0 };
        let numbers = self.0.entry(Arc::clone(topic)).or_insert_with(start);
        let mut packer = numbers.packer(packing, sizes)?;
        let messages = bodies.iter().map(packing.message_of);
        packer.reserve(bodies.len(), messages.clone().map(|it| it.body.len()).sum());
        messages.for_each(|it| it.pack_into(&mut packer));
        numbers.sent += bodies.len() as u64;
        Some(packer.finish())
    }

    pub fn confirm(&mut self, topic: &str, messages: usize) {
        self.0.get_mut(topic).expect("they were numbered").confirmed += messages as u64;
    }

    /// For a new connection, on which all that is unconfirmed is sent again. Returns an empty pack
    /// for each topic: nsqd may have crashed, and no other pack may follow those that it has lost.
    pub fn restart(&mut self, sizes: PackSizes) -> Vec<(Arc<str>, Bytes)> {
        self.0.values_mut().for_each(|numbers| numbers.sent = numbers.confirmed);
        let begun = self.0.iter().filter(|(_, numbers)| numbers.confirmed > 0);
        let empty = |it: &Numbers<T>| Some(it.packer(&it.packing, sizes)?.finish_one());
        begun.filter_map(|(topic, numbers)| Some((Arc::clone(topic), empty(numbers)?))).collect()
    }
}

impl<T> Numbers<T> {
    fn packer(&self, packing: &Packing<T>, sizes: PackSizes) -> Option<Packer> {
        let &Packing { series, ref origin, is_from_source, .. } = packing;
        let stamp = Stamp { series, first: self.sent, confirmed: self.confirmed, is_from_source };
        Packer::new(origin, Some(stamp), sizes.usual, sizes.max)
    }
}
