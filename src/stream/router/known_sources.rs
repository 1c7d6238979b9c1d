//! What a router knows of each source: the channel that it is read on, and the mark that it was left
//! with. The next router starts from the records of this one. It does no I/O.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use crate::nsq::Channel;
use crate::records::{Edit, MAX_EDITS_PER_CHANGE, Mark, SourceRecord, source_name};

type Records = BTreeMap<String, Arc<SourceRecord>>;

pub struct KnownSources {
    /// From the router's claim, which speaks only for the sources on record.
    inherited: Mark,
    /// What should be stored.
    records: Records,
    /// How each source was left, by this router or else by the last. A source that has gone keeps
    /// its mark here.
    left: BTreeMap<String, Mark>,
    /// Those on record that this router has not been asked to read.
    unfound: BTreeSet<String>,
    overtaken: BTreeSet<String>,
}

fn name_of(source: &Channel) -> String {
    source_name(&source.nsqd, &source.topic)
}

impl KnownSources {
    pub fn new(records: Records, inherited: Mark) -> Self {
        let left =
            records.iter().map(|(name, it)| (name.clone(), it.mark.max(inherited))).collect();
        let unfound = records.keys().cloned().collect();
        Self { inherited, left, unfound, overtaken: BTreeSet::new(), records }
    }

    /// The channels other than the file's that may hold this source's backlog. For a new source
    /// those are the other sources', which its nsqd has created if lookupd knew of them.
    pub fn found(&mut self, source: &Channel) -> BTreeSet<String> {
        self.unfound.remove(&name_of(source));
        let own = self.records.get(&name_of(source));
        let records = own.into_iter().chain(self.records.values().filter(|_| own.is_none()));
        records.filter(|it| it.channel != source.name).map(|it| it.channel.clone()).collect()
    }

    /// Returns the mark to read it under.
    pub fn start(&mut self, source: &Channel) -> Mark {
        let (name, Channel { nsqd, topic, name: channel }) = (name_of(source), source.clone());
        // Dirty until it has ended, in case its task never does.
        let left = self.left.insert(name.clone(), Mark::Dirty).unwrap_or(self.inherited);
        if self.records.get(&name).is_some_and(|it| it.channel == channel) {
            return left;
        }
        let overtaken = self.overtaken.contains(&name);
        self.records.insert(
            name,
            SourceRecord { nsqd, topic, channel, mark: Mark::Fresh, overtaken }.into(),
        );
        left.max(Mark::Fresh)
    }

    pub fn ended(&mut self, source: &Channel, mark: Mark) {
        let name = name_of(source);
        self.records.entry(name.clone()).and_modify(|it| Arc::make_mut(it).mark = mark);
        self.left.insert(name, mark);
    }

    /// Whether no router is known to have gone on without it.
    pub fn was_awaited(&self, source: &Channel) -> bool {
        self.records.get(&name_of(source)).is_some_and(|it| !it.overtaken)
    }

    /// These may have late messages, and no longer those of the last call. Returns whether that is news.
    pub fn set_overtaken(&mut self, sources: &[Channel]) -> bool {
        let (names, mut is_news) = (BTreeSet::from_iter(sources.iter().map(name_of)), false);
        for (name, record) in &mut self.records {
            let overtaken = names.contains(name);
            if record.overtaken != overtaken && (overtaken || self.overtaken.contains(name)) {
                (Arc::make_mut(record).overtaken, is_news) = (overtaken, true);
            }
        }
        self.overtaken = names;
        is_news
    }

    pub fn forget(&mut self, source: &Channel) {
        self.records.remove(&name_of(source));
    }

    /// Forgets, and returns, the records of the sources that were never found.
    pub fn forget_unfound(&mut self) -> Vec<Arc<SourceRecord>> {
        let unfound = std::mem::take(&mut self.unfound);
        unfound.iter().filter_map(|name| self.records.remove(name)).collect()
    }

    pub fn records(&self) -> impl Iterator<Item = &SourceRecord> {
        self.records.values().map(Arc::as_ref)
    }

    /// The next of the edits that bring `stored` up to date.
    pub fn edits(&self, stored: &Records) -> Vec<Edit> {
        let names = BTreeSet::from_iter(self.records.keys().chain(stored.keys())).into_iter();
        let outdated = names.filter(|name| self.records.get(*name) != stored.get(*name));
        let edit = |name: &String| Edit::Source(name.clone(), self.records.get(name).cloned());
        outdated.take(MAX_EDITS_PER_CHANGE).map(edit).collect()
    }

    /// For the claim, once every source has ended: the worst mark, since the records may not have
    /// been stored.
    pub fn for_successor(&self) -> Mark {
        self.left.values().copied().max().unwrap_or(self.inherited)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::records::Mark::*;
    use crate::records::State;
    use crate::testing::nsqds;

    fn source(host: &str, channel: &str) -> Channel {
        let nsqd = nsqds(host).pop_first().unwrap();
        Channel { nsqd, topic: "t".to_owned(), name: channel.to_owned() }
    }

    /// Runs a router that finds these hosts, and drains each. Returns the marks that they start under.
    fn route(state: &mut State, claim: &mut Mark, hosts: &[&str]) -> Vec<Mark> {
        let mut known = KnownSources::new(state.sources.clone(), *claim);
        let read = |host: &&str| {
            let source = source(host, "c");
            known.found(&source);
            let mark = known.start(&source);
            known.ended(&source, Clean);
            mark
        };
        let marks = hosts.iter().map(read).collect();
        known.forget_unfound();
        known.edits(&state.sources).into_iter().for_each(|edit| _ = state.apply(edit));
        *claim = known.for_successor();
        marks
    }

    #[test]
    fn a_clean_claim_speaks_only_for_the_sources_on_record() {
        let (mut state, mut claim) = (State::default(), Fresh);
        assert_eq!(route(&mut state, &mut claim, &["a"]), [Fresh]);
        assert_eq!(route(&mut state, &mut claim, &["b", "a"]), [Fresh, Clean]);
        claim = Dirty;
        assert_eq!(route(&mut state, &mut claim, &["a", "b", "c"]), [Dirty; 3]);
        assert_eq!(claim, Clean);
    }

    #[test]
    fn a_source_that_was_not_read_since_a_crash_never_turns_clean() {
        let (mut state, mut claim) = (State::default(), Fresh);
        route(&mut state, &mut claim, &["a", "b"]);
        claim = Dirty;
        route(&mut state, &mut claim, &["a"]);
        assert_eq!(claim, Dirty);
        route(&mut state, &mut claim, &["a"]);
        assert_eq!(route(&mut state, &mut claim, &["a", "b"]), [Clean, Fresh]);
    }

    #[test]
    fn a_source_that_comes_back_starts_no_better_than_it_was_left() {
        let (mut known, a) = (KnownSources::new(Records::new(), Clean), source("a", "c"));
        known.start(&a);
        known.ended(&a, Dirty);
        known.forget(&a);
        assert_eq!((known.start(&a), known.for_successor()), (Dirty, Dirty));
    }

    #[test]
    fn a_source_may_have_a_backlog_on_its_recorded_channel_and_a_new_one_on_any() {
        let mut known = KnownSources::new(Records::new(), Clean);
        known.start(&source("a", "old"));
        known.start(&source("b", "new"));
        let earlier = ["a", "b", "c"].map(|host| Vec::from_iter(known.found(&source(host, "new"))));
        assert_eq!(earlier, [vec!["old"], vec![], vec!["old"]]);
    }
}
