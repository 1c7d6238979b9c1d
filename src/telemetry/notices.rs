//! What holds a member up at present. `status` shows each notice, and the log each change.

use std::fmt::Display;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use super::weak_list::WeakList;
use crate::key::Shard;

/// Notices travel in every heartbeat, so their number is bounded.
const MAX_NOTICES: usize = 16;

/// What a notice is about, for programs. These names are stored and served.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(tag = "kind", rename_all = "snake_case")]
pub enum NoticeKind {
    /// The file was refused, needs a restart, or disagrees with the stored layout.
    Config,
    /// A limit of the process, such as its open files.
    Process,
    Etcd,
    /// An nsqd cannot be read.
    Nsqd,
    /// No source can be found.
    Sources,
    /// An nsqd does not confirm what is published to it.
    Publishing,
    /// Order is being recovered, or cannot be proved.
    Order,
    /// A key comes from several sources, whose order is not kept.
    SplitKey,
    /// The clocks of the source nsqds disagree.
    Clocks,
    DeadLetter,
    /// Most messages of a source topic have no key, and are dead-lettered.
    MostlyKeyless,
    Handler,
    StuckKey {
        shard: Shard,
    },
    /// Messages are parked for a home, or cannot be parked.
    Parking,
    /// Routing has halted, since shard topics outside the layout have a backlog.
    StrayBacklog,
    /// A packed shard topic has a message that is not a readable pack.
    Packs,
    /// An nsqd has lost messages that it had confirmed.
    Loss,
    /// A probe or hook fails.
    Leadership,
    /// Also any kind that only a later release knows.
    #[serde(other)]
    Other,
}

pub struct Notice {
    pub kind: NoticeKind,
    pub text: String,
}

/// One member's notices.
#[derive(Clone, Default)]
pub struct Notices(Arc<WeakList<Entry>>);

struct Entry {
    kind: NoticeKind,
    subject: String,
    problem: Option<String>,
    detail: String,
    warned_at: Instant,
}

impl Notices {
    pub fn slot(&self, kind: NoticeKind, subject: impl Display) -> NoticeSlot {
        NoticeSlot(self.0.add(Entry {
            kind,
            subject: subject.to_string(),
            problem: None,
            detail: String::new(),
            warned_at: Instant::now(),
        }))
    }

    pub fn list(&self) -> Vec<Notice> {
        let mut notices = self.0.collect(|entry| {
            let text = format!("{}: {}{}", entry.subject, entry.problem.as_ref()?, entry.detail);
            Some(Notice { kind: entry.kind, text })
        });
        if notices.len() > MAX_NOTICES {
            let text = format!("and {} more, in the log", notices.split_off(MAX_NOTICES).len());
            notices.push(Notice { kind: NoticeKind::Other, text });
        }
        notices
    }

    pub fn texts(&self) -> impl Iterator<Item = String> {
        self.list().into_iter().map(|notice| notice.text)
    }
}

/// Holds at most one notice about one subject. Dropping it takes the notice away.
pub struct NoticeSlot(Arc<Mutex<Entry>>);

impl NoticeSlot {
    /// Shows `problem` until it is cleared. It is logged only when it changes.
    pub fn warn(&self, problem: impl Display) {
        self.warn_with_detail(problem, "");
    }

    /// As [`Self::warn_with_detail`], for a subject that has more than one kind of problem.
    pub fn warn_of(&self, kind: NoticeKind, problem: impl Display, detail: &str) {
        self.0.lock().kind = kind;
        self.warn_with_detail(problem, detail);
    }

    /// The same, with an ending such as a running time, whose changes are not logged.
    pub fn warn_with_detail(&self, problem: impl Display, detail: &str) {
        let problem = format!("{problem:#}");
        let mut entry = self.0.lock();
        detail.clone_into(&mut entry.detail);
        entry.warned_at = Instant::now();
        if entry.problem.as_ref() != Some(&problem) {
            let line = format!("{}: {problem}{detail}", entry.subject);
            entry.problem = Some(problem);
            drop(entry);
            tracing::warn!("{line}");
        }
    }

    pub fn clear(&self) {
        let mut entry = self.0.lock();
        if entry.problem.take().is_some() {
            let subject = entry.subject.clone();
            drop(entry);
            tracing::info!("{subject}: back to normal");
        }
    }

    /// Clears it with no word in the log.
    pub fn forget(&self) {
        self.0.lock().problem = None;
    }

    pub fn set(&self, problem: Option<impl Display>) {
        problem.map_or_else(|| self.clear(), |problem| self.warn(problem));
    }

    /// For a fault that comes and goes: clears it once it has not recurred for `calm`. Returns whether
    /// that is so.
    pub fn clear_after(&self, calm: Duration) -> bool {
        let is_over = self.0.lock().warned_at.elapsed() > calm;
        if is_over {
            self.clear();
        }
        is_over
    }
}
