//! Which keys hold a job, and when they go. etcd keeps every value that was ever written until it is
//! compacted, and every member lists all that exists.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use crate::config::Job;
use crate::plan::{Facts, RoleHolder};
use crate::records::*;

/// A run of no more items keeps its tickets in the job's record, and so locks no version out.
const FEW_ITEMS: u32 = 8;
/// A job may be put back, or be missing only from the file of one leader in a rollout. So its record
/// stays for this many seconds, and so does the history of the few that were removed last.
const KEPT_FOR: i64 = 3600;
const HISTORIES_KEPT: usize = 5;
/// Changes are written one after the other, and these must not hold up the rest.
const PRUNED_AT_ONCE: usize = 4;

/// What lets the leader open a run of `job` that is stored apart, if it should and may.
pub(super) fn requirement(state: &State, facts: &Facts<'_>, job: &Job) -> Option<Change> {
    job.items.filter(|items| items.get() > FEW_ITEMS)?;
    let has_stopped = |who: &_| (facts.has_stopped)(who, Default::default());
    leader(state, facts).require(state, &Capability::tickets(), facts.unix_ms, has_stopped).ok()
}

/// The edits that store `record`. They always include the job's own key, whose compare thus guards
/// the others.
pub(super) fn edits(state: &State, name: &str, mut record: JobRecord) -> Vec<Edit> {
    let (mut tickets, mut ending) = (BTreeMap::new(), None);
    if let Some(run) = record.run.as_mut().filter(|run| run.is_stored_apart) {
        tickets.extend(run.tickets.drain(..).map(|ticket| (ticket.item, Some(ticket))));
        ending = run.shown_ending.take();
    }
    for stored in state.tickets_of(name) {
        if tickets.entry(stored.item).or_default().as_ref() == Some(stored) {
            tickets.remove(&stored.item);
        }
    }
    let tickets = tickets.into_iter().map(|(item, it)| Edit::Ticket(name.to_owned(), item, it));
    let ending =
        (ending.as_ref() != state.endings.get(name)).then(|| Edit::Ending(name.to_owned(), ending));
    tickets.chain(ending).chain([Edit::Job(name.to_owned(), Some(record))]).collect()
}

/// The leader's deletions: of a requirement that no run needs, and of what removed jobs have left.
pub(super) fn tidy(state: &State, facts: &Facts<'_>) -> Vec<Change> {
    let mut runs = state.jobs.values().filter_map(|job| job.run.as_ref());
    let is_unused = state.requirements.contains_key(&Capability::tickets())
        && !runs.any(|run| run.is_stored_apart);
    let lift = is_unused.then(|| leader(state, facts).lift(state, &Capability::tickets()).ok());

    let mut removed = Vec::from_iter(state.jobs.iter().filter(|(name, job)| {
        job.schedule.is_none()
            && job.run.is_none()
            && job.owed.is_empty()
            && facts.config.job(name).is_none()
    }));
    // A removal sets the cursor.
    removed.sort_by_key(|(_, job)| Reverse(job.cursor));
    let prunings = removed.into_iter().enumerate().filter_map(|(rank, (name, job))| {
        let has_expired = job.cursor + KEPT_FOR < (facts.unix_ms / 1000) as i64;
        let history = state.history.range((name.clone(), 0)..=(name.clone(), u64::MAX));
        let history = history.filter(|_| has_expired || rank >= HISTORIES_KEPT);
        let history = history.map(|((_, slot), _)| Edit::History(name.clone(), *slot, None));
        let edits =
            Vec::from_iter(history.chain(has_expired.then(|| Edit::Job(name.clone(), None))));
        (!edits.is_empty()).then(|| Change::by_leader(facts.me, edits))
    });
    lift.flatten().into_iter().chain(prunings.take(PRUNED_AT_ONCE)).collect()
}

fn leader(state: &State, facts: &Facts<'_>) -> RoleHolder {
    RoleHolder { me: facts.me.clone(), role: Role::Leadership, epoch: state.leadership_epoch() }
}
