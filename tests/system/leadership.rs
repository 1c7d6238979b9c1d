//! A leader that stands for something else: probe, rank, hooks, grace and the state file.

use std::fs;
use std::sync::{Arc, Mutex};

use nsqshard::{Config, Failure, Leadership};
use serde_json::{Value, json};
use tokio::runtime::Runtime;

use crate::support::hooked::{Hooked, Hooks};
use crate::support::process::free_address;
use crate::support::proxy::Link;
use crate::support::rig::{Rig, Setup};
use crate::support::{get, let_pass, wait_for, wait_until};

/// For tests in which no lease ends, however busy the machine.
const LONG_TTL: u64 = 30;
const SHORT_TTL: u64 = 3;
const PROBE: &str = "probe: {run: PROBE, interval: 100ms, failures: 3, timeout: 20s}";

#[test]
fn a_transfer_demotes_then_promotes_then_tells_followers_and_applications() {
    let cluster = Hooked::new(LONG_TTL, "demote_timeout: 30s").led_by_first("abc");
    let (hooks, first) = (&cluster.hooks, cluster.wait_for_leader("a"));
    let known = json!({"leader": "a", "address": "db-a", "epoch": first});
    assert_eq!(["a", "b"].map(|id| cluster.ask(id)), [(200, known.clone()), (503, known)]);

    hooks.set("a.demote.hold");
    hooks.set("c.promote.hold");
    std::thread::scope(|scope| {
        let transfer = scope.spawn(|| cluster.run(&["transfer-leader", "c"]));
        hooks.nth(5, "a demote waits");
        assert_eq!(cluster.ask("a").0, 503);
        hooks.clear("a.demote.hold");
        hooks.nth(5, "c promote waits");
        let unknown = json!({"leader": null, "address": null, "epoch": null});
        assert_eq!(
            (cluster.ask("c"), cluster.etcd.record("primary")),
            ((503, unknown), Value::Null)
        );
        assert!(!transfer.is_finished());
        hooks.clear("c.promote.hold");
        assert_eq!(transfer.join().unwrap(), (true, "c leads\n".to_owned()));
    });

    let (second, promoted) = (cluster.wait_for_leader("c"), hooks.nth(1, "c promote ends"));
    let followed = [hooks.nth(1, "a follow starts"), hooks.nth(2, "b follow starts")];
    for note in followed.iter().chain([&promoted]) {
        assert_eq!((&*note.leader, &*note.address, note.epoch), ("c", "db-c", second));
        assert!(note.line >= promoted.line);
    }
    let record = cluster.etcd.record("primary");
    assert_eq!(
        json!([record["id"], record["address"], record["epoch"]]),
        json!(["c", "db-c", second])
    );

    // What the web page sends.
    cluster.steer("a", &json!({"action": "transfer_leader", "to": "b"}));
    cluster.wait_for_leader("b");
    let (succeeded, said) = cluster.run(&["transfer-leader", "z"]);
    assert!(!succeeded && said.contains("the members are a, b, c"), "{said}");
    assert_eq!(hooks.promotions(), "acb");
    hooks.assert_one_leader_at_a_time();
}

#[test]
fn sigterm_demotes_first_and_a_demotion_that_hangs_is_killed() {
    let mut cluster = Hooked::new(LONG_TTL, "demote_timeout: 2s").led_by_first("ab");
    cluster.hooks.set("a.demote.hold");
    assert!(cluster.members.remove("a").unwrap().process.terminate().success());
    cluster.wait_for_leader("b");
    assert!(cluster.members.remove("b").unwrap().process.terminate().success());
    assert_eq!(cluster.etcd.record("primary"), Value::Null);
    assert_eq!(["a", "b"].map(|id| cluster.hooks.all(&format!("{id} demote ends")).len()), [0, 1]);
    cluster.hooks.assert_one_leader_at_a_time();
}

