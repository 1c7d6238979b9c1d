//! Every decision of a subscription. Events and the time go in, and actions come out.
//!
//! ```text
//!                                   ┌───────────────────────────┐
//!                                   ▼                           │
//! Inspecting ──► Subscribing ──► Merging ──► Passing ──► Recovering ◄──► Reconnecting
//! ```
//!
//! `Subscribing` and `Merging` can also go straight to `Recovering`, and a lost connection leads to
//! `Reconnecting`. The way out, which never reconnects, is `Draining`, `HandingOver` and `Closing`.

mod lifecycle;
mod merging;
mod ordering;
mod pacing;
mod reporting;
mod shelving;
mod standing;
#[cfg(test)]
mod tests;
mod unpacking;

use std::time::Duration;

use tokio::time::Instant;

pub use self::reporting::{Observation, Obstacle};
use self::standing::Recovered;
pub use self::standing::{Condition, Standing};
use self::unpacking::Proof;
use super::burst::Burst;
use super::held::Held;
use super::links::{Link, Links};
use super::overcount::Overcount;
use super::pending::Pending;
use super::position::Locator;
use super::progress::Estimator;
use super::recovery::{OwnCounts, Recovery, Risk};
use super::shelves::{ShelfAction, ShelfEvent, Shelves};
use super::snapshot::ChannelSnapshot;
use super::sorter::Sorter;
use super::spill::SpillWatch;
use super::unpacker::{Packs, Unpacker};
use crate::nsq::budget::{Budget, Flow, Limits, Share};
use crate::nsq::codec::{Command, Frame};
use crate::nsq::{Message, MessageId, ServerLimits};
use crate::records::Mark;
use crate::records::pack::Origin;
use crate::sys::backoff::Backoff;

const IDLE_TICK: Duration = Duration::from_secs(1);

#[derive(Debug)]
pub enum Event {
    /// The caller is done with these.
    Finish(Vec<MessageId>),
    /// The caller wants no more messages, and will finish those that it has.
    Drain,
    /// The drain need not wait for this many of them, which go back to nsqd.
    GiveBack(usize),
    /// The caller wants to know its [`Standing`] from now on, and by a new reading.
    Locate,
    /// The caller has gone. What it has not finished goes back to nsqd.
    Close,
    /// The same, once the lease has ended and so nothing can be shelved.
    Fenced,
    Frame(Link, Frame),
    /// A connection failed or went silent.
    Broken(String),
    /// The new connection is the last link. With nsqd's `--mem-queue-size`, read after connecting.
    Opened(Result<(ServerLimits, usize), String>),
    Snapshot(Result<ChannelSnapshot, String>),
    Shelf(ShelfEvent),
}

