//! An owner's job: feed one shard topic to the handler.

mod call;
pub mod dispatcher;
mod driver;
pub mod machine;
mod requests;
mod shared_handler;
mod throttle;
mod waiting_keys;

use std::time::Duration;

use tokio::sync::watch;
use tokio::time::timeout;

use self::driver::Driver;
pub use self::machine::Steering;
pub use self::requests::{KeyRequests, KeyView};
pub use self::shared_handler::SharedHandler;
pub use self::throttle::Throttle;
pub use self::waiting_keys::WaitingKeys;
use crate::handler::Lifecycle;
use crate::key::Shard;
use crate::records::{Epoch, Grant, Mark, Role};
use crate::stream::context::RoleContext;
use crate::sys::backoff::Backoff;
use crate::telemetry::{NoticeKind, NoticeSlot};

/// For `released` and `lost`. With the wait for running calls, it must fit in what a shutdown is
/// allowed beyond its drain.
const RELEASE_TIMEOUT: Duration = Duration::from_secs(4);

/// Consumes a shard until it is drained or fenced. Returns the mark for the next owner.
pub async fn run(
    context: RoleContext,
    handler: SharedHandler,
    shard: Shard,
    epoch: Epoch,
    inherited: Mark,
    steering: watch::Receiver<Steering>,
) -> Mark {
    let (role, fence) = (Role::Shard(shard), &context.nsq.fence);
    let notice = context.nsq.telemetry.notices.slot(NoticeKind::Handler, role);
    let accepted = tokio::select! {
        biased;
        () = fence.lapsed() => false,
        () = context.drain.cancelled() => false,
        () = grant(&handler, shard, epoch, &notice) => true,
    };
    let mark = match accepted {
        true => {
            Driver::new(&context, &handler, Grant { shard, epoch }, inherited, steering).run().await
        }
        false => inherited,
    };
    let ending = if accepted { Lifecycle::Released } else { Lifecycle::Lost };
    let last_call = async |event| {
        if !matches!(timeout(RELEASE_TIMEOUT, handler.inner.notify(event)).await, Ok(Ok(()))) {
            tracing::warn!(
                "{role}: the handler panicked or ran out of time while letting go of it"
            );
        }
    };
    tokio::select! {
        biased;
        () = fence.lapsed() => last_call(Lifecycle::Lost(shard, epoch)).await,
        () = last_call(ending(shard, epoch)) => {}
    }
    mark
}

async fn grant(handler: &SharedHandler, shard: Shard, epoch: Epoch, notice: &NoticeSlot) {
    let mut backoff = Backoff::RECONNECT;
    while let Err(failure) = handler.inner.notify(Lifecycle::Granted(shard, epoch)).await {
        notice.warn(format_args!("the handler cannot take it: {:?}", failure.reason));
        handler.health.unavailable(&failure.reason);
        backoff.pause().await;
    }
    notice.clear();
}
