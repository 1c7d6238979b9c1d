//! Connects a shard's machine to its subscription, the handler and the dead-letter topic.

use std::collections::HashMap;
use std::ops::ControlFlow;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::BoxFuture;
use futures_util::stream::{FuturesUnordered, unfold};
use futures_util::{FutureExt, Stream, StreamExt};
use tokio::sync::{OwnedSemaphorePermit, Semaphore, oneshot, watch};
use tokio::task::yield_now;
use tokio::time::{Instant, sleep_until};

use super::SharedHandler;
use super::call::{Call, RunningCall};
use super::dispatcher::{Attempt, Dispatcher, Grouping, Turn};
use super::machine::{Action, Event, Results, ShardMachine, Steering};
use super::requests::{KeyView, Request};
use super::waiting_keys::WaitingKeysSlot;
use crate::handler::{Delivery, FailureKind};
use crate::nsq::parking::ParkingDriver;
use crate::nsq::subscription::shelves::ShelfEvent;
use crate::nsq::{MessageId, Subscription};
use crate::records::{Grant, KeyAction, Mark, Role};
use crate::stream::context::{RoleContext, shard_channel};
use crate::stream::dead_letter::{DeadLetters, Letter};
use crate::sys::slot::completion;
use crate::telemetry::{Hop, NoticeKind, NoticeSlot, observe_ages};

/// Calls are started for this long in one turn, so that a handler that never waits still has its
/// messages finished, and lets other shards run.
const BURST: Duration = Duration::from_millis(1);
const MISPLACED_SHOWN: Duration = Duration::from_mins(1);

pub struct Driver<'a> {
    machine: ShardMachine,
    context: &'a RoleContext,
    handler: &'a SharedHandler,
    grant: Grant,
    steering: watch::Receiver<Steering>,
    subscription: Subscription,
    dead_letters: DeadLetters,
    parking: ParkingDriver,
    waiting: WaitingKeysSlot,
    misplaced: NoticeSlot,
    calls: FuturesUnordered<RunningCall>,
    /// Lets the next call be a retry.
    retry_permit: Option<OwnedSemaphorePermit>,
    /// Skip requests that wait for their dead letters to be confirmed.
    skipping: Vec<(MessageId, oneshot::Sender<()>)>,
    /// Requests that wait for a key's oldest messages to be read, by their tickets.
    showing: HashMap<u64, (String, oneshot::Sender<KeyView>)>,
}

impl<'a> Driver<'a> {
    pub fn new(
        context: &'a RoleContext,
        handler: &'a SharedHandler,
        grant: Grant,
        inherited: Mark,
        steering: watch::Receiver<Steering>,
    ) -> Self {
        let (shard, layout) = (grant.shard, &context.layout);
        let channel = shard_channel(layout, shard);
        let (rule, first_steering) = (context.key_rule.clone(), *steering.borrow());
        let (parked, parking) = context.parking(&channel, layout.generation, Role::Shard(shard));
        Self {
            machine: ShardMachine::new(
                shard,
                layout.shard_count,
                (rule, context.packs()),
                Dispatcher::new(&context.config.handler, handler.inner.takes_runs),
                first_steering,
                parked,
                Instant::now(),
            ),
            dead_letters: DeadLetters::new(context, &channel.nsqd, None, Role::Shard(shard)),
            subscription: context.subscribe_to_shard(shard, inherited),
            parking,
            waiting: handler.waiting_keys.slot(shard, &context.nsq.telemetry.notices),
            misplaced: context.nsq.telemetry.notices.slot(NoticeKind::Order, Role::Shard(shard)),
            calls: FuturesUnordered::new(),
            retry_permit: None,
            skipping: Vec::new(),
            showing: HashMap::new(),
            context,
            handler,
            grant,
            steering,
        }
    }

    pub async fn run(mut self) -> Mark {
        self.serve().await;
        drop((self.calls, self.dead_letters));
        tokio::join!(self.subscription.close(), self.parking.close()).0
    }

