//! The packs that each hold a part of a message, until the rest has come or provably will not.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::Instant;

use super::Doubt;
use crate::nsq::{Message, MessageId};
use crate::records::pack::{self, Entry, Origin, Stamp};

/// The parts of a message follow each other on one connection, which nsqd ends after two silent
/// heartbeats. On the next, the publisher sends all of them again.
const PATIENCE: Duration = Duration::from_secs(30);

#[derive(Default)]
pub struct Fragments(Vec<Fragment>);

struct Fragment {
    pack: MessageId,
    pack_size: usize,
    origin: Arc<Origin>,
    stamp: Stamp,
    entry: Entry,
    doubt: Doubt,
}

impl Fragments {
    pub fn len(&self) -> usize {
        self.0.len()
    }

    /// Of their packs.
    pub fn bytes(&self) -> usize {
        self.0.iter().map(|it| it.pack_size).sum()
    }

    /// If that completes a message, returns it with the packs of its other parts.
    pub fn add(
        &mut self,
        pack: &Message,
        origin: &Arc<Origin>,
        stamp: Stamp,
        entry: Entry,
        now: Instant,
    ) -> Option<(Entry, Vec<MessageId>)> {
        let is_sibling = |it: &Fragment| {
            (&it.origin, it.entry.id, it.entry.timestamp) == (origin, entry.id, entry.timestamp)
        };
        let siblings = self.0.iter().filter(|it| is_sibling(it)).map(|it| &it.entry);
        let mut parts = Vec::from_iter(siblings.chain([&entry]));
        parts.sort_by_key(|it| it.offset);
        let Some(bytes) = pack::join(parts.into_iter(), entry.size) else {
            let (origin, doubt) = (Arc::clone(origin), Doubt { after: None, due: now + PATIENCE });
            let (pack, pack_size) = (pack.id, pack.body.len());
            self.0.push(Fragment { pack, pack_size, origin, stamp, entry, doubt });
            return None;
        };
        let others = self.0.extract_if(.., |it| is_sibling(it)).map(|it| it.pack).collect();
        Some((Entry { offset: 0, bytes, ..entry }, others))
    }

    /// A pack that was sent after the whole of a message shows that no more of that is coming.
    pub fn note(&mut self, later: Stamp, doubt: Doubt) {
        for Fragment { stamp, doubt: own, .. } in &mut self.0 {
            let is_past = later.series.epoch > stamp.series.epoch
                || (later.series == stamp.series && later.first > stamp.first);
            if is_past && own.after.is_none() {
                *own = doubt;
            }
        }
    }

    pub fn doubts(&self) -> impl Iterator<Item = Doubt> {
        self.0.iter().map(|it| it.doubt)
    }

    /// Returns the packs whose message was handled before, was sent again or is counted as lost.
    pub fn take_proved(&mut self, is_proved: impl Fn(Doubt) -> bool) -> Vec<MessageId> {
        self.0.extract_if(.., |it| is_proved(it.doubt)).map(|it| it.pack).collect()
    }
}
