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
pub mod position;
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

use tokio::sync::mpsc::{
    UnboundedReceiver, UnboundedSender, WeakUnboundedSender, unbounded_channel,
};
use tokio::time::Instant;

use self::driver::{Counts, Delivered, Driver};
use self::machine::{Event, Standing, SubscriptionMachine};
use self::reporter::Reporter;
pub use self::shelves::{ShelfFailure, ShelfPermit};
pub use self::unpacker::Packs;
use super::{Channel, Client, Flow, Message, MessageId};
use crate::records::Mark;
use crate::sys::tasks::{self, Task};
use crate::telemetry::SubscriptionMetrics;

pub struct Subscription {
    batches: UnboundedReceiver<Delivered>,
    standing: Standing,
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
        Self { batches, standing: Standing::default(), counts, requests, task }
    }

    /// The next messages, or `None` when a drain has ended. Safe to cancel. There are none if only
    /// the standing has changed.
    pub async fn next(&mut self) -> Option<Vec<Message>> {
        let Delivered { messages, standing } = self.batches.recv().await?;
        self.standing = standing.unwrap_or(self.standing);
        Some(messages)
    }

    /// It is kept up once it has been [asked for](Prompter::locate).
    pub fn standing(&self) -> Standing {
        self.standing
    }

    pub fn prompter(&self) -> Prompter {
        Prompter(self.requests.downgrade())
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

    /// Lets a drain end with this many unfinished, and so with a dirty mark.
    pub fn give_back(&self, count: usize) {
        let _ = self.requests.send(Event::GiveBack(count));
    }

    /// Gives what is unfinished back to nsqd. Returns the mark for the next consumer.
    pub async fn close(self) -> Mark {
        drop(self.requests);
        // After a panic, or when the runtime shuts down, nothing is known.
        self.task.await.unwrap_or(Mark::Dirty)
    }
}

/// Reaches a subscription from another task, and does not keep it open.
pub struct Prompter(WeakUnboundedSender<Event>);

impl Prompter {
    /// Has it read `/stats` now, and keep its standing up from then on.
    pub fn locate(&self) {
        self.0.upgrade().inspect(|requests| _ = requests.send(Event::Locate));
    }
}
