//! When parked messages go onto a shelf, and what follows once nsqd has confirmed them.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::Instant;

use super::{Parking, ParkingAction};
use crate::nsq::subscription::shelves::{Bounds, WRITE_SIZE, memory_of};
use crate::nsq::subscription::sorter::Sorter;
use crate::nsq::{Body, MessageId};
use crate::records::{LaneFilter, Shelf};

/// A write waits for this part of the window. Smaller ones would make small packs and many shelves.
const BATCH_PART: usize = 8;
/// What each message takes at [`Pace::Slow`].
const SLOW_PACE: Duration = Duration::from_micros(100);
const FLUSH_PAUSE: Duration = Duration::from_millis(20);
/// How soon it looks again at lanes that were catching up.
const CATCH_UP_POLL: Duration = Duration::from_millis(10);
/// While fewer than this are unread, a new shelf gets no ballast. So parking a few messages is quick,
/// and so are the small shelves of a lane that is nearly back.
const BRIEF_MESSAGES: usize = 2500;
/// With more lanes than this, a filter would let few others pass, and change with each new one.
const MAX_FILTERED_LANES: usize = 8;

/// How fast messages may leave the channel for a shelf.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Pace {
    Stopped,
    /// At most 10,000 a second, in batches that suit the caller's window.
    Slow {
        window: usize,
    },
    Fast {
        window: usize,
    },
    /// However few there are, so that the channel can run empty.
    Flush,
}

impl Parking {
    pub(super) fn write(&mut self, pace: Pace, now: Instant, wake_at: &mut Instant) {
        if self.shelves.is_writing() || self.shelves.is_backing_off(now) || !self.is_listed() {
            return;
        }
        if self.lanes.is_empty() {
            self.shelves.stop_writing();
        }
        let from_channel = self.due_from_channel(pace, now, wake_at);
        let evicts =
            !self.evicting.is_empty() && (from_channel.is_empty() || !self.last_write_was_eviction);
        let batch = match evicts {
            true => self.batch_of(self.evicting.iter()),
            false => self.batch_of(from_channel.iter()),
        };
        if batch.len() == 0 {
            return self.shelves.forget_failed_write();
        }
        let ids = Vec::from_iter(batch.ids());
        let Some(highest) =
            self.shelves.shelve(&mut { batch }, MessageId::NONE, self.bounds(), now)
        else {
            return;
        };
        for id in ids.into_iter().take_while(|&id| id <= highest) {
            let name = &self.held[&id].lane;
            self.lanes.get_mut(name).expect("it holds a message").in_write += 1;
            self.writing.insert(id, Arc::clone(name));
        }
        self.last_write_was_eviction = evicts;
        match pace {
            _ if evicts => {}
            Pace::Slow { .. } => self.write_at = now + SLOW_PACE * self.writing.len() as u32,
            Pace::Flush => self.write_at = now + FLUSH_PAUSE,
            Pace::Fast { .. } | Pace::Stopped => {}
        }
    }

    /// A lane's lowest always go first. So what is on shelves is older than what is left in the
    /// channel, and the next consumer may deliver it without waiting for that.
    fn due_from_channel(
        &mut self,
        pace: Pace,
        now: Instant,
        wake_at: &mut Instant,
    ) -> Vec<MessageId> {
        let least = match pace {
            Pace::Stopped => return Vec::new(),
            // Until the inherited shelves are read, any message may start a lane.
            Pace::Slow { .. } | Pace::Fast { .. }
                if self.has_inherited && !self.has_room_for_lanes =>
            {
                return Vec::new();
            }
            Pace::Flush => 1,
            Pace::Slow { window } | Pace::Fast { window } => window.div_ceil(BATCH_PART).max(1),
        };
        if self.unwritten.len() < least {
            return Vec::new();
        }
        if self.write_at <= now || self.resting_through.is_some() {
            let is_due = |id: &&MessageId| {
                pace == Pace::Flush || !self.lanes[&self.held[*id].lane].is_catching_up(now)
            };
            let due = Vec::from_iter(self.unwritten.iter().filter(is_due).copied());
            if due.len() >= least {
                return due;
            }
            self.write_at = now + CATCH_UP_POLL;
        }
        *wake_at = self.write_at.min(*wake_at);
        Vec::new()
    }

