//! What the child has been given, and which of that has had its time. It does no I/O.
//!
//! A line may wait in the pipe, or in the child's own buffer behind a message that hangs. So a
//! delivery's clock starts only once the child has read it, and has either answered all that came
//! before it or something that came after.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::time::Duration;

use tokio::time::Instant;

use crate::handler::erased::timed_out;
use crate::handler::{Failure, Reply};
use crate::key::Shard;

pub type Name = (Shard, String);

#[derive(Default)]
pub struct Unanswered {
    lines: HashMap<Name, Line>,
    /// The offset of the furthest line that has been answered.
    furthest_answer: u64,
    /// The offset of the oldest line, and since when the child has made no progress with it.
    oldest: Option<(u64, Instant)>,
}

struct Line {
    /// Where it starts in the child's stdin.
    offset: u64,
    reached: Option<Instant>,
    /// The call that waits for its answer, and since when.
    call: Option<(Reply, Instant)>,
}

/// The child has been on one delivery for twice the timeout.
#[derive(Debug, PartialEq)]
pub struct Overdue;

impl Unanswered {
    /// Returns whether to write the line. If the child still has an earlier copy, a second one
    /// could outlast the answer to the first, and so run beside the key's next message.
    pub fn add(&mut self, name: Name, offset: u64, reply: Reply, now: Instant) -> bool {
        let entry = self.lines.entry(name);
        let is_new = matches!(entry, Entry::Vacant(_));
        entry.or_insert(Line { offset, reached: None, call: None }).call = Some((reply, now));
        is_new
    }

    /// Returns whether the child had been given that delivery.
    pub fn answer(&mut self, name: &Name, result: Result<(), Failure>) -> bool {
        let Some(line) = self.lines.remove(name) else { return false };
        self.furthest_answer = self.furthest_answer.max(line.offset);
        if let Some((reply, _)) = line.call {
            let _ = reply.send(result);
        }
        true
    }

    pub fn is_empty(&self) -> bool {
        self.lines.is_empty()
    }

    /// Fails the calls that have outlasted `limit`. The child has taken `read` bytes from its stdin.
    pub fn expire(&mut self, read: u64, limit: Duration, now: Instant) -> Result<(), Overdue> {
        let Some(oldest) = self.lines.values().map(|line| line.offset).min() else { return Ok(()) };
        self.oldest.take_if(|(offset, _)| *offset != oldest);
        let (_, stalled_since) = self.oldest.get_or_insert((oldest, now));
        for line in self.lines.values_mut().filter(|it| it.reached.is_none() && it.offset < read) {
            if line.offset == oldest {
                (line.reached, *stalled_since) = (Some(now), now);
            } else if line.offset < self.furthest_answer {
                line.reached = Some(now);
            }
        }
        let waited = |line: &Line| now - line.reached.unwrap_or(*stalled_since);
        if self.lines.values().any(|line| waited(line) >= 2 * limit) {
            return Err(Overdue);
        }
        for line in self.lines.values_mut().filter(|line| waited(line) >= limit) {
            if let Some((reply, _)) = line.call.take_if(|(_, since)| now - *since >= limit) {
                let _ = reply.send(Err(match line.reached {
                    Some(_) => timed_out(limit),
                    None => Failure::unavailable("the child has not got to it in handler.timeout"),
                }));
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use tokio::sync::oneshot::{Receiver, channel};

    use super::*;

    const LIMIT: Duration = Duration::from_secs(10);

    /// A child that was given four lines of one byte each.
    struct Child {
        unanswered: Unanswered,
        calls: Vec<Receiver<Result<(), Failure>>>,
        now: Instant,
    }

    impl Child {
        fn new() -> Self {
            let (mut unanswered, now) = (Unanswered::default(), Instant::now());
            let call = |line: u64| {
                let (reply, call) = channel();
                assert!(unanswered.add((Shard(0), line.to_string()), line, reply, now));
                call
            };
            Self { calls: (0..4).map(call).collect(), unanswered, now }
        }

        fn answer(&mut self, line: u64) {
            assert!(self.unanswered.answer(&(Shard(0), line.to_string()), Ok(())));
        }

        fn pass(&mut self, seconds: u64, read: u64) -> Result<(), Overdue> {
            self.unanswered.expire(read, LIMIT, self.now)?;
            self.now += Duration::from_secs(seconds);
            self.unanswered.expire(read, LIMIT, self.now)
        }

        /// For each call: done, timed out, unavailable, or `.` while it waits.
        fn outcomes(&mut self) -> String {
            let letter = |call: &mut Receiver<Result<(), Failure>>| match call.try_recv() {
                Ok(Ok(())) => 'd',
                Ok(Err(failure)) if failure.is_retry() => 't',
                Ok(Err(_)) => 'u',
                Err(_) => '.',
            };
            self.calls.iter_mut().map(letter).collect()
        }
    }

    #[test]
    fn only_what_the_child_has_got_to_times_out() {
        for (read, answered, outcomes) in
            [(0, None, "uuuu"), (4, None, "tuuu"), (4, Some(2), "ttdu")]
        {
            let mut child = Child::new();
            answered.into_iter().for_each(|line| child.answer(line));
            assert_eq!(child.pass(10, read), Ok(()));
            assert_eq!(child.outcomes(), outcomes);
            assert_eq!(child.pass(10, read), Err(Overdue));
        }
    }

    #[test]
    fn a_child_that_takes_one_at_a_time_has_the_whole_timeout_for_each() {
        let mut child = Child::new();
        for line in 0..4 {
            assert_eq!(child.pass(9, 4), Ok(()));
            child.answer(line);
        }
        assert_eq!(child.outcomes(), "dddd");
    }
}
