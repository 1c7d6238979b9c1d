//! `doctor`: examines the servers and the cluster, judges what it saw, and prints that.

use std::io::{self, Write};
use std::time::Duration;

use anyhow::{Result, ensure};
use serde_json::json;
use tokio::time::sleep;

use super::output::{print, printable};
use super::remote::Remote;
use crate::cluster::RecordReader;
use crate::config::{Config, Salvaged};
use crate::records::EtcdRoom;
use crate::status::doctor::{Code, Finding, Severity, counted, days_left, examine, judge};

/// Longer than a planned handover usually takes.
const SECOND_LOOK: Duration = Duration::from_secs(1);

/// A config that did not load is a finding like any other.
pub async fn run(config: Result<Salvaged>, json: bool) -> Result<()> {
    let (findings, etcd_room): (Vec<_>, _) = match config {
        Ok(Salvaged { config, faults, left_out }) => {
            let (mut found, etcd_room) = diagnose(&config).await;
            if left_out.contains(&"handler") {
                // These would judge the defaults that stand in for it.
                found.retain(|it| !matches!(it.code, Code::AnyChannel | Code::NoAttemptLimit));
            }
            (faults.into_iter().map(bad_config).chain(found).collect(), etcd_room)
        }
        Err(error) => (vec![bad_config(format!("{error:#}"))], None),
    };
    let faults = findings.iter().filter(|it| it.severity == Severity::Fault).count();
    let warnings = findings.len() - faults;
    // Not a finding, since the estimate is young or the days are many.
    if let Some(room) =
        etcd_room.filter(|_| !json && findings.iter().all(|it| it.code != Code::EtcdFilling))
    {
        let _ = writeln!(io::stderr(), "{:9}{}\n", "note", days_left(room));
    }
    print(if json {
        let report = json!({"faults": faults, "warnings": warnings, "findings": findings, "etcd_room": etcd_room});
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

async fn diagnose(config: &Config) -> (Vec<Finding>, Option<EtcdRoom>) {
    let ask_standalone = async || Remote::open(config).await?.status().await;
    let etcd = RecordReader::new(config);
    let look = async || {
        let examination = examine(config, etcd.as_ref(), ask_standalone()).await;
        (judge(config, &examination), examination.cluster.ok().and_then(|it| it.status.etcd_room))
    };
    let first = look().await;
    if !first.0.iter().any(|it| it.code.occurs_in_a_handover()) {
        return first;
    }
    sleep(SECOND_LOOK).await;
    look().await
}

fn render(finding: &Finding) -> String {
    let label = match finding.severity {
        Severity::Fault => "FAULT",
        Severity::Warning => "warning",
    };
    format!("{label:9}{}\n{:9}{}.\n\n", printable(&finding.problem), "", printable(&finding.remedy))
}
