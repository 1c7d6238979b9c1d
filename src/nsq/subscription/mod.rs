//! One consumer of one channel, for router and workers alike.
//!
//! It hands messages to its caller in order, keeps them alive until they are finished, reconnects
//! for ever, and restores the order of the backlog whenever something may have disturbed it.

mod burst;
mod driver;
mod held;
mod link_rate;
mod links;
pub mod machine;
mod overcount;
pub mod parking;
mod pending;
mod progress;
pub mod recovery;
mod reporter;
pub mod shelves;
pub mod snapshot;
mod sorter;
mod spill;
mod unpacker;

use std::fmt::Display;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};
use tokio::time::Instant;

use self::driver::{Counts, Driver};
use self::machine::{Event, SubscriptionMachine};
use self::reporter::Reporter;
pub use self::shelves::{ShelfFailure, ShelfPermit};
pub use self::unpacker::Packs;
use super::{Channel, Client, Flow, Message, MessageId};
use crate::records::Mark;
use crate::sys::tasks::{self, Task};
use crate::telemetry::SubscriptionMetrics;

pub struct Subscription {
    batches: UnboundedReceiver<Vec<Message>>,
    counts: Arc<Counts>,
    requests: UnboundedSender<Event>,
    task: Task<Mark>,
}

impl Subscription {
    /// `inherited` is how the channel's last consumer left it. `subject` names it in notices.
    /// With no `permit` it keeps no shelves, and sorts only a backlog that fits in memory.
    pub fn start(
        client: &Client,
        channel: Channel,
        inherited: Mark,
        (flow, packs): (Flow, Packs),
        permit: Option<Box<dyn ShelfPermit>>,
        subject: impl Display,
        metrics: SubscriptionMetrics,
    ) -> Self {
        let ((caller, batches), (requests, inbox)) = (unbounded_channel(), unbounded_channel());
        let machine = SubscriptionMachine::new(
            channel.origin(),
            inherited,
            (flow, packs),
            &client.budget,
            client.msg_timeout,
            Instant::now(),
        );
        let reporter = Reporter::new(subject.to_string(), &client.telemetry.notices, metrics);
        let driver = Driver::new(machine, client, channel, permit, caller, reporter);
        let counts = Arc::clone(&driver.counts);
        let task = tasks::spawn(driver.run(inbox));
        Self { batches, counts, requests, task }
    }

    /// The next messages, or `None` when a drain has ended. Safe to cancel.
    pub async fn next(&mut self) -> Option<Vec<Message>> {
        self.batches.recv().await
    }

    /// A caller that has this many unfinished gets no more.
    pub fn window(&self) -> usize {
        self.counts.window.load(Ordering::Relaxed)
    }

    /// How many messages the caller has finished, of the packs that are still in flight.
    pub fn done_in_packs(&self) -> usize {
        self.counts.done_in_packs.load(Ordering::Relaxed)
    }

    pub fn finish(&self, ids: Vec<MessageId>) {
        if !ids.is_empty() {
            let _ = self.requests.send(Event::Finish(ids));
        }
    }

    /// Stops taking messages from nsqd. A few may still come from [`Self::next`].
    pub fn drain(&self) {
        let _ = self.requests.send(Event::Drain);
    }

    /// Gives what is unfinished back to nsqd. Returns the mark for the next consumer.
    pub async fn close(self) -> Mark {
        drop(self.requests);
        // After a panic, or when the runtime shuts down, nothing is known.
        self.task.await.unwrap_or(Mark::Dirty)
    }
}
