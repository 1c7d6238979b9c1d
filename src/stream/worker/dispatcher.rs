//! Decides which message of a shard goes next: many keys at once, one at a time per key.
//! It does no I/O, and the time is passed in.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use foldhash::HashMap;
use tokio::time::Instant;

use crate::config::{self, OnExhausted};
use crate::handler::{Failure, FailureKind};
use crate::nsq::{Message, MessageId};
use crate::stream::dead_letter::{Letter, Reason};
use crate::sys::backoff::Backoff;

/// An outage ends for every key at once, so none should sleep long past it.
const MAX_OUTAGE_PAUSE: Duration = Duration::from_secs(2);

/// A key whose call has had no answer for this long counts as stuck.
const SLOW_KEY: Duration = Duration::from_secs(5);

/// The oldest unfinished message of a key.
pub struct KeyHead {
    pub key: Arc<str>,
    pub message: Message,
    /// The number of the next or running attempt.
    pub attempts: u32,
}

/// Retries wait apart, so that keys which fail slowly cannot take every call from the others.
#[derive(Clone, Copy, PartialEq)]
pub enum Turn {
    First,
    Retry,
}

/// A key that has a message in progress, and the messages behind that one.
pub struct KeyQueue {
    pub head: Message,
    pub behind: VecDeque<Message>,
    /// When its head became the oldest.
    pub since: Instant,
    /// Whether these are borrowed from the key's parked messages.
    pub is_parked: bool,
    failing: Option<Box<Failing>>,
    /// How many of those behind are on their way to the dead-letter topic with the head.
    dropped: usize,
}

impl KeyQueue {
    pub fn len(&self) -> usize {
        1 + self.behind.len()
    }

    pub fn is_stuck(&self, now: Instant) -> bool {
        self.failing.is_some() || now - self.since >= SLOW_KEY
    }

    pub fn is_being_dropped(&self) -> bool {
        self.dropped > 0
    }

    /// Of the head's last attempt.
    pub fn error(&self) -> Option<&str> {
        self.failing.as_ref().map(|failing| failing.error.as_str())
    }

    /// How many messages it keeps in the window behind a failure that cannot be an outage.
    fn blocked(&self) -> usize {
        let is_own = self.failing.as_ref().is_some_and(|it| it.was_attempted);
        if is_own && !self.is_parked { self.len() } else { 0 }
    }
}

struct Failing {
    error: String,
    /// False while the handler has only been unavailable.
    was_attempted: bool,
    retries: Backoff,
    outages: Backoff,
}

/// Since a call found the handler unavailable, with no answer after it.
struct Unavailable {
    key: Arc<str>,
    /// Present once a call for another key has found that too.
    outage: Option<Backoff>,
}

#[derive(Clone, Copy)]
struct Policy {
    max_attempts: u32,
    on_exhausted: OnExhausted,
    retries: Backoff,
    outages: Backoff,
}

impl From<&config::Handler> for Policy {
    fn from(settings: &config::Handler) -> Self {
        Self {
            max_attempts: settings.max_attempts,
            on_exhausted: settings.on_exhausted,
            retries: Backoff::new(settings.backoff, settings.max_backoff),
            outages: Backoff::new(settings.backoff, MAX_OUTAGE_PAUSE),
        }
    }
}

pub struct Dispatcher {
    queues: HashMap<Arc<str>, KeyQueue>,
    ready: VecDeque<KeyHead>,
    /// Ready too, for an attempt after the first.
    retries: VecDeque<KeyHead>,
    delayed: BTreeMap<(Instant, MessageId), KeyHead>,
    /// Heads that wait for [`Self::retry`].
    exhausted: BTreeMap<Arc<str>, KeyHead>,
    /// The sum of [`KeyQueue::blocked`].
    blocked: usize,
    policy: Policy,
    unavailable: Option<Unavailable>,
    backoff_until: Option<Instant>,
}

impl Dispatcher {
    pub fn new(settings: &config::Handler) -> Self {
        Self {
            queues: HashMap::default(),
            ready: VecDeque::new(),
            retries: VecDeque::new(),
            delayed: BTreeMap::new(),
            exhausted: BTreeMap::new(),
            blocked: 0,
            policy: settings.into(),
            unavailable: None,
            backoff_until: None,
        }
    }

