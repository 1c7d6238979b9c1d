//! What arriving messages and readings of `/stats` mean for the order.

use std::time::Duration;

use tokio::time::Instant;

use super::{Action, FLUSH_AFTER, Observation, Obstacle, Pending, Phase, SubscriptionMachine};
use crate::nsq::Message;
use crate::nsq::codec::Command;
use crate::nsq::subscription::held::Arrival;
use crate::nsq::subscription::links::Link;
use crate::nsq::subscription::recovery::{Recovery, Risk, Verdict};
use crate::nsq::subscription::snapshot::{ChannelSnapshot, StartMode};

impl SubscriptionMachine {
    pub(super) fn on_message(&mut self, link: Link, message: Message, now: Instant) {
        self.flush_at = Some(now + FLUSH_AFTER);
        self.links.note_message(link);
        self.overcount.note_arrival();
        match self.held.arrive(&message, link, now) {
            Arrival::New if self.holds_back() => self.sorter.hold_back(message),
            Arrival::New => self.sorter.pass(message),
            Arrival::Redelivery => {}
            Arrival::AlreadyFinished => {
                self.actions.push(Action::Send(link, Command::Fin(message.id)));
            }
        }
    }

    /// Something may have put an older message behind newer ones.
    pub(super) fn disturb(&mut self, now: Instant) {
        // A reading that was asked for before now says nothing about it.
        self.reading = Pending::Idle;
        self.phase = match self.phase {
            Phase::Draining { unanswered, .. } => Phase::Draining { disturbed: true, unanswered },
            _ => Phase::Recovering(self.recovery_at_gathering(now)),
        };
    }

    /// The recovery that is under way, taken back to gathering, or else a new one.
    pub(super) fn recovery_at_gathering(&self, now: Instant) -> Recovery {
        match &self.phase {
            Phase::Recovering(recovery) | Phase::Reconnecting(recovery) => recovery.restarted(),
            _ => Recovery::new(self.held.msg_timeout, now),
        }
    }

    pub(super) fn on_snapshot(&mut self, snapshot: Result<ChannelSnapshot, String>, now: Instant) {
        let Pending::Sent(own) = self.reading else { return };
        self.reading = Pending::Idle;
        let snapshot = match (snapshot, &self.phase) {
            (Ok(snapshot), _) => snapshot,
            (Err(error), Phase::Inspecting { .. }) => return self.reconnect(error, now),
            (Err(error), _) => {
                if self.holds_back() {
                    self.disturb(now);
                }
                self.failure = Some(Obstacle::NoSnapshot(error));
                self.reading = Pending::Due(now + self.backoff.next_pause());
                return;
            }
        };
        if self.links.len() > 0 {
            self.failure = None;
            if self.overcount.is_proved_by(&snapshot, now) {
                return self
                    .reconnect("it counts messages in flight that it does not have".into(), now);
            }
        }
        if matches!(self.phase, Phase::Inspecting { .. } | Phase::Recovering(_)) {
            self.returned = snapshot.returned;
        }
        match &mut self.phase {
            Phase::Inspecting { inherited } => match snapshot.start(*inherited) {
                StartMode::Pass => self.subscribe(false, now),
                StartMode::Recover => self.subscribe(true, now),
                StartMode::RecoverIfMemoryQueue => self.actions.push(Action::ReadMemQueueSize),
            },
            Phase::Passing => self.watch_for_other_clients(&snapshot, now),
            Phase::Recovering(recovery) => {
                let took = now - recovery.started;
                let verdict = recovery.observe(&snapshot, own, now);
                self.on_verdict(verdict, took);
            }
            Phase::Draining { .. } => self.end_drain_if_done(&snapshot, now),
            Phase::Subscribing { .. } | Phase::Reconnecting(_) | Phase::Closing { .. } => {}
        }
    }

    fn watch_for_other_clients(&mut self, snapshot: &ChannelSnapshot, now: Instant) {
        match (&snapshot.other_client, &self.risk) {
            (Some(address), _) => self.mark_at_risk(Risk::ForeignClient(address.clone())),
            // It may have stranded messages as it left.
            (None, Some(Risk::ForeignClient(_))) => {
                self.risk = None;
                self.disturb(now);
            }
            (None, Some(Risk::Stranded)) if snapshot.in_flight as i64 <= snapshot.my_in_flight => {
                self.risk = None;
            }
            (None, _) => {}
        }
    }

    fn on_verdict(&mut self, verdict: Verdict, took: Duration) {
        match verdict {
            Verdict::Gather(_) | Verdict::Verify => return,
            Verdict::GiveUp(risk) => {
                self.mark_at_risk(risk);
                self.report(Observation::GaveUpRecovery { took });
            }
            Verdict::Whole => {
                let (messages, exact) = (self.sorter.held_back(), self.risk.take().is_none());
                self.report(Observation::Recovered { took, messages, exact });
                self.held.forget_finished();
            }
        }
        self.sorter.release_all();
        self.phase = Phase::Passing;
    }

    pub(super) fn mark_at_risk(&mut self, risk: Risk) {
        if self.risk.as_ref() != Some(&risk) {
            self.report(Observation::AtRisk(risk.clone()));
            self.risk = Some(risk);
        }
    }

    pub(super) fn deliver(&mut self) {
        let (messages, late) = self.sorter.take();
        if late > 0 {
            self.report(Observation::OutOfOrder(late));
        }
        if !messages.is_empty() {
            self.actions.push(Action::Deliver(messages));
        }
    }
}
