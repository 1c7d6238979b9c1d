//! A pipelined publisher. nsqd answers in order, so each `OK` confirms the oldest batch sent.

use std::collections::VecDeque;
use std::future::poll_fn;
use std::pin::pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use bytes::{Bytes, BytesMut};
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};
use tokio::time::sleep_until;
use tokio_util::task::AbortOnDropHandle;

use super::codec::{self, Frame, Message};
use super::connection::Connection;
use super::{Client, Error};
use crate::config::Nsqd;
use crate::sys::backoff::Backoff;
use crate::telemetry::{NoticeKind, NoticeSlot};

/// Batches stay unencoded beyond this, so that a slow nsqd does not cost a second copy of each.
const WRITE_AHEAD: usize = 256 << 10;

pub trait Body: AsRef<[u8]> {
    /// Called before a long wait: one message must not keep a whole read buffer alive.
    fn detach(&mut self) {}
}

impl Body for Message {
    fn detach(&mut self) {
        self.body = Bytes::copy_from_slice(&self.body);
    }
}

/// Everything published comes back in exactly one receipt, unless the publisher is dropped.
#[derive(Debug, PartialEq)]
pub enum Receipt<T> {
    Confirmed(Vec<T>),
    /// Above this nsqd's `--max-msg-size`, so never sent: it would break the connection.
    TooLarge(Vec<T>),
}

struct Batch<T> {
    topic: Arc<str>,
    bodies: Vec<T>,
    receipts: UnboundedSender<Receipt<T>>,
}

/// Publishes to one nsqd in the order of the calls, reconnecting for ever. Dropping it stops it.
pub struct Publisher<T> {
    batches: UnboundedSender<Batch<T>>,
    _task: AbortOnDropHandle<()>,
}

impl<T: Body + Send + 'static> Publisher<T> {
    /// Each connection first creates the (topic, channel) pairs in `ensure`. With none, the first
    /// connection waits until there is something to publish.
    pub fn start(client: &Client, nsqd: &Nsqd, ensure: Vec<(String, String)>) -> Self {
        let (batches, inbox) = unbounded_channel();
        let task = Driver {
            notice: client
                .telemetry
                .notices
                .slot(NoticeKind::Publishing, format_args!("publishing to nsqd {nsqd}")),
            client: client.clone(),
            nsqd: nsqd.clone(),
            ensure,
            inbox,
            unsent: VecDeque::new(),
            unconfirmed: VecDeque::new(),
            backoff: Backoff::RECONNECT,
        };
        Self { batches, _task: AbortOnDropHandle::new(tokio::spawn(task.run())) }
    }

    /// The queue has no bound of its own: callers publish only what their `RDY` let in.
    pub fn publish(
        &self,
        topic: &Arc<str>,
        bodies: Vec<T>,
        receipts: &UnboundedSender<Receipt<T>>,
    ) {
        let batch = Batch { topic: Arc::clone(topic), bodies, receipts: receipts.clone() };
        // The task ends only when the fence lapses, and then nothing may be published.
        let _ = self.batches.send(batch);
    }
}

struct Driver<T> {
    client: Client,
    nsqd: Nsqd,
    ensure: Vec<(String, String)>,
    notice: NoticeSlot,
    inbox: UnboundedReceiver<Batch<T>>,
    unsent: VecDeque<Batch<T>>,
    unconfirmed: VecDeque<Batch<T>>,
    backoff: Backoff,
}

#[derive(Clone, Copy)]
struct SizeLimits {
    message: usize,
    publish: usize,
}

