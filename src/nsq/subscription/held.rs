//! The table of held messages. It does no I/O.

use std::collections::{BTreeSet, HashMap};
use std::time::Duration;

use foldhash::fast::FixedState;
use tokio::time::Instant;

use super::links::Link;
use crate::nsq::{Load, Message, MessageId};

struct Entry {
    /// Where it is in flight. `None` once nsqd has taken it back, or will.
    link: Option<Link>,
    size: usize,
    timestamp: i64,
    delivered: Instant,
    touched: Instant,
}

#[derive(Debug, PartialEq, Eq)]
pub enum Arrival {
    New,
    /// It takes the place of the held one.
    Redelivery,
    /// It only needs its `FIN` again.
    AlreadyFinished,
}

pub struct Held {
    /// nsqd takes a message back if it has not been touched for this long.
    pub msg_timeout: Duration,
    /// And after this long in any case.
    pub max_hold: Duration,
    entries: HashMap<MessageId, Entry, FixedState>,
    /// The lowest ID. Once that is finished, a later arrival stands in until [`Self::touch`].
    oldest: Option<MessageId>,
    /// Finished here, but nsqd may deliver them again.
    tombstones: BTreeSet<MessageId>,
    /// Beyond this the oldest are forgotten, which can only cost a duplicate.
    max_tombstones: usize,
    in_flight: Vec<usize>,
    /// How often a held message has timed out since the last [`Self::forget_redeliveries`].
    timeouts: usize,
    bytes: usize,
    /// Stands in for the mean size while nothing is held. At first it is nsqd's default maximum.
    last_size: usize,
}

impl Held {
    pub fn new(msg_timeout: Duration, max_tombstones: usize) -> Self {
        Self {
            msg_timeout,
            max_hold: Duration::MAX,
            entries: HashMap::default(),
            oldest: None,
            tombstones: BTreeSet::new(),
            max_tombstones,
            in_flight: Vec::new(),
            timeouts: 0,
            bytes: 0,
            last_size: 1 << 20,
        }
    }

    pub fn arrive(&mut self, message: &Message, link: Link, now: Instant) -> Arrival {
        if self.tombstones.remove(&message.id) {
            return Arrival::AlreadyFinished;
        }
        self.in_flight.resize(self.in_flight.len().max(link + 1), 0);
        self.in_flight[link] += 1;
        let (size, timestamp) = (message.body.len(), message.timestamp);
        let entry = Entry { link: Some(link), size, timestamp, delivered: now, touched: now };
        self.bytes += size;
        self.oldest = Some(self.oldest.map_or(message.id, |it| it.min(message.id)));
        let Some(replaced) = self.entries.insert(message.id, entry) else {
            self.last_size = size;
            return Arrival::New;
        };
        self.bytes -= replaced.size;
        if let Some(link) = replaced.link {
            self.note_timeout(link);
        }
        Arrival::Redelivery
    }

    /// Yields each `FIN` to send, and where.
    pub fn finish(
        &mut self,
        ids: impl IntoIterator<Item = MessageId>,
        now: Instant,
    ) -> impl Iterator<Item = (Link, MessageId)> {
        // nsqd started its timer before the message got here, and a `FIN` takes time too.
        let arrives_at = now + self.msg_timeout / 3;
        let cutoffs = [self.msg_timeout, self.max_hold].map(|it| arrives_at.checked_sub(it));
        ids.into_iter().filter_map(move |id| Some((self.finish_one(id, cutoffs)?, id)))
    }

    /// nsqd may have taken back what was last touched, or was delivered, by these two times.
    fn finish_one(
        &mut self,
        id: MessageId,
        [touched, delivered]: [Option<Instant>; 2],
    ) -> Option<Link> {
        let entry = self.entries.remove(&id)?;
        self.bytes -= entry.size;
        self.oldest.take_if(|it| *it == id);
        let may_be_redelivered = entry.link.is_none()
            || Some(entry.touched) <= touched
            || Some(entry.delivered) <= delivered;
        if may_be_redelivered {
            self.remember_finished(id);
        }
        entry.link.inspect(|&link| self.in_flight[link] -= 1)
    }

    /// nsqd says that `id` is no longer in flight on `link`.
    pub fn expired(&mut self, id: MessageId, link: Link) {
        match self.entries.get_mut(&id) {
            Some(entry) if entry.link == Some(link) => {
                entry.link = None;
                self.note_timeout(link);
            }
            Some(_) => {}
            None => self.remember_finished(id),
        }
    }

    fn note_timeout(&mut self, link: Link) {
        self.in_flight[link] -= 1;
        self.timeouts += 1;
    }

    pub fn timeouts(&self) -> usize {
        self.timeouts
    }

    fn remember_finished(&mut self, id: MessageId) {
        self.tombstones.insert(id);
        if self.tombstones.len() > self.max_tombstones {
            self.tombstones.pop_first();
        }
    }

    /// For when nsqd is known to have nothing left to redeliver.
    pub fn forget_redeliveries(&mut self) {
        self.tombstones.clear();
        self.timeouts = 0;
    }

    pub fn lose_links(&mut self) {
        self.entries.values_mut().for_each(|entry| entry.link = None);
        self.in_flight.clear();
    }

