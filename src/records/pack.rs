//! A pack: several messages in one NSQ message. `docs/backlogs.md` gives the layout.

use bytes::{Buf, BufMut, Bytes, BytesMut, TryGetError};

const MAGIC: &[u8] = b"NSQP";
const VERSION: u8 = 1;
/// An entry's flag: it holds only a part of its message.
const FRAGMENT: u8 = 1;
/// Flags, ID, timestamp and length.
const ENTRY_HEADER: usize = 1 + 16 + 8 + 4;
/// The size of the whole message, and where this part starts.
const FRAGMENT_HEADER: usize = 4 + 4;
const CHECKSUM: usize = 4;

/// Where the messages of a pack came from.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Origin {
    pub nsqd: String,
    pub topic: String,
}

/// A message, or a part of one that was too large for a pack.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Entry {
    pub id: [u8; 16],
    pub timestamp: i64,
    /// Of the whole message.
    pub size: usize,
    pub offset: usize,
    pub bytes: Bytes,
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum BadPack {
    #[error("it is not a pack")]
    NotAPack,
    #[error("it is a pack of version {0}, which needs a newer nsqshard")]
    Version(u8),
    #[error("it is a damaged pack")]
    Damaged,
}

impl From<TryGetError> for BadPack {
    fn from(_: TryGetError) -> Self {
        Self::Damaged
    }
}

/// Puts messages into packs, in the order in which it is given them.
pub struct Packer {
    header: Vec<u8>,
    usual_size: usize,
    max_size: usize,
    open: BytesMut,
    packs: Vec<Bytes>,
}

impl Packer {
    /// A pack is larger than `usual_size` only if it has one entry, and never larger than
    /// `max_size`. Returns `None` if that leaves no room for a byte of a message.
    pub fn new(origin: &Origin, usual_size: usize, max_size: usize) -> Option<Self> {
        let mut header = [MAGIC, &[VERSION]].concat();
        for text in [&origin.nsqd, &origin.topic] {
            header.put_u16(text.len().try_into().ok()?);
            header.put_slice(text.as_bytes());
        }
        let (usual_size, open, packs) = (usual_size.min(max_size), BytesMut::new(), Vec::new());
        (header.len() + ENTRY_HEADER + FRAGMENT_HEADER + CHECKSUM < max_size).then_some(Self {
            header,
            usual_size,
            max_size,
            open,
            packs,
        })
    }

    pub fn push(&mut self, id: [u8; 16], timestamp: i64, body: &[u8]) {
        let room = self.max_size - self.header.len() - ENTRY_HEADER - CHECKSUM;
        let is_split = body.len() > room;
        let (mut offset, step) = (0, if is_split { room - FRAGMENT_HEADER } else { room });
        for part in body.chunks(step) {
            self.make_room(ENTRY_HEADER + FRAGMENT_HEADER * usize::from(is_split) + part.len());
            self.open.put_u8(if is_split { FRAGMENT } else { 0 });
            self.open.put_slice(&id);
            self.open.put_i64(timestamp);
            self.open.put_u32(part.len() as u32);
            if is_split {
                self.open.put_u32(body.len() as u32);
                self.open.put_u32(offset as u32);
            }
            self.open.put_slice(part);
            offset += part.len();
        }
    }

    /// How many packs there are so far.
    pub fn count(&self) -> usize {
        self.packs.len() + usize::from(!self.open.is_empty())
    }

    pub fn finish(mut self) -> Vec<Bytes> {
        self.close();
        self.packs
    }

    fn make_room(&mut self, entry_size: usize) {
        if self.open.len() + entry_size + CHECKSUM > self.usual_size {
            self.close();
        }
        if self.open.is_empty() {
            self.open.reserve(self.usual_size.max(self.header.len() + entry_size + CHECKSUM));
            self.open.put_slice(&self.header);
        }
    }

    fn close(&mut self) {
        if !self.open.is_empty() {
            let checksum = crc32fast::hash(&self.open);
            self.open.put_u32(checksum);
            self.packs.push(std::mem::take(&mut self.open).freeze());
        }
    }
}

