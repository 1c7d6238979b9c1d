//! The members, and etcd's records and leases. The real planner decides who holds which role.
//!
//! Each member that reaches etcd plans from the current records. Stale views are left to the model
//! check in `plan`.

use std::collections::BTreeMap;
use std::time::Duration;

use super::clock::{Actor, MILLISECOND, NEVER, SECOND, Time};
use super::network::Damage;
use super::nsqd::Request;
use super::role::{RoleStart, RunningRole, Signal};
use super::scenario::Scenario;
use super::world::Environment;
use crate::config::Config;
use crate::nsq::{Budget, Load};
use crate::plan::{Duties, Facts, RoleCommand, is_cut_off, next_changes};
use crate::records::{
    Change, Incarnation, Layout, Lease, Mark, MemberRecord, Reach, Report, Role, State,
};
use crate::stream::context::DRAIN_WHEN_CUT_OFF;
use crate::testing::{facts, incarnation};

/// A member stops this long before its lease can end.
const FENCE_MARGIN: Time = 500 * MILLISECOND;
/// How long after a cut from nsqd the member reports that, and the others that they reach it.
const UNREACHABLE_AFTER: Time = 3 * SECOND;
const PROVED_AFTER: Time = 7 * SECOND;

#[derive(Clone, Copy, PartialEq)]
enum Condition {
    Healthy,
    CutFromEtcd,
    Frozen,
    Gone,
}

struct Member {
    me: Incarnation,
    condition: Condition,
    leaving: bool,
    duties: Duties,
    budget: Budget,
    /// `NEVER` for as long as its heartbeats get through.
    fenced_at: Time,
    /// What its roles were last told.
    paused: BTreeMap<Role, bool>,
}

pub struct Cluster {
    pub state: State,
    config: Config,
    lease_ttl: Time,
    window: Load,
    recovery: Load,
    members: Vec<Member>,
    /// The members that reach no nsqd: how, and since when.
    cuts: BTreeMap<usize, (Damage, Time)>,
    /// By [`Actor::Role`]. `None` once it has ended.
    roles: Vec<Option<RunningRole>>,
    /// For the leases that are no longer renewed.
    lease_ends: BTreeMap<Lease, Time>,
    leases_granted: i64,
}

impl Cluster {
    pub fn new(scenario: &Scenario, config: Config) -> Self {
        let mut cluster = Self {
            state: State { layout: Layout::of_file(&config), ..State::default() },
            config,
            lease_ttl: scenario.lease_ttl,
            window: scenario.window,
            recovery: scenario.recovery,
            members: Vec::new(),
            cuts: BTreeMap::new(),
            roles: Vec::new(),
            lease_ends: BTreeMap::new(),
            leases_granted: 0,
        };
        (0..scenario.members).for_each(|_| cluster.start_member());
        cluster
    }

    pub fn roles(&self) -> impl Iterator<Item = &RunningRole> {
        self.roles.iter().flatten()
    }

    pub fn healthy_members(&self) -> Vec<usize> {
        let is_healthy = |it: &Member| it.condition == Condition::Healthy && it.fenced_at == NEVER;
        (0..self.members.len()).filter(|&index| is_healthy(&self.members[index])).collect()
    }

    pub fn start_member(&mut self) {
        let member = self.join(&format!("m{}", self.members.len()));
        self.members.push(member);
    }

    pub fn terminate(&mut self, member: usize) {
        self.members[member].leaving = true;
    }

    pub fn kill(&mut self, member: usize, env: &mut Environment) {
        self.stop_heartbeats(member, Condition::Gone, env);
        for role in self.roles.iter_mut().filter_map(|it| it.take_if(|role| role.member == member))
        {
            for connection in role.connections() {
                env.network.damage(connection, Damage::Reset, &mut env.clock);
            }
        }
    }

    pub fn freeze(&mut self, member: usize, env: &mut Environment) {
        self.stop_heartbeats(member, Condition::Frozen, env);
    }

    pub fn cut_from_etcd(&mut self, member: usize, env: &mut Environment) {
        self.stop_heartbeats(member, Condition::CutFromEtcd, env);
        self.wake_roles(member, self.members[member].fenced_at, env);
    }

    pub fn cut_from_nsqd(&mut self, member: usize, damage: Damage, env: &mut Environment) {
        self.cuts.entry(member).or_insert((damage, env.clock.now));
        for (index, role) in self.roles.iter().enumerate() {
            let Some(role) = role.as_ref().filter(|it| it.member == member) else { continue };
            env.network.cut_off.insert(index, damage);
            role.connections()
                .into_iter()
                .for_each(|it| env.network.damage(it, damage, &mut env.clock));
        }
        for after in [UNREACHABLE_AFTER, PROVED_AFTER] {
            env.clock.wake(Actor::Cluster, env.clock.now + after);
        }
    }

