//! Finds the numbers that nsqd confirmed to a publisher, and then did not deliver.

use std::collections::BTreeMap;
use std::ops::Range;

use super::Doubt;
use crate::records::pack::{Series, Stamp};

/// Older ones have long ended.
const MAX_SERIES: usize = 8;

#[derive(Default)]
pub struct Losses {
    series: BTreeMap<Series, Progress>,
}

struct Progress {
    /// Above every number that has come.
    next: u64,
    gaps: Vec<Gap>,
}

struct Gap {
    numbers: Range<u64>,
    /// Set once they are known to have been confirmed. Until then, they will be sent again.
    doubt: Option<Doubt>,
}

impl Losses {
    /// Whether the beginning of a series is known, so that no older pack can leave a gap in it.
    pub fn follows(&self, series: Series) -> bool {
        self.series.contains_key(&series) || self.began_here(series)
    }

    /// Otherwise an earlier consumer may have had its beginning.
    fn began_here(&self, series: Series) -> bool {
        self.series.keys().any(|earlier| earlier.epoch < series.epoch)
    }

    /// Notes a pack that no earlier consumer can have seen, and which completes `count` messages.
    pub fn note(&mut self, stamp: Stamp, count: usize, doubt: Doubt) {
        let Stamp { series, first, confirmed, .. } = stamp;
        let start =
            Progress { next: if self.began_here(series) { 0 } else { first }, gaps: Vec::new() };
        let Progress { next, gaps } = self.series.entry(series).or_insert(start);
        let end = first + count as u64;
        gaps.extend((first > *next).then_some(Gap { numbers: *next..first, doubt: None }));
        *next = end.max(*next);
        if !gaps.is_empty() {
            [first, end, confirmed].into_iter().for_each(|at| split(gaps, at));
            gaps.retain(|gap| !(first..end).contains(&gap.numbers.start));
            for gap in gaps.iter_mut().filter(|gap| gap.numbers.start < confirmed) {
                gap.doubt.get_or_insert(doubt);
            }
        }
        if self.series.len() > MAX_SERIES {
            self.series.pop_first();
        }
    }

    pub fn doubts(&self) -> impl Iterator<Item = Doubt> {
        self.series.values().flat_map(|it| &it.gaps).filter_map(|gap| gap.doubt)
    }

    /// Returns how many messages are now known to be lost.
    pub fn take_proved(&mut self, is_proved: impl Fn(Doubt) -> bool) -> u64 {
        let mut lost = 0;
        for Progress { gaps, .. } in self.series.values_mut() {
            let proved = gaps.extract_if(.., |gap| gap.doubt.is_some_and(&is_proved));
            lost += proved.map(|gap| gap.numbers.end - gap.numbers.start).sum::<u64>();
        }
        lost
    }
}

/// Afterwards no gap has numbers on both sides of `at`.
fn split(gaps: &mut Vec<Gap>, at: u64) {
    if let Some(gap) = gaps.iter_mut().find(|it| it.numbers.start < at && at < it.numbers.end) {
        let rest = Gap { numbers: at..gap.numbers.end, doubt: gap.doubt };
        gap.numbers.end = at;
        gaps.push(rest);
    }
}

#[cfg(test)]
mod tests {
    use tokio::time::Instant;

    use super::*;

    /// Each pack is its epoch, its numbers and how many had been confirmed.
    fn lost(packs: &[(u64, Range<u64>, u64)]) -> u64 {
        let (mut losses, doubt) = (Losses::default(), Doubt { after: None, due: Instant::now() });
        for &(epoch, Range { start, end }, confirmed) in packs {
            let series = Series { epoch, nonce: 0 };
            let stamp = Stamp { series, first: start, confirmed, is_from_source: true };
            losses.note(stamp, (end - start) as usize, doubt);
        }
        losses.take_proved(|_| true)
    }

    #[test]
    fn a_gap_is_a_loss_as_far_as_it_was_confirmed_and_is_not_filled() {
        assert_eq!(lost(&[(1, 0..5, 0), (1, 20..25, 5)]), 0);
        assert_eq!(lost(&[(1, 0..5, 0), (1, 20..25, 12)]), 7);
        assert_eq!(lost(&[(1, 0..5, 0), (1, 20..25, 5), (1, 8..25, 8), (1, 25..26, 25)]), 3);
        assert_eq!(lost(&[(1, 0..5, 0), (1, 20..25, 20), (1, 7..9, 5)]), 13);
    }

    #[test]
    fn an_empty_pack_shows_that_the_last_ones_are_lost() {
        assert_eq!(lost(&[(1, 0..5, 0), (1, 9..9, 9)]), 4);
    }

    #[test]
    fn only_a_series_that_followed_a_known_one_is_counted_from_its_beginning() {
        assert_eq!(lost(&[(1, 50..55, 50)]), 0);
        assert_eq!(lost(&[(1, 50..55, 50), (2, 9..9, 9)]), 9);
        assert_eq!(lost(&[(2, 50..55, 50), (1, 9..10, 9)]), 0);
    }
}
