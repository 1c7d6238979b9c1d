//! Every decision of a subscription. Events and the time go in, and actions come out.
//!
//! ```text
//! Inspecting ──► Subscribing ──► Passing ◄──► Recovering ◄──► Reconnecting
//!                                   └──► Draining ◄──┘
//! ```
//!
//! A lost connection also takes `Passing` to `Reconnecting`, and any phase can end in `Closing`.

mod lifecycle;
mod ordering;
mod pacing;
#[cfg(test)]
mod tests;

use std::time::Duration;

use tokio::time::Instant;

use super::held::Held;
use super::links::{Link, Links};
use super::overcount::Overcount;
use super::recovery::{OwnCounts, Recovery, Risk, Wait};
use super::snapshot::ChannelSnapshot;
use super::sorter::Sorter;
use crate::nsq::budget::{Budget, Flow, Share};
use crate::nsq::codec::{Command, Frame};
use crate::nsq::{Message, MessageId, ServerLimits};
use crate::records::Mark;
use crate::sys::backoff::Backoff;
use crate::telemetry::SubscriptionGauges;

/// After this long with no message, nsqd is made to flush whatever it has buffered.
const FLUSH_AFTER: Duration = Duration::from_millis(1);
const IDLE_TICK: Duration = Duration::from_secs(1);

#[derive(Debug)]
pub enum Event {
    /// The caller is done with these.
    Finish(Vec<MessageId>),
    /// The caller wants no more messages, and will finish those that it has.
    Drain,
    /// The caller has gone. What it has not finished is requeued.
    Close,
    Frame(Link, Frame),
    /// A connection failed or went silent.
    Broken(String),
    /// The new connection is the last link.
    Opened(Result<ServerLimits, String>),
    Snapshot(Result<ChannelSnapshot, String>),
    MemQueueSize(Result<usize, String>),
}

#[derive(Debug, PartialEq)]
pub enum Action {
    /// Gives these to the caller, in this order.
    Deliver(Vec<Message>),
    Send(Link, Command<'static>),
    /// Connects and subscribes, at `RDY 0`.
    Open,
    CancelOpen,
    /// Closes the last link, which has nothing in flight.
    CloseSpare,
    /// Drops every link, and any that is being opened.
    Disconnect,
    /// Reads `/stats`, and cancels any HTTP request that is still under way.
    ReadSnapshot,
    /// Reads nsqd's `--mem-queue-size`, in place of any such request too.
    ReadMemQueueSize,
    /// The last action: closes every link, and then asks for [`SubscriptionMachine::final_mark`].
    Close,
    Report(Observation),
}

/// For the log, the metrics and the notices.
#[derive(Debug, PartialEq)]
pub enum Observation {
    /// What holds the subscription up now, if anything.
    Obstacle(Option<Obstacle>),
    Reconnecting,
    NoSpareLink(String),
    /// `exact` is false if some messages were passed on before the recovery ended.
    Recovered {
        took: Duration,
        messages: usize,
        exact: bool,
    },
    GaveUpRecovery {
        took: Duration,
    },
    AtRisk(Risk),
    /// A drain ends dirty, because nsqd may have put a message back in its queue.
    TakenBack,
    /// This many were passed on after a message with a higher ID.
    OutOfOrder(usize),
}

#[derive(Clone, Debug, PartialEq)]
pub enum Obstacle {
    NoConnection(String),
    NoSnapshot(String),
    SlowRecovery(Wait),
    OrderAtRisk(Risk),
}

enum Phase {
    /// Looks at the channel before `SUB`, which may create it and set the backlog moving.
    Inspecting {
        inherited: Mark,
    },
    Subscribing {
        inherited: Mark,
        must_recover: bool,
    },
    /// Messages go to the caller as they come.
    Passing,
    /// Messages are held back until the whole backlog is here, and can be sorted.
    Recovering(Recovery),
    Reconnecting(Recovery),
    Draining {
        /// Once this is set, messages are held back for the next consumer to sort.
        disturbed: bool,
        /// The links that have yet to answer `CLS`.
        unanswered: usize,
    },
    Closing {
        mark: Mark,
    },
}

/// Something that the driver is asked for, one at a time.
enum Pending<T> {
    Idle,
    Due(Instant),
    Sent(T),
}

impl<T> Pending<T> {
    fn due_at(&self) -> Option<Instant> {
        if let Self::Due(at) = self { Some(*at) } else { None }
    }

