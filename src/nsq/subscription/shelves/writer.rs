//! Decides which shelf each write goes to, and what is in it. One write is under way at a time.

use std::time::Duration;

use bytes::Bytes;
use tokio::time::Instant;

use super::unpacked::MESSAGE_OVERHEAD;
use super::{BALLAST, ShelfAction, ShelfFailure, ShelfFlags};
use crate::nsq::subscription::sorter::Sorter;
use crate::nsq::{Message, MessageId};
use crate::records::pack::{Origin, Packer};
use crate::records::{LaneFilter, Shelf};
use crate::sys::backoff::Backoff;

/// Small, since one message that is handled late keeps its whole pack in flight.
const PACK_SIZE: usize = 32 << 10;
/// What nsqd lets a connection hold by default is twice this.
const MAX_PACKS: usize = 1250;
/// Below this, one connection could not hold a message that was split.
const MIN_RDY: usize = 8;
pub const WRITE_SIZE: usize = 1 << 20;
/// What each message of ballast takes in nsqd's memory.
const BALLAST_COST: usize = 130;
/// Far above nsqd's default queue, ballast would take longer to write and read than the packs.
pub const MAX_BALLAST: usize = 40_000;
/// A shelf of a long backlog holds at least this many times what its ballast costs.
const MIN_SAVING: usize = 8;
const PAUSE_AFTER_REFUSAL: Duration = Duration::from_secs(5);

/// What a new shelf must fit.
#[derive(Clone, Copy, Default)]
pub struct Bounds {
    /// The memory that it may take once it is loaded.
    pub memory: usize,
    /// How many more messages are waiting to be shelved.
    pub to_come: usize,
    /// Whether it is likely to stay too small to be worth its ballast.
    pub is_brief: bool,
    /// If a later write will be of lower IDs than this one.
    pub lowest_to_come: Option<MessageId>,
    /// Present if the messages are parked.
    pub lanes: Option<LaneFilter>,
}

impl Bounds {
    /// Small shelves are not worth their ballast, so a long backlog would move from nsqd's disk
    /// into its memory. It gets larger ones instead, which the merge splits one at a time.
    fn for_messages_like(self, message: &Message, mem_queue_size: usize) -> Self {
        let worthwhile = mem_queue_size * BALLAST_COST * MIN_SAVING;
        let is_long =
            mem_queue_size <= MAX_BALLAST && self.to_come * memory_of(message) > 2 * worthwhile;
        Self { memory: if is_long { self.memory.max(worthwhile) } else { self.memory }, ..self }
    }
}

enum Access {
    Unasked,
    Asking,
    Granted(ShelfFlags),
}

struct OpenShelf {
    shelf: Shelf,
    /// Whether nsqd has confirmed its ballast.
    is_ready: bool,
    /// Whether a pack has been sent to it.
    is_used: bool,
    packs: usize,
    memory: usize,
}

struct Write {
    /// None, for the ballast.
    messages: Vec<Message>,
    packs: usize,
}

pub struct Writer {
    origin: Origin,
    access: Access,
    open: Option<OpenShelf>,
    write: Option<Write>,
    /// The latest, until a write succeeds.
    pub failure: Option<ShelfFailure>,
    /// Whether that was a failure to get access, which getting it ends.
    lacked_access: bool,
    pub retry_at: Option<Instant>,
    backoff: Backoff,
    /// Shelves that were created, and left with no pack.
    pub unused: Vec<Shelf>,
    pub actions: Vec<ShelfAction>,
}

impl Writer {
    pub fn new(origin: Origin) -> Self {
        Self {
            origin,
            access: Access::Unasked,
            open: None,
            write: None,
            failure: None,
            lacked_access: false,
            retry_at: None,
            backoff: Backoff::RECONNECT,
            unused: Vec::new(),
            actions: Vec::new(),
        }
    }

    pub fn open_shelf(&self) -> Option<Shelf> {
        self.open.as_ref().map(|open| open.shelf)
    }

    pub fn is_busy(&self) -> bool {
        self.write.is_some() || matches!(self.access, Access::Asking)
    }

    /// How many messages have left the sorter, and are not confirmed yet.
    pub fn unconfirmed(&self) -> usize {
        self.write.as_ref().map_or(0, |write| write.messages.len())
    }

    pub fn ask_for_access(&mut self, now: Instant) {
        if matches!(self.access, Access::Unasked) && self.retry_at.is_none_or(|at| at <= now) {
            self.access = Access::Asking;
            self.actions.push(ShelfAction::Require);
        }
    }

    /// For when no shelf is left.
    pub fn give_up_access(&mut self) {
        (self.access, self.failure) = (Access::Unasked, None);
        self.actions.push(ShelfAction::Lift);
    }

    pub fn on_required(&mut self, flags: Result<ShelfFlags, ShelfFailure>, now: Instant) {
        if std::mem::replace(&mut self.lacked_access, flags.is_err()) {
            self.failure = None;
        }
        match flags {
            Ok(flags) => self.access = Access::Granted(flags),
            Err(failure) => self.fail(failure, now),
        }
    }

