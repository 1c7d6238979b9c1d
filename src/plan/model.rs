//! Model-checks the handover and the reshard, driving the real planner and the real [`Duties`].
//!
//! Each member acts on a view that may be stale for any length of time. Between any two steps a
//! member may crash, be fenced, lose its lease without knowing, or start to leave. The one thing
//! assumed is the fencing clock: `has_stopped` is true only of a member that has stopped.

use std::collections::BTreeMap;
use std::sync::Arc;

use stateright::{Checker, Model, Property};

use super::*;
use crate::config::Config;
use crate::testing::{config, facts, incarnation, layout};

struct Handover {
    members: usize,
    config: Config,
    /// A layout to change to, at any moment.
    target: Option<Layout>,
    faults: u8,
    /// Off to show that the check can fail: a missing member key then counts as proof of a stop.
    fencing_clock: bool,
    /// Also turned off to show that the check can fail: the shards are then read while roles are
    /// still held.
    awaits_releases: bool,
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
    /// The generation under which a message was routed that no owner has finished.
    unfinished: Option<u64>,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
struct Node {
    me: Incarnation,
    life: Life,
    view: Arc<State>,
    duties: Duties,
    /// The roles at work, whether each is draining, and the generation that it started under.
    working: BTreeMap<Role, (bool, u64)>,
    /// What this member last found on the nsqds, and for which step.
    observation: Option<(Arc<Reshard>, Observation)>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
enum Life {
    Unborn,
    Serving,
    Leaving,
    /// The member has stopped all work, and releases its claims once its member key is gone.
    Fenced,
    Dead,
}

#[derive(Clone, Debug, PartialEq)]
enum Act {
    Join,
    Read,
    Write(Change),
    Drained(Role),
    LeaseEnds,
    Fault(Life),
    Route(u64),
    Finish,
    Find(Observation),
}

impl Node {
    fn is_active(&self) -> bool {
        matches!(self.life, Life::Serving | Life::Leaving)
    }
}

impl Handover {
    fn changes(&self, world: &World, node: &Node) -> Vec<Change> {
        let has_stopped = |who: &Incarnation, _| {
            !self.fencing_clock || !world.nodes[who.lease.0 as usize].is_active()
        };
        let leaving = node.life == Life::Leaving;
        let facts = Facts { leaving, has_stopped: &has_stopped, ..facts(&node.me, &self.config) };
        let planned = if node.is_active() { next_changes(&node.view, &facts) } else { Vec::new() };
        let mut changes = [node.duties.releases(&node.view), planned].concat();
        changes.extend(
            node.observation.as_ref().and_then(|(of, it)| of.advance(&node.view, &node.me, it)),
        );
        changes.retain(|change| applies(change, &node.view, &world.etcd));
        changes
    }

    fn acts(&self, world: &World, node: &Node) -> Vec<Act> {
        let is_present = world.etcd.is_present(&node.me);
        let mut acts = Vec::new();
        match node.life {
            // Members join in the order of their numbers, since they are interchangeable.
            Life::Unborn
                if node.me.lease.0 == 0
                    || world.nodes[node.me.lease.0 as usize - 1].life != Life::Unborn =>
            {
                acts.push(Act::Join)
            }
            Life::Unborn | Life::Dead => {}
            Life::Fenced if is_present => {}
            _ => {
                acts.extend((node.view != world.etcd).then_some(Act::Read));
                acts.extend(self.changes(world, node).into_iter().map(Act::Write));
                acts.extend(
                    node.working
                        .iter()
                        .filter(|(_, (draining, _))| *draining)
                        .map(|(role, _)| Act::Drained(*role)),
                );
                acts.extend(self.target.iter().flat_map(|_| self.reshard_acts(world, node)));
            }
        }
        let has_left = node.life == Life::Leaving && node.working.is_empty();
        let may_fail = node.is_active() && world.faults_left > 0;
        acts.extend(
            (is_present && (may_fail || has_left || !node.is_active())).then_some(Act::LeaseEnds),
        );
        if may_fail {
            acts.extend(
                [Life::Dead, Life::Fenced, Life::Leaving]
                    .into_iter()
                    .filter(|&life| life != node.life)
                    .map(Act::Fault),
            );
        }
        acts
    }