    async fn serve(&mut self) {
        let context = self.context;
        let mut lapsed = pin!(context.nsq.fence.lapsed());
        let mut drain = pin!(context.drain_deadline());
        let mut alarm = pin!(sleep_until(Instant::now()));
        let mut requests = self.handler.requests.listen(self.grant.shard);
        let mut reloads = pin!(changes(context.live.clone()));
        let mut steerings = pin!(changes(self.steering.clone()));
        let (mut slot, mut retry_slot) = (None, None);
        loop {
            tokio::select! {
                biased;
                () = &mut lapsed => self.tell(Event::LeaseLost),
                deadline = &mut drain => self.tell(Event::Drain { deadline }),
                () = &mut alarm => {}
                Some(config) = reloads.next() => self.tell(Event::Reloaded(&config.handler)),
                Some(steering) = steerings.next() => self.tell(Event::Steered(steering)),
                letters = self.dead_letters.confirmed() => self.on_letters_confirmed(letters),
                Some(request) = requests.recv() => self.on_request(request),
                messages = self.subscription.next(), if self.machine.is_dispatching() => {
                    self.tell(messages.map_or(Event::Drained, Event::Delivered));
                }
                Some(first) = self.calls.next() => self.take_answers(first),
                permit = completion(&mut retry_slot) => self.retry_permit = Some(permit),
                (permit, allowed) = completion(&mut slot) => {
                    if self.start_calls(permit, allowed).is_continue() {
                        yield_now().await;
                    }
                }
                events = self.parking.next() => self.tell_of_shelves(events),
            }
            // A busy stream would starve the last branch.
            if let Some(events) = self.parking.next().now_or_never() {
                self.tell_of_shelves(events);
            }
            self.count_results();
            let now = Instant::now();
            self.machine.handle(Event::Window(self.subscription.window()), now);
            self.machine.handle(Event::LargestBatch(self.handler.throttle.largest_batch()), now);
            let wake_at = self.machine.advance(now);
            if self
                .machine
                .take_actions()
                .into_iter()
                .try_for_each(|it| self.perform(it))
                .is_break()
            {
                return;
            }
            if wake_at != alarm.deadline() {
                alarm.as_mut().reset(wake_at);
            }
            if !self.machine.has_call(Turn::Retry) {
                (retry_slot, self.retry_permit) = (None, None);
            } else if retry_slot.is_none() && self.retry_permit.is_none() {
                retry_slot = Some(acquire(&self.handler.retry_slots));
            }
            if slot.is_none() && (self.machine.has_call(Turn::First) || self.retry_permit.is_some())
            {
                slot = Some(self.await_call());
            }
        }
    }

    fn tell(&mut self, event: Event<'_>) {
        self.machine.handle(event, Instant::now());
    }

    fn tell_of_shelves(&mut self, events: Vec<ShelfEvent>) {
        let now = Instant::now();
        events.into_iter().for_each(|event| self.machine.handle(Event::Shelf(event), now));
    }

    fn perform(&mut self, action: Action) -> ControlFlow<()> {
        match action {
            Action::DeadLetter(letters) => self.dead_letters.send(letters),
            Action::Finish(ids) => self.subscription.finish(ids),
            Action::CountKeyless(count) => {
                self.context.nsq.telemetry.metrics.skipped.inc_by(count as u64)
            }
            Action::Parking(action) => self.subscription.finish(self.parking.perform(action)),
            Action::CountMisplaced(count) => {
                self.misplaced.warn(
                    "order is not guaranteed: it has messages whose keys belong on another shard, as \
                     after a reshard that etcd has lost, or from a producer that publishes to it",
                );
                let unproved = &self.context.nsq.telemetry.metrics.unproved;
                unproved.with_label_values(&Hop::Worker.label()).inc_by(count as u64);
            }
            Action::ShowWaiting(keys) => {
                self.waiting.set(keys, self.subscription.done_in_packs() as u64);
                self.misplaced.clear_after(MISPLACED_SHOWN);
            }
            Action::Peeked(ticket, oldest) => {
                if let Some((key, answer)) = self.showing.remove(&ticket) {
                    let waiting = self.machine.waiting_key(&key, Instant::now());
                    let _ = answer.send(KeyView { waiting, oldest });
                }
            }
            Action::DrainSubscription => self.subscription.drain(),
            Action::ReportDrainTimeout => {
                tracing::warn!("shard {}: the drain ran out of time", self.grant.shard);
            }
            Action::CloseSubscription => return ControlFlow::Break(()),
        }
        ControlFlow::Continue(())
    }

