//! Every record of one cluster, and changes to them.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::*;
use crate::config::HandlerKind;
use crate::key::Shard;

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct State {
    pub layout: Option<Layout>,
    pub leader: Option<Incarnation>,
    pub primary: Option<Primary>,
    pub members: BTreeMap<String, MemberRecord>,
    pub assignments: BTreeMap<String, Assignment>,
    pub claims: BTreeMap<Role, Claim>,
    /// No inner map is empty.
    pub requirements: BTreeMap<Capability, BTreeMap<Role, Requirement>>,
    /// By [`source_name`].
    pub sources: BTreeMap<String, Arc<SourceRecord>>,
    pub pack_fill: Arc<PackFill>,
    pub rate: Arc<RateShares>,
    pub controls: Controls,
    /// The reshard under way, or else the latest.
    pub reshard: Option<Arc<Reshard>>,
    /// By the lease of the command that asked.
    pub skips: BTreeMap<Lease, Skip>,
    /// The same.
    pub questions: BTreeMap<Lease, Arc<Question>>,
    /// As stored. [`Self::job`] gives a whole one.
    pub jobs: BTreeMap<String, JobRecord>,
    /// By job and item. This and `endings` are of runs that are stored apart.
    pub tickets: BTreeMap<(String, u32), Ticket>,
    pub endings: BTreeMap<String, Ending>,
    /// By job and slot. Slots are reused in turn, which bounds the history.
    pub history: BTreeMap<(String, u64), Arc<HistoryEntry>>,
    /// By slot. Slots are reused in turn.
    pub events: BTreeMap<u64, Arc<Event>>,
}

/// A record's new value. `None` deletes it.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Edit {
    Layout(Option<Layout>),
    Leader(Option<Incarnation>),
    Primary(Option<Primary>),
    Member(String, Option<MemberRecord>),
    Beat(Lease, Option<Beat>),
    Assignment(String, Option<Assignment>),
    Source(String, Option<Arc<SourceRecord>>),
    PackFill(Option<Arc<PackFill>>),
    Rate(Option<Arc<RateShares>>),
    Claim(Role, Option<Claim>),
    Requirement(Capability, Role, Option<Requirement>),
    Controls(Option<Controls>),
    Reshard(Option<Arc<Reshard>>),
    Skip(Lease, Option<Skip>),
    Question(Lease, Option<Arc<Question>>),
    Job(String, Option<JobRecord>),
    Ticket(String, u32, Option<Ticket>),
    Ending(String, Option<Ending>),
    History(String, u64, Option<Arc<HistoryEntry>>),
    Event(u64, Option<Arc<Event>>),
}

/// One transaction. It applies only if its guards hold, and every record that it edits is still
/// as the planner saw it. So planning from a stale state is safe.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Change {
    pub guards: Vec<Guard>,
    pub edits: Vec<Edit>,
}

/// etcd takes 128 compares in a transaction, and each edit needs one.
pub const MAX_EDITS_PER_CHANGE: usize = 100;

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Guard {
    /// This incarnation has the leader key.
    Leads(Incarnation),
    /// This incarnation has its member key.
    Present(Incarnation),
    /// The record of this name in [`format`], which the change does not edit, is as the planner saw
    /// it.
    Unchanged(String),
    /// Every member key was created no later than the state that the planner saw.
    NoNewMember,
}

impl Change {
    pub fn unguarded(edits: impl Into<Vec<Edit>>) -> Self {
        Self { guards: Vec::new(), edits: edits.into() }
    }

    pub fn by_leader(leader: &Incarnation, edits: impl Into<Vec<Edit>>) -> Self {
        Self { guards: vec![Guard::Leads(leader.clone())], edits: edits.into() }
    }
}