impl<T: Body> Driver<T> {
    async fn run(mut self) {
        if self.ensure.is_empty() {
            self.unsent.extend(self.inbox.recv().await);
        }
        while let Err(error) = self.connect_and_publish().await {
            self.notice.warn(format_args!("waiting: {error}"));
            self.client.count_reconnect();
            // What nsqd took is a prefix of what was sent, so resending the rest keeps the order.
            self.unconfirmed.append(&mut self.unsent);
            std::mem::swap(&mut self.unconfirmed, &mut self.unsent);
            self.unsent.extend(std::iter::from_fn(|| self.inbox.try_recv().ok()));
            self.unsent.iter_mut().flat_map(|batch| &mut batch.bodies).for_each(T::detach);
            self.backoff.pause().await;
        }
    }

    /// Returns `Ok` when the fence has lapsed.
    async fn connect_and_publish(&mut self) -> Result<(), Error> {
        let (http, nsqd) = (&self.client.http, &self.nsqd);
        let (message, publish, ()) = tokio::try_join!(
            http.max_msg_size(nsqd),
            http.max_body_size(nsqd),
            http.ensure(nsqd, &self.ensure)
        )?;
        let (mut connection, _) =
            Connection::open(&self.client, &nsqd.tcp, &self.client.name, None).await?;
        if self.unsent.is_empty() {
            self.notice.clear();
        }
        let mut silence = pin!(sleep_until(connection.read_deadline()));
        poll_fn(|cx| {
            let ended = self.poll_publish(cx, &mut connection, SizeLimits { message, publish });
            while ended.is_pending() && silence.as_mut().poll(cx).is_ready() {
                if silence.deadline() >= connection.read_deadline() {
                    return Poll::Ready(Err(Error::Silent));
                }
                silence.as_mut().reset(connection.read_deadline());
            }
            ended
        })
        .await
    }

    fn poll_publish(
        &mut self,
        cx: &mut Context<'_>,
        connection: &mut Connection,
        limits: SizeLimits,
    ) -> Poll<Result<(), Error>> {
        loop {
            while let Poll::Ready(Some(batch)) = self.inbox.poll_recv(cx) {
                self.unsent.push_back(batch);
            }
            while connection.output.len() < WRITE_AHEAD
                && let Some(batch) = self.unsent.pop_front()
            {
                self.encode(batch, limits, &mut connection.output);
            }
            if !self.client.fence.holds() {
                return Poll::Ready(Ok(()));
            }
            let flushed = connection.poll_flush(cx)?.is_ready();
            let read = connection.poll_fill(cx)?.is_ready();
            self.confirm(connection)?;
            if !read && (!flushed || self.unsent.is_empty()) {
                return Poll::Pending;
            }
        }
    }

    fn encode(&mut self, mut batch: Batch<T>, limits: SizeLimits, out: &mut BytesMut) {
        let too_large = batch.bodies.extract_if(.., |body| body.as_ref().len() > limits.message);
        let too_large: Vec<_> = too_large.collect();
        if !too_large.is_empty() {
            let _ = batch.receipts.send(Receipt::TooLarge(too_large));
        }
        if batch.bodies.is_empty() {
            return;
        }
        let fitting = codec::fitting_in_one_publish(&batch.bodies, limits.publish);
        if fitting < batch.bodies.len() {
            let (topic, receipts) = (Arc::clone(&batch.topic), batch.receipts.clone());
            self.unsent.push_front(Batch {
                topic,
                receipts,
                bodies: batch.bodies.split_off(fitting),
            });
        }
        codec::encode_publish(&batch.topic, &batch.bodies, out);
        self.unconfirmed.push_back(batch);
    }

    fn confirm(&mut self, connection: &mut Connection) -> Result<(), Error> {
        while let Some(frame) = connection.next_frame()? {
            let is_ok = matches!(&frame, Frame::Response(answer) if answer == "OK");
            let Some(batch) = self.unconfirmed.pop_front_if(|_| is_ok) else {
                return Err(Error::Refused(format!("{frame:?}")));
            };
            let _ = batch.receipts.send(Receipt::Confirmed(batch.bodies));
            self.backoff.reset();
            self.notice.clear();
        }
        Ok(())
    }
}
