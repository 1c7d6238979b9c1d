use std::time::Duration;

use super::*;
use crate::config::LeaderConsumes;
use crate::plan::Facts;
use crate::testing::{facts, incarnation, led_by_a};

/// Members `a`, the leader, and `b`, each with a planner, and a clock in seconds.
struct TwoMembers {
    state: State,
    config: Config,
    planners: [(Incarnation, JobPlanner); 2],
    leads_since: u64,
    is_promoted: bool,
}

impl TwoMembers {
    fn new(settings: &str) -> Self {
        let yaml = format!(
            "cluster: c\njobs: [{{name: j, run: [x], schedule: '*/10 * * * * *', {settings}}}]"
        );
        let config = Config::parse("test", &yaml, []).unwrap();
        let planners = ["a", "b"].map(|id| (incarnation(id, 1), JobPlanner::new(7)));
        let state = led_by_a(&["a", "b"]);
        let mut cluster = Self { state, config, planners, leads_since: 0, is_promoted: true };
        assert_eq!(cluster.turn(0, 1), []);
        cluster
    }

    /// Lets one member write at this time. Returns the items that the member then starts.
    fn turn(&mut self, member: usize, now: u64) -> Vec<JobItem> {
        let (me, planner) = &mut self.planners[member];
        let facts = Facts {
            unix_ms: now * 1000,
            led_for: Duration::from_secs(now.saturating_sub(self.leads_since)),
            promoted: self.is_promoted.then(|| self.state.claims[&Role::Leadership].epoch),
            leader_consumes: self.config.leader_consumes,
            has_stopped: &|_, _| true,
            ..facts(me, &self.config)
        };
        let changes = planner.changes(&self.state, &facts);
        assert!(changes.iter().all(|change| change.edits.len() <= MAX_EDITS_PER_CHANGE));
        let edits = changes.into_iter().flat_map(|change| change.edits);
        edits.for_each(|edit| _ = self.state.apply(edit));
        planner.new_items(&self.state, me)
    }

    fn finish(&mut self, member: usize, work: &JobItem, outcome: Outcome) {
        let (member, planner) = (self.planners[member].0.id.clone(), &mut self.planners[member].1);
        let ending = Ending {
            member,
            item: work.item,
            outcome,
            exit_status: None,
            attempts: 1,
            output: String::new(),
        };
        planner.ended(work, ending);
    }

    /// Each entry's fire time, outcome and missed fires.
    fn history(&self) -> Vec<(i64, Outcome, u64)> {
        self.state.history.values().map(|it| (it.fire.at, it.outcome, it.missed_fires)).collect()
    }
}

fn items(work_items: &[JobItem]) -> Vec<u32> {
    work_items.iter().map(|work| work.item).collect()
}

#[test]
fn a_fire_starts_once_and_on_the_leader_even_if_the_clock_goes_back() {
    let mut cluster = TwoMembers::new("");
    assert_eq!(cluster.turn(1, 10), []);
    let [work] = cluster.turn(0, 10).try_into().unwrap();
    cluster.finish(0, &work, Outcome::Succeeded);
    for now in [10, 5, 10, 19] {
        assert_eq!(cluster.turn(0, now), []);
    }
    assert_eq!(cluster.history(), [(10, Outcome::Succeeded, 0)]);
    assert!(cluster.turn(0, 20)[0].epoch > work.epoch);
}

#[test]
fn fires_during_a_run_are_recorded_and_made_up_once_if_asked() {
    for (policy, made_up) in [("skip", vec![]), ("run_once", vec![30])] {
        let mut cluster = TwoMembers::new(&format!("on_missed: {policy}"));
        let [work] = cluster.turn(0, 10).try_into().unwrap();
        assert_eq!((cluster.turn(0, 20), cluster.turn(0, 30)), (vec![], vec![]));
        cluster.finish(0, &work, Outcome::Failed);
        assert_eq!(Vec::from_iter(cluster.turn(0, 31).iter().map(|it| it.fire_time)), made_up);
        assert_eq!(cluster.history(), [(20, Outcome::Missed, 2), (10, Outcome::Failed, 0)]);
    }
}

#[test]
fn fires_with_no_leader_are_missed_but_a_handover_only_delays_one() {
    let mut cluster = TwoMembers::new("");
    cluster.leads_since = 35;
    assert_eq!(cluster.turn(0, 35), []);
    assert_eq!(cluster.history(), [(10, Outcome::Missed, 3)]);
    cluster.leads_since = 41;
    assert_eq!(cluster.turn(0, 41)[0].fire_time, 40);
}

