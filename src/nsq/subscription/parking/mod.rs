//! Sets some of a channel's messages aside on shelves, so that the rest can flow, and gives them
//! back in order. It does no I/O. `docs/parking.md` has the steps and why they are safe.
//!
//! A *lane* is whatever the caller parks as one: a key, or a home. The caller parks all that it has
//! of a lane, and from then on all that arrives for it. It *borrows* the oldest to work on, and
//! settles each. Once none is left on a shelf, it gets the rest back and the lane ends.

mod driver;
mod lane;
mod loading;
mod peek;
mod writing;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use tokio::time::Instant;

pub use self::driver::ParkingDriver;
use self::lane::Lane;
use self::peek::Peek;
pub use self::writing::Pace;
use super::shelves::{Outcome, ReaderEvent, ShelfAction, ShelfEvent, ShelfFault, Shelves};
use crate::nsq::budget::{Budget, Loan};
use crate::nsq::{Body, Load, Message, MessageId};
use crate::records::pack::Origin;
use crate::records::{LaneFilter, Shelf};

/// The most that may be loaded from shelves at once. One shelf is written to take half of that.
const MAX_MEMORY: usize = 24 << 20;
/// So many lanes are allowed however little memory is free.
const MIN_LANES: usize = 8;
/// What a lane takes beyond its messages, here and with the caller.
const LANE_OVERHEAD: usize = 1500;
const IDLE_TICK: Duration = Duration::from_secs(1);

pub type LaneName = Arc<str>;

#[derive(Debug, PartialEq)]
pub enum ParkingAction {
    Shelf(ShelfAction),
    /// These are on a shelf now, and are to be finished in the channel.
    Finish(Vec<MessageId>),
    /// What holds the parked messages up now, if anything.
    Obstacle(Option<ParkingObstacle>),
    Fault(ShelfFault),
}

#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum ParkingObstacle {
    #[error("cannot park messages, so they hold up the others: {0}")]
    Refused(String),
    #[error("waiting to use a shelf of parked messages: {0}")]
    Failed(String),
    #[error("no more keys can be parked, since the recovery window is full")]
    Full,
}

#[derive(Debug, Default, PartialEq)]
pub struct Borrowed {
    /// In order. If there are none, [`Parking::take_ready_lanes`] says when to ask again.
    pub messages: Vec<Message>,
    /// The lane has ended: these, and all that is still borrowed, are no longer parked.
    pub is_last: bool,
}

/// A message that is in memory. It is also in the channel, in a pack or on an unread shelf.
struct Held {
    lane: LaneName,
    message: Message,
    /// It came off a shelf, and keeps its pack unfinished.
    is_in_pack: bool,
    /// The unread shelf that has its copy.
    copy_on: Option<Shelf>,
}

pub struct Parking {
    shelves: Shelves,
    generation: u64,
    lanes: BTreeMap<LaneName, Lane>,
    held: BTreeMap<MessageId, Held>,
    /// Those of `held` that are unfinished in the channel.
    unwritten: BTreeSet<MessageId>,
    /// Those of `held` that are to go from their packs onto another shelf, to make room.
    evicting: BTreeSet<MessageId>,
    /// The write that is under way.
    writing: BTreeMap<MessageId, LaneName>,
    /// The lanes on each unread shelf that this has written.
    contents: BTreeMap<Shelf, Vec<LaneName>>,
    /// Settled while their copies were on these unread shelves.
    settled_copies: BTreeSet<(Shelf, MessageId)>,
    /// Whether a shelf is unread whose contents are unknown.
    has_inherited: bool,
    /// Lanes that could lend nothing when they were last asked.
    asking: BTreeSet<LaneName>,
    ready: BTreeSet<LaneName>,
    /// Came off a shelf, and belong to no lane.
    strays: Vec<Message>,
    peeks: Vec<Peek>,
    /// Set for a handover, with the highest ID that was unwritten then.
    resting_through: Option<MessageId>,
    loan: Loan,
    /// What the copies in `held` take.
    copied_bytes: usize,
    has_room_for_lanes: bool,
    /// What may be loaded at once.
    memory_limit: usize,
    last_write_was_eviction: bool,
    touch_interval: Duration,
    touch_at: Instant,
    write_at: Instant,
    loaded_at: Instant,
    settled_at: Instant,
    obstacle: Option<ParkingObstacle>,
    actions: Vec<ParkingAction>,
}

