//! Stands between a subscription, which orders and holds whole packs, and its caller, which sees
//! only their messages. It does no I/O. `docs/packs.md` has the rules.

mod fragments;
mod losses;
mod recent;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use tokio::time::Instant;

use self::fragments::Fragments;
use self::losses::Losses;
use self::recent::Recent;
use super::machine::Observation;
use crate::nsq::codec::{IDS_PER_TICK, TICK_SHIFT};
use crate::nsq::{Message, MessageId};
use crate::records::pack::{self, BadPack, Entry, MAX_ENTRIES, Pack, Source, Stamp};

/// After a crash nsqd can report too small a backlog, and so a pack may still follow a proof.
const GRACE: Duration = Duration::from_secs(1);
/// Each pack makes up this part of the mean number of entries.
const MEAN_PART: f32 = 8.0;

/// Whether a channel's messages are packs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Packs {
    /// A body is passed on as it is, whatever it looks like.
    Never,
    /// Some may be, as those that an earlier layout has left.
    Possible,
    Expected,
}

/// A suspicion that some missing messages, or the rest of a fragmented one, will never come.
#[derive(Clone, Copy, Debug)]
pub struct Doubt {
    /// A pack that it should have come before, if there is one.
    pub after: Option<MessageId>,
    /// It is awaited at least until then.
    pub due: Instant,
}

/// A message of the channel that the caller has yet to finish all of.
struct Open {
    message: Message,
    /// By index.
    is_finished: Vec<bool>,
    unfinished: usize,
    /// The packs with the other fragments of its one entry.
    other_parts: Vec<MessageId>,
}

pub struct Unpacker {
    packs: Packs,
    /// By [`first_number`].
    open: BTreeMap<u64, Open>,
    /// These three are totals over `open`: entries, unfinished entries and `other_parts`.
    entries: usize,
    unfinished: usize,
    other_parts: usize,
    /// How many the caller has under nsqd's own IDs.
    unchanged: usize,
    /// `None` until a pack has come.
    mean_entries: Option<f32>,
    recent: Recent,
    fragments: Fragments,
    losses: Losses,
    /// Up to this ID, a gap in the numbers may be what another consumer has finished.
    shared_through: Option<MessageId>,
    /// Up to this ID, a pack may be in nsqd no longer, and so a second copy is the only safe one.
    stranded_through: Option<MessageId>,
    pub nsqd_started_by: i64,
    /// A pack that came before any restart could repeat it, and is not open yet. No consumer has
    /// finished it or a later one.
    first_unopened: Option<MessageId>,
    duplicates: usize,
    /// Messages of the channel that nothing more is needed of.
    pub finished: Vec<MessageId>,
    pub observations: Vec<Observation>,
}

impl Unpacker {
    pub fn new(packs: Packs) -> Self {
        Self {
            packs,
            open: BTreeMap::new(),
            entries: 0,
            unfinished: 0,
            other_parts: 0,
            unchanged: 0,
            mean_entries: None,
            recent: Recent::default(),
            fragments: Fragments::default(),
            losses: Losses::default(),
            shared_through: None,
            stranded_through: None,
            nsqd_started_by: 0,
            first_unopened: None,
            duplicates: 0,
            finished: Vec::new(),
            observations: Vec::new(),
        }
    }

    /// Whether a message of the channel may stand for several.
    pub fn is_active(&self) -> bool {
        self.packs == Packs::Expected || self.mean_entries.is_some()
    }

    /// How many messages of the channel wait for the caller.
    pub fn with_caller(&self) -> usize {
        self.open.len() + self.unchanged
    }

    /// How many messages the caller has yet to finish.
    pub fn unfinished(&self) -> usize {
        self.unfinished + self.unchanged
    }

    /// How many messages the caller has finished, of the packs that it has not.
    pub fn done(&self) -> usize {
        self.entries - self.unfinished
    }

    /// How many messages of the channel are held as fragments, beyond [`Self::with_caller`].
    pub fn fragments(&self) -> usize {
        self.fragments.len() + self.other_parts
    }

    /// Of the fragments whose message is incomplete.
    pub fn awaited_bytes(&self) -> usize {
        self.fragments.bytes()
    }

    pub fn awaits_fragment(&self) -> bool {
        self.fragments.len() > 0
    }

    /// About how many messages are in this many of the channel's.
    pub fn messages_in(&self, count: u64) -> u64 {
        self.mean_entries.map_or(count, |mean| (count as f64 * f64::from(mean)).round() as u64)
    }

