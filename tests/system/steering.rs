//! Cordons, pauses and transfers under load, and the commands for watching them.

use std::fs::{self, File};
use std::process::{Command, Stdio};

use serde_json::{Value, json};

use crate::standalone::Standalone;
use crate::support::outcome::Outcome;
use crate::support::process::{NSQSHARD, Process, Scratch};
use crate::support::rig::{Rig, SHARD_TOPICS, Setup};
use crate::support::{let_pass, unix_nanos, wait_for, wait_until};

#[track_caller]
fn steer(rig: &Rig, line: &str) -> String {
    rig.command(&Vec::from_iter(line.split(' '))).succeeds()
}

#[track_caller]
fn refuses(rig: &Rig, line: &str, cause: &str) {
    rig.command(&Vec::from_iter(line.split(' '))).fails(cause);
}

/// Waits until these members, in order of id, consume this many shards each.
#[track_caller]
fn wait_for_shares(rig: &Rig, expected: &[usize]) {
    wait_until(&format!("shares of {expected:?}"), || {
        let status = rig.status();
        let members = status["members"].as_array().unwrap().iter();
        members.map(|it| it["shards"].as_array().unwrap().len()).eq(expected.iter().copied())
    });
}

/// Waits until no call has begun on the chosen shards for half a second, and returns since when.
#[track_caller]
fn wait_for_quiet(rig: &Rig, chosen: impl Fn(u64) -> bool) -> u64 {
    wait_for("dispatch to stop", || {
        let since = unix_nanos();
        let_pass(0.5);
        (calls_since(rig, since, &chosen) == 0).then_some(since)
    })
}

fn calls_since(rig: &Rig, since: u64, chosen: impl Fn(u64) -> bool) -> usize {
    rig.calls().iter().filter(|it| it.start >= since && chosen(it.shard)).count()
}

#[test]
fn a_cordon_outlasts_its_leader_and_a_restart_and_costs_nothing() {
    let mut rig = Rig::running(Setup::PLANNED, 3);
    assert_eq!(steer(&rig, "cordon b"), "b is cordoned, and neither leads nor consumes\n");
    assert_eq!(rig.members["b"].metric("shards_owned"), 0.0);
    wait_for_shares(&rig, &[0, 0, 6]);
    rig.wait_for_flow();

    steer(&rig, "cordon a");
    assert_eq!(rig.leader(), "c");
    rig.stop("b");
    rig.start("b");
    wait_for_shares(&rig, &[0, 0, 6]);
    rig.wait_for_flow();
    assert!(!rig.members["b"].process.log().contains("granted"));
    assert_eq!(steer(&rig, "status").matches("follower, cordoned").count(), 2);

    steer(&rig, "uncordon b");
    wait_for_shares(&rig, &[0, 6, 0]);
    steer(&rig, "uncordon a");
    wait_for_shares(&rig, &[3, 3, 0]);
    rig.wait_for_flow();
    rig.verify();
}

#[test]
fn with_every_member_cordoned_messages_wait_for_an_uncordon() {
    let mut rig = Rig::running(Setup::PLANNED, 2);
    let first = rig.command(&["cordon", "a"]).output().unwrap();
    assert!(first.status.success() && first.stderr.is_empty(), "{first:?}");
    let last = rig.command(&["cordon", "b"]).output().unwrap();
    assert!(last.status.success());
    assert!(
        String::from_utf8(last.stderr)
            .unwrap()
            .contains("Without b no member works, so the whole cluster stops")
    );
    refuses(&rig, "transfer-leader", "there is no leader");
    wait_until("a backlog", || rig.source.backlog("in") > 300);
    ["uncordon a", "uncordon b"].into_iter().for_each(|line| _ = steer(&rig, line));
    rig.wait_for_flow();
    rig.verify();
}

