//! An owner's job: feed one shard topic to the handler.

mod call;
mod dispatcher;
mod shared_handler;
mod skips;
mod stuck_keys;

use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use futures_util::stream::{FuturesUnordered, unfold};
use futures_util::{FutureExt, Stream, StreamExt};
use tokio::sync::{OwnedSemaphorePermit, oneshot, watch};
use tokio::task::yield_now;
use tokio::time::{Instant, sleep_until, timeout};

use self::call::Call;
use self::dispatcher::{Dispatcher, KeyHead, Stuck};
pub use self::shared_handler::SharedHandler;
pub use self::skips::Skips;
use self::stuck_keys::StuckKeySlot;
pub use self::stuck_keys::StuckKeys;
use crate::handler::{Delivery, Failure, FailureKind, Lifecycle};
use crate::key::Shard;
use crate::nsq::{Body, Channel, Message, MessageId, Subscription};
use crate::records::{Epoch, Mark, Role, StuckKey};
use crate::stream::context::RoleContext;
use crate::stream::dead_letter::{DeadLetters, Letter, Reason};
use crate::sys::backoff::Backoff;
use crate::sys::slot::completion;
use crate::telemetry::{Hop, NoticeKind, NoticeSlot, observe_ages, shortened};

/// Calls started in one turn, so that a handler that never waits still lets heartbeats out.
const BURST: usize = 256;
/// How long running calls get once a drain is cut short.
const GRACE: Duration = Duration::from_secs(2);
/// For `released` and `lost`. With [`GRACE`], it must fit what a shutdown has beyond its drain.
const LAST_CALL_TIMEOUT: Duration = Duration::from_secs(4);
const SLOW_KEY: Duration = Duration::from_secs(5);
const INSPECT_INTERVAL: Duration = Duration::from_secs(1);

