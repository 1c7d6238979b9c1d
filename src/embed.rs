//! The library's entry point, which the `run` command uses too.

use std::path::Path;
use std::sync::Arc;
use std::{fmt, io};

use anyhow::{Context, anyhow};
use bytesize::ByteSize;
use tokio::net::TcpListener;
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::{mpsc, watch};
use tokio_util::sync::CancellationToken;
use tokio_util::task::{AbortOnDropHandle, TaskTracker};

use crate::cluster::Cluster;
use crate::handler::{self, AnyHandler, Handler, Services};
use crate::key::{KeyFunction, Keyed};
use crate::member::{Parts, Standing};
use crate::nsq::Http;
use crate::plan::Report;
use crate::telemetry::Telemetry;
use crate::worker::Skips;
use crate::{admin, config, member, text_file};

/// A fault in the settings, or one that stopped a member. Its text names the cause.
pub struct Error(pub(crate) anyhow::Error);

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:#}", self.0)
    }
}

/// The same as `Display`, since this is what a `main` that returns it prints.
impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl std::error::Error for Error {}

/// Validated settings. `docs/configuration.md` lists them.
#[derive(Clone)]
pub struct Config(pub(crate) config::Config);

impl Config {
    /// Reads a YAML file, with `NSQSHARD_*` environment variables overriding it.
    pub fn load(path: impl AsRef<Path>) -> Result<Self, Error> {
        let path = path.as_ref();
        let yaml = text_file::read(path, ByteSize::mib(1)).map_err(Error)?;
        let text = |text: std::ffi::OsString| text.to_string_lossy().into_owned();
        let environment = std::env::vars_os().map(|(name, value)| (text(name), text(value)));
        Self::parse(&path.display().to_string(), &yaml, environment)
    }

    /// Reads YAML text alone, with no environment.
    ///
    /// ```
    /// let error = nsqshard::Config::from_yaml("clustr: orders").err().unwrap();
    /// assert!(error.to_string().contains("did you mean cluster?"));
    /// ```
    pub fn from_yaml(yaml: &str) -> Result<Self, Error> {
        Self::parse("config", yaml, [])
    }

    fn parse(
        file: &str,
        yaml: &str,
        environment: impl IntoIterator<Item = (String, String)>,
    ) -> Result<Self, Error> {
        config::Config::parse(file, yaml, environment)
            .map(Self)
            .map_err(|error| Error(error.into()))
    }
}

/// One process of a cluster: a candidate for leader, and an owner of shards.
#[must_use]
pub struct Member {
    config: config::Config,
    id: Option<String>,
    standalone: bool,
    handler: Option<AnyHandler>,
    key_function: Option<KeyFunction>,
}

impl Member {
    /// A member named after the host, with the handler that `handler.type` names.
    pub fn new(config: Config) -> Self {
        Self { config: config.0, id: None, standalone: false, handler: None, key_function: None }
    }

    /// Its name in the cluster. Of two processes with one id, the second waits.
    pub fn id(self, id: impl Into<String>) -> Self {
        Self { id: Some(id.into()), ..self }
    }

    /// Runs with no etcd, as the only member: it routes, and owns every shard.
    pub fn standalone(self) -> Self {
        Self { standalone: true, ..self }
    }

    /// Takes the place of `handler.type`. The other `handler` settings still apply.
    pub fn handler(self, handler: impl Handler) -> Self {
        Self {
            handler: Some(AnyHandler::new(
                handler,
                Some(watch::channel(Arc::new(self.config.clone())).1),
            )),
            ..self
        }
    }

    /// Takes keys with `function` instead of `source.key`. Router and owner each call it, so it
    /// must depend on the body alone, and every member must have the same one. A panic counts as
    /// [`Keyed::Missing`].
    ///
    /// ```
    /// # use nsqshard::{Keyed, Member};
    /// # fn csv(member: Member) -> Member {
    /// member.key_function(|body| match str::from_utf8(body).ok().and_then(|it| it.split_once(',')) {
    ///     Some(("test", _)) => Keyed::Skip,
    ///     Some((account, _)) => Keyed::By(account.to_owned()),
    ///     None => Keyed::Missing,
    /// })
    /// # }
    /// ```
    pub fn key_function(self, function: impl Fn(&[u8]) -> Keyed + Send + Sync + 'static) -> Self {
        Self { key_function: Some(Arc::new(function)), ..self }
    }

