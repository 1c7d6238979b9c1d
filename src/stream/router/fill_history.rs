//! How many messages went into each stretch of one shard's packs. It does no I/O.

use std::collections::VecDeque;

/// Beyond this, neighbouring stretches are joined.
const MAX_STRETCHES: usize = 64;

#[derive(Clone, Copy, Default)]
pub struct Counts {
    pub packs: u64,
    pub messages: u64,
}

#[derive(Default)]
pub struct FillHistory {
    totals: Option<Counts>,
    /// The newest first.
    stretches: VecDeque<Counts>,
}

impl FillHistory {
    /// Takes nsqd's count of the topic's packs, and the router's of the messages that it has sent.
    /// Returns how many packs are new. Only the last `backlog` are remembered.
    pub fn add(&mut self, totals: Counts, backlog: u64) -> u64 {
        let Some(before) = self.totals else {
            self.totals = Some(totals);
            return 0;
        };
        // A restart of nsqd starts its count over.
        let packs = totals.packs.checked_sub(before.packs).unwrap_or(totals.packs);
        if packs > 0 {
            self.totals = Some(totals);
            self.stretches
                .push_front(Counts { packs, messages: totals.messages - before.messages });
        }
        let mut covered = 0;
        self.stretches.retain(|it| {
            covered += it.packs;
            covered - it.packs < backlog.max(1)
        });
        if self.stretches.len() > MAX_STRETCHES {
            let size = |&at: &usize| self.stretches[at - 1].packs + self.stretches[at].packs;
            let at = (1..self.stretches.len()).min_by_key(size).expect("there are several");
            let older = self.stretches.remove(at).expect("it was just found");
            self.stretches[at - 1].packs += older.packs;
            self.stretches[at - 1].messages += older.messages;
        }
        packs
    }

    /// The messages in the last `packs`. `earlier` gives those of packs from before this history.
    pub fn messages_in(&self, mut packs: u64, earlier: impl FnOnce(u64) -> u64) -> u64 {
        let mut messages = 0;
        for stretch in &self.stretches {
            let taken = packs.min(stretch.packs);
            (packs, messages) =
                (packs - taken, messages + stretch.messages * taken / stretch.packs);
        }
        messages + earlier(packs)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn history(totals: impl IntoIterator<Item = (u64, u64)>, backlog: u64) -> FillHistory {
        let mut history = FillHistory::default();
        for (packs, messages) in totals {
            history.add(Counts { packs, messages }, backlog);
        }
        history
    }

    #[test]
    fn a_burst_after_a_quiet_time_is_counted_by_its_own_packs() {
        let history = history([(500, 0), (1500, 1000), (1600, 1800)], 2000);
        let messages = [50, 100, 110, 1105].map(|packs| history.messages_in(packs, |it| 3 * it));
        assert_eq!(messages, [400, 800, 810, 1815]);
    }

    #[test]
    fn a_restart_of_nsqd_loses_no_count() {
        assert_eq!(history([(0, 0), (100, 800), (10, 820)], 110).messages_in(110, |it| it), 820);
    }

    #[test]
    fn a_long_backlog_takes_little_memory() {
        let history = history((0..1000).map(|n| (10 * n, 70 * n)), u64::MAX);
        assert_eq!(history.stretches.len(), MAX_STRETCHES);
        assert_eq!(history.messages_in(9990, |it| it), 69_930);
    }
}