/// Consumes a shard until it is drained or fenced. Returns the mark for the next owner.
pub async fn run(
    context: RoleContext,
    handler: SharedHandler,
    shard: Shard,
    epoch: Epoch,
    inherited: Mark,
    paused: watch::Receiver<bool>,
) -> Mark {
    let (role, fence) = (Role::Shard(shard), &context.nsq.fence);
    let notice = context.nsq.telemetry.notices.slot(NoticeKind::Handler, role);
    let accepted = tokio::select! {
        biased;
        () = fence.lapsed() => false,
        () = context.drain.cancelled() => false,
        () = grant(&handler, shard, epoch, &notice) => true,
    };
    let mut mark = inherited;
    if accepted {
        let layout = &context.layout;
        let channel = Channel {
            nsqd: layout.home(shard).clone(),
            topic: layout.topic(shard),
            name: layout.shard_channel.clone(),
        };
        let worker = Worker {
            dead_letters: DeadLetters::new(&context, &channel.nsqd, role),
            subscription: Subscription::start(&context.nsq, channel, inherited, Hop::Worker, role),
            dispatcher: Dispatcher::new(&context.config.handler),
            calls: FuturesUnordered::new(),
            handled: Vec::new(),
            skipping: Vec::new(),
            paused,
            context: &context,
            handler: &handler,
            shard,
            epoch,
            stuck: handler.stuck_keys.slot(shard, &context.nsq.telemetry.notices),
        };
        mark = worker.run().await;
    }
    let last_call = async |event| {
        if !matches!(timeout(LAST_CALL_TIMEOUT, handler.inner.notify(event)).await, Ok(Ok(()))) {
            tracing::warn!(
                "{role}: the handler panicked or ran out of time while letting go of it"
            );
        }
    };
    tokio::select! {
        biased;
        () = fence.lapsed() => last_call(Lifecycle::Lost(shard, epoch)).await,
        () = last_call(if accepted { Lifecycle::Released(shard, epoch) } else { Lifecycle::Lost(shard, epoch) }) => {}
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

struct Worker<'a> {
    context: &'a RoleContext,
    handler: &'a SharedHandler,
    shard: Shard,
    epoch: Epoch,
    stuck: StuckKeySlot,
    paused: watch::Receiver<bool>,
    subscription: Subscription,
    dispatcher: Dispatcher,
    dead_letters: DeadLetters,
    calls: FuturesUnordered<Call>,
    /// IDs and timestamps, until they are passed to the subscription as one batch.
    handled: Vec<(MessageId, i64)>,
    /// Skip requests that wait for their dead letters to be confirmed.
    skipping: Vec<(MessageId, oneshot::Sender<()>)>,
}

impl Worker<'_> {
    async fn run(mut self) -> Mark {
        let fence = &self.context.nsq.fence;
        self.dispatch().await;
        // Work that is nearly done would otherwise be repeated by the next owner.
        let settle_running = async {
            while let Some((head, answer)) = self.calls.next().await {
                self.settle(head, answer, Instant::now());
            }
        };
        tokio::select! {
            biased;
            () = fence.lapsed() => {}
            _ = timeout(GRACE, settle_running) => {}
        }
        self.finish_handled();
        drop((self.calls, self.dead_letters));
        self.subscription.close().await
    }

    async fn dispatch(&mut self) {
        let context = self.context;
        let mut lapsed = pin!(context.nsq.fence.lapsed());
        let mut expired = pin!(context.drain_expired());
        let mut drain = pin!(context.drain.cancelled());
        let mut alarm = pin!(sleep_until(Instant::now()));
        let mut inspect_at = Instant::now();
        let mut skips = self.handler.skips.listen(self.shard);
        let mut config = context.live.clone();
        let mut reloaded = pin!(changes(&mut config));
        let mut paused = self.paused.clone();
        let mut toggled = pin!(changes(&mut paused));
        let (mut slot, mut draining) = (None, false);
        while !(draining && self.cannot_drain()) {
            tokio::select! {
                biased;
                () = &mut lapsed => return,
                () = &mut expired => return tracing::warn!("shard {}: the drain ran out of time", self.shard),
                () = &mut drain, if !draining => {
                    draining = true;
                    self.subscription.drain();
                }
                () = &mut alarm => {}
                Some(()) = reloaded.next() => self.dispatcher.tune(&context.live.borrow().handler),
                Some(()) = toggled.next() => {
                    self.paused.mark_unchanged();
                    self.dispatcher.restart_clocks(Instant::now());
                }
                letters = self.dead_letters.confirmed() => self.finish_letters(letters),
                Some(request) = skips.recv() => self.skip(request),
                messages = self.subscription.next() => match messages {
                    Some(messages) => self.accept(messages),
                    None => return,
                },
                Some(first) = self.calls.next() => self.settle_all(first),
                permit = completion(&mut slot) => {
                    if self.start_calls(permit) == BURST {
                        yield_now().await;
                    }
                }
            }
            self.finish_handled();
            let now = Instant::now();
            if inspect_at <= now {
                inspect_at = now + INSPECT_INTERVAL;
                self.inspect(now);
            }
            let wake_at = self.dispatcher.wake(now).map_or(inspect_at, |due| due.min(inspect_at));
            if wake_at != alarm.deadline() {
                alarm.as_mut().reset(wake_at);
            }
            if slot.is_none() && self.dispatcher.has_ready() && !self.is_paused() {
                let permit = Arc::clone(&self.handler.slots).acquire_owned();
                slot = Some(
                    permit.map(|permit| permit.expect("the semaphore is never closed")).boxed(),
                );
            }
        }
    }

    fn is_paused(&self) -> bool {
        *self.paused.borrow()
    }

    /// Under a pause or with the handler unavailable, what is held is better left to the next owner.
    fn cannot_drain(&self) -> bool {
        self.dispatcher.only_waits() && (self.is_paused() || self.dispatcher.is_backing_off())
    }

    fn accept(&mut self, messages: Vec<Message>) {
        let (now, mut skipped, mut letters) = (Instant::now(), Vec::new(), Vec::new());
        for mut message in messages {
            let (id, body) = (message.id, message.body.clone());
            message.detach();
            match self.context.keys.extract(&body) {
                Ok(key) => self.dispatcher.push(&key, message, now),
                Err(why) if self.context.skips(why) => skipped.push(id),
                Err(why) => letters.push(Letter { message, key: None, reason: Reason::NoKey(why) }),
            }
        }
        self.subscription.finish(skipped);
        self.dead_letters.send(letters);
    }

    /// Returns how many it started.
    fn start_calls(&mut self, permit: OwnedSemaphorePermit) -> usize {
        let (now, fence) = (Instant::now(), &self.context.nsq.fence);
        if self.is_paused() {
            return 0;
        }
        let mut spare = Some(permit);
        for started in 0..BURST {
            let Some(permit) =
                spare.take().or_else(|| Arc::clone(&self.handler.slots).try_acquire_owned().ok())
            else {
                return started;
            };
            let Some(head) = fence.holds().then(|| self.dispatcher.pop()).flatten() else {
                return started;
            };
            let mut call = self.handler.inner.handle(Delivery {
                shard: self.shard,
                epoch: self.epoch,
                key: Arc::clone(&head.key),
                attempts: head.attempts,
                message: head.message.clone(),
                fence: fence.clone(),
            });
            // Polled here, so that the call starts straight after the fence was checked.
            if let Some(answer) = (&mut call).now_or_never() {
                self.settle(head, answer, now);
                spare = Some(permit);
            } else {
                self.calls.push(Call { head: Some(head), answer: call, _slot: permit });
            }
        }
        BURST
    }

    fn settle_all(&mut self, first: (KeyHead, Result<(), Failure>)) {
        let (now, mut next) = (Instant::now(), Some(first));
        while let Some((head, answer)) = next {
            self.settle(head, answer, now);
            next = self.calls.next().now_or_never().flatten();
        }
    }

    fn settle(&mut self, head: KeyHead, answer: Result<(), Failure>, now: Instant) {
        let Err(failure) = answer else {
            self.handled.push((head.message.id, head.message.timestamp));
            return self.dispatcher.succeeded(head.key, now);
        };
        let outcome = match failure.kind {
            FailureKind::Retry | FailureKind::TimedOut => "retry",
            FailureKind::Reject => "reject",
            FailureKind::Unavailable => "unavailable",
        };
        self.context.nsq.telemetry.metrics.handler_failures.with_label_values(&[outcome]).inc();
        match failure.kind {
            FailureKind::Unavailable | FailureKind::TimedOut => {
                self.handler.health.unanswered(&head.key, &failure.reason)
            }
            FailureKind::Retry | FailureKind::Reject => self.handler.health.answered(),
        }
        self.dead_letters.send(self.dispatcher.failed(head, failure, now).into_iter().collect());
    }

    fn finish_handled(&mut self) {
        if self.handled.is_empty() {
            return;
        }
        let metrics = &self.context.nsq.telemetry.metrics;
        metrics.handled.inc_by(self.handled.len() as u64);
        observe_ages(&metrics.handle_latency, self.handled.iter().map(|&(_, timestamp)| timestamp));
        self.handler.health.answered();
        self.subscription.finish(self.handled.drain(..).map(|(id, _)| id).collect());
    }

    fn skip(&mut self, (key, confirm): skips::Request) {
        if !self.dispatcher.is_stuck(&key, SLOW_KEY, Instant::now()) {
            return;
        }
        let is_its_call = |call: &Call| call.head.as_ref().is_some_and(|head| *head.key == key);
        let (cancelled, others): (Vec<_>, _) =
            std::mem::take(&mut self.calls).into_iter().partition(is_its_call);
        self.calls.extend(others);
        let running = cancelled.into_iter().find_map(|call| call.head);
        if let Some(KeyHead { key, message, .. }) =
            running.or_else(|| self.dispatcher.withdraw(&key))
        {
            self.skipping.push((message.id, confirm));
            self.dead_letters.send(vec![Letter {
                message,
                key: Some(key),
                reason: Reason::Skipped,
            }]);
        }
    }

    fn finish_letters(&mut self, letters: Vec<Letter>) {
        let is_confirmed =
            |(id, _): &mut (MessageId, _)| letters.iter().any(|letter| letter.message.id == *id);
        self.skipping.extract_if(.., is_confirmed).for_each(|(_, confirm)| _ = confirm.send(()));
        self.subscription.finish(letters.iter().map(|letter| letter.message.id).collect());
        for key in letters.into_iter().filter_map(|letter| letter.key) {
            self.dispatcher.move_on(key, Instant::now());
        }
    }

    fn inspect(&self, now: Instant) {
        let clocks_run = !self.is_paused() && self.paused.has_changed().is_ok_and(|it| !it);
        let stuck = self.dispatcher.most_stuck(SLOW_KEY, now).filter(|_| clocks_run);
        self.stuck.set(stuck.map(|Stuck { key, waited, error, keys }| StuckKey {
            shard: self.shard,
            key: shortened(key),
            seconds: waited.as_secs(),
            error: error.map(str::to_owned),
            keys: keys as u64,
        }));
    }
}

/// Unlike `changed()` in a `select!`, it does not sign up with the sender anew on every turn.
fn changes<T>(receiver: &mut watch::Receiver<T>) -> impl Stream<Item = ()> {
    unfold(receiver, async |receiver| receiver.changed().await.ok().map(|()| ((), receiver))).fuse()
}