#[test]
fn a_pause_stops_routing_and_dispatch_and_outlasts_its_leader() {
    let mut rig = Rig::running(Setup::PLANNED, 3);
    // So that the pause finds messages held, which the moves below must put back in order.
    ["b", "c"].into_iter().for_each(|id| rig.block(id));
    ["b", "c"].into_iter().for_each(|id| rig.wait_until_holding(id, 300));
    assert_eq!(steer(&rig, "pause"), "paused the cluster\n");
    wait_until("routing to stop", || rig.status()["routing"] == false);
    ["b", "c"].into_iter().for_each(|id| rig.unblock(id));
    let since = wait_for_quiet(&rig, |_| true);
    let routed = rig.home.total(SHARD_TOPICS, "message_count");
    assert!(rig.home.backlog(SHARD_TOPICS) > 0);
    refuses(&rig, "resume --shard 1", "the whole cluster is paused");

    rig.stop("a");
    rig.settle();
    let_pass(0.5);
    assert_eq!(calls_since(&rig, since, |_| true), 0);
    assert_eq!(rig.home.total(SHARD_TOPICS, "message_count"), routed);
    assert!(steer(&rig, "status").contains("! the cluster is paused"));

    steer(&rig, "resume");
    rig.wait_for_flow();
    rig.verify();
}

#[test]
fn one_paused_shard_holds_up_no_other_and_stays_paused_when_it_moves() {
    let mut rig = Rig::running(Setup::PLANNED, 3);
    let (owner, _) = rig.settle().swap_remove(2);
    assert_eq!(steer(&rig, "pause --shard 2"), "paused shard 2\n");
    let since = wait_for_quiet(&rig, |shard| shard == 2);

    steer(&rig, &format!("transfer-leader {owner}"));
    assert_ne!(rig.settle()[2].0, owner);
    let moved = unix_nanos();
    wait_until("the other shards to flow", || {
        [0, 1, 3, 4, 5].into_iter().all(|shard| calls_since(&rig, moved, |it| it == shard) > 50)
    });
    assert_eq!(calls_since(&rig, since, |shard| shard == 2), 0);
    assert!(steer(&rig, "status").contains("! paused shards: 2"));

    steer(&rig, "resume --shard 2");
    rig.wait_for_flow();
    rig.verify();
}

#[test]
fn leadership_goes_where_it_is_sent_and_a_refused_command_stores_nothing() {
    let mut rig = Rig::running(Setup::PLANNED, 3);
    assert_eq!(steer(&rig, "transfer-leader a"), "a leads already\n");
    for heir in ["c", "b", "a"] {
        assert_eq!(steer(&rig, &format!("transfer-leader {heir}")), format!("{heir} leads\n"));
        assert_eq!(rig.leader(), heir);
        rig.wait_for_flow();
    }
    steer(&rig, "cordon c");
    assert_eq!(steer(&rig, "transfer-leader"), "b leads\n");
    steer(&rig, "cordon a");

    let stored = rig.etcd.record("controls");
    for (line, cause) in [
        ("transfer-leader c", "c cannot lead: it is cordoned"),
        ("transfer-leader", "no member but b can lead"),
        ("transfer-leader x", "there is no member \"x\"; the members are a, b, c"),
        ("cordon x", "there is no member \"x\""),
        ("uncordon x", "there is no member \"x\""),
        ("pause --shard 6", "there is no shard 6; the last is 5"),
        ("resume --shard 6", "there is no shard 6"),
    ] {
        refuses(&rig, line, cause);
    }
    assert_eq!(rig.etcd.record("controls"), stored);

    // A transfer is spent once it is made, and so does not bind the next election.
    steer(&rig, "uncordon a");
    steer(&rig, "transfer-leader a");
    steer(&rig, "uncordon c");
    rig.stop("a");
    let successor = wait_for("a successor", || Some(rig.leader()).filter(|id| id != "a"));
    rig.start("a");
    rig.verify();
    assert_eq!(rig.leader(), successor);
}