    /// Takes reloaded settings. Keys that are failing start their backoff over.
    pub fn reload(&mut self, settings: &config::Handler) {
        self.policy = settings.into();
        for failing in self.queues.values_mut().filter_map(|queue| queue.failing.as_mut()) {
            (failing.retries, failing.outages) = (self.policy.retries, self.policy.outages);
        }
        if self.policy.on_exhausted != OnExhausted::Park {
            self.retries.extend(std::mem::take(&mut self.exhausted).into_values());
        }
    }

    /// Counts each healthy key's wait from `now`, so that a pause does not make it look stuck.
    pub fn restart_clocks(&mut self, now: Instant) {
        self.queues
            .values_mut()
            .filter(|queue| queue.failing.is_none())
            .for_each(|queue| queue.since = now);
    }

    pub fn push(&mut self, key: &str, message: Message, is_parked: bool, now: Instant) {
        if let Some(queue) = self.queues.get_mut(key) {
            self.blocked += usize::from(queue.blocked() > 0);
            return queue.behind.push_back(message);
        }
        let (key, head, behind) = (Arc::<str>::from(key), message.clone(), VecDeque::new());
        let queue = KeyQueue { head, behind, since: now, is_parked, failing: None, dropped: 0 };
        self.queues.insert(Arc::clone(&key), queue);
        self.ready.push_back(KeyHead { key, message, attempts: 1 });
    }

    /// Ends the pauses that are over. Returns when the next one will be.
    pub fn wake(&mut self, now: Instant) -> Option<Instant> {
        self.backoff_until.take_if(|until| *until <= now);
        while let Some(due) = self.delayed.first_entry().filter(|first| first.key().0 <= now) {
            let head = due.remove();
            if head.attempts > 1 { &mut self.retries } else { &mut self.ready }.push_back(head);
        }
        self.backoff_until.or(self.delayed.keys().next().map(|&(due, _)| due))
    }

    pub fn has_ready(&self, turn: Turn) -> bool {
        let heads = if turn == Turn::Retry { &self.retries } else { &self.ready };
        self.backoff_until.is_none() && !heads.is_empty()
    }

    pub fn pop(&mut self, turn: Turn) -> Option<KeyHead> {
        let heads = if turn == Turn::Retry { &mut self.retries } else { &mut self.ready };
        heads.pop_front_if(|_| self.backoff_until.is_none())
    }

    /// When the next first attempt became ready.
    pub fn ready_since(&self) -> Option<Instant> {
        self.ready.front().map(|head| self.queues[&head.key].since)
    }

    /// Returns what [`Self::move_on`] does.
    pub fn succeeded(&mut self, key: Arc<str>, now: Instant) -> Option<Arc<str>> {
        self.unavailable = None;
        self.move_on(key, now)
    }

    /// Makes the key's next message ready, now that its head is done or dead-lettered. Returns the
    /// key if that has to be borrowed first.
    pub fn move_on(&mut self, key: Arc<str>, now: Instant) -> Option<Arc<str>> {
        let queue = self.queues.get_mut(&key)?;
        self.blocked -= queue.blocked();
        let Some(message) = queue.behind.pop_front() else {
            return self.queues.remove(&key)?.is_parked.then_some(key);
        };
        (queue.head, queue.since, queue.failing) = (message.clone(), now, None);
        match queue.dropped.checked_sub(1) {
            Some(left) => queue.dropped = left,
            None => self.ready.push_back(KeyHead { key, message, attempts: 1 }),
        }
        None
    }

    /// Schedules the next try, or returns a dead letter, behind which the key waits.
    pub fn failed(&mut self, mut head: KeyHead, failure: Failure, now: Instant) -> Option<Letter> {
        let Failure { kind, reason, delay } = failure;
        let queue = self.queues.get_mut(&head.key).expect("a head has a queue");
        let Policy { max_attempts, on_exhausted, retries, outages } = self.policy;
        self.blocked -= queue.blocked();
        let failing = queue.failing.get_or_insert_with(|| {
            Box::new(Failing { error: String::new(), was_attempted: false, retries, outages })
        });
        failing.error.clone_from(&reason);
        failing.was_attempted |= matches!(kind, FailureKind::Retry | FailureKind::TimedOut);
        let is_unavailable = matches!(kind, FailureKind::Unavailable);
        let backoff = if is_unavailable { &mut failing.outages } else { &mut failing.retries };
        let pause = delay.unwrap_or(backoff.next_pause());
        self.blocked += queue.blocked();
        let letter = |head: KeyHead, reason| {
            Some(Letter { message: head.message, key: Some(head.key), reason })
        };

        let earlier = self.unavailable.take();
        match kind {
            FailureKind::Reject => return letter(head, Reason::Rejected(reason)),
            FailureKind::Unavailable => self.note_unavailable(&head.key, earlier, delay, now),
            _ if !(1..=head.attempts).contains(&max_attempts) => {
                head.attempts = head.attempts.saturating_add(1)
            }
            _ if on_exhausted == OnExhausted::Park => {
                self.exhausted.insert(Arc::clone(&head.key), head);
                return None;
            }
            _ => return letter(head, Reason::MaxAttempts(reason)),
        }
        self.delayed.insert((now + pause, head.message.id), head);
        None
    }