    /// A slot, and how many messages the rate allows in it.
    fn await_call(&self) -> BoxFuture<'a, (OwnedSemaphorePermit, usize)> {
        let (handler, wanted) = (self.handler, self.machine.grouping().most_in_a_call());
        async move { (acquire(&handler.slots).await, handler.throttle.wait_for(wanted).await) }
            .boxed()
    }

    /// Breaks if it can start no more, and continues if only its turn is over.
    fn start_calls(&mut self, permit: OwnedSemaphorePermit, allowed: usize) -> ControlFlow<()> {
        let (now, SharedHandler { slots, throttle, .. }) = (Instant::now(), self.handler);
        let (mut permit, mut allowed) = (Some(permit), allowed);
        loop {
            let retry_permit = self.take_retry_permit();
            let turn = if retry_permit.is_some() { Turn::Retry } else { Turn::First };
            let call = self.start_call(turn, allowed, now);
            throttle.give_back(allowed - call.as_ref().map_or(0, |it| it.attempts().len()));
            let Some(mut call) = call else { return ControlFlow::Break(()) };
            // Polled here, so that the call starts straight after the fence was checked.
            if let Some(answered) = (&mut call).now_or_never() {
                self.machine.handle(answered, now);
            } else if let Some(permit) = permit.take() {
                self.calls.push(RunningCall { call, _slots: (permit, retry_permit) });
            }
            if now.elapsed() >= BURST {
                return ControlFlow::Continue(());
            }
            permit = permit.or_else(|| Arc::clone(slots).try_acquire_owned().ok());
            let wanted = self.machine.grouping().most_in_a_call();
            allowed = permit.as_ref().map_or(0, |_| throttle.take(wanted));
            if allowed == 0 {
                return ControlFlow::Break(());
            }
        }
    }

    fn start_call(&mut self, turn: Turn, most: usize, now: Instant) -> Option<Call> {
        if !self.context.nsq.fence.holds() {
            return None;
        }
        let Grouping::Batches(limits) = self.machine.grouping() else {
            let attempt = self.machine.start_call(turn, now)?;
            let answer = self.handler.inner.handle(self.delivery(&attempt));
            return Some(Call::One(Some(attempt), answer));
        };
        let batch = self.machine.start_batch(turn, most, now)?;
        let answers =
            self.handler.inner.handle_batch(batch.iter().map(|it| self.delivery(it)).collect());
        if most >= limits.messages.get() {
            return Some(Call::Batch(batch, answers));
        }
        let throttle = Arc::clone(&self.handler.throttle);
        if batch.len() == most && self.machine.has_more_for(&batch) {
            throttle.note_cut_batch();
        }
        let timed =
            answers.inspect(move |_| throttle.note_batch_time(now.elapsed().max(limits.linger)));
        Some(Call::Batch(batch, timed.boxed()))
    }

    fn delivery(&self, attempt: &Attempt) -> Delivery {
        Delivery {
            shard: self.grant.shard,
            epoch: self.grant.epoch,
            key: Arc::clone(&attempt.key),
            attempts: attempt.number,
            message: attempt.message.clone(),
            is_from_pack: self.context.layout.is_packed() || attempt.message.source.is_some(),
            run: attempt.run.clone(),
            fence: self.context.nsq.fence.clone(),
        }
    }

    /// `None` unless a retry is due.
    fn take_retry_permit(&mut self) -> Option<OwnedSemaphorePermit> {
        let free = || Arc::clone(&self.handler.retry_slots).try_acquire_owned().ok();
        self.machine.has_call(Turn::Retry).then(|| self.retry_permit.take().or_else(free))?
    }

    fn take_answers(&mut self, first: Event<'_>) {
        let (now, mut next) = (Instant::now(), Some(first));
        while let Some(answered) = next {
            self.machine.handle(answered, now);
            next = self.calls.next().now_or_never().flatten();
        }
    }

    fn count_results(&mut self) {
        let (metrics, health) = (&self.context.nsq.telemetry.metrics, &self.handler.health);
        let Results { handled, failures } = self.machine.results();
        for (key, failure) in failures.drain(..) {
            let (outcome, was_answered) = match failure.kind {
                FailureKind::Retry => ("retry", true),
                FailureKind::TimedOut => ("retry", false),
                FailureKind::Reject => ("reject", true),
                FailureKind::Postponed => ("postpone", true),
                FailureKind::Unavailable => ("unavailable", false),
            };
            metrics.handler_failures.with_label_values(&[outcome]).inc();
            if was_answered { health.answered() } else { health.unanswered(&key, &failure.reason) }
        }
        if !handled.is_empty() {
            metrics.handled.inc_by(handled.len() as u64);
            observe_ages(&metrics.handle_latency, handled.iter().map(|it| it.0));
            observe_ages(&metrics.end_to_end_latency, handled.drain(..).filter_map(|it| it.1));
            health.answered();
        }
    }

    fn on_request(&mut self, request: Request) {
        let (Request::Skip(key, ..) | Request::Act(key, ..)) = &request;
        let (key, now) = (key.clone(), Instant::now());
        let cancel = || {
            let is_its_call = |it: &RunningCall| it.call.attempts().iter().any(|it| *it.key == key);
            let (cancelled, others): (Vec<_>, _) =
                std::mem::take(&mut self.calls).into_iter().partition(is_its_call);
            self.calls.extend(others);
            cancelled.into_iter().flat_map(|it| it.call.cancel()).collect()
        };
        match request {
            Request::Skip(_, only, confirm) => {
                let skipped = self.machine.skip(&key, only.as_deref(), cancel, now);
                self.skipping.extend(skipped.map(|id| (id, confirm)));
            }
            Request::Act(_, _, KeyAction::Show(count), answer) => {
                let ticket = fastrand::u64(..);
                self.machine.peek(ticket, &key, count);
                self.showing.insert(ticket, (key, answer));
            }
            Request::Act(_, only_at, action, answer) => {
                match action {
                    KeyAction::Drop => self.machine.drop_key(&key, only_at.as_deref(), cancel, now),
                    _ => self.machine.retry(&key),
                }
                let waiting = self.machine.waiting_key(&key, now);
                let _ = answer.send(KeyView { waiting, oldest: Vec::new() });
            }
        }
    }

    fn on_letters_confirmed(&mut self, letters: Vec<Letter>) {
        let is_confirmed =
            |(id, _): &mut (MessageId, _)| letters.iter().any(|it| it.message.id == *id);
        self.skipping.extract_if(.., is_confirmed).for_each(|(_, confirm)| _ = confirm.send(()));
        self.tell(Event::LettersConfirmed(letters));
    }
}

fn acquire(slots: &Arc<Semaphore>) -> BoxFuture<'static, OwnedSemaphorePermit> {
    Arc::clone(slots).acquire_owned().map(|it| it.expect("the semaphore is never closed")).boxed()
}

/// Each new value. Unlike `changed()` in a `select!`, it does not register anew on every turn.
fn changes<T: Clone>(receiver: watch::Receiver<T>) -> impl Stream<Item = T> {
    let next = async |mut receiver: watch::Receiver<T>| {
        receiver.changed().await.ok()?;
        let value = receiver.borrow_and_update().clone();
        Some((value, receiver))
    };
    unfold(receiver, next).fuse()
}
