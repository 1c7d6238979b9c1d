//! Matches waiting deliveries with consumers that have `RDY` to spare. It does no I/O.

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use bytes::BytesMut;
use tokio::sync::Notify;
use tokio::time::Instant;

use super::protocol::{self, Refusal, refuse};
use super::run::Caller;
use super::wire_id::{WireId, id_of};
use crate::handler::erased::timed_out;
use crate::handler::{Delivery, Failure, Reply};

/// As in nsqd, the longest that `TOUCH` can hold a message, unless the consumer's timeout is longer.
pub const MAX_HOLD: Duration = Duration::from_mins(15);

#[derive(Default)]
pub struct ConsumerPool {
    channel: String,
    consumers: BTreeMap<SocketAddr, Consumer>,
    waiting: VecDeque<(Delivery, Caller)>,
    /// The length of `waiting`, for the rate limit.
    pub queued: Arc<AtomicUsize>,
}

pub struct Consumer {
    wake: Arc<Notify>,
    msg_timeout: Duration,
    pub rdy: usize,
    closing: bool,
    in_flight: HashMap<WireId, InFlight>,
    /// These continue runs that it has, and wait for its `RDY`.
    assigned: VecDeque<(Delivery, Caller)>,
    /// How many messages it has been sent.
    sent: u64,
    /// The number of the furthest message that it has answered or touched.
    furthest_answer: u64,
    /// Whether it has said nothing since a message timed out.
    pub is_silent: bool,
    /// The message that it seems to hang on, until it answers or touches any.
    stuck_on: Option<WireId>,
}

struct InFlight {
    caller: Caller,
    /// Its place among those sent to this consumer, from 1.
    number: u64,
    sent: Instant,
    touched: Instant,
}

impl ConsumerPool {
    pub fn subscribe(
        &mut self,
        who: SocketAddr,
        channel: &str,
        msg_timeout: Duration,
        wake: Arc<Notify>,
    ) -> Result<(), Refusal> {
        if self.has_consumer() && channel != self.channel {
            return refuse(format!(
                "E_SUB_FAILED channel {} has consumers, and nsqshard serves one channel at a time",
                self.channel
            ));
        }
        channel.clone_into(&mut self.channel);
        self.consumers.insert(
            who,
            Consumer {
                wake,
                msg_timeout,
                rdy: 0,
                closing: false,
                in_flight: HashMap::new(),
                assigned: VecDeque::new(),
                sent: 0,
                furthest_answer: 0,
                is_silent: false,
                stuck_on: None,
            },
        );
        Ok(())
    }

    pub fn len(&self) -> usize {
        self.consumers.len()
    }

    pub fn has_taker(&self) -> bool {
        self.consumers.values().any(|consumer| !consumer.closing && consumer.rdy > 0)
    }

    fn has_consumer(&self) -> bool {
        self.consumers.values().any(|consumer| !consumer.closing)
    }

    pub fn consumer(&mut self, who: SocketAddr) -> Option<&mut Consumer> {
        self.consumers.get_mut(&who)
    }

    /// With no consumer the reply is dropped, which the caller reads as unavailable.
    pub fn offer(&mut self, mut delivery: Delivery, reply: Reply) {
        let caller = Caller::new(reply, delivery.run.take());
        if !self.has_consumer() {
            return;
        }
        if self.waiting.len() == self.waiting.capacity() {
            self.waiting.retain(|(_, caller)| !caller.reply.is_closed());
        }
        self.waiting.push_back((delivery, caller));
        self.queued.store(self.waiting.len(), Relaxed);
        if self.waiting.len() == 1 {
            self.wake_consumers();
        }
    }

    fn wake_consumers(&self) {
        self.consumers.values().filter(|it| it.room() > 0).for_each(|it| it.wake.notify_one());
    }

    /// Encodes the waiting deliveries that fall to `who`. The least busy consumer is served first,
    /// so that work spreads over all of them.
    pub fn take(&mut self, who: SocketAddr, out: &mut BytesMut, max_bytes: usize, now: Instant) {
        let others = self.consumers.iter().filter(|(other, it)| **other != who && it.room() > 0);
        let loads: Vec<_> = others.map(|(_, it)| it.in_flight.len()).collect();
        let Some(consumer) = self.consumers.get_mut(&who) else { return };
        if consumer.rdy == 0 && consumer.in_flight.is_empty() && !consumer.assigned.is_empty() {
            return self.give_back_assigned(who);
        }
        let has_room = |it: &Consumer, out: &BytesMut| it.room() > 0 && out.len() < max_bytes;
        while has_room(consumer, out)
            && let Some((delivery, caller)) = consumer.assigned.pop_front()
        {
            consumer.send(&delivery, caller, out, now);
        }
        let total = self.waiting.len() + consumer.in_flight.len() + loads.iter().sum::<usize>();
        let (fair, before) = (total.div_ceil(loads.len() + 1), self.waiting.len());
        let mut for_others = Vec::new();
        while has_room(consumer, out)
            && consumer.in_flight.len() < fair
            && let Some((delivery, mut caller)) = self.waiting.pop_front()
        {
            match caller.assign(who) {
                holder if holder == who => consumer.send(&delivery, caller, out, now),
                holder => for_others.push((holder, delivery, caller)),
            }
        }
        for (holder, delivery, caller) in for_others {
            if let Some(other) = self.consumers.get_mut(&holder).filter(|it| !it.closing) {
                other.assigned.push_back((delivery, caller));
                other.wake.notify_one();
            }
        }
        self.queued.store(self.waiting.len(), Relaxed);
        if (1..before).contains(&self.waiting.len()) {
            self.wake_consumers();
        }
    }

