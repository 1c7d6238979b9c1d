//! Stands between the table of held messages and the caller, and lets messages through in order.

use std::collections::BTreeMap;
use std::time::Duration;

use tokio::sync::mpsc::UnboundedSender;
use tokio::time::Instant;

use super::recovery::{ChannelSnapshot, Recovery, Risk, Verdict, Wait};
use crate::nsq::{Message, MessageId};
use crate::telemetry::{Hop, SubscriptionMetrics};

/// A recovery that takes longer says what it is waiting for.
const EXPLAIN_AFTER: Duration = Duration::from_secs(2);
/// How often to read `/stats`, as a part of the time waited so far, and at the least and most.
const POLL_PART: u32 = 20;
const POLL_PAUSE: std::ops::Range<Duration> = Duration::from_millis(2)..Duration::from_millis(200);
/// Outside recovery, readings only look for a foreign client.
const POLL_STEADY: Duration = Duration::from_secs(5);

pub struct Order {
    subject: String,
    pub metrics: SubscriptionMetrics,
    msg_timeout: Duration,
    recovery: Option<Recovery>,
    risk: Option<Risk>,
    /// Held back until the recovery ends.
    sorting: BTreeMap<MessageId, Message>,
    passing: Vec<Message>,
    highest_passed: Option<MessageId>,
    caller: UnboundedSender<Vec<Message>>,
}

impl Order {
    pub fn new(
        subject: String,
        hop: Hop,
        client: &crate::nsq::Client,
        caller: UnboundedSender<Vec<Message>>,
    ) -> Self {
        Self {
            subject,
            metrics: client.telemetry.subscription(hop),
            msg_timeout: client.msg_timeout,
            recovery: None,
            risk: None,
            sorting: BTreeMap::new(),
            passing: Vec::new(),
            highest_passed: None,
            caller,
        }
    }

    /// Starts a recovery, or takes the current one back to gathering.
    pub fn disturb(&mut self, now: Instant) {
        self.recovery.get_or_insert_with(|| Recovery::new(self.msg_timeout, now)).interrupt();
    }

    pub fn accept(&mut self, message: Message) {
        if self.recovery.is_some() {
            self.sorting.insert(message.id, message);
        } else {
            self.passing.push(message);
        }
    }

    /// Returns whether this reading completed a recovery with the whole backlog held.
    pub fn observe(&mut self, snapshot: &ChannelSnapshot, held: usize, now: Instant) -> bool {
        let Some(recovery) = &mut self.recovery else {
            if let Some(address) = &snapshot.other_client {
                self.run_risk(Risk::ForeignClient(address.clone()));
            }
            match self.risk {
                // It may have stranded messages as it left.
                Some(Risk::ForeignClient(_)) if snapshot.other_client.is_none() => {
                    self.risk = None;
                    self.disturb(now);
                }
                Some(Risk::Stranded) if snapshot.in_flight as i64 <= snapshot.my_in_flight => {
                    self.risk = None;
                }
                _ => {}
            }
            return false;
        };
        let took = (now - recovery.started).as_secs_f64();
        let whole = match recovery.observe(snapshot, held, now) {
            Verdict::Gather(_) | Verdict::Verify => return false,
            Verdict::GiveUp(risk) => {
                self.run_risk(risk);
                false
            }
            Verdict::Whole => {
                let (messages, exact) = (self.sorting.len(), self.risk.take().is_none());
                tracing::info!(
                    messages,
                    seconds = took,
                    exact,
                    "{}: order recovered",
                    self.subject
                );
                true
            }
        };
        self.metrics.count_recovery(Duration::from_secs_f64(took));
        self.recovery = None;
        self.passing.extend(std::mem::take(&mut self.sorting).into_values());
        whole
    }

    /// Makes room in a full window by passing on the `count` lowest IDs, the best order it allows.
    pub fn overflow(&mut self, count: usize) {
        if count > 0 && !self.sorting.is_empty() {
            self.run_risk(Risk::WindowFull);
            let lowest = std::iter::from_fn(|| self.sorting.pop_first()).take(count);
            self.passing.extend(lowest.map(|(_, message)| message));
        }
    }

    fn run_risk(&mut self, risk: Risk) {
        if self.risk.as_ref() != Some(&risk) {
            self.metrics.count_inexact_recovery(risk.label());
            self.risk = Some(risk);
        }
    }

    /// Gives the caller what may pass, as one batch.
    pub fn deliver(&mut self) {
        if self.passing.is_empty() {
            return;
        }
        let is_late = |message: &&Message| {
            self.highest_passed = self.highest_passed.max(Some(message.id));
            self.highest_passed != Some(message.id)
        };
        if let late @ 1.. = self.passing.iter().filter(is_late).count() {
            self.metrics.count_out_of_order(late);
        }
        let _ = self.caller.send(std::mem::take(&mut self.passing));
    }

    pub fn held_back(&self) -> usize {
        self.sorting.len()
    }

    pub fn is_recovering(&self) -> bool {
        self.recovery.is_some()
    }

    pub fn is_verifying(&self) -> bool {
        self.recovery.as_ref().is_some_and(Recovery::is_verifying)
    }

    pub fn is_at_risk(&self) -> bool {
        self.risk.is_some()
    }

    /// How long to wait before the next reading of `/stats`.
    pub fn next_reading(&self, now: Instant) -> Duration {
        match &self.recovery {
            Some(recovery) if recovery.is_verifying() => POLL_PAUSE.start,
            Some(recovery) => {
                ((now - recovery.started) / POLL_PART).clamp(POLL_PAUSE.start, POLL_PAUSE.end)
            }
            None => POLL_STEADY,
        }
    }

    pub fn notice(&self, now: Instant) -> Option<String> {
        let slow = self.recovery.as_ref().filter(|slow| now - slow.started > EXPLAIN_AFTER);
        match (&self.risk, slow.map(|recovery| recovery.wait)) {
            (Some(risk), wait) if wait != Some(Wait::Paused) => {
                Some(format!("order is not guaranteed: {risk}"))
            }
            (_, wait) => wait.map(|wait| format!("recovering order: {wait}")),
        }
    }
}
