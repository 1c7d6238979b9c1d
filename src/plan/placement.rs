//! Places the shards while some member cannot reach a home, or has its handler in doubt.
//!
//! A shard then stays with its owner unless a move provably helps. `balance` cannot be corrected
//! afterwards to that end, since it would count each correction as a surplus to be moved.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use super::balance::Tie;
use super::*;
use crate::config::LeaderConsumes;
use crate::key::Shard;

/// Whether `balance` must give way to [`place`].
pub(super) fn is_needed(state: &State, layout: &Layout) -> bool {
    let disputed = reach::disputed(state);
    layout.homes.iter().any(|home| disputed.contains(home))
        || state.members.values().any(|member| member.report.handler_in_doubt)
}

/// Whether the handlers' trouble looks shared: several members besides `id` consume shards, and
/// all of those are in doubt.
pub fn all_other_owners_are_in_doubt(state: &State, id: &str) -> bool {
    let others = state.members.iter().filter(|(other, _)| *other != id).map(|(_, it)| &it.report);
    let owners = Vec::from_iter(others.filter(|report| !report.shards.is_empty()));
    owners.len() > 1 && owners.iter().all(|report| report.handler_in_doubt)
}

/// The shards that each member should have, given each shard's tie.
pub(super) fn place<'a>(
    state: &'a State,
    facts: &Facts<'_>,
    layout: &Layout,
    ties: &[Tie<'_>],
) -> BTreeMap<&'a str, Vec<Shard>> {
    let workers = Worker::all(state, facts, layout);
    let position = |id: &str| workers.iter().position(|worker| worker.id == id);
    let slot = |(shard, tie): (Shard, &Tie<'_>)| {
        let owner = if let Tie::Owned(id) = *tie { position(id) } else { None };
        let former = if let Tie::Former(id) = *tie { position(id) } else { None };
        Slot { home: layout.home_index(shard), owner, former, target: None }
    };
    let slots = layout.shards().zip(ties).map(slot).collect();
    let mut placement = Placement { loads: vec![0; workers.len()], workers: &workers, slots };
    placement.keep();
    placement.give_trials(|slot| slot.target.is_none());
    placement.place_the_rest();
    placement.even_out();
    placement.give_trials(|slot| slot.target.is_some());

    let mut targets = BTreeMap::<_, Vec<_>>::new();
    for (shard, slot) in layout.shards().zip(&placement.slots) {
        if let Some(target) = slot.target {
            targets.entry(workers[target].id).or_default().push(shard);
        }
    }
    targets
}

/// How a member stands with one home. The best comes first.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Access {
    /// Proved, or disputed by nobody.
    Reaches,
    Unknown,
    Unreachable,
}

struct Worker<'a> {
    id: &'a str,
    consumes: bool,
    in_doubt: bool,
    /// The leader under `leader_consumes: auto`, which takes only what no follower can.
    is_reserve: bool,
    /// By the home's index.
    access: Vec<Access>,
}

impl<'a> Worker<'a> {
    /// The members that may keep shards.
    fn all(state: &'a State, facts: &Facts<'_>, layout: &Layout) -> Vec<Self> {
        let disputed = reach::disputed(state);
        let leads_as = |id: &str, mode| id == facts.me.id && facts.leader_consumes == mode;
        let worker = |(id, MemberRecord { report, .. }): (&'a String, &MemberRecord)| {
            let access = layout.homes.iter().map(|home| match home {
                _ if report.reach.unreachable.contains(home) => Access::Unreachable,
                _ if report.reach.proved.contains(home) || !disputed.contains(home) => {
                    Access::Reaches
                }
                _ => Access::Unknown,
            });
            Self {
                id,
                consumes: report.consumes,
                in_doubt: report.handler_in_doubt,
                is_reserve: leads_as(id, LeaderConsumes::Auto),
                access: access.collect(),
            }
        };
        let members = state.members.iter();
        let able =
            members.filter(|(id, _)| state.may_own(id) && !leads_as(id, LeaderConsumes::Never));
        able.map(worker).collect()
    }

    /// Whether it takes an even share of the shards on `home`.
    fn shares_in(&self, home: usize) -> bool {
        self.consumes && !self.in_doubt && !self.is_reserve && self.access[home] == Access::Reaches
    }

