//! A seeded random mix of faults. The seed fixes the faults and their order, not their timing.

use std::time::{Duration, Instant};

use fastrand::Rng;

use crate::support::metrics::sum;
use crate::support::producer::KEYS;
use crate::support::proxy::Link;
use crate::support::rig::{Rig, Setup};
use crate::support::{get, let_pass, wait_until};

const FAULTS_PER_ROUND: usize = 12;

#[test]
#[ignore = "runs for CHAOS_SECONDS"]
fn random_faults() {
    let setting = |name| {
        std::env::var(name)
            .ok()
            .filter(|it| !it.is_empty())
            .map(|it| it.parse::<u64>().expect(name))
    };
    let mut seed = setting("CHAOS_SEED").unwrap_or_else(|| fastrand::u32(..).into());
    let until = Instant::now() + Duration::from_secs(setting("CHAOS_SECONDS").unwrap_or(60));
    while Instant::now() < until {
        println!("round with CHAOS_SEED={seed}");
        round(&mut Rng::with_seed(seed), seed % 2 == 1);
        seed += 1;
    }
}

fn round(rng: &mut Rng, is_packed: bool) {
    let (shards, ttl) = ([2, 6, 16][rng.usize(..3)], rng.u64(2..=3));
    let nsqd_flags: &[&str] = match rng.u8(..8) {
        0 => &["--mem-queue-size=0"],
        1 => &["--mem-queue-size=200000"],
        _ => &[],
    };
    // With less memory, a burst needs shelves.
    // With a small window too, a key or a home is soon parked.
    let cramped =
        ["recovery: {messages: 2000}", "recovery: {messages: 2000}\nwindow: {messages: 600}"];
    let settings = if rng.u8(..4) == 0 { "" } else { cramped[rng.usize(..2)] };
    println!(
        "  {shards} shards, packed {is_packed}, nsqd flags {nsqd_flags:?}, settings {settings:?}"
    );
    // With no flags etcd syncs each write, as it does in production.
    let setup = Setup {
        nsqd: "nsqd",
        shards,
        is_packed,
        ttl,
        etcd_nodes: 3,
        etcd_flags: &[],
        source_flags: nsqd_flags,
        home_flags: nsqd_flags,
        settings,
        proxied_home: true,
    };
    let mut rig = Rig::new(setup);
    (rig.proxied_nsqds, rig.allowed.duplicates) = (true, true);
    rig.key_of = |n| if n % 3 == 0 { KEYS + n / 3 % 3 } else { n % KEYS };
    if rng.bool() {
        println!("  with a second home");
        rig.add_home();
    }
    // The `nsq` handler serves one topic.
    let topics = if rig.handler.as_deref() == Some("nsq") { 1 } else { 2 };
    if rng.u8(..3) == 0 || std::env::var("CHAOS_ORDER").is_ok_and(|it| it == "time") {
        println!("  with {topics} topics on three nsqd, ordered by time");
        rig.scatter(3, topics, "order: time, max_wait: 1m");
    }
    rig.run(4);
    for _ in 0..FAULTS_PER_ROUND {
        strike(&mut rig, rng);
        // Often the next fault lands while the cluster is still recovering from this one.
        if rng.u8(..3) == 0 {
            rig.await_reshard();
            rig.wait_for_flow();
        } else {
            let_pass(rng.f64() * 3.0);
        }
    }
    rig.await_reshard();
    rig.wait_for_flow();
    let calls = rig.verify().len() as u64;
    let lost = rig
        .members
        .values()
        .filter_map(|it| sum(&get(&it.admin, "/metrics")?, "lost_messages_total"));
    assert_eq!(lost.sum::<f64>(), 0.0, "a loss was reported, and no nsqd has crashed");
    println!("  passed: {} messages, {} repeated calls", rig.position(), calls - rig.position());
    println!("  the layout's generation is {}", rig.etcd.record("layout")["generation"]);
}

