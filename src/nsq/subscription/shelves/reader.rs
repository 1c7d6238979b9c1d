//! Takes one shelf in flight, proves that it has all of it, and finishes its packs.
//!
//! Once the shelf is whole its messages are in memory, so a connection that is lost after that is
//! not replaced. Finishing packs then only spares a successor some duplicates.

use std::time::Duration;

use tokio::time::Instant;

use super::{BALLAST, ReaderAction as Action, ShelfFault};
use crate::nsq::codec::Command;
use crate::nsq::subscription::held::{Arrival, Held};
use crate::nsq::subscription::links::{Demand, Links};
use crate::nsq::subscription::overcount::Overcount;
use crate::nsq::subscription::pending::Pending;
use crate::nsq::subscription::recovery::{OwnCounts, Recovery, Verdict, Wait};
use crate::nsq::subscription::snapshot::ChannelSnapshot;
use crate::nsq::{Message, MessageId, ServerLimits};
use crate::sys::backoff::Backoff;

/// How long fewer messages than were counted must prove to be all. A crash of nsqd, or a late
/// `FIN` of an earlier reader, makes the count too high.
const SHORTFALL_PATIENCE: Duration = Duration::from_secs(1);
/// Only packs that were finished on a connection that is lost can come again.
const MAX_TOMBSTONES: usize = 10_000;

enum Step {
    /// Reads how much is on the shelf while its topic is still paused, and so nothing moves.
    Counting,
    Opening(Count),
    Loading {
        count: Count,
        recovery: Recovery,
        short_since: Option<Instant>,
    },
    Loaded,
}

#[derive(Clone, Copy)]
struct Count {
    /// What should arrive.
    expected: u64,
    /// What the channel should have been given once the topic is empty.
    channel_count: u64,
}

pub struct Reader {
    step: Step,
    held: Held,
    links: Links,
    overcount: Overcount,
    /// Packs that are settled, and not yet finished in nsqd.
    finished: Vec<MessageId>,
    largest_pack: usize,
    reading: Pending<OwnCounts>,
    backoff: Backoff,
    pub failure: Option<String>,
    actions: Vec<Action>,
}

impl Reader {
    pub fn new(msg_timeout: Duration, now: Instant) -> Self {
        Self {
            step: Step::Counting,
            held: Held::new(msg_timeout, MAX_TOMBSTONES),
            links: Links::default(),
            overcount: Overcount::default(),
            finished: Vec::new(),
            largest_pack: 1,
            reading: Pending::Due(now),
            backoff: Backoff::RECONNECT,
            failure: None,
            actions: Vec::new(),
        }
    }

    pub fn is_loading(&self) -> bool {
        !matches!(self.step, Step::Loaded)
    }

    pub fn is_connected(&self) -> bool {
        self.links.len() > 0
    }

    /// Whether every pack of it has been finished.
    pub fn is_done(&self) -> bool {
        !self.is_loading() && self.held.len() == 0
    }

    /// Whether nsqd lets it take no more until some packs are finished.
    pub fn is_full(&self) -> bool {
        self.is_loading() && self.is_connected() && self.held.in_flight() >= self.links.max_rdy
    }

    pub fn long_wait(&self, now: Instant) -> Option<Wait> {
        let Step::Loading { recovery, .. } = &self.step else { return None };
        recovery.long_wait(now)
    }

    pub fn on_opened(&mut self, limits: ServerLimits, probes: u64, now: Instant) {
        let Step::Opening(Count { expected, channel_count }) = self.step else { return };
        let count = Count { expected: expected + probes, channel_count: channel_count + probes };
        let recovery = Recovery::new(self.held.msg_timeout, now);
        self.step = Step::Loading { count, recovery, short_since: None };
        self.links.add();
        (self.links.max_rdy, self.failure) = (limits.max_rdy_count, None);
        self.held.max_hold = Duration::from_millis(limits.max_msg_timeout);
    }

    pub fn on_failure(&mut self, error: String, now: Instant) {
        self.actions.push(Action::Disconnect);
        (self.links, self.overcount) = Default::default();
        self.held.lose_links();
        if self.is_loading() {
            (self.step, self.failure) = (Step::Counting, Some(error));
            self.reading = Pending::Due(now + self.backoff.next_pause());
        }
    }

    /// Returns whether it is a pack that has not been seen before.
    pub fn on_message(&mut self, message: &Message, now: Instant) -> bool {
        self.links.note_message(0, now);
        self.overcount.note_arrival();
        if !self.is_loading() {
            return false;
        }
        let is_ballast = message.body.iter().all(|&byte| byte == BALLAST);
        match if is_ballast { Arrival::AlreadyFinished } else { self.held.arrive(message, 0, now) }
        {
            Arrival::New => {
                self.largest_pack = self.largest_pack.max(message.body.len());
                return true;
            }
            Arrival::Redelivery => {}
            Arrival::AlreadyFinished => self.send(Command::Fin(message.id)),
        }
        false
    }

    pub fn on_expired(&mut self, id: MessageId) {
        self.held.expired(id, 0);
        self.gather_again();
    }

