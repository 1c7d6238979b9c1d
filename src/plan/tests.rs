use proptest::prelude::*;

use super::balance::{Tie, balance};
use super::*;
use crate::config::LeaderConsumes;
use crate::key::Shard;
use crate::testing::{config, facts, incarnation, led_by_a, seeded};

const NAMES: [&str; 8] = ["a", "b", "c", "d", "e", "f", "g", "h"];

fn ties_of<'a>(
    shards: usize,
    targets: &std::collections::BTreeMap<&'a str, Vec<Shard>>,
) -> Vec<Tie<'a>> {
    let owner =
        |shard| targets.iter().find(|(_, own)| own.contains(&shard)).map(|(id, _)| Tie::Owned(id));
    Shard::all(shards as u32).map(|shard| owner(shard).unwrap()).collect()
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn a_plan_is_complete_even_minimal_and_stable(
        workers in 1..=8usize,
        drawn in prop::collection::vec((0..3u8, 0..8usize), 1..70),
    ) {
        let tie = |&(kind, n): &(u8, usize)| [Tie::Owned(NAMES[n]), Tie::Former(NAMES[n]), Tie::Free][kind as usize];
        let (ties, workers) = (Vec::from_iter(drawn.iter().map(tie)), &NAMES[..workers]);
        let targets = balance(workers, &ties);

        let mut all: Vec<_> = targets.values().flatten().copied().collect();
        all.sort_unstable();
        prop_assert!(all.into_iter().eq(Shard::all(ties.len() as u32)));
        let (base, odd) = (ties.len() / workers.len(), ties.len() % workers.len());
        prop_assert!(targets.values().all(|own| (base..=base + 1).contains(&own.len())));

        let after = ties_of(ties.len(), &targets);
        let had = || workers.iter().map(|id| ties.iter().filter(|tie| **tie == Tie::Owned(id)).count());
        let most_that_can_stay = had().map(|n| n.min(base)).sum::<usize>() + had().filter(|&n| n > base).count().min(odd);
        prop_assert_eq!(std::iter::zip(&ties, &after).filter(|(old, new)| old == new).count(), most_that_can_stay);
        prop_assert_eq!(balance(workers, &after), targets);
    }
}

#[test]
fn a_restarted_member_is_offered_its_former_shards() {
    let ties = [Tie::Former("b"), Tie::Former("a"), Tie::Former("b"), Tie::Free];
    let shares = [("a", [1, 3]), ("b", [0, 2])].map(|(id, own)| (id, own.map(Shard).to_vec()));
    assert_eq!(balance(&["a", "b"], &ties), shares.into());
}

/// Lets `a` lead a fresh cluster of `members` until it has nothing left to write.
fn converge(
    shards: u32,
    members: usize,
    leader_consumes: LeaderConsumes,
) -> (Vec<usize>, Vec<Change>) {
    let (mut state, me, config) =
        (led_by_a(&NAMES[..members]), incarnation("a", 1), config(shards));
    let facts = Facts { leader_consumes, ..facts(&me, &config) };
    let mut written = Vec::new();
    while let changes @ [_, ..] = next_changes(&state, &facts).as_slice() {
        changes
            .iter()
            .flat_map(|change| change.edits.clone())
            .for_each(|edit| _ = state.apply(edit));
        written.extend_from_slice(changes);
    }
    (state.assignments.values().map(|assignment| assignment.shards.len()).collect(), written)
}

#[test]
fn each_mode_gives_the_leader_its_share() {
    use LeaderConsumes::*;
    for (mode, alone, of_three) in
        [(Auto, 6, [0, 3, 3]), (Always, 6, [2, 2, 2]), (Never, 0, [0, 3, 3])]
    {
        assert_eq!(converge(6, 1, mode).0, [alone]);
        assert_eq!(converge(6, 3, mode).0, of_three);
    }
    assert_eq!(converge(2, 5, Auto).0, [0, 1, 1, 0, 0]);
}

#[test]
fn no_change_outgrows_an_etcd_transaction() {
    let (shares, written) = converge(1024, 1, LeaderConsumes::Auto);
    assert_eq!(shares, [1024]);
    assert!(written.iter().all(|change| change.guards.len() + change.edits.len() <= 128));
}
