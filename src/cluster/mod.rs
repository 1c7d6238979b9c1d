//! The cluster's shared state: one watched view, a lease per member, and guarded writes.
//!
//! It lives in etcd, or for `--standalone` in memory behind the same view.

mod etcd;
mod keys;
mod session;
mod skip;
mod view;
mod watch;

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::watch::{Receiver, Sender};
use tokio::time::{sleep, timeout};
use tokio_util::task::AbortOnDropHandle;

pub use self::etcd::Error;
use self::etcd::Etcd;
pub use self::session::{Membership, Session};
pub use self::skip::ask_to_skip;
pub use self::view::{Prepared, View};
use crate::config::{self, Config};
use crate::plan::State;
use crate::telemetry::Telemetry;

/// How long to let the view catch up after a write, before planning again regardless.
const CATCH_UP: Duration = Duration::from_secs(1);
const PAUSE_AFTER_REFUSAL: Duration = Duration::from_millis(20);
const PAUSE_AFTER_FAILURE: Duration = Duration::from_millis(100);

#[derive(Clone)]
pub struct Cluster {
    view: Sender<View>,
    /// `None` in memory.
    etcd: Option<Arc<Etcd>>,
    _watcher: Option<Arc<AbortOnDropHandle<()>>>,
}

impl Cluster {
    /// Starts following the cluster in etcd. It does not wait for an answer.
    pub async fn watch(
        name: &str,
        settings: &config::Etcd,
        telemetry: &Telemetry,
    ) -> Result<Self, Error> {
        let etcd = Arc::new(Etcd::new(name, settings).await?);
        let view = Sender::new(View::default());
        let watcher =
            tokio::spawn(watch::follow(Arc::clone(&etcd), view.clone(), telemetry.clone()));
        Ok(Self {
            view,
            etcd: Some(etcd),
            _watcher: Some(Arc::new(AbortOnDropHandle::new(watcher))),
        })
    }

    pub fn in_memory() -> Self {
        let view = Sender::new(View::default());
        view.send_modify(|view| view.is_whole = true);
        Self { view, etcd: None, _watcher: None }
    }

    pub fn view(&self) -> Receiver<View> {
        self.view.subscribe()
    }

    /// Tries each change once, then lets the view catch up. The caller learns the result from it.
    pub async fn commit(self, changes: Vec<Prepared>) -> Result<(), Error> {
        let Some(etcd) = &self.etcd else {
            let edits = changes.into_iter().flat_map(|prepared| prepared.change.edits);
            self.view.send_modify(|view| edits.for_each(|edit| _ = view.state.apply(edit)));
            return Ok(());
        };
        let (mut views, mut written_at) = (self.view(), None);
        for change in changes {
            match etcd.commit(&change).await {
                Ok(revision) => written_at = revision.or(written_at),
                Err(error) => {
                    sleep(PAUSE_AFTER_FAILURE).await;
                    return Err(error);
                }
            }
        }
        match written_at {
            Some(revision) => {
                _ = timeout(CATCH_UP, views.wait_for(|view| view.revision >= revision)).await
            }
            None => _ = timeout(PAUSE_AFTER_REFUSAL, views.changed()).await,
        }
        Ok(())
    }
}

pub async fn read(config: &Config, settings: &config::Etcd) -> Result<State, Error> {
    Etcd::new(&config.cluster, settings).await?.read().await
}
