//! `jobs list`, `history` and `run`.

use std::time::Duration;

use anyhow::{Context, Result, ensure};

use super::output::{or_dash, print, printable, table};
use super::remote::Remote;
use crate::config::Config;
use crate::plan::Command;
use crate::records::{Cause, Outcome};
use crate::status::{JobStatus, PastRun, Status};

#[derive(clap::Subcommand)]
pub enum Action {
    /// Show each job with its last and next run
    List {
        /// Print them with their history, as /v1/status does
        #[arg(long)]
        json: bool,
    },
    /// Show a job's latest runs, with the last lines of their output
    History { name: String },
    /// Start a job now
    Run {
        name: String,
        /// Wait for it to end, and fail if it fails
        #[arg(long)]
        wait: bool,
    },
}

pub async fn run(config: &Config, action: Action) -> Result<()> {
    let remote = Remote::open(config).await?;
    let status = remote.records().await?;
    match action {
        Action::List { json: true } => print(serde_json::to_string_pretty(&status.jobs)?),
        Action::List { .. } if status.jobs.is_empty() => print("no jobs"),
        Action::List { .. } => print(overview(&status.jobs)),
        Action::History { name } => {
            let job = find(status, &name)
                .with_context(|| format!("there is no job {name:?}; see `jobs list`"))?;
            if job.history.is_empty() {
                return print(format_args!("{name} has not run yet"));
            }
            job.history.iter().try_for_each(|run| print(in_full(run)))
        }
        Action::Run { name, wait } => {
            let before = find(status, &name).and_then(|job| Some(job.history.first()?.number));
            remote.steer(&Command::RunJob { name: name.clone() }).await?;
            print(format_args!("started {name}"))?;
            if wait { await_end(&remote, &name, before).await } else { Ok(()) }
        }
    }
}

async fn await_end(remote: &Remote<'_>, name: &str, before: Option<u64>) -> Result<()> {
    let is_ours = |run: &PastRun| Some(run.number) > before && run.cause == Cause::Manual;
    let ended = |status| {
        find(status, name)
            .map_or(Some(None), |job| job.history.into_iter().rfind(is_ours).map(Some))
    };
    let run =
        remote.wait_for(Duration::MAX, ended).await?.flatten().context("the job was removed")?;
    print(in_full(&run))?;
    ensure!(run.outcome == Outcome::Succeeded, "{name}: {}", run.outcome);
    Ok(())
}

fn find(status: Status, name: &str) -> Option<JobStatus> {
    status.jobs.into_iter().find(|job| job.name == name)
}

pub fn overview(jobs: &[JobStatus]) -> String {
    let row = |job: &JobStatus| {
        let now = match &job.running {
            Some(run) if run.members.is_empty() => {
                format!("{} of {} items wait for a member", run.items_remaining, run.items)
            }
            Some(run) if run.items > 1 => {
                format!("{} of {} items remain", run.items_remaining, run.items)
            }
            Some(run) => format!("running on {}", or_dash(run.members.first())),
            None => if job.due { "due" } else { "idle" }.to_owned(),
        };
        let last = job.last_run().or(job.history.first()).map(in_brief);
        [
            job.name.clone(),
            or_dash(job.schedule.as_ref()),
            now,
            or_dash(job.next_fire.as_ref()),
            or_dash(last),
        ]
    };
    let notice = |job: &JobStatus| Some(format!("\n! {}: {}", job.name, job.notice.as_ref()?));
    table(["JOB", "SCHEDULE", "NOW", "NEXT", "LAST"], jobs.iter().map(row))
        + &String::from_iter(jobs.iter().filter_map(notice))
}

fn in_brief(run: &PastRun) -> String {
    format!("{} {}", run.fire_time, run.outcome)
}

fn in_full(run: &PastRun) -> String {
    let took = humantime::format_duration(Duration::from_millis(run.duration_ms));
    let facts = [
        Some(in_brief(run)),
        run.missed_because.as_ref().map(|why| format!("fires: {}, {why}", run.missed_fires)),
        run.member.as_ref().map(|member| format!("on {member}, in {took}")),
        run.item.filter(|_| run.failed_items > 0).map(|item| format!("first at item {item}")),
        run.exit_status.map(|status| format!("exit status {status}")),
        (run.attempts > 1).then(|| format!("{} attempts", run.attempts)),
        run.items.map(|items| {
            format!(
                "{items} items, {} failed, {} given out again",
                run.failed_items, run.reissued_items
            )
        }),
    ];
    let output = run.output.lines().map(|line| format!("\n    {}", printable(line)));
    Vec::from_iter(facts.into_iter().flatten()).join(", ") + &String::from_iter(output)
}
