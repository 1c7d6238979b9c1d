//! One mark is stored for the router, and it reads many sources. This decides which mark each
//! source starts under, and which the next router inherits.

use std::collections::BTreeMap;
use std::time::Duration;

use tokio::time::Instant;

use crate::records::Mark;

/// An nsqd can be missing from a restarted lookupd for its 15 s ping. A router that stops sooner
/// than this cannot vouch for sources that it never saw.
pub const REGISTRATION_LAG: Duration = Duration::from_secs(30);

pub struct SourceMarks<S> {
    inherited: Mark,
    /// For a source that this router has not read before.
    unseen: Mark,
    /// How this router left each source that it has stopped reading.
    left: BTreeMap<S, Mark>,
    /// From then on, discovery has had the time to find every source.
    complete_at: Instant,
}

impl<S: Ord> SourceMarks<S> {
    pub fn new(inherited: Mark, uses_lookupd: bool, now: Instant) -> Self {
        let complete_at = if uses_lookupd { now + REGISTRATION_LAG } else { now };
        Self { inherited, unseen: inherited, left: BTreeMap::new(), complete_at }
    }

    /// The mark of each source that one round of discovery has found, and that is not being read.
    pub fn start(&mut self, sources: impl IntoIterator<Item = S>) -> Vec<(S, Mark)> {
        let with_mark = |source| {
            let mark = self.left.remove(&source).unwrap_or(self.unseen);
            (source, mark)
        };
        let started = sources.into_iter().map(with_mark).collect();
        // A clean mark speaks only for the sources that the last router could see.
        self.unseen = self.unseen.max(Mark::Fresh);
        started
    }

    pub fn ended(&mut self, source: S, mark: Mark) {
        self.left.insert(source, mark);
    }

    /// Once every source has ended: the worst of their marks.
    pub fn for_successor(&self, now: Instant) -> Mark {
        let worst = self.left.values().copied().max().unwrap_or(self.inherited);
        if now < self.complete_at { worst.max(self.inherited.min(Mark::Fresh)) } else { worst }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::records::Mark::*;

    #[test]
    fn a_clean_mark_covers_only_the_first_sources_found() {
        for (inherited, later) in [(Clean, Fresh), (Fresh, Fresh), (Dirty, Dirty)] {
            let mut marks = SourceMarks::new(inherited, true, Instant::now());
            assert_eq!(marks.start(["a"]), [("a", inherited)]);
            assert_eq!(marks.start(["b"]), [("b", later)]);
        }
    }

    #[test]
    fn a_source_that_comes_back_starts_as_it_was_left() {
        let mut marks = SourceMarks::new(Clean, true, Instant::now());
        marks.start(["a"]);
        marks.ended("a", Dirty);
        assert_eq!(marks.start(["a"]), [("a", Dirty)]);
    }

    #[test]
    fn the_successor_inherits_the_worst_mark() {
        let mut marks = SourceMarks::new(Fresh, false, Instant::now());
        assert_eq!(marks.for_successor(Instant::now()), Fresh);
        marks.ended("a", Clean);
        assert_eq!(marks.for_successor(Instant::now()), Clean);
        marks.ended("b", Dirty);
        assert_eq!(marks.for_successor(Instant::now()), Dirty);
    }

    #[test]
    fn a_router_that_may_have_missed_a_source_cannot_make_its_mark_clean() {
        let now = Instant::now();
        let mut marks = SourceMarks::new(Dirty, true, now);
        marks.ended("a", Clean);
        assert_eq!([now, now + REGISTRATION_LAG].map(|at| marks.for_successor(at)), [Fresh, Clean]);
    }
}
