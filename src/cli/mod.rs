//! The `nsqshard` command. This is the binary's inside, not part of the library's interface.

mod dead_letters;
mod load;
mod skip;
mod status;
mod workload;

use std::io::{self, IsTerminal, Write};
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Result;
use clap::{Parser, Subcommand};
use tracing::Level;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::prelude::*;

use crate::config::{Address, Log, LogFormat, LogLevel};
use crate::{Config, Member};

/// Keyed, ordered, elastic consumer groups for stock NSQ.
#[derive(Parser)]
#[command(version)]
struct Arguments {
    /// The YAML file of settings
    #[arg(short, long, global = true, value_name = "FILE", default_value = "nsqshard.yaml")]
    config: PathBuf,
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Run a member until SIGTERM or Ctrl-C
    Run {
        /// This member's name [default: the host name]
        #[arg(long, value_name = "NAME")]
        id: Option<String>,
        /// Where to serve health, status and metrics, in place of admin.listen
        #[arg(long, value_name = "ADDR")]
        admin: Option<Address>,
        /// Run with no etcd: route, and own every shard
        #[arg(long)]
        standalone: bool,
    },
    /// Show the leader, the members, the shards and their backlog
    Status {
        /// Print what /v1/status serves
        #[arg(long)]
        json: bool,
    },
    /// Show a key's shard, topic and owner
    Locate {
        #[arg(allow_negative_numbers = true)]
        key: String,
    },
    /// Publish test messages to a source topic
    Load(load::Options),
    /// Show dead letters, or route them again
    DeadLetters(dead_letters::Options),
    /// Dead-letter the message that a key is stuck on
    Skip {
        #[arg(allow_negative_numbers = true)]
        key: String,
    },
}

pub fn main() -> ExitCode {
    match run(Arguments::parse()) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            let _ = writeln!(io::stderr(), "nsqshard: {error:#}");
            ExitCode::FAILURE
        }
    }
}

fn run(Arguments { config, command }: Arguments) -> Result<()> {
    let Config(mut config) = Config::load(config)?;
    crate::tls::check_files(&config)?;
    // A command's own progress is not news.
    let level =
        if matches!(command, Command::Run { .. }) { config.log.level } else { LogLevel::Warn };
    start_logging(Log { level, ..config.log });
    let runtime = tokio::runtime::Runtime::new()?;
    let outcome = runtime.block_on(async {
        match command {
            Command::Run { id, admin, standalone } => {
                config.admin.listen = admin.unwrap_or(config.admin.listen);
                let mut member = Member::new(Config(config));
                if let Some(id) = id {
                    member = member.id(id);
                }
                Ok(if standalone { member.standalone() } else { member }.run().await?)
            }
            Command::Status { json } => status::show(&config, json).await,
            Command::Locate { key } => status::locate(&config, &key).await,
            Command::Load(options) => load::run(&config, options).await,
            Command::DeadLetters(options) => dead_letters::run(&config, options).await,
            Command::Skip { key } => skip::run(&config, key).await,
        }
    });
    // Long enough to drop the tasks, which kills their children. A name lookup may hang for longer.
    runtime.shutdown_timeout(std::time::Duration::from_millis(200));
    outcome
}

fn start_logging(Log { level, format }: Log) {
    let level = match level {
        LogLevel::Error => Level::ERROR,
        LogLevel::Warn => Level::WARN,
        LogLevel::Info => Level::INFO,
        LogLevel::Debug => Level::DEBUG,
    };
    let lines = tracing_subscriber::fmt::layer()
        .with_writer(io::stderr)
        .with_target(false)
        .log_internal_errors(false);
    let lines = match format {
        LogFormat::Text => lines.with_ansi(io::stderr().is_terminal()).boxed(),
        LogFormat::Json => lines.json().flatten_event(true).boxed(),
    };
    let ours = Targets::new().with_target("nsqshard", level).with_default(Level::ERROR);
    tracing_subscriber::registry().with(lines).with(ours).init();
}

/// Prints a line. A reader that has had enough, such as `head`, is no error.
fn print(text: impl std::fmt::Display) -> Result<()> {
    match writeln!(io::stdout(), "{text}") {
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => Err(error.into()),
        _ => Ok(()),
    }
}
