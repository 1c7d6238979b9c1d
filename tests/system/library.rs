//! The Rust library, in this process and as the balances example.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use nsqshard::{Config, Delivery, Failure, Handler, Keyed, Member};
use tokio::runtime::Runtime;
use tokio::sync::oneshot;

use crate::standalone::Standalone;
use crate::support::process::{Process, example};
use crate::support::rig::{Rig, SHARD_TOPICS, Setup};
use crate::support::{wait_for, wait_until};

/// Logs every call. A body is `key,what to do`.
#[derive(Clone, Default)]
struct Scripted(Arc<Mutex<Vec<String>>>);

impl Scripted {
    fn note(&self, event: String) {
        self.0.lock().unwrap().push(event);
    }

    fn events(&self, containing: &str) -> Vec<String> {
        self.0.lock().unwrap().iter().filter(|event| event.contains(containing)).cloned().collect()
    }
}

impl Handler for Scripted {
    async fn handle(&self, delivery: Delivery) -> Result<(), Failure> {
        let body = str::from_utf8(delivery.body())?;
        self.note(format!("{body} #{}", delivery.attempts()));
        match (body.split_once(',').unwrap().1, delivery.attempts()) {
            ("panic", 1) => panic!("on purpose"),
            ("hang", 1) => std::future::pending().await,
            ("fail", _) => Err(Failure::retry("no luck")),
            _ => Ok(()),
        }
    }

    async fn granted(&self, shard: u32, _: u64) -> Result<(), Failure> {
        self.note(format!("shard {shard} granted"));
        Ok(())
    }

    async fn released(&self, shard: u32, _: u64) {
        self.note(format!("shard {shard} released"));
    }

    async fn lost(&self, shard: u32, _: u64) {
        self.note(format!("shard {shard} lost"));
    }
}

#[test]
fn panics_timeouts_and_failures_are_retried_in_place_under_a_key_function() {
    let solo = Standalone::new("{type: none, max_attempts: 2, backoff: 10ms, timeout: 200ms}");
    let key = |body: &[u8]| match str::from_utf8(body).unwrap().split_once(',') {
        Some(("noise", _)) => Keyed::Skip,
        Some((key, _)) => Keyed::By(key.to_owned()),
        None => Keyed::Missing,
    };
    let (script, (stop, stopped), runtime) =
        (Scripted::default(), oneshot::channel::<()>(), Runtime::new().unwrap());
    let member = Member::new(Config::load(&solo.config).unwrap())
        .standalone()
        .key_function(key)
        .handler(script.clone());
    let running = runtime.spawn(member.run_until(async { _ = stopped.await }));
    ["k,panic", "noise,", "keyless", "k,hang", "k,fail", "k,ok"]
        .into_iter()
        .for_each(|body| solo.nsqd.publish("in", body));

    wait_until("the last message", || !script.events("k,ok").is_empty());
    assert_eq!(
        script.events(","),
        ["k,panic #1", "k,panic #2", "k,hang #1", "k,hang #2", "k,fail #1", "k,fail #2", "k,ok #1"]
    );
    assert_eq!(solo.nsqd.backlog("test.dead"), 2);
    assert!(
        solo.output(&["dead-letters", "list", "--key", "k"])
            .contains(r#"it ran out of attempts: "no luck"  k,fail"#)
    );
    drop(stop);
    runtime.block_on(running).unwrap().unwrap();
    assert_eq!(script.events("shard 0"), ["shard 0 granted", "shard 0 released"]);
}

#[test]
fn a_handler_is_told_when_a_shard_is_lost() {
    let (rig, script, runtime) = (
        Rig::new(Setup { settings: "admin: {listen: '127.0.0.1:0'}", ..Setup::STEADY }),
        Scripted::default(),
        Runtime::new().unwrap(),
    );
    runtime.spawn(
        Member::new(Config::load(&rig.config).unwrap())
            .handler(script.clone())
            .run_until(std::future::pending()),
    );
    wait_until("the grant", || script.events("shard 0").len() == 1);
    rig.etcd.revoke_every_lease();
    wait_until("the next grant", || script.events("shard 0").len() == 3);
    assert_eq!(script.events("shard 0"), ["shard 0 granted", "shard 0 lost", "shard 0 granted"]);
}

#[test]
fn the_balances_example_ends_with_exact_totals_after_members_are_killed() {
    const POSTINGS: i64 = 6000;
    let rig = Rig::new(Setup { settings: "admin: {listen: '127.0.0.1:0'}", ..Setup::QUICK });
    rig.source.create("in", "test.router");
    wait_until("lookupd to list it", || {
        crate::support::get(&rig.lookupd.http, "/lookup?topic=in").is_some()
    });
    let path = rig.scratch.path("balances.db");
    let start = |id: &str| {
        let member = Process::start(
            example("balances").arg(&rig.config).arg(id).arg(&path),
            rig.scratch.path(&format!("{id}.log")),
        );
        member.wait_for_log("joined the cluster");
        member
    };
    let [mut leader, mut owner, _survivor] = ["a", "b", "c"].map(start);
    let line = |n| format!("{{\"ID\":{},\"seq\":{},\"amount\":{n}}}\n", n % 20, n / 20);
    let postings = rig.scratch.write("postings.jsonl", String::from_iter((0..POSTINGS).map(line)));
    let _load = Process::start(
        rig.command(&["load", "--rate", "1000", "--file"]).arg(postings),
        rig.scratch.path("load.log"),
    );

    let database = rusqlite::Connection::open(&path).unwrap();
    database.busy_timeout(Duration::from_secs(20)).unwrap();
    let posted = || {
        database
            .query_row("SELECT total(seq + 1) FROM accounts", [], |row| row.get::<_, f64>(0))
            .unwrap() as i64
    };
    for (victim, after) in [(&mut owner, 1000), (&mut leader, 3500)] {
        wait_until("postings", || posted() >= after);
        victim.kill();
    }
    wait_for("every posting", || {
        (posted() == POSTINGS && rig.source.backlog("in") + rig.home.backlog(SHARD_TOPICS) == 0)
            .then_some(())
    });
    for account in 0..20 {
        let balance: i64 = database
            .query_row("SELECT balance FROM accounts WHERE id = ?1", [account.to_string()], |row| {
                row.get(0)
            })
            .unwrap();
        assert_eq!(balance, (account..POSTINGS).step_by(20).sum::<i64>());
    }

    // What follows a gap is rejected, and is applied by a redrive once the gap is closed.
    let next = POSTINGS / 20;
    for seq in [next + 1, next] {
        rig.source.publish("in", format!(r#"{{"ID":0,"seq":{seq},"amount":1}}"#));
    }
    wait_until("the late posting", || {
        posted() == POSTINGS + 1 && rig.home.backlog("test.dead") == 1
    });
    rig.output(&["dead-letters", "redrive"]);
    wait_until("the redriven posting", || posted() == POSTINGS + 2);
}
