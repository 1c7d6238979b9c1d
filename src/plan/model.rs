//! Model-checks the handover, driving the real planner and the real [`Duties`].
//!
//! Each member acts on a view that may be stale for any length of time. Between any two steps a
//! member may crash, be fenced, lose its lease without knowing, or start to leave. The one thing
//! assumed is the fencing clock: `has_stopped` is true only of a member that has stopped.

use std::collections::BTreeMap;
use std::sync::Arc;

use stateright::{Checker, Model, Property};

use super::*;
use crate::config::{Layout, LeaderConsumes};
use crate::testing::{incarnation, layout};

struct Handover {
    members: usize,
    layout: Layout,
    faults: u8,
    /// Off to show that the check can fail: a missing member key then counts as proof of a stop.
    fencing_clock: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
struct World {
    etcd: Arc<State>,
    nodes: Vec<Node>,
    faults_left: u8,
    /// The epoch of each role's latest start, and whether that holder has drained.
    last_start: BTreeMap<Role, (Epoch, bool)>,
    epoch_fell: bool,
    false_clean: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
struct Node {
    me: Incarnation,
    life: Life,
    view: Arc<State>,
    duties: Duties,
    /// The roles at work, and whether each is draining.
    working: BTreeMap<Role, bool>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
enum Life {
    Unborn,
    Serving,
    Leaving,
    /// Stopped. It releases its claims once its member key is gone.
    Fenced,
    Dead,
}

#[derive(Clone, Debug, PartialEq)]
enum Step {
    Join,
    Read,
    Write(Change),
    Drained(Role),
    LeaseEnds,
    Fault(Life),
}

impl Node {
    fn is_active(&self) -> bool {
        matches!(self.life, Life::Serving | Life::Leaving)
    }
}

impl Handover {
    fn changes(&self, world: &World, node: &Node) -> Vec<Change> {
        let has_stopped =
            |who: &Incarnation| !self.fencing_clock || !world.nodes[who.lease as usize].is_active();
        let facts = Facts {
            me: &node.me,
            leaving: node.life == Life::Leaving,
            leader_consumes: LeaderConsumes::Auto,
            layout: &self.layout,
            // A clock that stands still, so that epochs must rise without its help.
            unix_ms: 0,
            epoch_floor: 0,
            has_stopped: &has_stopped,
        };
        let planned = if node.is_active() { next_changes(&node.view, &facts) } else { Vec::new() };
        let mut changes = [node.duties.releases(&node.view), planned].concat();
        changes.retain(|change| applies(change, &node.view, &world.etcd));
        changes
    }

    fn steps(&self, world: &World, node: &Node) -> Vec<Step> {
        let is_present = world.etcd.is_present(&node.me);
        let mut steps = Vec::new();
        match node.life {
            // In turn, since the members are alike.
            Life::Unborn
                if node.me.lease == 0
                    || world.nodes[node.me.lease as usize - 1].life != Life::Unborn =>
            {
                steps.push(Step::Join)
            }
            Life::Unborn | Life::Dead => {}
            Life::Fenced if is_present => {}
            _ => {
                steps.extend((node.view != world.etcd).then_some(Step::Read));
                steps.extend(self.changes(world, node).into_iter().map(Step::Write));
                steps.extend(
                    node.working
                        .iter()
                        .filter(|(_, draining)| **draining)
                        .map(|(role, _)| Step::Drained(*role)),
                );
            }
        }
        let has_left = node.life == Life::Leaving && node.working.is_empty();
        let may_fail = node.is_active() && world.faults_left > 0;
        steps.extend(
            (is_present && (may_fail || has_left || !node.is_active())).then_some(Step::LeaseEnds),
        );
        if may_fail {
            steps.extend(
                [Life::Dead, Life::Fenced, Life::Leaving]
                    .into_iter()
                    .filter(|&life| life != node.life)
                    .map(Step::Fault),
            );
        }
        steps
    }

    /// Whether no step is left but a new fault.
    fn is_at_rest(&self, world: &World) -> bool {
        let calm = World { faults_left: 0, ..world.clone() };
        calm.nodes.iter().all(|node| self.steps(&calm, node).is_empty())
    }
}

/// What etcd's compares decide.
fn applies(change: &Change, seen: &State, etcd: &State) -> bool {
    let guard_holds = |guard: &Guard| match guard {
        Guard::Leads(who) => etcd.leads(who),
        Guard::Present(who) => etcd.is_present(who),
    };
    let unchanged = |edit: &Edit| match edit {
        Edit::Layout(_) => seen.layout == etcd.layout,
        Edit::Leader(_) => seen.leader == etcd.leader,
        Edit::Member(id, _) => seen.members.get(id) == etcd.members.get(id),
        Edit::Assignment(id, _) => seen.assignments.get(id) == etcd.assignments.get(id),
        Edit::Claim(role, _) => seen.claims.get(role) == etcd.claims.get(role),
        Edit::Skip(lease, _) => seen.skips.get(lease) == etcd.skips.get(lease),
    };
    change.guards.iter().all(guard_holds) && change.edits.iter().all(unchanged)
}

impl World {
    fn take(&mut self, index: usize, step: Step) {
        let (node, etcd) = (&mut self.nodes[index], &mut self.etcd);
        match step {
            Step::Join => {
                let report = Report { consumes: true, ..Report::default() };
                Arc::make_mut(etcd)
                    .members
                    .insert(node.me.id.clone(), Member { incarnation: node.me.clone(), report });
                (node.life, node.view) = (Life::Serving, Arc::clone(etcd));
            }
            Step::Read => node.view = Arc::clone(etcd),
            Step::Write(change) => {
                change.edits.into_iter().for_each(|edit| _ = Arc::make_mut(etcd).apply(edit));
                // A member waits for its own write to show before it plans again.
                node.view = Arc::clone(etcd);
            }
            Step::Drained(role) => {
                node.working.remove(&role);
                node.duties.ended(role, Mark::Clean);
                self.last_start.entry(role).and_modify(|(_, drained)| *drained = true);
            }
            Step::LeaseEnds => {
                let has_left = node.life == Life::Leaving && node.working.is_empty();
                self.faults_left -= u8::from(node.is_active() && !has_left);
                Arc::make_mut(etcd).members.remove(&node.me.id);
                Arc::make_mut(etcd).leader.take_if(|leader| *leader == node.me);
            }
            Step::Fault(life) => {
                (node.life, self.faults_left) = (life, self.faults_left - 1);
                if let Some(member) = Arc::make_mut(etcd).members.get_mut(&node.me.id) {
                    member.report.leaving |= life == Life::Leaving;
                }
            }
        }
        self.react(index);
    }

