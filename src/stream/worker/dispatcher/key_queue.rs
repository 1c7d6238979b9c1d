//! The messages of one key that a shard's owner holds, and how far the oldest have come.

use std::collections::VecDeque;
use std::time::Duration;

use tokio::time::Instant;

use super::runs::OpenRun;
use crate::nsq::Message;
use crate::sys::backoff::Backoff;

/// A key whose call has had no answer for this long counts as stuck.
const SLOW_KEY: Duration = Duration::from_secs(5);

pub struct KeyQueue {
    pub head: Message,
    pub(super) behind: VecDeque<Message>,
    /// When its head became the oldest, or had its first call.
    pub since: Instant,
    /// Whether these are borrowed from the key's parked messages.
    pub is_parked: bool,
    /// The number of the head's next or running attempt.
    pub(super) attempts: u32,
    /// How many of the oldest are with the handler, or on their way to the dead-letter topic.
    pub(super) under_way: usize,
    pub(super) is_being_dropped: bool,
    /// How many of the oldest were in a batch that failed as a whole, and may be its cause.
    pub(super) suspects: usize,
    pub(super) run: Option<Box<OpenRun>>,
    pub(super) failing: Option<Box<Failing>>,
}

pub(super) struct Failing {
    pub error: String,
    /// False while the handler has only been unavailable.
    pub is_own: bool,
    pub is_postponed: bool,
    pub retries: Backoff,
    pub outages: Backoff,
}

impl KeyQueue {
    pub(super) fn new(head: Message, is_parked: bool, now: Instant) -> Self {
        Self {
            head,
            behind: VecDeque::new(),
            since: now,
            is_parked,
            attempts: 1,
            under_way: 0,
            is_being_dropped: false,
            suspects: 0,
            run: None,
            failing: None,
        }
    }

    pub fn len(&self) -> usize {
        1 + self.behind.len()
    }

    /// Oldest first.
    pub fn messages(&self) -> impl Iterator<Item = &Message> {
        [&self.head].into_iter().chain(&self.behind)
    }

    pub fn newest(&self) -> &Message {
        self.behind.back().unwrap_or(&self.head)
    }

    /// One that only waits for its turn is not.
    pub fn is_stuck(&self, now: Instant) -> bool {
        self.failing.is_some() || (self.under_way > 0 && now - self.since >= SLOW_KEY)
    }

    pub fn is_being_dropped(&self) -> bool {
        self.is_being_dropped
    }

    pub fn is_postponed(&self) -> bool {
        self.failing.as_ref().is_some_and(|it| it.is_postponed)
    }

    /// Of the head's last attempt.
    pub fn error(&self) -> Option<&str> {
        self.failing.as_ref().map(|failing| failing.error.as_str())
    }

    /// The oldest that is not under way.
    pub(super) fn next(&self) -> Option<&Message> {
        self.under_way.checked_sub(1).map_or(Some(&self.head), |index| self.behind.get(index))
    }

    /// How many messages it keeps in the window behind a failure that cannot be an outage.
    pub(super) fn blocked(&self) -> usize {
        let is_own = self.failing.as_ref().is_some_and(|it| it.is_own);
        if is_own && !self.is_parked { self.len() } else { 0 }
    }
}
