//! Findings about the etcd servers.

use std::collections::BTreeSet;

use bytesize::ByteSize;

use crate::cluster::{EndpointStatus, Error};
use crate::records::EtcdRoom;
use crate::status::doctor::finding::{Code, Finding, counted};

const NEAR_QUOTA_PERCENT: u64 = 80;
const FEW_DAYS: u32 = 100;
const FREE_SPACE: &str = "Run `etcdctl compact` and `etcdctl defrag`, and start etcd with \
                          --auto-compaction-retention, since every heartbeat is a write";

pub fn judge(endpoints: &[Result<EndpointStatus, Error>], is_readable: bool) -> Vec<Finding> {
    let unreachable = endpoints.iter().filter_map(|it| it.as_ref().err()).map(|error| {
        let remedy = "Start it or restore its quorum, or correct the etcd section. Members rejoin \
                      by themselves";
        Finding::fault(Code::EtcdUnreachable, error.to_string(), remedy)
            .only_warning_if(is_readable)
    });
    let nodes = || endpoints.iter().flatten();
    let alarms: BTreeSet<_> = nodes().flat_map(|node| &node.alarms).collect();
    unreachable
        .chain(alarms.into_iter().map(|name| alarm(name)))
        .chain(nodes().filter_map(near_quota))
        .chain(nodes().filter_map(lease_bugs))
        .collect()
}

pub fn days_left(room: EtcdRoom) -> String {
    let days = match room.days_left {
        0 => "less than a day".to_owned(),
        days => format!("about {}", counted(days as usize, "day")),
    };
    format!(
        "unless etcd is compacted, its database reaches its quota in {days}, and every member stops"
    )
}

pub fn filling(room: EtcdRoom) -> Option<Finding> {
    let remedy = "Start etcd with --auto-compaction-retention=10m. If it has a longer retention, \
                  this ends once that has passed twice";
    (room.is_settled && room.days_left < FEW_DAYS)
        .then(|| Finding::warning(Code::EtcdFilling, days_left(room), remedy))
}

fn alarm(name: &str) -> Finding {
    let cure =
        if name == "NOSPACE" { FREE_SPACE } else { "Replace the node that etcd's log names" };
    Finding::fault(
        Code::EtcdAlarm,
        format!("etcd has a {name} alarm and refuses writes, so no member can prove its lease"),
        format!("{cure}. Then run `etcdctl alarm disarm`"),
    )
}

fn near_quota(node: &EndpointStatus) -> Option<Finding> {
    let size = node.database_bytes?;
    let quota = node.quota_bytes.filter(|quota| size >= quota / 100 * NEAR_QUOTA_PERCENT)?;
    let problem = format!(
        "the database of etcd at {} takes {} of a quota of {}, at which every member stops",
        node.endpoint,
        ByteSize(size),
        ByteSize(quota)
    );
    Some(Finding::warning(Code::EtcdNearQuota, problem, FREE_SPACE))
}

fn lease_bugs(node: &EndpointStatus) -> Option<Finding> {
    let version = node.version.as_ref()?;
    let mut numbers = version.split(['.', '-']).map(str::parse::<u32>);
    let mut number = || numbers.next()?.ok();
    // These patches fixed the latest known bug, which let a revoked lease be renewed.
    let has_bugs = match (number()?, number()?, number()?) {
        (3, 4, patch) => patch < 38,
        (3, 5, patch) => patch < 23,
        (3, 6, patch) => patch < 5,
        version => version < (3, 4, 0),
    };
    let problem = format!(
        "etcd at {} is version {version}, which has known lease bugs that can cause needless failovers",
        node.endpoint
    );
    let remedy = "Upgrade it to at least 3.5.28 or 3.6.9";
    has_bugs.then(|| Finding::warning(Code::EtcdLeaseBugs, problem, remedy))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::config::Address;
    use crate::status::doctor::finding::Severity;

    fn findings(version: &str, database_bytes: u64, quota: Option<u64>) -> Vec<(Severity, Code)> {
        let node = EndpointStatus {
            endpoint: Address::new("etcd", 2379),
            version: Some(version.to_owned()),
            database_bytes: Some(database_bytes),
            quota_bytes: quota,
            alarms: Vec::new(),
        };
        judge(&[Ok(node)], true).iter().map(|it| (it.severity, it.code)).collect()
    }

    #[test]
    fn a_version_from_before_the_lease_fixes_is_a_warning() {
        for old in ["3.3.27", "3.4.23", "3.4.37", "3.5.22", "3.6.0-rc.1", "3.6.4"] {
            assert_eq!(findings(old, 0, None), [(Severity::Warning, Code::EtcdLeaseBugs)], "{old}");
        }
        for fixed in ["3.4.38", "3.5.23", "3.6.5", "3.6.17", "3.7.0", "4.0.0", "unknown"] {
            assert_eq!(findings(fixed, 0, None), [], "{fixed}");
        }
    }

    #[test]
    fn four_fifths_of_the_quota_is_near() {
        assert_eq!(findings("3.6.9", 799, Some(1000)), []);
        assert_eq!(findings("3.6.9", 800, Some(1000)), [(Severity::Warning, Code::EtcdNearQuota)]);
        assert_eq!(findings("3.6.9", u64::MAX, None), []);
    }
}
