//! A member before it runs, and what a program can give it.

use std::sync::Arc;

use futures_util::FutureExt;
use tokio::sync::{Notify, watch};

use super::{Config, Monitor};
use crate::config::{self, Address, ConfigFile, Live};
use crate::handler::{AnyHandler, Failure, Handler};
use crate::key::{KeyFunction, Keyed};
use crate::leadership::{Leadership, Listener};

/// One process of a cluster: a candidate for leader, and an owner of shards.
#[must_use]
pub struct Member {
    pub(super) live: watch::Sender<Arc<config::Config>>,
    pub(super) file: Option<ConfigFile>,
    /// Notified to reload the file at once.
    pub(super) hangup: Arc<Notify>,
    pub(super) id: Option<String>,
    /// In place of `admin.listen`.
    pub(super) admin: Option<AdminSocket>,
    pub(super) standalone: bool,
    /// Whether it is the `run` command, beside which no program's handler can be assumed.
    pub(super) is_command: bool,
    pub(super) handler: Option<AnyHandler>,
    pub(super) key_function: Option<KeyFunction>,
    pub(super) on_leadership: Option<Listener>,
    pub(super) monitor: Monitor,
}

pub(super) enum AdminSocket {
    Address(Address),
    Bound(std::net::TcpListener),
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
            is_command: false,
            handler: None,
            key_function: None,
            on_leadership: None,
            monitor: Monitor::new(),
        }
    }

    /// The flags of the `run` command.
    pub(crate) fn with_flags(
        self,
        id: Option<String>,
        admin: Option<Address>,
        standalone: bool,
    ) -> Self {
        Self { id, admin: admin.map(AdminSocket::Address), standalone, is_command: true, ..self }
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

    /// Serves the admin API on `listener`, in place of `admin.listen`. A tokio listener converts
    /// with `into_std`.
    ///
    /// ```
    /// # fn on_any_port(member: nsqshard::Member) -> std::io::Result<nsqshard::Member> {
    /// let listener = std::net::TcpListener::bind("127.0.0.1:0")?;
    /// println!("the web page will be at http://{}/", listener.local_addr()?);
    /// Ok(member.admin_listener(listener))
    /// # }
    /// ```
    pub fn admin_listener(self, listener: std::net::TcpListener) -> Self {
        Self { admin: Some(AdminSocket::Bound(listener)), ..self }
    }

    /// A handle on this member's status and metrics, which works while the member runs.
    ///
    /// ```
    /// # async fn watched(member: nsqshard::Member) {
    /// let monitor = member.monitor();
    /// tokio::spawn(member.run());
    /// // Later, as in a route of the program's own server:
    /// let metrics = monitor.metrics().await.unwrap_or_default();
    /// # }
    /// ```
    pub fn monitor(&self) -> Monitor {
        self.monitor.clone()
    }

    /// Takes the place of `handler.type`. The other `handler` settings still apply.
    pub fn handler(self, handler: impl Handler) -> Self {
        Self { handler: Some(AnyHandler::new(handler, Some(self.live()))), ..self }
    }

    /// Takes keys with `function` instead of `source.key` and the topics' own rules. Router and owner
    /// each call it, so it must depend on the body alone, and every member must have the same one. A
    /// panic counts as [`Keyed::Missing`].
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

    /// Calls `listener` on each change of leadership, one change at a time.
    ///
    /// It runs after the hooks `on_promote` and `on_follow`, and at the same time as `on_demote`,
    /// within that hook's time limit. If it fails on a promotion, the member gives the leadership
    /// up. If it fails on following, it is called again. A call is cancelled when the leadership
    /// changes again.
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
        Self { on_leadership: Some(Arc::new(move |change| listener(change).boxed())), ..self }
    }
}