    /// Runs until SIGTERM or SIGINT, then hands over. A second signal ends it at once, as an error.
    pub async fn run(self) -> Result<(), Error> {
        let listen = |kind| signal(kind).map_err(|error: io::Error| Error(error.into()));
        let (mut terminate, mut interrupt) =
            (listen(SignalKind::terminate())?, listen(SignalKind::interrupt())?);
        let shutdown = CancellationToken::new();
        let two_signals = async {
            for _ in 0..2 {
                tokio::select! {
                    _ = terminate.recv() => shutdown.cancel(),
                    _ = interrupt.recv() => shutdown.cancel(),
                }
            }
        };
        tokio::select! {
            ended = self.run_until(shutdown.cancelled()) => ended,
            () = two_signals => Err(Error(anyhow!("stopped by a second signal, with no handover"))),
        }
    }

    /// Runs until `shutdown` completes, then hands over leadership and shards, and leaves.
    /// Dropping the future instead is the same as a crash.
    pub async fn run_until(self, shutdown: impl Future<Output = ()>) -> Result<(), Error> {
        let (fatal, mut faults) = mpsc::unbounded_channel();
        let telemetry = Telemetry::default();
        let services = Services {
            config: watch::channel(Arc::new(self.config.clone())).1,
            fatal,
            stop: CancellationToken::new(),
            tasks: TaskTracker::new(),
            board: telemetry.board.clone(),
        };
        let stop_services = services.stop.clone().drop_guard();
        let (parts, listener) = self.assemble(&services, telemetry).await.map_err(Error)?;
        let _admin =
            AbortOnDropHandle::new(tokio::spawn(admin::serve(listener, Arc::clone(&parts))));
        let stop = CancellationToken::new();
        let mut running = std::pin::pin!(member::run(&parts, &stop));
        let ended = tokio::select! {
            ended = &mut running => ended,
            fault = async { tokio::select! { () = shutdown => None, fault = faults.recv() => fault } } => {
                stop.cancel();
                running.await.and(fault.map_or(Ok(()), Err))
            }
        };
        drop(stop_services);
        services.tasks.close();
        services.tasks.wait().await;
        ended.map_err(Error)
    }

    async fn assemble(
        self,
        services: &Services,
        telemetry: Telemetry,
    ) -> anyhow::Result<(Arc<Parts>, TcpListener)> {
        let Self { mut config, id, standalone, handler, key_function } = self;
        crate::tls::check_files(&config)?;
        let id =
            id.unwrap_or_else(|| rustix::system::uname().nodename().to_string_lossy().into_owned());
        config::check_name(&id).map_err(|problem| anyhow!("the member id {problem}"))?;

        let cluster = if standalone {
            config.leader_consumes = config::LeaderConsumes::Always;
            Cluster::in_memory()
        } else {
            let etcd = config.etcd.as_ref();
            let etcd =
                etcd.context("the config has no etcd section: add one, or run with --standalone")?;
            Cluster::watch(&config.cluster, etcd, &telemetry).await?
        };
        let address = &config.admin.listen;
        let listener = TcpListener::bind(address.to_string()).await.with_context(|| {
            format!("cannot serve the admin API on {address}; choose another with --admin or admin.listen")
        })?;
        let admin = listener.local_addr()?.to_string();
        tracing::info!("admin API on http://{admin}");
        let (handler, nsq) = match handler {
            Some(own) => (Some(own), None),
            None => handler::built_in(services).await?,
        };
        let http = Http::new(&config.nsq);
        let parts = Parts {
            id,
            config: Arc::new(config),
            standalone,
            key_function,
            handler,
            cluster,
            http,
            skips: Skips::default(),
            telemetry,
            report: watch::Sender::new(Report { admin, nsq, ..Report::default() }),
            standing: watch::Sender::new(Standing::Joining),
        };
        Ok((Arc::new(parts), listener))
    }
}
