//! How a subscription connects, reconnects, drains and closes.

use std::time::Duration;

use tokio::time::Instant;

use super::{
    Action, Observation, Obstacle, Order, Pending, Phase, SubscriptionMachine, mark_covers_shelves,
};
use crate::nsq::ServerLimits;
use crate::nsq::codec::Command;
use crate::nsq::subscription::recovery::OwnCounts;
use crate::nsq::subscription::spill::SpillWatch;
use crate::records::Mark;

/// How long a handover may go on once the caller has gone. It is part of what a shutdown is allowed
/// beyond its drain.
const HANDOVER_TIMEOUT: Duration = Duration::from_secs(1);

impl SubscriptionMachine {
    pub(super) fn on_opened(
        &mut self,
        opened: Result<(ServerLimits, usize), String>,
        now: Instant,
    ) {
        self.opening = Pending::Idle;
        match opened {
            Ok(_) if self.links.len() > 0 => self.links.add(),
            Ok((limits, mem_queue_size)) => self.on_first_link(limits, mem_queue_size, now),
            Err(error) if self.links.len() == 0 => self.reconnect(error, now),
            Err(error) => match self.links.spare_failed(&error) {
                Some(pause) => self.opening = Pending::Due(now + pause),
                None => self.report(Observation::NoSpareLink(error)),
            },
        }
    }

    fn on_first_link(&mut self, limits: ServerLimits, mem_queue_size: usize, now: Instant) {
        self.links.add();
        self.links.max_rdy = limits.max_rdy_count;
        self.held.max_hold = Duration::from_millis(limits.max_msg_timeout);
        (self.watch, self.failure) = (SpillWatch::new(mem_queue_size), None);
        match self.phase {
            Phase::Subscribing { inherited }
                if !self.latest.is_disturbed(inherited, mem_queue_size) =>
            {
                self.watch.begin(&self.latest);
                (self.phase, self.is_inheriting) = (Phase::Merging, false);
            }
            _ => self.disturb(now),
        }
    }

    /// What the caller already has stays valid: it is older than anything that the links stranded.
    pub(super) fn reconnect(&mut self, error: String, now: Instant) {
        self.report(Observation::Reconnecting);
        self.actions.push(Action::Disconnect);
        self.links.lose_all();
        self.held.lose_links();
        self.unpacker.note_stranded(self.held.highest());
        (self.overcount, self.locator) = Default::default();
        self.opening = Pending::Idle;
        (self.failure, self.tick_at) = (Some(Obstacle::NoConnection(error)), now);
        let retry_at = now + self.backoff.next_pause();
        if let Phase::Inspecting { inherited } | Phase::Subscribing { inherited } = self.phase {
            (self.phase, self.reading) = (Phase::Inspecting { inherited }, Pending::Due(retry_at));
            return;
        }
        self.disturb(now);
        if let Phase::Recovering(recovery) = &self.phase {
            (self.phase, self.opening) =
                (Phase::Reconnecting(recovery.restarted()), Pending::Due(retry_at));
        } else if matches!(self.phase, Phase::Draining { .. }) {
            // With no link, nothing can be finished any more.
            self.report(Observation::Obstacle(self.failure.clone()));
            self.hand_over(Mark::Dirty, now);
        }
    }

    pub(super) fn drain(&mut self, now: Instant) {
        let order = match self.phase {
            Phase::Passing => Order::Watched,
            Phase::Merging => Order::Proved,
            Phase::Recovering(_) => Order::Disturbed,
            Phase::Draining { .. } | Phase::HandingOver { .. } => return,
            _ => return self.hand_over(Mark::Dirty, now),
        };
        self.stop_taking();
        self.phase = Phase::Draining { order, unanswered: self.links.len() };
    }

    fn stop_taking(&mut self) {
        if !matches!(self.phase, Phase::Draining { .. } | Phase::HandingOver { .. }) {
            self.actions.push(Action::CancelOpen);
            self.actions.extend((0..self.links.len()).map(|link| Action::Send(link, Command::Cls)));
        }
        (self.reading, self.opening) = (Pending::Idle, Pending::Idle);
    }

