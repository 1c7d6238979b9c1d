//! How a subscription connects, reconnects, drains and closes.

use std::time::Duration;

use tokio::time::Instant;

use super::{Action, Observation, Obstacle, Pending, Phase, SubscriptionMachine};
use crate::nsq::ServerLimits;
use crate::nsq::codec::Command;
use crate::nsq::subscription::links::Links;
use crate::nsq::subscription::snapshot::ChannelSnapshot;
use crate::records::Mark;

impl SubscriptionMachine {
    pub(super) fn subscribe(&mut self, must_recover: bool, now: Instant) {
        if let Phase::Inspecting { inherited } = self.phase {
            self.phase = Phase::Subscribing { inherited, must_recover };
            self.opening = Pending::Due(now);
        }
    }

    pub(super) fn on_opened(&mut self, opened: Result<ServerLimits, String>, now: Instant) {
        self.opening = Pending::Idle;
        match opened {
            Ok(_) if self.links.len() > 0 => self.links.add_spare(),
            Ok(limits) => {
                self.links = Links::first(limits.max_rdy_count);
                self.held.max_hold = Duration::from_millis(limits.max_msg_timeout);
                self.failure = None;
                match self.phase {
                    Phase::Subscribing { must_recover: false, .. } => self.phase = Phase::Passing,
                    _ => self.phase = Phase::Recovering(self.recovery_at_gathering(now)),
                }
            }
            Err(error) if self.links.len() == 0 => self.reconnect(error, now),
            Err(error) => match self.links.spare_failed() {
                Some(pause) => self.opening = Pending::Due(now + pause),
                None => self.report(Observation::NoSpareLink(error)),
            },
        }
    }

    /// What the caller already has stays valid: it is older than anything that the links stranded.
    pub(super) fn reconnect(&mut self, error: String, now: Instant) {
        self.report(Observation::Reconnecting);
        self.actions.push(Action::Disconnect);
        (self.links, self.overcount) = Default::default();
        self.held.lose_links();
        (self.failure, self.tick_at) = (Some(Obstacle::NoConnection(error)), now);
        let retry_at = now + self.backoff.next_pause();
        match self.phase {
            Phase::Inspecting { inherited } | Phase::Subscribing { inherited, .. } => {
                self.phase = Phase::Inspecting { inherited };
                (self.reading, self.opening) = (Pending::Due(retry_at), Pending::Idle);
            }
            Phase::Passing | Phase::Recovering(_) | Phase::Reconnecting(_) => {
                self.phase = Phase::Reconnecting(self.recovery_at_gathering(now));
                (self.reading, self.opening) = (Pending::Idle, Pending::Due(retry_at));
            }
            // With no link, nothing can be finished any more.
            Phase::Draining { .. } | Phase::Closing { .. } => {
                self.report(Observation::Obstacle(self.failure.clone()));
                self.close(Mark::Dirty, now);
            }
        }
    }

    pub(super) fn drain(&mut self, now: Instant) {
        match self.phase {
            Phase::Passing | Phase::Recovering(_) => {
                self.phase =
                    Phase::Draining { disturbed: self.holds_back(), unanswered: self.links.len() };
                (self.reading, self.opening) = (Pending::Idle, Pending::Idle);
                self.actions.push(Action::CancelOpen);
                self.send_to_all(Command::Cls);
            }
            Phase::Draining { .. } => {}
            _ => self.close(Mark::Dirty, now),
        }
    }

    /// After `SUB`, only `CLS` gets a response.
    pub(super) fn on_close_wait(&mut self) {
        if let Phase::Draining { unanswered, .. } = &mut self.phase {
            *unanswered = unanswered.saturating_sub(1);
        }
    }

    /// A message can follow `CLOSE_WAIT`, so only nsqd's own count ends a drain.
    pub(super) fn end_drain_if_done(&mut self, snapshot: &ChannelSnapshot, now: Instant) {
        let is_done =
            snapshot.my_in_flight <= self.sorter.held_back() as i64 && self.with_caller() == 0;
        if is_done {
            // If nsqd has dropped us, or has counted a new timeout or requeue, a message that we
            // never received may now be behind newer ones.
            let all_finished = snapshot.lists_me && snapshot.returned == self.returned;
            if !all_finished {
                self.report(Observation::TakenBack);
            }
            let in_order = all_finished && !self.holds_back() && self.risk.is_none();
            self.close(if in_order { Mark::Clean } else { Mark::Dirty }, now);
        }
    }

    pub(super) fn close(&mut self, mark: Mark, now: Instant) {
        if !matches!(self.phase, Phase::Draining { .. }) {
            self.send_to_all(Command::Cls);
        }
        self.send_finishes(now);
        let unfinished = self.held.all_in_flight();
        self.actions.extend(unfinished.map(|(link, id)| Action::Send(link, Command::Req(id))));
        self.actions.push(Action::Close);
        self.phase = match self.phase {
            // One that never connected leaves the channel as it found it.
            Phase::Inspecting { inherited } | Phase::Subscribing { inherited, .. } => {
                Phase::Closing { mark: inherited }
            }
            _ => Phase::Closing { mark },
        };
    }

    fn send_to_all(&mut self, command: Command<'static>) {
        self.actions.extend((0..self.links.len()).map(|link| Action::Send(link, command)));
    }
}
