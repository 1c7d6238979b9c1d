//! Many shards and members, and the limits on both.

use std::process::Command;

use crate::reshard::assert_has;
use crate::standalone::Standalone;
use crate::support::crowd::{Crowd, Owners, moved};
use crate::support::metrics::metric;
use crate::support::process::{NSQSHARD, Process};
use crate::support::rig::{Rig, Setup};
use crate::support::{get, wait_until};

/// A withdrawal, a release, a grant and the taker's list, and a few events in all.
fn most_writes(moved: usize) -> u64 {
    4 * moved as u64 + 20
}

fn only_its_share_moves(shards: usize, members: usize) {
    let mut crowd = Crowd::new(shards, 30);
    (0..members).for_each(|n| crowd.start(&format!("m{n}")));
    let before = crowd.settle();
    let share = |owners: &Owners, id: &str| {
        Vec::from_iter((0..shards).filter(|&shard| owners[shard].0 == id))
    };

    let writes = crowd.writes_of(|crowd| {
        crowd.start("new");
        crowd.settle();
    });
    let joined = crowd.settle();
    assert_eq!(moved(&before, &joined), share(&joined, "new"));
    assert!(writes <= most_writes(shards / (members + 1)), "{writes} writes");

    let leaver = crowd.a_follower();
    let writes = crowd.writes_of(|crowd| {
        crowd.stop(&leaver);
        crowd.settle();
    });
    assert_eq!(moved(&joined, &crowd.settle()), share(&joined, &leaver));
    assert!(writes <= most_writes(shards.div_ceil(members + 1)), "{writes} writes");
}

#[test]
#[ignore = "slow"]
fn of_1024_shards_and_50_members_only_a_share_moves() {
    only_its_share_moves(1024, 50);
}

#[test]
#[ignore = "slow"]
fn a_share_may_be_larger_than_an_etcd_transaction() {
    only_its_share_moves(1024, 1);
}

#[test]
fn of_64_shards_and_5_members_only_a_share_moves() {
    only_its_share_moves(64, 5);
}

#[test]
fn more_than_the_limits_is_refused() {
    let rig = Rig::new(Setup::STEADY);
    let run = || rig.command(&["run", "--id=late", "--admin=127.0.0.1:0"]);
    let list = |count, item: fn(u16) -> String| Vec::from_iter((0..count).map(item)).join(",");
    for (name, value, fault) in [
        ("SHARDS__COUNT", "1025".to_owned(), "1025 must be from 1 to 1024"),
        ("SOURCE__TOPICS", list(65, |n| format!("t{n}")), "lists 65, and the limit is 64"),
        (
            "NSQ__NSQD",
            vec![rig.home.tcp.as_str(); 129].join(","),
            "lists 129, and the limit is 128",
        ),
    ] {
        assert_has(&rig.launch(run().env(format!("NSQSHARD_{name}"), value)).error(), &[fault]);
    }

    let mut first = rig.launch(&mut run());
    wait_until("a member's record", || !rig.etcd.records("members").is_empty());
    let record = rig.etcd.record("members/late").to_string();
    assert!(first.process.terminate().success());
    for id in (0..256).map(|n| format!("m{n}")) {
        rig.etcd.put(&format!("/nsqshard/test/members/{id}"), &record.replace("late", &id));
    }
    assert_has(&rig.launch(&mut run()).error(), &["has 256 members, which is the limit"]);
}

#[test]
fn the_open_file_limit_is_raised_or_else_named() {
    let solo = Standalone::new("{type: discard}");
    let under = |ulimit: &str| {
        let mut command = Command::new("sh");
        command.args(["-c", &format!("ulimit {ulimit} 100 && exec \"$@\""), "sh", NSQSHARD]);
        command.args(["run", "--standalone", "--config"]).arg(&solo.config);
        let member = Process::start(&mut command, solo.scratch.path(&format!("{ulimit}.log")));
        wait_until("the shards", || metric(&solo.admin, "shards_owned") == 6.0);
        member
    };
    let warning = "the open-file limit is too low: it is 100, and owning all 6 shards";
    let mut only_the_soft_limit = under("-Sn");
    assert!(only_the_soft_limit.terminate().success());
    assert!(!only_the_soft_limit.log().contains("open-file"));

    let both_limits = under("-n");
    both_limits.wait_for_log(warning);
    wait_until("the notice", || get(&solo.admin, "/v1/status").unwrap().contains(warning));
}
