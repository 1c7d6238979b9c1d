//! A process that is short of CPU or descriptors, whose files or log do not move, or that panics.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpStream;
use std::process::Stdio;

use rustix::process::{Resource, Rlimit, prlimit};

use crate::reshard::assert_has;
use crate::support::metrics::metric;
use crate::support::process::{Process, free_address};
use crate::support::proxy::Link;
use crate::support::rig::{Rig, SHARD_TOPICS, Setup};
use crate::support::{get, wait_until};

/// `a` leads. `b` has every shard, and one CPU for more threads than that.
fn with_starved_owner(handler: &str) -> Rig {
    let mut rig = Rig::new(Setup::STEADY);
    rig.edit_config("type: stdout", &format!("type: stdout{handler}"));
    rig.handler = None;
    rig.run(1);
    let owner = rig.spawn("b", &[("TOKIO_WORKER_THREADS", "3")]);
    owner.process.confine_to_one_cpu();
    rig.members.insert("b".to_owned(), owner);
    rig.settle();
    rig.produce(50);
    rig.wait_for_flow();
    rig
}

#[test]
fn a_handler_that_takes_every_thread_costs_neither_the_lease_nor_a_connection() {
    let mut rig = with_starved_owner("");
    let before = rig.settle();
    rig.spin("b");
    rig.etcd.wait_for_lease_to_end(&rig.etcd.grant_lease(rig.setup.ttl + 2));
    assert!(get(&rig.members["b"].admin, "/healthz").is_some());
    assert!(rig.members["b"].metric("oldest_held_message_age_seconds") > 5.0);
    rig.unblock("b");
    rig.verify();
    assert_eq!(rig.settle(), before);
    assert_eq!(rig.members["b"].metric("reconnects_total{server=\"nsqd\"}"), 0.0);
    assert_eq!(rig.home.total(SHARD_TOPICS, "timeout_count"), 0);
}

#[test]
fn a_member_whose_handler_never_returns_gives_up_its_shards_until_it_does() {
    let mut rig = with_starved_owner(", timeout: 2s");
    rig.spin("b");
    let wedged = rig.members.remove("b").unwrap();
    wedged.process.wait_for_log("a thread has been blocked for over 10s");
    assert!(get(&wedged.admin, "/healthz").is_none());
    rig.settle();
    rig.wait_for_flow();
    assert_eq!(rig.members["a"].metric("order_at_risk_subscriptions"), 0.0);

    rig.unblock("b");
    rig.members.insert("b".to_owned(), wedged);
    rig.allowed.duplicates = true;
    rig.verify();
    assert!(get(&rig.members["b"].admin, "/healthz").is_some());
}

#[test]
fn a_panic_in_any_task_ends_the_member_and_another_takes_over() {
    let mut rig = Rig::new(Setup { proxied_home: true, ..Setup::STEADY });
    rig.allowed.duplicates = true;
    rig.produce(200);
    // Each is logged by another task: a publisher, a subscription, a source and the heartbeats.
    for line in ["publishing to nsqd", "shard 0: waiting", ": routing", "a heartbeat failed"] {
        rig.home_proxy.set(Link::Cut);
        let mut member = rig.spawn("a", &[("PANIC_AT_LOG", line)]);
        if line.contains("heartbeat") {
            member.process.wait_for_log("elected leader");
            member.set_etcd_links(Link::Cut);
        }
        assert_eq!(member.process.exit().code(), Some(1));
        assert_has(&member.process.log(), &[&format!("a task of the member panicked: at {line}")]);
    }
    rig.home_proxy.set(Link::Open);
    rig.start("b");
    rig.verify();
}

#[test]
fn a_log_that_nobody_reads_holds_nothing_up_and_its_lost_lines_are_counted() {
    let mut rig = Rig::new(Setup::PLANNED);
    let consumers = free_address();
    rig.edit_config("type: stdout", &format!("type: nsq, listen: '{consumers}'"));
    let admin = free_address();
    let mut command = rig.command(&["run", "--id=a", "--admin", &admin]);
    let mut member = Process::with_unread_log(command.stdout(Stdio::null()));
    let log_until_lines_are_dropped = || {
        let dropped = metric(&admin, "dropped_log_lines_total");
        wait_until("lines to be dropped", || {
            // The member logs each consumer that it refuses.
            for mut consumer in (0..200).flat_map(|_| TcpStream::connect(&consumers)) {
                let _ = consumer.write_all(b"  V1").and_then(|()| consumer.read(&mut [0]));
            }
            metric(&admin, "dropped_log_lines_total") > dropped
        });
    };
    log_until_lines_are_dropped();
    rig.publish(100);
    wait_until("the stream to flow", || metric(&admin, "routed_messages_total") == 100.0);
    assert!(get(&admin, "/healthz").is_some());

    let mut log = BufReader::new(member.child.stderr.take().unwrap()).lines();
    assert!(log.any(|line| line.unwrap().contains("lines of this log, since it was not read")));
    log_until_lines_are_dropped();
    assert!(member.terminate().success());
    assert!(rig.etcd.record("members/a").is_null());
}

#[test]
fn a_member_that_has_no_descriptor_left_says_so() {
    let mut rig = Rig::running(Setup { proxied_home: true, ..Setup::STEADY }, 1);
    rig.allowed.duplicates = true;
    let pid = Some(rig.members["a"].process.pid());
    let limit = prlimit(
        pid,
        Resource::Nofile,
        Rlimit { current: Some(3), ..rustix::process::getrlimit(Resource::Nofile) },
    )
    .unwrap();
    rig.home_proxy.set(Link::Cut);
    rig.members["a"].process.wait_for_log("this process has run out of file descriptors");
    rig.home_proxy.set(Link::Open);
    prlimit(pid, Resource::Nofile, limit).unwrap();
    rig.verify();
}