    pub fn reach_nsqd(&mut self, member: usize, env: &mut Environment) {
        self.cuts.remove(&member);
        let is_of_another = |role: &RunningRole| role.member != member;
        env.network
            .cut_off
            .retain(|&index, _| self.roles[index].as_ref().is_some_and(is_of_another));
    }

    /// To the planner, all the nsqds are the one home of the layout.
    fn reach_of(&self, member: usize, now: Time) -> Reach {
        let nsqds = || self.config.nsq.nsqd.iter().cloned().collect();
        let has_lasted = |after| move |&(_, since): &(Damage, Time)| now >= since + after;
        match self.cuts.get(&member) {
            Some(cut) if has_lasted(UNREACHABLE_AFTER)(cut) => {
                Reach { unreachable: nsqds(), ..Reach::default() }
            }
            None if self.cuts.values().any(has_lasted(PROVED_AFTER)) => {
                Reach { proved: nsqds(), ..Reach::default() }
            }
            _ => Reach::default(),
        }
    }

    /// Ends a freeze or a cut from etcd. The member keeps its lease, unless its fence has lapsed.
    pub fn restore(&mut self, index: usize, env: &mut Environment) {
        let member = &mut self.members[index];
        member.condition = Condition::Healthy;
        if env.clock.now < member.fenced_at {
            member.fenced_at = NEVER;
            self.lease_ends.remove(&member.me.lease);
        }
        self.wake_roles(index, env.clock.now, env);
    }

    pub fn poll_role(&mut self, index: usize, env: &mut Environment) {
        let Some(role) = &mut self.roles[index] else { return };
        let member = &mut self.members[role.member];
        if member.condition == Condition::Frozen {
            return;
        }
        let Some(mark) = role.poll(env.clock.now < member.fenced_at, env) else { return };
        env.trace(format_args!("{} ended {} as {mark:?}", member.me.id, role.role));
        for connection in role.connections() {
            env.network.send_request(connection, Request::HangUp, &mut env.clock);
        }
        env.totals.clean_marks += usize::from(mark == Mark::Clean);
        env.totals.dirty_marks += usize::from(mark == Mark::Dirty);
        member.duties.ended(role.role, mark);
        member.paused.remove(&role.role);
        self.roles[index] = None;
        env.clock.wake(Actor::Cluster, env.clock.now);
    }

    /// Ends the leases that have run out, and gives each member that reaches etcd a turn.
    pub fn poll(&mut self, scenario: &Scenario, env: &mut Environment) {
        let now = env.clock.now;
        let ended = self.lease_ends.iter().filter(|(_, at)| **at <= now).map(|(lease, _)| *lease);
        Vec::from_iter(ended).into_iter().for_each(|lease| self.revoke(lease));
        let mut has_written = false;
        for index in 0..self.members.len() {
            let member = &self.members[index];
            if member.condition == Condition::Healthy {
                has_written |= match now < member.fenced_at {
                    true => self.take_turn(index, scenario, env),
                    false => self.rejoin(index),
                };
            }
        }
        if has_written {
            env.clock.wake(Actor::Cluster, now + env.rng.u64(..3 * MILLISECOND));
        }
    }

    /// Returns whether it wrote anything.
    fn take_turn(&mut self, index: usize, scenario: &Scenario, env: &mut Environment) -> bool {
        let reach = self.reach_of(index, env.clock.now);
        let member = &mut self.members[index];
        let record = self.state.members.get_mut(&member.me.id).expect("its lease holds");
        record.report.leaving = member.leaving;
        let has_news = std::mem::replace(&mut record.report.reach, reach) != record.report.reach;
        for command in member.duties.reconcile(&self.state, member.leaving) {
            self.obey(index, command, scenario, env);
        }
        self.tell_pauses(index, env);
        let (member, now) = (&self.members[index], env.clock.now);
        let has_stopped =
            |who: &Incarnation, _| self.lease_ends.get(&who.lease).is_some_and(|at| *at <= now);
        let facts = Facts {
            leaving: member.leaving,
            has_stopped: &has_stopped,
            ..facts(&member.me, &self.config)
        };
        let mut changes = member.duties.releases(&self.state);
        changes.extend(next_changes(&self.state, &facts));
        if changes.is_empty() && member.leaving && !self.has_roles(index) {
            self.members[index].condition = Condition::Gone;
            self.revoke(self.members[index].me.lease);
            return true;
        }
        self.commit(changes) || has_news
    }

