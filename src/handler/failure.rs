//! Why a call did not succeed.

use std::error::Error;
use std::fmt::{self, Display};
use std::ops::Deref;
use std::time::Duration;

/// Why a message was not handled.
///
/// `?` turns any type that implements [`std::error::Error`] into a [retry](Self::retry).
/// `anyhow::Error` and `Box<dyn Error>` do not implement it: use [`Self::from_boxed`].
///
/// ```
/// # use std::time::Duration;
/// let failure = nsqshard::Failure::unavailable("no database").after(Duration::from_secs(3));
/// assert!(failure.is_unavailable() && !failure.is_retry() && !failure.is_reject());
/// assert_eq!(failure.delay(), Some(Duration::from_secs(3)));
/// assert_eq!(failure.reason(), "no database");
/// assert_eq!(failure.to_string(), "no database");
/// ```
#[derive(Clone, Debug)]
pub struct Failure {
    pub(crate) kind: FailureKind,
    pub(crate) reason: String,
    pub(crate) delay: Option<Duration>,
    /// Whether it is of a whole batch, so that any message in that may be at fault.
    pub(crate) is_shared: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FailureKind {
    Retry,
    /// The call outlasted `handler.timeout`. It is retried, but does not show that the handler works.
    TimedOut,
    Reject,
    Postponed,
    Unavailable,
}

/// A reason travels in heartbeats and logs, so it is kept short.
const MAX_REASON_CHARS: usize = 300;
const MAX_DELAY: Duration = Duration::from_hours(1);

impl Failure {
    /// This attempt failed. The message is tried again before any later one of its key.
    pub fn retry(reason: impl Display) -> Self {
        Self::new(FailureKind::Retry, reason)
    }

    /// The message can never succeed. It is dead-lettered, and its key moves on.
    pub fn reject(reason: impl Display) -> Self {
        Self::new(FailureKind::Reject, reason)
    }

    /// The handler cannot work now, through no fault of the message. No attempt is used up.
    pub fn unavailable(reason: impl Display) -> Self {
        Self::new(FailureKind::Unavailable, reason)
    }

    /// This key must wait, as for one tenant's quota. No attempt is used up, and no other key waits.
    ///
    /// ```
    /// # use std::time::Duration;
    /// let failure = nsqshard::Failure::postpone("over its quota").after(Duration::from_secs(30));
    /// assert!(failure.is_postponed() && !failure.is_retry());
    /// ```
    pub fn postpone(reason: impl Display) -> Self {
        Self::new(FailureKind::Postponed, reason)
    }

    /// A [retry](Self::retry) for an `anyhow::Error`, a `Box<dyn Error>` or the like. As with `?`,
    /// the reason includes the error's causes.
    ///
    /// ```
    /// # use anyhow::Context;
    /// # use nsqshard::Failure;
    /// let parsed = "x".parse::<u32>().context("no amount");
    /// let failure = parsed.map_err(Failure::from_boxed).unwrap_err();
    /// assert!(failure.is_retry());
    /// assert_eq!(failure.reason(), "no amount: invalid digit found in string");
    /// ```
    pub fn from_boxed(error: impl Deref<Target: Error>) -> Self {
        Self::from(&*error)
    }

    /// Waits this long, at most an hour, before the next try, in place of the backoff. Zero
    /// leaves the backoff, so that a failure is never retried in a tight loop.
    #[must_use]
    pub fn after(self, delay: Duration) -> Self {
        Self { delay: (!delay.is_zero()).then(|| delay.min(MAX_DELAY)), ..self }
    }

    /// Whether it uses an attempt, after which the message is tried again. See [`Self::retry`].
    pub fn is_retry(&self) -> bool {
        matches!(self.kind, FailureKind::Retry | FailureKind::TimedOut)
    }

    /// Whether it was made by [`Self::reject`].
    pub fn is_reject(&self) -> bool {
        self.kind == FailureKind::Reject
    }

    /// Whether it was made by [`Self::unavailable`].
    pub fn is_unavailable(&self) -> bool {
        self.kind == FailureKind::Unavailable
    }

    /// Whether it was made by [`Self::postpone`].
    pub fn is_postponed(&self) -> bool {
        self.kind == FailureKind::Postponed
    }

    /// The first 300 characters of the reason that it was given. `Display` prints the same.
    pub fn reason(&self) -> &str {
        &self.reason
    }

    /// The wait that [`Self::after`] set, if any.
    pub fn delay(&self) -> Option<Duration> {
        self.delay
    }

    pub(super) fn shared(self) -> Self {
        Self { is_shared: true, ..self }
    }

    pub(super) fn new(kind: FailureKind, reason: impl Display) -> Self {
        Self {
            kind,
            reason: format!("{reason:#}").chars().take(MAX_REASON_CHARS).collect(),
            delay: None,
            is_shared: false,
        }
    }
}

impl Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&self.reason)
    }
}

impl<E: Error> From<E> for Failure {
    fn from(error: E) -> Self {
        let causes = std::iter::successors(Some(&error as &dyn Error), |&error| error.source());
        Self::retry(causes.map(ToString::to_string).collect::<Vec<_>>().join(": "))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[derive(Debug, thiserror::Error)]
    #[error("outer")]
    struct Outer(#[source] fmt::Error);

    #[test]
    fn every_way_to_hold_an_error_gives_a_retry_with_its_causes() {
        for failure in [
            Failure::from(Outer(fmt::Error)),
            Failure::from_boxed(anyhow::Error::new(Outer(fmt::Error))),
            Failure::from_boxed(Box::<dyn Error>::from(Outer(fmt::Error))),
            Failure::from_boxed(Box::<dyn Error + Send + Sync>::from(Outer(fmt::Error))),
        ] {
            assert!(failure.is_retry());
            assert_eq!(failure.reason(), format!("outer: {}", fmt::Error));
        }
    }
}
