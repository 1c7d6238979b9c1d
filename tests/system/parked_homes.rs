//! One of two homes is down, and the other's shards must flow.

use crate::reshard::assert_has;
use crate::support::rig::{Rig, Setup};
use crate::support::wait_until;

/// Shards 1 and 3 are on the second home. The router's window holds a second of messages at most.
fn with_two_homes() -> Rig {
    let settings = "window: {messages: 600}";
    let mut rig = Rig::new(Setup { shards: 4, settings, ttl: 3, ..Setup::STEADY });
    rig.add_home();
    rig.run(3);
    rig.allowed.duplicates = true;
    rig
}

/// Waits until the first home's shards handle new messages, with over 1,000 parked for the second.
#[track_caller]
pub fn wait_for_flow_past_parked(rig: &Rig) {
    let parked = || rig.members[&rig.leader()].metric("parked_home_messages");
    wait_until("a leader that runs", || rig.members.contains_key(&rig.leader()));
    wait_until("messages to be parked", || parked() > 1000.0);
    let from = rig.position();
    wait_until("the other shards to flow", || {
        let calls = rig.calls();
        [0, 2].iter().all(|&shard| calls.iter().any(|it| it.shard == shard && it.n >= from))
    });
}

#[test]
fn what_is_parked_for_a_home_reaches_it_in_order_whoever_leads_by_then() {
    let mut rig = with_two_homes();
    assert!(rig.more_homes[0].process.terminate().success());
    wait_for_flow_past_parked(&rig);
    rig.wait_for_notice(&format!("messages for the home {} are parked", rig.more_homes[0].tcp));
    rig.stop("a");
    wait_for_flow_past_parked(&rig);
    rig.kill(&rig.leader());
    wait_for_flow_past_parked(&rig);
    rig.more_homes[0].restart();
    wait_until("nothing to be parked, with the producer still on", || {
        rig.source.shelves().is_empty()
    });
    rig.wait_for_flow();
    rig.verify();
}

#[test]
fn a_frozen_home_is_parked_too() {
    let mut rig = with_two_homes();
    rig.more_homes[0].process.freeze();
    wait_for_flow_past_parked(&rig);
    rig.more_homes[0].process.signal(rustix::process::Signal::CONT);
    rig.wait_for_flow();
    rig.verify();
}

#[test]
fn an_abandoned_home_costs_only_what_it_held() {
    let mut rig = with_two_homes();
    let gone = rig.more_homes.remove(0);
    let (address, entry) = (gone.tcp.clone(), format!(", {}", gone.as_yaml()));
    rig.edit_config(&entry, "");
    assert_has(&rig.error(&["reshard", "4", "--abandon", &address]), &["it can be drained"]);
    drop(gone);
    rig.excuse_losses_so_far();
    wait_for_flow_past_parked(&rig);
    assert_has(&rig.error(&["reshard", "4"]), &[&format!("--abandon {address}")]);
    let given_up = format!("given up on {address}: the backlog of shards 1,3");
    assert_has(&rig.reshard(5, &["--abandon", &address]), &[&given_up, "done: 5 shards\n"]);
    rig.wait_for_flow();
    rig.verify();
}
