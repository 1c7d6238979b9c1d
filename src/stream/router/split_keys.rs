//! With `source.order: connection`: notices from a sample that one key comes from several sources.

use std::hash::BuildHasher;
use std::sync::Arc;
use std::time::Duration;

use foldhash::quality::FixedState;
use parking_lot::Mutex;
use prometheus::IntCounter;
use tokio::time::{Instant, sleep_until};

use crate::nsq::Channel;
use crate::telemetry::{NoticeKind, NoticeSlot, Telemetry};

const SLOTS: usize = 1024;
/// A key that has moved to another source for good stops counting after this long.
const MEMORY: Duration = Duration::from_mins(10);

/// Where some keys last came from. Each slot keeps the lowest hash that it has seen, so all sources
/// follow the same keys, however many there are.
struct Sample(Vec<Option<(u64, Arc<str>)>>);

impl Sample {
    fn new() -> Self {
        Self(vec![None; SLOTS])
    }

    /// Returns the other source that the key last came from.
    fn note(&mut self, key: &str, source: &Arc<str>) -> Option<Arc<str>> {
        let hash = FixedState::default().hash_one(key);
        let slot = &mut self.0[hash as usize % SLOTS];
        if slot.as_ref().is_some_and(|(kept, of)| *kept < hash || (*kept == hash && of == source)) {
            return None;
        }
        slot.replace((hash, Arc::clone(source))).filter(|(kept, _)| *kept == hash).map(|(_, of)| of)
    }
}

#[derive(Clone)]
pub struct SplitKeys(Arc<Mutex<Shared>>);

struct Shared {
    sample: Sample,
    forget_at: Instant,
    /// Whether the notice is of the present sample.
    has_warned: bool,
    notice: NoticeSlot,
    counter: IntCounter,
}

/// For one source.
pub struct SplitKeyWatch {
    keys: SplitKeys,
    source: Arc<str>,
}

impl SplitKeys {
    pub fn new(telemetry: &Telemetry) -> Self {
        Self(Arc::new(Mutex::new(Shared {
            sample: Sample::new(),
            forget_at: Instant::now() + MEMORY,
            has_warned: false,
            notice: telemetry.notices.slot(NoticeKind::SplitKey, "source.order is connection"),
            counter: telemetry.metrics.split_keys.clone(),
        })))
    }

    pub fn watch(&self, source: &Channel) -> SplitKeyWatch {
        let source = format!("{} on {}", source.topic, source.nsqd).into();
        SplitKeyWatch { keys: self.clone(), source }
    }

    /// Starts a new sample when that is due. Safe to cancel.
    pub async fn forget_in_time(&self) {
        let forget_at = self.0.lock().forget_at;
        sleep_until(forget_at).await;
        let mut shared = self.0.lock();
        if !std::mem::take(&mut shared.has_warned) {
            shared.notice.clear();
        }
        (shared.sample, shared.forget_at) = (Sample::new(), Instant::now() + MEMORY);
    }
}

impl SplitKeyWatch {
    pub fn note(&self, key: &str) {
        let mut shared = self.keys.0.lock();
        let Some(other) = shared.sample.note(key, &self.source) else { return };
        shared.counter.inc();
        if !std::mem::replace(&mut shared.has_warned, true) {
            shared.notice.warn_with_detail(
                "a key comes from several sources, so its order is not kept. Set source.order: time",
                &format!(" (seen from {other} and {})", self.source),
            );
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_shared_key_is_found_among_many_and_keys_that_are_apart_never_are() {
        let (mut sample, [a, b]) = (Sample::new(), ["a", "b"].map(Arc::<str>::from));
        let mut found = |keys: std::ops::Range<u32>, source| {
            keys.filter(|key| sample.note(&key.to_string(), source).is_some()).count()
        };
        assert_eq!([found(0..100_000, &a), found(100_000..200_000, &b)], [0, 0]);
        assert_eq!(found(0..100_000, &a), 0);
        assert!(found(0..5000, &b) > 10);
    }
}
