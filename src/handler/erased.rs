//! Any handler behind one type, with its panics caught and its calls bounded in time.

use std::panic::AssertUnwindSafe;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::BoxFuture;

use super::{Delivery, Failure, Handler, Outcomes};
use crate::config::Live;
use crate::key::Shard;
use crate::records::Epoch;
use crate::sys::tasks::panic_text;

const READY_TIMEOUT: Duration = Duration::from_secs(5);

pub type Answer = BoxFuture<'static, Result<(), Failure>>;
/// One for each message.
pub type BatchAnswer = BoxFuture<'static, Vec<Result<(), Failure>>>;

#[derive(Clone)]
pub struct AnyHandler {
    inner: Arc<dyn DynHandler>,
    /// Whether `handler.batch` gives it a [`Run`](super::Run) of calls for a key, in place of batches.
    pub takes_runs: bool,
    /// How many of its calls wait for the user's code to ask for them, if it can tell.
    pub queued: Arc<AtomicUsize>,
}

impl AnyHandler {
    /// With `config`, calls are cut off at its `handler.timeout`.
    pub fn new<H: Handler>(handler: H, config: Option<Live>) -> Self {
        Self {
            inner: Arc::new(Guarded { handler, config }),
            takes_runs: false,
            queued: Arc::default(),
        }
    }

    pub(super) fn taking_runs(self, queued: Arc<AtomicUsize>) -> Self {
        Self { takes_runs: true, queued, ..self }
    }

    pub fn handle(&self, delivery: Delivery) -> Answer {
        Arc::clone(&self.inner).handle(delivery)
    }

    pub fn handle_batch(&self, batch: Vec<Delivery>) -> BatchAnswer {
        Arc::clone(&self.inner).handle_batch(batch)
    }

    pub fn notify(&self, event: Lifecycle) -> Answer {
        Arc::clone(&self.inner).notify(event)
    }
}

/// The handler's calls that carry no message.
#[derive(Clone, Copy)]
pub enum Lifecycle {
    Ready,
    Granted(Shard, Epoch),
    Released(Shard, Epoch),
    Lost(Shard, Epoch),
}

trait DynHandler: Send + Sync {
    fn handle(self: Arc<Self>, delivery: Delivery) -> Answer;
    fn handle_batch(self: Arc<Self>, batch: Vec<Delivery>) -> BatchAnswer;
    fn notify(self: Arc<Self>, event: Lifecycle) -> Answer;
}

struct Guarded<H> {
    handler: H,
    config: Option<Live>,
}

impl<H> Guarded<H> {
    fn timeout(&self) -> Option<Duration> {
        self.config.as_ref().map(|config| config.borrow().handler.timeout)
    }
}

impl<H: Handler> DynHandler for Guarded<H> {
    fn handle(self: Arc<Self>, delivery: Delivery) -> Answer {
        guard(self.timeout(), async move { self.handler.handle(delivery).await }).boxed()
    }

    fn handle_batch(self: Arc<Self>, batch: Vec<Delivery>) -> BatchAnswer {
        let count = batch.len();
        let call = guard(self.timeout(), async move { self.handler.handle_batch(batch).await });
        call.map(move |answer| for_each_of(count, answer)).boxed()
    }

    fn notify(self: Arc<Self>, event: Lifecycle) -> Answer {
        let timeout =
            if matches!(event, Lifecycle::Ready) { Some(READY_TIMEOUT) } else { self.timeout() };
        let call = async move {
            match event {
                Lifecycle::Ready => self.handler.ready().await?,
                Lifecycle::Granted(shard, epoch) => self.handler.granted(shard.0, epoch.0).await?,
                Lifecycle::Released(shard, epoch) => self.handler.released(shard.0, epoch.0).await,
                Lifecycle::Lost(shard, epoch) => self.handler.lost(shard.0, epoch.0).await,
            }
            Ok(())
        };
        guard(timeout, call).boxed()
    }
}

fn for_each_of(count: usize, answer: Result<Outcomes, Failure>) -> Vec<Result<(), Failure>> {
    let failure = match answer {
        Ok(Outcomes::AllDone) => return vec![Ok(()); count],
        Ok(Outcomes::Each(outcomes)) if outcomes.len() == count => return outcomes,
        Ok(Outcomes::Each(outcomes)) => {
            Failure::retry(format_args!("{} outcomes for a batch of {count}", outcomes.len()))
        }
        Err(failure) => failure,
    };
    vec![Err(failure.shared()); count]
}

/// Turns a panic or a timeout into a failure.
pub async fn guard<T>(
    timeout: Option<Duration>,
    call: impl Future<Output = Result<T, Failure>>,
) -> Result<T, Failure> {
    let call = AssertUnwindSafe(call).catch_unwind();
    let answer = match timeout {
        Some(limit) => tokio::time::timeout(limit, call).await.map_err(|_| timed_out(limit))?,
        None => call.await,
    };
    answer.unwrap_or_else(|panic| {
        Err(Failure::retry(format_args!("the handler panicked: {}", panic_text(&*panic))))
    })
}

pub fn timed_out(limit: Duration) -> Failure {
    Failure::new(
        super::FailureKind::TimedOut,
        format_args!("no answer within {}", humantime::format_duration(limit)),
    )
}