    /// One message stands for all: it may be routed at any time, and finished by any owner.
    fn reshard_acts(&self, world: &World, node: &Node) -> Vec<Act> {
        let mut acts = Vec::new();
        for (role, &(_, generation)) in &node.working {
            match (role, world.unfinished) {
                (Role::Router, None) if world.etcd.reshard_step().is_some() => {
                    acts.push(Act::Route(generation))
                }
                (Role::Shard(_), Some(of)) if of == generation => acts.push(Act::Finish),
                _ => {}
            }
        }
        let Some(reshard) = &node.view.reshard else {
            let (from, to) = (Layout::of_file(&self.config).unwrap(), self.target.clone().unwrap());
            let (abandoned, detail, step) = (Vec::new(), String::new(), Step::Settling);
            let reshard =
                Reshard { requested_ms: 0, from, to, abandoned, timeout_ms: 0, step, detail };
            let request =
                reshard.request(&world.etcd).ok().filter(|_| world.etcd.reshard.is_none());
            return acts.into_iter().chain(request.map(Act::Write)).collect();
        };
        if !node.is_active() || !node.view.leads(&node.me) || node.observation.is_some() {
            return acts;
        }
        let can_read = !self.awaits_releases || reshard.awaited(&node.view).is_none();
        let observation = match (reshard.step, world.unfinished) {
            (Step::Done | Step::Failed, _) => return acts,
            (Step::Cleaning, _) => Some(Observation::Cleaned(String::new())),
            (Step::Settling, _) | (_, None) => Some(Observation::Ready),
            (Step::Draining, Some(_)) => None,
            (Step::Moving, _) => Some(Observation::Moved),
            (Step::Releasing, Some(_)) => Some(Observation::NotEmpty),
        };
        let timeout = (world.faults_left > 0 && reshard.step != Step::Cleaning)
            .then(|| Observation::GaveUp(String::new()));
        acts.into_iter()
            .chain(observation.filter(|_| can_read).into_iter().chain(timeout).map(Act::Find))
            .collect()
    }

