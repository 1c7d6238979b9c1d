//! `handler.rate`, across members.

use crate::support::history::Call;
use crate::support::rig::{Rig, Setup};
use crate::support::wait_until;

const RATE: f64 = 100.0;

fn limited() -> Rig {
    let rig = Rig::new(Setup::STEADY);
    rig.edit_config("type: stdout", "type: stdout, rate: 100");
    rig.edit_config("cluster: test", "cluster: test\ndrain_timeout: 1s");
    rig
}

fn shares(rig: &Rig) -> Vec<f64> {
    rig.members.values().map(|it| it.metric("handler_rate_share")).collect()
}

/// A busy machine may start a call late, so this looks at 4 s at a time.
#[track_caller]
fn assert_within_the_rate(calls: &[Call]) {
    let mut starts = Vec::from_iter(calls.iter().map(|it| it.start));
    starts.sort_unstable();
    let in_window =
        |first: usize| starts[first..].partition_point(|&it| it < starts[first] + 4_000_000_000);
    let most = (0..starts.len()).map(in_window).max().unwrap();
    assert!(most as f64 <= 4.2 * RATE, "{most} calls in 4 s");
}

#[test]
fn the_cluster_keeps_to_it_while_members_join_leave_and_crash() {
    let mut rig = limited();
    rig.run(3);
    let uses_it_all = |rig: &Rig| {
        let before = rig.calls().len();
        wait_until("the whole rate to be shared out", || {
            shares(rig).iter().sum::<f64>() > 0.95 * RATE && rig.calls().len() > before + 200
        });
    };
    uses_it_all(&rig);
    rig.start("d");
    rig.settle();
    rig.stop("b");
    uses_it_all(&rig);
    rig.kill("c");
    rig.settle();
    uses_it_all(&rig);
    assert!(!rig.status().to_string().contains("is stuck"));
    assert_within_the_rate(&rig.calls());

    rig.edit_config(", rate: 100", "");
    rig.verify();
    wait_until("the record to go", || rig.etcd.record("rate").is_null());
}

#[test]
fn one_shard_with_all_the_traffic_gets_nearly_all_of_it_and_a_reload_changes_it() {
    let mut rig = limited();
    rig.key_of = |_| 0;
    ["a", "b", "c", "d"].iter().for_each(|id| rig.start(id));
    rig.settle();
    rig.publish(6000);
    let largest = |rig: &Rig| shares(rig).into_iter().fold(0.0, f64::max);
    wait_until("the rate to move", || largest(&rig) > 0.9 * RATE && rig.calls().len() > 500);
    assert_within_the_rate(&rig.calls());
    rig.edit_config("rate: 100", "rate: 1000");
    wait_until("the new rate", || largest(&rig) > 5.0 * RATE);
    rig.verify();
}

#[test]
fn status_names_a_member_that_has_no_rate() {
    let mut rig = Rig::new(Setup::PLANNED);
    rig.edit_config("cluster: test", "cluster: test\nleader_consumes: always");
    rig.start("a");
    let _limited = rig.spawn("b", &[("NSQSHARD_HANDLER__RATE", "100")]);
    rig.wait_for_notice("handler.rate: not kept, since it is not set on a");
}
