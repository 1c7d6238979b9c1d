//! The leader's next step, which follows from the stored state alone.

use std::collections::BTreeMap;

use super::balance::{Tie, balance};
use super::*;
use crate::config::LeaderConsumes;
use crate::key::Shard;

/// What this member should write next, as candidate or leader. No two changes edit one record.
pub fn next_changes(state: &State, facts: &Facts<'_>) -> Vec<Change> {
    if !state.leads(facts.me) {
        return Vec::from_iter(election::campaign(state, facts));
    }
    if let Some(resignation) = election::step_down(state, facts) {
        return vec![resignation];
    }
    let leader = Leader { state, facts };
    let stream = match &state.layout {
        Some(layout) => leader.steer(layout),
        None => Vec::from_iter(Layout::of_file(facts.config).map(|it| leader.begin(it))),
    };
    election::announce(state, facts).into_iter().chain(stream).collect()
}

struct Leader<'a> {
    state: &'a State,
    facts: &'a Facts<'a>,
}

impl Leader<'_> {
    fn begin(&self, layout: Layout) -> Change {
        let lock_out = packs::lock_out_for(&layout, self.facts.unix_ms);
        let edits = [Edit::Layout(Some(layout))].into_iter().chain(lock_out);
        Change::by_leader(self.facts.me, Vec::from_iter(edits))
    }

    fn steer(&self, layout: &Layout) -> Vec<Change> {
        let router = self.grant(Role::Router, self.facts.me);
        let router = router.map(|claim| self.change(Edit::Claim(Role::Router, Some(claim))));
        let mut changes: Vec<_> = router.into_iter().chain(self.tidy(layout)).collect();
        // Assignments stay as they are, so that each member gets its shards back afterwards.
        if self.state.reshard_step().is_some_and(Step::halts_shards) {
            return changes;
        }

        let ties: Vec<_> = layout.shards().map(|shard| self.tie(shard)).collect();
        let targets = match self.workers() {
            workers if workers.is_empty() => self.present_shares(&ties),
            _ if placement::is_needed(self.state, layout) => {
                placement::place(self.state, self.facts, layout, &ties)
            }
            workers => balance(&workers, &ties),
        };
        let assignments = self.state.members.iter().filter_map(|(id, member)| {
            let target = targets.get(id.as_str()).map_or(&[][..], Vec::as_slice);
            self.assign(&member.incarnation, target)
        });

        let departed = self.state.assignments.keys();
        let departed = departed.filter(|id| !self.state.members.contains_key(*id));
        let removals = departed.map(|id| self.change(Edit::Assignment(id.clone(), None)));
        changes.extend(assignments.chain(removals));
        changes
    }

    /// Releases a dead member's claims on roles that are not needed now, and deletes the records that
    /// the layout no longer needs.
    fn tidy(&self, layout: &Layout) -> Option<Change> {
        let unneeded = self.state.claims.iter().filter(|(role, _)| !self.state.is_needed(**role));
        let edits = unneeded.filter_map(|(&role, claim)| {
            let tenure = Tenure::Released { mark: self.facts.left(self.state, role)? };
            match role {
                Role::Shard(shard) if !layout.has(shard) => Some(Edit::Claim(role, None)),
                _ => claim
                    .is_held()
                    .then(|| Edit::Claim(role, Some(Claim { tenure, ..claim.clone() }))),
            }
        });
        let edits = edits.chain(self.dropped_requirements(layout));
        let edits = edits.chain(packs::correction(self.state, layout, self.facts.unix_ms));
        let edits: Vec<_> = edits.take(MAX_EDITS_PER_CHANGE).collect();
        (!edits.is_empty()).then(|| Change::by_leader(self.facts.me, edits))
    }

    /// Lifts the requirements of shards that a reshard has emptied and dropped, since those will
    /// never have another owner to do so.
    fn dropped_requirements(&self, layout: &Layout) -> impl Iterator<Item = Edit> {
        let is_dropped = move |role: &Role| {
            matches!(role, Role::Shard(shard) if !layout.has(*shard))
                && self.state.reshard_step() != Some(Step::Moving)
                && self.facts.left(self.state, *role).is_some()
        };
        self.state.requirements.iter().flat_map(move |(capability, roles)| {
            let dropped = roles.keys().copied().filter(is_dropped);
            dropped.map(|role| Edit::Requirement(capability.clone(), role, None))
        })
    }

    fn workers(&self) -> Vec<&str> {
        let members = self.state.members.iter();
        let able = members.filter(|(id, member)| member.report.consumes && self.state.may_own(id));
        let (leader, followers): (Vec<_>, Vec<_>) =
            able.map(|(id, _)| id.as_str()).partition(|id| *id == self.facts.me.id);
        match self.facts.leader_consumes {
            LeaderConsumes::Always => [leader, followers].concat(),
            LeaderConsumes::Auto if followers.is_empty() => leader,
            LeaderConsumes::Auto | LeaderConsumes::Never => followers,
        }
    }

    /// The shards that each member owns now. With no handler ready anywhere these are the target,
    /// since a move could not help.
    fn present_shares<'t>(&self, ties: &[Tie<'t>]) -> BTreeMap<&'t str, Vec<Shard>> {
        let mut owned = BTreeMap::<_, Vec<_>>::new();
        for (shard, tie) in (0..).map(Shard).zip(ties) {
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
            } else if claims.len() < MAX_EDITS_PER_CHANGE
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

    fn grant(&self, role: Role, holder: &Incarnation) -> Option<Claim> {
        self.state.is_needed(role).then(|| self.facts.grant(self.state, role, holder))?
    }

    fn change(&self, edit: Edit) -> Change {
        Change::by_leader(self.facts.me, [edit])
    }
}