#[test]
fn a_run_whose_process_died_is_interrupted_and_rerun_only_if_asked() {
    for rerun in [false, true] {
        let mut cluster = TwoMembers::new(&format!("rerun_interrupted: {rerun}"));
        assert_eq!(cluster.turn(0, 10).len(), 1);
        cluster.planners[0].1 = JobPlanner::new(8);
        assert_eq!(cluster.turn(0, 12).len(), usize::from(rerun));
        assert_eq!(cluster.history(), [(10, Outcome::Interrupted, 0)]);
    }
}

#[test]
fn only_a_dead_members_unfinished_items_are_given_out_again() {
    let mut cluster = TwoMembers::new("items: 5, concurrency: 2");
    let (of_a, of_b) = (cluster.turn(0, 10), cluster.turn(1, 10));
    assert_eq!((items(&of_a), items(&of_b)), (vec![0, 1], vec![2, 3]));
    cluster.finish(1, &of_b[0], Outcome::Succeeded);
    assert_eq!(items(&cluster.turn(1, 11)), [4]);
    cluster.state.members.remove("b");
    of_a.iter().for_each(|work| cluster.finish(0, work, Outcome::Succeeded));
    let again = cluster.turn(0, 12);
    assert_eq!(items(&again), [4, 3]);
    again.iter().for_each(|work| cluster.finish(0, work, Outcome::Succeeded));
    assert_eq!(cluster.turn(0, 13), []);
    let entry = cluster.state.history.values().next().unwrap();
    assert_eq!(
        (entry.outcome, entry.reissued_items, entry.duration_ms),
        (Outcome::Succeeded, 2, 3000)
    );
}

#[test]
fn a_pause_and_a_cordon_hold_for_jobs() {
    let mut cluster = TwoMembers::new("items: 5, concurrency: 1");
    cluster.state.controls.paused = true;
    assert_eq!(cluster.turn(0, 10), []);
    assert_eq!(cluster.history(), [(10, Outcome::Missed, 1)]);
    cluster.state.controls.paused = false;
    cluster.state.controls.cordoned.insert("b".to_owned());
    assert_eq!((cluster.turn(0, 20).len(), cluster.turn(1, 20).len()), (1, 0));
}

#[test]
fn the_history_is_bounded() {
    let mut cluster = TwoMembers::new("");
    for fire in 1..=50 {
        let [work] = cluster.turn(0, fire * 10).try_into().unwrap();
        cluster.finish(0, &work, Outcome::Succeeded);
    }
    assert_eq!(cluster.state.history.len(), 20);
}

#[test]
fn a_fire_during_the_hooks_of_a_planned_handover_is_only_late() {
    let mut cluster = TwoMembers::new("");
    let claim = cluster.state.claims.get_mut(&Role::Leadership).unwrap();
    claim.tenure = Tenure::Held { inherited: Mark::Clean };
    cluster.leads_since = 14;
    assert_eq!(cluster.turn(0, 14)[0].fire_time, 10);
}

#[test]
fn a_change_of_schedule_undoes_a_wrong_clock_but_not_a_skewed_one() {
    for (ahead, cursor) in [(60, 60), (10 * FAR_AHEAD, 2)] {
        let mut cluster = TwoMembers::new("");
        let record = cluster.state.jobs.get_mut("j").unwrap();
        (record.cursor, record.schedule) = (ahead, Some(String::new()));
        cluster.turn(0, 2);
        assert_eq!(cluster.state.jobs["j"].cursor, cursor);
    }
}

#[test]
fn a_member_that_cannot_start_the_program_leaves_its_items_to_the_others() {
    for (on_a, failed) in [(Outcome::Succeeded, 0), (Outcome::NotStarted, 2)] {
        let mut cluster = TwoMembers::new("items: 2, concurrency: 1");
        let mut work_items = cluster.turn(0, 10);
        let refused = cluster.turn(1, 10).remove(0);
        cluster.finish(1, &refused, Outcome::NotStarted);
        assert_eq!(cluster.turn(1, 11), []);
        while let Some(work) = work_items.pop() {
            cluster.finish(0, &work, on_a);
            work_items = cluster.turn(0, 12);
        }
        let entry = cluster.state.history.values().next().unwrap();
        assert_eq!((entry.outcome, entry.failed_items), (on_a, failed));
    }
}