/// The entries are slices of `pack`.
pub fn unpack(pack: &Bytes) -> Result<(Origin, Vec<Entry>), BadPack> {
    let version = *pack.strip_prefix(MAGIC).and_then(<[u8]>::first).ok_or(BadPack::NotAPack)?;
    if version != VERSION {
        return Err(BadPack::Version(version));
    }
    let (content, checksum) = pack.split_last_chunk().ok_or(BadPack::Damaged)?;
    if crc32fast::hash(content) != u32::from_be_bytes(*checksum) {
        return Err(BadPack::Damaged);
    }
    let mut rest = pack.slice_ref(content);
    take(&mut rest, MAGIC.len() + 1)?;
    let origin = Origin { nsqd: text(&mut rest)?, topic: text(&mut rest)? };
    let entries = std::iter::from_fn(|| rest.has_remaining().then(|| entry(&mut rest)));
    Ok((origin, entries.collect::<Result<_, _>>()?))
}

fn entry(rest: &mut Bytes) -> Result<Entry, BadPack> {
    let (flags, id) = (rest.try_get_u8()?, rest.try_get_u128()?.to_be_bytes());
    let (timestamp, length) = (rest.try_get_i64()?, rest.try_get_u32()? as usize);
    let (size, offset) = match flags {
        0 => (length, 0),
        FRAGMENT => (rest.try_get_u32()? as usize, rest.try_get_u32()? as usize),
        _ => return Err(BadPack::Damaged),
    };
    if offset + length > size {
        return Err(BadPack::Damaged);
    }
    Ok(Entry { id, timestamp, size, offset, bytes: take(rest, length)? })
}

fn text(rest: &mut Bytes) -> Result<String, BadPack> {
    let length = rest.try_get_u16()?;
    String::from_utf8(take(rest, length.into())?.into()).map_err(|_| BadPack::Damaged)
}

fn take(rest: &mut Bytes, length: usize) -> Result<Bytes, BadPack> {
    (length <= rest.len()).then(|| rest.split_to(length)).ok_or(BadPack::Damaged)
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;

    use super::*;
    use crate::testing::seeded;

    const ID: [u8; 16] = *b"0123456789abcdef";

    fn origin() -> Origin {
        Origin { nsqd: "n:1".to_owned(), topic: "t".to_owned() }
    }

    fn pack_of(body: &[u8]) -> Bytes {
        let mut packer = Packer::new(&origin(), 100, 100).unwrap();
        packer.push(ID, 7, body);
        packer.finish().remove(0)
    }

    /// Later releases must read these bytes.
    #[test]
    fn version_1_has_this_layout() {
        let content = b"NSQP\x01\0\x03n:1\0\x01t\x000123456789abcdef\0\0\0\0\0\0\0\x07\0\0\0\x02hi";
        let stored = Bytes::from([&content[..], &crc32fast::hash(content).to_be_bytes()].concat());
        let entry = Entry { id: ID, timestamp: 7, size: 2, offset: 0, bytes: "hi".into() };
        assert_eq!(unpack(&stored), Ok((origin(), vec![entry])));
        assert_eq!(pack_of(b"hi"), stored);
    }

    #[test]
    fn what_cannot_be_read_is_named() {
        assert_eq!(unpack(&"{}".into()), Err(BadPack::NotAPack));
        assert_eq!(unpack(&"NSQP\x02".into()), Err(BadPack::Version(2)));
        let pack = pack_of(b"hi");
        for index in MAGIC.len() + 1..pack.len() {
            let mut damaged = pack.to_vec();
            damaged[index] ^= 1;
            assert_eq!(unpack(&damaged.into()), Err(BadPack::Damaged));
            assert_eq!(unpack(&pack.slice(..index)), Err(BadPack::Damaged));
        }
    }

    #[test]
    fn a_limit_that_leaves_no_room_is_refused() {
        assert_eq!([54, 55].map(|max| Packer::new(&origin(), max, max).is_some()), [false, true]);
    }

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn bodies_of_any_size_come_back_whole_from_packs_within_the_limit(
            bodies in vec(vec(any::<u8>(), 1..400), 1..20),
            usual_size in 0..500usize,
            max_size in 55..400usize,
        ) {
            let mut packer = Packer::new(&origin(), usual_size, max_size).unwrap();
            bodies.iter().for_each(|body| packer.push(ID, 0, body));
            let mut read = Vec::<Vec<u8>>::new();
            for pack in packer.finish() {
                prop_assert!(pack.len() <= max_size);
                for Entry { offset, size, bytes, .. } in unpack(&pack).unwrap().1 {
                    read.extend((offset == 0).then(Vec::new));
                    prop_assert_eq!(size, bodies[read.len() - 1].len());
                    let body = read.last_mut().unwrap();
                    prop_assert_eq!(offset, body.len());
                    body.extend(bytes);
                }
            }
            prop_assert_eq!(read, bodies);
        }
    }
}