fn strike(rig: &mut Rig, rng: &mut Rng) {
    let id = rng.choice(rig.members.keys()).unwrap().clone();
    let (seconds, node) = (rng.f64() * 2.5 * rig.setup.ttl as f64, rng.usize(..3));
    let link = [Link::Cut, Link::Frozen, Link::Delayed(Duration::from_millis(150))][rng.usize(..3)];
    let announce = |fault: &str| {
        println!("  {fault} (member {id}, etcd node {node}, {link:?}, {seconds:.1} s)")
    };
    match rng.u8(..22) {
        0 => {
            announce("kill a member that holds messages");
            rig.block(&id);
            let_pass(seconds / 5.0);
            rig.kill(&id);
            rig.unblock(&id);
            rig.start(&id);
        }
        1 => {
            announce("kill the leader");
            let leader = rig.leader();
            rig.kill(&leader);
            rig.start(&leader);
        }
        2 => {
            announce("restart a member");
            rig.members[&id].process.wait_for_log("admin API");
            rig.stop(&id);
            rig.start(&id);
        }
        3 => {
            announce("freeze a member");
            rig.freeze(&id);
            let_pass(seconds);
            rig.thaw(&id);
        }
        4 => {
            announce("disturb a member's links to etcd");
            rig.members[&id].set_etcd_links(link);
            let_pass(seconds);
            rig.members[&id].set_etcd_links(Link::Open);
        }
        5 => {
            announce("disturb the links to the home");
            rig.home_proxy.set(link);
            let_pass(seconds);
            rig.home_proxy.set(Link::Open);
        }
        6 => {
            announce("restart the home");
            rig.home.process.terminate();
            let_pass(seconds / 2.0);
            rig.home.restart();
            rig.home.order("/topic/create?topic=up");
        }
        7 => {
            announce("kill an etcd node");
            rig.etcd.nodes[node].process.kill();
            let_pass(seconds);
            rig.etcd.nodes[node].restart();
        }
        8 => {
            announce("revoke every lease");
            rig.etcd.revoke_every_lease();
        }
        9 => {
            announce("pause");
            insist(rig, &["pause"]);
            let_pass(seconds);
            insist(rig, &["resume"]);
        }
        10 => {
            announce("cordon a member");
            attempt(rig, &["cordon", &id]);
            let_pass(seconds);
            insist(rig, &["uncordon", &id]);
        }
        11 => {
            announce("transfer the leadership");
            attempt(rig, &["transfer-leader", &id]);
        }
        12 | 13 => {
            announce("publish a burst");
            burst(rig, rng);
            strike(rig, rng);
        }
        14 => {
            announce("stop every handler during a burst");
            rig.members.keys().for_each(|id| rig.block(id));
            burst(rig, rng);
            let_pass(seconds);
            rig.members.keys().for_each(|id| rig.unblock(id));
        }
        15 => {
            announce("disturb a member's links to nsqd, for three times as long");
            rig.members[&id].set_every_nsqd_link(link);
            let_pass(3.0 * seconds);
            rig.members[&id].set_every_nsqd_link(Link::Open);
        }
        16..=18 => {
            let trouble = ["fail", "fail", "slow"][rng.usize(..3)];
            announce(&format!("make some keys {trouble}, during a burst and the next fault"));
            rig.trouble_keys(trouble);
            burst(rig, rng);
            let_pass(seconds / 2.0);
            strike(rig, rng);
            rig.heal_keys();
        }
        19 if rig.more_homes.first_mut().is_some_and(|home| home.process.is_running()) => {
            announce("stop the second home, during a burst and the next fault");
            rig.more_homes[0].process.terminate();
            burst(rig, rng);
            let_pass(seconds / 2.0);
            strike(rig, rng);
            rig.more_homes[0].restart();
            rig.more_homes[0].order("/topic/create?topic=up");
        }
        _ => {
            let shards = rng.usize(1..=16);
            if rng.u8(..3) == 0 {
                rig.switch_format();
            }
            announce(&format!("reshard to {shards}, packed {}", rig.setup.is_packed));
            begin_reshard(rig, shards);
            rig.setup.shards = rig.setup.shards.max(shards);
            // Its steps are over in a moment, so the next fault must come at once to meet them.
            strike(rig, rng);
        }
    }
}

fn burst(rig: &mut Rig, rng: &mut Rng) {
    rig.publish(rng.u64(12_000..if cfg!(debug_assertions) { 25_000 } else { 80_000 }));
    rig.produce(1000);
}

/// A command may be refused, as when the last fault has left no leader.
fn attempt(rig: &Rig, arguments: &[&str]) -> bool {
    let output = rig.command(arguments).output().unwrap();
    assert!(matches!(output.status.code(), Some(0 | 1)), "{output:?}");
    if !output.status.success() {
        print!("    {}", String::from_utf8_lossy(&output.stderr));
    }
    output.status.success()
}

fn insist(rig: &Rig, arguments: &[&str]) {
    wait_until("a command to succeed", || attempt(rig, arguments));
}

/// Returns once it is stored or refused.
fn begin_reshard(rig: &Rig, shards: usize) {
    let requested = || rig.etcd.record("reshard")["requested_ms"].clone();
    let before = requested();
    let mut command =
        rig.launch(&mut rig.command(&["reshard", &shards.to_string(), "--timeout=8s"]));
    wait_until("the request", || {
        requested() != before
            || !command.process.is_running()
            || command.printed().contains("already")
    });
}
