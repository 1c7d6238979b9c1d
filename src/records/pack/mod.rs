//! A pack: several messages in one NSQ message. `docs/packs.md` gives the layout.

mod reader;
#[cfg(test)]
mod tests;
mod writer;

use std::sync::Arc;

use bytes::Bytes;
use serde::{Deserialize, Serialize};

pub use self::reader::{BadPack, declared_entries, unpack, unpack_numbered};
pub use self::writer::Packer;

const MAGIC: &[u8] = b"NSQP";
/// The two versions of the format. A pack's follows its `MAGIC`.
const UNNUMBERED: u8 = 1;
const NUMBERED: u8 = 2;
/// Where a numbered pack says how many entries it has, and then the number of its first.
const COUNT_AT: usize = MAGIC.len() + 1;
/// An entry's flags: it holds only a part of its message, it names its source, it names the source
/// topic that it was read from, and it has its key.
const FRAGMENT: u8 = 1;
const HAS_SOURCE: u8 = 2;
const HAS_ORIGIN: u8 = 4;
const HAS_KEY: u8 = 8;
/// Flags, ID, timestamp and length.
const ENTRY_HEADER: usize = 1 + 16 + 8 + 4;
/// The size of the whole message, and where this part starts.
const FRAGMENT_HEADER: usize = 4 + 4;
const CHECKSUM: usize = 4;

/// In a numbered pack. An entry's index must fit into the ID that it is delivered under.
pub const MAX_ENTRIES: usize = 1 << 10;

/// A topic on one nsqd.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Origin {
    pub nsqd: String,
    pub topic: String,
}

/// The message that a producer published, as its nsqd knew it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Source {
    pub origin: Arc<Origin>,
    pub id: [u8; 16],
    /// In Unix nanoseconds.
    pub published: i64,
    /// As the router found it, if the topic has a rule of its own.
    pub key: Option<Arc<str>>,
}

impl Source {
    pub fn new(origin: &Arc<Origin>, id: [u8; 16], published: i64) -> Self {
        Self { origin: Arc::clone(origin), id, published, key: None }
    }

    /// The same for every copy of the message.
    pub fn name(&self) -> String {
        let Origin { nsqd, topic } = &*self.origin;
        format!("{nsqd}/{topic}/{}", String::from_utf8_lossy(&self.id))
    }

    /// Whether the message with this ID and timestamp is the producer's own, and not a later copy.
    fn is(&self, id: [u8; 16], timestamp: i64) -> bool {
        (self.id, self.published) == (id, timestamp)
    }
}

/// One publisher's messages to a topic, which it numbers from 0.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Series {
    /// A series with a higher epoch began after this one had ended.
    pub epoch: u64,
    pub nonce: u32,
}

impl Series {
    pub fn new(epoch: u64) -> Self {
        Self { epoch, nonce: fastrand::u32(..) }
    }
}

/// What a numbered pack has in its header.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Stamp {
    pub series: Series,
    /// The number of its first message. The fragments of a message share one.
    pub first: u64,
    /// nsqd had confirmed every number below this when the pack was sent.
    pub confirmed: u64,
    /// Whether producers publish to its origin, which is then the source of its entries.
    pub is_from_source: bool,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Pack {
    /// Where its messages were read. It is empty if each entry says so itself.
    pub origin: Arc<Origin>,
    pub stamp: Option<Stamp>,
    pub entries: Vec<Entry>,
}

/// A message, or a part of one that was too large for a pack.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Entry {
    /// This and the timestamp are those that it had in its origin.
    pub id: [u8; 16],
    pub timestamp: i64,
    /// Of the whole message. It is 0 in place of one that has been handled.
    pub size: usize,
    pub offset: usize,
    pub bytes: Bytes,
    /// Absent if the pack's origin is the source and no key is stored, or if none is known.
    pub source: Option<Source>,
}

impl Entry {
    pub fn is_fragment(&self) -> bool {
        self.bytes.len() < self.size
    }

    /// Where it was read.
    pub fn origin<'a>(&'a self, of_pack: &'a Arc<Origin>) -> &'a Arc<Origin> {
        let own = self.source.as_ref().filter(|it| it.is(self.id, self.timestamp));
        own.map_or(of_pack, |it| &it.origin)
    }
}

/// The whole body, if these fragments cover it. They are sorted, and may overlap.
pub fn join<'a>(fragments: impl Iterator<Item = &'a Entry> + Clone, size: usize) -> Option<Bytes> {
    let reach = |end: usize, it: &Entry| {
        (it.offset <= end && it.size == size).then(|| end.max(it.offset + it.bytes.len()))
    };
    (fragments.clone().try_fold(0, reach)? == size).then(|| {
        let mut body = vec![0; size];
        fragments.for_each(|it| body[it.offset..][..it.bytes.len()].copy_from_slice(&it.bytes));
        body.into()
    })
}