#[derive(Debug, PartialEq)]
pub enum Action {
    /// Gives these to the caller, in this order.
    Deliver(Vec<Message>),
    Stand(Standing),
    Send(Link, Command<'static>),
    /// Connects and subscribes, at `RDY 0`.
    Open,
    CancelOpen,
    /// Closes the last link, which has nothing in flight.
    CloseSpare,
    /// Drops every link, and any that is being opened.
    Disconnect,
    /// Reads `/stats`, in place of any reading that is still under way.
    ReadSnapshot,
    Shelf(ShelfAction),
    /// The last action: closes every connection, and then asks for
    /// [`SubscriptionMachine::final_mark`].
    Close,
    Report(Observation),
}

enum Phase {
    /// Looks at the channel before `SUB`, which may create it and set the backlog moving.
    Inspecting {
        inherited: Mark,
    },
    Subscribing {
        inherited: Mark,
    },
    /// What is proved goes to the caller, from memory and from shelves. The channel waits.
    Merging,
    /// Messages go to the caller as they come, once they cannot have overtaken another.
    Passing,
    /// New messages are held back, or shelved, until the whole backlog has been taken.
    Recovering(Recovery),
    Reconnecting(Recovery),
    Draining {
        order: Order,
        /// The links that have yet to answer `CLS`.
        unanswered: usize,
    },
    /// Shelves what is left in memory, so that the next consumer repeats nothing.
    HandingOver {
        mark: Mark,
        /// Set once the caller has gone.
        deadline: Option<Instant>,
    },
    Closing {
        mark: Mark,
    },
}

/// What a drain knows of the order of what it leaves.
#[derive(Clone, Copy, PartialEq)]
enum Order {
    /// It was passing, and still does.
    Watched,
    /// It was merging.
    Proved,
    /// The next consumer must recover it.
    Disturbed,
}

/// Whether a clean mark also says that the shelves are proved. A router's is for many sources, and
/// may not speak for one that was down.
fn mark_covers_shelves(flow: Flow) -> bool {
    flow == Flow::Handling
}

pub struct SubscriptionMachine {
    phase: Phase,
    flow: Flow,
    share: Share,
    limits: Limits,
    /// While this many messages of the channel wait for the caller, it gets no more.
    window: usize,
    /// What has come from the channel, wherever it is now.
    held: Held,
    watch: SpillWatch,
    sorter: Sorter,
    shelves: Shelves,
    /// While the highest messages are moved back to a shelf to make room: how far that has come.
    evicting_from: Option<MessageId>,
    links: Links,
    overcount: Overcount,
    unpacker: Unpacker,
    proof: Option<Proof>,
    locator: Locator,
    recovered: Option<Recovered>,
    /// What the caller was last told, if it has asked.
    standing: Option<Standing>,
    given_back: usize,
    /// Whether what arrives may be what is left of an earlier consumer's messages.
    is_inheriting: bool,
    /// The highest of the packs that a caller which has gone left in part.
    last_remainder: Option<MessageId>,
    risk: Option<Risk>,
    /// Whether the next recovery has a fault as its cause, and not only a spill.
    had_fault: bool,
    latest: ChannelSnapshot,
    /// nsqd's count of requeues and timeouts, at the last reading while inspecting or recovering.
    returned: u64,
    /// The latest failure of nsqd, until it answers again.
    failure: Option<Obstacle>,
    backoff: Backoff,
    opening: Pending<()>,
    /// The `/stats` request.
    reading: Pending<OwnCounts>,
    estimator: Estimator,
    tick_at: Instant,
    burst: Burst,
    actions: Vec<Action>,
}

impl SubscriptionMachine {
    /// `inherited` is how the channel's last consumer left it.
    pub fn new(
        origin: Origin,
        inherited: Mark,
        (flow, packs): (Flow, Packs),
        budget: &Budget,
        msg_timeout: Duration,
        now: Instant,
    ) -> Self {
        let shelves_are_proved = inherited == Mark::Clean && mark_covers_shelves(flow);
        Self {
            phase: Phase::Inspecting { inherited },
            flow,
            share: budget.share(flow),
            limits: Limits::default(),
            window: 1,
            held: Held::new(msg_timeout, budget.most_messages()),
            watch: SpillWatch::new(0),
            sorter: Sorter::default(),
            shelves: Shelves::new(origin, shelves_are_proved, msg_timeout, now),
            evicting_from: None,
            links: Links::default(),
            overcount: Overcount::default(),
            unpacker: Unpacker::new(packs),
            proof: None,
            locator: Locator::default(),
            recovered: None,
            standing: None,
            given_back: 0,
            is_inheriting: true,
            last_remainder: None,
            risk: None,
            had_fault: false,
            latest: ChannelSnapshot::default(),
            returned: 0,
            failure: None,
            backoff: Backoff::RECONNECT,
            opening: Pending::Idle,
            reading: Pending::Due(now),
            estimator: Estimator::default(),
            tick_at: now,
            burst: Burst::default(),
            actions: Vec::new(),
        }
    }

