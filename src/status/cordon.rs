//! What would stop if a member were cordoned, for want of another to do it.

use crate::config::{Config, LeaderConsumes};
use crate::records::State;

pub fn warning(config: &Config, state: &State, id: &str) -> Option<String> {
    let working = Vec::from_iter(state.members.keys().filter(|it| state.may_own(it)));
    let others = Vec::from_iter(working.iter().copied().filter(|it| *it != id));
    let stops = |can: &dyn Fn(&[&String]) -> bool| can(&working) && !can(&others);
    if stops(&|members| !members.is_empty()) {
        Some(format!("Without {id} no member works, so the whole cluster stops."))
    } else if stops(&|members| members.iter().any(|it| state.is_candidate(it))) {
        Some(format!("Without {id} no member can lead, so routing and jobs stop."))
    } else if state.layout.is_none() {
        None
    } else if stops(&|members| members.iter().any(|it| state.members[*it].report.consumes)) {
        Some(format!("Without {id} no member has a handler that is ready, so handling stops."))
    } else if config.leader_consumes == LeaderConsumes::Never
        && stops(&|members| has_follower_that_consumes(state, members))
    {
        Some(format!(
            "Without {id} only the leader could consume, and leader_consumes is never, so handling stops."
        ))
    } else {
        None
    }
}

/// If the leader is not among them, it is enough that some outcome of the election leaves one.
fn has_follower_that_consumes(state: &State, members: &[&String]) -> bool {
    let stays = state.leader.as_ref().map(|it| &it.id).filter(|id| members.contains(id));
    let would_lead = |id: &String| stays.map_or_else(|| state.is_candidate(id), |it| it == id);
    let consumes = |id: &String| state.members[id].report.consumes;
    let mut leaders = members.iter().filter(|it| would_lead(it));
    leaders.any(|leader| members.iter().any(|it| it != leader && consumes(it)))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::records::Report;
    use crate::testing::{config, layout, led_by_a};

    /// For each member of a cluster that `a` leads, after `change` to the report of `b`.
    fn warnings(ids: &[&str], mode: LeaderConsumes, change: fn(&mut Report)) -> Vec<String> {
        let mut state = State { layout: Some(layout(2)), ..led_by_a(ids) };
        change(&mut state.members.get_mut("b").unwrap().report);
        let mut config = config(2);
        config.leader_consumes = mode;
        ids.iter().filter_map(|id| warning(&config, &state, id)).collect()
    }

    #[test]
    fn only_the_last_member_that_can_do_something_has_a_warning() {
        let of = |change| warnings(&["a", "b"], LeaderConsumes::Auto, change);
        assert_eq!(of(|_| {}), [""; 0]);
        assert_eq!(
            of(|b| b.leaving = true),
            ["Without a no member works, so the whole cluster stops."]
        );
        assert_eq!(
            of(|b| b.unfit = true),
            ["Without a no member can lead, so routing and jobs stop."]
        );
        assert_eq!(
            of(|b| b.consumes = false),
            ["Without a no member has a handler that is ready, so handling stops."]
        );
    }

    #[test]
    fn a_leader_that_never_consumes_cannot_take_the_shards_over() {
        let without = |ids, change| {
            let all = warnings(ids, LeaderConsumes::Never, change);
            assert!(all.iter().all(|it| it.contains("leader_consumes is never")), "{all:?}");
            String::from_iter(all.iter().map(|it| it.split(' ').nth(1).unwrap()))
        };
        assert_eq!(without(&["a", "b"], |_| {}), "ab");
        assert_eq!(without(&["a", "b", "c"], |_| {}), "");
        assert_eq!(without(&["a", "b", "c"], |b| b.consumes = false), "c");
    }
}