#[test]
fn a_run_goes_on_until_no_member_has_the_job() {
    let mut cluster = TwoMembers::new("items: 3, concurrency: 1");
    let work = cluster.turn(0, 10).remove(0);
    cluster.finish(0, &work, Outcome::Succeeded);
    cluster.config.jobs.clear();
    cluster.turn(0, 11);
    assert_eq!(cluster.history(), []);
    cluster.turn(1, 11);
    cluster.turn(0, 11);
    let entry = cluster.state.history.values().next().unwrap();
    assert_eq!((entry.outcome, entry.failed_items), (Outcome::Interrupted, 2));
}

#[test]
fn a_run_that_no_member_can_carry_on_is_not_rerun() {
    let mut cluster = TwoMembers::new("items: 3, rerun_interrupted: true");
    cluster.config.leader_consumes = LeaderConsumes::Never;
    assert_eq!(cluster.turn(0, 10), []);
    let only_the_leaders = std::mem::take(&mut cluster.config.jobs);
    assert_eq!(cluster.turn(1, 10), []);
    cluster.config.jobs = only_the_leaders;
    cluster.turn(0, 11);
    assert_eq!(cluster.history(), [(10, Outcome::Interrupted, 0)]);
    assert!(cluster.state.job("j").unwrap().run.is_none());
}

#[test]
fn a_leader_that_never_consumes_takes_no_item_while_it_is_being_promoted() {
    let mut cluster = TwoMembers::new("items: 3");
    cluster.config.leader_consumes = LeaderConsumes::Never;
    assert_eq!(cluster.turn(0, 10), []);
    cluster.is_promoted = false;
    assert_eq!(cluster.turn(0, 11), []);
    assert!(!cluster.turn(1, 11).is_empty());
}

#[test]
fn a_run_does_not_wait_for_a_member_that_is_locked_out() {
    let mut cluster = TwoMembers::new("items: 1");
    let (capability, requirement) =
        (Capability::new("x"), Requirement { version: String::new(), at_ms: 0 });
    cluster.state.members.get_mut("a").unwrap().report.capabilities.insert(capability.clone());
    cluster.state.apply(Edit::Requirement(capability, Role::Router, Some(requirement)));
    let [work] = cluster.turn(0, 10).try_into().unwrap();
    cluster.finish(0, &work, Outcome::NotStarted);
    cluster.turn(0, 11);
    assert_eq!(cluster.history(), [(10, Outcome::NotStarted, 0)]);
}

/// As [`TwoMembers::new`], with members that can read a run which is stored apart.
fn with_tickets(settings: &str) -> TwoMembers {
    let mut cluster = TwoMembers::new(settings);
    cluster
        .state
        .members
        .values_mut()
        .for_each(|it| it.report.capabilities = Capability::supported());
    cluster
}

#[test]
fn a_large_run_is_stored_apart_under_a_requirement_unless_a_member_could_not_read_it() {
    for (mut cluster, is_apart) in [
        (with_tickets("items: 9, concurrency: 9"), true),
        (with_tickets("items: 8, concurrency: 9"), false),
        (TwoMembers::new("items: 9, concurrency: 9"), false),
    ] {
        let work = cluster.turn(0, 10);
        cluster.finish(0, &work[3], Outcome::Failed);
        cluster.turn(0, 11);
        let (state, run) = (&cluster.state, cluster.state.jobs["j"].run.as_ref().unwrap());
        let apart =
            [!state.requirements.is_empty(), run.tickets.is_empty(), run.shown_ending.is_none()];
        assert_eq!(apart, [is_apart; 3]);
        assert_eq!(state.job("j").unwrap().run.unwrap().remaining() as usize, work.len() - 1);

        work.iter().for_each(|work| cluster.finish(0, work, Outcome::Succeeded));
        (12..14).for_each(|now| _ = cluster.turn(0, now));
        let (state, entry) = (&cluster.state, cluster.state.history.values().next().unwrap());
        assert_eq!((entry.outcome, entry.ending.as_ref().unwrap().item), (Outcome::Failed, 3));
        assert!(
            state.requirements.is_empty() && state.tickets.is_empty() && state.endings.is_empty()
        );
    }
}

#[test]
fn the_tickets_of_many_dead_members_are_taken_back_in_changes_that_etcd_accepts() {
    let mut cluster = with_tickets("items: 1000, concurrency: 32");
    cluster.turn(0, 10);
    for item in 32..500 {
        let ticket = Ticket { item, epoch: Epoch(1), holder: incarnation("dead", 2), process: 0 };
        cluster.state.tickets.insert(("j".to_owned(), item), ticket);
    }
    (0..10).for_each(|_| _ = cluster.turn(0, 11));
    assert_eq!(cluster.state.job("j").unwrap().run.unwrap().returned.len(), 468);
}

