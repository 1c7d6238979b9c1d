//! One consumer of one channel, for router and workers alike.
//!
//! It hands messages to its caller in order, keeps them alive until they are finished, reconnects
//! for ever, and restores the order of the backlog whenever something may have disturbed it.

mod held;
mod links;
mod order;
mod recovery;
mod task;

use std::fmt::Display;

use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};
use tokio_util::task::AbortOnDropHandle;

use super::{Channel, Client, Message, MessageId};
use crate::records::Mark;
use crate::telemetry::Hop;

enum Request {
    Finish(Vec<MessageId>),
    Drain,
}

pub struct Subscription {
    batches: UnboundedReceiver<Vec<Message>>,
    requests: UnboundedSender<Request>,
    task: AbortOnDropHandle<Mark>,
}

impl Subscription {
    /// `subject` names it in notices, and `stage` in metrics.
    pub fn start(
        client: &Client,
        channel: Channel,
        start: Mark,
        hop: Hop,
        subject: impl Display,
    ) -> Self {
        let (deliver, batches) = unbounded_channel();
        let (requests, inbox) = unbounded_channel();
        let task = task::Task::new(client, channel, hop, subject.to_string(), deliver);
        Self {
            batches,
            requests,
            task: AbortOnDropHandle::new(tokio::spawn(task.run(start, inbox))),
        }
    }

    /// The next messages, or `None` when a drain has ended. Safe to cancel.
    pub async fn next(&mut self) -> Option<Vec<Message>> {
        self.batches.recv().await
    }

    pub fn finish(&self, ids: Vec<MessageId>) {
        if !ids.is_empty() {
            let _ = self.requests.send(Request::Finish(ids));
        }
    }

    /// Stops taking messages from nsqd. A few may still come from [`Self::next`].
    pub fn drain(&self) {
        let _ = self.requests.send(Request::Drain);
    }

    /// Requeues what is unfinished. Returns the mark for the next consumer.
    pub async fn close(self) -> Mark {
        drop(self.requests);
        match self.task.await {
            // The runtime is shutting down.
            Err(error) if error.is_cancelled() => Mark::Dirty,
            ended => ended.expect("the subscription's task does not panic"),
        }
    }
}
