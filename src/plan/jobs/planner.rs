//! One process's side of the jobs: which tickets to take, start and hand back.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use super::editor::JobEditor;
use super::storage;
use crate::config::LeaderConsumes;
use crate::plan::Facts;
use crate::records::*;

/// All tickets of a run may be in one record, which etcd limits to 1.5 MiB.
const MAX_TICKETS: usize = 1024;

/// A command to start.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct JobItem {
    pub job: String,
    pub item: u32,
    pub items: Option<u32>,
    pub fire_time: i64,
    pub epoch: Epoch,
}

impl JobItem {
    fn new(job: &str, run: &Run, ticket: &Ticket) -> Self {
        let Ticket { item, epoch, .. } = *ticket;
        Self { job: job.to_owned(), item, items: run.items, fire_time: run.fire.at, epoch }
    }
}

/// Lasts as long as the process, so that an item that ended under a lost lease is still reported.
pub struct JobPlanner {
    process: u32,
    /// Each item that this process has started, and its ending if any. Kept until its ticket is
    /// gone.
    started: BTreeMap<JobItem, Option<Ending>>,
}

impl JobPlanner {
    pub fn new(process: u32) -> Self {
        Self { process, started: BTreeMap::new() }
    }

    /// The tickets of `me` that `state` shows for the first time.
    pub fn new_items(&mut self, state: &State, me: &Incarnation) -> Vec<JobItem> {
        let (mut known, mut new) = (std::mem::take(&mut self.started), Vec::new());
        for (name, run) in
            state.jobs.iter().filter_map(|(name, job)| Some((name, job.run.as_ref()?)))
        {
            let tickets = run.tickets.iter().chain(state.tickets_of(name));
            for ticket in tickets.filter(|it| self.process == it.process && me.id == it.holder.id) {
                let work = JobItem::new(name, run, ticket);
                if let Some(ending) = known.remove(&work) {
                    self.started.insert(work, ending);
                } else if ticket.holder == *me {
                    self.started.insert(work.clone(), None);
                    new.push(work);
                }
            }
        }
        new
    }

    pub fn ended(&mut self, work: &JobItem, ending: Ending) {
        if let Some(slot) = self.started.get_mut(work) {
            *slot = Some(ending);
        }
    }

    /// For each job, one write hands back, schedules and takes.
    pub fn changes(&self, state: &State, facts: &Facts<'_>) -> Vec<Change> {
        let me = facts.me;
        let is_able = !facts.leaving && !state.is_cordoned(&me.id);
        // A leader starts no job before its promotion, since a job may rely on what `on_promote`
        // does.
        let leads = is_able && state.leads(me) && facts.promoted == Some(state.leadership_epoch());
        let abstains = state.leads(me) && facts.leader_consumes == LeaderConsumes::Never;
        let takes_items = is_able && !abstains;

        let names = facts.config.jobs.iter().map(|job| &job.name).chain(state.jobs.keys());
        let change = |name: &String| {
            let mut editor = JobEditor::open(state, facts, name);
            editor.collect(|run, ticket| {
                self.ending(state, facts, JobItem::new(name, run, ticket), ticket)
            });
            if let (None, Some(run)) = (editor.job, &mut editor.record.run) {
                run.unable.extend(run.items.map(|_| me.id.clone()));
            }
            if leads {
                editor.schedule();
            }
            let has_items = editor.record.run.as_ref().is_some_and(|run| run.items.is_some());
            if !state.controls.paused && if has_items { takes_items } else { leads } {
                self.take(&mut editor, facts);
            }
            editor.into_change(if leads { Guard::Leads } else { Guard::Present }(me.clone()))
        };
        let deletions = if leads { storage::tidy(state, facts) } else { Vec::new() };
        BTreeSet::from_iter(names).into_iter().filter_map(change).chain(deletions).collect()
    }

    fn ending(
        &self,
        state: &State,
        facts: &Facts<'_>,
        work: JobItem,
        ticket: &Ticket,
    ) -> Option<Ending> {
        if let Some(ending) = self.started.get(&work) {
            return ending.clone();
        }
        let holder = &ticket.holder;
        let is_orphan = match holder == facts.me {
            true => ticket.process != self.process,
            false => {
                state.leads(facts.me)
                    && !state.is_present(holder)
                    && (facts.has_stopped)(holder, Duration::ZERO)
            }
        };
        is_orphan.then(|| Ending::interrupted(&holder.id, ticket.item))
    }

    /// Takes only as many items as this member can start at once, so that none waits behind a slow
    /// one.
    fn take(&self, editor: &mut JobEditor<'_>, facts: &Facts<'_>) {
        let (Some(job), JobRecord { run: Some(run), epoch, .. }) = (editor.job, &mut editor.record)
        else {
            return;
        };
        if run.is_cancelled || run.unable.contains(&facts.me.id) {
            return;
        }
        let busy = run.tickets.iter().filter(|ticket| ticket.holder == *facts.me).count();
        let free = job
            .concurrency
            .get()
            .saturating_sub(busy)
            .min(MAX_TICKETS.saturating_sub(run.tickets.len()));
        let new_epoch = facts.epoch_after(*epoch);
        for _ in 0..free {
            let item = match run.returned.pop() {
                Some(item) => item,
                None if run.next == run.items.unwrap_or(1) => break,
                None => {
                    run.next += 1;
                    run.next - 1
                }
            };
            *epoch = new_epoch;
            run.tickets.push(Ticket {
                item,
                epoch: new_epoch,
                holder: facts.me.clone(),
                process: self.process,
            });
        }
    }
}
