//! Where each running part posts its present condition. A post goes when its part does.

use std::fmt::Display;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::Hop;
use crate::records::StuckKey;

/// Notices travel in every heartbeat, so their number is bounded.
const MAX_NOTICES: usize = 16;

#[derive(Clone, Default)]
pub struct Notices(Arc<Mutex<Vec<Weak<Mutex<Entry>>>>>);

struct Entry {
    subject: String,
    notice: Option<String>,
    detail: String,
    warned_at: Instant,
    reading: Option<(Hop, Reading)>,
    stuck: Option<StuckKey>,
}

/// A subscription's gauges.
#[derive(Clone, Copy, Debug, Default)]
pub struct Reading {
    pub held: usize,
    /// nsqd's timestamp on the oldest held message, in Unix nanoseconds.
    pub oldest: Option<i64>,
    pub recovering: bool,
    pub order_at_risk: bool,
}

impl Notices {
    pub fn slot(&self, subject: impl Display) -> NoticeSlot {
        let entry = Entry {
            subject: subject.to_string(),
            notice: None,
            detail: String::new(),
            warned_at: Instant::now(),
            reading: None,
            stuck: None,
        };
        let notice = NoticeSlot(Arc::new(Mutex::new(entry)));
        let mut entries = self.0.lock();
        if entries.len() == entries.capacity() {
            entries.retain(|entry| entry.strong_count() > 0);
        }
        entries.push(Arc::downgrade(&notice.0));
        notice
    }

    pub fn list(&self) -> Vec<String> {
        let mut notices = self.collect(|entry| {
            Some(format!("{}: {}{}", entry.subject, entry.notice.as_ref()?, entry.detail))
        });
        if notices.len() > MAX_NOTICES {
            let more = notices.split_off(MAX_NOTICES).len();
            notices.push(format!("and {more} more, in the log"));
        }
        notices
    }

    pub fn readings(&self) -> Vec<(Hop, Reading)> {
        self.collect(|entry| entry.reading)
    }

    pub fn stuck_keys(&self) -> Vec<StuckKey> {
        self.collect(|entry| entry.stuck.clone())
    }

    fn collect<T>(&self, pick: impl Fn(&Entry) -> Option<T>) -> Vec<T> {
        self.0.lock().iter().filter_map(|entry| pick(&entry.upgrade()?.lock())).collect()
    }
}

pub struct NoticeSlot(Arc<Mutex<Entry>>);

impl NoticeSlot {
    /// Shows `notice` in `status` until it is cleared. It is logged only when it changes.
    pub fn warn(&self, notice: impl Display) {
        self.warn_with_detail(notice, "");
    }

    /// The same, with an ending such as a running time, whose changes are not logged.
    pub fn warn_with_detail(&self, notice: impl Display, detail: &str) {
        let notice = format!("{notice:#}");
        let mut entry = self.0.lock();
        detail.clone_into(&mut entry.detail);
        entry.warned_at = Instant::now();
        if entry.notice.as_ref() != Some(&notice) {
            let line = format!("{}: {notice}{detail}", entry.subject);
            entry.notice = Some(notice);
            drop(entry);
            tracing::warn!("{line}");
        }
    }

    pub fn clear(&self) {
        let mut entry = self.0.lock();
        if entry.notice.take().is_some() {
            let subject = entry.subject.clone();
            drop(entry);
            tracing::info!("{subject}: back to normal");
        }
    }

    pub fn set(&self, notice: Option<impl Display>) {
        notice.map_or_else(|| self.clear(), |notice| self.warn(notice));
    }

    /// For a fault that comes and goes: clears it once it has not recurred for `calm`.
    pub fn clear_after(&self, calm: Duration) {
        if self.0.lock().warned_at.elapsed() > calm {
            self.clear();
        }
    }

    /// Shows a shard's most stuck key as the notice, or clears that.
    pub fn set_stuck(&self, stuck: Option<StuckKey>) {
        match &stuck {
            None => self.clear(),
            Some(stuck) => self.warn_with_detail(
                format_args!("key {:?} is stuck", stuck.key),
                &format!(" {}", stuck.detail()),
            ),
        }
        self.0.lock().stuck = stuck;
    }

    pub fn record(&self, hop: Hop, reading: Reading) {
        self.0.lock().reading = Some((hop, reading));
    }
}
