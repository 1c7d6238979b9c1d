//! Which shelf of parked messages is read next, and what goes back onto another to make room.

use std::time::Duration;

use tokio::time::Instant;

use super::{LaneName, Parking, Peek};
use crate::nsq::{Message, MessageId};
use crate::records::Shelf;

/// A load that would push out messages that are in use comes no sooner than this after the last.
const CROWDED_LOAD_PAUSE: Duration = Duration::from_secs(1);
/// Loaded messages count as in use if one was settled this recently.
const IN_USE: Duration = Duration::from_millis(250);
/// After this long with none settled they go back onto a shelf, which frees the memory.
const UNUSED: Duration = Duration::from_secs(30);
/// Any room at all lets a reader take a pack.
const ONE_PACK: usize = 1;

impl Parking {
    /// Starts the next load or eviction. Returns how many more bytes a load may take.
    pub(super) fn plan_loading(&mut self, now: Instant, wake_at: &mut Instant) -> usize {
        let may_evict = self.shelves.refusal().is_none();
        if !may_evict {
            self.evicting.clear();
        }
        if !self.shelves.is_loading() && self.is_listed() {
            let is_roomy = self.shelves.memory() <= self.memory_limit / 2;
            let load_at = (self.loaded_at + CROWDED_LOAD_PAUSE).min(self.settled_at + IN_USE);
            let is_unused = self.resting_through.is_some()
                || now >= self.settled_at.max(self.loaded_at) + UNUSED;
            if !is_roomy && now < load_at {
                *wake_at = load_at.min(*wake_at);
            } else if let Some(shelf) = self.wanted_shelf() {
                self.shelves.load(shelf, now);
            }
            if is_unused && may_evict && self.evicting.is_empty() && self.shelves.loaded() > 0 {
                self.evicting = self.loaded(|_| true).into_iter().collect();
            }
        }
        if !self.shelves.is_loading() || !self.evicting.is_empty() {
            return 0;
        }
        let room = self.memory_limit.saturating_sub(self.shelves.memory());
        if room > 0 && !self.shelves.is_reader_full() {
            return room;
        }
        self.evicting.extend(may_evict.then(|| self.least_needed(now)).into_iter().flatten());
        // If nothing can go, only loading more can end the wait.
        if self.evicting.is_empty() { ONE_PACK } else { 0 }
    }

    /// A lane with nothing lent comes first. What another has lent may be waiting for it: in the order
    /// by time, each home waits for every source.
    fn wanted_shelf(&self) -> Option<Shelf> {
        if self.resting_through.is_some() {
            // The next consumer would not know that these are settled.
            return self.settled_copies.first().map(|&(shelf, _)| shelf);
        }
        let blocking = self.asking.iter().map(|name| &self.lanes[name]).filter_map(|lane| {
            let inherited =
                self.inherited_shelves(lane.filter).next().map(|it| (it.start.into(), it));
            lane.runs().chain(inherited).min().map(|lowest| (lane.has_lent(), lowest))
        });
        // An inherited shelf may hold lanes that nobody asks for, since nobody knows of them.
        let is_unknown = |shelf: &Shelf| {
            !self.contents.contains_key(shelf) && self.shelves.open_shelf() != Some(*shelf)
        };
        let unknown =
            self.shelves.unread().find(is_unknown).map(|it| (false, (it.start.into(), it)));
        let peeked = self.peeks.iter().find_map(Peek::wanted_shelf);
        peeked.or(blocking.chain(unknown).min().map(|(_, (_, shelf))| shelf))
    }

    /// The loaded messages of lanes that stand still, or else of those that have enough, or else of
    /// those that have some lent while another has none, or else the higher half. The lowest that is
    /// asked for by a lane with nothing lent always stays, so loading cannot go round in circles.
    fn least_needed(&self, now: Instant) -> Vec<MessageId> {
        let is_asking = |name: &LaneName| self.asking.contains(name) || self.ready.contains(name);
        let mut chosen = self.loaded(|name| !is_asking(name) && !self.lanes[name].is_moving(now));
        if chosen.is_empty() {
            chosen = self.loaded(|name| !is_asking(name));
        }
        if chosen.is_empty() && self.asking.iter().any(|name| !self.lanes[name].has_lent()) {
            chosen = self.loaded(|name| self.lanes[name].has_lent());
        }
        if chosen.is_empty() {
            chosen = self.loaded(|_| true);
            chosen.drain(..chosen.len().div_ceil(2));
        }
        chosen
    }

    fn loaded(&self, of_lane: impl Fn(&LaneName) -> bool) -> Vec<MessageId> {
        let loaded = self.held.iter().filter(|(_, it)| it.is_in_pack && of_lane(&it.lane));
        loaded.map(|(&id, _)| id).collect()
    }

    pub(super) fn on_unpacked(
        &mut self,
        shelf: Shelf,
        lane: Option<LaneName>,
        message: Message,
        now: Instant,
    ) {
        if self.settled_copies.contains(&(shelf, message.id)) {
            return self.shelves.settle(&[message.id]);
        }
        let Some(lane) = lane else { return self.strays.push(message) };
        let id = message.id;
        self.hold(&lane, message, now);
        self.note_taken_off(shelf, id);
    }

    fn note_taken_off(&mut self, shelf: Shelf, id: MessageId) {
        let held = self.held.get_mut(&id).expect("it is in memory");
        let lane = self.lanes.get_mut(&held.lane).expect("it holds a message");
        lane.in_packs += u64::from(!std::mem::replace(&mut held.is_in_pack, true));
        lane.take_off(shelf);
        if held.copy_on.take_if(|it| *it == shelf).is_some() {
            lane.copies -= 1;
            self.copied_bytes -= held.message.body.len();
        }
    }

    pub(super) fn on_loaded(&mut self, shelf: Shelf, now: Instant) {
        self.loaded_at = now;
        // nsqd has lost these, or they are in a pack of another shelf too.
        let missing = self.held.iter().filter(|(_, it)| it.copy_on == Some(shelf));
        for id in Vec::from_iter(missing.map(|(&id, _)| id)) {
            self.note_taken_off(shelf, id);
        }
        for name in self.contents.remove(&shelf).unwrap_or_default() {
            let lane = self.lanes.get_mut(&name).expect("a lane outlasts its shelves");
            lane.note_read(shelf);
        }
        self.settled_copies.retain(|&(of, _)| of != shelf);
        self.peeks.iter_mut().for_each(|peek| peek.note_read(shelf));
        self.ready.extend(self.asking.iter().cloned());
    }
}
