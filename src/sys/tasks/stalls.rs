//! Tells a stalled task from a busy one. It counts samples and not seconds, so a process that was
//! frozen as a whole has no stall.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Weak};

use super::Threads;

/// A count that only its task raises, and that is odd while the task has a thread.
#[derive(Default)]
pub struct Progress(AtomicU64);

impl Progress {
    pub fn during<T>(&self, poll: impl FnOnce() -> T) -> T {
        self.0.fetch_add(1, Relaxed);
        let output = poll();
        self.0.fetch_add(1, Relaxed);
        output
    }

    pub fn note(&self) {
        self.0.fetch_add(2, Relaxed);
    }
}

#[derive(Default)]
pub struct Stalls {
    tasks: Vec<Watched>,
    /// For how many samples no task on these threads has run.
    idle: BTreeMap<Threads, u32>,
}

struct Watched {
    threads: Threads,
    progress: Weak<Progress>,
    count: u64,
    /// For how many samples the count has been the same.
    unchanged: u32,
}

impl Stalls {
    /// The task is watched for as long as the result is kept.
    pub fn add(&mut self, threads: Threads) -> Arc<Progress> {
        let progress = Arc::default();
        self.tasks.push(Watched {
            threads,
            progress: Arc::downgrade(&progress),
            count: 0,
            unchanged: 0,
        });
        progress
    }

    /// The length of the longest stall, in samples.
    pub fn sample(&mut self) -> u32 {
        let (mut has_run, mut longest) = (BTreeMap::<_, bool>::new(), 0);
        self.tasks.retain_mut(|task| {
            let Some(progress) = task.progress.upgrade() else { return false };
            let before = std::mem::replace(&mut task.count, progress.0.load(Relaxed));
            task.unchanged =
                if task.count == before { task.unchanged.saturating_add(1) } else { 0 };
            *has_run.entry(task.threads).or_default() |= task.unchanged == 0;
            if task.count % 2 == 1 {
                longest = longest.max(task.unchanged);
            }
            true
        });
        let idle = |(threads, has_run)| match has_run {
            true => (threads, 0),
            false => (threads, self.idle.get(&threads).map_or(1, |it| it.saturating_add(1))),
        };
        self.idle = has_run.into_iter().map(idle).collect();
        self.idle.values().copied().fold(longest, u32::max)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_task_that_keeps_its_thread_stalls_unless_it_notes_progress() {
        let mut stalls = Stalls::default();
        let [busy, other] = [(); 2].map(|()| stalls.add(Threads::Program));
        let mut sample = || {
            other.during(|| ());
            stalls.sample()
        };
        busy.during(|| {
            assert_eq!([sample(), sample(), sample()], [0, 1, 2]);
            busy.note();
            assert_eq!(sample(), 0);
        });
        assert_eq!([sample(), sample()], [0, 0]);
    }

    #[test]
    fn threads_that_run_none_of_their_tasks_stall() {
        let mut stalls = Stalls::default();
        let (waiting, running) = (stalls.add(Threads::Program), stalls.add(Threads::Stream));
        let mut sample = || {
            running.during(|| ());
            stalls.sample()
        };
        assert_eq!([sample(), sample()], [1, 2]);
        drop(waiting);
        assert_eq!(sample(), 0);
    }
}
