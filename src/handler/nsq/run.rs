//! Keeps a run of one key's messages on one connection, and ends it at its first failure.

use std::net::SocketAddr;
use std::sync::Arc;

use parking_lot::Mutex;

use crate::handler::{Failure, Reply};

/// Shared by the deliveries of one key that are under way at once.
#[derive(Clone, Debug, Default)]
pub struct Run(Arc<Mutex<RunState>>);

#[derive(Debug, Default)]
struct RunState {
    /// One of its messages has ended and is not done, so no later one may be sent.
    is_broken: bool,
    /// The consumer that has some of its messages, and how many.
    holder: Option<(SocketAddr, usize)>,
}

/// A caller that waits for a message's answer. Dropping it reads as unavailable.
pub struct Caller {
    pub reply: Reply,
    part: Option<PartOfRun>,
}

struct PartOfRun {
    run: Run,
    is_held: bool,
    is_done: bool,
}

impl Caller {
    pub fn new(reply: Reply, run: Option<Run>) -> Self {
        Self { reply, part: run.map(|run| PartOfRun { run, is_held: false, is_done: false }) }
    }

    pub fn is_behind_a_failure(&self) -> bool {
        self.part.as_ref().is_some_and(|it| it.run.0.lock().is_broken)
    }

    /// Gives its message to the consumer that has its run, or else to `otherwise`, and returns which.
    pub fn assign(&mut self, otherwise: SocketAddr) -> SocketAddr {
        let Some(part) = &mut self.part else { return otherwise };
        let mut state = part.run.0.lock();
        let (holder, count) = state.holder.get_or_insert((otherwise, 0));
        *count += usize::from(!std::mem::replace(&mut part.is_held, true));
        *holder
    }

    pub fn unassign(&mut self) {
        self.part.iter_mut().for_each(PartOfRun::release);
    }

    pub fn answer(mut self, result: Result<(), Failure>) {
        self.part.iter_mut().for_each(|part| part.is_done = result.is_ok());
        let _ = self.reply.send(result);
    }
}

impl PartOfRun {
    fn release(&mut self) {
        if std::mem::take(&mut self.is_held) {
            let mut state = self.run.0.lock();
            state.holder = state.holder.map(|(who, count)| (who, count - 1)).filter(|it| it.1 > 0);
        }
    }
}

impl Drop for PartOfRun {
    fn drop(&mut self) {
        self.run.0.lock().is_broken |= !self.is_done;
        self.release();
    }
}
