//! The names of shelves. A name is all that a channel's next consumer is told of a shelf.

use base64::Engine;
use base64::prelude::BASE64_URL_SAFE_NO_PAD as BASE64;
use ring::digest::{SHA256, digest};

/// What is left of nsqd's 64 characters for the start of the owner's topic.
const TOPIC_PART: usize = 19;
const OWNER_BYTES: usize = 6;
const NONCE_BYTES: usize = 5;
const BITS_PER_LANE: usize = 4;

/// One shelf of a channel. Shelves sort by where they start.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Shelf {
    /// No message on it has a lower ID.
    pub start: [u8; 16],
    /// The mean over its first packs. With `ballast`, it turns nsqd's counts into a backlog.
    pub messages_per_pack: u16,
    /// How many filler messages were published ahead of its packs.
    pub ballast: u16,
    /// Keeps a name from ever being used again.
    nonce: [u8; NONCE_BYTES],
    /// Present if its messages are parked.
    pub lanes: Option<LaneFilter>,
}

impl Shelf {
    pub fn new(start: [u8; 16], messages_per_pack: u16, ballast: u16) -> Self {
        let nonce = [(); _].map(|()| fastrand::u8(..));
        Self { start, messages_per_pack, ballast, nonce, lanes: None }
    }

    pub fn with_lanes(self, lanes: Option<LaneFilter>) -> Self {
        Self { lanes, ..self }
    }
}

/// A Bloom filter of the keys or homes whose messages a shelf may hold. With it, the next consumer
/// lets all others flow before it has read the shelf.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct LaneFilter {
    /// Of the layout, which decides what a message's lane is.
    generation: u16,
    bits: u32,
}

impl LaneFilter {
    pub fn of<'a>(generation: u64, lanes: impl IntoIterator<Item = &'a str>) -> Self {
        let bits_of = |lane: &str| {
            // Not the checksum that places keys, whose low bits are alike within a shard.
            let hash = digest(&SHA256, lane.as_bytes());
            hash.as_ref()[..BITS_PER_LANE].iter().fold(0, |bits, byte| bits | 1 << (byte % 32))
        };
        let bits = lanes.into_iter().map(bits_of).fold(0, |all, bits| all | bits);
        Self { generation: generation as u16, bits }
    }

    pub fn of_every_lane(generation: u64) -> Self {
        Self { generation: generation as u16, bits: u32::MAX }
    }

    /// Whether it may hold all that `other` may. One of another layout may hold anything.
    pub fn covers(self, other: Self) -> bool {
        self.generation != other.generation || self.bits & other.bits == other.bits
    }
}

/// Names the shelves of one channel: `<topic>.shelf.<owner>.<start>.<details>`. Those of its parked
/// messages have their [`LaneFilter`] in place of the owner.
#[derive(Clone, Debug)]
pub struct ShelfNames {
    topic_prefix: String,
    /// `None` for parked messages.
    owner: Option<String>,
    /// The one channel of each of them. Asking `/stats` for it lists them all.
    pub channel: String,
}

impl ShelfNames {
    pub fn new(topic: &str, channel: &str) -> Self {
        let hash = digest(&SHA256, format!("{topic}/{channel}").as_bytes());
        let owner = BASE64.encode(&hash.as_ref()[..OWNER_BYTES]);
        let topic = String::from_iter(topic.chars().take_while(|&it| it != '#').take(TOPIC_PART));
        let (topic_prefix, channel) = (format!("{topic}.shelf."), format!("shelf.{owner}"));
        Self { topic_prefix, owner: Some(owner), channel }
    }

    pub fn of_parked(topic: &str, channel: &str) -> Self {
        let names = Self::new(topic, channel);
        Self { owner: None, channel: format!("{}.parked", names.channel), ..names }
    }

    /// Whether `topic` could be a shelf of some channel.
    pub fn resembles(topic: &str) -> bool {
        topic.contains(".shelf.")
    }

