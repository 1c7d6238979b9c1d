//! Reads a pack, or says why it cannot be read.

use bytes::{Buf, TryGetError};

use super::*;

const LOOK_BACK: usize = 8;

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum BadPack {
    #[error("it is not a pack")]
    NotAPack,
    #[error("it is a pack of version {0}, which needs a newer nsqshard")]
    Version(u8),
    #[error("it is a damaged pack")]
    Damaged,
    #[error("it is a pack from a shelf")]
    Unnumbered,
}

impl From<TryGetError> for BadPack {
    fn from(_: TryGetError) -> Self {
        Self::Damaged
    }
}

/// The entries are slices of `pack`.
pub fn unpack(pack: &Bytes) -> Result<Pack, BadPack> {
    let version = *pack.strip_prefix(MAGIC).and_then(<[u8]>::first).ok_or(BadPack::NotAPack)?;
    if !matches!(version, UNNUMBERED | NUMBERED) {
        return Err(BadPack::Version(version));
    }
    let (content, checksum) = pack.split_last_chunk().ok_or(BadPack::Damaged)?;
    if crc32fast::hash(content) != u32::from_be_bytes(*checksum) {
        return Err(BadPack::Damaged);
    }
    let rest = &mut content.get(COUNT_AT..).ok_or(BadPack::Damaged)?;
    let numbering = (version == NUMBERED).then(|| numbering(rest)).transpose()?;
    let origin = read_origin(rest, &[])?;
    let mut entries = Vec::with_capacity(numbering.map_or(0, |(count, _)| count));
    while !rest.is_empty() {
        entries.push(entry(pack, rest, &origin, &entries)?);
    }
    if let Some((count, _)) = numbering
        && (count != entries.len() || (count > 1 && entries.iter().any(Entry::is_fragment)))
    {
        return Err(BadPack::Damaged);
    }
    Ok(Pack { origin, stamp: numbering.map(|(_, stamp)| stamp), entries })
}

/// For a topic in which every pack is numbered.
pub fn unpack_numbered(pack: &Bytes) -> Result<(Stamp, Pack), BadPack> {
    let pack = unpack(pack)?;
    Ok((pack.stamp.ok_or(BadPack::Unnumbered)?, pack))
}

/// How many entries a numbered pack says that it has, with no check of the rest.
pub fn declared_entries(pack: &[u8]) -> Option<usize> {
    let mut rest = pack.strip_prefix(MAGIC)?.strip_prefix(&[NUMBERED])?;
    rest.try_get_u16().ok().map(usize::from)
}

fn numbering(rest: &mut &[u8]) -> Result<(usize, Stamp), BadPack> {
    let (count, first, confirmed) = (rest.try_get_u16()?, rest.try_get_u64()?, rest.try_get_u64()?);
    let series = Series { epoch: rest.try_get_u64()?, nonce: rest.try_get_u32()? };
    let flags = rest.try_get_u8()?;
    if usize::from(count) > MAX_ENTRIES || flags > 1 || first > u64::MAX / 2 {
        return Err(BadPack::Damaged);
    }
    Ok((count.into(), Stamp { series, first, confirmed, is_from_source: flags == 1 }))
}

fn entry(
    pack: &Bytes,
    rest: &mut &[u8],
    origin: &Arc<Origin>,
    earlier: &[Entry],
) -> Result<Entry, BadPack> {
    let (flags, id) = (rest.try_get_u8()?, rest.try_get_u128()?.to_be_bytes());
    let (timestamp, length) = (rest.try_get_i64()?, rest.try_get_u32()? as usize);
    let (size, offset) = match flags & !(HAS_SOURCE | HAS_ORIGIN | HAS_KEY) {
        0 => (length, 0),
        FRAGMENT => (rest.try_get_u32()? as usize, rest.try_get_u32()? as usize),
        _ => return Err(BadPack::Damaged),
    };
    if offset + length > size {
        return Err(BadPack::Damaged);
    }
    let mut source = match flags & (HAS_SOURCE | HAS_ORIGIN) {
        0 => (flags & HAS_KEY != 0).then(|| Source::new(origin, id, timestamp)),
        HAS_ORIGIN => Some(Source::new(&read_origin(rest, earlier)?, id, timestamp)),
        HAS_SOURCE => {
            let origin = read_origin(rest, earlier)?;
            Some(Source::new(&origin, rest.try_get_u128()?.to_be_bytes(), rest.try_get_i64()?))
        }
        _ => return Err(BadPack::Damaged),
    };
    if let Some(source) = source.as_mut().filter(|_| flags & HAS_KEY != 0) {
        source.key = Some(text(rest)?.into());
    }
    Ok(Entry { id, timestamp, size, offset, bytes: pack.slice_ref(take(rest, length)?), source })
}

/// Shares that of one of the last `earlier` entries, if it is the same.
fn read_origin(rest: &mut &[u8], earlier: &[Entry]) -> Result<Arc<Origin>, BadPack> {
    let (nsqd, topic) = (text(rest)?, text(rest)?);
    let sources = earlier.iter().rev().take(LOOK_BACK).filter_map(|it| it.source.as_ref());
    Ok(match sources.map(|it| &it.origin).find(|it| it.nsqd == nsqd && it.topic == topic) {
        Some(same) => Arc::clone(same),
        None => Arc::new(Origin { nsqd: nsqd.to_owned(), topic: topic.to_owned() }),
    })
}

fn text<'a>(rest: &mut &'a [u8]) -> Result<&'a str, BadPack> {
    let length = rest.try_get_u16()?;
    str::from_utf8(take(rest, length.into())?).map_err(|_| BadPack::Damaged)
}

fn take<'a>(rest: &mut &'a [u8], length: usize) -> Result<&'a [u8], BadPack> {
    rest.split_off(..length).ok_or(BadPack::Damaged)
}