    /// Such answers for one key may be about that key. Across keys, or with a delay, they pause the
    /// shard.
    fn note_unavailable(
        &mut self,
        key: &Arc<str>,
        earlier: Option<Unavailable>,
        delay: Option<Duration>,
        now: Instant,
    ) {
        let across_keys =
            |it: Unavailable| it.outage.or((it.key != *key).then_some(self.policy.outages));
        let mut outage = earlier.and_then(across_keys);
        let backoff = outage.as_mut().filter(|_| self.backoff_until.is_none());
        let pause = delay.or_else(|| backoff.map(Backoff::next_pause));
        self.backoff_until = self.backoff_until.max(pause.map(|pause| now + pause));
        self.unavailable = Some(Unavailable { key: Arc::clone(key), outage });
    }

    /// Takes out a key's head, if it is waiting here rather than running, and ends any pause.
    pub fn withdraw(&mut self, key: &str) -> Option<KeyHead> {
        self.backoff_until = None;
        let take = |heads: &mut VecDeque<KeyHead>| {
            heads.remove(heads.iter().rposition(|head| &*head.key == key)?)
        };
        (take(&mut self.ready).or_else(|| take(&mut self.retries)))
            .or_else(|| self.exhausted.remove(key))
            .or_else(|| Some(self.delayed.extract_if(.., |_, head| &*head.key == key).next()?.1))
    }

    /// Tries a failing key now. One that has used its attempts gets them all again.
    pub fn retry(&mut self, key: &str) {
        let is_exhausted = self.is_exhausted(key);
        if let Some(head) = self.withdraw(key) {
            let attempts = if is_exhausted { 1 } else { head.attempts };
            self.ready.push_front(KeyHead { attempts, ..head });
        }
        if let Some(failing) = self.queues.get_mut(key).and_then(|it| it.failing.as_mut()) {
            (failing.retries, failing.outages) = (self.policy.retries, self.policy.outages);
        }
    }

    /// Dead letters for a withdrawn head, and for those behind it that are below `end`.
    pub fn drop_from(&mut self, head: KeyHead, end: Option<MessageId>) -> Vec<Letter> {
        let queue = self.queues.get_mut(&head.key).expect("a head has a queue");
        let behind = queue.behind.iter().take_while(|it| end.is_none_or(|end| it.id < end));
        let letter =
            |message| Letter { message, key: Some(Arc::clone(&head.key)), reason: Reason::Dropped };
        let letters =
            Vec::from_iter([&head.message].into_iter().chain(behind).cloned().map(letter));
        queue.dropped = letters.len() - 1;
        letters
    }

    /// Marks a key as parked. Returns the messages that it goes on with, and those that it gives up.
    pub fn park(&mut self, key: &str) -> Option<(Vec<Message>, VecDeque<Message>)> {
        let queue = self.queues.get_mut(key).filter(|queue| !queue.is_parked)?;
        self.blocked -= queue.blocked();
        queue.is_parked = true;
        let rest = queue.behind.split_off(queue.dropped);
        Some(([&queue.head].into_iter().chain(&queue.behind).cloned().collect(), rest))
    }

    /// Forgets the parked keys that have no call or dead letter under way, and returns them.
    pub fn give_up_parked(&mut self) -> Vec<Arc<str>> {
        let (queues, mut keys) = (&mut self.queues, Vec::new());
        let mut stays = |KeyHead { key, .. }: &KeyHead| {
            let is_parked = queues[key].is_parked;
            if is_parked {
                queues.remove(key);
                keys.push(Arc::clone(key));
            }
            !is_parked
        };
        self.ready.retain(&mut stays);
        self.retries.retain(&mut stays);
        self.delayed.retain(|_, head| stays(head));
        self.exhausted.retain(|_, head| stays(head));
        keys
    }