    fn batch_of<'a>(&self, ids: impl Iterator<Item = &'a MessageId>) -> Sorter {
        let (mut batch, mut memory) = (Sorter::default(), 0);
        for message in ids.map(|id| &self.held[id].message) {
            batch.hold_back(message.clone());
            memory += memory_of(message);
            if memory >= WRITE_SIZE {
                break;
            }
        }
        batch
    }

    fn bounds(&self) -> Bounds {
        let lanes = match self.lanes.len() {
            ..=MAX_FILTERED_LANES => {
                LaneFilter::of(self.generation, self.lanes.keys().map(|it| &**it))
            }
            _ => LaneFilter::of_every_lane(self.generation),
        };
        let shelved = self.shelves.unread_messages() as usize;
        Bounds {
            memory: (self.memory_limit / 2).max(1),
            to_come: shelved,
            is_brief: shelved + self.evicting.len() < BRIEF_MESSAGES,
            lowest_to_come: self.evicting.first().copied(),
            lanes: Some(lanes),
        }
    }

    /// `shelf` is `None` if the write failed.
    pub(super) fn on_written(&mut self, shelf: Option<Shelf>) {
        let mut finished = Vec::new();
        for (id, name) in std::mem::take(&mut self.writing) {
            let lane = self.lanes.get_mut(&name).expect("a lane outlasts a write of its messages");
            lane.in_write -= 1;
            if lane.in_write == 0 && self.asking.contains(&name) {
                self.ready.insert(Arc::clone(&name));
            }
            let Some(shelf) = shelf else { continue };
            if lane.put_on(shelf, id) {
                self.contents.entry(shelf).or_default().push(name);
            }
            let Some(held) = self.held.get_mut(&id) else {
                lane.take_off(shelf);
                self.settled_copies.insert((shelf, id));
                continue;
            };
            finished.extend(self.unwritten.remove(&id).then_some(id));
            if std::mem::take(&mut held.is_in_pack) {
                lane.in_packs -= 1;
                self.evicting.remove(&id);
                self.shelves.settle(&[id]);
            }
            if held.copy_on.take().is_some() {
                lane.copies -= 1;
                self.copied_bytes -= held.message.body.len();
            }
            if lane.is_lent(id) {
                held.message.detach();
                held.copy_on = Some(shelf);
                lane.copies += 1;
                self.copied_bytes += held.message.body.len();
            } else {
                lane.forget(id);
                self.held.remove(&id);
            }
        }
        self.actions.extend((!finished.is_empty()).then_some(ParkingAction::Finish(finished)));
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::nsq::shelf::ListedShelf;
    use crate::nsq::subscription::shelves::ShelfEvent;
    use crate::nsq::{Budget, Load};
    use crate::testing::{id, origin};

    #[test]
    fn a_shelf_is_brief_while_few_messages_are_unread_on_whichever_shelves() {
        for (messages, is_brief) in [(30, true), (BRIEF_MESSAGES as u64, false)] {
            let (now, room) = (Instant::now(), Load { messages: 1000, bytes: 1 << 20 });
            let mut parking =
                Parking::new(origin("t"), 1, &Budget::new(room, room), Duration::from_secs(3), now);
            parking.advance(Pace::Stopped, now);
            let shelf = Shelf::new(id(1).digits(), 1, 1);
            let listed = ListedShelf { topic: String::new(), shelf, messages, has_client: false };
            parking.handle(ShelfEvent::Listed(Ok(vec![listed])), |_| None, now);
            assert_eq!(parking.bounds().is_brief, is_brief);
        }
    }
}
