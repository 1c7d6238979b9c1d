//! Starts a member's parts, and stops them again.

use std::sync::Arc;

use anyhow::{Context, anyhow};
use tokio::net::TcpListener;
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::{mpsc, watch};
use tokio::task::JoinSet;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use super::error::{Error, ErrorKind, WithKind};
use super::member::{AdminSocket, Member};
use crate::cluster::Cluster;
use crate::handler::{self, HandlerContext};
use crate::leadership::ServiceController;
use crate::member::{MemberContext, Readiness};
use crate::nsq::Http;
use crate::records::{Report, SavedLeadership};
use crate::stream::worker::{KeyRequests, WaitingKeys};
use crate::sys::listener;
use crate::telemetry::Telemetry;
use crate::{admin, config};

impl Member {
    /// Runs until SIGTERM or SIGINT, then hands over. A second signal ends it at once, as an error.
    /// SIGHUP reloads the config file.
    pub async fn run(self) -> Result<(), Error> {
        let listen = |kind| signal(kind).kind(ErrorKind::Listen);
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
            () = two_signals => {
                Err(ErrorKind::Interrupted.error(anyhow!("stopped by a second signal, with no handover")))
            }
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
        let monitor = self.monitor();
        let (member, listener, saved) = self.assemble(&context, telemetry).await?;
        let _attached = monitor.attach(&member);
        background.spawn(admin::serve(listener, Arc::clone(&member)));
        let stop = CancellationToken::new();
        let mut running = std::pin::pin!(crate::member::run(&member, saved, &stop));
        let ended = tokio::select! {
            ended = &mut running => ended.kind(ErrorKind::Cluster),
            fault = async { tokio::select! { () = shutdown => None, fault = faults.recv() => fault } } => {
                stop.cancel();
                let left = running.await.kind(ErrorKind::Cluster);
                left.and(fault.map_or(Ok(()), Err).kind(ErrorKind::Handler))
            }
        };
        drop(stop_handler);
        context.tasks.close();
        context.tasks.wait().await;
        ended
    }

    /// Also returns the admin listener, and the leadership that a killed process left in the
    /// state file.
    async fn assemble(
        self,
        context: &HandlerContext,
        telemetry: Telemetry,
    ) -> Result<(Arc<MemberContext>, TcpListener, Option<SavedLeadership>), Error> {
        let Self { id, admin, standalone, handler, key_function, on_leadership, .. } = self;
        let config = Arc::clone(&context.config.borrow());
        config.check_files().kind(ErrorKind::Config)?;
        let id =
            id.unwrap_or_else(|| rustix::system::uname().nodename().to_string_lossy().into_owned());
        config::check_name(&id)
            .map_err(|problem| anyhow!("the member id {problem}"))
            .kind(ErrorKind::Config)?;

        let (service, saved) = ServiceController::new(
            &id,
            config.leadership.clone(),
            on_leadership,
            telemetry.notices.clone(),
        )
        .kind(ErrorKind::Config)?;
        let cluster = if standalone {
            Cluster::in_memory()
        } else {
            let etcd = config.etcd.as_ref();
            let etcd = etcd
                .context("the config has no etcd section: add one, or run with --standalone")
                .kind(ErrorKind::Config)?;
            Cluster::watch(&config.cluster, etcd, &telemetry)
        };
        let socket = admin.unwrap_or_else(|| AdminSocket::Address(config.admin.listen.clone()));
        let listener = listen(socket).await.kind(ErrorKind::Listen)?;
        let admin = listener.local_addr().kind(ErrorKind::Listen)?.to_string();
        tracing::info!("admin API on http://{admin}");
        let (handler, nsq) = match handler {
            Some(own) => (Some(own), None),
            None => handler::built_in(context).await.kind(ErrorKind::Handler)?,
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
            key_requests: KeyRequests::default(),
            waiting_keys: WaitingKeys::default(),
            telemetry,
            report: watch::Sender::new(Report { admin, nsq, ..Report::default() }),
            readiness: watch::Sender::new(Readiness::Joining),
        };
        Ok((Arc::new(member), listener, saved))
    }
}

async fn listen(socket: AdminSocket) -> anyhow::Result<TcpListener> {
    match socket {
        AdminSocket::Address(address) => listener::listen(&address.host, address.port).await.with_context(|| {
            format!("cannot serve the admin API on {address}; choose another with --admin or admin.listen")
        }),
        AdminSocket::Bound(listener) => listener
            .set_nonblocking(true)
            .and_then(|()| TcpListener::from_std(listener))
            .context("cannot serve the admin API on the given listener"),
    }
}
