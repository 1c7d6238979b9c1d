//! pynsq and the Python examples. `make test-python` installs what they need, and runs them.

use std::collections::BTreeMap;
use std::process::{Command, Stdio};

use crate::nsq_handler::{assert_complete_and_ordered, consumer, printed, start};
use crate::standalone::Standalone;
use crate::support::metrics::metric;
use crate::support::outcome::Outcome;
use crate::support::process::{NSQSHARD, ROOT, free_address};
use crate::support::wait_until;

fn python(script: &str) -> Command {
    let mut command = Command::new(format!("{ROOT}/.tools/python/bin/python"));
    command.arg(format!("{ROOT}/{script}"));
    command
}

/// Publishes 300 good messages over 100 keys, and one that is not UTF-8.
fn work_through(solo: &Standalone) {
    solo.output(&["load", "--count", "300"]);
    solo.nsqd.publish("in", b"{\"ID\":1,\"x\":\"\xe9\"}".as_slice());
    wait_until("the messages", || {
        metric(&solo.admin, "handled_messages_total") == 300.0
            && solo.nsqd.backlog("test.dead") == 1
    });
}

#[test]
#[ignore = "needs Python"]
fn pynsq_finds_the_member_and_drops_nothing_after_five_attempts() {
    let (solo, _member, _) = start("backoff: 1ms");
    let _pynsq = consumer(&solo, python("tests/python/pynsq_consumer.py").arg(&solo.admin));
    solo.output(&["load", "--count", "200", "--keys", "10"]);
    wait_until("the messages", || metric(&solo.admin, "handled_messages_total") == 200.0);
    assert_complete_and_ordered(printed(&solo).lines(), 200);
}

#[test]
#[ignore = "needs Python"]
fn the_exec_example_works() {
    let solo = Standalone::new(&format!(
        "{{type: exec, run: [python3, '{ROOT}/examples/exec_worker.py']}}"
    ));
    let member = solo.run(Stdio::null());
    work_through(&solo);
    member.wait_for_log("key-99 has had 3");
}

#[test]
#[ignore = "needs Python"]
fn the_http_example_works() {
    let address = free_address();
    let solo = Standalone::new(&format!("{{type: http, url: 'http://{address}/'}}"));
    let _worker =
        consumer(&solo, python("examples/http_worker.py").args(address.split(':').skip(1)));
    let _member = solo.run(Stdio::null());
    work_through(&solo);
    assert_complete_and_ordered(
        printed(&solo).lines().map(|line| line.split_once(' ').unwrap().1),
        300,
    );
}

#[test]
#[ignore = "needs Python"]
fn the_wallet_example_ends_with_exact_balances() {
    let mut wallet = python("examples/wallet/run.py");
    wallet.env("PYTHONDONTWRITEBYTECODE", "1").args([NSQSHARD, &format!("{ROOT}/.tools/bin")]);
    assert!(wallet.succeeds().contains("events were applied once and in order"));
}

#[test]
#[ignore = "needs Python"]
fn the_state_example_flushes_each_shard_and_loads_it_again() {
    let solo = Standalone::new(&format!(
        "{{type: exec, run: [python3, '{ROOT}/examples/exec_state.py', DIR], events: true, batch: {{}}}}"
    ));
    solo.edit_config("DIR", solo.scratch.path("state").to_str().unwrap());
    for round in 1..=2 {
        let mut member = solo.run(Stdio::null());
        solo.output(&["load", "--count", "300"]);
        wait_until("the messages", || metric(&solo.admin, "handled_messages_total") == 300.0);
        assert!(member.terminate().success());
        let counts = (0..6).flat_map(|shard| {
            let file = std::fs::read(solo.scratch.path(&format!("state/{shard}.json"))).unwrap();
            serde_json::from_slice::<BTreeMap<String, u64>>(&file).unwrap().into_values()
        });
        assert_eq!(Vec::from_iter(counts), [3 * round; 100]);
    }
}