#[test]
fn a_leader_that_is_cut_off_is_demoted_by_its_own_clock_before_the_next_is_promoted() {
    let cluster = Hooked::new(SHORT_TTL, "demote_timeout: 2s").led_by_first("ab");
    // It uses all of its time, which ends well after the lease.
    cluster.hooks.set("a.demote.hold");
    cluster.link("a", Link::Frozen);
    cluster.wait_for_leader("b");
    let (status, body) = cluster.ask("a");
    assert_eq!((status, &body["leader"]), (503, &Value::Null));

    cluster.link("a", Link::Open);
    assert_eq!(cluster.hooks.nth(1, "a follow ends").leader, "b");
    assert_eq!(cluster.hooks.promotions(), "ab");
    cluster.hooks.assert_one_leader_at_a_time();
}

#[test]
fn a_member_whose_probe_fails_steps_down_and_stays_out_until_it_passes() {
    let cluster = Hooked::new(LONG_TTL, PROBE).led_by_first("ab");
    let hooks = &cluster.hooks;
    hooks.set("a.probe.fail");
    cluster.wait_for_leader("b");
    assert!(hooks.nth(3, "a probe fails").line < hooks.nth(1, "a demote starts").line);
    cluster.wait_for_notice("b", "since the probe fails");
    let (succeeded, said) = cluster.run(&["transfer-leader", "a"]);
    assert!(!succeeded && said.contains("a cannot lead"), "{said}");

    hooks.set("b.probe.fail");
    hooks.nth(1, "b demote ends");
    hooks.more(5, "a probe fails");
    assert_eq!((hooks.promotions(), hooks.all("a follow").len()), ("ab".to_owned(), 0));
    hooks.clear("a.probe.fail");
    cluster.wait_for_leader("a");

    // A service that has been down is told again whom to follow.
    for n in [2, 3] {
        hooks.clear("b.probe.fail");
        assert_eq!(hooks.nth(n, "b follow ends").leader, "a");
        hooks.set("b.probe.fail");
        hooks.more(4, "b probe fails");
    }
    hooks.assert_one_leader_at_a_time();
}

#[test]
fn a_blip_of_the_probe_or_of_etcd_causes_no_switch() {
    let settings = "probe: {run: PROBE, interval: 100ms, failures: 2, timeout: 20s}";
    let ttl = 6;
    let cluster = Hooked::new(ttl, settings).led_by_first("ab");
    let (hooks, epoch) = (&cluster.hooks, cluster.wait_for_leader("a"));
    // Failures that are not in a row do not add up.
    for n in 1..=3 {
        hooks.set("a.probe.fail-once");
        hooks.nth(n, "a probe fails");
        hooks.more(1, "a probe ends");
    }
    cluster.link("a", Link::Cut);
    let unrenewed = cluster.etcd.grant_lease(ttl);
    cluster.members["a"].process.wait_for_log("a heartbeat failed");
    cluster.link("a", Link::Open);
    cluster.etcd.wait_for_lease_to_end(&unrenewed);
    assert_eq!(cluster.wait_for_leader("a"), epoch);
    assert_eq!((hooks.promotions(), hooks.all("demote").len()), ("a".to_owned(), 0));
}

#[test]
fn each_election_reads_the_ranks_afresh_and_none_displaces_a_leader() {
    let cluster = Hooked::new(LONG_TTL, &format!("rank: RANK, rank_timeout: 20s, {PROBE}"));
    [("a", 1), ("b", 20), ("c", 100)].into_iter().for_each(|(id, n)| cluster.hooks.rank(id, n));
    let cluster = cluster.led_by_first("abc");
    let hooks = &cluster.hooks;
    hooks.more(15, "c probe ends");
    assert_eq!(hooks.promotions(), "a");

    // The best is the slowest to answer, and is waited for.
    hooks.set("c.rank.hold");
    hooks.set("a.probe.fail");
    hooks.nth(1, "b rank ends");
    hooks.more(5, "c rank waits");
    hooks.clear("c.rank.hold");
    cluster.wait_for_leader("c");
    assert!(hooks.nth(1, "a demote ends").line < hooks.nth(1, "b rank starts").line);

    hooks.rank("a", 10);
    hooks.rank("b", -5);
    hooks.clear("a.probe.fail");
    cluster.wait_until_fit("a");
    assert_eq!(cluster.run(&["transfer-leader"]), (true, "a leads\n".to_owned()));

    hooks.rank("c", "soon");
    hooks.set("a.probe.fail");
    cluster.wait_for_leader("b");
    cluster.wait_for_notice("b", "not a whole number");
    assert_eq!(hooks.promotions(), "acab");
    hooks.assert_one_leader_at_a_time();
}

