//! What follows from the members' reports of which nsqds they can reach.

use std::collections::BTreeSet;

use super::*;
use crate::config::Nsqd;

/// The nsqds that some member cannot reach.
pub fn disputed(state: &State) -> BTreeSet<&Nsqd> {
    state.members.values().flat_map(|member| &member.report.reach.unreachable).collect()
}

/// The nsqds that a member cannot reach, though another provably can.
pub fn cut_off_from<'a>(state: &State, reach: &'a Reach) -> Vec<&'a Nsqd> {
    let is_proved = |nsqd| state.members.values().any(|it| it.report.reach.proved.contains(nsqd));
    reach.unreachable.iter().filter(|&nsqd| is_proved(nsqd)).collect()
}

/// Whether the member `id` is cut off from an nsqd that `role` needs.
pub fn is_cut_off(state: &State, id: &str, role: Role) -> bool {
    let is_needed = |nsqd: &Nsqd| match role {
        Role::Shard(shard) => state.layout.as_ref().is_some_and(|it| it.home(shard) == nsqd),
        Role::Router => true,
        Role::Leadership => false,
    };
    let member = state.members.get(id);
    member.is_some_and(|it| cut_off_from(state, &it.report.reach).into_iter().any(is_needed))
}

/// Whether `id` provably reaches an nsqd that `other` cannot, and misses none that `other` may
/// reach. It then misses strictly fewer, so no chain of such members leads back to its start.
pub(super) fn reaches_more(state: &State, id: &str, other: &str) -> bool {
    let reach = |id| state.members.get(id).map(|member| &member.report.reach);
    reach(id).zip(reach(other)).is_some_and(|(own, other)| {
        !own.proved.is_disjoint(&other.unreachable) && own.unreachable.is_subset(&other.unreachable)
    })
}

/// Whether some candidate for leader reaches more than `id`.
pub(super) fn is_outdone(state: &State, id: &str) -> bool {
    state.members.keys().any(|other| reaches_more(state, other, id) && state.is_candidate(other))
}

/// The nsqds that the member `id` should be watching.
///
/// A member goes on watching a source from which it is cut off. Otherwise it would seem to reach
/// more than a leader that is cut off from another, and the two would take turns to lead.
pub fn to_watch(state: &State, id: &str) -> BTreeSet<Nsqd> {
    let reach = |id: &str| state.members.get(id).map(|member| &member.report.reach);
    let for_routing = match &state.leader {
        Some(leader) if leader.id == id && state.is_needed(Role::Router) => {
            state.sources.values().map(|source| source.nsqd.clone()).collect()
        }
        Some(leader) if leader.id == id => BTreeSet::new(),
        Some(leader) => reach(&leader.id).map(|it| it.unreachable.clone()).unwrap_or_default(),
        // The election needs the evidence on which the last leader stepped down.
        None => reach(id).map(|it| &it.unreachable | &it.proved).unwrap_or_default(),
    };
    let homes = state.layout.iter().flat_map(|layout| &layout.homes);
    let cut_off = reach(id).into_iter().flat_map(|own| cut_off_from(state, own));
    homes.chain(cut_off).cloned().chain(for_routing).collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::{layout, led_by_a, nsqds, set_reach};

    #[test]
    fn reaching_more_takes_proof_and_no_loss() {
        let mut state = led_by_a(&["a", "b"]);
        set_reach(&mut state, "a", "xy", "");
        for (unreachable, proved, is_more) in
            [("", "", false), ("xy", "", false), ("z", "xy", false), ("y", "x", true)]
        {
            set_reach(&mut state, "b", unreachable, proved);
            assert_eq!(reaches_more(&state, "b", "a"), is_more, "{unreachable} {proved}");
            assert!(!reaches_more(&state, "a", "b"));
        }
    }

    #[test]
    fn a_source_is_watched_by_the_leader_and_by_others_while_it_is_in_dispute() {
        let mut state = State { layout: Some(layout(1)), ..led_by_a(&["a", "b"]) };
        let homes = BTreeSet::from_iter(layout(1).homes);
        for nsqd in nsqds("xy") {
            let (topic, channel) = Default::default();
            let source = SourceRecord {
                nsqd: nsqd.clone(),
                topic,
                channel,
                mark: Mark::Clean,
                overtaken: false,
            };
            state.sources.insert(nsqd.to_string(), source.into());
        }
        let sources = |state: &State| ["a", "b"].map(|id| &to_watch(state, id) - &homes);
        assert_eq!(to_watch(&state, "b"), homes);
        assert_eq!(sources(&state), ["xy", ""].map(nsqds));
        set_reach(&mut state, "a", "x", "");
        assert_eq!(sources(&state), ["xy", "x"].map(nsqds));
        set_reach(&mut state, "b", "", "x");
        state.leader = None;
        assert_eq!(sources(&state), ["x", "x"].map(nsqds));
        state.leader = Some(state.members["b"].incarnation.clone());
        assert_eq!(sources(&state), ["x", "xy"].map(nsqds));
        set_reach(&mut state, "b", "", "");
        assert_eq!(sources(&state), ["", "xy"].map(nsqds));
    }
}