#[test]
#[ignore = "slow"]
fn cordons_and_pauses_outlast_a_leader_that_crashes() {
    let mut rig = Rig::running(Setup::QUICK, 3);
    ["cordon b", "pause --shard 0"].into_iter().for_each(|line| _ = steer(&rig, line));
    let since = wait_for_quiet(&rig, |shard| shard == 0);
    rig.kill("a");
    wait_until("c to lead", || rig.leader() == "c");
    wait_for_shares(&rig, &[0, 6]);
    let elected = unix_nanos();
    wait_until("the other shard to flow", || calls_since(&rig, elected, |it| it == 1) > 100);
    assert_eq!(calls_since(&rig, since, |shard| shard == 0), 0);
    ["uncordon b", "resume"].into_iter().for_each(|line| _ = steer(&rig, line));
    rig.verify();
}

#[test]
fn a_standalone_member_is_steered_through_its_admin_port() {
    let solo = Standalone::new("{type: discard}");
    assert!(solo.error(&["pause"]).contains("no standalone member answers"));
    let member = solo.run(Stdio::null());
    member.wait_for_log("router: granted");
    assert!(solo.error(&["transfer-leader"]).contains("no member but solo can lead"));
    for (stop, go_on) in
        [(&["pause"][..], &["resume"][..]), (&["cordon", "solo"], &["uncordon", "solo"])]
    {
        solo.output(stop);
        wait_until("the router to leave", || solo.nsqd.total("in", "client_count") == 0);
        solo.nsqd.publish("in", r#"{"ID":1}"#);
        assert_eq!(solo.nsqd.backlog("in"), 1);
        solo.output(go_on);
        wait_until("the message to be handled", || solo.nsqd.backlog("") == 0);
    }
}

#[test]
fn a_watched_status_follows_the_cluster_through_an_outage() {
    let mut rig = Rig::new(Setup::PLANNED);
    let watch = |name: &str, arguments: &[&str]| {
        let out = rig.scratch.path(name);
        let mut command = rig.command(arguments);
        command.stdout(File::create(&out).unwrap());
        let process = Process::start(&mut command, out.with_extension("log"));
        (process, move || fs::read_to_string(&out).unwrap())
    };
    let (_text_watch, text) = watch("text", &["status", "--watch"]);
    let (_json_watch, lines) = watch("json", &["status", "--watch", "--json"]);
    let latest = || {
        let lines = lines();
        let last = lines.rsplit_once('\n').and_then(|(whole, _)| whole.lines().last());
        last.map_or(Value::Null, |line| serde_json::from_str(line).unwrap())
    };
    wait_until("the empty cluster", || text().contains("leader none"));
    rig.start("a");
    wait_until("the leader", || text().contains("leader a") && latest()["leader"] == json!("a"));
    rig.etcd.nodes[0].process.kill();
    wait_until("the outage", || text().contains("! etcd at") && latest()["error"].is_string());
    rig.etcd.nodes[0].restart();
    wait_until("the cluster again", || latest()["leader"] == "a");
    assert!(!text().contains('\x1b'), "a file is no screen to clear");

    let mut unread = rig.command(&["status", "--watch"]);
    unread.stdout(std::io::pipe().unwrap().1);
    assert!(Process::start(&mut unread, rig.scratch.path("unread.log")).exit().success());
}

#[test]
fn completions_need_no_config_and_bash_can_use_them() {
    let scratch = Scratch::new();
    let script = |shell| {
        Command::new(NSQSHARD).current_dir(scratch.path("")).args(["completions", shell]).succeeds()
    };
    assert!(["zsh", "fish"].into_iter().all(|shell| script(shell).contains("transfer-leader")));
    let complete = r#"source "$0"; COMP_WORDS=(nsqshard unc); COMP_CWORD=1
        _nsqshard nsqshard unc nsqshard; echo "${COMPREPLY[@]}""#;
    let mut bash = Command::new("bash");
    bash.args(["-c", complete]).arg(scratch.write("nsqshard.bash", script("bash")));
    assert_eq!(bash.succeeds(), "uncordon\n");
}