    fn is_due(&self, now: Instant) -> bool {
        self.due_at().is_some_and(|at| at <= now)
    }
}

pub struct SubscriptionMachine {
    phase: Phase,
    share: Share,
    held: Held,
    sorter: Sorter,
    links: Links,
    overcount: Overcount,
    /// Finished by the caller, and not yet in nsqd.
    finished: Vec<MessageId>,
    risk: Option<Risk>,
    /// nsqd's count of requeues and timeouts, at the last reading while inspecting or recovering.
    returned: u64,
    /// The latest failure of nsqd, until it answers again.
    failure: Option<Obstacle>,
    backoff: Backoff,
    opening: Pending<()>,
    /// The `/stats` request.
    reading: Pending<OwnCounts>,
    tick_at: Instant,
    flush_at: Option<Instant>,
    actions: Vec<Action>,
}

impl SubscriptionMachine {
    /// `inherited` is how the channel's last consumer left it.
    pub fn new(
        inherited: Mark,
        flow: Flow,
        budget: &Budget,
        msg_timeout: Duration,
        now: Instant,
    ) -> Self {
        Self {
            phase: Phase::Inspecting { inherited },
            share: budget.share(flow),
            held: Held::new(msg_timeout, budget.most_messages()),
            sorter: Sorter::default(),
            links: Links::default(),
            overcount: Overcount::default(),
            finished: Vec::new(),
            risk: None,
            returned: 0,
            failure: None,
            backoff: Backoff::RECONNECT,
            opening: Pending::Idle,
            reading: Pending::Due(now),
            tick_at: now,
            flush_at: None,
            actions: Vec::new(),
        }
    }

    /// Call [`Self::advance`] after each event, or each run of them.
    pub fn handle(&mut self, event: Event, now: Instant) {
        if matches!(self.phase, Phase::Closing { .. }) {
            return;
        }
        match event {
            Event::Finish(mut ids) => self.finished.append(&mut ids),
            Event::Drain => self.drain(now),
            Event::Close => self.close(Mark::Dirty, now),
            Event::Frame(link, Frame::Message(message)) => self.on_message(link, message, now),
            Event::Frame(link, Frame::NotInFlight(id)) => {
                self.held.expired(id, link);
                self.disturb(now);
            }
            Event::Frame(_, Frame::Response(_)) => self.on_close_wait(),
            Event::Frame(..) => {}
            Event::Broken(error) => self.reconnect(error, now),
            Event::Opened(opened) => self.on_opened(opened, now),
            Event::Snapshot(snapshot) => self.on_snapshot(snapshot, now),
            Event::MemQueueSize(Ok(size)) => self.subscribe(size > 0, now),
            Event::MemQueueSize(Err(error)) => self.reconnect(error, now),
        }
    }

    /// Does whatever is due, and returns when something will be due next.
    pub fn advance(&mut self, now: Instant) -> Instant {
        if matches!(self.phase, Phase::Closing { .. }) {
            return now + IDLE_TICK;
        }
        if self.tick_at <= now {
            self.tick(now);
        }
        self.flush_at.take_if(|at| *at <= now);
        if !self.is_verifying() {
            self.send_finishes(now);
        }
        self.control_flow(now);
        self.deliver();
        self.send_requests(now);
        if self.held.len() > 0 {
            self.tick_at = self.tick_at.min(now + self.held.msg_timeout / 8);
        }
        let timers = [self.flush_at, self.reading.due_at(), self.opening.due_at()];
        timers.into_iter().flatten().fold(self.tick_at, Instant::min)
    }

    /// What the driver must do, in this order, before the next event.
    pub fn take_actions(&mut self) -> Vec<Action> {
        std::mem::take(&mut self.actions)
    }

    /// The mark for the next consumer. `quiet` is whether nsqd acted on every command before it
    /// closed the links, and sent nothing more.
    pub fn final_mark(&self, quiet: bool) -> Mark {
        match self.phase {
            Phase::Closing { mark } if quiet => mark,
            _ => Mark::Dirty,
        }
    }

    pub fn gauges(&self) -> SubscriptionGauges {
        SubscriptionGauges {
            held: self.held.len(),
            oldest: self.held.oldest_timestamp(),
            recovering: self.holds_back(),
            order_at_risk: self.risk.is_some(),
        }
    }

    fn holds_back(&self) -> bool {
        use Phase::*;
        matches!(self.phase, Recovering(_) | Reconnecting(_) | Draining { disturbed: true, .. })
    }

    fn is_verifying(&self) -> bool {
        matches!(&self.phase, Phase::Recovering(recovery) if recovery.is_verifying())
    }

    /// How many messages the caller has yet to finish.
    fn with_caller(&self) -> usize {
        self.held.len() - self.sorter.held_back()
    }

    fn report(&mut self, report: Observation) {
        self.actions.push(Action::Report(report));
    }
}