    /// Once its roles have ended, a fenced member releases their claims and starts over. Returns
    /// whether it has.
    fn rejoin(&mut self, index: usize) -> bool {
        if self.has_roles(index) {
            return false;
        }
        let (Incarnation { id, lease, .. }, leaving) =
            (self.members[index].me.clone(), self.members[index].leaving);
        self.revoke(lease);
        let new = Member { leaving, ..self.join(&id) };
        let mut duties = std::mem::replace(&mut self.members[index], new).duties;
        duties.ended(Role::Leadership, Mark::Dirty);
        duties.reconcile(&self.state, true);
        self.commit(duties.releases(&self.state));
        true
    }

    fn obey(
        &mut self,
        index: usize,
        command: RoleCommand,
        scenario: &Scenario,
        env: &mut Environment,
    ) {
        env.trace(format_args!("{} {command:?}", self.members[index].me.id));
        match command {
            RoleCommand::Start { role: Role::Leadership, .. } => {}
            RoleCommand::Drain(Role::Leadership) => {
                self.members[index].duties.ended(Role::Leadership, Mark::Clean)
            }
            RoleCommand::Start { role, epoch, inherited } => {
                let (actor, budget) = (Actor::Role(self.roles.len()), &self.members[index].budget);
                let cut = self.cuts.get(&index).map(|&(damage, _)| (self.roles.len(), damage));
                env.network.cut_off.extend(cut);
                let start = RoleStart { actor, member: index, role, epoch, inherited, budget };
                self.roles.push(Some(RunningRole::new(start, scenario, &self.config, env)));
                env.clock.wake(actor, env.clock.now);
            }
            RoleCommand::Drain(role) => {
                let is_cut_off = is_cut_off(&self.state, &self.members[index].me.id, role);
                let limit = if is_cut_off { DRAIN_WHEN_CUT_OFF } else { Duration::MAX };
                let timeout = Duration::from_nanos(scenario.drain_timeout).min(limit);
                self.signal(index, role, Signal::Drain(timeout), env);
            }
        }
    }

    fn tell_pauses(&mut self, index: usize, env: &mut Environment) {
        for shard in Vec::from_iter(self.members[index].duties.shards()) {
            let (role, paused) = (Role::Shard(shard), self.state.controls.pauses(shard));
            if self.members[index].paused.insert(role, paused).unwrap_or(false) != paused {
                self.signal(index, role, Signal::Paused(paused), env);
            }
        }
    }

    fn signal(&mut self, member: usize, role: Role, signal: Signal, env: &mut Environment) {
        let is_it = |it: &Option<RunningRole>| {
            it.as_ref().is_some_and(|it| (it.member, it.role) == (member, role))
        };
        let index = self.roles.iter().position(is_it).expect("the role is running");
        self.roles[index].as_mut().expect("it was just found").signals.push(signal);
        env.clock.wake(Actor::Role(index), env.clock.now);
    }

    fn commit(&mut self, changes: Vec<Change>) -> bool {
        let edits = changes.into_iter().flat_map(|change| change.edits);
        edits.fold(false, |changed, edit| self.state.apply(edit) | changed)
    }

    fn join(&mut self, id: &str) -> Member {
        self.leases_granted += 1;
        let me = incarnation(id, self.leases_granted);
        let report = Report { consumes: true, ..Report::default() };
        self.state.members.insert(id.to_owned(), MemberRecord { incarnation: me.clone(), report });
        Member {
            duties: Duties::new(me.clone()),
            me,
            condition: Condition::Healthy,
            leaving: false,
            budget: Budget::new(self.window, self.recovery),
            fenced_at: NEVER,
            paused: BTreeMap::new(),
        }
    }

    fn revoke(&mut self, lease: Lease) {
        self.state.members.retain(|_, member| member.incarnation.lease != lease);
        self.state.leader.take_if(|leader| leader.lease == lease);
    }

    /// Its last heartbeat was at some time in the last fifth of a TTL.
    fn stop_heartbeats(&mut self, index: usize, condition: Condition, env: &mut Environment) {
        let lease_ends = env.clock.now + self.lease_ttl - env.rng.u64(..self.lease_ttl / 5);
        let member = &mut self.members[index];
        (member.condition, member.fenced_at) = (condition, lease_ends - FENCE_MARGIN);
        self.lease_ends.insert(member.me.lease, lease_ends);
        env.clock.wake(Actor::Cluster, lease_ends);
    }

    fn has_roles(&self, member: usize) -> bool {
        self.roles().any(|role| role.member == member)
    }

    fn wake_roles(&self, member: usize, at: Time, env: &mut Environment) {
        for (index, role) in self.roles.iter().enumerate() {
            if role.as_ref().is_some_and(|role| role.member == member) {
                env.clock.wake(Actor::Role(index), at);
            }
        }
    }
}
