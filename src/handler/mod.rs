//! The [`Handler`] trait and the built-in handlers.

mod built_in;
mod delivery;
mod doubt;
mod erased;
mod event;
mod exec;
mod failure;
mod health;
mod http;
pub mod nsq;
mod outcome;
mod stdout;

use std::collections::HashMap;
use std::sync::Arc;

pub use self::built_in::{HandlerContext, built_in};
pub use self::delivery::Delivery;
pub use self::erased::{Answer, AnyHandler, BatchAnswer, Lifecycle, guard};
pub use self::failure::{Failure, FailureKind};
pub use self::health::{HandlerHealth, HandlerState};
pub use self::nsq::Run;

/// The work that a member does on its shards.
///
/// Calls for different keys run at once, up to `handler.concurrency`. Calls for one key run one at
/// a time, in order. A call is cancelled, by dropping its future, when it outlasts
/// `handler.timeout`, the member loses the shard, or an operator skips its message. Do not
/// block in it: use `spawn_blocking`.
///
/// Any `async` closure from a [`Delivery`] to `Result<(), Failure>` is a handler.
pub trait Handler: Send + Sync + 'static {
    /// Handles one message, which is finished once this returns `Ok`. A panic is a failed attempt.
    fn handle(&self, delivery: Delivery) -> impl Future<Output = Result<(), Failure>> + Send;

    /// Called in place of [`Self::handle`] with `handler.batch`. The deliveries are of one shard and
    /// epoch, and those of a key stand together, in order. By default it gives them to `handle`, one
    /// at a time.
    ///
    /// `Err` or a panic fails the whole batch. It is then halved and tried again until the message at
    /// fault is alone, so undo what it did, or take repeats.
    ///
    /// ```
    /// use nsqshard::{Delivery, Failure, Handler, Outcomes};
    ///
    /// struct Warehouse;
    ///
    /// impl Handler for Warehouse {
    ///     async fn handle_batch(&self, batch: Vec<Delivery>) -> Result<Outcomes, Failure> {
    ///         insert_in_one_transaction(&batch).await?;
    ///         Ok(Outcomes::AllDone)
    ///     }
    ///
    ///     async fn handle(&self, delivery: Delivery) -> Result<(), Failure> {
    ///         Ok(insert_in_one_transaction(&[delivery]).await?)
    ///     }
    /// }
    /// # async fn insert_in_one_transaction(_: &[Delivery]) -> std::io::Result<()> { Ok(()) }
    /// ```
    fn handle_batch(
        &self,
        batch: Vec<Delivery>,
    ) -> impl Future<Output = Result<Outcomes, Failure>> + Send {
        async {
            let (mut outcomes, mut failed) = (Vec::new(), HashMap::new());
            for delivery in batch {
                let key = Arc::clone(&delivery.key);
                let outcome = match failed.get(&key).cloned() {
                    Some(failure) => Err(failure),
                    // A `handle` that never waits cannot be cancelled between two messages.
                    None if !delivery.fence.holds() => {
                        Err(Failure::unavailable("the lease is lost"))
                    }
                    None => guard(None, async { self.handle(delivery).await }).await,
                };
                failed.extend(outcome.clone().err().map(|failure| (key, failure)));
                outcomes.push(outcome);
            }
            Ok(Outcomes::Each(outcomes))
        }
    }

    /// Asked about once a second, with 5 s to answer. A member is granted shards only after `Ok`.
    fn ready(&self) -> impl Future<Output = Result<(), Failure>> + Send {
        async { Ok(()) }
    }

    /// Called before a shard's first delivery, and again until it returns `Ok`. Load state here.
    fn granted(&self, shard: u32, epoch: u64) -> impl Future<Output = Result<(), Failure>> + Send {
        let _ = (shard, epoch);
        async { Ok(()) }
    }

    /// Called after a shard's last delivery, while this member still owns it. Flush state here,
    /// within 4 s.
    fn released(&self, shard: u32, epoch: u64) -> impl Future<Output = ()> + Send {
        let _ = (shard, epoch);
        async {}
    }

    /// Called instead of [`Self::released`] when the lease is lost, or `granted` never succeeded.
    /// If the lease is lost during `released`, that call is cancelled and this one follows.
    /// Another member may own the shard already, so drop its state and write nothing.
    fn lost(&self, shard: u32, epoch: u64) -> impl Future<Output = ()> + Send {
        let _ = (shard, epoch);
        async {}
    }
}

impl<F, Answer> Handler for F
where
    F: Fn(Delivery) -> Answer + Send + Sync + 'static,
    Answer: Future<Output = Result<(), Failure>> + Send,
{
    fn handle(&self, delivery: Delivery) -> impl Future<Output = Result<(), Failure>> + Send {
        self(delivery)
    }
}

/// What became of the messages of a batch.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum Outcomes {
    /// Every one was handled.
    AllDone,
    /// One for each delivery, in their order. Those behind a failure of their own key are delivered
    /// again, whatever is said of them here.
    Each(Vec<Result<(), Failure>>),
}

/// Where a built-in handler's own task sends the answer to a call.
type Reply = tokio::sync::oneshot::Sender<Result<(), Failure>>;

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_batch_that_is_handled_one_by_one_stops_when_the_lease_is_lost() {
        let first = Delivery::new("a", "1");
        let second = Delivery { fence: first.fence.clone(), ..Delivery::new("b", "2") };
        let handler = |delivery: Delivery| async move {
            delivery.fence.lapse();
            Ok(())
        };
        let outcomes = handler.handle_batch(vec![first, second]).await;
        let Ok(Outcomes::Each(outcomes)) = outcomes else { panic!("{outcomes:?}") };
        assert_eq!(Vec::from_iter(outcomes.iter().map(Result::is_ok)), [true, false]);
    }
}
