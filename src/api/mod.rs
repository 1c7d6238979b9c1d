//! The library's entry point, which the `run` command uses too.

use std::path::Path;
use std::sync::Arc;
use std::{fmt, io};

use anyhow::{Context, anyhow};
use futures_util::FutureExt;
use tokio::net::TcpListener;
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::{Notify, mpsc, watch};
use tokio::task::JoinSet;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use crate::admin;
use crate::cluster::Cluster;
use crate::config::{self, Address, ConfigFile, Live};
use crate::handler::{self, AnyHandler, Failure, Handler, HandlerContext};
use crate::key::{KeyFunction, Keyed};
use crate::leadership::{Leadership, Listener, ServiceController};
use crate::member::{MemberContext, Readiness};
use crate::nsq::Http;
use crate::records::{Report, SavedLeadership};
use crate::stream::worker::{Skips, StuckKeys};
use crate::telemetry::Telemetry;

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
pub struct Config {
    pub(crate) settings: config::Config,
    file: Option<ConfigFile>,
}

impl Config {
    /// Reads a YAML file, with `NSQSHARD_*` environment variables overriding it. A member reloads
    /// the file when it changes.
    pub fn load(path: impl AsRef<Path>) -> Result<Self, Error> {
        let file = ConfigFile::read(path.as_ref()).map_err(Error)?;
        Ok(Self { settings: file.parse().map_err(Error)?, file: Some(file) })
    }

    /// Reads YAML text alone, with no environment.
    ///
    /// ```
    /// let error = nsqshard::Config::from_yaml("clustr: orders").err().unwrap();
    /// assert!(error.to_string().contains("did you mean cluster?"));
    /// ```
    pub fn from_yaml(yaml: &str) -> Result<Self, Error> {
        let settings =
            config::Config::parse("config", yaml, []).map_err(|error| Error(error.into()))?;
        Ok(Self { settings, file: None })
    }
}

/// One process of a cluster: a candidate for leader, and an owner of shards.
#[must_use]
pub struct Member {
    live: watch::Sender<Arc<config::Config>>,
    file: Option<ConfigFile>,
    hangup: Arc<Notify>,
    id: Option<String>,
    admin: Option<Address>,
    standalone: bool,
    handler: Option<AnyHandler>,
    key_function: Option<KeyFunction>,
    listener: Option<Listener>,
}

impl Member {
    /// A member named after the host, with the handler that `handler.type` names.
    pub fn new(config: Config) -> Self {
        Self {
            live: watch::Sender::new(Arc::new(config.settings)),
            file: config.file,
            hangup: Arc::default(),
            id: None,
            admin: None,
            standalone: false,
            handler: None,
            key_function: None,
            listener: None,
        }
    }

    /// The flags of the `run` command.
    pub(crate) fn with_flags(
        self,
        id: Option<String>,
        admin: Option<Address>,
        standalone: bool,
    ) -> Self {
        Self { id, admin, standalone, ..self }
    }

