//! The names of shelves. A name is all that a channel's next consumer is told of a shelf.

use base64::Engine;
use base64::prelude::BASE64_URL_SAFE_NO_PAD as BASE64;
use ring::digest::{SHA256, digest};

/// What is left of nsqd's 64 characters for the start of the owner's topic.
const TOPIC_PART: usize = 19;
const OWNER_BYTES: usize = 6;
const NONCE_BYTES: usize = 5;

/// One shelf of a channel. Shelves sort by where they start.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Shelf {
    /// No message on it has a lower ID.
    pub start: [u8; 16],
    /// The mean over its first packs. With `ballast`, it turns nsqd's counts into a backlog.
    pub messages_per_pack: u16,
    pub ballast: u16,
    /// Keeps a name from ever being used again.
    nonce: [u8; NONCE_BYTES],
}

impl Shelf {
    pub fn new(start: [u8; 16], messages_per_pack: u16, ballast: u16) -> Self {
        Self { start, messages_per_pack, ballast, nonce: [(); _].map(|()| fastrand::u8(..)) }
    }
}

/// Names the shelves of one channel: `<topic>.shelf.<owner>.<start>.<details>`.
#[derive(Clone, Debug)]
pub struct ShelfNames {
    topic_prefix: String,
    /// The one channel of each of them. Asking `/stats` for it lists them all.
    pub channel: String,
}

impl ShelfNames {
    pub fn new(topic: &str, channel: &str) -> Self {
        let hash = digest(&SHA256, format!("{topic}/{channel}").as_bytes());
        let channel = format!("shelf.{}", BASE64.encode(&hash.as_ref()[..OWNER_BYTES]));
        let topic = String::from_iter(topic.chars().take_while(|&it| it != '#').take(TOPIC_PART));
        Self { topic_prefix: format!("{topic}.{channel}."), channel }
    }

    /// Whether `topic` could be a shelf of some channel.
    pub fn resembles(topic: &str) -> bool {
        topic.contains(".shelf.")
    }

    pub fn topic(&self, shelf: Shelf) -> String {
        let Shelf { start, messages_per_pack, ballast, nonce } = shelf;
        let details = [&messages_per_pack.to_be_bytes()[..], &ballast.to_be_bytes(), &nonce];
        let (start, details) = (String::from_utf8_lossy(&start), BASE64.encode(details.concat()));
        format!("{}{start}.{details}", self.topic_prefix)
    }

    /// The shelf that `topic` is, if it is one of this channel's.
    pub fn parse(&self, topic: &str) -> Option<Shelf> {
        let (start, details) = topic.strip_prefix(&self.topic_prefix)?.split_once('.')?;
        let [a, b, c, d, nonce @ ..]: [u8; 4 + NONCE_BYTES] =
            BASE64.decode(details).ok()?.try_into().ok()?;
        Some(Shelf {
            start: start.as_bytes().try_into().ok()?,
            messages_per_pack: u16::from_be_bytes([a, b]),
            ballast: u16::from_be_bytes([c, d]),
            nonce,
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
        let shelf =
            Shelf { start: START, messages_per_pack: 143, ballast: 10_000, nonce: [1, 2, 3, 4, 5] };
        assert_eq!((names.parse(stored), names.topic(shelf).as_str()), (Some(shelf), stored));
        assert_eq!(names.channel, "shelf.pPguBRgA");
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