impl Parking {
    /// `generation` is of the layout that decides the lanes.
    pub fn new(
        origin: Origin,
        generation: u64,
        budget: &Budget,
        msg_timeout: Duration,
        now: Instant,
    ) -> Self {
        Self {
            shelves: Shelves::new(origin, false, msg_timeout, now),
            generation,
            lanes: BTreeMap::new(),
            held: BTreeMap::new(),
            unwritten: BTreeSet::new(),
            evicting: BTreeSet::new(),
            writing: BTreeMap::new(),
            contents: BTreeMap::new(),
            settled_copies: BTreeSet::new(),
            has_inherited: false,
            asking: BTreeSet::new(),
            ready: BTreeSet::new(),
            strays: Vec::new(),
            peeks: Vec::new(),
            resting_through: None,
            loan: budget.loan(),
            copied_bytes: 0,
            has_room_for_lanes: true,
            memory_limit: MAX_MEMORY,
            last_write_was_eviction: false,
            touch_interval: msg_timeout / 8,
            touch_at: now,
            write_at: now,
            loaded_at: now,
            settled_at: now,
            obstacle: None,
            actions: Vec::new(),
        }
    }

    /// Until then, any lane may be parked, so the caller must start on no message.
    pub fn is_listed(&self) -> bool {
        self.shelves.is_listed()
    }

    /// Whether nothing is parked.
    pub fn is_empty(&self) -> bool {
        self.is_listed() && self.lanes.is_empty() && !self.shelves.any()
    }

    /// Whether a new message of `lane` must be parked, since older ones may be.
    pub fn is_parked(&self, lane: &str) -> bool {
        self.lanes.contains_key(lane)
            || (self.has_inherited && self.inherited_start(self.filter_of(lane)).is_some())
    }

    pub fn has_room_for_lanes(&self) -> bool {
        self.has_room_for_lanes && self.shelves.refusal().is_none()
    }

    /// Adds a message from the channel, which the caller does not keep.
    pub fn park(&mut self, lane: &str, message: Message, now: Instant) {
        self.unwritten.insert(message.id);
        self.hold(lane, message, now);
    }

    /// The same for one that the caller is working on, and so counts as borrowed.
    pub fn park_borrowed(&mut self, lane: &str, message: Message, now: Instant) {
        let id = message.id;
        self.park(lane, message, now);
        self.lanes.get_mut(lane).expect("it was just parked").lend(id);
    }

    /// Up to `count` of the lane's oldest messages that are not borrowed yet.
    pub fn borrow(&mut self, name: &LaneName, count: usize) -> Borrowed {
        let Some(filter) = self.lanes.get(name).map(|lane| lane.filter) else {
            return Borrowed { messages: Vec::new(), is_last: true };
        };
        if self.resting_through.is_some() {
            return Borrowed::default();
        }
        let inherited = self.inherited_start(filter);
        let lane = self.lanes.get_mut(name).expect("it was just found");
        if inherited.is_none() && lane.is_all_in_channel() {
            return self.end_lane(name);
        }
        let lent = lane.lend_oldest(count, inherited);
        match lent.is_empty() {
            true => self.asking.insert(Arc::clone(name)),
            false => self.asking.remove(name),
        };
        let messages = lent.iter().map(|id| self.held[id].message.clone()).collect();
        Borrowed { messages, is_last: false }
    }

    /// The caller has stopped working on all that it has borrowed of `lane`.
    pub fn give_back(&mut self, lane: &str) {
        self.lanes.get_mut(lane).into_iter().for_each(Lane::take_back);
    }

    /// The caller is done with this message, parked or not. Returns whether it is unfinished in
    /// the channel.
    pub fn settle(&mut self, id: MessageId, now: Instant) -> bool {
        let Some(held) = self.held.remove(&id) else {
            let is_stray = self.shelves.holds(id);
            self.shelves.settle(&[id]);
            return !is_stray;
        };
        let lane = self.lanes.get_mut(&held.lane).expect("a lane outlasts its messages");
        lane.forget(id);
        lane.note_settled(now);
        if held.is_in_pack {
            lane.in_packs -= 1;
            self.shelves.settle(&[id]);
            self.evicting.remove(&id);
            self.settled_at = now;
        }
        if let Some(shelf) = held.copy_on {
            lane.take_off(shelf);
            lane.copies -= 1;
            self.copied_bytes -= held.message.body.len();
            self.settled_copies.insert((shelf, id));
        }
        if self.asking.contains(&held.lane) && lane.is_all_in_channel() {
            self.ready.insert(held.lane);
        }
        self.unwritten.remove(&id)
    }

