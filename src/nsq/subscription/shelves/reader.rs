//! Takes one shelf in flight, proves that it has all of it, and finishes its packs.
//!
//! Once the shelf is whole its messages are in memory, so a connection that is lost after that is
//! not replaced. Finishing packs then only spares a successor some duplicates.

use std::time::Duration;

use tokio::time::Instant;

use super::{BALLAST, ReaderAction as Action};
use crate::nsq::codec::Command;
use crate::nsq::subscription::held::{Arrival, Held};
use crate::nsq::subscription::links::{Demand, Links};
use crate::nsq::subscription::overcount::Overcount;
use crate::nsq::subscription::pending::Pending;
use crate::nsq::subscription::recovery::{OwnCounts, Recovery, Risk, Verdict, Wait};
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
    Opening {
        expected: u64,
    },
    Loading {
        expected: u64,
        recovery: Recovery,
        short_since: Option<Instant>,
    },
    Loaded,
    /// Another client kept some of it, so the shelf must stay.
    GivenUp,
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
        !matches!(self.step, Step::Loaded | Step::GivenUp)
    }

    pub fn is_whole(&self) -> bool {
        matches!(self.step, Step::Loaded)
    }

    /// Whether every pack of it has been finished.
    pub fn is_done(&self) -> bool {
        !self.is_loading() && self.held.len() == 0
    }

    /// Whether nsqd lets it take no more until some packs are finished.
    pub fn is_full(&self) -> bool {
        self.is_loading() && self.links.len() > 0 && self.held.in_flight() >= self.links.max_rdy
    }

    pub fn long_wait(&self, now: Instant) -> Option<Wait> {
        let Step::Loading { recovery, .. } = &self.step else { return None };
        recovery.long_wait(now)
    }

    pub fn on_opened(&mut self, limits: ServerLimits, now: Instant) {
        let Step::Opening { expected } = self.step else { return };
        let recovery = Recovery::new(self.held.msg_timeout, now);
        self.step = Step::Loading { expected, recovery, short_since: None };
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
        self.links.note_message(0);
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

    /// Returns the risk, if it gives up on having all of the shelf.
    pub fn on_snapshot(&mut self, snapshot: &ChannelSnapshot, now: Instant) -> Option<Risk> {
        let Pending::Sent(own) = self.reading else { return None };
        self.reading = Pending::Idle;
        let Step::Loading { expected, recovery, short_since } = &mut self.step else {
            self.step = Step::Opening { expected: snapshot.queued + snapshot.in_flight as u64 };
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
            Verdict::Gather(_) | Verdict::Verify => {}
            Verdict::Whole(_) => {
                let is_short = own.received < *expected
                    && now - *short_since.get_or_insert(now) < SHORTFALL_PATIENCE;
                if snapshot.queued == 0 && !is_short {
                    self.step = Step::Loaded;
                }
            }
            Verdict::GiveUp(risk) => {
                self.step = Step::GivenUp;
                return Some(risk);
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
                Some(packs)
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
        if self.links.len() > 0 {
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
        for id in std::mem::take(&mut self.finished) {
            if self.held.finish(id, now).is_some() {
                self.send(Command::Fin(id));
            }
        }
    }

    fn send(&mut self, command: Command<'static>) {
        self.actions.push(Action::Send(command));
    }
}
