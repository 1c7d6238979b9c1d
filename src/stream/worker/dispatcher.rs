//! Decides which message of a shard goes next: many keys at once, one at a time per key.
//! It does no I/O, and the time is passed in.

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use tokio::time::Instant;

use crate::config;
use crate::handler::{Failure, FailureKind};
use crate::nsq::{Message, MessageId};
use crate::stream::dead_letter::{Letter, Reason};
use crate::sys::backoff::Backoff;

/// An outage ends for every key at once, so none should sleep long past it.
const MAX_OUTAGE_PAUSE: Duration = Duration::from_secs(2);

/// A key that has waited for less than this is not reported, even if it is failing.
const REPORT_AFTER: Duration = Duration::from_secs(1);

/// The oldest unfinished message of a key.
pub struct KeyHead {
    pub key: Arc<str>,
    pub message: Message,
    /// The number of the next or running attempt.
    pub attempts: u32,
}

/// A key that has a message in progress, and the messages behind that one.
struct KeyQueue {
    behind: VecDeque<Message>,
    /// When its head became the oldest.
    since: Instant,
    failing: Option<Box<Failing>>,
}

impl KeyQueue {
    fn is_stuck(&self, at_least: Duration, now: Instant) -> bool {
        self.failing.is_some() || now - self.since >= at_least
    }
}

struct Failing {
    error: String,
    retries: Backoff,
    outages: Backoff,
}

#[derive(Debug, PartialEq, Eq)]
pub struct Stuck<'a> {
    pub key: &'a str,
    pub waited: Duration,
    pub error: Option<&'a str>,
    /// How many keys have failed or waited as long, this one included.
    pub keys: usize,
}

#[derive(Clone, Copy)]
struct Policy {
    max_attempts: u32,
    retries: Backoff,
    outages: Backoff,
}

impl From<&config::Handler> for Policy {
    fn from(settings: &config::Handler) -> Self {
        Self {
            max_attempts: settings.max_attempts,
            retries: Backoff::new(settings.backoff, settings.max_backoff),
            outages: Backoff::new(settings.backoff, MAX_OUTAGE_PAUSE),
        }
    }
}

pub struct Dispatcher {
    queues: HashMap<Arc<str>, KeyQueue>,
    ready: VecDeque<KeyHead>,
    delayed: BTreeMap<(Instant, MessageId), KeyHead>,
    policy: Policy,
    /// Present from a call that found the handler unavailable until one that it answers.
    outage: Option<Backoff>,
    backoff_until: Option<Instant>,
}

impl Dispatcher {
    pub fn new(settings: &config::Handler) -> Self {
        Self {
            queues: HashMap::new(),
            ready: VecDeque::new(),
            delayed: BTreeMap::new(),
            policy: settings.into(),
            outage: None,
            backoff_until: None,
        }
    }

    /// Takes reloaded settings. Keys that are failing start their backoff over.
    pub fn reload(&mut self, settings: &config::Handler) {
        self.policy = settings.into();
        for failing in self.queues.values_mut().filter_map(|queue| queue.failing.as_mut()) {
            (failing.retries, failing.outages) = (self.policy.retries, self.policy.outages);
        }
    }

    /// Counts each healthy key's wait from `now`, so that a pause does not make it look stuck.
    pub fn restart_clocks(&mut self, now: Instant) {
        self.queues
            .values_mut()
            .filter(|queue| queue.failing.is_none())
            .for_each(|queue| queue.since = now);
    }

    pub fn push(&mut self, key: &str, message: Message, now: Instant) {
        if let Some(queue) = self.queues.get_mut(key) {
            return queue.behind.push_back(message);
        }
        let key: Arc<str> = key.into();
        self.queues.insert(
            Arc::clone(&key),
            KeyQueue { behind: VecDeque::new(), since: now, failing: None },
        );
        self.ready.push_back(KeyHead { key, message, attempts: 1 });
    }

    /// Ends the pauses that are over. Returns when the next one will be.
    pub fn wake(&mut self, now: Instant) -> Option<Instant> {
        self.backoff_until.take_if(|until| *until <= now);
        while let Some(due) = self.delayed.first_entry().filter(|first| first.key().0 <= now) {
            self.ready.push_back(due.remove());
        }
        self.backoff_until.or(self.delayed.keys().next().map(|&(due, _)| due))
    }

    pub fn has_ready(&self) -> bool {
        self.backoff_until.is_none() && !self.ready.is_empty()
    }

    pub fn pop(&mut self) -> Option<KeyHead> {
        self.ready.pop_front_if(|_| self.backoff_until.is_none())
    }

    pub fn succeeded(&mut self, key: Arc<str>, now: Instant) {
        self.outage = None;
        self.move_on(key, now);
    }

    /// Makes the key's next message ready, now that its head is done or dead-lettered.
    pub fn move_on(&mut self, key: Arc<str>, now: Instant) {
        let Some(queue) = self.queues.get_mut(&key) else { return };
        match queue.behind.pop_front() {
            Some(message) => {
                (queue.since, queue.failing) = (now, None);
                self.ready.push_back(KeyHead { key, message, attempts: 1 });
            }
            None => _ = self.queues.remove(&key),
        }
    }