    pub fn queue(&self, key: &str) -> Option<&KeyQueue> {
        self.queues.get(key)
    }

    /// In no order.
    pub fn queues(&self) -> impl Iterator<Item = (&Arc<str>, &KeyQueue)> {
        self.queues.iter()
    }

    pub fn is_exhausted(&self, key: &str) -> bool {
        self.exhausted.contains_key(key)
    }

    /// How many messages that are not parked wait behind a failure of their own key.
    pub fn blocked(&self) -> usize {
        self.blocked
    }

    /// Whether the whole shard waits for an unavailable handler.
    pub fn is_backing_off(&self) -> bool {
        self.backoff_until.is_some()
    }

    /// The same, or it is just trying the handler again.
    pub fn is_in_outage(&self) -> bool {
        self.is_backing_off() || self.unavailable.as_ref().is_some_and(|it| it.outage.is_some())
    }

    pub fn is_empty(&self) -> bool {
        self.queues.is_empty()
    }

    /// Whether it holds messages, with no call or dead letter under way.
    pub fn only_waits(&self) -> bool {
        let waiting =
            self.ready.len() + self.retries.len() + self.delayed.len() + self.exhausted.len();
        !self.is_empty() && self.queues.len() == waiting
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::config::Config;
    use crate::testing::{MINIMAL_CONFIG, id};

    const LATER: Duration = Duration::from_secs(60);

    /// One message per letter of `keys`, numbered from 0.
    fn dispatcher(keys: &str, now: Instant) -> Dispatcher {
        let yaml = MINIMAL_CONFIG.replace("type: discard", "type: discard, max_attempts: 2");
        let mut dispatcher = Dispatcher::new(&Config::parse("test", &yaml, []).unwrap().handler);
        for (n, key) in (0..).zip(keys.chars()) {
            dispatcher.push(&key.to_string(), Message::new(id(n), 0, "x"), false, now);
        }
        dispatcher
    }

    #[test]
    fn a_failing_key_delays_only_itself_until_its_attempts_run_out() {
        let now = Instant::now();
        let mut shard = dispatcher("aabb", now);
        let (a, b) = (shard.pop(Turn::First).unwrap(), shard.pop(Turn::First).unwrap());
        assert!(shard.pop(Turn::First).is_none());
        assert!(shard.failed(a, Failure::retry("boom"), now).is_none());
        shard.succeeded(b.key, now);
        assert_eq!(shard.pop(Turn::First).unwrap().message.id, id(3));
        assert_eq!((shard.queue("a").unwrap().error(), shard.blocked()), (Some("boom"), 2));

        shard.wake(now + LATER);
        assert!(shard.pop(Turn::First).is_none());
        let a = shard.pop(Turn::Retry).unwrap();
        assert_eq!((a.message.id, a.attempts), (id(0), 2));
        let letter = shard.failed(a, Failure::retry("boom"), now).unwrap();
        assert!(
            shard.pop(Turn::First).is_none(),
            "the key waits for its dead letter to be confirmed"
        );
        shard.move_on(letter.key.unwrap(), now);
        assert_eq!((shard.pop(Turn::First).unwrap().message.id, shard.blocked()), (id(1), 0));
    }

    #[test]
    fn a_handler_that_is_unavailable_for_one_key_is_no_outage() {
        let mut now = Instant::now();
        let mut shard = dispatcher("a", now);
        for _ in 0..5 {
            let head = shard.pop(Turn::First).unwrap();
            shard.failed(head, Failure::unavailable("its database is down"), now);
            assert!(!shard.is_in_outage());
            now += LATER;
            shard.wake(now);
        }
    }

    #[test]
    fn an_outage_pauses_the_shard_and_uses_no_attempts() {
        let mut now = Instant::now();
        let mut shard = dispatcher("abc", now);
        for call in 0..20 {
            let head = shard.pop(Turn::First).unwrap();
            assert_eq!(head.attempts, 1);
            assert!(shard.failed(head, Failure::unavailable("down"), now).is_none());
            assert_eq!(shard.has_ready(Turn::First), call == 0);
            now += LATER;
            shard.wake(now);
        }
    }
}
