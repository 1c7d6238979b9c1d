//! A subscription's shelves: which exist, which are being read, and when each may be deleted.
//! It does no I/O. `docs/backlogs.md` has the steps and why they are safe.

mod driver;
mod reader;
#[cfg(test)]
mod tests;
mod unpacked;
mod writer;

use std::collections::BTreeMap;
use std::time::Duration;

use bytes::Bytes;
use tokio::time::Instant;

pub(super) use self::driver::ShelfDriver;
pub use self::driver::ShelfPermit;
use self::reader::Reader;
use self::unpacked::Unpacked;
use self::writer::Writer;
pub(super) use self::writer::{Bounds, MAX_BALLAST, WRITE_SIZE, memory_of};
use super::pending::Pending;
use super::recovery::Wait;
use super::snapshot::ChannelSnapshot;
use super::sorter::Sorter;
use crate::nsq::codec::{Command, Frame};
use crate::nsq::shelf::ListedShelf;
use crate::nsq::{Message, MessageId, ServerLimits};
use crate::records::Shelf;
use crate::records::pack::{self, BadPack, Entry, Origin};
use crate::sys::backoff::Backoff;

/// A message that has only this byte is ballast.
const BALLAST: u8 = b'.';
/// A frozen member can wake and still create a shelf, of copies. This is how soon it is found.
const SWEEP_INTERVAL: Duration = Duration::from_secs(30);
/// nsqd drops a frozen client after two heartbeats, so one that stays for longer is not ours.
const CLIENT_PATIENCE: Duration = Duration::from_secs(5);
const CLIENT_POLL: Duration = Duration::from_millis(10);

#[derive(Debug)]
pub enum ShelfEvent {
    Listed(Result<Vec<ListedShelf>, String>),
    Required(Result<ShelfFlags, ShelfFailure>),
    Written(Result<(), ShelfFailure>),
    Reader(Shelf, ReaderEvent),
    Deleted(Shelf, Result<(), String>),
}

/// The flags of nsqd that decide what fits on a shelf.
#[derive(Clone, Copy, Debug)]
pub struct ShelfFlags {
    pub max_msg_size: usize,
    pub mem_queue_size: usize,
    pub max_rdy_count: usize,
}

#[derive(Debug)]
pub enum ReaderEvent {
    /// With how many probes it published.
    Opened(ServerLimits, u64),
    Frame(Frame),
    Snapshot(ChannelSnapshot),
    /// Its connection or its request failed.
    Failed(String),
}

#[derive(Debug, PartialEq)]
pub enum ShelfAction {
    /// In place of any listing that is still under way.
    List,
    /// Asks for permission to create shelves, and for nsqd's flags.
    Require,
    /// Says that there are no shelves, and will be none before the next `Require`.
    Lift,
    /// Publishes these. A new connection first subscribes to the shelf, which creates it together
    /// with its channel, and pauses it.
    Write(Shelf, Vec<Bytes>),
    CloseWriter,
    Reader(Shelf, ReaderAction),
    Delete(Shelf),
}

#[derive(Debug, PartialEq)]
pub enum ReaderAction {
    /// In place of any request that is still under way.
    ReadSnapshot,
    /// Subscribes at `RDY 0`, publishes a probe of ballast if it may, and unpauses the shelf.
    Open,
    Send(Command<'static>),
    /// Closes the connection, and cancels any request.
    Disconnect,
}

#[derive(Clone, Debug, PartialEq)]
pub enum ShelfFailure {
    /// This member may not create shelves, so waiting would not help.
    Refused(String),
    Failed(String),
}

/// What is wrong with what came off a shelf.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum ShelfFault {
    #[error("shelves were found that an older version may have passed over: {0}")]
    Unguarded(String),
    #[error("a message on a shelf is passed on as it is, since {0}")]
    BadPack(BadPack),
    #[error(
        "messages may be lost: nsqd dropped {0} from a shelf, as it does on a full disk, in a crash or when told to"
    )]
    Dropped(u64),
}

/// What the subscription must do about an event.
pub(super) enum Outcome {
    None,
    /// These came off a shelf, in rising order.
    Unpacked {
        messages: Vec<Message>,
        is_inherited: bool,
        /// Whether none of them can have a predecessor in the channel.
        are_proved: bool,
    },
    Shelved(Vec<Message>),
    NotShelved(Vec<Message>),
}

