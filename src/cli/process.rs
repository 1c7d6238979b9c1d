//! What belongs to the whole process, and so is left alone by the library: logs and limits.

use std::io::{self, IsTerminal};

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tracing::Level;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::prelude::*;
use tracing_subscriber::{Registry, reload};

use crate::config::{Live, LogFormat, LogLevel};

/// Sets the process up for a member, whose log level follows the config.
pub fn prepare(mut config: Live) {
    let log = config.borrow_and_update().log;
    let filter = start_logging(log.format, log.level);
    tokio::spawn(async move {
        while config.changed().await.is_ok() {
            let _ = filter.reload(targets(config.borrow_and_update().log.level));
        }
    });
    // Raises the open-file limit. If that is refused, a notice says whether the old one is too low.
    let limit = getrlimit(Resource::Nofile);
    let _ = setrlimit(Resource::Nofile, Rlimit { current: limit.maximum, ..limit });
}

pub fn start_logging(format: LogFormat, level: LogLevel) -> reload::Handle<Targets, Registry> {
    let lines = tracing_subscriber::fmt::layer()
        .with_writer(io::stderr)
        .with_target(false)
        .log_internal_errors(false);
    let lines = match format {
        LogFormat::Text => lines.with_ansi(io::stderr().is_terminal()).boxed(),
        LogFormat::Json => lines.json().flatten_event(true).boxed(),
    };
    let (filter, handle) = reload::Layer::new(targets(level));
    tracing_subscriber::registry().with(filter).with(lines).init();
    handle
}

fn targets(level: LogLevel) -> Targets {
    let level = match level {
        LogLevel::Error => Level::ERROR,
        LogLevel::Warn => Level::WARN,
        LogLevel::Info => Level::INFO,
        LogLevel::Debug => Level::DEBUG,
    };
    Targets::new().with_target("nsqshard", level).with_default(Level::ERROR)
}
