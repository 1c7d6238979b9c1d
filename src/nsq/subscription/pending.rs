//! Something that a machine asks its driver for, one at a time.

use tokio::time::Instant;

#[derive(Clone, Copy)]
pub enum Pending<T> {
    Idle,
    Due(Instant),
    Sent(T),
}

impl<T> Pending<T> {
    pub fn due_at(&self) -> Option<Instant> {
        if let Self::Due(at) = self { Some(*at) } else { None }
    }

    pub fn is_idle(&self) -> bool {
        matches!(self, Self::Idle)
    }

    /// Returns whether it was due, and so must be asked for now.
    pub fn send_if_due(&mut self, now: Instant, sent: impl FnOnce() -> T) -> bool {
        let is_due = self.due_at().is_some_and(|at| at <= now);
        if is_due {
            *self = Self::Sent(sent());
        }
        is_due
    }
}