    /// Pass on nothing once the lease has ended: a write that is confirmed after that may be on a
    /// shelf that the next consumer has not listed.
    pub fn handle(
        &mut self,
        event: ShelfEvent,
        lane_of: impl Fn(&Message) -> Option<LaneName>,
        now: Instant,
    ) {
        let open = self.shelves.open_shelf();
        let read = match event {
            ShelfEvent::Reader(shelf, _) if self.shelves.is_unread(shelf) => Some(shelf),
            _ => None,
        };
        let is_message = matches!(event, ShelfEvent::Reader(_, ReaderEvent::Frame(_)));
        match (self.shelves.handle(event, now), read) {
            (Outcome::Unpacked { messages, .. }, Some(shelf)) => {
                for message in messages {
                    self.on_unpacked(shelf, lane_of(&message), message, now);
                }
            }
            (Outcome::Shelved(_), _) => self.on_written(open),
            (Outcome::NotShelved(_), _) => self.on_written(None),
            (_, Some(shelf)) if !self.shelves.is_unread(shelf) => self.on_loaded(shelf, now),
            _ => {}
        }
        if !is_message {
            self.has_inherited = self.shelves.unread_inherited().next().is_some();
        }
        self.actions.extend(self.shelves.take_fault().map(ParkingAction::Fault));
    }

    /// Lanes that may have something to lend now, new ones among them.
    pub fn take_ready_lanes(&mut self) -> BTreeSet<LaneName> {
        std::mem::take(&mut self.ready)
    }

    /// Messages that were on a shelf and have no lane. The caller must settle them.
    pub fn take_strays(&mut self) -> Vec<Message> {
        std::mem::take(&mut self.strays)
    }

    /// Prepares a handover: lends nothing more, and moves what is in memory onto shelves.
    pub fn rest(&mut self) {
        self.resting_through = Some(self.unwritten.last().copied().unwrap_or(MessageId::NONE));
        self.asking.clear();
    }

    /// Whether the slow part of [`Self::rest`] is done. Only what has arrived since is left.
    pub fn is_nearly_at_rest(&self) -> bool {
        self.shelves.loaded() == 0
            && !self.shelves.is_loading()
            && self.settled_copies.is_empty()
            && self.unwritten.first().is_none_or(|&id| Some(id) > self.resting_through)
    }

    /// Whether the next consumer would repeat nothing.
    pub fn is_at_rest(&self) -> bool {
        self.is_nearly_at_rest()
            && self.unwritten.is_empty()
            && self.writing.is_empty()
            && !self.shelves.is_retiring()
    }

    /// Whether nsqd fails or refuses, so that a handover should not wait for the shelves.
    pub fn is_obstructed(&self) -> bool {
        self.is_failing() || self.shelves.refusal().is_some()
    }

    pub fn is_failing(&self) -> bool {
        self.shelves.failure().is_some()
    }

    /// Does whatever is due, and returns when something will be due next.
    pub fn advance(&mut self, pace: Pace, now: Instant) -> Instant {
        let mut wake_at = now + IDLE_TICK;
        let mut room = 0;
        if self.is_empty() {
            self.shelves.lift_if_none(now);
        } else {
            room = self.plan_loading(now, &mut wake_at);
            self.write(pace, now, &mut wake_at);
            if self.touch_at <= now {
                self.shelves.touch(now);
                self.touch_at = now + self.touch_interval;
            }
            wake_at = wake_at.min(self.touch_at);
        }
        self.account();
        wake_at = wake_at.min(self.shelves.advance(room, now).unwrap_or(wake_at));
        self.actions.extend(self.shelves.take_actions().map(ParkingAction::Shelf));
        self.report_obstacle();
        wake_at
    }

