//! Stores and lifts a role's requirement. `docs/upgrading.md` says when a role must do each.

use anyhow::Result;

use super::Cluster;
use crate::plan::RoleHolder;
use crate::records::Capability;
use crate::sys::clock::{millis, unix_time, uptime};

impl Cluster {
    /// Locks out every member that lacks `capability`. The role may store the form only after this
    /// has returned `Ok`. After an error the requirement may still be stored, so lift it later.
    pub async fn require(&self, holder: &RoleHolder, capability: &Capability) -> Result<()> {
        self.update_from_view(|view| {
            let has_stopped = |who: &_| view.stopped_at(who) <= uptime();
            Ok(holder.require(&view.state, capability, millis(unix_time()), has_stopped)?)
        })
        .await
    }

    /// Undoes [`Self::require`], also that of an earlier holder of the role.
    pub async fn lift(&self, holder: &RoleHolder, capability: &Capability) -> Result<()> {
        self.update(|state| Ok(holder.lift(state, capability)?)).await
    }
}