    pub fn topic(&self, shelf: Shelf) -> String {
        let Shelf { start, messages_per_pack, ballast, nonce, lanes } = shelf;
        let details = [&messages_per_pack.to_be_bytes()[..], &ballast.to_be_bytes(), &nonce];
        let (start, details) = (String::from_utf8_lossy(&start), BASE64.encode(details.concat()));
        let lanes = lanes.map(|LaneFilter { generation, bits }| {
            BASE64.encode([&generation.to_be_bytes()[..], &bits.to_be_bytes()].concat())
        });
        let whose = lanes.as_ref().or(self.owner.as_ref()).expect("a parked shelf has lanes");
        format!("{}{whose}.{start}.{details}", self.topic_prefix)
    }

    /// The shelf that `topic` is, if it has [`Self::channel`].
    pub fn parse(&self, topic: &str) -> Option<Shelf> {
        let (whose, rest) = topic.strip_prefix(&self.topic_prefix)?.split_once('.')?;
        let lanes = match &self.owner {
            Some(owner) => (owner == whose).then_some(None)?,
            None => {
                let [a, b, bits @ ..]: [u8; 6] = BASE64.decode(whose).ok()?.try_into().ok()?;
                let (generation, bits) = (u16::from_be_bytes([a, b]), u32::from_be_bytes(bits));
                Some(LaneFilter { generation, bits })
            }
        };
        let (start, details) = rest.split_once('.')?;
        let [a, b, c, d, nonce @ ..]: [u8; 4 + NONCE_BYTES] =
            BASE64.decode(details).ok()?.try_into().ok()?;
        Some(Shelf {
            start: start.as_bytes().try_into().ok()?,
            messages_per_pack: u16::from_be_bytes([a, b]),
            ballast: u16::from_be_bytes([c, d]),
            nonce,
            lanes,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const START: [u8; 16] = *b"0123456789abcdef";

    /// Later releases must read this name.
    #[test]
    fn a_name_has_this_form() {
        let names = ShelfNames::new("orders", "billing");
        let stored = "orders.shelf.pPguBRgA.0123456789abcdef.AI8nEAECAwQF";
        let shelf = Shelf { nonce: [1, 2, 3, 4, 5], ..Shelf::new(START, 143, 10_000) };
        assert_eq!((names.parse(stored), names.topic(shelf).as_str()), (Some(shelf), stored));
        assert_eq!(names.channel, "shelf.pPguBRgA");
    }

    /// Later releases must read this name, and find the same keys in its filter.
    #[test]
    fn the_name_of_a_parked_shelf_has_this_form() {
        let names = ShelfNames::of_parked("orders", "billing");
        let stored = "orders.shelf.AAEACCgE.0123456789abcdef.AI8nEAECAwQF";
        let shelf = Shelf { nonce: [1, 2, 3, 4, 5], ..Shelf::new(START, 143, 10_000) }
            .with_lanes(Some(LaneFilter::of(1, ["acme"])));
        assert_eq!((names.parse(stored), names.topic(shelf).as_str()), (Some(shelf), stored));
        assert_eq!(names.channel, "shelf.pPguBRgA.parked");
        assert_eq!(ShelfNames::new("orders", "billing").parse(stored), None);
    }

    #[test]
    fn a_filter_covers_its_own_lanes_and_few_others_unless_the_layout_has_changed() {
        let filter = LaneFilter::of(1, ["a", "b"]);
        let covered = |generation| {
            let others = (0..1000).map(|n| LaneFilter::of(generation, [&*n.to_string()]));
            others.filter(|&it| filter.covers(it)).count()
        };
        assert!(filter.covers(LaneFilter::of(1, ["a"])) && covered(1) < 10);
        assert_eq!(covered(2), 1000);
    }

    #[test]
    fn the_longest_names_fit_nsqd_and_stay_apart() {
        let long = |last: char| format!("{}{last}", "x".repeat(63));
        let (names, shelf) = (ShelfNames::new(&long('a'), &long('a')), Shelf::new(START, 1, 0));
        let topic = names.topic(shelf);
        assert_eq!((topic.len(), names.parse(&topic)), (64, Some(shelf)));
        assert_eq!(ShelfNames::new(&long('b'), &long('a')).parse(&topic), None);
        assert_eq!(ShelfNames::new(&long('a'), &long('b')).parse(&topic), None);
    }

    #[test]
    fn a_shelf_of_an_ephemeral_topic_has_a_valid_name() {
        assert!(!ShelfNames::new("t#ephemeral", "c").topic(Shelf::new(START, 1, 0)).contains('#'));
    }
}