    /// Takes the next step towards shelving what `sorter` holds from `start` upwards. If that is a
    /// write of messages, it returns their shelf and the highest ID among them.
    pub fn write(
        &mut self,
        sorter: &mut Sorter,
        start: MessageId,
        bounds: Bounds,
        now: Instant,
    ) -> Option<(Shelf, MessageId)> {
        self.ask_for_access(now);
        let (&Access::Granted(flags), None) = (&self.access, &self.write) else { return None };
        let ShelfFlags { max_msg_size, mem_queue_size, max_rdy_count } = flags;
        let first = sorter.messages_from(start).next()?;
        let (lowest, bounds) = (first.id, bounds.for_messages_like(first, mem_queue_size));
        let max_packs = max_packs(flags);
        let pack_size = PACK_SIZE.max(bounds.memory / max_packs.max(1) / 2).min(max_msg_size);
        let packer = Packer::new(&self.origin, None, pack_size, max_msg_size);
        let Some(mut packer) = packer.filter(|_| max_rdy_count >= MIN_RDY) else {
            let why = "nsqd's --max-msg-size or --max-rdy-count is too small for a shelf";
            self.fail(ShelfFailure::Refused(why.to_owned()), now);
            return None;
        };
        let takes_more = |it: &OpenShelf| {
            it.shelf.start <= lowest.digits()
                && it.shelf.lanes.zip(bounds.lanes).is_none_or(|(own, new)| own.covers(new))
                && it.packs < max_packs
                && it.memory < bounds.memory
        };
        if !self.open.as_ref().is_some_and(takes_more) {
            self.close_shelf();
            self.open = Some(OpenShelf::new(sorter, lowest, packer, bounds, flags));
            return self.write_ballast();
        }
        let open = self.open.as_mut().expect("it was just looked at");
        if !open.is_ready {
            return self.write_ballast();
        }
        let (mut memory, room) = (0, WRITE_SIZE.min(bounds.memory - open.memory));
        let count = sorter.len().min(room / memory_of(first) + 1);
        packer.reserve(count, count * first.body.len());
        let messages = sorter.withdraw(lowest, |message| {
            let fits = memory < room && open.packs + packer.count() < max_packs;
            if fits {
                message.pack_into(&mut packer);
                memory += memory_of(message);
            }
            fits
        });
        let (shelf, highest, packs) = (open.shelf, messages.last()?.id, packer.finish());
        open.is_used = true;
        self.write = Some(Write { messages, packs: packs.len() });
        self.actions.push(ShelfAction::Write(shelf, packs));
        Some((shelf, highest))
    }

    /// Ballast fills the topic's memory queue, so that the packs go to disk. Even with none, the
    /// first write is not of messages: it shows that the shelf may be written and read.
    fn write_ballast(&mut self) -> Option<(Shelf, MessageId)> {
        let shelf = self.open_shelf()?;
        self.write = Some(Write { messages: Vec::new(), packs: 0 });
        let ballast = vec![Bytes::from_static(&[BALLAST]); shelf.ballast.into()];
        self.actions.push(ShelfAction::Write(shelf, ballast));
        None
    }

    /// Returns the messages of that write.
    pub fn on_written(&mut self, written: Result<(), ShelfFailure>, now: Instant) -> Vec<Message> {
        let (Some(write), Some(open)) = (self.write.take(), &mut self.open) else {
            return Vec::new();
        };
        match written {
            Ok(()) => {
                (open.is_ready, open.packs) = (true, open.packs + write.packs);
                open.memory += write.messages.iter().map(memory_of).sum::<usize>();
                self.failure = None;
                self.backoff.reset();
            }
            Err(failure) => self.fail(failure, now),
        }
        write.messages
    }

    /// Nothing more is written to the open shelf. No write may be under way.
    pub fn close_shelf(&mut self) {
        if let Some(open) = self.open.take() {
            self.actions.push(ShelfAction::CloseWriter);
            self.unused.extend((!open.is_used).then_some(open.shelf));
        }
    }

    /// Access is asked for again, since nsqd may be back with other limits.
    fn fail(&mut self, failure: ShelfFailure, now: Instant) {
        let pause = match failure {
            ShelfFailure::Refused(_) => {
                self.close_shelf();
                PAUSE_AFTER_REFUSAL
            }
            ShelfFailure::Failed(_) => self.backoff.next_pause(),
        };
        (self.access, self.failure, self.retry_at) =
            (Access::Unasked, Some(failure), Some(now + pause));
    }
}

impl OpenShelf {
    /// Packs the first messages on trial, to see how many go into a pack.
    fn new(
        sorter: &Sorter,
        start: MessageId,
        mut packer: Packer,
        bounds: Bounds,
        flags: ShelfFlags,
    ) -> Self {
        let mut bytes = 0;
        let sample = sorter.messages_from(start).take_while(|it| {
            bytes += memory_of(it);
            bytes - memory_of(it) < WRITE_SIZE
        });
        let count = sample.map(|it| it.pack_into(&mut packer)).count();
        let per_pack = count.div_ceil(packer.count().max(1)).try_into().unwrap_or(u16::MAX);
        let likely_memory = bounds.memory.min(bytes / packer.count().max(1) * max_packs(flags));
        let is_worthwhile = !bounds.is_brief
            && flags.mem_queue_size <= MAX_BALLAST.min(likely_memory / BALLAST_COST / 2);
        let ballast = if is_worthwhile { flags.mem_queue_size } else { 0 };
        let start = start.min(bounds.lowest_to_come.unwrap_or(start)).digits();
        let shelf = Shelf::new(start, per_pack, ballast.max(1) as u16).with_lanes(bounds.lanes);
        Self { shelf, is_ready: false, is_used: false, packs: 0, memory: 0 }
    }
}

fn max_packs(flags: ShelfFlags) -> usize {
    MAX_PACKS.min(flags.max_rdy_count / 2)
}

pub fn memory_of(message: &Message) -> usize {
    message.body.len() + MESSAGE_OVERHEAD
}
