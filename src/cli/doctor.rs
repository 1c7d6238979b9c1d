//! `doctor`: examines the servers and the cluster, judges what it saw, and prints that.

use std::time::Duration;

use anyhow::{Result, ensure};
use serde_json::json;
use tokio::time::sleep;

use super::output::{print, printable};
use super::remote::Remote;
use crate::cluster::RecordReader;
use crate::config::{Config, Salvaged};
use crate::status::doctor::{Code, Finding, Severity, counted, examine, judge};

/// Longer than a planned handover usually takes.
const SECOND_LOOK: Duration = Duration::from_secs(1);

/// A config that did not load is a finding like any other.
pub async fn run(config: Result<Salvaged>, json: bool) -> Result<()> {
    let findings = match config {
        Ok(Salvaged { config, faults, left_out }) => {
            let mut found = diagnose(&config).await;
            if left_out.contains(&"handler") {
                // These would judge the defaults that stand in for it.
                found.retain(|it| !matches!(it.code, Code::AnyChannel | Code::NoAttemptLimit));
            }
            faults.into_iter().map(bad_config).chain(found).collect()
        }
        Err(error) => vec![bad_config(format!("{error:#}"))],
    };
    let faults = findings.iter().filter(|it| it.severity == Severity::Fault).count();
    let warnings = findings.len() - faults;
    print(if json {
        let report = json!({"faults": faults, "warnings": warnings, "findings": findings});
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

async fn diagnose(config: &Config) -> Vec<Finding> {
    let ask_standalone = async || Remote::open(config).await?.status().await;
    let etcd = RecordReader::new(config);
    let look = async || judge(config, &examine(config, etcd.as_ref(), ask_standalone()).await);
    let findings = look().await;
    if !findings.iter().any(|it| it.code.occurs_in_a_handover()) {
        return findings;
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
