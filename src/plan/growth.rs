//! Estimates when etcd's database will reach its quota, at which every member stops.

use std::collections::VecDeque;
use std::time::Duration;

use super::EtcdRoom;

/// The rate of growth is measured over this long.
const WINDOW: Duration = Duration::from_mins(15);
/// With the compaction that the manual recommends, a new database has stopped growing by then.
const SETTLING: Duration = Duration::from_mins(40);
/// An estimate is also settled once the growth in the window is `1 / this` of the room left.
const SETTLED_PART: u64 = 100;

/// The sizes of one node's database file. etcd reuses what it has compacted, and the file then
/// stays the same size.
#[derive(Default)]
pub struct Growth {
    began_at: Option<Duration>,
    sizes: VecDeque<(Duration, u64)>,
}

impl Growth {
    /// `None` unless it is growing.
    pub fn observe(&mut self, bytes: u64, quota: u64, now: Duration) -> Option<EtcdRoom> {
        let began_at = *self.began_at.get_or_insert(now);
        // Only a defragmentation makes it smaller.
        self.sizes.retain(|&(at, earlier)| now - at <= WINDOW && earlier <= bytes);
        self.sizes.push_back((now, bytes));
        let (since, earlier) = self.sizes[0];
        let (grown, left) = (bytes - earlier, quota.saturating_sub(bytes));
        let days = left as f64 / grown as f64 * (now - since).as_secs_f64() / 86_400.0;
        let is_settled = now - began_at >= SETTLING || grown >= left / SETTLED_PART;
        (days < EtcdRoom::MAX_DAYS.into())
            .then_some(EtcdRoom { days_left: days as u32, is_settled })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const QUOTA: u64 = 2 << 30;

    /// The estimate at each of these minutes, with a reading every minute.
    fn estimates<const N: usize>(
        size: impl Fn(u64) -> u64,
        at: [usize; N],
    ) -> [Option<(u32, bool)>; N] {
        let mut growth = Growth::default();
        let observe = |minute| growth.observe(size(minute), QUOTA, Duration::from_mins(minute));
        let all = Vec::from_iter((0..100).map(observe));
        at.map(|minute| all[minute].map(|it| (it.days_left, it.is_settled)))
    }

    #[test]
    fn steady_growth_gives_the_days_left_and_is_believed_after_a_while() {
        let in_ten_days = |minute| minute * QUOTA / (10 * 24 * 60 + 100);
        assert_eq!(estimates(in_ten_days, [0, 1, 40]), [None, Some((10, false)), Some((10, true))]);
    }

    #[test]
    fn fast_growth_is_believed_at_once() {
        assert_eq!(estimates(|minute| minute * QUOTA / 100, [1]), [Some((0, true))]);
    }

    #[test]
    fn a_database_that_is_compacted_or_defragmented_has_no_estimate() {
        assert_eq!(estimates(|minute| minute.min(20) << 16, [40, 99]), [None, None]);
        assert_eq!(estimates(|minute| (minute % 50 + 1) << 16, [50]), [None]);
    }
}
