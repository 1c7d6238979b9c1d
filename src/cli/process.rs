//! What belongs to the whole process, and so is left alone by the library: logs and limits.

use std::io::{self, IsTerminal, Write};
use std::sync::OnceLock;

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tracing::Level;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::fmt::MakeWriter;
use tracing_subscriber::prelude::*;
use tracing_subscriber::{Registry, reload};

use super::log_writer::LogWriter;
use crate::config::{Live, LogFormat, LogLevel};
use crate::sys::tasks::panic_text;

/// Set in a member, which must never wait for stderr.
static LOG: OnceLock<LogWriter> = OnceLock::new();

/// Sets the process up for a member, whose log level follows the config.
pub fn prepare(mut config: Live) -> io::Result<()> {
    let (log, writer) = (config.borrow_and_update().log, LogWriter::start(io::stderr())?);
    let writer = LOG.get_or_init(|| writer);
    let filter = log_to(|| writer.clone(), log.format, log.level);
    std::panic::set_hook(Box::new(|panic| {
        let at = panic.location().map(ToString::to_string);
        tracing::error!(at, "panicked: {:?}", panic_text(panic.payload()));
    }));
    tokio::spawn(async move {
        while config.changed().await.is_ok() {
            let _ = filter.reload(targets(config.borrow_and_update().log.level));
        }
    });
    // Raises the open-file limit. If that is refused, a notice says whether the old one is too low.
    let limit = getrlimit(Resource::Nofile);
    let _ = setrlimit(Resource::Nofile, Rlimit { current: limit.maximum, ..limit });
    Ok(())
}

/// For a command.
pub fn start_logging(format: LogFormat, level: LogLevel) {
    log_to(io::stderr, format, level);
}

/// Writes the process's last line, if it has one, after all that it has logged.
pub fn finish_log(last_line: Option<String>) {
    let text = last_line.map(|line| line + "\n");
    match LOG.get() {
        None => text.into_iter().for_each(|text| _ = io::stderr().write_all(text.as_bytes())),
        Some(log) => {
            text.into_iter().for_each(|text| _ = log.clone().write_all(text.as_bytes()));
            log.wait_until_written();
        }
    }
}

fn log_to(
    writer: impl for<'a> MakeWriter<'a> + Send + Sync + 'static,
    format: LogFormat,
    level: LogLevel,
) -> reload::Handle<Targets, Registry> {
    let lines = tracing_subscriber::fmt::layer()
        .with_writer(writer)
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