#[test]
fn a_silent_member_holds_up_an_election_for_less_than_its_lease() {
    let cluster = Hooked::new(120, "rank: RANK, rank_timeout: 1s");
    [("a", 1), ("b", 2), ("c", 3)].into_iter().for_each(|(id, n)| cluster.hooks.rank(id, n));
    let mut cluster = cluster.led_by_first("abc");
    cluster.members["c"].process.freeze();
    cluster.members.remove("a").unwrap().process.terminate();
    cluster.wait_for_leader("b");
    assert!(!cluster.etcd.record("members/c").is_null());
}

#[test]
fn a_failed_promotion_is_undone_and_given_up_and_a_failed_follow_is_tried_again() {
    let cluster = Hooked::new(LONG_TTL, "").led_by_first("ab");
    let hooks = &cluster.hooks;
    hooks.set("b.promote.fail");
    hooks.set("b.follow.fail");
    let (succeeded, said) = cluster.run(&["transfer-leader", "b"]);
    assert!(!succeeded && said.contains("b did not take over, and a leads"), "{said}");
    cluster.members["b"]
        .process
        .wait_for_log("on_promote: it ended with exit status: 1: \"told to fail\"");
    assert!(hooks.all("a follow").is_empty(), "a member that was never promoted was followed");

    hooks.nth(2, "b follow fails");
    hooks.clear("b.follow.fail");
    assert_eq!(hooks.nth(2, "b follow ends").epoch, cluster.wait_for_leader("a"));
    hooks.clear("b.promote.fail");
    cluster.wait_until_fit("b");
    assert_eq!(cluster.run(&["transfer-leader", "b"]), (true, "b leads\n".to_owned()));
    hooks.assert_one_leader_at_a_time();
}

#[test]
#[ignore = "slow"]
fn within_the_grace_period_the_last_leader_has_first_claim_and_after_it_not() {
    let mut cluster = Hooked::new(SHORT_TTL, "grace: 8s, demote_timeout: 500ms").led_by_first("ab");
    let vanish = |cluster: &Hooked| {
        cluster.etcd.wait_until_gone("a");
        let_pass(2.0);
    };
    cluster.link("a", Link::Cut);
    vanish(&cluster);
    cluster.link("a", Link::Open);
    cluster.wait_for_leader("a");

    cluster.kill("a");
    vanish(&cluster);
    cluster.start("a");
    cluster.wait_for_leader("a");

    cluster.kill("a");
    cluster.wait_for_leader("b");
    assert_eq!(cluster.hooks.promotions(), "aaab");
}

fn with_state_files(ttl: u64, settings: &str) -> Hooked {
    let mut cluster = Hooked::new(ttl, settings);
    cluster.state_files = true;
    cluster
}

#[test]
fn a_leader_that_restarts_within_its_ttl_carries_on_and_no_hook_runs() {
    let mut cluster = with_state_files(LONG_TTL, PROBE).led_by_first("ab");
    let epoch = cluster.wait_for_leader("a");
    let mut twin = cluster.spawn("a");
    assert!(!twin.process.exit().success());
    assert!(twin.process.log().contains("another process has locked it"));

    for _ in 0..2 {
        cluster.kill("a");
        cluster.start("a");
        assert_eq!(cluster.wait_for_leader("a"), epoch);
        cluster.hooks.more(3, "a probe ends");
    }
    let mut calls = cluster.hooks.all("starts");
    calls.retain(|note| !note.what.contains("probe"));
    assert_eq!(
        Vec::from_iter(calls.iter().map(|it| &it.what)),
        ["a promote starts", "b follow starts"]
    );

    // It holds the leadership in full, so it can also give it up.
    assert!(cluster.members.remove("a").unwrap().process.terminate().success());
    cluster.wait_for_leader("b");
    assert_eq!(fs::read(cluster.scratch.path("a.state")).unwrap(), b"");
    cluster.hooks.assert_one_leader_at_a_time();
}