#[test]
fn a_removed_job_is_kept_for_an_hour() {
    let mut cluster = TwoMembers::new("");
    let [work] = cluster.turn(0, 10).try_into().unwrap();
    cluster.finish(0, &work, Outcome::Succeeded);
    cluster.config.jobs.clear();
    let mut left_at = |now| {
        cluster.turn(0, now);
        cluster.state.jobs.len() + cluster.state.history.len()
    };
    assert_eq!([11, 3611, 3612].map(&mut left_at), [2, 2, 0]);
}

impl TwoMembers {
    fn cancel(&mut self) -> Result<()> {
        let change = cancel(&self.state, "j", 0)?;
        change.edits.into_iter().for_each(|edit| _ = self.state.apply(edit));
        Ok(())
    }
}

#[test]
fn a_run_names_each_member_and_only_the_first_failures() {
    let mut cluster = TwoMembers::new("items: 30, concurrency: 29");
    let (of_a, of_b) = (cluster.turn(0, 10), cluster.turn(1, 10));
    cluster.finish(1, &of_b[0], Outcome::Succeeded);
    of_a.iter().for_each(|work| cluster.finish(0, work, Outcome::Failed));
    [1, 0].into_iter().for_each(|member| _ = cluster.turn(member, 11));
    let entry = cluster.state.history.values().next().unwrap();
    assert_eq!(Vec::from_iter(&entry.names.members), ["a", "b"]);
    assert_eq!((entry.failed_items, &entry.names.failures), (29, &(0..20).collect()));
}

#[test]
fn a_cancelled_run_gives_out_no_more_and_ends_when_every_ticket_is_back() {
    for items in [5, 50] {
        let mut cluster =
            with_tickets(&format!("items: {items}, concurrency: 1, rerun_interrupted: true"));
        let (of_a, of_b) = (cluster.turn(0, 10), cluster.turn(1, 10));
        cluster.cancel().unwrap();
        cluster.finish(0, &of_a[0], Outcome::Failed);
        assert_eq!((cluster.turn(0, 11), cluster.history()), (vec![], vec![]));
        cluster.finish(1, &of_b[0], Outcome::Interrupted);
        assert_eq!((cluster.turn(1, 12), cluster.turn(0, 12)), (vec![], vec![]));
        let entry = cluster.state.history.values().next().unwrap();
        assert_eq!(
            (entry.outcome, entry.failed_items, entry.cancelled_items, entry.reissued_items),
            (Outcome::Interrupted, 1, items - 1, 0)
        );
        assert!(cluster.state.tickets.is_empty() && cluster.state.requirements.is_empty());
        assert_eq!(cluster.turn(0, 20).len(), 1);
    }
}

#[test]
fn a_cancellation_drops_what_is_owed_but_does_not_hide_a_success() {
    for (outcome, cancelled_items) in [(Outcome::Interrupted, 1), (Outcome::Succeeded, 0)] {
        let mut cluster = with_tickets("on_missed: run_once");
        let [work] = cluster.turn(0, 10).try_into().unwrap();
        cluster.turn(0, 20);
        cluster.cancel().unwrap();
        cluster.finish(0, &work, outcome);
        assert_eq!(cluster.turn(0, 21), []);
        let missed = (20, Outcome::Missed, 1);
        assert_eq!(cluster.history(), [missed, (10, outcome, 0), missed]);
        assert_eq!(cluster.state.history.values().nth(1).unwrap().cancelled_items, cancelled_items);
    }
}

#[test]
fn a_run_that_is_only_due_is_cancelled_before_it_starts() {
    let mut cluster = with_tickets("");
    assert_eq!(cluster.cancel().unwrap_err().to_string(), "j is not running");
    let change = request(&cluster.state, &cluster.config, "j", 2000).unwrap();
    change.edits.into_iter().for_each(|edit| _ = cluster.state.apply(edit));
    cluster.cancel().unwrap();
    assert_eq!(cluster.turn(0, 3), []);
    assert_eq!(cluster.history(), [(2, Outcome::Interrupted, 0)]);
}

#[test]
fn a_cancellation_is_refused_while_a_member_would_not_heed_it() {
    let mut cluster = TwoMembers::new("");
    cluster.turn(0, 10);
    let refusal = cluster.cancel().unwrap_err().to_string();
    assert!(refusal.contains("`cancel` is missing on a, b"), "{refusal}");
}