    /// How many messages of the channel the caller may have, if it is to have `window` of its own.
    pub fn in_packs(&self, window: usize) -> usize {
        let room = (window as f32 - self.unfinished() as f32) / self.mean_entries.unwrap_or(1.0);
        self.with_caller().saturating_add_signed(room.ceil() as isize)
    }

    /// How many of `next` fill a caller's `window`.
    pub fn fitting<'a>(&self, next: impl Iterator<Item = &'a Message>, window: usize) -> usize {
        let mut total = self.unfinished();
        let fits = |it: &&Message| {
            let has_room = total < window;
            total += pack::declared_entries(&it.body).unwrap_or(1);
            has_room
        };
        next.take_while(fits).count()
    }

    /// Gives each message an ID that rises with its pack's and its place in that.
    pub fn unpack(&mut self, arrived: Vec<Message>, now: Instant) -> Vec<Message> {
        let looks_packed = |it: &Message| pack::declared_entries(&it.body).is_some();
        if self.packs == Packs::Never
            || (self.packs == Packs::Possible && !arrived.iter().any(looks_packed))
        {
            self.unchanged += arrived.len();
            return arrived;
        }
        let mut messages = Vec::with_capacity(self.messages_in(arrived.len() as u64) as usize);
        for mut message in arrived {
            // So that a pack which waits for one message does not keep a whole read buffer alive.
            message.body = Bytes::copy_from_slice(&message.body);
            match pack::unpack_numbered(&message.body) {
                Ok((stamp, pack)) => self.open_pack(message, stamp, pack, &mut messages, now),
                Err(why) => messages.push(self.pass_whole(message, why)),
            }
        }
        let duplicates = std::mem::take(&mut self.duplicates);
        self.observations.extend((duplicates > 0).then_some(Observation::Duplicates(duplicates)));
        messages
    }

    fn pass_whole(&mut self, message: Message, why: BadPack) -> Message {
        if why != BadPack::NotAPack {
            // Its numbers are unknown, and it becomes a dead letter rather than a loss.
            self.losses = Losses::default();
        }
        if self.packs == Packs::Possible {
            self.unchanged += 1;
            return message;
        }
        self.observations.push(Observation::NotUnpacked(why));
        let id = MessageId::from_number(first_number(message.id));
        let whole = Message { id, ..message.clone() };
        self.keep(Open {
            message,
            is_finished: vec![false],
            unfinished: 1,
            other_parts: Vec::new(),
        });
        whole
    }

    fn open_pack(
        &mut self,
        message: Message,
        stamp: Stamp,
        Pack { origin, mut entries, .. }: Pack,
        messages: &mut Vec<Message>,
        now: Instant,
    ) {
        let doubt = Doubt { after: Some(message.id), due: now + GRACE };
        self.fragments.note(stamp, doubt);
        let mut other_parts = Vec::new();
        if let Some(part) = entries
            .pop_if(|it| it.is_fragment() && !self.recent.of(it.origin(&origin)).contains(it))
        {
            let origin = Arc::clone(part.origin(&origin));
            let Some(whole) = self.fragments.add(&message, &origin, stamp, part, now) else {
                return;
            };
            entries.push(whole.0);
            other_parts = whole.1;
        }
        let is_first_delivery = self.first_unopened.take_if(|it| *it <= message.id).is_some();
        let may_be_repeated = !is_first_delivery && self.may_be_repeated(&message);
        if Some(message.id) > self.shared_through
            && (!may_be_repeated || self.losses.follows(stamp.series))
        {
            self.losses.note(stamp, entries.len(), doubt);
        }
        let count = entries.len().max(1) as f32;
        self.mean_entries =
            Some(self.mean_entries.map_or(count, |it| it + (count - it) / MEAN_PART));
        let is_stranded = Some(message.id) <= self.stranded_through;
        let (before, mut is_finished) = (messages.len(), Vec::with_capacity(entries.len()));
        for (number, entry) in (first_number(message.id)..).zip(entries) {
            let recent = self.recent.of(entry.origin(&origin));
            let is_new = if is_stranded { !recent.contains(&entry) } else { recent.insert(&entry) };
            let is_handled = entry.size == 0;
            self.duplicates += usize::from(!is_new && !is_handled && entry.offset == 0);
            is_finished.push(!is_new || is_handled);
            if is_new && !is_handled {
                let Entry { id, timestamp: published, bytes: body, source, .. } = entry;
                let own = || Source::new(&origin, id, published);
                let source = source.or_else(|| stamp.is_from_source.then(own)).map(Arc::new);
                let (id, timestamp) = (MessageId::from_number(number), message.timestamp);
                messages.push(Message { id, timestamp, body, source });
            }
        }
        self.keep(Open { message, is_finished, unfinished: messages.len() - before, other_parts });
    }

    /// After a crash nsqd repeats what it had read from disk, but not what lay between in memory.
    fn may_be_repeated(&self, message: &Message) -> bool {
        message.timestamp < self.nsqd_started_by
    }

    fn keep(&mut self, open: Open) {
        if open.unfinished == 0 {
            return self.finished.extend(open.other_parts.into_iter().chain([open.message.id]));
        }
        self.entries += open.is_finished.len();
        self.unfinished += open.unfinished;
        self.other_parts += open.other_parts.len();
        self.open.insert(first_number(open.message.id), open);
    }

    /// The caller is done with these.
    pub fn finish(&mut self, mut ids: Vec<MessageId>) {
        if !self.open.is_empty() {
            ids.retain(|&id| !self.finish_entry(id.number()));
        }
        self.unchanged = self.unchanged.saturating_sub(ids.len());
        self.finished.append(&mut ids);
    }

    /// Returns whether it belongs to an open pack.
    fn finish_entry(&mut self, number: u64) -> bool {
        let index = number % MAX_ENTRIES as u64;
        let Some(open) = self.open.get_mut(&(number - index)) else { return false };
        if open.is_finished.get_mut(index as usize).is_some_and(|it| std::mem::replace(it, true)) {
            return true;
        }
        (open.unfinished, self.unfinished) = (open.unfinished - 1, self.unfinished - 1);
        if open.unfinished == 0 {
            let open = self.open.remove(&(number - index)).expect("it was just found");
            self.entries -= open.is_finished.len();
            self.other_parts -= open.other_parts.len();
            self.keep(open);
        }
        true
    }

    /// For when the caller has gone. Returns the packs that it has finished a part of, less that.
    pub fn take_remainders(&mut self) -> Vec<Message> {
        (self.entries, self.unfinished, self.other_parts, self.unchanged) = (0, 0, 0, 0);
        let remainder = |Open { message, is_finished, .. }| {
            let pack = pack::unpack(&message.body).ok().filter(|_| is_finished.contains(&true))?;
            Some(Message { body: pack.without(|index| is_finished[index]), ..message })
        };
        std::mem::take(&mut self.open).into_values().filter_map(remainder).collect()
    }

    /// For one that comes in its turn, from the nsqd of the last reading. That nsqd may have crashed
    /// by the time that the pack is opened.
    pub fn note_arrival(&mut self, message: &Message) {
        if !self.may_be_repeated(message) {
            self.first_unopened.get_or_insert(message.id);
        }
    }

    /// Another consumer may have finished packs that lie between those up to this one.
    pub fn note_shared(&mut self, id: MessageId) {
        self.shared_through = self.shared_through.max(Some(id));
    }

    /// For a lost connection, on which packs up to `highest` had come. If nsqd has crashed, the
    /// router's second copy of an unfinished message must stay there until it is handled.
    pub fn note_stranded(&mut self, highest: Option<MessageId>) {
        let earlier = self.stranded_through;
        self.stranded_through = earlier.max(highest);
        for open in self.open.values().filter(|it| Some(it.message.id) > earlier) {
            if let Ok(Pack { origin, entries, .. }) = pack::unpack(&open.message.body) {
                let unfinished = entries.iter().zip(&open.is_finished).filter(|(_, done)| !**done);
                unfinished
                    .for_each(|(entry, _)| self.recent.of(entry.origin(&origin)).remove(entry));
            }
        }
    }

    /// For when any pack may be missing for another cause than a loss.
    pub fn forget_numbers(&mut self) {
        self.losses = Losses::default();
    }

    pub fn remember_at_most(&mut self, messages: usize) {
        self.recent.keep_at_most(messages);
    }

    pub fn doubts(&self) -> impl Iterator<Item = Doubt> {
        self.losses.doubts().chain(self.fragments.doubts())
    }

    /// Stops waiting for what the channel provably does not hold.
    pub fn settle_doubts(&mut self, is_proved: impl Fn(Doubt) -> bool) {
        let lost = self.losses.take_proved(&is_proved);
        self.observations.extend((lost > 0).then_some(Observation::Lost(lost)));
        self.finished.extend(self.fragments.take_proved(&is_proved));
    }
}

/// The ID of a pack's first entry, as a number: the pack's tick, its counter, and 10 bits for the
/// entry's index. nsqd's node bits make way for those, since they never vary within a tick.
fn first_number(pack: MessageId) -> u64 {
    let number = pack.number();
    (number >> TICK_SHIFT << TICK_SHIFT) + number % IDS_PER_TICK * MAX_ENTRIES as u64
}
