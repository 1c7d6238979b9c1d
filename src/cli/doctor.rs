//! `doctor`: examines the servers and the cluster, judges what it saw, and prints that.

use std::collections::BTreeMap;
use std::io::{self, Write};
use std::time::Duration;

use anyhow::{Result, ensure};
use serde_json::json;
use tokio::time::sleep;

use super::output::{print, printable};
use super::remote::Remote;
use crate::cluster::RecordReader;
use crate::config::{Config, Salvaged};
use crate::nsq::clocks::{Clocks, Skew};
use crate::records::EtcdRoom;
use crate::status::doctor::{Code, Finding, Severity, counted, days_left, examine, judge};

/// Longer than a planned handover usually takes.
const SECOND_LOOK: Duration = Duration::from_secs(1);

/// What is shown even if it is no finding.
#[derive(Default)]
struct Figures {
    etcd_room: Option<EtcdRoom>,
    clocks: Clocks,
}

/// A config that did not load is a finding like any other.
pub async fn run(config: Result<Salvaged>, json: bool) -> Result<()> {
    let (findings, Figures { etcd_room, clocks }): (Vec<_>, _) = match config {
        Ok(Salvaged { config, faults, left_out }) => {
            let (mut found, figures) = diagnose(&config).await;
            if left_out.contains(&"handler") {
                // These would judge the defaults that stand in for it.
                found.retain(|it| !matches!(it.code, Code::AnyChannel | Code::NoAttemptLimit));
            }
            (faults.into_iter().map(bad_config).chain(found).collect(), figures)
        }
        Err(error) => (vec![bad_config(format!("{error:#}"))], Figures::default()),
    };
    let faults = findings.iter().filter(|it| it.severity == Severity::Fault).count();
    let warnings = findings.len() - faults;
    // Not a finding, since the estimate is young or the days are many.
    if let Some(room) =
        etcd_room.filter(|_| !json && findings.iter().all(|it| it.code != Code::EtcdFilling))
    {
        let _ = writeln!(io::stderr(), "{:9}{}\n", "note", days_left(room));
    }
    if let Some(skews) = describe(&clocks).filter(|_| !json) {
        let _ = writeln!(io::stderr(), "{:9}{}\n", "note", printable(&skews));
    }
    print(if json {
        let skews =
            BTreeMap::from_iter(clocks.skews().map(|(nsqd, skew)| (nsqd.to_string(), skew)));
        let report = json!({
            "faults": faults, "warnings": warnings, "findings": findings, "etcd_room": etcd_room, "clock_skews": skews,
        });
        serde_json::to_string_pretty(&report)?
    } else {
        let total = format!("{}, {}", counted(faults, "fault"), counted(warnings, "warning"));
        findings.iter().map(render).chain([total]).collect()
    })?;
    ensure!(faults == 0, "some messages or jobs are held up");
    Ok(())
}

fn bad_config(problem: String) -> Finding {
    let remedy = "Correct it before a member restarts, since none would start with it";
    Finding::fault(Code::BadConfig, problem, remedy)
}

async fn diagnose(config: &Config) -> (Vec<Finding>, Figures) {
    let ask_standalone = async || Remote::open(config).await?.status().await;
    let etcd = RecordReader::new(config);
    let look = async || {
        let examination = examine(config, etcd.as_ref(), ask_standalone()).await;
        let findings = judge(config, &examination);
        let etcd_room = examination.cluster.ok().and_then(|it| it.status.etcd_room);
        let clocks = examination.stream.map(|it| it.clocks).unwrap_or_default();
        (findings, Figures { etcd_room, clocks })
    };
    let first = look().await;
    if !first.0.iter().any(|it| it.code.occurs_in_a_handover()) {
        return first;
    }
    sleep(SECOND_LOOK).await;
    look().await
}

fn describe(clocks: &Clocks) -> Option<String> {
    let each = clocks.skews().map(|(nsqd, Skew { seconds, error })| {
        format!("{nsqd} {:+.0} ms (±{:.0})", seconds * 1e3, (error * 1e3).ceil())
    });
    let each = Vec::from_iter(each);
    (!each.is_empty())
        .then(|| format!("source clocks, against this machine's: {}", each.join(", ")))
}

fn render(finding: &Finding) -> String {
    let label = match finding.severity {
        Severity::Fault => "FAULT",
        Severity::Warning => "warning",
    };
    format!("{label:9}{}\n{:9}{}.\n\n", printable(&finding.problem), "", printable(&finding.remedy))
}
