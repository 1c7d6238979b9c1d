//! What a member knows beyond the stored state, and when a role is free to be granted.

use std::time::Duration;

use super::*;
use crate::config::{Config, LeaderConsumes};

pub struct Facts<'a> {
    pub me: &'a Incarnation,
    pub config: &'a Config,
    pub leader_consumes: LeaderConsumes,
    pub leaving: bool,
    pub unix_ms: u64,
    /// Above every epoch seen before etcd was rolled back, if it was. Older marks are not trusted.
    pub epoch_floor: Epoch,
    /// Whether an absent incarnation has been silent for so long that it fenced itself at least
    /// the given time ago.
    pub has_stopped: &'a dyn Fn(&Incarnation, Duration) -> bool,
    /// How long this member has seen the present [`vacancy`].
    pub vacant_for: Duration,
    /// How long this member has led.
    pub led_for: Duration,
    /// The leadership for which this member's promotion has succeeded.
    pub promoted: Option<Epoch>,
}

impl Facts<'_> {
    /// How the last holder left `role`, or `None` if that holder may still be at work.
    pub(super) fn left(&self, state: &State, role: Role) -> Option<Mark> {
        let Some(Claim { holder, tenure, .. }) = state.claims.get(&role) else {
            return Some(Mark::Fresh);
        };
        let demotion =
            Duration::from_millis(if role == Role::Leadership { holder.demote_ms } else { 0 });
        match tenure {
            Tenure::Released { mark } => Some(*mark),
            Tenure::Held { .. } if state.is_present(holder) => None,
            Tenure::Held { .. } => (self.has_stopped)(holder, demotion).then_some(Mark::Dirty),
        }
    }

    /// A new claim for `holder`, unless the last holder may still be at work.
    pub(super) fn grant(&self, state: &State, role: Role, holder: &Incarnation) -> Option<Claim> {
        let mark = self.left(state, role)?;
        let last = state.claims.get(&role).map_or(Epoch::NONE, |claim| claim.epoch);
        let min_epoch = state.layout.as_ref().map_or(Epoch::NONE, |layout| layout.min_epoch);
        Some(Claim {
            holder: holder.clone(),
            epoch: self.epoch_after(last).max(min_epoch),
            tenure: Tenure::Held {
                inherited: if last < self.epoch_floor { Mark::Dirty } else { mark },
            },
        })
    }

    pub(super) fn epoch_after(&self, last: Epoch) -> Epoch {
        last.next().max(Epoch(self.unix_ms)).max(self.epoch_floor)
    }
}