    fn should_give(&self, taker: &Self, home: usize) -> bool {
        let (own, takers) = (self.access[home], taker.access[home]);
        (own == Access::Unreachable && takers == Access::Reaches)
            || (!self.consumes && !taker.in_doubt && takers != Access::Unreachable)
            || (self.is_reserve && taker.shares_in(home))
    }
}

/// One shard. Members are named by their position among the workers.
struct Slot {
    home: usize,
    owner: Option<usize>,
    former: Option<usize>,
    target: Option<usize>,
}

impl Slot {
    /// Whether a new target costs a handover that is not planned anyway.
    fn stays(&self) -> bool {
        self.owner.is_some() && self.owner == self.target
    }
}

struct Placement<'a> {
    workers: &'a [Worker<'a>],
    slots: Vec<Slot>,
    loads: Vec<usize>,
}

impl Placement<'_> {
    fn keep(&mut self) {
        for shard in 0..self.slots.len() {
            let Slot { home, owner: Some(owner), .. } = self.slots[shard] else { continue };
            let gives = |taker: usize| self.workers[owner].should_give(&self.workers[taker], home);
            if !self.best_taker(shard).is_some_and(gives) {
                self.assign(shard, owner);
            }
        }
    }

    fn place_the_rest(&mut self) {
        for shard in 0..self.slots.len() {
            if self.slots[shard].target.is_none()
                && let Some(taker) = self.best_taker(shard)
            {
                self.assign(shard, taker);
            }
        }
    }

    fn best_taker(&self, shard: usize) -> Option<usize> {
        let Slot { home, former, .. } = self.slots[shard];
        let takers = self.workers.iter().enumerate().filter(|(_, it)| it.consumes);
        let best = takers.min_by_key(|&(n, it)| {
            (it.access[home], it.in_doubt, it.is_reserve, self.loads[n], former != Some(n))
        });
        best.map(|(n, _)| n)
    }

    /// Each move narrows a gap of two or more, so this ends, and finds nothing in the next turn.
    fn even_out(&mut self) {
        loop {
            let mut takers = Vec::from_iter(0..self.workers.len());
            takers.sort_by_key(|&taker| self.loads[taker]);
            let next = takers.into_iter().find_map(|taker| {
                let shard = self.cheapest(|slot| {
                    self.workers[taker].shares_in(slot.home)
                        && slot.target.is_some_and(|it| self.loads[it] > self.loads[taker] + 1)
                });
                shard.map(|shard| (shard, taker))
            });
            let Some((shard, taker)) = next else { return };
            self.assign(shard, taker);
        }
    }

    /// Only a call can lift a doubt, so a member in doubt that has no shard is given one of those
    /// that `is_offered` picks.
    fn give_trials(&mut self, is_offered: impl Fn(&Slot) -> bool) {
        for (taker, worker) in self.workers.iter().enumerate() {
            if !worker.consumes || !worker.in_doubt || self.loads[taker] > 0 {
                continue;
            }
            let shard = self.cheapest(|slot| {
                is_offered(slot)
                    && worker.access[slot.home] == Access::Reaches
                    && self.can_spare(slot, worker)
            });
            shard.into_iter().for_each(|shard| self.assign(shard, taker));
        }
    }

    fn can_spare(&self, slot: &Slot, on_trial: &Worker<'_>) -> bool {
        match slot.target.map(|giver| (&self.workers[giver], self.loads[giver])) {
            None => !on_trial.is_reserve || !self.workers.iter().any(|it| it.shares_in(slot.home)),
            Some((giver, load)) if on_trial.is_reserve => load > 1 && !giver.consumes,
            Some((giver, load)) => load > 1 || (giver.is_reserve && !giver.in_doubt),
        }
    }

    /// Of the shards that `fits` picks, one that is moving anyway, or else one of the most loaded member.
    fn cheapest(&self, fits: impl Fn(&Slot) -> bool) -> Option<usize> {
        let fitting = self.slots.iter().enumerate().filter(|(_, slot)| fits(slot));
        let cost = |slot: &Slot| (slot.stays(), Reverse(slot.target.map(|it| self.loads[it])));
        fitting.min_by_key(|(_, slot)| cost(slot)).map(|(shard, _)| shard)
    }

    fn assign(&mut self, shard: usize, taker: usize) {
        if let Some(giver) = self.slots[shard].target.replace(taker) {
            self.loads[giver] -= 1;
        }
        self.loads[taker] += 1;
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::testing::{config, facts, incarnation, layout, led_by_a, nsqds, seeded, set_reach};

    /// `a` leads. The even shards live on the home `x`, and the odd ones on `y`.
    struct Cluster {
        state: State,
        mode: LeaderConsumes,
        /// How many turns of the leader each release takes, in rotation.
        delays: Vec<usize>,
    }

    impl Cluster {
        fn settled(ids: &[&str], shards: u32, mode: LeaderConsumes) -> Self {
            let layout = Layout { homes: Vec::from_iter(nsqds("xy")), ..layout(shards) };
            let mut state = State { layout: Some(layout), ..led_by_a(ids) };
            // So that `a` never steps down.
            state.members.values_mut().skip(1).for_each(|it| it.report.unfit = true);
            let mut cluster = Self { state, mode, delays: vec![1] };
            cluster.settle();
            cluster
        }

        fn of_three() -> Self {
            let mut cluster = Self::settled(&["a", "b", "c"], 6, LeaderConsumes::Auto);
            assert_eq!(cluster.settle(), "bbbccc");
            cluster
        }

        fn reach(&mut self, id: &str, unreachable: &str, proved: &str) -> &mut Self {
            set_reach(&mut self.state, id, unreachable, proved);
            self
        }

        fn handler(&mut self, id: &str, consumes: bool, in_doubt: bool) -> &mut Self {
            let report = &mut self.state.members.get_mut(id).unwrap().report;
            (report.consumes, report.handler_in_doubt) = (consumes, in_doubt);
            self
        }

        /// Runs every handover to its end, and returns the owner of each shard.
        fn settle(&mut self) -> String {
            let (me, config) = (incarnation("a", 1), config(1));
            let facts = Facts {
                leader_consumes: self.mode,
                has_stopped: &|_, _| true,
                ..facts(&me, &config)
            };
            for turn in 0..500 {
                let changes = next_changes(&self.state, &facts);
                let before = self.state.clone();
                changes
                    .iter()
                    .flat_map(|it| it.edits.clone())
                    .for_each(|it| _ = self.state.apply(it));
                let mut is_draining = false;
                for ((&role, claim), delay) in before.claims.iter().zip(self.delays.iter().cycle())
                {
                    if before.owner(role).is_some() && !before.is_in_force(role, claim) {
                        is_draining = true;
                        if turn % delay == 0 {
                            let tenure = Tenure::Released { mark: Mark::Clean };
                            self.state.claims.insert(role, Claim { tenure, ..claim.clone() });
                        }
                    }
                }
                if changes.is_empty() && !is_draining {
                    let owner =
                        |shard| before.owner(Role::Shard(shard)).map_or("-", |it| &it.holder.id);
                    return before.layout.as_ref().unwrap().shards().map(owner).collect();
                }
            }
            panic!("the shards never stop moving");
        }
    }

    #[test]
    fn shards_leave_a_member_that_is_cut_off_once_another_has_proof_and_return_afterwards() {
        let mut cluster = Cluster::of_three();
        assert_eq!(cluster.reach("b", "xy", "").settle(), "bbbccc");
        assert_eq!(cluster.reach("c", "", "xy").reach("a", "", "xy").settle(), "cccccc");
        assert_eq!(cluster.reach("b", "x", "").settle(), "cbcbcb");
        assert_eq!(cluster.reach("b", "", "").settle(), "cbcbcb");
    }

    #[test]
    fn a_home_that_dies_and_returns_moves_nothing_even_beside_a_member_that_is_cut_off() {
        let mut cluster = Cluster::of_three();
        assert_eq!(cluster.reach("b", "xy", "").reach("c", "", "xy").settle(), "cccccc");
        assert_eq!(cluster.reach("c", "xy", "").settle(), "cccccc");
        assert_eq!(cluster.reach("a", "xy", "").settle(), "cccccc");
        assert_eq!(cluster.reach("a", "", "").settle(), "cccccc");
        assert_eq!(cluster.reach("c", "", "").settle(), "cccccc");
    }

    #[test]
    fn the_leader_takes_what_no_follower_reaches_unless_it_never_consumes() {
        for (mode, owners) in [(LeaderConsumes::Auto, "abab"), (LeaderConsumes::Never, "bbbb")] {
            let mut cluster = Cluster::settled(&["a", "b"], 4, mode);
            assert_eq!(cluster.reach("b", "x", "").reach("a", "", "x").settle(), owners);
            assert_eq!(cluster.reach("b", "", "").settle(), "bbbb");
        }
    }

    #[test]
    fn shards_leave_a_broken_handler_only_for_one_that_is_not_in_doubt() {
        let mut cluster = Cluster::settled(&["a", "b", "c"], 6, LeaderConsumes::Never);
        assert_eq!(cluster.handler("b", true, true).settle(), "bbbccc");
        assert_eq!(cluster.handler("c", true, true).handler("b", false, true).settle(), "bbbccc");
        assert_eq!(cluster.handler("c", false, true).handler("b", true, true).settle(), "bbbccc");
        assert_eq!(cluster.handler("b", true, false).settle(), "bbbbbb");
    }

    #[test]
    fn a_member_in_doubt_gets_one_shard_on_trial_and_its_share_once_it_has_passed() {
        let mut cluster = Cluster::of_three();
        assert_eq!(cluster.handler("b", false, true).settle(), "cccccc");
        assert_eq!(cluster.handler("b", true, true).settle(), "bccccc");
        assert_eq!(cluster.handler("b", true, false).settle(), "bcccbb");
    }

    #[test]
    fn in_a_shared_outage_the_leader_tries_one_shard_and_keeps_it() {
        let mut cluster = Cluster::of_three();
        cluster.handler("a", true, true).handler("b", true, true).handler("c", true, true);
        assert_eq!(cluster.settle(), "bbbccc");
        assert_eq!(cluster.handler("b", false, true).settle(), "abbccc");
        assert_eq!(cluster.handler("a", false, true).handler("b", true, true).settle(), "abbccc");
        cluster.handler("a", true, false).handler("b", false, true).handler("c", false, true);
        assert_eq!(cluster.settle(), "aaaaaa");
    }

    #[test]
    fn the_shards_of_a_dead_or_leaving_member_go_to_those_in_doubt() {
        let mut cluster = Cluster::settled(&["a", "b", "c", "d"], 6, LeaderConsumes::Never);
        cluster.handler("d", true, true).handler("c", true, true);
        cluster.state.members.remove("b");
        assert_eq!(cluster.settle(), "cdccdd");
        cluster.state.members.get_mut("c").unwrap().report.leaving = true;
        assert_eq!(cluster.settle(), "dddddd");
    }

    proptest! {
        #![proptest_config(ProptestConfig { cases: 1000, ..seeded() })]

        #[test]
        fn handovers_end_and_leave_no_shard_stuck_that_a_sound_member_could_take(
            shards in 1..14u32,
            mode in prop::sample::select(vec![LeaderConsumes::Auto, LeaderConsumes::Always]),
            delays in prop::collection::vec(1..4usize, 1..5),
            reports in prop::collection::vec((0..4usize, 0..7usize, 0..5u8), 1..12),
        ) {
            const IDS: [&str; 4] = ["a", "b", "c", "d"];
            let reaches =
                [("", ""), ("", "xy"), ("", "x"), ("x", "y"), ("y", "x"), ("x", ""), ("xy", "")];
            let mut cluster = Cluster { delays, ..Cluster::settled(&IDS, shards, mode) };
            for (member, reach, handler) in reports {
                let (id, (unreachable, proved)) = (IDS[member], reaches[reach]);
                cluster.reach(id, unreachable, proved).handler(id, handler > 0, handler < 2);
                let owners = cluster.settle();
                let (members, layout) = (&cluster.state.members, cluster.state.layout.as_ref().unwrap());
                for (shard, owner) in layout.shards().zip(owners.chars()) {
                    let home = layout.home(shard);
                    let could_take = members.values().map(|it| &it.report).any(|it| {
                        it.consumes && !it.handler_in_doubt && it.reach.proved.contains(home)
                    });
                    let works = members.get(&owner.to_string()).is_some_and(|it| {
                        it.report.consumes && !it.report.reach.unreachable.contains(home)
                    });
                    prop_assert!(works || !could_take, "shard {shard} in {owners}");
                }
            }
        }
    }
}
