//! Reads the config file, and again when it changes.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use bytesize::ByteSize;
use tokio::sync::{Notify, watch};
use tokio::task::spawn_blocking;
use tokio::time::timeout;

use crate::config::Config;
use crate::sys::{text_file, tls};
use crate::telemetry::{NoticeKind, Telemetry};

/// How often the file is read again. Unlike change notifications, polling works on every file
/// system, and through the symlink swap of a Kubernetes ConfigMap.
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
        Ok(Config::parse(&self.path.display().to_string(), &self.text, environment())?)
    }

    /// For a command, which can do without the parts that it does not need.
    #[cfg(feature = "cli")]
    pub fn salvage(&self, need: super::Need) -> Result<super::Salvaged> {
        Config::salvage(&self.path.display().to_string(), &self.text, environment(), need)
    }

    /// Applies a change once two polls in a row have read the same text, so that a half-written
    /// file is passed over. Notifying `asked`, as SIGHUP does, applies the file at once.
    pub async fn follow(
        self,
        live: watch::Sender<Arc<Config>>,
        asked: Arc<Notify>,
        telemetry: Telemetry,
    ) {
        // A pipe can be read only once.
        let path = self.path.clone();
        if !spawn_blocking(move || path.is_file()).await.unwrap_or(false) {
            return;
        }
        let notice = telemetry.notices.slot(NoticeKind::Config, "reloading the config");
        let (mut applied, mut previous) = (Ok(self.text), None);
        loop {
            let is_asked = timeout(POLL, asked.notified()).await.is_ok();
            let path = self.path.clone();
            let Ok(file) = spawn_blocking(move || Self::read(&path)).await else {
                return;
            };
            let seen = file.as_ref().map(|file| file.text.clone()).map_err(ToString::to_string);
            let is_stable = previous.replace(seen.clone()).as_ref() == Some(&seen);
            if !is_asked && (!is_stable || seen == applied) {
                continue;
            }
            applied = seen;
            let load = move || {
                let config = file?.parse()?;
                config.check_files().map(|()| config)
            };
            let Ok(loaded) = spawn_blocking(load).await else { return };
            let reloaded = loaded.map(|file| live.borrow().reloaded(&file));
            telemetry.metrics.config_refused.set(reloaded.is_err().into());
            match reloaded {
                Err(error) => {
                    notice.warn(format_args!("refused, so the old settings stay: {error:#}"))
                }
                Ok((config, waiting)) => {
                    live.send_replace(Arc::new(config));
                    tracing::info!("reloaded {}", self.path.display());
                    notice.set((!waiting.is_empty()).then(|| {
                        format!("a restart is needed for the change to {}", waiting.join(", "))
                    }));
                }
            }
        }
    }
}

fn environment() -> impl Iterator<Item = (String, String)> {
    let text = |text: std::ffi::OsString| text.to_string_lossy().into_owned();
    std::env::vars_os().map(move |(name, value)| (text(name), text(value)))
}

impl Config {
    /// Reads every certificate and secret for the servers once, so that a mistake shows at start-up.
    pub fn check_files(&self) -> Result<()> {
        self.unusable_files().next().map_or(Ok(()), |(_, error)| Err(error))
    }

    /// Each with the section that names it.
    pub(super) fn unusable_files(&self) -> impl Iterator<Item = (&'static str, anyhow::Error)> {
        let etcd = self.etcd.as_ref();
        let certificates = [
            ("etcd", etcd.and_then(|etcd| etcd.tls.as_ref())),
            ("nsq", self.nsq.tls.as_ref()),
            ("handler", self.handler.tls.as_ref()),
        ];
        let secrets = [
            ("etcd", "password", etcd.and_then(|etcd| etcd.password.as_ref())),
            ("admin", "token", self.admin.token.as_ref()),
            ("nsq", "auth_secret", self.nsq.auth_secret.as_ref()),
        ];
        let certificates = certificates.into_iter().filter_map(|(section, tls)| {
            Some((section, tls::Files::new(section, Some(tls?)).check().err()?))
        });
        certificates.chain(secrets.into_iter().filter_map(|(section, name, secret)| {
            Some((section, text_file::reveal(secret?).err()?.context(format!("{section}.{name}"))))
        }))
    }
}
