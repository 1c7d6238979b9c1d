//! Starts a member's parts, and stops them again.

use std::sync::Arc;

use anyhow::{Context, anyhow};
use futures_util::FutureExt;
use tokio::net::TcpListener;
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::{Mutex, mpsc, watch};
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use super::error::{Error, ErrorKind, WithKind};
use super::member::{AdminSocket, Member};
use crate::cluster::Cluster;
use crate::handler::{self, Failure, HandlerContext, guard};
use crate::leadership::{Listener, ServiceController};
use crate::member::{MemberContext, Readiness, preflight};
use crate::nsq::Http;
use crate::records::{Report, SavedLeadership};
use crate::stream::worker::{KeyRequests, WaitingKeys};
use crate::sys::listener;
use crate::sys::tasks::{self, Supervisor, Task, Threads};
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
    ///
    /// The member works on threads of its own. Only the handler and `on_leadership` are called on
    /// the caller's runtime.
    pub async fn run_until(self, shutdown: impl Future<Output = ()>) -> Result<(), Error> {
        let (supervisor, runtimes) = Supervisor::start().kind(ErrorKind::Internal)?;
        // Kept here so that they are dropped on the runtime that they were made for.
        let _program = (self.handler.clone(), self.on_leadership.clone());
        let stop = CancellationToken::new();
        let serve = self.serve(supervisor.clone(), stop.clone());
        let mut serving = supervisor.spawn(Threads::Control, serve);
        let ended = tokio::select! {
            ended = &mut serving => ended,
            () = shutdown => {
                stop.cancel();
                serving.await
            }
        };
        runtimes.shut_down().await;
        match supervisor.panic() {
            Some(text) => {
                Err(anyhow!("a task of the member panicked: {text}")).kind(ErrorKind::Internal)
            }
            None => ended.kind(ErrorKind::Internal)?,
        }
    }

    async fn serve(self, supervisor: Supervisor, stop: CancellationToken) -> Result<(), Error> {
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
        let _reloads = self.file.clone().map(|file| {
            let follow =
                file.follow(self.live.clone(), Arc::clone(&self.hangup), telemetry.clone());
            tasks::spawn_on(Threads::Stream, follow)
        });
        let (monitor, is_command) = (self.monitor(), self.is_command);
        let (member, listener, saved) = self.assemble(&context, telemetry, &supervisor).await?;
        let _attached = monitor.attach(&member);
        let _admin = tasks::spawn_on(Threads::Stream, admin::serve(listener, Arc::clone(&member)));
        let mut running = std::pin::pin!(crate::member::run(&member, saved, &stop));
        let panic_or_handler_fault = async {
            tokio::select! {
                () = supervisor.panicked() => None,
                fault = faults.recv() => fault,
                fault = preflight::unreadable_shards(&member), if is_command => Some(fault),
            }
        };
        let ended = tokio::select! {
            ended = &mut running => ended.kind(ErrorKind::Cluster),
            fault = panic_or_handler_fault => {
                stop.cancel();
                let left = running.await.kind(ErrorKind::Cluster);
                left.and(fault.map_or(Ok(()), Err).kind(ErrorKind::Handler))
            }
        };
        drop(stop_handler);
        context.tasks.close();
        if !*member.is_stalled.borrow() {
            context.tasks.wait().await;
        }
        ended
    }

    /// Also returns the admin listener, and the leadership that a killed process left in the
    /// state file.
    async fn assemble(
        self,
        context: &HandlerContext,
        telemetry: Telemetry,
        supervisor: &Supervisor,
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
            on_leadership.map(|it| on_the_programs_threads(it, supervisor)),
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
        let (handler, nsq, handler_threads) = match handler {
            Some(own) => (Some(own), None, Threads::Program),
            None => {
                let context = context.clone();
                let start = async move { handler::built_in(&context).await };
                let started = tasks::spawn_on(Threads::Stream, start).await;
                let (handler, nsq) = started.kind(ErrorKind::Internal)?.kind(ErrorKind::Handler)?;
                (handler, nsq, Threads::Stream)
            }
        };
        let http = Http::new(&config.nsq);
        let member = MemberContext {
            id,
            live: context.config.clone(),
            standalone,
            key_function,
            handler,
            handler_threads,
            supervisor: supervisor.clone(),
            is_stalled: watch::Sender::new(false),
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

/// A cancelled call ends only at its next await, so a lock keeps the next from overlapping it. The
/// task is not supervised, since a panic in it is only a failure of that call.
fn on_the_programs_threads(listener: Listener, supervisor: &Supervisor) -> Listener {
    let (runtime, turn) = (supervisor.handle(Threads::Program).clone(), Arc::new(Mutex::new(())));
    Arc::new(move |change| {
        let (listener, turn) = (Arc::clone(&listener), Arc::clone(&turn));
        let call = Task::new(runtime.spawn(async move {
            let _turn = turn.lock().await;
            guard(None, async { listener(change).await }).await
        }));
        call.map(|ended| ended.unwrap_or_else(|error| Err(Failure::retry(error)))).boxed()
    })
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
