//! The messages that nsqd is known to have lost, until the member has reported them.

use std::fmt;
use std::sync::Arc;

use parking_lot::Mutex;

use crate::key::Shard;
use crate::sys::clock::rfc3339;

#[derive(Clone)]
pub struct Loss {
    pub nsqd: String,
    /// `None` for the topic of redriven messages.
    pub shard: Option<Shard>,
    pub messages: u64,
    /// In Unix seconds.
    pub noticed_at: i64,
}

impl fmt::Display for Loss {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (Self { nsqd, messages, .. }, at) = (self, rfc3339(self.noticed_at));
        write!(f, "nsqd {nsqd} has lost {messages} messages that it had confirmed; noticed at {at}")
    }
}

#[derive(Clone, Default)]
pub struct Losses(Arc<Mutex<Vec<Loss>>>);

impl Losses {
    pub(super) fn add(&self, loss: Loss) {
        self.0.lock().push(loss);
    }

    pub fn take(&self) -> Vec<Loss> {
        std::mem::take(&mut self.0.lock())
    }
}