    /// Marks as touched, and yields, what is due for it. nsqd leaves a message out of its count
    /// while touching it, which could hide a stranded one. So while verifying only urgent ones are
    /// due, and the verifying must then start over.
    pub fn touch(
        &mut self,
        is_verifying: bool,
        now: Instant,
    ) -> impl Iterator<Item = (Link, MessageId)> {
        self.entries.shrink_to(4 * self.entries.len());
        self.oldest = self.entries.keys().min().copied();
        let age = self.msg_timeout * if is_verifying { 3 } else { 2 } / 4;
        in_order(self.entries.iter_mut().filter_map(move |(&id, entry)| {
            let link = entry.link.filter(|_| entry.touched + age <= now)?;
            entry.touched = now;
            Some((link, id))
        }))
    }

    pub fn all_in_flight(&self) -> impl Iterator<Item = (Link, MessageId)> {
        in_order(self.entries.iter().filter_map(|(&id, entry)| Some((entry.link?, id))))
    }

    pub fn in_flight_on(&self, link: Link) -> usize {
        self.in_flight.get(link).copied().unwrap_or(0)
    }

    pub fn in_flight(&self) -> usize {
        self.in_flight.iter().sum()
    }

    pub fn contains(&self, id: MessageId) -> bool {
        self.entries.contains_key(&id)
    }

    pub fn len(&self) -> usize {
        self.entries.len()
    }

    pub fn load(&self) -> Load {
        Load { messages: self.len(), bytes: self.bytes }
    }

    pub fn expect_size(&mut self, size: usize) {
        self.last_size = size;
    }

    /// Rounded up, so that what is over a limit in bytes is also over it as a count of messages.
    pub fn mean_size(&self) -> usize {
        if self.entries.is_empty() { self.last_size } else { self.bytes.div_ceil(self.len()) }
    }

    pub fn oldest_timestamp(&self) -> Option<i64> {
        Some(self.entries.get(&self.oldest?)?.timestamp)
    }

    pub fn highest(&self) -> Option<MessageId> {
        self.entries.keys().max().copied()
    }
}

/// So that whatever nsqd takes back is as near to its old order as it can be.
fn in_order(
    held: impl Iterator<Item = (Link, MessageId)>,
) -> impl Iterator<Item = (Link, MessageId)> {
    let mut held = Vec::from_iter(held);
    held.sort_unstable_by_key(|&(_, id)| id);
    held.into_iter()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::{id, message};

    const TIMEOUT: Duration = Duration::from_mins(1);

    fn arrive(held: &mut Held, n: u64, link: Link) -> Arrival {
        held.arrive(&Message::new(id(n), 0, "abc"), link, Instant::now())
    }

    fn finish(held: &mut Held, n: u64, now: Instant) -> Option<Link> {
        held.finish([id(n)], now).next().map(|(link, _)| link)
    }

    #[test]
    fn a_redelivery_takes_the_place_of_the_held_message() {
        let mut held = Held::new(TIMEOUT, 3);
        assert_eq!(arrive(&mut held, 1, 0), Arrival::New);
        assert_eq!(arrive(&mut held, 1, 2), Arrival::Redelivery);
        held.expired(id(1), 0);
        assert_eq!((held.in_flight(), held.load()), (1, Load { messages: 1, bytes: 3 }));
        assert_eq!(finish(&mut held, 1, Instant::now()), Some(2));
        assert_eq!((held.in_flight(), held.load()), (0, Load::default()));
    }

    /// Otherwise a recovery would ask for more, give each back, and never start a shelf.
    #[test]
    fn no_more_fit_once_the_bytes_are_over_a_limit() {
        let mut held = Held::new(TIMEOUT, 3);
        for (n, body) in (0..).zip(["a", "bb", "cc", "dd"]) {
            held.arrive(&Message::new(id(n), 0, body), 0, Instant::now());
        }
        assert!(Load { messages: 100, bytes: 6 }.fits(held.mean_size()) < held.len());
    }

    #[test]
    fn a_finish_that_nsqd_may_have_missed_is_remembered() {
        let mut held = Held::new(TIMEOUT, 3);
        (1..=3).for_each(|n| assert_eq!(arrive(&mut held, n, 0), Arrival::New));
        finish(&mut held, 1, Instant::now() + TIMEOUT);
        finish(&mut held, 2, Instant::now());
        held.expired(id(2), 0);
        held.lose_links();
        assert_eq!(finish(&mut held, 3, Instant::now()), None);
        (1..=3).for_each(|n| assert_eq!(arrive(&mut held, n, 0), Arrival::AlreadyFinished));
    }

    #[test]
    fn the_oldest_stays_known_among_any_number_of_newer_ones() {
        let (mut held, now) = (Held::new(Duration::from_secs(3), 9), Instant::now());
        for n in (1..100).rev() {
            held.arrive(&Message { timestamp: n as i64, ..message(n) }, 0, now);
        }
        assert_eq!(held.oldest_timestamp(), Some(1));
        assert_eq!(held.finish([id(1), id(50)], now).count(), 2);
        assert_eq!(held.touch(false, now).count(), 0);
        assert_eq!(held.oldest_timestamp(), Some(2));
    }
}