#[test]
fn a_leader_that_restarts_too_late_demotes_before_it_follows() {
    let mut cluster = with_state_files(SHORT_TTL, "demote_timeout: 1s").led_by_first("ab");
    let epoch = cluster.wait_for_leader("a");
    cluster.kill("a");
    cluster.wait_for_leader("b");
    cluster.start("a");
    let (followed, demoted) =
        (cluster.hooks.nth(1, "a follow starts"), cluster.hooks.all("a demote ends"));
    assert!(demoted[0].line < followed.line && demoted[0].epoch == epoch);
}

#[test]
fn a_restarted_leader_that_cannot_reach_etcd_demotes_on_time_or_on_sigterm() {
    for (ttl, terminated) in [(5, false), (60, true)] {
        let mut cluster = with_state_files(ttl, "demote_timeout: 1s").led_by_first("ab");
        cluster.kill("a");
        let_pass(2.0);
        let mut restarted = cluster.spawn_behind("a", Link::Frozen);
        if terminated {
            wait_for("the member", || get(&restarted.admin, "/healthz"));
            assert!(restarted.process.terminate().success());
            assert_eq!(cluster.hooks.all("a demote ends").len(), 1);
        } else {
            cluster.wait_for_leader("b");
            cluster.hooks.assert_one_leader_at_a_time();
        }
    }
}

#[test]
fn a_probe_failure_that_etcd_never_heard_of_still_ends_the_leadership() {
    let cluster = Hooked::new(LONG_TTL, PROBE).led_by_first("ab");
    cluster.hooks.nth(1, "a probe promoted");
    cluster.link("a", Link::Cut);
    cluster.hooks.set("a.probe.fail");
    cluster.hooks.nth(4, "a probe fails");
    cluster.hooks.clear("a.probe.fail");
    cluster.hooks.more(2, "a probe ends");
    cluster.link("a", Link::Open);
    cluster.hooks.nth(2, "promote ends");
    cluster.hooks.assert_one_leader_at_a_time();
}

#[test]
fn a_member_without_its_lease_follows_nobody() {
    let cluster = Hooked::new(SHORT_TTL, PROBE).led_by_first("ab");
    cluster.link("b", Link::Frozen);
    cluster.members["b"].process.wait_for_log("the lease is lost");
    let before = cluster.hooks.all("b follow starts").len();
    cluster.hooks.set("b.probe.fail");
    cluster.hooks.nth(4, "b probe fails");
    cluster.hooks.clear("b.probe.fail");
    cluster.hooks.more(3, "b probe ends");
    assert_eq!(cluster.hooks.all("b follow starts").len(), before);
    cluster.link("b", Link::Open);
    cluster.hooks.nth(before + 1, "b follow ends");
}

#[test]
fn a_promotion_that_a_crash_cut_short_is_undone_and_not_resumed() {
    let mut cluster = with_state_files(SHORT_TTL, "demote_timeout: 1s");
    cluster.hooks.set("a.promote.hold");
    cluster.start("a");
    let first = cluster.hooks.nth(1, "a promote waits").epoch;
    cluster.kill("a");
    cluster.start("a");
    cluster.hooks.nth(1, "a demote ends");
    cluster.hooks.clear("a.promote.hold");
    assert!(cluster.wait_for_leader("a") > first);
    cluster.hooks.assert_one_leader_at_a_time();
}

#[test]
fn a_state_file_that_holds_something_else_is_refused_and_left_alone() {
    let cluster = with_state_files(LONG_TTL, "");
    let path = cluster.scratch.write("a.state", "my notes");
    let mut member = cluster.spawn("a");
    assert!(!member.process.exit().success());
    assert!(member.process.log().contains("leadership.state_file: cannot use"));
    assert_eq!(fs::read(path).unwrap(), b"my notes");
}

