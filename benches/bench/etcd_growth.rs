//! How fast etcd's database grows when it is never compacted.

use crate::support::build::Build;
use crate::support::job_cluster::JobCluster;
use crate::support::let_pass;
use crate::support::rig::{Rig, Setup};
use crate::{Target, row};

/// Members rewrite their reports until their rates and the leader's estimate of etcd's growth settle.
const SETTLING_SECONDS: f64 = 30.0;
/// Long, since the database grows by pages of 4 KiB.
const SECONDS: f64 = 180.0;
const MEMBERS: [&str; 3] = ["a", "b", "c"];
const ITEMS: u64 = 2000;

/// At the default TTL each member sends one heartbeat a second.
fn bytes_per_heartbeat(build: Build, rate: Option<u64>) -> f64 {
    let mut rig = Rig::new(Setup::STEADY);
    rig.build = build;
    rig.run(MEMBERS.len());
    match rate {
        Some(rate) => rig.produce(rate),
        None => rig.run_dry(),
    }
    let_pass(SETTLING_SECONDS);
    let before = rig.etcd.database_bytes();
    let_pass(SECONDS);
    (rig.etcd.database_bytes() - before) as f64 / SECONDS / MEMBERS.len() as f64
}

pub fn run() {
    let [ours, first] =
        [Build::ThisTree, Build::Release("528a53e")].map(|it| bytes_per_heartbeat(it, None));
    row(
        "Bytes for an idle heartbeat (peer: version 0.1.0)",
        ours,
        Some(first),
        Target::AtMost(0.333),
    );
    row(
        "The same under load",
        bytes_per_heartbeat(Build::ThisTree, Some(1000)),
        None,
        Target::None,
    );
    for concurrency in [1, 32] {
        let settings = format!("items: {ITEMS}, concurrency: {concurrency}");
        let cluster = JobCluster::new(5, &MEMBERS, &settings, "sleep 0.0$((NSQSHARD_ITEM % 10))");
        let before = cluster.etcd.database_bytes();
        cluster.order(&["jobs", "run", "work", "--wait"]);
        let bytes = (cluster.etcd.database_bytes() - before) as f64 / ITEMS as f64;
        row(
            &format!("Bytes for a job item, at a concurrency of {concurrency}"),
            bytes,
            None,
            Target::AtMost(2000.0),
        );
    }
}