    /// Schedules the next try, or returns a dead letter, behind which the key waits.
    pub fn failed(&mut self, mut head: KeyHead, failure: Failure, now: Instant) -> Option<Letter> {
        let Failure { kind, reason, delay } = failure;
        let queue = self.queues.get_mut(&head.key).expect("a head has a queue");
        let Policy { max_attempts, retries, outages } = self.policy;
        let failing = queue
            .failing
            .get_or_insert_with(|| Box::new(Failing { error: String::new(), retries, outages }));
        failing.error.clone_from(&reason);
        let letter = |head: KeyHead, reason| {
            Some(Letter { message: head.message, key: Some(head.key), reason })
        };

        let was_out = self.outage.take();
        let pause = match kind {
            FailureKind::Reject => return letter(head, Reason::Rejected(reason)),
            FailureKind::Retry | FailureKind::TimedOut
                if (1..=head.attempts).contains(&max_attempts) =>
            {
                return letter(head, Reason::MaxAttempts(reason));
            }
            FailureKind::Retry | FailureKind::TimedOut => {
                head.attempts = head.attempts.saturating_add(1);
                failing.retries.next_pause()
            }
            FailureKind::Unavailable => {
                // One such answer may be about its key. Two in a row, or a delay, pause the shard.
                let outage = self.outage.insert(was_out.unwrap_or(outages));
                let repeated = was_out.is_some() && self.backoff_until.is_none();
                let shard_pause = delay.or_else(|| repeated.then(|| outage.next_pause()));
                self.backoff_until = self.backoff_until.max(shard_pause.map(|pause| now + pause));
                failing.outages.next_pause()
            }
        };
        self.delayed.insert((now + delay.unwrap_or(pause), head.message.id), head);
        None
    }

    pub fn is_stuck(&self, key: &str, at_least: Duration, now: Instant) -> bool {
        self.queues.get(key).is_some_and(|queue| queue.is_stuck(at_least, now))
    }

    /// Takes out a key's head, if it is waiting here rather than running, and ends any pause.
    pub fn withdraw(&mut self, key: &str) -> Option<KeyHead> {
        self.backoff_until = None;
        let delayed = self.delayed.extract_if(.., |_, head| &*head.key == key).next();
        delayed
            .map(|(_, head)| head)
            .or_else(|| self.ready.remove(self.ready.iter().position(|head| &*head.key == key)?))
    }

    /// Whether the whole shard waits for an unavailable handler.
    pub fn is_backing_off(&self) -> bool {
        self.backoff_until.is_some()
    }

    /// Whether it holds messages, with no call or dead letter under way.
    pub fn only_waits(&self) -> bool {
        !self.queues.is_empty() && self.queues.len() == self.ready.len() + self.delayed.len()
    }

    /// The key that has waited longest, among those that have failed or waited for `at_least`.
    pub fn most_stuck(&self, at_least: Duration, now: Instant) -> Option<Stuck<'_>> {
        let stuck = || {
            self.queues.iter().filter(|(_, queue)| {
                queue.is_stuck(at_least, now) && now - queue.since >= REPORT_AFTER
            })
        };
        let (key, queue) =
            stuck().min_by_key(|(key, queue)| (queue.failing.is_none(), queue.since, *key))?;
        let error = queue.failing.as_ref().map(|failing| failing.error.as_str());
        Some(Stuck { key, waited: now - queue.since, error, keys: stuck().count() })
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
            dispatcher.push(
                &key.to_string(),
                Message { id: id(n), timestamp: 0, body: "x".into() },
                now,
            );
        }
        dispatcher
    }

    #[test]
    fn a_failing_key_delays_only_itself_until_its_attempts_run_out() {
        let now = Instant::now();
        let mut shard = dispatcher("aabb", now);
        let (a, b) = (shard.pop().unwrap(), shard.pop().unwrap());
        assert!(shard.pop().is_none());
        assert!(shard.failed(a, Failure::retry("boom"), now).is_none());
        shard.succeeded(b.key, now);
        assert_eq!(shard.pop().unwrap().message.id, id(3));
        let stuck = Stuck { key: "a", waited: REPORT_AFTER, error: Some("boom"), keys: 1 };
        assert_eq!(shard.most_stuck(LATER, now), None);
        assert_eq!(shard.most_stuck(LATER, now + REPORT_AFTER), Some(stuck));

        shard.wake(now + LATER);
        let a = shard.pop().unwrap();
        assert_eq!((a.message.id, a.attempts), (id(0), 2));
        let letter = shard.failed(a, Failure::retry("boom"), now).unwrap();
        assert!(shard.pop().is_none(), "the key waits for its dead letter to be confirmed");
        shard.move_on(letter.key.unwrap(), now);
        assert_eq!(shard.pop().unwrap().message.id, id(1));
    }

    #[test]
    fn an_outage_pauses_the_shard_and_uses_no_attempts() {
        let mut now = Instant::now();
        let mut shard = dispatcher("abc", now);
        for call in 0..20 {
            let head = shard.pop().unwrap();
            assert_eq!(head.attempts, 1);
            assert!(shard.failed(head, Failure::unavailable("down"), now).is_none());
            assert_eq!(shard.has_ready(), call == 0);
            now += LATER;
            shard.wake(now);
        }
    }
}
