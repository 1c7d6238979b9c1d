//! The handler of every member. It takes a random time, fails at times, and records its calls.

use std::collections::BTreeMap;

use fastrand::Rng;

use super::clock::{MILLISECOND, SECOND, Time};
use super::history::Call;
use super::producer::{key_of, number_of};
use crate::handler::Failure;
use crate::key::Keyed;
use crate::nsq::{Message, MessageId};
use crate::records::pack::Source;
use crate::records::{Epoch, Grant};

/// One message in this many is rejected, each time that it comes.
const REJECTED: u64 = 37;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum KeyTrouble {
    Fails,
    Unavailable,
    /// Each call takes 100 ms more.
    Slow,
}

#[derive(Default)]
pub struct Handler {
    pub unavailable_until: Time,
    /// Each key that is in trouble, and until when.
    pub troubles: BTreeMap<u64, (KeyTrouble, Time)>,
    /// All the attempts of one owner at one message are one call, since nothing of its key may
    /// come between them.
    pub calls: Vec<Call>,
    /// Those that have not ended, by their place in `calls`.
    open: BTreeMap<(Grant, MessageId), usize>,
    /// The sum of the times that attempts have taken.
    pub busy_for: Time,
    is_packed: bool,
    /// The message that each ID of a shard, and each source ID, was first seen with.
    names: BTreeMap<String, u64>,
}

pub fn is_rejected(n: u64) -> bool {
    n % REJECTED == REJECTED - 1
}

impl Handler {
    pub fn new(is_packed: bool) -> Self {
        Self { is_packed, ..Self::default() }
    }

    fn check_names(&mut self, grant: Grant, message: &Message) {
        assert_eq!(message.source.is_some(), self.is_packed);
        let n = number_of(&message.body).expect("only a message with a key is handled");
        let source = message.source.as_deref().map(Source::name);
        for name in source.into_iter().chain([format!("{} {}", grant.shard, message.id)]) {
            assert_eq!(*self.names.entry(name).or_insert(n), n, "two messages have one name");
        }
    }

    /// Returns when the attempt will end.
    pub fn start(
        &mut self,
        member: usize,
        grant: Grant,
        message: &Message,
        now: Time,
        rng: &mut Rng,
    ) -> Time {
        self.check_names(grant, message);
        if let Some(&first) = self.open.get(&(grant, message.id)) {
            let Call { shard, epoch, n, .. } = self.calls[first];
            let is_stale = self.calls.iter().any(|it| it.shard == shard && it.epoch > epoch);
            assert!(!is_stale, "message {n} is retried after its shard has passed to a new owner");
        }
        self.open.entry((grant, message.id)).or_insert_with(|| {
            let (shard, Epoch(epoch)) = (grant.shard.0.into(), grant.epoch);
            let n = number_of(&message.body).expect("only a message with a key is handled");
            let published = message.timestamp as u64;
            self.calls.push(Call { member, shard, epoch, n, published, start: now, end: None });
            self.calls.len() - 1
        });
        let is_slow = self.trouble(message, now) == Some(KeyTrouble::Slow);
        let takes = 1
            + u64::from(is_slow) * 100 * MILLISECOND
            + match rng.u16(..500) {
                0 => rng.u64(..5 * SECOND),
                1..10 => rng.u64(..200 * MILLISECOND),
                10..200 => rng.u64(..2 * MILLISECOND),
                _ => 0,
            };
        self.busy_for += takes;
        now + takes
    }

    pub fn end(
        &mut self,
        grant: Grant,
        message: &Message,
        now: Time,
        rng: &mut Rng,
    ) -> Result<(), Failure> {
        if now < self.unavailable_until {
            return Err(Failure::unavailable("an outage"));
        }
        match self.trouble(message, now) {
            Some(KeyTrouble::Fails) => return Err(Failure::retry("a bad key")),
            Some(KeyTrouble::Unavailable) => return Err(Failure::unavailable("a bad key")),
            _ if rng.u8(..50) == 0 => return Err(Failure::retry("bad luck")),
            _ => {}
        }
        let call = &mut self.calls[self.open.remove(&(grant, message.id)).expect("it has started")];
        call.end = Some(now);
        if is_rejected(call.n) { Err(Failure::reject("a bad message")) } else { Ok(()) }
    }

    fn trouble(&self, message: &Message, now: Time) -> Option<KeyTrouble> {
        let Keyed::By(key) = key_of(&message.body) else { return None };
        let &(trouble, until) = self.troubles.get(&key.parse().ok()?)?;
        (now < until).then_some(trouble)
    }
}
