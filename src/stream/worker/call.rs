//! A handler call that is under way.

use std::pin::Pin;
use std::task::{Context, Poll, ready};

use tokio::sync::OwnedSemaphorePermit;

use super::dispatcher::Attempt;
use super::machine::Event;
use crate::handler::{Answer, BatchAnswer};
use crate::sys::tasks;

/// It gives up its messages when it ends.
pub enum Call {
    One(Option<Attempt>, Answer),
    Batch(Vec<Attempt>, BatchAnswer),
}

/// A call that did not end at once.
pub struct RunningCall {
    pub call: Call,
    pub _slots: (OwnedSemaphorePermit, Option<OwnedSemaphorePermit>),
}

impl Call {
    pub fn attempts(&self) -> &[Attempt] {
        match self {
            Self::One(attempt, _) => attempt.as_slice(),
            Self::Batch(attempts, _) => attempts,
        }
    }

    pub fn cancel(self) -> Vec<Attempt> {
        match self {
            Self::One(attempt, _) => attempt.into_iter().collect(),
            Self::Batch(attempts, _) => attempts,
        }
    }
}

impl Future for Call {
    type Output = Event<'static>;

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        Poll::Ready(match self.get_mut() {
            Self::One(attempt, answer) => {
                let answer = ready!(answer.as_mut().poll(cx));
                Event::Answered(attempt.take().expect("a call ends once"), answer)
            }
            Self::Batch(attempts, answers) => {
                let answers = ready!(answers.as_mut().poll(cx));
                Event::BatchAnswered(std::mem::take(attempts), answers)
            }
        })
    }
}

impl Future for RunningCall {
    type Output = Event<'static>;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let answered = Pin::new(&mut self.call).poll(cx);
        tasks::note_progress();
        answered
    }
}
