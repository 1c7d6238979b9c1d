//! etcd that is cut off, stopped, rolled back or losing nodes.

use std::process::Command;

use crate::support::proxy::Link;
use crate::support::rig::{Rig, Setup};
use crate::support::{get, let_pass, wait_until};

fn wait_until_fenced(rig: &mut Rig, id: &str) {
    rig.allowed.duplicates = true;
    wait_until("a member to fence itself", || rig.members[id].metric("fenced_total") > 0.0);
}

#[test]
fn a_member_cut_from_etcd_stops_before_its_shards_are_granted_elsewhere() {
    let mut rig = Rig::running(Setup::QUICK, 3);
    rig.members["b"].etcd_proxies[0].set(Link::Frozen);
    // The lease ends early, so only the leader's fencing clock holds the next grant back.
    let lease = rig.etcd.record("members/b")["incarnation"]["lease"].clone();
    rig.etcd.call("lease/revoke", &serde_json::json!({"ID": lease}));
    let cut_off = rig.members.remove("b").unwrap();
    rig.settle();
    assert_eq!(cut_off.metric("fenced_total"), 1.0);
    rig.wait_for_flow();
    assert!(get(&cut_off.admin, "/healthz").is_some() && get(&cut_off.admin, "/readyz").is_none());

    // Its watch cannot resume from where it was.
    rig.etcd.compact();
    cut_off.etcd_proxies[0].set(Link::Open);
    rig.members.insert("b".to_owned(), cut_off);
    rig.allowed.duplicates = true;
    rig.verify();
}

#[test]
fn a_fenced_member_requeues_what_it_holds() {
    let mut rig = Rig::running(Setup::QUICK, 2);
    rig.block("b");
    rig.wait_until_holding("b", 300);
    rig.members["b"].etcd_proxies[0].set(Link::Cut);
    wait_until_fenced(&mut rig, "b");
    wait_until("the requeues", || rig.home.total("test.shard.", "requeue_count") >= 300);
    rig.unblock("b");
    rig.members["b"].etcd_proxies[0].set(Link::Open);
    rig.verify();
}

#[test]
fn a_follower_whose_lease_expired_does_not_lead_on_it() {
    let mut rig = Rig::running(Setup::QUICK, 3);
    rig.freeze("b");
    rig.etcd.wait_until_gone("b");
    rig.kill("a");
    rig.thaw("b");
    rig.wait_for_flow();
    rig.verify();
    let leader = rig.etcd.record("leader");
    assert_eq!(
        leader["lease"],
        rig.etcd.record(&format!("members/{}", rig.leader()))["incarnation"]["lease"]
    );
    assert_eq!(rig.members.values().map(|member| member.metric("leader")).sum::<f64>(), 1.0);
}

/// Runs `fault` on a leader and three owners. Only a change of leader may move shards: its own.
fn members_regain_their_shards(fault: impl FnOnce(&mut Rig)) {
    let mut rig = Rig::running(Setup { shards: 12, ..Setup::QUICK }, 4);
    let before = rig.settle();
    fault(&mut rig);
    ["a", "b", "c", "d"].into_iter().for_each(|id| wait_until_fenced(&mut rig, id));
    rig.wait_for_flow();
    let after = rig.settle();
    assert!(std::iter::zip(&before, &after).all(|(old, new)| old.1 < new.1), "epochs rise");
    let regained = std::iter::zip(&before, &after).filter(|(old, new)| old.0 == new.0).count();
    assert!(regained >= 8, "{before:?} became {after:?}");
    rig.verify();
}

#[test]
fn revoking_every_lease_loses_nothing() {
    members_regain_their_shards(|rig| rig.etcd.revoke_every_lease());
}

#[test]
#[ignore = "slow"]
fn stopping_etcd_for_30_seconds_loses_nothing() {
    members_regain_their_shards(|rig| {
        rig.etcd.nodes[0].process.terminate();
        let_pass(30.0);
        rig.etcd.nodes[0].restart();
    });
}

fn no_shard_moves(fault: impl FnOnce(&mut Rig)) {
    let mut rig = Rig::running(Setup { etcd_nodes: 3, ..Setup::STEADY }, 3);
    let before = rig.settle();
    let unrenewed = rig.etcd.grant_lease(rig.setup.ttl);
    fault(&mut rig);
    rig.etcd.wait_for_lease_to_end(&unrenewed);
    rig.wait_for_flow();
    assert_eq!(rig.settle(), before);
    rig.members.values().for_each(|member| assert_eq!(member.metric("fenced_total"), 0.0));
    // Watches work too.
    rig.stop("b");
    rig.verify();
}

#[test]
fn an_etcd_election_moves_no_shard() {
    no_shard_moves(|rig| {
        let leading = rig.etcd.leading_node();
        rig.etcd.nodes[leading].process.kill();
    });
}

#[test]
fn a_silent_endpoint_is_left_within_the_ttl() {
    no_shard_moves(|rig| {
        rig.members.values().for_each(|member| member.etcd_proxies[0].set(Link::Frozen))
    });
}

#[test]
fn epochs_rise_after_etcd_is_restored_and_after_it_is_emptied() {
    let mut rig = Rig::running(Setup::QUICK, 3);
    rig.allowed.duplicates = true;
    let (data, snapshot) = (rig.etcd.nodes[0].data.clone(), rig.scratch.path("snapshot"));
    rig.etcd.nodes[0].process.terminate();
    assert!(Command::new("cp").arg("-r").args([&data, &snapshot]).status().unwrap().success());
    rig.etcd.nodes[0].restart();
    rig.stop("b");
    rig.start("b");
    rig.members["b"].process.wait_for_log("granted");
    rig.wait_for_flow();

    for (noticed, restore) in [(1, true), (2, false)] {
        let before = rig.settle();
        rig.etcd.nodes[0].process.kill();
        std::fs::remove_dir_all(&data).unwrap();
        if restore {
            std::fs::rename(&snapshot, &data).unwrap();
        }
        rig.etcd.nodes[0].restart();
        let log = || rig.members["a"].process.log();
        wait_until("the rollback to be noticed", || {
            log().matches("emptied or restored").count() == noticed
        });
        wait_until("higher epochs", || {
            std::iter::zip(&before, rig.settle()).all(|(old, new)| old.1 < new.1)
        });
        rig.wait_for_flow();
    }
    rig.verify();
}

#[test]
fn a_member_that_cannot_read_a_record_stops_and_names_it() {
    let mut rig = Rig::running(Setup::STEADY, 1);
    let key = "/nsqshard/test/assignments/x";
    rig.etcd.put(key, r#"{"format":2}"#);
    wait_until_fenced(&mut rig, "a");
    rig.members["a"].process.wait_for_log("assignments/x\": it has format 2");
    rig.etcd.delete(key);
    rig.wait_for_flow();
    rig.verify();
}
