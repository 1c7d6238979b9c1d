//! What `leadership.state_file` holds.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::{Epoch, Incarnation};

/// Stored from before `on_promote` until after `on_demote`.
#[derive(Serialize, Deserialize)]
pub struct SavedLeadership {
    pub incarnation: Incarnation,
    pub epoch: Epoch,
    /// Whether `on_promote` has succeeded, and `on_demote` has not begun.
    pub promoted: bool,
    /// The fence's deadline, on the uptime clock.
    pub trusted_until_ms: u64,
}

impl SavedLeadership {
    /// How long a restarted process may try to resume the leadership. A deadline that is further
    /// off than a TTL is from before a reboot.
    pub fn time_left(&self, now_ms: u64) -> Option<Duration> {
        let left = self.trusted_until_ms.checked_sub(now_ms)?;
        (self.promoted && left <= self.incarnation.ttl_ms).then(|| Duration::from_millis(left))
    }
}