    pub fn on_snapshot(&mut self, snapshot: &ChannelSnapshot, now: Instant) -> Option<ShelfFault> {
        let Pending::Sent(own) = self.reading else { return None };
        self.reading = Pending::Idle;
        let Step::Loading { count, recovery, short_since } = &mut self.step else {
            self.step = Step::Opening(Count {
                expected: snapshot.queued + snapshot.in_flight as u64,
                channel_count: snapshot.channel_count + snapshot.queued - snapshot.in_channel,
            });
            self.actions.push(Action::Open);
            return None;
        };
        if self.overcount.is_proved_by(snapshot, now) {
            self.on_failure("nsqd counts messages in flight that it does not have".into(), now);
            return None;
        }
        match recovery.observe(snapshot, own, now) {
            // A writer that was frozen can pause it again.
            Verdict::Gather(Wait::Paused) => self.on_failure("the shelf is paused".into(), now),
            // No other client has any business on a shelf, so it is waited out.
            Verdict::Gather(_) | Verdict::Verify | Verdict::GiveUp(_) => {}
            Verdict::Whole(_) => {
                let is_short = own.received < count.expected;
                let is_awaited =
                    is_short && now - *short_since.get_or_insert(now) < SHORTFALL_PATIENCE;
                if snapshot.queued == 0 && !is_awaited {
                    let dropped = count.channel_count.saturating_sub(snapshot.channel_count);
                    self.step = Step::Loaded;
                    return (is_short && dropped > 0).then_some(ShelfFault::Dropped(dropped));
                }
            }
        }
        None
    }

    pub fn finish(&mut self, pack: MessageId) {
        self.finished.push(pack);
    }

    /// `room` is how many more bytes it may take. Returns when its next reading is due.
    pub fn advance(&mut self, room: usize, now: Instant) -> Option<Instant> {
        let demand = match &self.step {
            Step::Loading { recovery, .. } if recovery.is_verifying() => None,
            // It doubles from 1, since the size of the packs is unknown until one has come.
            Step::Loading { .. } => {
                let packs =
                    room.div_ceil(self.largest_pack).min(self.links.received() as usize + 1);
                Some(packs.min(self.links.room(self.largest_pack, now)))
            }
            _ => Some(0),
        };
        // After a crash, nsqd can show a depth of 0 for a queue until it is read from.
        if demand == Some(0) || self.is_full() {
            self.forget_readings();
        }
        if demand.is_some() {
            self.send_finishes(now);
        }
        let demand = Demand::Gather(self.held.len() + demand.unwrap_or(0));
        let changes = self.links.rdy_changes(demand, &self.held);
        self.actions.extend(changes.map(|(_, rdy)| Action::Send(Command::Rdy(rdy))));
        if let (Pending::Idle, Step::Loading { recovery, .. }) = (self.reading, &self.step) {
            self.reading =
                Pending::Due(now + self.overcount.limit_pause(recovery.next_reading(now)));
        }
        let own = || OwnCounts::new(&self.held, &self.links, None);
        if self.reading.send_if_due(now, own) {
            self.actions.push(Action::ReadSnapshot);
        }
        self.reading.due_at()
    }

    pub fn touch(&mut self, now: Instant) {
        let is_verifying =
            matches!(&self.step, Step::Loading { recovery, .. } if recovery.is_verifying());
        let before = self.actions.len();
        let due = self.held.touch(is_verifying, now);
        self.actions.extend(due.map(|(_, id)| Action::Send(Command::Touch(id))));
        if is_verifying && self.actions.len() > before {
            self.gather_again();
        }
    }

    /// Gives the packs that are left back to nsqd.
    pub fn close(&mut self, now: Instant) {
        if self.is_connected() {
            self.send(Command::Cls);
        }
        self.send_finishes(now);
        self.actions
            .extend(self.held.all_in_flight().map(|(_, id)| Action::Send(Command::Req(id))));
    }

    pub fn take_actions(&mut self) -> Vec<Action> {
        std::mem::take(&mut self.actions)
    }

    fn gather_again(&mut self) {
        if let Step::Loading { .. } = self.step {
            self.forget_readings();
            self.reading = Pending::Idle;
        }
    }

    fn forget_readings(&mut self) {
        if let Step::Loading { recovery, .. } = &mut self.step {
            *recovery = recovery.restarted();
        }
    }

    fn send_finishes(&mut self, now: Instant) {
        let due = self.held.finish(self.finished.drain(..), now);
        self.actions.extend(due.map(|(_, id)| Action::Send(Command::Fin(id))));
    }

    fn send(&mut self, command: Command<'static>) {
        self.actions.push(Action::Send(command));
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::message;

    /// Counts 3 on a shelf, probes it, and receives `arriving`, which is all that the channel got.
    fn load(arriving: u64) -> (Duration, Option<ShelfFault>) {
        let start = Instant::now();
        let (mut reader, mut now) = (Reader::new(Duration::from_mins(1), start), start);
        reader.advance(1, now);
        reader.on_snapshot(&ChannelSnapshot { queued: 3, ..ChannelSnapshot::default() }, now);
        reader.on_opened(ServerLimits { max_rdy_count: 10, max_msg_timeout: 900_000 }, 1, now);
        (1..=arriving)
            .for_each(|n| _ = reader.on_message(&Message { body: "x".into(), ..message(n) }, now));
        let snapshot = ChannelSnapshot {
            channel_count: arriving,
            in_flight: arriving as usize,
            ..ChannelSnapshot::default()
        };
        loop {
            now = reader.advance(1, now).unwrap_or(now);
            reader.advance(1, now);
            let fault = reader.on_snapshot(&snapshot, now);
            if !reader.is_loading() {
                return (now - start, fault);
            }
        }
    }

    #[test]
    fn a_shelf_that_is_one_short_is_awaited_and_then_reported() {
        assert!(matches!(load(4), (took, None) if took < SHORTFALL_PATIENCE));
        assert!(
            matches!(load(3), (took, Some(ShelfFault::Dropped(1))) if took >= SHORTFALL_PATIENCE)
        );
    }
}
