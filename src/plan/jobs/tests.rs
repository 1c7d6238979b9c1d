use std::time::Duration;

use super::*;
use crate::plan::Facts;
use crate::testing::{facts, incarnation, led_by_a};

/// Members `a`, the leader, and `b`, each with a desk, and a clock in seconds.
struct Office {
    state: State,
    config: Config,
    desks: [(Incarnation, Desk); 2],
    leads_since: u64,
}

impl Office {
    fn new(settings: &str) -> Self {
        let yaml = format!(
            "cluster: c\njobs: [{{name: j, run: [x], schedule: '*/10 * * * * *', {settings}}}]"
        );
        let config = Config::parse("test", &yaml, []).unwrap();
        let desks = ["a", "b"].map(|id| (incarnation(id, 1), Desk::new(7)));
        let mut office = Self { state: led_by_a(&["a", "b"]), config, desks, leads_since: 0 };
        assert_eq!(office.turn(0, 1), []);
        office
    }

    /// Lets one member write at this time. Returns what it then starts.
    fn turn(&mut self, member: usize, now: u64) -> Vec<Task> {
        let (me, desk) = &mut self.desks[member];
        let facts = Facts {
            unix_ms: now * 1000,
            led_for: Duration::from_secs(now.saturating_sub(self.leads_since)),
            promoted: Some(self.state.claims[&Role::Leadership].epoch),
            has_stopped: &|_, _| true,
            ..facts(me, &self.config)
        };
        let edits = desk.changes(&self.state, &facts).into_iter().flat_map(|change| change.edits);
        edits.for_each(|edit| _ = self.state.apply(edit));
        desk.new_tasks(&self.state, me)
    }

    fn finish(&mut self, member: usize, task: &Task, outcome: Outcome) {
        let (member, desk) = (self.desks[member].0.id.clone(), &mut self.desks[member].1);
        let ending = Ending {
            member,
            item: task.item,
            outcome,
            exit_status: None,
            attempts: 1,
            output: String::new(),
        };
        desk.ended(task, ending);
    }

    /// Each entry's fire time, outcome and missed fires.
    fn history(&self) -> Vec<(i64, Outcome, u64)> {
        self.state.history.values().map(|it| (it.fire.at, it.outcome, it.missed_fires)).collect()
    }
}

fn items(tasks: &[Task]) -> Vec<u32> {
    tasks.iter().map(|task| task.item).collect()
}

#[test]
fn a_fire_starts_once_and_on_the_leader_even_if_the_clock_goes_back() {
    let mut office = Office::new("");
    assert_eq!(office.turn(1, 10), []);
    let [task] = office.turn(0, 10).try_into().unwrap();
    office.finish(0, &task, Outcome::Succeeded);
    for now in [10, 5, 10, 19] {
        assert_eq!(office.turn(0, now), []);
    }
    assert_eq!(office.history(), [(10, Outcome::Succeeded, 0)]);
    assert!(office.turn(0, 20)[0].epoch > task.epoch);
}

#[test]
fn fires_during_a_run_are_recorded_and_made_up_once_if_asked() {
    for (policy, made_up) in [("skip", vec![]), ("run_once", vec![30])] {
        let mut office = Office::new(&format!("on_missed: {policy}"));
        let [task] = office.turn(0, 10).try_into().unwrap();
        assert_eq!((office.turn(0, 20), office.turn(0, 30)), (vec![], vec![]));
        office.finish(0, &task, Outcome::Failed);
        assert_eq!(Vec::from_iter(office.turn(0, 31).iter().map(|it| it.fire_time)), made_up);
        assert_eq!(office.history(), [(20, Outcome::Missed, 2), (10, Outcome::Failed, 0)]);
    }
}

#[test]
fn fires_with_no_leader_are_missed_but_a_handover_only_delays_one() {
    let mut office = Office::new("");
    office.leads_since = 35;
    assert_eq!(office.turn(0, 35), []);
    assert_eq!(office.history(), [(10, Outcome::Missed, 3)]);
    office.leads_since = 41;
    assert_eq!(office.turn(0, 41)[0].fire_time, 40);
}

