//! The edits to one job's record and history.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use super::storage;
use crate::config::{Job, LeaderConsumes, MAX_MEMBERS, OnMissed};
use crate::plan::Facts;
use crate::records::*;
use crate::sys::clock::millis;

const HISTORY_SLOTS: u64 = 20;
/// At most this many consecutive missed fires are counted.
const MAX_MISSED_COUNTED: usize = 10_000;
/// With the tickets that a member takes, this many must fit in one change.
const MAX_COLLECTED: usize = 48;
/// The record is written again for every item, so it names no more of the failed ones than this.
const MAX_FAILURES_NAMED: usize = 20;
/// How long an election may take if no hook runs.
const HANDOVER: Duration = Duration::from_secs(1);
/// A cursor this many seconds ahead was set by a wrong clock, rather than a skewed one.
pub const FAR_AHEAD: i64 = 3600;

pub(super) struct JobEditor<'a> {
    state: &'a State,
    facts: &'a Facts<'a>,
    name: &'a str,
    /// `None` if this member's file does not have the job.
    pub job: Option<&'a Job>,
    pub record: JobRecord,
    written: BTreeMap<u64, HistoryEntry>,
    /// Must be stored together with a run that was opened to be stored apart.
    requirement: Option<Change>,
}

impl<'a> JobEditor<'a> {
    pub fn open(state: &'a State, facts: &'a Facts<'a>, name: &'a str) -> Self {
        let record = state.job(name).unwrap_or_default();
        Self {
            state,
            facts,
            name,
            job: facts.config.job(name),
            record,
            written: BTreeMap::new(),
            requirement: None,
        }
    }

    /// Takes back tickets for which `ending` returns one, and closes the run if nothing remains.
    pub fn collect(&mut self, ending: impl Fn(&Run, &Ticket) -> Option<Ending>) {
        let Some(run) = &mut self.record.run else { return };
        let endings = run.tickets.iter().filter_map(|ticket| ending(run, ticket));
        let endings = Vec::from_iter(endings.take(MAX_COLLECTED));
        run.tickets.retain(|ticket| endings.iter().all(|it| it.item != ticket.item));
        for ending in endings {
            let is_undone = matches!(ending.outcome, Outcome::Interrupted | Outcome::NotStarted);
            let goes_back = is_undone && run.items.is_some();
            if goes_back {
                run.returned.push(ending.item);
                run.reissued += u32::from(!run.is_cancelled);
            }
            if ending.outcome == Outcome::NotStarted {
                run.unable.insert(ending.member.clone());
            }
            let has_failed = !goes_back && ending.outcome != Outcome::Succeeded;
            if run.items.is_some() {
                note(&mut run.names, &ending, has_failed);
            }
            if run.failed == 0 {
                run.shown_ending = Some(ending);
            }
            run.failed += u32::from(has_failed);
        }
        if let Some(run) = self.record.run.take_if(|run| run.is_over()) {
            self.close(run);
        }
        // The history shows a success only if it ended the run, so an earlier one is not stored.
        if let Some(run) = &mut self.record.run {
            run.shown_ending.take_if(|it| it.outcome == Outcome::Succeeded);
        }
    }

    fn close(&mut self, run: Run) {
        let undone = run.remaining();
        let ending = run.shown_ending.filter(|it| undone == 0 || it.outcome != Outcome::Succeeded);
        let outcome = ending.as_ref().map_or(Outcome::Interrupted, |it| it.outcome);
        // A run that ended by itself before the cancellation reached it keeps its outcome.
        let (outcome, failed, cancelled_items) =
            if run.is_cancelled && (undone > 0 || outcome == Outcome::Interrupted) {
                (Outcome::Interrupted, run.failed, undone.max(1))
            } else {
                (outcome, run.failed + undone, 0)
            };
        self.append(HistoryEntry {
            duration_ms: self.facts.unix_ms.saturating_sub(run.started_ms),
            ending,
            items: run.items,
            failed_items: run.items.map_or(0, |_| failed),
            reissued_items: run.reissued,
            names: run.names,
            cancelled_items,
            ..self.entry(run.fire, outcome)
        });
        // Interrupted items are given out again, so a run with items ends so only if it is stranded.
        let reruns = run.items.is_none() && self.job.is_some_and(|job| job.rerun_interrupted);
        if run.is_cancelled {
            self.miss_owed("the run before it was cancelled");
        } else if outcome == Outcome::Interrupted && reruns {
            self.record.owe(Fire { cause: Cause::Rerun, ..run.fire });
        }
    }

    fn miss_owed(&mut self, why: &str) {
        for fire in std::mem::take(&mut self.record.owed) {
            self.append(self.missed(fire, 1, why));
        }
    }

    /// The leader's part: accounts for the fires that are due, and opens a run if it can.
    pub fn schedule(&mut self) {
        let now = (self.facts.unix_ms / 1000) as i64;
        let schedule =
            self.job.map(|job| job.schedule().map(|it| it.to_string()).unwrap_or_default());
        if self.record.schedule != schedule {
            let kept = Some(self.record.cursor).filter(|at| (now..now + FAR_AHEAD).contains(at));
            (self.record.schedule, self.record.cursor) = (schedule, kept.unwrap_or(now));
        }
        if self.record.run.as_ref().is_some_and(|run| self.is_stranded(run)) {
            self.record.run.take().into_iter().for_each(|run| self.close(run));
        }
        let Some(job) = self.job else {
            return self.miss_owed("the leader's file does not have the job");
        };
        let obstacle = match &self.record.run {
            Some(_) => Some("the last run was still going"),
            None => self.state.controls.paused.then_some("the cluster was paused"),
        };
        let on_time = self.account_for_fires(job, obstacle, now);
        if obstacle.is_some() {
            return;
        }
        let owed = &mut self.record.owed;
        // One run makes up for all that were missed, and a run on time serves as that.
        owed.retain(|owed| on_time.is_none() || owed.cause != Cause::MadeUp);
        owed.extend(on_time);
        if owed.is_empty() {
            return;
        }
        self.requirement = storage::requirement(self.state, self.facts, job);
        let run = Run::new(owed.remove(0), self.facts.unix_ms, job.items.map(u32::from));
        self.record.run = Some(Run { is_stored_apart: self.requirement.is_some(), ..run });
    }

