//! A member's side of a handover: which roles to start and drain, and which claims to release.

use std::collections::BTreeMap;

use super::*;
use crate::key::Shard;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RoleCommand {
    Start { role: Role, epoch: Epoch, inherited: Mark },
    Drain(Role),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
enum RolePhase {
    Running,
    Draining,
    /// Remembered, so that a grant is never started after its release may have been written.
    Ended(Mark),
}

/// The latest grant of each role that one incarnation has seen.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Duties {
    me: Incarnation,
    roles: BTreeMap<Role, (Epoch, RolePhase)>,
}

impl Duties {
    pub fn new(me: Incarnation) -> Self {
        Self { me, roles: BTreeMap::new() }
    }

    /// Brings the running roles in line with `state`. A member that is leaving wants none.
    pub fn reconcile(&mut self, state: &State, leaving: bool) -> Vec<RoleCommand> {
        let wanted = |role, claim: &Claim| !leaving && state.is_in_force(role, claim);
        let mut commands = Vec::new();
        for (&role, (epoch, phase)) in &mut self.roles {
            let claim = state.claims.get(&role).filter(|claim| claim.epoch == *epoch);
            if *phase == RolePhase::Running && !claim.is_some_and(|claim| wanted(role, claim)) {
                *phase = RolePhase::Draining;
                commands.push(RoleCommand::Drain(role));
            }
        }
        for (&role, claim) in state.claims.iter().filter(|(_, claim)| claim.holder == self.me) {
            let Claim { epoch, tenure: Tenure::Held { inherited }, .. } = *claim else { continue };
            let is_new = self.roles.get(&role).is_none_or(|&(known, phase)| {
                known < epoch && matches!(phase, RolePhase::Ended(_))
            });
            if is_new && wanted(role, claim) {
                self.roles.insert(role, (epoch, RolePhase::Running));
                commands.push(RoleCommand::Start { role, epoch, inherited });
            } else if is_new {
                self.roles.insert(role, (epoch, RolePhase::Ended(inherited)));
            }
        }
        commands
    }

    pub fn started(&mut self, role: Role, epoch: Epoch) {
        self.roles.insert(role, (epoch, RolePhase::Running));
    }

    /// Records that nothing of `role` is at work here any more.
    pub fn ended(&mut self, role: Role, mark: Mark) {
        if let Some((_, phase)) = self.roles.get_mut(&role) {
            *phase = RolePhase::Ended(mark);
        }
    }

    /// The shards that were started and have not ended.
    pub fn shards(&self) -> impl Iterator<Item = Shard> {
        self.roles.iter().filter_map(|entry| match entry {
            (Role::Shard(shard), (_, RolePhase::Running | RolePhase::Draining)) => Some(*shard),
            _ => None,
        })
    }

    /// Releases the claims that `state` still shows as held, though their roles have ended.
    pub fn releases(&self, state: &State) -> Vec<Change> {
        let release = |(&role, &(epoch, phase)): (&Role, &(Epoch, RolePhase))| {
            let RolePhase::Ended(mark) = phase else { return None };
            let claim = state.claims.get(&role)?;
            let released = Claim { tenure: Tenure::Released { mark }, ..claim.clone() };
            (claim.is_held() && claim.holder == self.me && claim.epoch == epoch)
                .then_some(Edit::Claim(role, Some(released)))
        };
        let edits: Vec<_> = self.roles.iter().filter_map(release).collect();
        edits.chunks(MAX_EDITS_PER_CHANGE).map(Change::unguarded).collect()
    }
}
