//! Keeps the layout from going back when etcd does. The shard topics hold what was routed under
//! the newest layout, whatever a snapshot says.

use std::sync::Arc;

use super::*;

/// The newest layout that a member has seen, with the reshard and the lock-out that went with it.
#[derive(Clone, Default)]
pub struct NewestLayout {
    layout: Option<Layout>,
    reshard: Option<Arc<Reshard>>,
    packs: Option<Requirement>,
}

impl NewestLayout {
    pub fn observe(&mut self, state: &State) {
        if progress(&state.layout, &state.reshard) >= progress(&self.layout, &self.reshard) {
            let packs = packs::stored(state).cloned();
            *self = Self { layout: state.layout.clone(), reshard: state.reshard.clone(), packs };
        }
    }

    /// Stores them again, if `state` has older ones.
    pub fn restoration(&self, state: &State) -> Option<Change> {
        if progress(&state.layout, &state.reshard) >= progress(&self.layout, &self.reshard) {
            return None;
        }
        let mut edits =
            vec![Edit::Layout(self.layout.clone()), Edit::Reshard(self.reshard.clone())];
        edits.extend(self.packs.is_some().then(|| packs::edit(self.packs.clone())));
        // A member that never knew better may be at work under the older layout. Every version
        // takes the loss of this claim for a rollback, and stops.
        if state.layout != self.layout {
            edits.push(Edit::Claim(Role::Leadership, None));
        }
        Some(Change::unguarded(edits))
    }
}

/// How far the layout and its reshard have got. This falls only if etcd has gone back.
fn progress(layout: &Option<Layout>, reshard: &Option<Arc<Reshard>>) -> impl Ord + use<> {
    let stage = |step| match step {
        Step::Settling | Step::Draining | Step::Releasing => 0,
        Step::Moving => 1,
        Step::Cleaning => 2,
        Step::Done | Step::Failed => 3,
    };
    let generation = layout.as_ref().map(|it| it.generation);
    (generation, reshard.as_ref().map(|it| (it.requested_ms, stage(it.step))))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::layout;

    /// A cluster at this step of a reshard from 2 shards to 4.
    fn at(step: Step) -> State {
        let (from, to) = (layout(2), Layout { generation: 2, ..layout(4) });
        let is_stored = matches!(step, Step::Moving | Step::Cleaning | Step::Done);
        let layout = Some(if is_stored { to.clone() } else { from.clone() });
        let (abandoned, detail) = Default::default();
        let reshard = Reshard { requested_ms: 1, from, to, abandoned, timeout_ms: 0, step, detail };
        State { layout, reshard: Some(reshard.into()), ..State::default() }
    }

    #[test]
    fn the_steps_of_a_reshard_are_left_alone_even_where_they_go_back() {
        use Step::*;
        let mut newest = NewestLayout::default();
        for step in [Settling, Draining, Releasing, Draining, Releasing, Moving, Cleaning, Done] {
            assert_eq!(newest.restoration(&at(step)), None);
            newest.observe(&at(step));
        }
    }

    #[test]
    fn any_earlier_state_is_brought_up_to_date() {
        let (mut newest, done) = (NewestLayout::default(), at(Step::Done));
        newest.observe(&done);
        let unresharded = State { layout: Some(layout(2)), ..State::default() };
        for mut state in [State::default(), unresharded, at(Step::Releasing), at(Step::Moving)] {
            newest.observe(&state);
            let change = newest.restoration(&state).unwrap();
            let stops_work = change.edits.contains(&Edit::Claim(Role::Leadership, None));
            assert_eq!(stops_work, state.layout != done.layout);
            change.edits.into_iter().for_each(|edit| _ = state.apply(edit));
            assert_eq!(state, done);
        }
    }
}