#[test]
fn a_run_whose_process_died_is_interrupted_and_rerun_only_if_asked() {
    for rerun in [false, true] {
        let mut office = Office::new(&format!("rerun_interrupted: {rerun}"));
        assert_eq!(office.turn(0, 10).len(), 1);
        office.desks[0].1 = Desk::new(8);
        assert_eq!(office.turn(0, 12).len(), usize::from(rerun));
        assert_eq!(office.history(), [(10, Outcome::Interrupted, 0)]);
    }
}

#[test]
fn only_a_dead_members_unfinished_items_are_given_out_again() {
    let mut office = Office::new("items: 5, concurrency: 2");
    let (of_a, of_b) = (office.turn(0, 10), office.turn(1, 10));
    assert_eq!((items(&of_a), items(&of_b)), (vec![0, 1], vec![2, 3]));
    office.finish(1, &of_b[0], Outcome::Succeeded);
    assert_eq!(items(&office.turn(1, 11)), [4]);
    office.state.members.remove("b");
    of_a.iter().for_each(|task| office.finish(0, task, Outcome::Succeeded));
    let again = office.turn(0, 12);
    assert_eq!(items(&again), [4, 3]);
    again.iter().for_each(|task| office.finish(0, task, Outcome::Succeeded));
    assert_eq!(office.turn(0, 13), []);
    let entry = office.state.history.values().next().unwrap();
    assert_eq!(
        (entry.outcome, entry.reissued_items, entry.duration_ms),
        (Outcome::Succeeded, 2, 3000)
    );
}

#[test]
fn a_pause_and_a_cordon_hold_for_jobs() {
    let mut office = Office::new("items: 5, concurrency: 1");
    office.state.controls.paused = true;
    assert_eq!(office.turn(0, 10), []);
    assert_eq!(office.history(), [(10, Outcome::Missed, 1)]);
    office.state.controls.paused = false;
    office.state.controls.cordoned.insert("b".to_owned());
    assert_eq!((office.turn(0, 20).len(), office.turn(1, 20).len()), (1, 0));
}

#[test]
fn the_history_is_bounded() {
    let mut office = Office::new("");
    for fire in 1..=50 {
        let [task] = office.turn(0, fire * 10).try_into().unwrap();
        office.finish(0, &task, Outcome::Succeeded);
    }
    assert_eq!(office.state.history.len(), 20);
}

#[test]
fn a_fire_during_the_hooks_of_a_planned_handover_is_only_late() {
    let mut office = Office::new("");
    let claim = office.state.claims.get_mut(&Role::Leadership).unwrap();
    claim.tenure = Tenure::Held { inherited: Mark::Clean };
    office.leads_since = 14;
    assert_eq!(office.turn(0, 14)[0].fire_time, 10);
}

#[test]
fn a_change_of_schedule_undoes_a_wrong_clock_but_not_a_skewed_one() {
    for (ahead, cursor) in [(60, 60), (10 * FAR_AHEAD, 2)] {
        let mut office = Office::new("");
        let record = office.state.jobs.get_mut("j").unwrap();
        (record.cursor, record.schedule) = (ahead, Some(String::new()));
        office.turn(0, 2);
        assert_eq!(office.state.jobs["j"].cursor, cursor);
    }
}

#[test]
fn a_member_that_cannot_start_the_program_leaves_its_items_to_the_others() {
    for (on_a, failed) in [(Outcome::Succeeded, 0), (Outcome::NotStarted, 2)] {
        let mut office = Office::new("items: 2, concurrency: 1");
        let mut tasks = office.turn(0, 10);
        let refused = office.turn(1, 10).remove(0);
        office.finish(1, &refused, Outcome::NotStarted);
        assert_eq!(office.turn(1, 11), []);
        while let Some(task) = tasks.pop() {
            office.finish(0, &task, on_a);
            tasks = office.turn(0, 12);
        }
        let entry = office.state.history.values().next().unwrap();
        assert_eq!((entry.outcome, entry.failed_items), (on_a, failed));
    }
}

#[test]
fn a_run_goes_on_until_no_member_has_the_job() {
    let mut office = Office::new("items: 3, concurrency: 1");
    let task = office.turn(0, 10).remove(0);
    office.finish(0, &task, Outcome::Succeeded);
    office.config.jobs.clear();
    office.turn(0, 11);
    assert_eq!(office.history(), []);
    office.turn(1, 11);
    office.turn(0, 11);
    let entry = office.state.history.values().next().unwrap();
    assert_eq!((entry.outcome, entry.failed_items), (Outcome::Interrupted, 2));
}
