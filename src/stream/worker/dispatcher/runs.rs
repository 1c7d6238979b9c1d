//! Runs: a key's messages go out one behind another, and are answered in any order.
//!
//! A run grows while it is under way, since a consumer such as `nsq_to_file` answers none of its
//! messages until it has enough.

use std::collections::VecDeque;
use std::sync::Arc;

use super::{Attempt, Dispatcher, Grouping};
use crate::handler::{Failure, Run};
use crate::nsq::Message;

#[derive(Default)]
pub struct OpenRun {
    run: Run,
    /// For each message that is under way, oldest first.
    answers: VecDeque<Option<Result<(), Failure>>>,
    unanswered: usize,
    bytes: usize,
    has_failed: bool,
    /// Whether its key is among the ready ones.
    is_listed: bool,
}

impl OpenRun {
    /// For a key that has just been taken from the ready ones.
    pub fn add(&mut self, message: &Message) -> Run {
        self.answers.push_back(None);
        (self.unanswered, self.bytes) = (self.unanswered + 1, self.bytes + message.body.len());
        self.is_listed = false;
        self.run.clone()
    }
}

impl Dispatcher {
    pub fn note_answer(&mut self, attempt: &Attempt, answer: Result<(), Failure>) {
        let queue = self.queues.get_mut(&attempt.key).expect("a key in a call has a queue");
        let run = queue.run.as_mut().expect("it was given a run");
        let has_failed = answer.is_err();
        let mut slots = std::iter::once(&queue.head).chain(&queue.behind).zip(&mut run.answers);
        let slot = slots.find(|(message, slot)| message.id == attempt.message.id && slot.is_none());
        *slot.expect("a message is answered once").1 = Some(answer);
        (run.unanswered, run.has_failed) = (run.unanswered - 1, run.has_failed || has_failed);
        if has_failed {
            self.stop_growth(&attempt.key);
        }
    }

    /// The answer for the key's head, if it has one. A failure waits for the rest of the run, which
    /// is then repeated whatever its answers were.
    pub fn take_answer(&mut self, key: &str) -> Option<Result<(), Failure>> {
        let queue = self.queues.get_mut(key)?;
        let run = queue.run.as_mut()?;
        let is_final = |it: &Result<_, _>| it.is_ok() || run.unanswered == 0;
        let answer = run.answers.pop_front_if(|it| it.as_ref().is_some_and(is_final))?;
        run.bytes -= queue.head.body.len();
        answer
    }

    /// How many more messages a run that is under way could use.
    pub fn room_in_run(&self, key: &str) -> usize {
        let queue = self.queues.get(key).filter(|it| it.run.is_some() && it.failing.is_none());
        queue.map_or(0, |it| self.grouping().most_of_a_key().saturating_sub(it.len()))
    }

    /// A message that has failed is tried alone.
    pub(super) fn list_if_its_run_can_grow(&mut self, key: &str) {
        let Grouping::Runs(limits) = self.grouping() else { return };
        let Some((key, queue)) = self.queues.get_key_value(key) else { return };
        let (Some(run), Some(next)) = (&queue.run, queue.next()) else { return };
        let fits = queue.under_way < limits.messages.get()
            && (run.bytes + next.body.len() <= limits.bytes || queue.under_way == 0);
        if fits && !run.is_listed && !run.has_failed && queue.failing.is_none() {
            let key = Arc::clone(key);
            self.open_run(&key).into_iter().for_each(|run| run.is_listed = true);
            self.ready.push_back(key);
        }
    }

    /// Takes a key off the ready ones, if it is there for a run that is under way.
    pub(super) fn stop_growth(&mut self, key: &str) {
        let is_under_way = self.queues[key].under_way > 0;
        if is_under_way && self.open_run(key).is_some_and(|run| std::mem::take(&mut run.is_listed))
        {
            self.ready.retain(|it| **it != *key);
        }
    }

    fn open_run(&mut self, key: &str) -> Option<&mut OpenRun> {
        self.queues.get_mut(key)?.run.as_deref_mut()
    }
}
