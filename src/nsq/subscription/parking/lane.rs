//! Where the messages of one lane are, and which of them may be lent next.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use tokio::time::Instant;

use super::LaneName;
use crate::nsq::MessageId;
use crate::records::{LaneFilter, Shelf};

/// A lane that would empty its shelves within this time keeps new messages off them, so that it
/// can end while its producer goes on. Other lanes may wait that long for room in the window.
const CATCH_UP: Duration = Duration::from_millis(250);

/// A lane's messages on one unread shelf.
struct Run {
    first: MessageId,
    count: u64,
}

pub struct Lane {
    pub name: LaneName,
    pub filter: LaneFilter,
    pub parked_at: Instant,
    waiting: BTreeSet<MessageId>,
    lent: BTreeSet<MessageId>,
    runs: BTreeMap<Shelf, Run>,
    /// How many of `waiting` and `lent` are counted in a run too.
    pub copies: u64,
    /// How many of them keep a pack unfinished.
    pub in_packs: u64,
    /// How many of its messages are in the write that is under way.
    pub in_write: usize,
    /// How many were settled in the last period of [`CATCH_UP`], and in the one that began then.
    settled: [u64; 2],
    period_start: Instant,
}

impl Lane {
    pub fn new(name: LaneName, filter: LaneFilter, now: Instant) -> Self {
        let (waiting, lent, runs) = Default::default();
        let (copies, in_packs, in_write, settled) = Default::default();
        let (parked_at, period_start) = (now, now);
        Self {
            name,
            filter,
            parked_at,
            waiting,
            lent,
            runs,
            copies,
            in_packs,
            in_write,
            settled,
            period_start,
        }
    }

    pub fn len(&self) -> u64 {
        ((self.waiting.len() + self.lent.len()) as u64 + self.shelved()).saturating_sub(self.copies)
    }

    pub fn waiting(&self) -> impl Iterator<Item = &MessageId> {
        self.waiting.iter()
    }

    pub fn lent(&self) -> impl Iterator<Item = &MessageId> {
        self.lent.iter()
    }

    pub fn has_lent(&self) -> bool {
        !self.lent.is_empty()
    }

    pub fn is_lent(&self, id: MessageId) -> bool {
        self.lent.contains(&id)
    }

    pub fn add(&mut self, id: MessageId) {
        self.waiting.insert(id);
    }

    pub fn lend(&mut self, id: MessageId) {
        self.waiting.remove(&id);
        self.lent.insert(id);
    }

    /// Lends up to `count`, as far as no unread shelf can hold an older one.
    pub fn lend_oldest(&mut self, count: usize, inherited: Option<MessageId>) -> Vec<MessageId> {
        let limit = self.runs().map(|(first, _)| first).chain(inherited).min();
        let free = self.waiting.iter().take_while(|&&id| limit.is_none_or(|limit| id < limit));
        let oldest = Vec::from_iter(free.take(count).copied());
        oldest.iter().for_each(|&id| self.lend(id));
        oldest
    }

    pub fn take_back(&mut self) {
        self.waiting.append(&mut self.lent);
    }

    /// It is no longer in memory.
    pub fn forget(&mut self, id: MessageId) {
        let _ = self.lent.remove(&id) || self.waiting.remove(&id);
    }

    /// Returns whether it is the lane's first on that shelf.
    pub fn put_on(&mut self, shelf: Shelf, id: MessageId) -> bool {
        let is_new = !self.runs.contains_key(&shelf);
        let run = self.runs.entry(shelf).or_insert(Run { first: id, count: 0 });
        (run.first, run.count) = (run.first.min(id), run.count + 1);
        is_new
    }

    /// Only the count changes: the shelf holds the lane up until it has been read whole.
    pub fn take_off(&mut self, shelf: Shelf) {
        if let Some(run) = self.runs.get_mut(&shelf) {
            run.count = run.count.saturating_sub(1);
        }
    }

    pub fn note_read(&mut self, shelf: Shelf) {
        self.runs.remove(&shelf);
    }

    /// Its first ID on each unread shelf.
    pub fn runs(&self) -> impl Iterator<Item = (MessageId, Shelf)> {
        self.runs.iter().map(|(&shelf, run)| (run.first, shelf))
    }

    pub fn is_all_in_channel(&self) -> bool {
        self.runs.is_empty() && self.in_packs == 0 && self.in_write == 0
    }

    pub fn note_settled(&mut self, now: Instant) {
        if now - self.period_start >= CATCH_UP {
            (self.settled, self.period_start) = ([self.pace(now), 0], now);
        }
        self.settled[1] += 1;
    }

    pub fn is_moving(&self, now: Instant) -> bool {
        self.pace(now) > 0
    }

    pub fn is_catching_up(&self, now: Instant) -> bool {
        (1..=self.pace(now)).contains(&(self.shelved() + self.in_packs))
    }

    /// How many it has lately settled in the time of [`CATCH_UP`].
    fn pace(&self, now: Instant) -> u64 {
        match (now - self.period_start).div_duration_f32(CATCH_UP) as u64 {
            0 => self.settled[0].max(self.settled[1]),
            1 => self.settled[1],
            _ => 0,
        }
    }

    fn shelved(&self) -> u64 {
        self.runs.values().map(|run| run.count).sum()
    }
}
