//! Passes an operator's request about a key to the worker of its shard.

use std::sync::Arc;

use dashmap::DashMap;
use tokio::sync::{mpsc, oneshot};

use crate::key::Shard;
use crate::nsq::Message;
use crate::records::{KeyAction, WaitingKey};

pub(super) enum Request {
    /// With the only message that may go, and where to say that its dead letter is confirmed.
    Skip(String, Option<String>, oneshot::Sender<()>),
    /// With the message that must still be the oldest, for a drop.
    Act(String, Option<String>, KeyAction, oneshot::Sender<KeyView>),
}

/// A key as it is just after a request.
pub struct KeyView {
    pub waiting: Option<WaitingKey>,
    /// Only for [`KeyAction::Show`].
    pub oldest: Vec<Message>,
}

#[derive(Clone, Default)]
pub struct KeyRequests(Arc<DashMap<Shard, mpsc::UnboundedSender<Request>>>);

impl KeyRequests {
    pub(super) fn listen(&self, shard: Shard) -> mpsc::UnboundedReceiver<Request> {
        let (worker, requests) = mpsc::unbounded_channel();
        self.0.insert(shard, worker);
        requests
    }

    /// Resolves to whether a message was dead-lettered.
    pub fn skip(
        &self,
        shard: Shard,
        key: String,
        only: Option<String>,
    ) -> impl Future<Output = bool> + use<> {
        let (confirm, confirmed) = oneshot::channel();
        self.send(shard, Request::Skip(key, only, confirm));
        async { confirmed.await.is_ok() }
    }

    /// Resolves to `None` if the shard is not consumed here, or no longer is.
    pub fn act(
        &self,
        shard: Shard,
        key: String,
        only_at: Option<String>,
        action: KeyAction,
    ) -> impl Future<Output = Option<KeyView>> + use<> {
        let (answer, answered) = oneshot::channel();
        self.send(shard, Request::Act(key, only_at, action, answer));
        async { answered.await.ok() }
    }

    fn send(&self, shard: Shard, request: Request) {
        let _ = self.0.get(&shard).map(|worker| worker.send(request));
    }
}
