//! This tree beside each released version. `make test-upgrade` runs these.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::{Value, json};

use crate::release::RELEASES;
use crate::requirements::{CAPABILITY, VERSION, lift, problems, require};
use crate::reshard::assert_has;
use crate::shelves::{CRAMPED, in_mid_merge, with_spilled_shard};
use crate::support::build::{Build, released_program};
use crate::support::outcome::Outcome;
use crate::support::rig::{Rig, SHARD_TOPICS, Setup};
use crate::support::{wait_for, wait_until};

const IDS: [&str; 3] = ["a", "b", "c"];

#[test]
#[ignore = "builds each release"]
fn a_loaded_cluster_rolls_forward_and_back_with_no_loss_duplicate_or_reordering() {
    for &commit in RELEASES {
        let (old, new) = (Build::Release(commit), Build::ThisTree);
        // Built before the load starts, so that no compiler competes with the members.
        for build in [old, new] {
            build.recorder();
            assert!(build.is_named_by(&build.nsqshard().arg("--version").succeeds()));
        }
        let mut rig = Rig::new(Setup::PLANNED);
        rig.build = old;
        rig.run(IDS.len());
        roll(&mut rig, old, new);
        roll(&mut rig, new, old);

        assert!(!rig.allowed.duplicates);
        let processes = BTreeSet::from_iter(rig.verify().iter().map(|call| call.member));
        assert_eq!(processes.len(), 3 * IDS.len(), "each process should have handled messages");
    }
}

#[test]
#[ignore = "builds the first release"]
fn the_first_releases_backlog_is_routed_though_the_upgrade_changes_source_channel() {
    let mut rig = Rig::new(Setup::PLANNED);
    rig.build = Build::Release("528a53e");
    rig.build.recorder();
    rig.run(1);
    rig.stop("a");
    rig.publish(500);
    rig.edit_config("topics: [in]", "topics: [in], channel: next");
    rig.build = Build::ThisTree;
    rig.start("a");
    rig.wait_for_notice("source.channel has changed");
    rig.verify();
}

#[test]
#[ignore = "builds the first release"]
fn the_first_release_takes_no_work_while_a_requirement_stands_and_joins_when_it_is_lifted() {
    let old = Build::Release("528a53e");
    old.recorder();
    let mut rig = Rig::running(Setup::PLANNED, 2);
    require(&rig, CAPABILITY, "shards/1");
    rig.build = old;
    let locked_out = rig.spawn("old", &[]);
    let refusal = "it has format 2, which needs a newer nsqshard";
    wait_until("the old member to refuse", || locked_out.process.log().contains(refusal));
    rig.command_of(old, &["destroy", "--yes"]).fails(refusal);
    assert_eq!(problems(&rig, "versions_locked_out").len(), 1);

    // The only follower goes, which leaves every shard for the taking.
    rig.stop("b");
    rig.settle();
    rig.wait_for_flow();
    assert!(rig.etcd.record("members/old").is_null());
    assert!(rig.calls().iter().all(|call| call.member != 2), "the old member handled a message");

    lift(&rig, CAPABILITY, "shards/1");
    rig.members.insert("old".to_owned(), locked_out);
    assert!(rig.settle().iter().all(|(owner, _)| owner == "old"));
    rig.wait_for_flow();
    let member = rig.status()["members"][1].take();
    assert_eq!(json!([member["version"], member["capabilities"]]), json!(["0.1.0", []]));
    assert_eq!(problems(&rig, "versions_locked_out"), [""; 0]);
    let mixed = format!("the members run mixed versions: 0.1.0 on old; {VERSION} on a");
    assert_eq!(problems(&rig, "mixed_versions"), [mixed]);
    assert!(!rig.allowed.duplicates);
    rig.verify();
}

#[test]
#[ignore = "builds the first release"]
fn packs_wait_for_the_first_release_to_leave_and_then_lock_it_out_until_the_shards_are_plain() {
    let old = Build::Release("528a53e");
    old.recorder();
    let mut rig = Rig::running(Setup::PLANNED, 1);
    rig.build = old;
    rig.start("old");
    rig.settle();
    let packed = |rig: &Rig| {
        let mut command = rig.command(&["reshard", "6"]);
        rig.launch(command.env("NSQSHARD_SHARDS__FORMAT", "packed"))
    };
    assert!(packed(&rig).error().contains("the capability `packs` is missing on old"));
    rig.stop("old");
    packed(&rig).output();
    rig.start("old");
    rig.members["old"].process.wait_for_log("it has format 2, which needs a newer nsqshard");
    rig.wait_for_flow();
    rig.reshard(6, &[]);
    assert!(rig.settle().iter().all(|(owner, _)| owner == "old"));
    rig.wait_for_flow();
    rig.verify();
}

#[test]
#[ignore = "builds the first release"]
fn a_key_of_several_paths_waits_for_the_first_release_to_leave_and_keeps_it_out_until_it_is_undone()
{
    let old = Build::Release("528a53e");
    old.recorder();
    let mut rig = Rig::running(Setup::PLANNED, 1);
    rig.build = old;
    rig.start("old");
    rig.settle();
    let reshard = |rig: &Rig| {
        let mut command = rig.command(&["reshard", "6"]);
        rig.launch(command.env("NSQSHARD_SOURCE__KEY__FIRST_OF[0]", "ID"))
    };
    assert!(reshard(&rig).error().contains("the capability `keys` is missing on old"));
    rig.stop("old");
    reshard(&rig).output();
    rig.start("old");
    rig.members["old"].process.wait_for_log("expected a string");
    rig.wait_for_flow();
    rig.reshard(6, &[]);
    assert!(rig.settle().iter().all(|(owner, _)| owner == "old"));
    rig.wait_for_flow();
    rig.verify();
}

