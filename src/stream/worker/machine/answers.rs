//! What the answers of calls mean for their messages.

use std::sync::Arc;

use tokio::time::Instant;

use super::ShardMachine;
use crate::handler::Failure;
use crate::stream::worker::dispatcher::Attempt;

/// Only what counts: not the answers for messages behind a failure, which are repeated.
#[derive(Default)]
pub struct Results {
    /// When each handled message was routed and, if that is known, published.
    pub handled: Vec<(i64, Option<i64>)>,
    /// With the key of each. A batch that has failed as a whole is here once, under its first key.
    pub failures: Vec<(Arc<str>, Failure)>,
}

impl ShardMachine {
    pub(super) fn on_answer(
        &mut self,
        attempt: Attempt,
        answer: Result<(), Failure>,
        now: Instant,
    ) {
        self.in_calls -= 1;
        if attempt.run.is_none() {
            return self.conclude(&attempt.key, answer, now);
        }
        self.dispatcher.note_answer(&attempt, answer);
        while let Some(answer) = self.dispatcher.take_answer(&attempt.key) {
            self.conclude(&attempt.key, answer, now);
        }
    }

    pub(super) fn on_batch_answer(
        &mut self,
        batch: Vec<Attempt>,
        answers: Vec<Result<(), Failure>>,
        now: Instant,
    ) {
        self.in_calls -= batch.len();
        // A wait needs no search, unless it could be for any of several keys.
        let has_one_key = batch.iter().all(|it| it.key == batch[0].key);
        let is_wait =
            |it: &Failure| it.is_postponed() || (it.is_unavailable() && it.delay.is_some());
        let needs_search =
            |it: &Failure| it.is_shared && batch.len() > 1 && !(has_one_key && is_wait(it));
        let (mut suspects, mut shared, mut failed_key) = (Vec::new(), None, None);
        for (Attempt { key, .. }, answer) in batch.iter().zip(answers) {
            if failed_key == Some(key) {
                continue;
            }
            failed_key = answer.is_err().then_some(key);
            match answer {
                Err(failure) if needs_search(&failure) => {
                    suspects.push(Arc::clone(key));
                    shared = Some(failure);
                }
                answer => self.conclude(key, answer, now),
            }
        }
        if let Some(failure) = shared {
            let first_key = Arc::clone(&suspects[0]);
            self.dispatcher.suspect(suspects, &failure, now);
            self.results.failures.push((first_key, failure));
        }
    }

    /// For the key's oldest message.
    fn conclude(&mut self, key: &Arc<str>, answer: Result<(), Failure>, now: Instant) {
        let Err(failure) = answer else {
            let (message, is_parked) = self.dispatcher.succeeded(key, now);
            self.results.handled.push((message.timestamp, message.source.map(|it| it.published)));
            self.succeeded_at = now;
            self.settle(message.id, now);
            if is_parked {
                self.borrow(key, self.grouping().most_of_a_key(), now);
            }
            return;
        };
        let letter = self.dispatcher.failed(key, &failure, now);
        self.dead_letter(letter.into_iter().collect());
        self.results.failures.push((Arc::clone(key), failure));
        self.may_need_parking = true;
        if self.dispatcher.is_exhausted(key) && self.parking.has_room_for_lanes() {
            self.park(key, now);
        }
    }
}