impl State {
    /// Returns whether anything changed that a decision could rest on.
    pub fn apply(&mut self, edit: Edit) -> bool {
        match edit {
            Edit::Layout(layout) => replace(&mut self.layout, layout),
            Edit::Leader(leader) => replace(&mut self.leader, leader),
            Edit::Primary(primary) => replace(&mut self.primary, primary),
            Edit::Member(id, member) => {
                if let Some((old, new)) = self.members.get_mut(&id).zip(member.as_ref()) {
                    old.report.activity.clone_from(&new.report.activity);
                }
                set(&mut self.members, id, member)
            }
            Edit::Beat(..) => false,
            Edit::Source(name, source) => set(&mut self.sources, name, source),
            Edit::PackFill(fill) => {
                self.pack_fill = fill.unwrap_or_default();
                false
            }
            Edit::Rate(shares) => replace(&mut self.rate, shares.unwrap_or_default()),
            Edit::Assignment(id, assignment) => set(&mut self.assignments, id, assignment),
            Edit::Claim(role, claim) => set(&mut self.claims, role, claim),
            Edit::Requirement(capability, role, requirement) => {
                let changed =
                    set(self.requirements.entry(capability).or_default(), role, requirement);
                self.requirements.retain(|_, roles| !roles.is_empty());
                changed
            }
            Edit::Controls(controls) => replace(&mut self.controls, controls.unwrap_or_default()),
            Edit::Reshard(reshard) => replace(&mut self.reshard, reshard),
            Edit::Skip(lease, skip) => set(&mut self.skips, lease, skip),
            Edit::Question(lease, question) => set(&mut self.questions, lease, question),
            Edit::Job(name, job) => set(&mut self.jobs, name, job),
            Edit::Ticket(name, item, ticket) => set(&mut self.tickets, (name, item), ticket),
            Edit::Ending(name, ending) => set(&mut self.endings, name, ending),
            Edit::History(name, slot, entry) => set(&mut self.history, (name, slot), entry),
            Edit::Event(slot, event) => set(&mut self.events, slot, event),
        }
    }

    /// With the parts of its run that are stored apart.
    pub fn job(&self, name: &str) -> Option<JobRecord> {
        let mut job = self.jobs.get(name)?.clone();
        if let Some(run) = job.run.as_mut().filter(|run| run.is_stored_apart) {
            run.tickets = self.tickets_of(name).cloned().collect();
            run.shown_ending = self.endings.get(name).cloned();
        }
        Some(job)
    }

    /// Those that are stored apart.
    pub fn tickets_of(&self, job: &str) -> impl Iterator<Item = &Ticket> {
        self.tickets.range((job.to_owned(), 0)..=(job.to_owned(), u32::MAX)).map(|(_, it)| it)
    }

    pub fn is_present(&self, who: &Incarnation) -> bool {
        self.members.get(&who.id).is_some_and(|member| member.incarnation == *who)
    }

    pub fn leads(&self, who: &Incarnation) -> bool {
        self.leader.as_ref() == Some(who)
    }

    pub fn is_cordoned(&self, id: &str) -> bool {
        self.controls.cordoned.contains(id)
    }

    /// Whether a member lacks a capability that is required. Such a member joined just after the
    /// requirement was written: it may send heartbeats, but it has stopped reading the records.
    pub fn is_locked_out(&self, id: &str) -> bool {
        self.members.get(id).is_some_and(|member| {
            self.requirements.keys().any(|needed| !member.report.capabilities.contains(needed))
        })
    }

    /// The ids of the members without `capability`.
    pub fn lacking(&self, capability: &Capability) -> Vec<String> {
        let lacking =
            self.members.iter().filter(|(_, it)| !it.report.capabilities.contains(capability));
        lacking.map(|(id, _)| id.clone()).collect()
    }

    /// Whether a member may hold roles at all.
    pub fn may_own(&self, id: &str) -> bool {
        self.members.get(id).is_some_and(|member| !member.report.leaving)
            && !self.is_cordoned(id)
            && !self.is_locked_out(id)
    }

    /// Whether a member may become the leader, or stay the leader.
    pub fn is_candidate(&self, id: &str) -> bool {
        self.may_own(id) && !self.members[id].report.unfit
    }