#[test]
fn beside_a_stream_hooks_move_the_leader_with_no_duplicate() {
    let mut rig = Rig::new(Setup { ttl: LONG_TTL, ..Setup::STEADY });
    let hooks = Hooks::new(&rig.scratch);
    let section = hooks.section(&format!("rank: RANK, rank_timeout: 20s, {PROBE}"));
    fs::write(&rig.config, fs::read_to_string(&rig.config).unwrap() + &section).unwrap();
    for (id, rank) in [("a", 1), ("b", 2), ("c", 3)] {
        hooks.rank(id, rank);
        rig.start(id);
        rig.settle();
    }
    rig.produce(300);
    rig.wait_for_flow();

    hooks.set("a.probe.fail");
    assert_eq!(hooks.nth(2, "b follow ends").leader, "c");
    rig.wait_for_flow();
    rig.stop("c");
    hooks.nth(1, "b promote ends");
    // The probe is about leading alone: `a` now consumes every shard.
    assert!(rig.settle().iter().all(|(owner, _)| owner == "a"));
    rig.wait_for_flow();
    rig.verify();
    assert_eq!(hooks.promotions(), "acb");
    hooks.assert_one_leader_at_a_time();
}

/// A member `p` in this process. Dropping it is a crash.
struct Program {
    changes: Arc<Mutex<Vec<String>>>,
    _runtime: Runtime,
}

impl Program {
    fn start(cluster: &Hooked) -> Self {
        let state_file =
            format!("leadership: {{state_file: {:?}, ", cluster.scratch.path("p.state"));
        let yaml =
            fs::read_to_string(&cluster.config).unwrap().replace("leadership: {", &state_file);
        let config = Config::from_yaml(&format!("{yaml}admin: {{listen: '{}'}}", free_address()));
        let (changes, runtime) = (Arc::<Mutex<Vec<_>>>::default(), Runtime::new().unwrap());
        let noted = Arc::clone(&changes);
        let member = nsqshard::Member::new(config.unwrap()).id("p").on_leadership(move |change| {
            noted.lock().unwrap().push(match change {
                Leadership::Promoted { epoch, .. } => format!("promoted {epoch}"),
                Leadership::Demoted { epoch, .. } => format!("demoted {epoch}"),
                Leadership::Following { leader, address, epoch, .. } => {
                    format!("following {leader} {} {epoch}", address.unwrap())
                }
                _ => unreachable!(),
            });
            std::future::ready(Ok::<_, Failure>(()))
        });
        runtime.spawn(member.run_until(std::future::pending()));
        Self { changes, _runtime: runtime }
    }

    #[track_caller]
    fn first(&self, count: usize) -> Vec<String> {
        wait_for("changes", || self.changes.lock().unwrap().get(..count).map(<[_]>::to_vec))
    }
}

#[test]
fn the_library_tells_each_change_with_its_epoch_also_after_a_restart_or_a_failed_hook() {
    let cluster = Hooked::new(LONG_TTL, "").led_by_first("a");
    let (first, program) = (cluster.wait_for_leader("a"), Program::start(&cluster));
    program.first(1);
    cluster.wait_until_fit("p");
    assert!(cluster.run(&["transfer-leader", "p"]).0);
    let second = cluster.etcd.record("primary")["epoch"].as_u64().unwrap();
    assert_eq!(
        program.first(2),
        [format!("following a db-a {first}"), format!("promoted {second}")]
    );

    drop(program);
    // A child that another test is starting shares the lock for a moment.
    let file = fs::File::open(cluster.scratch.path("p.state")).unwrap();
    wait_until("the lock to be free", || file.try_lock().is_ok());
    file.unlock().unwrap();
    let program = Program::start(&cluster);
    program.first(1);
    cluster.hooks.set("p.demote.fail");
    assert!(cluster.run(&["transfer-leader", "a"]).0);
    let third = cluster.wait_for_leader("a");
    assert_eq!(
        program.first(3),
        [
            format!("promoted {second}"),
            format!("demoted {second}"),
            format!("following a db-a {third}")
        ]
    );
    assert_eq!(cluster.hooks.promotions(), "apa");
}