struct Known {
    /// An estimate, if it is inherited.
    messages: u64,
    is_inherited: bool,
    /// `None` until its turn comes.
    reader: Option<Reader>,
}

impl Known {
    fn is_unread(&self) -> bool {
        self.reader.as_ref().is_none_or(Reader::is_loading)
    }
}

pub(super) struct Shelves {
    known: BTreeMap<Shelf, Known>,
    deleting: BTreeMap<Shelf, Pending<()>>,
    unpacked: Unpacked,
    writer: Writer,
    listing: Pending<()>,
    /// Whether `known` has every shelf, apart from those that hold only copies.
    is_listed: bool,
    /// Whether nothing that an earlier consumer shelved can have a predecessor in the channel.
    inherited_are_proved: bool,
    clients_since: Option<Instant>,
    /// Whether the driver has been told that there are none.
    is_lifted: bool,
    failure: Option<String>,
    backoff: Backoff,
    fault: Option<ShelfFault>,
    msg_timeout: Duration,
    actions: Vec<ShelfAction>,
}

impl Shelves {
    pub fn new(
        origin: Origin,
        inherited_are_proved: bool,
        msg_timeout: Duration,
        now: Instant,
    ) -> Self {
        Self {
            known: BTreeMap::new(),
            deleting: BTreeMap::new(),
            unpacked: Unpacked::default(),
            writer: Writer::new(origin),
            listing: Pending::Due(now),
            is_listed: false,
            inherited_are_proved,
            clients_since: None,
            is_lifted: false,
            failure: None,
            backoff: Backoff::RECONNECT,
            fault: None,
            msg_timeout,
            actions: Vec::new(),
        }
    }

    pub fn handle(&mut self, event: ShelfEvent, now: Instant) -> Outcome {
        match event {
            ShelfEvent::Listed(listed) => self.on_listed(listed, now),
            ShelfEvent::Required(access) => {
                if let (Err(ShelfFailure::Refused(reason)), true) = (&access, self.has_inherited())
                {
                    self.fault = Some(ShelfFault::Unguarded(reason.clone()));
                }
                self.writer.on_required(access, now);
            }
            ShelfEvent::Written(written) => return self.on_written(written, now),
            ShelfEvent::Reader(shelf, event) => return self.on_reader_event(shelf, event, now),
            ShelfEvent::Deleted(shelf, Ok(())) => {
                self.deleting.remove(&shelf);
                self.failure = None;
            }
            ShelfEvent::Deleted(shelf, Err(error)) => {
                self.deleting.insert(shelf, Pending::Due(now + self.backoff.next_pause()));
                self.failure = Some(error);
            }
        }
        Outcome::None
    }

    fn on_listed(&mut self, listed: Result<Vec<ListedShelf>, String>, now: Instant) {
        let Pending::Sent(()) = self.listing else { return };
        let mut listed = match listed {
            Ok(listed) => listed,
            Err(error) => {
                self.listing = Pending::Due(now + self.backoff.next_pause());
                self.failure = Some(error);
                return;
            }
        };
        self.failure = None;
        self.backoff.reset();
        listed.retain(|it| !self.is_own(it.shelf));
        // An earlier consumer that is still connected may yet move messages to a new shelf.
        let is_changing = self.inherited_are_proved && listed.iter().any(|it| it.has_client);
        if is_changing && now - *self.clients_since.get_or_insert(now) < CLIENT_PATIENCE {
            self.listing = Pending::Due(now + CLIENT_POLL);
            return;
        }
        for ListedShelf { shelf, messages, .. } in listed {
            self.known.insert(shelf, Known { messages, is_inherited: true, reader: None });
        }
        (self.is_listed, self.clients_since, self.listing) = (true, None, Pending::Idle);
    }

    /// Whether this subscription wrote it, or has begun to read it.
    fn is_own(&self, shelf: Shelf) -> bool {
        self.known.get(&shelf).is_some_and(|it| !it.is_inherited || it.reader.is_some())
            || self.writer.open_shelf() == Some(shelf)
            || self.deleting.contains_key(&shelf)
    }

    fn on_written(&mut self, written: Result<(), ShelfFailure>, now: Instant) -> Outcome {
        let (is_confirmed, shelf) = (written.is_ok(), self.writer.open_shelf());
        let messages = self.writer.on_written(written, now);
        if !is_confirmed {
            return Outcome::NotShelved(messages);
        }
        if let Some(known) = shelf.and_then(|shelf| self.known.get_mut(&shelf)) {
            known.messages += messages.len() as u64;
        }
        Outcome::Shelved(messages)
    }

