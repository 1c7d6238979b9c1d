//! Matches waiting deliveries with consumers that have `RDY` to spare. It does no I/O.

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use bytes::BytesMut;
use tokio::sync::Notify;
use tokio::time::Instant;

use super::protocol::{self, Refusal, refuse};
use super::wire_id::{WireId, id_of};
use crate::handler::erased::timed_out;
use crate::handler::{Delivery, Failure, Reply};

/// As in nsqd, the longest that `TOUCH` can hold a message, unless the consumer's timeout is longer.
pub const MAX_HOLD: Duration = Duration::from_mins(15);

#[derive(Default)]
pub struct ConsumerPool {
    channel: String,
    consumers: BTreeMap<SocketAddr, Consumer>,
    waiting: VecDeque<(Delivery, Reply)>,
}

pub struct Consumer {
    wake: Arc<Notify>,
    msg_timeout: Duration,
    pub rdy: usize,
    closing: bool,
    in_flight: HashMap<WireId, InFlight>,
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
    reply: Reply,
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
    pub fn offer(&mut self, delivery: Delivery, reply: Reply) {
        if !self.has_consumer() {
            return;
        }
        if self.waiting.len() == self.waiting.capacity() {
            self.waiting.retain(|(_, reply)| !reply.is_closed());
        }
        self.waiting.push_back((delivery, reply));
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
        let total = self.waiting.len() + consumer.in_flight.len() + loads.iter().sum::<usize>();
        let (fair, before) = (total.div_ceil(loads.len() + 1), self.waiting.len());
        while consumer.room() > 0
            && consumer.in_flight.len() < fair
            && out.len() < max_bytes
            && let Some((delivery, reply)) = self.waiting.pop_front()
        {
            if delivery.is_wanted(&reply) {
                let id = id_of(&delivery);
                protocol::message(out, &id, &delivery);
                consumer.sent += 1;
                let message = InFlight { reply, number: consumer.sent, sent: now, touched: now };
                consumer.in_flight.insert(id, message);
            }
        }
        if (1..before).contains(&self.waiting.len()) {
            self.wake_consumers();
        }
    }

    /// After `CLS` it gets no more, and may still answer what it has.
    pub fn close(&mut self, who: SocketAddr) {
        self.consumers.entry(who).and_modify(|consumer| consumer.closing = true);
        if !self.has_consumer() {
            self.waiting.clear();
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

    pub fn answer(&mut self, id: &WireId) -> Option<Reply> {
        self.stuck_on = None;
        let message = self.in_flight.remove(id)?;
        self.furthest_answer = self.furthest_answer.max(message.number);
        Some(message.reply)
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
            let _ = late.reply.send(Err(match was_reached {
                true => timed_out(limit),
                false => Failure::unavailable("the consumer has not got to it in its timeout"),
            }));
        }
    }
}

#[cfg(test)]
mod tests {
    use tokio::sync::oneshot;

    use super::*;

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
