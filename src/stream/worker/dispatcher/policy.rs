//! What the handler's settings mean to the dispatcher.

use std::time::Duration;

use crate::config::{self, Batch, OnExhausted};
use crate::sys::backoff::Backoff;

/// An outage ends for every key at once, so none should sleep long past it.
const MAX_OUTAGE_PAUSE: Duration = Duration::from_secs(2);

/// How many messages of a key the handler may have at once.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Grouping {
    One,
    /// Several, with those of other keys, in one call.
    Batches(Batch),
    /// Several, each in a call of its own, for a handler that keeps their order.
    Runs(Batch),
}

impl Grouping {
    pub fn new(settings: &config::Handler, takes_runs: bool) -> Self {
        settings.batch.map_or(Self::One, if takes_runs { Self::Runs } else { Self::Batches })
    }

    pub fn most_of_a_key(self) -> usize {
        match self {
            Self::One => 1,
            Self::Batches(limits) | Self::Runs(limits) => limits.messages.get(),
        }
    }

    pub fn calls_of_a_key(self) -> usize {
        self.most_of_a_key() / self.most_in_a_call()
    }

    pub fn most_in_a_call(self) -> usize {
        if matches!(self, Self::Batches(_)) { self.most_of_a_key() } else { 1 }
    }
}

#[derive(Clone, Copy)]
pub struct Policy {
    pub grouping: Grouping,
    pub timeout: Duration,
    pub max_attempts: u32,
    pub on_exhausted: OnExhausted,
    pub retries: Backoff,
    pub outages: Backoff,
}

impl Policy {
    pub fn new(settings: &config::Handler, takes_runs: bool) -> Self {
        Self {
            grouping: Grouping::new(settings, takes_runs),
            timeout: settings.timeout,
            max_attempts: settings.max_attempts,
            on_exhausted: settings.on_exhausted,
            retries: Backoff::new(settings.backoff, settings.max_backoff),
            outages: Backoff::new(settings.backoff, MAX_OUTAGE_PAUSE),
        }
    }
}