    fn on_reader_event(&mut self, shelf: Shelf, event: ReaderEvent, now: Instant) -> Outcome {
        let Some(Known { reader: Some(reader), is_inherited, messages }) =
            self.known.get_mut(&shelf)
        else {
            return Outcome::None;
        };
        match event {
            // The rest of a read, from a connection that the reader has just given up.
            ReaderEvent::Frame(_) if !reader.is_connected() => {}
            ReaderEvent::Opened(limits, probes) => reader.on_opened(limits, probes, now),
            ReaderEvent::Failed(error) => reader.on_failure(error, now),
            ReaderEvent::Snapshot(snapshot) => {
                self.fault = reader.on_snapshot(&snapshot, now).or(self.fault.take());
                if !reader.is_loading() {
                    self.unpacked.drop_fragments(shelf);
                    let missing = if *is_inherited { 0 } else { std::mem::take(messages) };
                    self.fault =
                        (missing > 0).then_some(ShelfFault::Dropped(missing)).or(self.fault.take());
                }
            }
            ReaderEvent::Frame(Frame::NotInFlight(id)) => reader.on_expired(id),
            ReaderEvent::Frame(Frame::Message(message)) if reader.on_message(&message, now) => {
                let entries = entries_of(&message, &mut self.fault);
                *messages = messages.saturating_sub(entries.len() as u64);
                let are_proved = *is_inherited && self.fault.is_none();
                return Outcome::Unpacked {
                    messages: self.unpacked.add(shelf, message.id, entries),
                    is_inherited: *is_inherited,
                    are_proved,
                };
            }
            ReaderEvent::Frame(_) => {}
        }
        Outcome::None
    }

    /// The channel has been proved empty. Only now can a listing be sure to show every shelf, since
    /// an earlier consumer finishes a message only after it has shelved it.
    pub fn note_proof(&mut self, now: Instant) {
        if !std::mem::replace(&mut self.inherited_are_proved, true) {
            (self.is_listed, self.listing) = (false, Pending::Due(now));
        }
    }

    pub fn is_listed(&self) -> bool {
        self.is_listed
    }

    /// Whether a shelf holds messages, or is being created.
    pub fn any(&self) -> bool {
        !self.known.is_empty() || self.writer.open_shelf().is_some()
    }

    /// Whether none can have been left by an earlier consumer that was still gathering.
    pub fn are_proved(&self) -> bool {
        self.inherited_are_proved || (self.is_listed && !self.any())
    }

    /// Where the last of the inherited shelves starts, once they are proved.
    pub fn proved_start(&self) -> Option<MessageId> {
        let inherited = self.known.iter().rev().find(|(_, known)| known.is_inherited);
        inherited.filter(|_| self.inherited_are_proved).map(|(shelf, _)| shelf.start.into())
    }

    /// Where each shelf starts that may still hold a message that is not in memory, in rising order.
    pub fn unread_starts(&self) -> impl Iterator<Item = MessageId> {
        self.unread().map(|shelf| shelf.start.into())
    }

    pub fn unread(&self) -> impl Iterator<Item = Shelf> {
        self.known.iter().filter(|(_, known)| known.is_unread()).map(|(&shelf, _)| shelf)
    }

    pub fn is_unread(&self, shelf: Shelf) -> bool {
        self.known.get(&shelf).is_some_and(Known::is_unread)
    }

    /// Those that an earlier consumer wrote, so that only their names say what is on them.
    pub fn unread_inherited(&self) -> impl Iterator<Item = Shelf> {
        let inherited = self.known.iter().filter(|(_, it)| it.is_inherited && it.is_unread());
        inherited.map(|(&shelf, _)| shelf)
    }

    pub fn is_loading(&self) -> bool {
        self.readers().any(Reader::is_loading)
    }

    /// Whether a load cannot go on until some packs are finished.
    pub fn is_reader_full(&self) -> bool {
        self.readers().any(Reader::is_full)
    }

    /// Starts to load the lowest shelf that is unread, unless a write to it is under way.
    pub fn load_next(&mut self, now: Instant) {
        if let Some((&shelf, _)) = self.known.iter().find(|(_, it)| it.reader.is_none()) {
            self.load(shelf, now);
        }
    }

