//! A key that fails, or is too hot for its handler, among others that must flow.

use serde_json::{Value, json};

use crate::reshard::assert_has;
use crate::support::history::{self, Allowed};
use crate::support::producer::KEYS;
use crate::support::rig::{Rig, SHARD_TOPICS, Setup};
use crate::support::{HTTP, wait_for, wait_until};

const BAD_KEY: &str = "k500";
/// A shard's window is then about 100 messages, and a failing key is tried again soon.
const SMALL_WINDOW: Setup =
    Setup { shards: 2, settings: "window: {messages: 200}", ..Setup::PLANNED };

/// Every second message is of [`BAD_KEY`]. Its handler has these further settings.
fn with_one_busy_key(setup: Setup, handler: &str) -> Rig {
    let mut rig = Rig::new(setup);
    rig.edit_config("type: stdout", &format!("type: stdout, max_backoff: 200ms{handler}"));
    rig.handler = None;
    rig.key_of = |n| if n % 2 == 0 { KEYS } else { n / 2 % KEYS };
    rig
}

fn json_lines(printed: &str) -> Vec<Value> {
    printed.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

/// Empty while a shard is moving.
fn listed(rig: &Rig) -> Vec<Value> {
    let output = rig.command(&["keys", "list", "--json"]).output().unwrap();
    json_lines(&String::from_utf8(output.stdout).unwrap())
}

/// Waits until at least `count` messages of [`BAD_KEY`] are parked, and the other keys flow.
#[track_caller]
fn wait_for_parked(rig: &Rig, count: u64) -> u64 {
    let parked = wait_for("the key to be parked", || {
        let key =
            listed(rig).into_iter().find(|it| it["key"] == BAD_KEY && it["parked"] == true)?;
        key["messages"].as_u64().filter(|&it| it >= count)
    });
    rig.wait_for_flow();
    parked
}

fn owner_of_bad_key(rig: &Rig) -> String {
    let printed = rig.output(&["locate", BAD_KEY]);
    printed.lines().find_map(|line| line.strip_prefix("owner  ")).unwrap().to_owned()
}

#[test]
fn a_failing_unavailable_or_slow_key_holds_up_no_other_and_returns_to_the_normal_path() {
    let mut rig = with_one_busy_key(SMALL_WINDOW, "");
    rig.run(1);
    for trouble in ["fail", "unavailable", "slow"] {
        rig.trouble_keys(trouble);
        wait_for_parked(&rig, 500);
        assert!(!rig.home.shelves().is_empty());
        rig.heal_keys();
        wait_until("the key to return, with its producer still on", || {
            listed(&rig).is_empty() && rig.home.shelves().is_empty()
        });
    }
    rig.verify();
}

#[test]
fn a_key_that_fills_the_whole_window_is_parked() {
    let mut rig = with_one_busy_key(SMALL_WINDOW, "");
    rig.key_of = |n| if n < 3000 { KEYS } else { n % KEYS };
    rig.trouble_keys("fail");
    rig.start("a");
    rig.publish(3000);
    rig.produce(1000);
    assert_eq!(wait_for_parked(&rig, 3000), 3000);
    rig.heal_keys();
    rig.verify();
}

#[test]
fn a_failing_key_spoils_no_planned_move() {
    let mut rig = with_one_busy_key(SMALL_WINDOW, "");
    rig.run(3);
    rig.trouble_keys("fail");
    let mut parked = wait_for_parked(&rig, 300);
    for _ in 0..2 {
        let owner = owner_of_bad_key(&rig);
        let mut member = rig.members.remove(&owner).unwrap();
        assert!(member.process.terminate().success());
        let log = member.process.log();
        assert!(log.contains("mark=Clean") && !log.contains("mark=Dirty"), "{log}");
        parked = wait_for_parked(&rig, parked);
    }
    rig.heal_keys();
    rig.verify();
}

#[test]
fn a_parked_key_outlasts_a_crash_and_a_restart_of_nsqd() {
    let mut rig = with_one_busy_key(Setup { ttl: 2, ..SMALL_WINDOW }, "");
    rig.run(2);
    rig.trouble_keys("fail");
    let parked = wait_for_parked(&rig, 1000);
    rig.kill("b");
    let parked = wait_for_parked(&rig, parked);
    assert!(rig.home.process.terminate().success());
    rig.home.restart();
    wait_for_parked(&rig, parked);
    rig.heal_keys();
    rig.verify();
}

#[test]
fn a_reshard_takes_a_parked_key_to_its_new_shard() {
    let mut rig = with_one_busy_key(SMALL_WINDOW, "");
    rig.run(2);
    rig.trouble_keys("fail");
    let (mut parked, mut shards) = (wait_for_parked(&rig, 1000), Vec::new());
    for count in [7, 3] {
        shards.push(listed(&rig)[0]["shard"].clone());
        assert_has(&rig.reshard(count, &[]), &["the parked messages go to", "shards\n"]);
        parked = wait_for_parked(&rig, parked);
    }
    assert_ne!(shards[0], shards[1]);
    rig.heal_keys();
    rig.verify();
}

#[test]
fn a_reshard_that_cannot_read_a_parked_shelf_waits_for_it_and_says_so() {
    let mut rig = with_one_busy_key(SMALL_WINDOW, "");
    rig.run(1);
    rig.trouble_keys("fail");
    let parked = wait_for_parked(&rig, 500);
    let shelf = rig.home.shelves()[0].clone();
    let (topic, channel) = (&shelf["topic_name"], &shelf["channels"][0]["channel_name"]);
    let target = format!("topic={}&channel={}", topic.as_str().unwrap(), channel.as_str().unwrap());
    rig.home.order(&format!("/channel/pause?{target}"));
    let command = rig.launch(&mut rig.command(&["reshard", "7", "--timeout=3s"]));
    rig.wait_for_notice("nothing flows until the parked messages have moved");
    assert_eq!(rig.etcd.record("reshard")["step"], "moving");
    rig.home.order(&format!("/channel/unpause?{target}"));
    assert_has(&command.output(), &["done: 7 shards"]);
    rig.await_reshard();
    wait_for_parked(&rig, parked);
    rig.heal_keys();
    rig.verify();
}

#[test]
fn keys_that_fail_slowly_leave_calls_for_the_others() {
    let mut rig = with_one_busy_key(Setup { shards: 1, ..SMALL_WINDOW }, ", concurrency: 4");
    rig.key_of = |n| if n < 200 { KEYS + n } else { n % KEYS };
    rig.trouble_keys("fail");
    rig.start("a");
    rig.publish(200);
    wait_until("every key to fail", || {
        listed(&rig).iter().filter(|it| it["state"] == "failing").count() == 200
    });
    // A round of their retries now takes longer than the test may wait.
    rig.trouble_keys("fail slowly");
    rig.publish(2000);
    wait_until("the others", || rig.members["a"].metric("handled_messages_total") == 2000.0);
    rig.heal_keys();
    rig.verify();
}

#[test]
fn many_failing_keys_share_a_few_shelves() {
    let mut rig = with_one_busy_key(Setup { shards: 1, ..SMALL_WINDOW }, "");
    rig.edit_config("max_backoff: 200ms", "backoff: 2s, max_backoff: 2s");
    rig.key_of = |n| if n < 6000 { KEYS + n % 2000 } else { n % KEYS };
    rig.trouble_keys("fail");
    rig.start("a");
    rig.publish(6000);
    rig.produce(200);
    rig.wait_for_flow();
    wait_until("every key to be listed", || listed(&rig).len() == 2000);
    assert!(rig.home.shelves().len() <= 2);
    rig.start("b");
    rig.settle();
    wait_until("the next owner to count them", || {
        listed(&rig).iter().filter(|it| it["messages"] == 3).count() == 2000
    });
    rig.wait_for_flow();
    rig.heal_keys();
    rig.verify();
}

#[test]
fn an_outage_parks_no_key() {
    let mut rig = with_one_busy_key(Setup { shards: 1, ..SMALL_WINDOW }, "");
    rig.key_of = |n| KEYS + n % 2;
    rig.trouble_keys("unavailable");
    rig.start("a");
    rig.publish(2000);
    wait_until("a long outage", || {
        listed(&rig).iter().filter(|it| it["seconds"].as_u64() >= Some(3)).count() == 2
    });
    assert!(listed(&rig).iter().all(|it| it["parked"] == false) && rig.home.shelves().is_empty());
    rig.heal_keys();
    rig.verify();
}

/// `a` has 1,000 messages of [`BAD_KEY`] parked, and has given up trying.
fn with_exhausted_key() -> Rig {
    let mut rig = with_one_busy_key(SMALL_WINDOW, ", max_attempts: 2, on_exhausted: park");
    rig.trouble_keys("fail");
    rig.start("a");
    rig.publish(2000);
    wait_until("the key to be exhausted", || {
        listed(&rig).first().is_some_and(|it| it["state"] == "exhausted" && it["messages"] == 1000)
    });
    rig
}

fn number_of(line: &Value) -> u64 {
    serde_json::from_str::<Value>(line["body"].as_str().unwrap()).unwrap()["n"].as_u64().unwrap()
}

#[test]
fn an_exhausted_key_is_shown_and_named_and_waits_for_a_retry() {
    let mut rig = with_exhausted_key();
    let why = "it has used its attempts, and waits for `keys retry`; last error \"a bad customer\"";
    assert_has(
        &rig.output(&["keys", "list"]),
        &[BAD_KEY, "exhausted, parked", "1000", "a bad customer"],
    );
    assert_has(&rig.output(&["locate", BAD_KEY]), &[&format!("waits  1000 parked; {why}")]);
    assert_has(&rig.output(&["locate", "k1"]), &["waits  none"]);
    let shown = json_lines(&rig.output(&["keys", "show", BAD_KEY, "--json", "--limit=700"]));
    assert_eq!(Vec::from_iter(shown.iter().map(number_of)), Vec::from_iter((0..1400).step_by(2)));
    let locate = HTTP.post(format!("http://{}/v1/locate", rig.members["a"].admin));
    let located: Value = locate.json(&json!({"key": BAD_KEY})).send().unwrap().json().unwrap();
    assert_eq!(located["waiting"]["messages"], 1000);
    wait_until("the gauges", || {
        let gauges = ["exhausted_keys", "parked_keys", "parked_key_messages"];
        gauges.map(|it| rig.members["a"].metric(it)) == [1.0, 1.0, 1000.0]
    });
    assert_has(
        &rig.error(&["drain", "--timeout=2s"]),
        &["key \"k500\" is stuck", "with 1000 parked"],
    );
    rig.output(&["resume"]);

    rig.stop("a");
    assert_has(&rig.error(&["destroy", "--yes"]), &["parked messages", "key \"k500\""]);
    rig.start("a");
    wait_until("it to be exhausted again", || {
        listed(&rig).first().is_some_and(|it| it["state"] == "exhausted")
    });
    rig.heal_keys();
    assert_has(&rig.error(&["keys", "retry", "k1"]), &["is not failing"]);
    rig.output(&["keys", "retry", BAD_KEY]);
    rig.verify();
    assert_eq!(rig.members["a"].metric("dead_lettered_messages_total"), 0.0);
    wait_until("an empty list", || rig.output(&["keys", "list"]) == "no key is stuck or parked\n");
}

#[test]
fn parked_messages_that_nsqd_has_lost_are_reported_and_the_key_goes_on() {
    let mut rig = with_exhausted_key();
    let shelf = rig.home.shelves()[0]["topic_name"].as_str().unwrap().to_owned();
    rig.home.order(&format!("/topic/empty?topic={shelf}"));
    rig.heal_keys();
    rig.output(&["keys", "retry", BAD_KEY]);
    rig.members["a"].process.wait_for_log("messages may be lost: nsqd dropped");
    assert_eq!(rig.members["a"].metric("inexact_recoveries_total{reason=\"shelf\"}"), 1.0);
    rig.excuse_losses_so_far();
    rig.publish(100);
    rig.verify();
}

#[test]
fn a_drop_makes_dead_letters_in_order_and_the_key_goes_on() {
    let mut rig = with_exhausted_key();
    assert_has(&rig.error(&["keys", "drop", "k1"]), &["neither stuck nor parked"]);
    assert_eq!(
        rig.output(&["keys", "drop", BAD_KEY]),
        "messages of key \"k500\" dead-lettered: 1000\n"
    );
    let letters = json_lines(&rig.output(&["dead-letters", "list", "--json"]));
    assert_eq!(Vec::from_iter(letters.iter().map(number_of)), Vec::from_iter((0..2000).step_by(2)));
    rig.heal_keys();
    rig.publish(100);
    rig.run_dry();
    assert_eq!(rig.home.backlog(SHARD_TOPICS), 0);
    let violations = history::check(2100, &rig.key_of, &rig.calls(), &Allowed::default());
    assert_eq!(violations, Vec::from_iter((0..2000).step_by(2).map(history::Violation::Lost)));
}
