//! Matches waiting deliveries with consumers that have `RDY` to spare. It does no I/O.

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use bytes::BytesMut;
use tokio::sync::Notify;
use tokio::time::Instant;

use super::protocol::{self, Refusal, WireId, refuse};
use crate::handler::erased::timed_out;
use crate::handler::{Delivery, Reply};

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
}

struct InFlight {
    reply: Reply,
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
            Consumer { wake, msg_timeout, rdy: 0, closing: false, in_flight: HashMap::new() },
        );
        Ok(())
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
                let id = protocol::id_of(&delivery);
                protocol::message(out, &id, &delivery);
                consumer.in_flight.insert(id, InFlight { reply, sent: now, touched: now });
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
        self.in_flight.remove(id).map(|message| message.reply)
    }

    pub fn touch(&mut self, id: &WireId, now: Instant) -> bool {
        self.in_flight.get_mut(id).map(|message| message.touched = now).is_some()
    }

    pub fn expire(&mut self, now: Instant) {
        let limit = self.msg_timeout;
        let is_late = |_: &WireId, it: &mut InFlight| {
            now - it.touched > limit || now - it.sent > MAX_HOLD.max(limit)
        };
        self.in_flight
            .extract_if(is_late)
            .for_each(|(_, late)| _ = late.reply.send(Err(timed_out(limit))));
    }
}
