//! A handler call that is under way.

use std::pin::Pin;
use std::task::{Context, Poll};

use tokio::sync::OwnedSemaphorePermit;

use super::dispatcher::KeyHead;
use crate::handler::{Answer, Failure};
use crate::sys::tasks;

pub struct Call {
    /// Present until the call has ended.
    pub head: Option<KeyHead>,
    pub answer: Answer,
    pub _slots: (OwnedSemaphorePermit, Option<OwnedSemaphorePermit>),
}

impl Future for Call {
    type Output = (KeyHead, Result<(), Failure>);

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let answer = self.answer.as_mut().poll(cx);
        tasks::note_progress();
        answer.map(|answer| (self.head.take().expect("a call ends once"), answer))
    }
}
