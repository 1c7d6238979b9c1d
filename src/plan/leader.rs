//! The election, and the leader's next step. Both follow from the stored state alone.

use std::collections::BTreeMap;

use super::balance::{Tie, balance};
use super::records::*;
use crate::config::{Layout, LeaderConsumes};
use crate::key::Shard;

/// What a member knows beyond the stored state.
pub struct Facts<'a> {
    pub me: &'a Incarnation,
    pub leaving: bool,
    pub leader_consumes: LeaderConsumes,
    /// The layout to store if the cluster has none.
    pub layout: &'a Layout,
    pub unix_ms: u64,
    /// Above every epoch seen before etcd was rolled back, or 0. Older marks are not trusted.
    pub epoch_floor: Epoch,
    /// Whether an absent incarnation has been silent for so long that it has fenced itself.
    pub has_stopped: &'a dyn Fn(&Incarnation) -> bool,
}

/// What this member should write next, as candidate or leader. No two changes edit one record.
pub fn next_changes(state: &State, facts: &Facts<'_>) -> Vec<Change> {
    let me = facts.me;
    if state.leader.is_none() && state.is_present(me) && !facts.leaving {
        let guards = vec![Guard::Present(me.clone())];
        return vec![Change { guards, edits: vec![Edit::Leader(Some(me.clone()))] }];
    }
    if !state.leads(me) {
        return Vec::new();
    }
    let leader = Leader { state, facts };
    match &state.layout {
        _ if facts.leaving => vec![leader.change(Edit::Leader(None))],
        None => vec![leader.change(Edit::Layout(Some(facts.layout.clone())))],
        Some(layout) => leader.steer(layout),
    }
}

struct Leader<'a> {
    state: &'a State,
    facts: &'a Facts<'a>,
}

impl Leader<'_> {
    fn steer(&self, layout: &Layout) -> Vec<Change> {
        let router = self.grant(Role::Router, self.facts.me);
        let router = router.map(|claim| self.change(Edit::Claim(Role::Router, Some(claim))));

        let ties: Vec<_> = layout.shards().map(|shard| self.tie(shard)).collect();
        let targets = match self.workers() {
            workers if workers.is_empty() => self.as_they_are(&ties),
            workers => balance(&workers, &ties),
        };
        let assignments = self.state.members.iter().filter_map(|(id, member)| {
            let target = targets.get(id.as_str()).map_or(&[][..], Vec::as_slice);
            self.assign(&member.incarnation, target)
        });

        let departed = self.state.assignments.keys();
        let departed = departed.filter(|id| !self.state.members.contains_key(*id));
        let removals = departed.map(|id| self.change(Edit::Assignment(id.clone(), None)));
        router.into_iter().chain(assignments).chain(removals).collect()
    }

    fn workers(&self) -> Vec<&str> {
        let members = self.state.members.iter();
        let able = members.filter(|(_, member)| member.report.consumes && !member.report.leaving);
        let (leader, followers): (Vec<_>, Vec<_>) =
            able.map(|(id, _)| id.as_str()).partition(|id| *id == self.facts.me.id);
        match self.facts.leader_consumes {
            LeaderConsumes::Always => [leader, followers].concat(),
            LeaderConsumes::Auto if followers.is_empty() => leader,
            LeaderConsumes::Auto | LeaderConsumes::Never => followers,
        }
    }

    /// With no handler ready anywhere, owners keep trying, since a move could not help.
    fn as_they_are<'t>(&self, ties: &[Tie<'t>]) -> BTreeMap<&'t str, Vec<Shard>> {
        let mut owned = BTreeMap::<_, Vec<_>>::new();
        for (shard, tie) in (0..).zip(ties) {
            if let Tie::Owned(id) = *tie {
                owned.entry(id).or_default().push(shard);
            }
        }
        if self.facts.leader_consumes == LeaderConsumes::Never {
            owned.remove(self.facts.me.id.as_str());
        }
        owned
    }

    fn tie(&self, shard: Shard) -> Tie<'_> {
        match (self.in_force(shard), self.state.claims.get(&Role::Shard(shard))) {
            (Some(claim), _) => Tie::Owned(&claim.holder.id),
            (None, Some(claim)) => Tie::Former(&claim.holder.id),
            (None, None) => Tie::Free,
        }
    }

    fn in_force(&self, shard: Shard) -> Option<&Claim> {
        let role = Role::Shard(shard);
        self.state.owner(role).filter(|claim| self.state.is_in_force(role, claim))
    }

    /// Withdraws what `member` has beyond `target`, and grants it what is free of `target`.
    fn assign(&self, member: &Incarnation, target: &[Shard]) -> Option<Change> {
        let (mut shards, mut claims) = (Vec::new(), Vec::new());
        for &shard in target {
            if let Some(kept) = self.in_force(shard).filter(|claim| claim.holder == *member) {
                shards.push(Grant { shard, epoch: kept.epoch });
            } else if claims.len() < MAX_CLAIMS_PER_CHANGE
                && let Some(claim) = self.grant(Role::Shard(shard), member)
            {
                shards.push(Grant { shard, epoch: claim.epoch });
                claims.push(Edit::Claim(Role::Shard(shard), Some(claim)));
            }
        }
        let assignment = Assignment { incarnation: member.clone(), shards };
        if self.state.assignments.get(&member.id) == Some(&assignment) {
            return None;
        }
        let mut change = self.change(Edit::Assignment(member.id.clone(), Some(assignment)));
        change.guards.push(Guard::Present(member.clone()));
        change.edits.append(&mut claims);
        Some(change)
    }

    /// A new claim for `holder`, unless the last holder may still be at work.
    fn grant(&self, role: Role, holder: &Incarnation) -> Option<Claim> {
        let last = self.state.claims.get(&role);
        let last_epoch = last.map_or(0, |claim| claim.epoch);
        let mark = match last {
            None => Mark::Fresh,
            Some(Claim { tenure: Tenure::Released { mark }, .. }) => *mark,
            Some(Claim { holder, .. }) if self.state.is_present(holder) => return None,
            Some(Claim { holder, .. }) if (self.facts.has_stopped)(holder) => Mark::Dirty,
            Some(_) => return None,
        };
        let inherited = if last_epoch < self.facts.epoch_floor { Mark::Dirty } else { mark };
        Some(Claim {
            holder: holder.clone(),
            epoch: (last_epoch + 1).max(self.facts.unix_ms).max(self.facts.epoch_floor),
            tenure: Tenure::Held { inherited },
        })
    }

    fn change(&self, edit: Edit) -> Change {
        Change { guards: vec![Guard::Leads(self.facts.me.clone())], edits: vec![edit] }
    }
}
