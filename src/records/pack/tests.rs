use proptest::collection::vec;
use proptest::prelude::*;

use super::*;
use crate::testing::{origin, seeded};

const ID: [u8; 16] = *b"0123456789abcdef";
const STAMP: Stamp =
    Stamp { series: Series { epoch: 5, nonce: 6 }, first: 3, confirmed: 2, is_from_source: true };

fn source() -> Source {
    Source::new(&origin("s").into(), *b"fedcba9876543210", 4)
}

fn pack_of(stamp: Option<Stamp>, source: Option<Source>) -> Bytes {
    let mut packer = Packer::new(&origin("t"), stamp, 200, 200).unwrap();
    packer.push(ID, 7, b"hi", source.as_ref());
    packer.finish_one()
}

/// Later releases must read these bytes.
#[test]
fn each_version_has_this_layout() {
    let (origin_bytes, entry) =
        (b"\0\x03n:1\0\x01t", b"0123456789abcdef\0\0\0\0\0\0\0\x07\0\0\0\x02");
    let stamp = b"\0\x01\0\0\0\0\0\0\0\x03\0\0\0\0\0\0\0\x02\0\0\0\0\0\0\0\x05\0\0\0\x06\x01";
    let source_bytes = b"\0\x03n:1\0\x01sfedcba9876543210\0\0\0\0\0\0\0\x04";
    let first = [&b"NSQP\x01"[..], origin_bytes, b"\0", entry, b"hi"].concat();
    let second =
        [&b"NSQP\x02"[..], stamp, origin_bytes, b"\x02", entry, source_bytes, b"hi"].concat();
    let third = [&b"NSQP\x02"[..], stamp, origin_bytes, b"\x08", entry, b"\0\x01khi"].concat();
    let keyed = Source { key: Some("k".into()), ..Source::new(&origin("t").into(), ID, 7) };
    for (content, stamp, source) in [
        (first, None, None),
        (second, Some(STAMP), Some(source())),
        (third, Some(STAMP), Some(keyed)),
    ] {
        let stored = Bytes::from([&content[..], &crc32fast::hash(&content).to_be_bytes()].concat());
        assert_eq!(pack_of(stamp, source.clone()), stored);
        let entry = Entry { id: ID, timestamp: 7, size: 2, offset: 0, bytes: "hi".into(), source };
        let pack = Pack { origin: origin("t").into(), stamp, entries: vec![entry] };
        assert_eq!(unpack(&stored), Ok(pack));
    }
}

#[test]
fn what_cannot_be_read_is_named() {
    assert_eq!(unpack(&"{}".into()), Err(BadPack::NotAPack));
    assert_eq!(unpack(&"NSQP\x03".into()), Err(BadPack::Version(3)));
    assert_eq!(unpack_numbered(&pack_of(None, None)), Err(BadPack::Unnumbered));
    let pack = pack_of(Some(STAMP), Some(source()));
    for index in MAGIC.len() + 1..pack.len() {
        let mut damaged = pack.to_vec();
        damaged[index] ^= 1;
        assert_eq!(unpack(&damaged.into()), Err(BadPack::Damaged));
        assert_eq!(unpack(&pack.slice(..index)), Err(BadPack::Damaged));
    }
}

#[test]
fn a_key_that_leaves_no_room_is_left_out_before_the_source_is() {
    let keyed = |length| Source { key: Some("k".repeat(length).into()), ..source() };
    for (length, kept) in [(50, keyed(50)), (150, source())] {
        let pack = unpack(&pack_of(Some(STAMP), Some(keyed(length)))).unwrap();
        assert_eq!(pack.entries[0].source, Some(kept));
    }
}

#[test]
fn a_limit_that_leaves_no_room_is_refused() {
    let fits = |max| Packer::new(&origin("t"), None, max, max).is_some();
    assert_eq!([54, 55].map(fits), [false, true]);
}

#[test]
fn a_numbered_pack_has_no_more_entries_than_an_id_can_count() {
    let mut packer = Packer::new(&origin("t"), Some(STAMP), 1 << 20, 1 << 20).unwrap();
    (0..=MAX_ENTRIES).for_each(|_| packer.push(ID, 0, b"x", None));
    let counts = Vec::from_iter(packer.finish().iter().filter_map(|it| declared_entries(it)));
    assert_eq!(counts, [MAX_ENTRIES, 1]);
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn bodies_of_any_size_come_back_whole_and_numbered_from_packs_within_the_limit(
        sent in vec((vec(any::<u8>(), 1..400), any::<bool>()), 1..20),
        usual_size in 0..500usize,
        max_size in 120..400usize,
    ) {
        let sent = Vec::from_iter(sent.into_iter().map(|(body, has)| (body, has.then(source))));
        let mut packer = Packer::new(&origin("t"), Some(STAMP), usual_size, max_size).unwrap();
        sent.iter().for_each(|(body, source)| packer.push(ID, 0, body, source.as_ref()));
        let mut read = vec![(Vec::new(), None); sent.len()];
        for pack in packer.finish() {
            prop_assert!(pack.len() <= max_size);
            let (stamp, pack) = unpack_numbered(&pack).unwrap();
            for (index, entry) in ((stamp.first - STAMP.first) as usize..).zip(pack.entries) {
                let (body, source) = &mut read[index];
                prop_assert_eq!((entry.size, entry.offset), (sent[index].0.len(), body.len()));
                body.extend(entry.bytes);
                *source = entry.source;
            }
        }
        prop_assert_eq!(read, sent);
    }
}