    /// Gives the packs that are left back to nsqd.
    pub fn close(&mut self, now: Instant) {
        self.shelves.close(now);
        self.actions.extend(self.shelves.take_actions().map(ParkingAction::Shelf));
    }

    pub fn take_actions(&mut self) -> Vec<ParkingAction> {
        std::mem::take(&mut self.actions)
    }

    pub fn lanes(&self) -> impl Iterator<Item = &LaneName> {
        self.lanes.keys()
    }

    pub fn parked_at(&self, lane: &str) -> Option<Instant> {
        self.lanes.get(lane).map(|lane| lane.parked_at)
    }

    /// How many of its messages are known to wait.
    pub fn waiting_in(&self, lane: &str) -> u64 {
        self.lanes.get(lane).map_or(0, Lane::len)
    }

    /// How many take room in the channel's window.
    pub fn unwritten(&self) -> usize {
        self.unwritten.len()
    }

    /// Whether the counts may be too low, since a shelf of the last consumer's is unread.
    pub fn is_counting(&self) -> bool {
        self.has_inherited || !self.is_listed()
    }

    fn filter_of(&self, lane: &str) -> LaneFilter {
        LaneFilter::of(self.generation, [lane])
    }

    /// Where the lowest shelf starts that may hold such a lane, and has not been read yet.
    fn inherited_start(&self, lane: LaneFilter) -> Option<MessageId> {
        self.inherited_shelves(lane).next().map(|shelf| shelf.start.into())
    }

    fn inherited_shelves(&self, lane: LaneFilter) -> impl Iterator<Item = Shelf> {
        let inherited = self.has_inherited.then(|| self.shelves.unread_inherited());
        inherited.into_iter().flatten().filter(move |it| it.lanes.is_none_or(|it| it.covers(lane)))
    }

    /// Does nothing if the message is held already.
    fn hold(&mut self, name: &str, mut message: Message, now: Instant) {
        let id = message.id;
        if !self.held.contains_key(&id) {
            if !self.lanes.contains_key(name) {
                let lane = Lane::new(name.into(), self.filter_of(name), now);
                self.ready.insert(Arc::clone(&lane.name));
                self.lanes.insert(Arc::clone(&lane.name), lane);
            }
            let lane = self.lanes.get_mut(name).expect("it was just created");
            lane.add(id);
            if self.asking.contains(name) {
                self.ready.insert(Arc::clone(&lane.name));
            }
            self.peeks.iter_mut().for_each(|peek| peek.offer(name, &message));
            if self.unwritten.contains(&id) {
                message.detach();
            }
            let held =
                Held { lane: Arc::clone(&lane.name), message, is_in_pack: false, copy_on: None };
            self.held.insert(id, held);
        }
    }

    fn end_lane(&mut self, name: &LaneName) -> Borrowed {
        let lane = self.lanes.remove(name).expect("the caller has found it");
        self.asking.remove(name);
        self.ready.remove(name);
        let mut release = |id: &MessageId| {
            self.unwritten.remove(id);
            self.held.remove(id).expect("a lane's messages are held").message
        };
        lane.lent().for_each(|id| _ = release(id));
        Borrowed { messages: lane.waiting().map(release).collect(), is_last: true }
    }

    fn account(&mut self) {
        let lanes = self.lanes.len();
        let table = Load { messages: lanes, bytes: self.copied_bytes + lanes * LANE_OVERHEAD };
        let load = Load { bytes: table.bytes + self.shelves.memory(), ..table };
        let (_, for_shelves) = self.loan.account(load, self.shelves.loaded() > 0);
        self.memory_limit = for_shelves.min(MAX_MEMORY);
        self.has_room_for_lanes = self.loan.account_lanes(table) || lanes < MIN_LANES;
    }

    fn report_obstacle(&mut self) {
        let refusal = self.shelves.refusal().map(|it| ParkingObstacle::Refused(it.to_owned()));
        let failure = self.shelves.failure().filter(|_| self.is_listed());
        let obstacle = refusal
            .or(failure.map(|it| ParkingObstacle::Failed(it.to_owned())))
            .or((!self.has_room_for_lanes).then_some(ParkingObstacle::Full));
        if obstacle != self.obstacle {
            self.obstacle.clone_from(&obstacle);
            self.actions.push(ParkingAction::Obstacle(obstacle));
        }
    }
}