    /// For a consumer that has backed off, so that others can go on with its runs.
    fn give_back_assigned(&mut self, who: SocketAddr) {
        let assigned = self.consumers.get_mut(&who).map(|it| std::mem::take(&mut it.assigned));
        for (delivery, mut caller) in assigned.into_iter().flatten().rev() {
            caller.unassign();
            self.waiting.push_front((delivery, caller));
        }
        self.wake_consumers();
    }

    /// After `CLS` it gets no more, and may still answer what it has.
    pub fn close(&mut self, who: SocketAddr) {
        self.consumers
            .entry(who)
            .and_modify(|it| (it.closing, it.assigned) = (true, VecDeque::new()));
        if !self.has_consumer() {
            self.waiting.clear();
            self.queued.store(0, Relaxed);
        }
        self.wake_consumers();
    }

    pub fn remove(&mut self, who: SocketAddr) {
        self.consumers.remove(&who);
        self.close(who);
    }
}

impl Consumer {
    fn room(&self) -> usize {
        if self.closing { 0 } else { self.rdy.saturating_sub(self.in_flight.len()) }
    }

    fn send(&mut self, delivery: &Delivery, caller: Caller, out: &mut BytesMut, now: Instant) {
        if delivery.is_wanted(&caller.reply) && !caller.is_behind_a_failure() {
            let id = id_of(delivery);
            protocol::message(out, &id, delivery);
            self.sent += 1;
            self.in_flight
                .insert(id, InFlight { caller, number: self.sent, sent: now, touched: now });
        }
    }

    pub fn answer(&mut self, id: &WireId) -> Option<Caller> {
        self.stuck_on = None;
        let message = self.in_flight.remove(id)?;
        self.furthest_answer = self.furthest_answer.max(message.number);
        Some(message.caller)
    }

    pub fn touch(&mut self, id: &WireId, now: Instant) -> bool {
        self.stuck_on = None;
        let Some(message) = self.in_flight.get_mut(id) else { return false };
        message.touched = now;
        self.furthest_answer = self.furthest_answer.max(message.number);
        true
    }

    /// A message may wait in the socket, or in the client's buffer behind one that hangs. So it
    /// uses an attempt only if the consumer has got past it, or had nothing before it to work on.
    pub fn expire(&mut self, now: Instant) {
        let limit = self.msg_timeout;
        let oldest = self.in_flight.iter().min_by_key(|(_, it)| it.number).map(|(id, _)| *id);
        // A client answers heartbeats even while its handler hangs.
        let in_hand = self.stuck_on.or(oldest).filter(|_| !self.is_silent);
        let is_late = |_: &WireId, it: &mut InFlight| {
            now - it.touched > limit || now - it.sent > MAX_HOLD.max(limit)
        };
        for (id, late) in self.in_flight.extract_if(is_late) {
            self.is_silent = true;
            self.stuck_on = self.stuck_on.or(in_hand.filter(|it| *it == id));
            let was_reached = late.number <= self.furthest_answer || Some(id) == in_hand;
            late.caller.answer(Err(match was_reached {
                true => timed_out(limit),
                false => Failure::unavailable("the consumer has not got to it in its timeout"),
            }));
        }
    }
}

#[cfg(test)]
mod tests {
    use std::net::{IpAddr, Ipv4Addr};

    use tokio::sync::oneshot;

    use super::*;
    use crate::handler::Run;

    const TIMEOUT: Duration = Duration::from_secs(1);

