//! Reads the config file, and again when it changes.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use bytesize::ByteSize;
use tokio::sync::{Notify, watch};
use tokio::time::timeout;

use crate::config::Config;
use crate::telemetry::Telemetry;
use crate::{text_file, tls};

/// Reading it is the one way to see a change that works on every file system, and through the
/// symlink swap of a ConfigMap.
const POLL: Duration = Duration::from_millis(200);

#[derive(Clone)]
pub struct ConfigFile {
    path: PathBuf,
    text: String,
}

impl ConfigFile {
    pub fn read(path: &Path) -> Result<Self> {
        Ok(Self { path: path.to_owned(), text: text_file::read(path, ByteSize::mib(1))? })
    }

    pub fn parse(&self) -> Result<Config> {
        let text = |text: std::ffi::OsString| text.to_string_lossy().into_owned();
        let environment = std::env::vars_os().map(|(name, value)| (text(name), text(value)));
        Ok(Config::parse(&self.path.display().to_string(), &self.text, environment)?)
    }

    /// Applies each change that has stood for one poll, so that a half-written file is passed over.
    /// `asked` applies the file at once.
    pub async fn follow(
        self,
        live: watch::Sender<Arc<Config>>,
        asked: Arc<Notify>,
        telemetry: Telemetry,
    ) {
        // A pipe can be read only once.
        if !self.path.is_file() {
            return;
        }
        let post = telemetry.board.post("reloading the config");
        let (mut applied, mut previous) = (Ok(self.text), None);
        loop {
            let is_asked = timeout(POLL, asked.notified()).await.is_ok();
            let path = self.path.clone();
            let Ok(file) = tokio::task::spawn_blocking(move || Self::read(&path)).await else {
                return;
            };
            let seen = file.as_ref().map(|file| file.text.clone()).map_err(ToString::to_string);
            let is_stable = previous.replace(seen.clone()).as_ref() == Some(&seen);
            if !is_asked && (!is_stable || seen == applied) {
                continue;
            }
            applied = seen;
            let reloaded = file.and_then(|file| file.parse()).and_then(|file| {
                tls::check_files(&file)?;
                Ok(live.borrow().reloaded(&file))
            });
            telemetry.metrics.config_refused.set(reloaded.is_err().into());
            match reloaded {
                Err(error) => {
                    post.warn(format_args!("refused, so the old settings stay: {error:#}"))
                }
                Ok((config, waiting)) => {
                    live.send_replace(Arc::new(config));
                    tracing::info!("reloaded {}", self.path.display());
                    post.set((!waiting.is_empty()).then(|| {
                        format!("a restart is needed for the change to {}", waiting.join(", "))
                    }));
                }
            }
        }
    }
}
