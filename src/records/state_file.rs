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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_file_of_the_first_release_is_read_and_written_unchanged() {
        let stored = include_str!("../../tests/data/state-file-format-1.json");
        let saved: SavedLeadership = serde_json::from_str(stored).unwrap();
        assert_eq!(saved.time_left(89_000), Some(Duration::from_secs(1)));
        assert_eq!(serde_json::json!(saved).to_string(), stored.trim_end());
    }
}