    /// Sends three messages and lets them time out. Returns `A` for each that used an attempt.
    fn attempts(
        pool: &mut ConsumerPool,
        who: SocketAddr,
        ids: [u64; 3],
        touched: Option<usize>,
    ) -> String {
        let (deliveries, now) = (ids.map(|id| Delivery::new("k", "").with_id(id)), Instant::now());
        let calls = deliveries.clone().map(|delivery| {
            let (reply, call) = oneshot::channel();
            pool.offer(delivery, reply);
            call
        });
        pool.take(who, &mut BytesMut::new(), usize::MAX, now);
        let consumer = pool.consumer(who).unwrap();
        if let Some(index) = touched {
            assert!(consumer.touch(&id_of(&deliveries[index]), now));
        }
        consumer.expire(now + 2 * TIMEOUT);
        let failures = calls.map(|mut call| call.try_recv().unwrap().unwrap_err());
        failures.iter().map(|failure| if failure.is_retry() { 'A' } else { '-' }).collect()
    }

    const FIRST: SocketAddr = SocketAddr::new(IpAddr::V4(Ipv4Addr::LOCALHOST), 1);
    const SECOND: SocketAddr = SocketAddr::new(IpAddr::V4(Ipv4Addr::LOCALHOST), 2);

    /// A run of three messages, of which the first consumer has the first, and has no more `RDY`.
    fn begun_run() -> (ConsumerPool, [oneshot::Receiver<Result<(), Failure>>; 3]) {
        let (mut pool, run) = (ConsumerPool::default(), Some(Run::default()));
        for (who, rdy) in [(FIRST, 1), (SECOND, 9)] {
            pool.subscribe(who, "c", TIMEOUT, Arc::default()).unwrap();
            pool.consumer(who).unwrap().rdy = rdy;
        }
        let calls = [1, 2, 3].map(|id| {
            let (reply, call) = oneshot::channel();
            pool.offer(Delivery { run: run.clone(), ..Delivery::new("k", "").with_id(id) }, reply);
            call
        });
        assert_eq!(in_flight(&mut pool), [vec![1], vec![]]);
        (pool, calls)
    }

    /// Lets each consumer take what it can, and returns what each has, in the order sent.
    fn in_flight(pool: &mut ConsumerPool) -> [Vec<u8>; 2] {
        [FIRST, SECOND].map(|who| {
            pool.take(who, &mut BytesMut::new(), usize::MAX, Instant::now());
            let messages = pool.consumers.get(&who).into_iter().flat_map(|it| &it.in_flight);
            BTreeMap::from_iter(messages.map(|(id, it)| (it.number, id[15] - b'0')))
                .into_values()
                .collect()
        })
    }

    fn answer_the_first(pool: &mut ConsumerPool, result: Result<(), Failure>) {
        pool.consumer(FIRST).unwrap().answer(b"0000000000000001").unwrap().answer(result);
    }

    #[test]
    fn a_run_stays_with_its_consumer_unless_that_has_answered_all_and_backed_off() {
        for (rdy, expected) in [(2, [vec![2, 3], vec![]]), (0, [vec![], vec![2, 3]])] {
            let (mut pool, _calls) = begun_run();
            answer_the_first(&mut pool, Ok(()));
            pool.consumer(FIRST).unwrap().rdy = rdy;
            assert_eq!(in_flight(&mut pool), expected);
        }
    }

    #[test]
    fn it_says_how_many_wait_for_rdy() {
        let (mut pool, _calls) = begun_run();
        pool.offer(Delivery::new("other", ""), oneshot::channel().0);
        assert_eq!(pool.queued.load(Relaxed), 1);
        in_flight(&mut pool);
        assert_eq!(pool.queued.load(Relaxed), 0);
    }

    #[test]
    fn nothing_more_of_a_run_is_sent_after_a_failure_or_a_disconnect() {
        let endings: [fn(&mut ConsumerPool); 2] =
            [|pool| answer_the_first(pool, Err(Failure::retry("no"))), |pool| pool.remove(FIRST)];
        for end in endings {
            let (mut pool, mut calls) = begun_run();
            end(&mut pool);
            assert!(in_flight(&mut pool).concat().is_empty());
            assert_eq!(calls[2].try_recv().unwrap_err(), oneshot::error::TryRecvError::Closed);
        }
    }

    #[test]
    fn a_timeout_uses_an_attempt_only_if_the_consumer_has_got_to_the_message() {
        let (mut pool, who) = (ConsumerPool::default(), SocketAddr::from(([127, 0, 0, 1], 1)));
        pool.subscribe(who, "c", TIMEOUT, Arc::default()).unwrap();
        pool.consumer(who).unwrap().rdy = 3;
        assert_eq!(attempts(&mut pool, who, [1, 2, 3], None), "A--");
        assert_eq!(attempts(&mut pool, who, [1, 2, 3], None), "---", "it has been silent since");
        for (ids, used) in [([2, 1, 3], "-A-"), ([2, 3, 4], "---")] {
            pool.consumer(who).unwrap().is_silent = false;
            assert_eq!(
                attempts(&mut pool, who, ids, None),
                used,
                "it has answered only a heartbeat"
            );
        }
        assert_eq!(attempts(&mut pool, who, [1, 2, 3], Some(1)), "AA-");
    }
}