#[test]
#[ignore = "builds the first release"]
fn shelves_lock_the_first_release_out_until_they_are_merged() {
    let old = Build::Release("528a53e");
    old.recorder();
    let mut rig = in_mid_merge(Setup { ttl: 15, ..CRAMPED });
    rig.build = old;
    rig.start("old");
    rig.members["old"].process.wait_for_log("it has format 2, which needs a newer nsqshard");
    rig.unblock("a");
    rig.produce(1000);
    assert!(rig.settle().iter().all(|(owner, _)| owner == "old"));
    rig.wait_for_flow();
    rig.verify();
}

#[test]
#[ignore = "builds the first release"]
fn no_shelf_is_created_beside_the_first_release_and_the_member_says_so() {
    let old = Build::Release("528a53e");
    old.recorder();
    let mut rig = with_spilled_shard(Setup { ttl: 15, ..CRAMPED });
    rig.build = old;
    let _router = rig.spawn("old", &[("NSQSHARD_LEADER_CONSUMES", "never")]);
    assert_eq!(rig.leader(), "old");
    rig.build = Build::ThisTree;
    rig.block("a");
    rig.start("a");
    rig.wait_for_notice("cannot be shelved: the capability `shelves` is missing on old");
    assert_has(&problems(&rig, "beyond_recovery")[0], &["the version of old allows no shelves"]);
    assert_eq!(rig.home.shelves().len(), 0);
    rig.unblock("a");
    rig.run_dry();
    assert_eq!(rig.calls().len() as u64, rig.position());
}

/// `tests/release/mod.rs` compiles the same program against this tree.
#[test]
#[ignore = "builds each release"]
fn the_program_that_guards_the_library_builds_against_its_own_release() {
    for &commit in RELEASES {
        let version = released_program(commit, "library").arg("--version").succeeds();
        assert!(Build::Release(commit).is_named_by(&version), "{version}");
    }
}

/// Replaces the members one by one: the first as a follower, the others while they lead.
fn roll(rig: &mut Rig, from: Build, to: Build) {
    rig.build = to;
    for (turn, id) in IDS.into_iter().enumerate() {
        let (replaced, waiting) = IDS.split_at(turn);
        assert_builds(rig, &[(replaced, to), (waiting, from)]);
        if let Some(replaced) = replaced.last() {
            for command_line in [from, to] {
                steer(rig, command_line, replaced, id);
                steer(rig, command_line, id, replaced);
            }
        } else {
            transfer(rig, from, waiting[1]);
        }
        assert_eq!(rig.leader() == id, turn > 0);
        rig.stop(id);
        rig.start(id);
        rig.settle();
        rig.wait_for_flow();
    }
    assert_builds(rig, &[(&IDS, to)]);
}

/// Goes by the user agent that each member gave nsqd.
#[track_caller]
fn assert_builds(rig: &Rig, expected: &[(&[&str], Build)]) {
    let agents = wait_for("every member to be subscribed", || {
        let topics = [rig.source.topics("in"), rig.home.topics(SHARD_TOPICS)].concat();
        let clients = topics.iter().filter_map(|it| it["channels"][0]["clients"].as_array());
        let agent = |client: &Value| {
            let (id, _) = client["client_id"].as_str()?.split_once('/')?;
            Some((id.to_owned(), client["user_agent"].as_str()?.to_owned()))
        };
        let agents = BTreeMap::from_iter(clients.flatten().filter_map(agent));
        agents.keys().eq(IDS).then_some(agents)
    });
    for (ids, build) in expected {
        assert!(ids.iter().all(|&id| build.is_named_by(&agents[id])), "{expected:?}: {agents:?}");
    }
}

fn transfer(rig: &Rig, command_line: Build, to: &str) {
    rig.command_of(command_line, &["transfer-leader", to]).succeeds();
    assert_eq!(rig.leader(), to);
    rig.settle();
}

/// Makes `leader` lead, then reads the status, cordons `follower` and pauses the cluster.
fn steer(rig: &Rig, command_line: Build, leader: &str, follower: &str) {
    let run = |arguments: &[&str]| rig.command_of(command_line, arguments).succeeds();
    let status = || serde_json::from_str::<Value>(&run(&["status", "--json"])).unwrap();
    transfer(rig, command_line, leader);
    let table = run(&["status"]);
    assert!(table.contains(&format!("leader {leader}")), "{table}");
    let members = status()["members"].take();
    assert!(members.as_array().unwrap().iter().map(|it| &it["id"]).eq(&IDS), "{members}");

    run(&["cordon", follower]);
    assert_eq!(rig.members[follower].metric("shards_owned"), 0.0);
    run(&["uncordon", follower]);
    rig.settle();

    run(&["pause"]);
    wait_until("the status to show the pause", || status()["paused"] == json!(true));
    wait_until("messages to wait at the source", || rig.source.total("in", "depth") > 300);
    run(&["resume"]);
    rig.wait_for_flow();
}