    /// Call [`Self::advance`] after each event, or each run of them.
    pub fn handle(&mut self, event: Event, now: Instant) {
        if self.is_closing() {
            return;
        }
        match event {
            Event::Finish(ids) => self.unpacker.finish(ids),
            Event::Drain => self.drain(now),
            Event::GiveBack(count) => self.given_back = count,
            Event::Locate => self.locate(now),
            Event::Close => self.on_caller_gone(now),
            Event::Fenced => self.close(Mark::Dirty, now),
            Event::Frame(link, Frame::Message(message)) => self.on_message(link, message, now),
            Event::Frame(link, Frame::NotInFlight(MessageId::NONE)) => {
                self.links.note_barrier(link)
            }
            Event::Frame(link, Frame::NotInFlight(id)) => {
                self.held.expired(id, link);
                self.disturb(now);
            }
            Event::Frame(_, Frame::NotRequeued) => self.disturb(now),
            Event::Frame(_, Frame::Response(_)) => self.on_close_wait(),
            Event::Frame(..) => {}
            Event::Broken(error) => self.reconnect(error, now),
            Event::Opened(opened) => self.on_opened(opened, now),
            Event::Snapshot(snapshot) => self.on_snapshot(snapshot, now),
            Event::Shelf(event) => self.on_shelf_event(event, now),
        }
    }

    /// Does whatever is due, and returns when something will be due next.
    pub fn advance(&mut self, now: Instant) -> Instant {
        if self.is_closing() {
            return now + IDLE_TICK;
        }
        if self.tick_at <= now {
            self.tick(now);
        }
        self.burst.end_if_silent(now);
        if !self.is_verifying() {
            self.send_finishes(now);
        }
        let window = self.account(now);
        self.window = window;
        self.deliver(now);
        self.keep_order(window, now);
        self.control_flow(window, now);
        let shelves_at = self.tend_shelves(window, now);
        self.deliver(now);
        self.report_standing();
        self.send_requests(now);
        let handover_at = self.end_handover_if_done(now);
        if self.held.len() > 0 || self.shelves.any() {
            self.tick_at = self.tick_at.min(now + self.held.msg_timeout / 8);
        }
        let requests = [self.reading.due_at(), self.opening.due_at()];
        // A pack with nothing new in it is finished as soon as it is opened.
        let finish_at = (!self.unpacker.finished.is_empty() && !self.is_verifying()).then_some(now);
        let timers =
            requests.into_iter().chain([self.burst.ends_at(), shelves_at, handover_at, finish_at]);
        timers.flatten().fold(self.tick_at, Instant::min)
    }

    /// What the driver must do, in this order, before the next event.
    pub fn take_actions(&mut self) -> Vec<Action> {
        std::mem::take(&mut self.actions)
    }

    /// The mark for the next consumer. `quiet` is whether nsqd acted on every command before it
    /// closed the connections, and sent nothing more.
    pub fn final_mark(&self, quiet: bool) -> Mark {
        match self.phase {
            Phase::Closing { mark } if quiet => mark,
            _ => Mark::Dirty,
        }
    }

    fn is_passing(&self) -> bool {
        matches!(self.phase, Phase::Passing | Phase::Draining { order: Order::Watched, .. })
    }

    /// Whether it is passing, with an nsqd that answers.
    fn is_flowing(&self) -> bool {
        matches!(self.phase, Phase::Passing) && self.failure.is_none()
    }

    /// No message that is held back, or on an unread shelf, has a lower ID.
    fn lowest_waiting(&self) -> Option<MessageId> {
        self.sorter.ids().take(1).chain(self.shelves.unread_starts()).min()
    }

    fn is_verifying(&self) -> bool {
        matches!(&self.phase, Phase::Recovering(recovery) if recovery.is_verifying())
    }

    fn is_closing(&self) -> bool {
        matches!(self.phase, Phase::Closing { .. })
    }
}
