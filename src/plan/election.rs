//! Who may campaign, and when a leader steps down.

use std::cmp::Reverse;
use std::time::Duration;

use super::reach::{is_outdone, reaches_more};
use super::*;

/// Where members have ranks, the one that reaches more may have none, and the old leader then wins
/// again. So it leads for this long before it steps down for another try.
const RANKED_TERM: Duration = Duration::from_secs(60);

/// The last leadership's epoch, if there is no leader and the last has been demoted for certain.
pub fn vacancy(state: &State, facts: &Facts<'_>) -> Option<Epoch> {
    let is_vacant = state.leader.is_none() && facts.left(state, Role::Leadership).is_some();
    is_vacant.then(|| state.leadership_epoch())
}

pub(super) fn campaign(state: &State, facts: &Facts<'_>) -> Option<Change> {
    let (me, after) = (facts.me, vacancy(state, facts)?);
    if facts.leaving || !state.is_present(me) || !eligible(state, facts, after).contains(&&*me.id) {
        return None;
    }
    let claim = facts.grant(state, Role::Leadership, me)?;
    Some(Change {
        guards: vec![Guard::Present(me.clone())],
        edits: vec![Edit::Leader(Some(me.clone())), Edit::Claim(Role::Leadership, Some(claim))],
    })
}

/// The members that may campaign now. The first to write wins.
fn eligible<'a>(state: &'a State, facts: &Facts<'_>, after: Epoch) -> Vec<&'a str> {
    let settings = &facts.config.leadership;
    let mut candidates: Vec<_> = state.members.keys().map(String::as_str).collect();
    candidates.retain(|id| state.is_candidate(id));
    let previous = state.claims.get(&Role::Leadership).map(|claim| claim.holder.id.as_str());

    let transfer = state.controls.transfer.as_ref().filter(|it| it.after == after);
    let preference = |id: &str| {
        // The leader that was asked to go comes back only if no other can lead.
        let is_wanted = transfer.is_none() || Some(id) != previous;
        (
            is_wanted,
            !is_outdone(state, id),
            previous.is_some_and(|previous| reaches_more(state, id, previous)),
        )
    };

    if let Some(transfer) = transfer {
        if let Some(&target) = candidates.iter().find(|&&id| transfer.to.as_deref() == Some(id)) {
            return vec![target];
        }
    } else if facts.vacant_for < settings.grace
        && facts.left(state, Role::Leadership) == Some(Mark::Dirty)
    {
        candidates.retain(|&id| Some(id) == previous);
        return candidates;
    }
    if settings.rank.is_empty() {
        let best = candidates.iter().map(|id| preference(id)).max();
        candidates.retain(|id| Some(preference(id)) == best);
        return candidates;
    }

    let bid = |id: &str| state.members[id].report.bid.filter(|bid| bid.after == after);
    if facts.vacant_for < settings.rank_timeout && candidates.iter().any(|id| bid(id).is_none()) {
        return Vec::new();
    }
    let ranked =
        candidates.into_iter().filter_map(|id| Some((preference(id), bid(id)?.rank?, Reverse(id))));
    ranked.max().map(|(.., Reverse(id))| id).into_iter().collect()
}

pub(super) fn step_down(state: &State, facts: &Facts<'_>) -> Option<Change> {
    let transfer = state.controls.transfer.as_ref();
    let must = facts.leaving
        || !state.is_candidate(&facts.me.id)
        || transfer.is_some_and(|transfer| transfer.after == state.leadership_epoch())
        || should_make_way(state, facts);
    must.then(|| Change::by_leader(facts.me, [Edit::Leader(None), Edit::Primary(None)]))
}

fn should_make_way(state: &State, facts: &Facts<'_>) -> bool {
    (facts.config.leadership.rank.is_empty() || facts.led_for >= RANKED_TERM)
        && is_outdone(state, &facts.me.id)
}