    /// The same for any that is unread.
    pub fn load(&mut self, shelf: Shelf, now: Instant) {
        let Some(known) = self.known.get_mut(&shelf) else { return };
        if self.writer.open_shelf() == Some(shelf) {
            if self.writer.is_busy() {
                return;
            }
            self.writer.close_shelf();
        }
        known.reader = Some(Reader::new(self.msg_timeout, now));
    }

    pub fn is_writing(&self) -> bool {
        self.writer.is_busy()
    }

    pub fn unconfirmed(&self) -> usize {
        self.writer.unconfirmed()
    }

    pub fn open_shelf(&self) -> Option<Shelf> {
        self.writer.open_shelf()
    }

    pub fn open_start(&self) -> Option<MessageId> {
        self.writer.open_shelf().map(|shelf| shelf.start.into())
    }

    /// Takes the next step towards shelving what `sorter` holds from `start` upwards. Returns the
    /// highest ID that this step took out of it.
    pub fn shelve(
        &mut self,
        sorter: &mut Sorter,
        start: MessageId,
        bounds: Bounds,
        now: Instant,
    ) -> Option<MessageId> {
        self.is_lifted = false;
        let (shelf, highest) = self.writer.write(sorter, start, bounds, now)?;
        self.known.entry(shelf).or_insert(Known { messages: 0, is_inherited: false, reader: None });
        Some(highest)
    }

    /// Nothing is waiting to be written, so a write that has failed holds nothing up any more.
    pub fn stop_writing(&mut self) {
        if !self.writer.is_busy() {
            self.writer.close_shelf();
            self.writer.failure.take_if(|failure| matches!(failure, ShelfFailure::Failed(_)));
        }
    }

    /// The same with the shelf left open. A refusal is forgotten too, since only the next write
    /// would show that its cause has gone.
    pub fn forget_failed_write(&mut self) {
        self.writer.failure = None;
    }

    pub fn is_backing_off(&self, now: Instant) -> bool {
        self.writer.retry_at.is_some_and(|at| now < at)
    }

    /// Why nothing can be shelved, if waiting would not help.
    pub fn refusal(&self) -> Option<&str> {
        match self.writer.failure.as_ref()? {
            ShelfFailure::Refused(reason) => Some(reason),
            ShelfFailure::Failed(_) => None,
        }
    }

    /// Whether this message came off a shelf, and is not settled.
    pub fn holds(&self, id: MessageId) -> bool {
        self.unpacked.contains(id)
    }

    pub fn unsettled(&self) -> impl Iterator<Item = Message> {
        self.unpacked.messages()
    }

    /// These have been handled, or are on another shelf.
    pub fn settle(&mut self, ids: &[MessageId]) {
        if self.unpacked.len() > 0 {
            ids.iter().for_each(|&id| self.unpacked.settle(id));
        }
    }

    /// Whether no shelf is being written, read or deleted.
    pub fn is_at_rest(&self) -> bool {
        !self.is_retiring() && self.open_start().is_none()
    }

    /// Whether one is being read or deleted.
    pub fn is_retiring(&self) -> bool {
        self.readers().next().is_some() || !self.deleting.is_empty()
    }

    pub fn memory(&self) -> usize {
        self.unpacked.memory()
    }

    /// How many messages have been loaded and not settled.
    pub fn loaded(&self) -> usize {
        self.unpacked.len()
    }

    pub fn oldest_timestamp(&self) -> Option<i64> {
        self.unpacked.oldest_timestamp()
    }

    /// How many have yet to be loaded.
    pub fn unread_messages(&self) -> u64 {
        self.known.values().filter(|it| it.is_unread()).map(|it| it.messages).sum()
    }

    pub fn take_fault(&mut self) -> Option<ShelfFault> {
        self.fault.take()
    }

    /// What nsqd has failed to do, until it does.
    pub fn failure(&self) -> Option<&str> {
        let of_writer = self.writer.failure.as_ref().and_then(|failure| match failure {
            ShelfFailure::Failed(error) => Some(error),
            ShelfFailure::Refused(_) => None,
        });
        let of_reader = self.readers().find_map(|reader| reader.failure.as_ref());
        of_writer.or(of_reader).or(self.failure.as_ref()).map(String::as_str)
    }

    pub fn long_wait(&self, now: Instant) -> Option<Wait> {
        self.readers().find_map(|reader| reader.long_wait(now))
    }

