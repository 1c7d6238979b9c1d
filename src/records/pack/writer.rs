//! Puts messages into packs, in the order in which it is given them.

use bytes::{BufMut, Bytes, BytesMut};

use super::*;

pub struct Packer {
    header: Vec<u8>,
    origin: Origin,
    /// The number of the next message, if the packs are numbered.
    number: Option<u64>,
    usual_size: usize,
    max_size: usize,
    open: BytesMut,
    entries: usize,
    packs: Vec<Bytes>,
}

impl Packer {
    /// A pack is larger than `usual_size` only if it has one entry, and never larger than
    /// `max_size`. Returns `None` if that leaves no room for a byte of a message.
    pub fn new(
        origin: &Origin,
        stamp: Option<Stamp>,
        usual_size: usize,
        max_size: usize,
    ) -> Option<Self> {
        let mut header = Vec::with_capacity(128);
        header.put_slice(MAGIC);
        header.put_u8(if stamp.is_some() { NUMBERED } else { UNNUMBERED });
        if let Some(Stamp { series, first, confirmed, is_from_source }) = stamp {
            header.put_u16(0);
            [first, confirmed, series.epoch].into_iter().for_each(|it| header.put_u64(it));
            header.put_u32(series.nonce);
            header.put_u8(is_from_source.into());
        }
        put_origin(&mut header, origin);
        let has_room = header.len() + ENTRY_HEADER + FRAGMENT_HEADER + CHECKSUM < max_size;
        (has_room && is_writable(origin)).then(|| Self {
            header,
            origin: origin.clone(),
            number: stamp.map(|it| it.first),
            usual_size: usual_size.min(max_size),
            max_size,
            open: BytesMut::new(),
            entries: 0,
            packs: Vec::new(),
        })
    }

    /// Makes room at once for this many messages, with bodies of this many bytes in all.
    pub fn reserve(&mut self, messages: usize, bytes: usize) {
        let entries = messages * ENTRY_HEADER + bytes;
        let packs = messages.min(1 + 2 * entries / self.usual_size.max(1));
        self.open.reserve(entries + packs * (self.header.len() + CHECKSUM));
    }

    /// The key, and then the source, is left out if it would leave no room for the body.
    pub fn push(&mut self, id: [u8; 16], timestamp: i64, body: &[u8], source: Option<&Source>) {
        let room = self.max_size - self.header.len() - ENTRY_HEADER - CHECKSUM;
        let fits = |size: usize| size + FRAGMENT_HEADER < room;
        let form = source.and_then(|source| {
            let key = source.key.as_deref().filter(|key| key.len() <= u16::MAX.into());
            let with_key = key.map(|key| self.form(source, Some(key), id, timestamp));
            let without = || Some(self.form(source, None, id, timestamp));
            let form = with_key.filter(|it| fits(it.0)).or_else(without)?;
            (fits(form.0) && is_writable(&source.origin)).then_some(form)
        });
        let (source_size, flags) = form.unwrap_or_default();
        let put = |out: &mut BytesMut, flags, part: &[u8], offset: usize| {
            out.put_u8(flags);
            out.put_slice(&id);
            out.put_i64(timestamp);
            out.put_u32(part.len() as u32);
            if flags & FRAGMENT != 0 {
                out.put_u32(body.len() as u32);
                out.put_u32(offset as u32);
            }
            source.into_iter().for_each(|source| put_source(out, source, flags));
            out.put_slice(part);
        };
        if source_size + body.len() <= room {
            put(self.entry(ENTRY_HEADER + source_size + body.len()), flags, body, 0);
        } else {
            let step = room - source_size - FRAGMENT_HEADER;
            for (index, part) in body.chunks(step).enumerate() {
                self.close();
                let size = ENTRY_HEADER + FRAGMENT_HEADER + source_size + part.len();
                put(self.entry(size), flags | FRAGMENT, part, index * step);
            }
            self.close();
        }
        self.number = self.number.map(|it| it + 1);
    }

    /// The size and the flags that a source takes in the entry with this ID and timestamp.
    fn form(
        &self,
        source: &Source,
        key: Option<&str>,
        id: [u8; 16],
        timestamp: i64,
    ) -> (usize, u8) {
        let (size, flags) = key.map_or((0, 0), |key| (2 + key.len(), HAS_KEY));
        match source.is(id, timestamp) {
            true if key.is_some() && *source.origin == self.origin => (size, flags),
            true => (size + size_of(&source.origin), flags | HAS_ORIGIN),
            false => (size + size_of(&source.origin) + 16 + 8, flags | HAS_SOURCE),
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

    /// One pack, even if it has no entry.
    pub fn finish_one(mut self) -> Bytes {
        if self.count() == 0 {
            self.begin(0);
        }
        self.finish().remove(0)
    }

    /// Where to write an entry of this size.
    fn entry(&mut self, size: usize) -> &mut BytesMut {
        let is_full = self.number.is_some() && self.entries == MAX_ENTRIES;
        if is_full || self.open.len() + size + CHECKSUM > self.usual_size {
            self.close();
        }
        if self.open.is_empty() {
            self.begin(size);
        }
        self.entries += 1;
        &mut self.open
    }

    fn begin(&mut self, entry_size: usize) {
        self.open.reserve(self.header.len() + entry_size + CHECKSUM);
        self.open.put_slice(&self.header);
        if let Some(number) = self.number {
            (&mut self.open[COUNT_AT + 2..]).put_u64(number);
        }
    }

    fn close(&mut self) {
        if self.open.is_empty() {
            return;
        }
        if self.number.is_some() {
            (&mut self.open[COUNT_AT..]).put_u16(self.entries as u16);
        }
        let checksum = crc32fast::hash(&self.open);
        self.open.put_u32(checksum);
        self.packs.push(self.open.split().freeze());
        self.entries = 0;
    }
}

impl Pack {
    /// The same pack, with no body in the entries at these indexes. It must have no fragment.
    pub fn without(&self, is_left_out: impl Fn(usize) -> bool) -> Bytes {
        let packer = Packer::new(&self.origin, self.stamp, usize::MAX, usize::MAX);
        let mut packer = packer.expect("its origin was read from a pack");
        for (index, Entry { id, timestamp, bytes, source, .. }) in self.entries.iter().enumerate() {
            let body = if is_left_out(index) { &[] } else { &bytes[..] };
            packer.push(*id, *timestamp, body, source.as_ref());
        }
        packer.finish_one()
    }
}

fn is_writable(Origin { nsqd, topic }: &Origin) -> bool {
    nsqd.len().max(topic.len()) <= u16::MAX.into()
}

fn put_source(out: &mut BytesMut, source: &Source, flags: u8) {
    if flags & (HAS_SOURCE | HAS_ORIGIN) != 0 {
        put_origin(out, &source.origin);
    }
    if flags & HAS_SOURCE != 0 {
        out.put_slice(&source.id);
        out.put_i64(source.published);
    }
    source.key.iter().filter(|_| flags & HAS_KEY != 0).for_each(|key| put_text(out, key));
}

fn put_origin(out: &mut impl BufMut, origin: &Origin) {
    put_text(out, &origin.nsqd);
    put_text(out, &origin.topic);
}

fn put_text(out: &mut impl BufMut, text: &str) {
    out.put_u16(text.len() as u16);
    out.put_slice(text.as_bytes());
}

fn size_of(Origin { nsqd, topic }: &Origin) -> usize {
    2 + nsqd.len() + 2 + topic.len()
}
