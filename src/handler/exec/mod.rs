//! One long-lived child that reads JSON lines and answers each, in any order.

mod conversation;
mod lines;
mod supervisor;
mod unanswered;

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::{OnceCell, mpsc, oneshot};
use tokio::time::Instant;

use self::conversation::Request;
use super::event::ShardEvent;
use super::{Delivery, Failure, Handler, HandlerContext, Outcomes, Reply};

/// A child counts as ready once it has lived this long, and twice as long as an unstable
/// predecessor. So one that keeps dying is given no shards.
const MIN_LIFE: Duration = Duration::from_millis(500);

/// The running child, or why there is none.
type ChildHandle = Result<Arc<Child>, String>;
/// Set once the child has accepted a grant.
type Acceptance = Arc<OnceCell<()>>;

struct Child {
    requests: mpsc::Sender<(Request, Reply)>,
    ready_at: Instant,
    /// The shards and epochs that this child has been told of. Its successor is told again.
    grants: Mutex<HashMap<(u32, u64), Acceptance>>,
}

pub struct Exec {
    child_handle: Arc<Mutex<ChildHandle>>,
    tells_events: bool,
}

impl Exec {
    pub fn start(command: &[String], context: &HandlerContext) -> anyhow::Result<Self> {
        let tells_events = context.config.borrow().handler.events;
        Ok(Self { child_handle: supervisor::start(command, context)?, tells_events })
    }

    fn child(&self) -> Result<Arc<Child>, Failure> {
        self.child_handle.lock().clone().map_err(Failure::unavailable)
    }

    /// The child, once it has accepted the shard.
    async fn child_with(&self, shard: u32, epoch: u64) -> Result<Arc<Child>, Failure> {
        let child = self.child()?;
        if self.tells_events {
            let acceptance = Arc::clone(child.grants.lock().entry((shard, epoch)).or_default());
            let grant = || child.ask(Request::Event(ShardEvent::granted(shard, epoch)));
            acceptance.get_or_try_init(grant).await.map_err(Failure::unavailable)?;
        }
        Ok(child)
    }

    /// A child that was never told of the shard is not told of its end.
    async fn end(&self, ending: ShardEvent) {
        let (Ok(child), ShardEvent { shard, epoch, .. }) = (self.child(), ending) else { return };
        let Some(acceptance) = child.grants.lock().get(&(shard, epoch)).cloned() else { return };
        let ending = if acceptance.initialized() { ending } else { ShardEvent::lost(shard, epoch) };
        child.ask(Request::Event(ending)).await.unwrap_or_else(|it| ending.log_failure(it));
        child.grants.lock().retain(|&grant, _| grant.0 != shard || grant.1 > epoch);
    }
}

impl Child {
    fn new(requests: mpsc::Sender<(Request, Reply)>, ready_at: Instant) -> Arc<Self> {
        Arc::new(Self { requests, ready_at, grants: Mutex::default() })
    }

    async fn ask(&self, request: Request) -> Result<(), Failure> {
        let (reply, answer) = oneshot::channel();
        let _ = self.requests.send((request, reply)).await;
        // Which message killed a child cannot be known, so none is charged an attempt.
        answer
            .await
            .unwrap_or_else(|_| Err(Failure::unavailable("the child ended before it answered")))
    }
}

impl Handler for Exec {
    async fn handle(&self, delivery: Delivery) -> Result<(), Failure> {
        let child = self.child_with(delivery.shard(), delivery.epoch()).await?;
        child.ask(Request::Delivery(delivery)).await
    }

    async fn handle_batch(&self, batch: Vec<Delivery>) -> Result<Outcomes, Failure> {
        let child = self.child_with(batch[0].shard(), batch[0].epoch()).await?;
        let own = Arc::new(Mutex::new(vec![None; batch.len()]));
        let rest = child.ask(Request::Batch(batch, Arc::downgrade(&own))).await;
        let (rest, own) = (rest.map_err(Failure::shared), own.lock().clone());
        Ok(Outcomes::Each(own.into_iter().map(|it| it.unwrap_or_else(|| rest.clone())).collect()))
    }

    async fn ready(&self) -> Result<(), Failure> {
        let Child { requests, ready_at, .. } = &*self.child()?;
        let look_at = (Instant::now() + MIN_LIFE).min(*ready_at);
        let _ = tokio::time::timeout_at(look_at, requests.closed()).await;
        let is_ready = *ready_at <= Instant::now() && !requests.is_closed();
        is_ready
            .then_some(())
            .ok_or_else(|| Failure::unavailable("the child has not yet stayed up"))
    }

    async fn granted(&self, shard: u32, epoch: u64) -> Result<(), Failure> {
        if self.tells_events { self.child_with(shard, epoch).await.map(drop) } else { Ok(()) }
    }

    async fn released(&self, shard: u32, epoch: u64) {
        self.end(ShardEvent::released(shard, epoch)).await;
    }

    async fn lost(&self, shard: u32, epoch: u64) {
        self.end(ShardEvent::lost(shard, epoch)).await;
    }
}