    pub fn touch(&mut self, now: Instant) {
        self.known.values_mut().filter_map(|it| it.reader.as_mut()).for_each(|it| it.touch(now));
    }

    /// For a subscription that has no use for shelves now.
    pub fn lift_if_none(&mut self, now: Instant) {
        if self.known.is_empty() && !self.writer.is_busy() && !self.is_lifted {
            self.writer.close_shelf();
            if self.is_listed && self.deleting.is_empty() && self.writer.unused.is_empty() {
                self.is_lifted = true;
                self.writer.give_up_access();
                self.listing = Pending::Due(now + SWEEP_INTERVAL);
            }
        }
    }

    /// `room` is how many more bytes a load may take. Returns when something will be due next.
    pub fn advance(&mut self, room: usize, now: Instant) -> Option<Instant> {
        let mut wake_at = self.writer.retry_at.filter(|&at| at > now);
        if self.has_inherited() {
            self.is_lifted = false;
            self.writer.ask_for_access(now);
        }
        self.finish_settled_packs();
        for (&shelf, known) in &mut self.known {
            let Some(reader) = &mut known.reader else { continue };
            wake_at = earlier(wake_at, reader.advance(room, now));
            self.actions
                .extend(reader.take_actions().into_iter().map(|it| ShelfAction::Reader(shelf, it)));
        }
        self.retire_shelves(now);
        for (&shelf, deletion) in &mut self.deleting {
            self.actions
                .extend(deletion.send_if_due(now, || ()).then_some(ShelfAction::Delete(shelf)));
            wake_at = earlier(wake_at, deletion.due_at());
        }
        if self.is_lifted && self.listing.is_idle() {
            self.listing = Pending::Due(now + SWEEP_INTERVAL);
        }
        if self.listing.send_if_due(now, || ()) {
            self.actions.push(ShelfAction::List);
        }
        earlier(wake_at, self.listing.due_at())
    }

    fn finish_settled_packs(&mut self) {
        for (shelf, pack) in self.unpacked.take_settled_packs() {
            let reader = self.known.get_mut(&shelf).and_then(|known| known.reader.as_mut());
            reader.expect("a shelf is known for as long as it has packs").finish(pack);
        }
    }

    fn retire_shelves(&mut self, now: Instant) {
        let is_done = |_: &_, known: &mut Known| known.reader.as_ref().is_some_and(Reader::is_done);
        for (shelf, _) in self.known.extract_if(.., is_done) {
            self.actions.push(ShelfAction::Reader(shelf, ReaderAction::Disconnect));
            self.deleting.insert(shelf, Pending::Due(now));
        }
        self.deleting.extend(self.writer.unused.drain(..).map(|shelf| (shelf, Pending::Due(now))));
    }

    /// Gives the packs that are left back to nsqd.
    pub fn close(&mut self, now: Instant) {
        self.finish_settled_packs();
        for (&shelf, known) in &mut self.known {
            let Some(reader) = &mut known.reader else { continue };
            reader.close(now);
            self.actions
                .extend(reader.take_actions().into_iter().map(|it| ShelfAction::Reader(shelf, it)));
        }
    }

    pub fn take_actions(&mut self) -> impl Iterator<Item = ShelfAction> {
        self.writer.actions.drain(..).chain(self.actions.drain(..))
    }

    fn has_inherited(&self) -> bool {
        self.known.values().any(|it| it.is_inherited)
    }

    fn readers(&self) -> impl Iterator<Item = &Reader> {
        self.known.values().filter_map(|known| known.reader.as_ref())
    }
}

/// What is not a readable pack becomes a message itself, so that nothing is lost.
fn entries_of(message: &Message, fault: &mut Option<ShelfFault>) -> Vec<Entry> {
    // A copy, so that the pack does not keep a whole read buffer alive.
    let bytes = Bytes::copy_from_slice(&message.body);
    pack::unpack(&bytes).map(|pack| pack.entries).unwrap_or_else(|why| {
        *fault = Some(ShelfFault::BadPack(why));
        let (id, timestamp) = (message.id.digits(), message.timestamp);
        vec![Entry { id, timestamp, size: bytes.len(), offset: 0, bytes, source: None }]
    })
}

fn earlier(a: Option<Instant>, b: Option<Instant>) -> Option<Instant> {
    a.into_iter().chain(b).min()
}