    /// Whether consumers outside the cluster read the shards. `handler.type: none` alone does not
    /// settle that, since a program that embeds a member may bring a handler of its own.
    pub fn has_outside_consumers(&self, handler: HandlerKind) -> bool {
        handler == HandlerKind::None && !self.members.values().any(|it| it.report.consumes)
    }

    /// The epoch of the present or latest leader, if there was one.
    pub fn leadership_epoch(&self) -> Epoch {
        self.claims.get(&Role::Leadership).map_or(Epoch::NONE, |claim| claim.epoch)
    }

    /// About how many messages wait in a shard's channel, whose backlog nsqd gives as `depth`.
    pub fn messages_in(&self, layout: &Layout, shard: Shard, depth: u64) -> u64 {
        let activities = self.members.values().filter_map(|it| it.report.activity.as_ref());
        let stuck = activities.flat_map(|it| &it.stuck_keys).find(|it| it.shard == shard);
        let in_packs = self.pack_fill.messages(layout, shard, depth);
        in_packs.saturating_sub(stuck.map_or(0, |it| it.done_in_packs)).max(depth.min(in_packs))
    }

    pub fn reshard_step(&self) -> Option<Step> {
        self.reshard.as_ref().map(|reshard| reshard.step).filter(|step| !step.is_final())
    }

    /// Whether anyone should be doing `role` now.
    pub fn is_needed(&self, role: Role) -> bool {
        let step = self.reshard_step();
        match (role, &self.layout) {
            (Role::Leadership, _) => true,
            (_, None) => false,
            (Role::Router, _) => {
                !self.controls.paused
                    && !self.controls.draining
                    && !step.is_some_and(Step::halts_routing)
            }
            (Role::Shard(shard), Some(layout)) => {
                layout.has(shard) && !step.is_some_and(Step::halts_shards)
            }
        }
    }

    /// Whether the holder of `claim` should still be doing `role`, as opposed to giving it up.
    pub fn is_in_force(&self, role: Role, claim: &Claim) -> bool {
        let is_assigned = |shard, assignment: &Assignment| {
            assignment.incarnation == claim.holder
                && assignment.shards.binary_search(&Grant { shard, epoch: claim.epoch }).is_ok()
        };
        claim.is_held()
            && self.is_needed(role)
            && match role {
                Role::Leadership | Role::Router => self.leads(&claim.holder),
                // A cordon takes effect without the leader, since it may leave the cluster with
                // none.
                Role::Shard(shard) => {
                    !self.is_cordoned(&claim.holder.id)
                        && self
                            .assignments
                            .get(&claim.holder.id)
                            .is_some_and(|it| is_assigned(shard, it))
                }
            }
    }

    pub fn is_held(&self, role: Role) -> bool {
        self.claims.get(&role).is_some_and(Claim::is_held)
    }

    /// The live member that holds a role.
    pub fn owner(&self, role: Role) -> Option<&Claim> {
        self.claims.get(&role).filter(|claim| claim.is_held() && self.is_present(&claim.holder))
    }
}

fn replace<T: PartialEq>(slot: &mut T, value: T) -> bool {
    std::mem::replace(slot, value) != *slot
}

fn set<K: Ord, V: PartialEq>(records: &mut BTreeMap<K, V>, key: K, value: Option<V>) -> bool {
    let changed = records.get(&key) != value.as_ref();
    match value {
        Some(value) => records.insert(key, value),
        None => records.remove(&key),
    };
    changed
}

impl Edit {
    pub fn is_deletion(&self) -> bool {
        use Edit::*;
        matches!(
            self,
            Layout(None)
                | Leader(None)
                | Primary(None)
                | Member(_, None)
                | Beat(_, None)
                | Assignment(_, None)
                | Source(_, None)
                | PackFill(None)
                | Rate(None)
                | Claim(_, None)
                | Requirement(_, _, None)
                | Controls(None)
                | Reshard(None)
                | Skip(_, None)
                | Question(_, None)
                | Job(_, None)
                | Ticket(_, _, None)
                | Ending(_, None)
                | History(_, _, None)
                | Event(_, None)
        )
    }
}
