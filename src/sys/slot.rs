//! At most one future of a kind, kept across the turns of a `select!` loop.

use std::future::poll_fn;
use std::pin::Pin;
use std::task::Poll;

/// The result of the future in `slot`, which is then emptied. Never ready while it is empty.
pub async fn completion<F: Future + Unpin>(slot: &mut Option<F>) -> F::Output {
    let output =
        poll_fn(|cx| slot.as_mut().map_or(Poll::Pending, |future| Pin::new(future).poll(cx))).await;
    *slot = None;
    output
}
