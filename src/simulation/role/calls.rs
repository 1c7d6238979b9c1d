//! A worker's calls to the simulated handler, which works through a batch or a run one message at a
//! time, and skips what is behind a failure.

use std::collections::BTreeSet;
use std::sync::Arc;

use crate::handler::Failure;
use crate::records::Grant;
use crate::simulation::clock::Time;
use crate::simulation::world::Environment;
use crate::stream::worker::dispatcher::Attempt;
use crate::stream::worker::machine::Event;

pub struct Calls {
    member: usize,
    grant: Grant,
    are_batches: bool,
    /// Oldest first.
    running: Vec<Call>,
}

struct Call {
    attempts: Vec<Attempt>,
    answers: Vec<Result<(), Failure>>,
    /// When the message that the handler is on will end.
    ends_at: Option<Time>,
}

impl Calls {
    pub fn new(member: usize, grant: Grant, are_batches: bool) -> Self {
        Self { member, grant, are_batches, running: Vec::new() }
    }

    pub fn len(&self) -> usize {
        self.running.len()
    }

    pub fn cancel(&mut self) {
        self.running.clear();
    }

    pub fn add(&mut self, attempts: Vec<Attempt>) {
        self.running.push(Call { attempts, answers: Vec::new(), ends_at: None });
    }

    /// Ends the messages whose time is up. Returns the calls that have ended, newest first.
    pub fn take_ended(&mut self, env: &mut Environment) -> Vec<Event<'static>> {
        let (now, mut broken_runs) = (env.clock.now, BTreeSet::new());
        for call in &mut self.running {
            if call.ends_at.take_if(|at| *at <= now).is_some() {
                let Attempt { key, message, .. } = &call.attempts[call.answers.len()];
                let answer = env.handler.end(self.grant, message, now, &mut env.rng);
                broken_runs.extend((answer.is_err() && !self.are_batches).then(|| key.clone()));
                call.note(answer, env.rng.bool());
            } else if call.ends_at.is_none() && broken_runs.contains(&call.attempts[0].key) {
                call.note(Err(Failure::unavailable("it is behind a failure")), false);
            }
        }
        let ended = self.running.extract_if(.., |it| it.answers.len() == it.attempts.len());
        let event = |Call { mut attempts, mut answers, .. }| match self.are_batches {
            true => Event::BatchAnswered(attempts, answers),
            false => Event::Answered(attempts.remove(0), answers.remove(0)),
        };
        Vec::from_iter(ended).into_iter().rev().map(event).collect()
    }

    /// Starts on the next message of each call. Returns when the first will end.
    pub fn work(&mut self, env: &mut Environment) -> Option<Time> {
        let mut busy_keys = BTreeSet::new();
        for Call { attempts, answers, ends_at } in &mut self.running {
            let Attempt { key, message, .. } = &attempts[answers.len()];
            let is_first_of_its_key = busy_keys.insert(Arc::clone(key));
            assert!(is_first_of_its_key || attempts[0].run.is_some(), "a key is in two calls");
            if is_first_of_its_key && ends_at.is_none() {
                let now = env.clock.now;
                *ends_at =
                    Some(env.handler.start(self.member, self.grant, message, now, &mut env.rng));
            }
        }
        self.running.iter().filter_map(|it| it.ends_at).min()
    }
}

impl Call {
    /// A failure is also the answer for the key's later messages, or `for_the_rest` of the batch.
    fn note(&mut self, answer: Result<(), Failure>, for_the_rest: bool) {
        let rest = &self.attempts[self.answers.len()..];
        let of_key = rest.iter().take_while(|it| it.key == rest[0].key).count();
        // The history takes a rejection for the end of its message.
        let (count, answer) = match answer {
            Ok(()) => (1, answer),
            Err(it) if for_the_rest && !it.is_reject() => {
                (rest.len(), Err(Failure { is_shared: true, ..it }))
            }
            Err(_) => (of_key, answer),
        };
        self.answers.extend(vec![answer; count]);
    }
}