    /// Whether nothing of `run` is in progress, and no member could carry it on.
    fn is_stranded(&self, run: &Run) -> bool {
        let abstains = |id: &String| {
            self.state.is_locked_out(id)
                || (*id == self.facts.me.id && self.facts.leader_consumes == LeaderConsumes::Never)
        };
        let none_is_able = !run.unable.is_empty()
            && self.state.members.keys().all(|id| run.unable.contains(id) || abstains(id));
        run.tickets.is_empty()
            && if run.items.is_some() { none_is_able } else { self.job.is_none() }
    }

    /// How long before this leadership began a fire may have been due, and still start late.
    fn handover(&self) -> Duration {
        let hooks = &self.facts.config.leadership;
        match self.state.claims.get(&Role::Leadership).map(|claim| claim.tenure) {
            Some(Tenure::Held { inherited: Mark::Clean }) => {
                HANDOVER + hooks.demote_timeout + hooks.rank_timeout
            }
            _ => HANDOVER,
        }
    }

    /// Moves the cursor to the latest fire. Returns that fire if it can start, and records the
    /// others as missed.
    fn account_for_fires(&mut self, job: &Job, obstacle: Option<&str>, now: i64) -> Option<Fire> {
        let schedule = job.schedule()?;
        let first = schedule.next_after(self.record.cursor).filter(|&first| first <= now)?;
        let latest = schedule.latest_by(now).map_or(first, |latest| latest.max(first));
        self.record.cursor = latest;
        let fires = std::iter::successors(Some(first), |&at| schedule.next_after(at));
        let due = fires.take_while(|&at| at <= latest).take(MAX_MISSED_COUNTED).count() as u64;

        let leads_since =
            self.facts.unix_ms.saturating_sub(millis(self.facts.led_for + self.handover()));
        let had_leader = |at: i64| at * 1000 >= leads_since as i64;
        let starts = obstacle.is_none()
            && had_leader(latest)
            && self.record.owed.iter().all(|it| it.cause == Cause::MadeUp);
        if due > u64::from(starts) {
            let why = match obstacle {
                _ if !had_leader(first) => "there was no leader",
                Some(obstacle) => obstacle,
                None => "another run came first",
            };
            self.miss(first, due - u64::from(starts), why);
        }
        if !starts && job.on_missed == OnMissed::RunOnce {
            self.record.owe(Fire { at: latest, cause: Cause::MadeUp });
        }
        starts.then_some(Fire { at: latest, cause: Cause::Schedule })
    }

    fn miss(&mut self, first: i64, fires: u64, why: &str) {
        let slot = self.record.entries.wrapping_sub(1) % HISTORY_SLOTS;
        let stored = self.state.history.get(&(self.name.to_owned(), slot)).map(Arc::as_ref);
        match self
            .written
            .get(&slot)
            .or(stored)
            .filter(|it| it.missed_because.as_deref() == Some(why))
        {
            Some(row) => {
                let longer = HistoryEntry { missed_fires: row.missed_fires + fires, ..row.clone() };
                self.written.insert(slot, longer);
            }
            None => {
                self.append(self.missed(Fire { at: first, cause: Cause::Schedule }, fires, why))
            }
        }
    }

    fn missed(&self, first: Fire, missed_fires: u64, why: &str) -> HistoryEntry {
        let missed_because = Some(why.to_owned());
        HistoryEntry { missed_fires, missed_because, ..self.entry(first, Outcome::Missed) }
    }

    fn entry(&self, fire: Fire, outcome: Outcome) -> HistoryEntry {
        HistoryEntry {
            number: self.record.entries,
            fire,
            outcome,
            duration_ms: 0,
            ending: None,
            items: None,
            failed_items: 0,
            reissued_items: 0,
            missed_fires: 0,
            missed_because: None,
            names: RunNames::default(),
            cancelled_items: 0,
        }
    }

    fn append(&mut self, entry: HistoryEntry) {
        self.record.entries += 1;
        self.written.insert(entry.number % HISTORY_SLOTS, entry);
    }

    pub fn into_change(self, guard: Guard) -> Option<Change> {
        if self.record == self.state.job(self.name).unwrap_or_default() {
            return None;
        }
        let mut change = self.requirement.unwrap_or_else(|| Change::unguarded([]));
        change.guards.push(guard);
        let history = self.written.into_iter();
        change.edits.extend(
            history.map(|(slot, it)| Edit::History(self.name.to_owned(), slot, Some(Arc::new(it)))),
        );
        change.edits.extend(storage::edits(self.state, self.name, self.record));
        Some(change)
    }
}

fn note(names: &mut RunNames, ending: &Ending, has_failed: bool) {
    if ending.outcome != Outcome::NotStarted && names.members.len() < MAX_MEMBERS {
        names.members.insert(ending.member.clone());
    }
    if has_failed && names.failures.len() < MAX_FAILURES_NAMED {
        names.failures.insert(ending.item);
    }
}