    pub(crate) fn live(&self) -> Live {
        self.live.subscribe()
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
        Self { handler: Some(AnyHandler::new(handler, Some(self.live()))), ..self }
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

    /// Calls `listener` on each change of leadership, one at a time, under the matching hook's time
    /// limit: after `on_promote` and `on_follow`, and together with `on_demote`. A failed promotion
    /// gives the leadership up, and a failure to follow is tried again. A call is dropped when a
    /// later change overtakes it.
    ///
    /// ```
    /// # use nsqshard::{Leadership, Member};
    /// # fn watched(member: Member) -> Member {
    /// member.on_leadership(async |change| {
    ///     match change {
    ///         Leadership::Promoted { epoch, .. } => println!("leading, with the token {epoch}"),
    ///         Leadership::Demoted { .. } => println!("no longer leading"),
    ///         _ => {}
    ///     }
    ///     Ok(())
    /// })
    /// # }
    /// ```
    pub fn on_leadership<F>(
        self,
        listener: impl Fn(Leadership) -> F + Send + Sync + 'static,
    ) -> Self
    where
        F: Future<Output = Result<(), Failure>> + Send + 'static,
    {
        Self { listener: Some(Arc::new(move |change| listener(change).boxed())), ..self }
    }

    /// Runs until SIGTERM or SIGINT, then hands over. A second signal ends it at once, as an error.
    /// SIGHUP reloads the config file.
    pub async fn run(self) -> Result<(), Error> {
        let listen = |kind| signal(kind).map_err(|error: io::Error| Error(error.into()));
        let (mut terminate, mut interrupt) =
            (listen(SignalKind::terminate())?, listen(SignalKind::interrupt())?);
        let (mut hangups, hangup) = (listen(SignalKind::hangup())?, Arc::clone(&self.hangup));
        let shutdown = CancellationToken::new();
        let two_signals = async {
            loop {
                tokio::select! {
                    _ = terminate.recv() => {}
                    _ = interrupt.recv() => {}
                    _ = hangups.recv() => {
                        hangup.notify_one();
                        continue;
                    }
                }
                if shutdown.is_cancelled() {
                    return;
                }
                shutdown.cancel();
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
        let context = HandlerContext {
            config: self.live(),
            fatal,
            stop: CancellationToken::new(),
            tasks: TaskTracker::new(),
            notices: telemetry.notices.clone(),
        };
        let stop_handler = context.stop.clone().drop_guard();
        let mut background = JoinSet::new();
        if let Some(file) = self.file.clone() {
            background.spawn(file.follow(
                self.live.clone(),
                Arc::clone(&self.hangup),
                telemetry.clone(),
            ));
        }
        let (member, listener, saved) = self.assemble(&context, telemetry).await.map_err(Error)?;
        background.spawn(admin::serve(listener, Arc::clone(&member)));
        let stop = CancellationToken::new();
        let mut running = std::pin::pin!(crate::member::run(&member, saved, &stop));
        let ended = tokio::select! {
            ended = &mut running => ended,
            fault = async { tokio::select! { () = shutdown => None, fault = faults.recv() => fault } } => {
                stop.cancel();
                running.await.and(fault.map_or(Ok(()), Err))
            }
        };
        drop(stop_handler);
        context.tasks.close();
        context.tasks.wait().await;
        ended.map_err(Error)
    }

    async fn assemble(
        self,
        context: &HandlerContext,
        telemetry: Telemetry,
    ) -> anyhow::Result<(Arc<MemberContext>, TcpListener, Option<SavedLeadership>)> {
        let Self { id, admin, standalone, handler, key_function, listener, .. } = self;
        let config = Arc::clone(&context.config.borrow());
        config.check_files()?;
        let id =
            id.unwrap_or_else(|| rustix::system::uname().nodename().to_string_lossy().into_owned());
        config::check_name(&id).map_err(|problem| anyhow!("the member id {problem}"))?;

        let (service, saved) = ServiceController::new(
            &id,
            config.leadership.clone(),
            listener,
            telemetry.notices.clone(),
        )?;
        let cluster = if standalone {
            Cluster::in_memory()
        } else {
            let etcd = config.etcd.as_ref();
            let etcd =
                etcd.context("the config has no etcd section: add one, or run with --standalone")?;
            Cluster::watch(&config.cluster, etcd, &telemetry).await?
        };
        let address = admin.as_ref().unwrap_or(&config.admin.listen);
        let listener = TcpListener::bind(address.to_string()).await.with_context(|| {
            format!("cannot serve the admin API on {address}; choose another with --admin or admin.listen")
        })?;
        let admin = listener.local_addr()?.to_string();
        tracing::info!("admin API on http://{admin}");
        let (handler, nsq) = match handler {
            Some(own) => (Some(own), None),
            None => handler::built_in(context).await?,
        };
        let http = Http::new(&config.nsq);
        let member = MemberContext {
            id,
            live: context.config.clone(),
            standalone,
            key_function,
            handler,
            service,
            cluster,
            http,
            skips: Skips::default(),
            stuck_keys: StuckKeys::default(),
            telemetry,
            report: watch::Sender::new(Report { admin, nsq, ..Report::default() }),
            readiness: watch::Sender::new(Readiness::Joining),
        };
        Ok((Arc::new(member), listener, saved))
    }
}