    /// Whether no step is left but a new fault or a new message.
    fn is_at_rest(&self, world: &World) -> bool {
        let calm = World { faults_left: 0, ..world.clone() };
        calm.nodes
            .iter()
            .all(|node| self.acts(&calm, node).iter().all(|act| matches!(act, Act::Route(_))))
    }
}

/// Whether etcd would accept a change that was planned from `seen`.
fn applies(change: &Change, seen: &State, etcd: &State) -> bool {
    let guard_holds = |guard: &Guard| match guard {
        Guard::Leads(who) => etcd.leads(who),
        Guard::Present(who) => etcd.is_present(who),
        other => unreachable!("the model never uses {other:?}"),
    };
    let unchanged = |edit: &Edit| match edit {
        Edit::Layout(_) => seen.layout == etcd.layout,
        Edit::Leader(_) => seen.leader == etcd.leader,
        Edit::Member(id, _) => seen.members.get(id) == etcd.members.get(id),
        Edit::Assignment(id, _) => seen.assignments.get(id) == etcd.assignments.get(id),
        Edit::Claim(role, _) => seen.claims.get(role) == etcd.claims.get(role),
        Edit::Primary(_) => seen.primary == etcd.primary,
        Edit::Reshard(_) => seen.reshard == etcd.reshard,
        other => unreachable!("the model never writes {other:?}"),
    };
    change.guards.iter().all(guard_holds) && change.edits.iter().all(unchanged)
}

impl World {
    fn take(&mut self, index: usize, act: Act) {
        let (node, etcd) = (&mut self.nodes[index], &mut self.etcd);
        match act {
            Act::Route(generation) => self.unfinished = Some(generation),
            Act::Finish => self.unfinished = None,
            Act::Find(observation) => {
                self.faults_left -= u8::from(matches!(observation, Observation::GaveUp(_)));
                node.observation = node.view.reshard.clone().zip(Some(observation));
            }
            Act::Join => {
                let report = Report { consumes: true, ..Report::default() };
                Arc::make_mut(etcd).members.insert(
                    node.me.id.clone(),
                    MemberRecord { incarnation: node.me.clone(), report },
                );
                (node.life, node.view) = (Life::Serving, Arc::clone(etcd));
            }
            Act::Read => node.view = Arc::clone(etcd),
            Act::Write(change) => {
                change.edits.into_iter().for_each(|edit| _ = Arc::make_mut(etcd).apply(edit));
                // A member waits for its own write to show before it plans again.
                node.view = Arc::clone(etcd);
            }
            Act::Drained(role) => {
                node.working.remove(&role);
                node.duties.ended(role, Mark::Clean);
                self.last_start.entry(role).and_modify(|(_, drained)| *drained = true);
            }
            Act::LeaseEnds => {
                let has_left = node.life == Life::Leaving && node.working.is_empty();
                self.faults_left -= u8::from(node.is_active() && !has_left);
                Arc::make_mut(etcd).members.remove(&node.me.id);
                Arc::make_mut(etcd).leader.take_if(|leader| *leader == node.me);
            }
            Act::Fault(life) => {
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
        let is_current =
            |of: &Arc<Reshard>| node.view.reshard.as_ref() == Some(of) && node.view.leads(&node.me);
        if !node.is_active() || !node.observation.as_ref().is_some_and(|(of, _)| is_current(of)) {
            node.observation = None;
        }
        let generation = node.view.layout.as_ref().map_or(0, |layout| layout.generation);
        for command in node.duties.reconcile(&node.view, node.life != Life::Serving) {
            match command {
                RoleCommand::Drain(role) => node.working.get_mut(&role).unwrap().0 = true,
                RoleCommand::Start { role, epoch, inherited } => {
                    let (last_epoch, drained) =
                        self.last_start.insert(role, (epoch, false)).unwrap_or((Epoch::NONE, true));
                    self.epoch_fell |= epoch <= last_epoch;
                    self.false_clean |= !drained && inherited != Mark::Dirty;
                    node.working.insert(
                        role,
                        (false, if role == Role::Leadership { 0 } else { generation }),
                    );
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
    type Action = (usize, Act);

    fn init_states(&self) -> Vec<World> {
        let node = |n: usize| {
            let me = incarnation(&n.to_string(), n as i64);
            Node {
                duties: Duties::new(me.clone()),
                me,
                life: Life::Unborn,
                view: Arc::default(),
                working: BTreeMap::new(),
                observation: None,
            }
        };
        vec![World {
            etcd: Arc::new(State { layout: Layout::of_file(&self.config), ..State::default() }),
            nodes: (0..self.members).map(node).collect(),
            faults_left: self.faults,
            last_start: BTreeMap::new(),
            epoch_fell: false,
            false_clean: false,
            unfinished: None,
        }]
    }

    fn actions(&self, world: &World, actions: &mut Vec<Self::Action>) {
        for (index, node) in world.nodes.iter().enumerate() {
            actions.extend(self.acts(world, node).into_iter().map(|act| (index, act)));
        }
    }

    fn next_state(&self, world: &World, (index, act): Self::Action) -> Option<World> {
        let mut next = world.clone();
        next.take(index, act);
        Some(next)
    }

    fn properties(&self) -> Vec<Property<Self>> {
        fn roles(world: &World) -> impl Iterator<Item = Role> {
            let shards = world.etcd.layout.as_ref().unwrap().shards();
            shards.map(Role::Shard).chain([Role::Router, Role::Leadership])
        }
        vec![
            Property::always("never two owners", |_, world: &World| {
                roles(world).all(|role| world.owners(role) <= 1)
            }),
            Property::always("nothing of an old layout outlives the switch", |_, world: &World| {
                let at_work = world.nodes.iter().flat_map(|node| &node.working);
                let at_work =
                    at_work.filter(|(role, _)| **role != Role::Leadership).map(|(_, it)| it.1);
                at_work
                    .chain(world.unfinished)
                    .all(|it| it == world.etcd.layout.as_ref().unwrap().generation)
            }),
            Property::always("epochs only rise", |_, world: &World| !world.epoch_fell),
            Property::always("only a drain makes a role clean", |_, world: &World| {
                !world.false_clean
            }),
            // Only messages can go round in a cycle. So every run in which they stop comes to rest.
            Property::always(
                "a reshard ends, and every role with an owner",
                |model, world: &World| {
                    (world.etcd.reshard_step().is_none()
                        && roles(world).all(|role| world.owners(role) == 1))
                        || world.nodes.iter().all(|node| node.life != Life::Serving)
                        || !model.is_at_rest(world)
                },
            ),
        ]
    }
}

impl Handover {
    fn new(members: usize, shards: u32, faults: u8) -> Self {
        let config = config(shards);
        Self { members, config, target: None, faults, fencing_clock: true, awaits_releases: true }
    }

    fn to(self, shards: u32) -> Self {
        Self { target: Some(Layout { generation: 2, ..layout(shards) }), ..self }
    }

    fn explore(self) -> impl Checker<Self> {
        let Self { members, faults, .. } = self;
        let shards = [Layout::of_file(&self.config), self.target.clone()]
            .map(|it| it.map(|it| it.shard_count));
        let checker =
            self.checker().threads(2).finish_when(stateright::HasDiscoveries::AnyFailures);
        let checker = checker.spawn_dfs().join();
        let states = checker.unique_state_count();
        println!("{members} members, shards {shards:?}, {faults} faults: {states} states");
        checker
    }
}

#[test]
fn the_handover_is_safe_and_live() {
    Handover::new(2, 1, 1).explore().assert_properties();
}

#[test]
fn the_reshard_is_safe_and_live() {
    Handover::new(1, 2, 1).to(1).explore().assert_properties();
    Handover::new(2, 1, 0).to(2).explore().assert_properties();
}

#[test]
#[ignore = "slow"]
fn larger_handovers_are_safe_and_live() {
    Handover::new(2, 2, 1).explore().assert_properties();
    Handover::new(2, 1, 2).explore().assert_properties();
    Handover::new(3, 1, 1).explore().assert_properties();
}

#[test]
#[ignore = "slow"]
fn a_reshard_survives_a_fault_of_either_member() {
    Handover::new(2, 1, 1).to(1).explore().assert_properties();
}

#[test]
fn without_either_safeguard_the_model_finds_a_fault() {
    let unfenced = Handover { fencing_clock: false, ..Handover::new(2, 1, 1) };
    let hasty = Handover { awaits_releases: false, ..Handover::new(1, 1, 0).to(2) };
    assert!([unfenced, hasty].into_iter().all(|model| !model.explore().discoveries().is_empty()));
}
