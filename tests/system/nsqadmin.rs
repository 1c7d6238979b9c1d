//! Everything that nsqadmin can do to our topics and channels, done while messages are held. Each
//! action sends nsqd what nsqadmin does.

use crate::shelves::{CRAMPED, in_mid_merge};
use crate::support::producer::KEYS;
use crate::support::proxy::Link;
use crate::support::rig::{Rig, SHARD_TOPICS, Setup};
use crate::support::servers::Server;
use crate::support::{post, wait_for, wait_until};

/// Pausing is undone again. The rest may cost messages.
const HARMLESS: [&[&str]; 3] = [
    &["topic/pause", "topic/unpause"],
    &["channel/pause", "channel/unpause"],
    &["topic/create", "channel/create"],
];
const DESTRUCTIVE: [&str; 4] = ["topic/empty", "channel/empty", "channel/delete", "topic/delete"];
const SMALL: Setup =
    Setup { shards: 1, proxied_home: true, settings: "window: {messages: 200}", ..Setup::STEADY };

fn act(nsqd: &Server, action: &str, topic: &str, channel: &str) {
    nsqd.order(&format!("/{action}?topic={topic}&channel={channel}"));
}

/// `hold` fills the window and leaves a backlog behind it, and `release` lets it go on.
fn do_everything(hold: impl Fn(&Rig), release: impl Fn(&Rig), action: impl Fn(&Rig, &str)) {
    let mut rig = Rig::running(SMALL, 1);
    rig.allowed.duplicates = true;
    for steps in HARMLESS {
        hold(&rig);
        action(&rig, steps[0]);
        release(&rig);
        action(&rig, steps[1]);
        rig.wait_for_flow();
    }
    rig.verify();
    for step in DESTRUCTIVE {
        rig.produce(1000);
        hold(&rig);
        rig.stop_producing();
        action(&rig, step);
        rig.excuse_losses_so_far();
        release(&rig);
        rig.publish(500);
        rig.verify();
    }
}

#[test]
fn a_shard_flows_after_each_action_on_it() {
    let hold = |rig: &Rig| {
        rig.block("a");
        wait_until("a backlog", || {
            rig.home.total(SHARD_TOPICS, "depth") > 0
                && rig.home.total(SHARD_TOPICS, "in_flight_count") > 50
        });
    };
    do_everything(
        hold,
        |rig| rig.unblock("a"),
        |rig, it| act(&rig.home, it, "test.shard.0", "workers"),
    );
}

#[test]
fn a_source_flows_after_each_action_on_it() {
    let hold = |rig: &Rig| {
        rig.home_proxy.set(Link::Cut);
        wait_until("a backlog", || {
            rig.source.total("in", "depth") > 100 && rig.source.total("in", "in_flight_count") > 0
        });
    };
    let action = |rig: &Rig, action: &str| {
        if action.ends_with("delete") {
            act(&rig.lookupd, action, "in", "test.router");
        }
        act(&rig.source, action, "in", "test.router");
    };
    do_everything(hold, |rig| rig.home_proxy.set(Link::Open), action);
}

/// One may have been worked off meanwhile.
fn act_on_shelves(rig: &Rig, action: &str) {
    for shelf in rig.home.shelves() {
        let [topic, channel] = [&shelf["topic_name"], &shelf["channels"][0]["channel_name"]]
            .map(|it| it.as_str().unwrap_or("none"));
        post(&rig.home.http, &format!("/{action}?topic={topic}&channel={channel}"), "");
    }
}

fn after_an_action_on_shelves(mut rig: Rig, action: &str, release: impl Fn(&Rig)) {
    println!("{action}");
    rig.stop_producing();
    act_on_shelves(&rig, action);
    rig.allowed.duplicates = true;
    if DESTRUCTIVE.contains(&action) {
        rig.excuse_losses_so_far();
    }
    release(&rig);
    rig.publish(500);
    if action == "channel/pause" {
        rig.wait_for_notice("paused");
        act_on_shelves(&rig, "channel/unpause");
    }
    rig.verify();
}

fn in_a_merge(action: &str) {
    after_an_action_on_shelves(in_mid_merge(CRAMPED), action, |rig| rig.unblock("a"));
}

fn with_a_parked_key(action: &str) {
    let mut rig = Rig::new(SMALL);
    rig.edit_config("type: stdout", "type: stdout, max_backoff: 200ms");
    (rig.handler, rig.key_of) = (None, |n| if n % 2 == 0 { KEYS } else { n / 2 % KEYS });
    rig.trouble_keys("fail");
    rig.run(1);
    wait_for("a shelf", || (rig.members["a"].metric("parked_key_messages") > 500.0).then_some(()));
    after_an_action_on_shelves(rig, action, Rig::heal_keys);
}

const ON_SHELVES: [&str; 7] = [
    "topic/pause",
    "topic/unpause",
    "channel/pause",
    "topic/empty",
    "channel/empty",
    "channel/delete",
    "topic/delete",
];

#[test]
fn a_merge_ends_after_each_action_on_its_shelves() {
    ON_SHELVES.into_iter().for_each(in_a_merge);
}

#[test]
fn a_parked_key_goes_on_after_each_action_on_its_shelves() {
    ON_SHELVES.into_iter().for_each(with_a_parked_key);
}
