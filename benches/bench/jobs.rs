//! How close a job's items come to the ideal time.

use crate::support::job_cluster::JobCluster;
use crate::{Target, row};

const ITEMS: u32 = 1000;
const MEMBERS: [&str; 4] = ["a", "b", "c", "d"];
/// The default `concurrency`.
const AT_ONCE: usize = 4;

/// From 10 ms to 3 s, in no order, and mostly short: the longest tenth is two thirds of the work.
fn seconds(item: u32) -> f64 {
    let share = f64::from(crc32fast::hash(&item.to_be_bytes())) / f64::from(u32::MAX);
    0.01 + 2.99 * share.powi(10)
}

pub fn uneven_items() {
    let script = "read -r seconds <length-$NSQSHARD_ITEM; exec sleep $seconds";
    let cluster = JobCluster::new(5, &MEMBERS, &format!("items: {ITEMS}"), script);
    for item in 0..ITEMS {
        cluster.scratch.write(&format!("length-{item}"), format!("{:.3}\n", seconds(item)));
    }
    cluster.order(&["jobs", "run", "work", "--wait"]);
    assert_eq!(cluster.starts().len(), ITEMS as usize);
    let took = cluster.wait_for_entry("succeeded")["duration_ms"].as_f64().unwrap() / 1000.0;
    let ideal = (0..ITEMS).map(seconds).sum::<f64>() / (MEMBERS.len() * AT_ONCE) as f64;
    let measure = "1,000 uneven items on 4 members, seconds (peer: the work split perfectly)";
    row(measure, took, Some(ideal), Target::AtMost(1.15));
}

pub fn many_items() {
    let cluster = JobCluster::new(5, &MEMBERS, "items: 100000, concurrency: 16", "");
    cluster.order(&["jobs", "run", "work"]);
    let mut most_keys = 0;
    while cluster.job()["history"][0].is_null() {
        most_keys = most_keys.max(cluster.keys());
        crate::support::let_pass(1.0);
    }
    assert_eq!(cluster.starts().len(), 100_000);
    let took = cluster.wait_for_entry("succeeded")["duration_ms"].as_f64().unwrap() / 1000.0;
    row("100,000 empty items on 4 members, items a second", 1e5 / took, None, Target::None);
    row("The most keys in etcd meanwhile", most_keys as f64, None, Target::None);
}
