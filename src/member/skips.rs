//! Answers the `skip` requests in the view, each of them once.

use std::collections::BTreeMap;

use tokio::task::JoinSet;

use crate::records::{Change, Edit, Incarnation, Lease, Role, Skip, State};
use crate::stream::worker::KeyRequests;

#[derive(Default)]
pub struct SkipRequests {
    /// By the lease of the command that asked. `None` until the worker has answered.
    answers: BTreeMap<Lease, Option<bool>>,
    asked: JoinSet<(Lease, bool)>,
}

impl SkipRequests {
    pub fn take_requests(&mut self, state: &State, me: &Incarnation, workers: &KeyRequests) {
        self.answers.retain(|request, _| state.skips.contains_key(request));
        for (&request, skip) in &state.skips {
            let claim = state.owner(Role::Shard(skip.shard));
            let is_mine =
                claim.is_some_and(|claim| claim.holder == *me && claim.epoch == skip.epoch);
            if is_mine && !self.answers.contains_key(&request) {
                self.answers.insert(request, None);
                let skipped = workers.skip(skip.shard, skip.key.clone());
                self.asked.spawn(async move { (request, skipped.await) });
            }
        }
    }

    /// Ready when a worker has answered. Safe to cancel.
    pub async fn answered(&mut self) {
        let Some(Ok((request, skipped))) = self.asked.join_next().await else {
            return std::future::pending().await;
        };
        self.answers.insert(request, Some(skipped));
    }

    /// Writes the answers that `state` does not show yet.
    pub fn replies(&self, state: &State) -> impl Iterator<Item = Change> {
        self.answers.iter().filter_map(|(&request, &skipped)| {
            let skip = state.skips.get(&request).filter(|skip| skip.skipped != skipped)?;
            let edits = vec![Edit::Skip(request, Some(Skip { skipped, ..skip.clone() }))];
            Some(Change { guards: Vec::new(), edits })
        })
    }
}
