//! Keeps out the versions that cannot read packs, for as long as the shards are or may become packed.

use super::*;

pub(super) fn stored(state: &State) -> Option<&Requirement> {
    state.requirements.get(&Capability::packs())?.get(&Role::Router)
}

pub(super) fn edit(requirement: Option<Requirement>) -> Edit {
    Edit::Requirement(Capability::packs(), Role::Router, requirement)
}

/// To be stored in one change with a layout, or with the reshard that leads to it.
pub(super) fn lock_out_for(layout: &Layout, unix_ms: u64) -> Option<Edit> {
    let requirement = Requirement { version: VERSION.to_owned(), at_ms: unix_ms };
    layout.is_packed().then(|| edit(Some(requirement)))
}

/// Ends the lock-out once it has no cause, and stores it again if it was deleted.
pub(super) fn correction(state: &State, layout: &Layout, unix_ms: u64) -> Option<Edit> {
    let reshard = state.reshard.as_ref().filter(|it| !it.step.is_final());
    let mut layouts = reshard.into_iter().flat_map(|it| [&it.from, &it.to]).chain([layout]);
    match (layouts.find(|it| it.is_packed()), stored(state)) {
        (Some(packed), None) => lock_out_for(packed, unix_ms),
        (None, Some(_)) => Some(edit(None)),
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::config::{Config, ShardFormat};
    use crate::testing::{MINIMAL_CONFIG, config, facts, incarnation, layout, led_by_a};

    fn store(state: &mut State, change: Change) {
        change.edits.into_iter().for_each(|edit| _ = state.apply(edit));
    }

    fn converge(state: &mut State, config: &Config) {
        while let Some(change) = next_changes(state, &facts(&incarnation("a", 1), config)).pop() {
            store(state, change);
        }
    }

    #[test]
    fn a_packed_layout_is_never_stored_without_the_lock_out() {
        let yaml = MINIMAL_CONFIG.replace("count: 6", "count: 6, format: packed");
        let (mut state, config) = (led_by_a(&["a"]), Config::parse("test", &yaml, []).unwrap());
        let first = next_changes(&state, &facts(&incarnation("a", 1), &config)).pop().unwrap();
        store(&mut state, first);
        assert!(state.layout.is_some() && stored(&state).is_some());

        let (mut newest, mut emptied) = (NewestLayout::default(), State::default());
        newest.observe(&state);
        let restoration = newest.restoration(&emptied).unwrap();
        store(&mut emptied, restoration);
        assert_eq!(stored(&emptied), stored(&state));
    }

    #[test]
    fn a_reshard_to_packs_needs_every_member_and_locks_out_until_it_is_given_up() {
        let mut state = led_by_a(&["a"]);
        converge(&mut state, &config(2));
        let to = Layout { generation: 2, shard_format: ShardFormat::Packed, ..layout(2) };
        let (from, abandoned, detail, step) =
            (layout(2), Vec::new(), String::new(), Step::Settling);
        let reshard = Reshard { requested_ms: 1, from, to, abandoned, timeout_ms: 0, step, detail };
        let refusal = reshard.request(&state).unwrap_err().to_string();
        assert!(refusal.contains("the capability `packs` is missing on a"), "{refusal}");

        state.members.get_mut("a").unwrap().report.capabilities = Capability::supported();
        let request = reshard.request(&state).unwrap();
        assert!(request.guards.contains(&Guard::NoNewMember));
        store(&mut state, request);
        converge(&mut state, &config(2));
        assert!(stored(&state).is_some());
        state.reshard = Some(Reshard { step: Step::Failed, ..reshard }.into());
        converge(&mut state, &config(2));
        assert_eq!(stored(&state), None);
    }
}
