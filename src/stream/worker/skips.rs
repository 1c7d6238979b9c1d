//! Passes requests to skip a stuck message to the worker of its shard.

use std::collections::HashMap;
use std::sync::Arc;

use parking_lot::Mutex;
use tokio::sync::{mpsc, oneshot};

use crate::key::Shard;

/// A key, and where to say that its dead letter is confirmed.
pub type Request = (String, oneshot::Sender<()>);

#[derive(Clone, Default)]
pub struct Skips(Arc<Mutex<HashMap<Shard, mpsc::UnboundedSender<Request>>>>);

impl Skips {
    pub(super) fn listen(&self, shard: Shard) -> mpsc::UnboundedReceiver<Request> {
        let (worker, requests) = mpsc::unbounded_channel();
        self.0.lock().insert(shard, worker);
        requests
    }

    /// Resolves to whether a message was dead-lettered.
    pub fn skip(&self, shard: Shard, key: String) -> impl Future<Output = bool> + use<> {
        let (confirm, confirmed) = oneshot::channel();
        let _ = self.0.lock().get(&shard).map(|worker| worker.send((key, confirm)));
        async { confirmed.await.is_ok() }
    }
}