    /// After `SUB`, only `CLS` gets a response.
    pub(super) fn on_close_wait(&mut self) {
        if let Phase::Draining { unanswered, .. } = &mut self.phase {
            *unanswered = unanswered.saturating_sub(1);
        }
    }

    /// A message can follow `CLOSE_WAIT`, so only nsqd's own count ends a drain.
    pub(super) fn end_drain_if_done(&mut self, own: OwnCounts, now: Instant) {
        self.deliver(now);
        let (Phase::Draining { order, .. }, snapshot) = (&self.phase, &self.latest) else { return };
        let has_all = snapshot.my_in_flight <= own.in_flight.min(self.held.in_flight()) as i64;
        if !has_all || self.with_caller() > self.given_back || self.watch.waiting() > 0 {
            return;
        }
        // If nsqd has dropped us, or has counted a new timeout or requeue, a message that we never
        // received may now be behind newer ones.
        let all_finished = snapshot.lists_me && snapshot.returned == self.returned;
        let in_order = match order {
            Order::Watched => self.watch.is_clear() || snapshot.queued == 0,
            Order::Proved => !mark_covers_shelves(self.flow) || self.shelves.are_proved(),
            Order::Disturbed => false,
        };
        if !all_finished {
            self.report(Observation::TakenBack);
        }
        // A fragment goes back behind the rest of its message.
        let in_order = in_order && self.sorter.is_all_proved() && !self.unpacker.awaits_fragment();
        let is_clean = all_finished && in_order && self.risk.is_none() && self.with_caller() == 0;
        self.hand_over(if is_clean { Mark::Clean } else { Mark::Dirty }, now);
    }

    pub(super) fn on_caller_gone(&mut self, now: Instant) {
        self.hold_back_remainders();
        if !matches!(self.phase, Phase::HandingOver { .. }) {
            self.hand_over(Mark::Dirty, now);
        }
        if let Phase::HandingOver { deadline, .. } = &mut self.phase {
            deadline.get_or_insert(now + HANDOVER_TIMEOUT);
        }
    }

    fn hand_over(&mut self, mark: Mark, now: Instant) {
        if matches!(self.phase, Phase::Inspecting { .. } | Phase::Subscribing { .. }) {
            return self.close(mark, now);
        }
        self.stop_taking();
        self.watch.abandon().for_each(|message| self.sorter.hold_back(message));
        self.phase = Phase::HandingOver { mark, deadline: None };
    }

    /// Returns when it gives up.
    pub(super) fn end_handover_if_done(&mut self, now: Instant) -> Option<Instant> {
        let Phase::HandingOver { mark, deadline } = self.phase else { return None };
        let is_stuck = self.shelves.failure().is_some()
            || (self.shelves.refusal().is_some() && self.must_hand_over(mark));
        if self.shelves.is_at_rest() && !self.must_hand_over(mark) {
            let is_clean = self.sorter.is_all_proved() && self.risk.is_none();
            self.close(if is_clean { mark } else { Mark::Dirty }, now);
        } else if is_stuck || deadline.is_some_and(|at| at <= now) {
            self.close(Mark::Dirty, now);
        }
        deadline
    }

    /// Gives back to nsqd whatever is still held.
    pub(super) fn close(&mut self, mark: Mark, now: Instant) {
        self.stop_taking();
        self.send_finishes(now);
        let unfinished = self.held.all_in_flight();
        self.actions.extend(unfinished.map(|(link, id)| Action::Send(link, Command::Req(id))));
        self.shelves.close(now);
        self.actions.extend(self.shelves.take_actions().map(Action::Shelf));
        self.actions.push(Action::Close);
        self.phase = match self.phase {
            // One that never connected leaves the channel as it found it.
            Phase::Inspecting { inherited } | Phase::Subscribing { inherited } => {
                Phase::Closing { mark: inherited }
            }
            _ => Phase::Closing { mark },
        };
    }
}