    /// What a member does at once on any change.
    fn react(&mut self, index: usize) {
        let node = &mut self.nodes[index];
        if node.is_active() && !node.view.is_present(&node.me) {
            node.life = Life::Fenced;
        }
        if !node.is_active() {
            std::mem::take(&mut node.working)
                .into_keys()
                .for_each(|role| node.duties.ended(role, Mark::Dirty));
        }
        if node.life == Life::Dead {
            (node.view, node.duties) = (Arc::default(), Duties::new(node.me.clone()));
        }
        for order in node.duties.reconcile(&node.view, node.life != Life::Serving) {
            match order {
                Order::Drain(role) => _ = node.working.insert(role, true),
                Order::Start { role, epoch, inherited } => {
                    let (last_epoch, drained) =
                        self.last_start.insert(role, (epoch, false)).unwrap_or((0, true));
                    self.epoch_fell |= epoch <= last_epoch;
                    self.false_clean |= !drained && inherited != Mark::Dirty;
                    node.working.insert(role, false);
                }
            }
        }
    }

    fn owners(&self, role: Role) -> usize {
        self.nodes.iter().filter(|node| node.working.contains_key(&role)).count()
    }
}

impl Model for Handover {
    type State = World;
    type Action = (usize, Step);

    fn init_states(&self) -> Vec<World> {
        let node = |n: usize| {
            let me = incarnation(&n.to_string(), n as i64);
            Node {
                duties: Duties::new(me.clone()),
                me,
                life: Life::Unborn,
                view: Arc::default(),
                working: BTreeMap::new(),
            }
        };
        vec![World {
            etcd: Arc::new(State { layout: Some(self.layout.clone()), ..State::default() }),
            nodes: (0..self.members).map(node).collect(),
            faults_left: self.faults,
            last_start: BTreeMap::new(),
            epoch_fell: false,
            false_clean: false,
        }]
    }

    fn actions(&self, world: &World, actions: &mut Vec<Self::Action>) {
        for (index, node) in world.nodes.iter().enumerate() {
            actions.extend(self.steps(world, node).into_iter().map(|step| (index, step)));
        }
    }

    fn next_state(&self, world: &World, (index, step): Self::Action) -> Option<World> {
        let mut next = world.clone();
        next.take(index, step);
        Some(next)
    }

    fn properties(&self) -> Vec<Property<Self>> {
        fn roles(model: &Handover) -> impl Iterator<Item = Role> {
            model.layout.shards().map(Role::Shard).chain([Role::Router])
        }
        vec![
            Property::always("never two owners", |model, world: &World| {
                roles(model).all(|role| world.owners(role) <= 1)
            }),
            Property::always("epochs only rise", |_, world: &World| !world.epoch_fell),
            Property::always("only a drain makes a role clean", |_, world: &World| {
                !world.false_clean
            }),
            // The search ends and epochs rule out cycles, so every run comes to rest.
            Property::always("every role ends with an owner", |model, world: &World| {
                roles(model).all(|role| world.owners(role) == 1)
                    || world.nodes.iter().all(|node| node.life != Life::Serving)
                    || !model.is_at_rest(world)
            }),
        ]
    }
}

fn explore(members: usize, shards: u32, faults: u8, fencing_clock: bool) -> impl Checker<Handover> {
    let model = Handover { members, layout: layout(shards), faults, fencing_clock };
    let checker = model
        .checker()
        .threads(2)
        .finish_when(stateright::HasDiscoveries::AnyFailures)
        .spawn_dfs()
        .join();
    println!(
        "{members} members, {shards} shards, {faults} faults: {} states",
        checker.unique_state_count()
    );
    checker
}

#[test]
fn the_handover_is_safe_and_live() {
    explore(2, 2, 1, true).assert_properties();
    explore(2, 1, 2, true).assert_properties();
}

#[test]
#[ignore = "slow"]
fn the_handover_is_safe_and_live_with_three_members() {
    explore(3, 1, 1, true).assert_properties();
}

#[test]
fn without_the_fencing_clock_the_model_finds_a_fault() {
    assert!(!explore(2, 1, 1, false).discoveries().is_empty());
}