/// Tells followers and applications that the leader's promotion has succeeded.
pub(super) fn announce(state: &State, facts: &Facts<'_>) -> Option<Change> {
    let epoch = facts.promoted.filter(|&epoch| epoch == state.leadership_epoch())?;
    let (me, address) = (facts.me, facts.config.leadership.advertise.clone());
    let primary = Some(Primary { id: me.id.clone(), address, epoch, lease: me.lease });
    (state.primary != primary).then(|| Change::by_leader(me, [Edit::Primary(primary)]))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::config::Config;
    use crate::testing::{config, facts, incarnation, led_by_a, set_reach};

    const IDS: [&str; 3] = ["a", "b", "c"];

    /// `a` has led, and left its leadership like this.
    fn vacated(mark: Mark) -> State {
        let mut state = led_by_a(&IDS);
        state.leader = None;
        state.claims.get_mut(&Role::Leadership).unwrap().tenure = Tenure::Released { mark };
        state
    }

    fn report<'a>(state: &'a mut State, id: &str) -> &'a mut Report {
        &mut state.members.get_mut(id).unwrap().report
    }

    /// Who campaigns after a vacancy of `seconds`.
    fn candidates(state: &State, settings: &str, seconds: u64) -> String {
        let yaml = format!("cluster: c\netcd: {{endpoints: ['e:1']}}\nleadership: {{{settings}}}");
        let (config, vacant_for) =
            (Config::parse("test", &yaml, []).unwrap(), Duration::from_secs(seconds));
        let campaigns = |id: &&str| {
            campaign(state, &Facts { vacant_for, ..facts(&incarnation(id, 1), &config) }).is_some()
        };
        IDS.into_iter().filter(campaigns).collect()
    }

    #[test]
    fn nobody_campaigns_before_the_last_leader_is_demoted() {
        let mut state = led_by_a(&IDS);
        state.leader = None;
        assert_eq!(candidates(&state, "", 60), "");
        assert_eq!(candidates(&vacated(Mark::Clean), "", 0), "abc");
    }

    #[test]
    fn the_highest_fit_member_wins_and_a_silent_one_delays_that_for_a_while() {
        let (mut state, ranked) = (vacated(Mark::Clean), "rank: [x]");
        let after = state.leadership_epoch();
        report(&mut state, "a").bid = Some(Bid { after: Epoch(after.0 - 1), rank: Some(99) });
        report(&mut state, "b").bid = Some(Bid { after, rank: Some(5) });
        report(&mut state, "c").bid = Some(Bid { after, rank: Some(7) });
        assert_eq!([1, 2].map(|seconds| candidates(&state, ranked, seconds)), ["", "c"]);
        report(&mut state, "a").bid = Some(Bid { after, rank: None });
        report(&mut state, "c").unfit = true;
        assert_eq!(candidates(&state, ranked, 0), "b");
    }

    #[test]
    fn a_leader_steps_down_only_for_a_candidate_that_provably_reaches_more() {
        let (mut state, me, config) = (led_by_a(&IDS), incarnation("a", 1), config(1));
        let steps_down = |state: &State| step_down(state, &facts(&me, &config)).is_some();
        set_reach(&mut state, "a", "x", "y");
        set_reach(&mut state, "b", "y", "x");
        assert!(!steps_down(&state));
        set_reach(&mut state, "c", "", "x");
        assert!(steps_down(&state));
        report(&mut state, "c").unfit = true;
        assert!(!steps_down(&state));
    }

    #[test]
    fn the_member_that_reaches_more_is_elected_unless_it_has_no_rank() {
        let mut state = vacated(Mark::Clean);
        let after = state.leadership_epoch();
        set_reach(&mut state, "a", "x", "");
        assert_eq!(candidates(&state, "", 0), "abc");
        set_reach(&mut state, "c", "", "x");
        assert_eq!(candidates(&state, "", 0), "c");
        report(&mut state, "a").bid = Some(Bid { after, rank: Some(9) });
        assert_eq!(candidates(&state, "rank: [x]", 2), "a");
        report(&mut state, "c").bid = Some(Bid { after, rank: Some(1) });
        assert_eq!(candidates(&state, "rank: [x]", 2), "c");
    }

    #[test]
    fn grace_is_for_a_leader_that_lost_its_lease() {
        assert_eq!(
            [4, 5].map(|at| candidates(&vacated(Mark::Dirty), "grace: 5s", at)),
            ["a", "abc"]
        );
        assert_eq!(candidates(&vacated(Mark::Clean), "grace: 5s", 0), "abc");
    }

    #[test]
    fn a_transfer_goes_to_its_target_or_to_any_other() {
        let mut state = vacated(Mark::Clean);
        let after = state.leadership_epoch();
        state.controls.transfer = Some(Transfer { after, to: Some("c".to_owned()) });
        assert_eq!(candidates(&state, "rank: [x]", 0), "c");
        state.controls.cordoned.insert("c".to_owned());
        assert_eq!(candidates(&state, "", 0), "b");
    }

    #[test]
    fn a_transfer_falls_back_on_the_old_leader_only_if_no_other_has_a_rank() {
        let mut state = vacated(Mark::Clean);
        let after = state.leadership_epoch();
        state.controls.transfer = Some(Transfer { after, to: None });
        report(&mut state, "a").bid = Some(Bid { after, rank: Some(9) });
        assert_eq!(candidates(&state, "rank: [x]", 2), "a");
        report(&mut state, "b").bid = Some(Bid { after, rank: Some(1) });
        assert_eq!(candidates(&state, "rank: [x]", 2), "b");
    }
}
