//! A pipelined publisher, which ties each `OK` to its batch.

pub mod outbox;
mod packing;

use std::future::poll_fn;
use std::pin::pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use bytes::Bytes;
use futures_util::FutureExt;
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};
use tokio::time::{Instant, sleep_until};

use self::outbox::{Batch, Next, Outbox, SizeLimits};
pub use self::packing::Packing;
use self::packing::pack_size;
use super::codec::{self, Frame, Message};
use super::connection::{Connection, HEARTBEAT, Purpose};
use super::{Client, Error};
use crate::config::Nsqd;
use crate::sys::backoff::Backoff;
use crate::sys::tasks::{self, Task};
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

type Receipts<T> = UnboundedSender<Receipt<T>>;

/// Publishes to one nsqd in the order of the calls, reconnecting for ever. Dropping it stops it.
pub struct Publisher<T> {
    batches: UnboundedSender<Batch<T, Receipts<T>>>,
    _task: Task,
}

impl<T: Body + Send + 'static> Publisher<T> {
    /// Each connection first creates the (topic, channel) pairs in `ensure`. With none, the first
    /// connection waits until there is something to publish.
    pub fn start(client: &Client, nsqd: &Nsqd, ensure: Vec<(String, String)>) -> Self {
        Self::start_after(std::future::ready(()), client, nsqd, ensure)
    }

    /// The same, but it only queues until `ready` is.
    pub fn start_after(
        ready: impl Future<Output = ()> + Send + 'static,
        client: &Client,
        nsqd: &Nsqd,
        ensure: Vec<(String, String)>,
    ) -> Self {
        let (batches, inbox) = unbounded_channel();
        let driver = Driver {
            notice: client
                .telemetry
                .notices
                .slot(NoticeKind::Publishing, format_args!("publishing to nsqd {nsqd}")),
            client: client.clone(),
            nsqd: nsqd.clone(),
            ensure,
            inbox,
            outbox: Outbox::default(),
            backoff: Backoff::RECONNECT,
            heartbeat: HEARTBEAT,
            confirmed_at: Instant::now(),
        };
        Self { batches, _task: tasks::spawn(ready.then(|()| driver.run())) }
    }

    /// The queue has no bound of its own: callers publish only what their `RDY` let in.
    pub fn publish(&self, topic: &Arc<str>, bodies: Vec<T>, receipts: &Receipts<T>) {
        self.publish_as(None, topic, bodies, receipts);
    }

    /// The same, in packs if `packing` is given.
    pub fn publish_as(
        &self,
        packing: Option<&Arc<Packing<T>>>,
        topic: &Arc<str>,
        bodies: Vec<T>,
        receipts: &Receipts<T>,
    ) {
        let (topic, packing) = (Arc::clone(topic), packing.cloned());
        let batch = Batch { topic, bodies, packing, reply_to: receipts.clone() };
        // The task ends only when the fence lapses, and then nothing may be published.
        let _ = self.batches.send(batch);
    }
}

struct Driver<T> {
    client: Client,
    nsqd: Nsqd,
    ensure: Vec<(String, String)>,
    notice: NoticeSlot,
    inbox: UnboundedReceiver<Batch<T, Receipts<T>>>,
    outbox: Outbox<T, Receipts<T>>,
    backoff: Backoff,
    heartbeat: Duration,
    /// The time of the last `OK`, or else of connecting.
    confirmed_at: Instant,
}

impl<T: Body> Driver<T> {
    async fn run(mut self) {
        if self.ensure.is_empty()
            && let Some(first) = self.inbox.recv().await
        {
            self.outbox.push(first);
        }
        while let Err(error) = self.connect_and_publish().await {
            self.notice.warn(format_args!("waiting: {error}"));
            self.client.telemetry.metrics.count_nsqd_reconnect();
            self.heartbeat = self.next_heartbeat(&error);
            while let Ok(batch) = self.inbox.try_recv() {
                self.outbox.push(batch);
            }
            self.outbox.rewind();
            self.backoff.pause().await;
        }
    }

    /// nsqd hangs up if a command takes two heartbeats to arrive. One large message on a slow link
    /// can, and would then be sent again for ever.
    fn next_heartbeat(&self, error: &Error) -> Duration {
        let was_too_slow = !matches!(error, Error::Silent)
            && self.outbox.has_unconfirmed()
            && self.confirmed_at.elapsed() >= self.heartbeat;
        if was_too_slow { 2 * self.heartbeat } else { HEARTBEAT }
    }

    /// Returns `Ok` when the fence has lapsed.
    async fn connect_and_publish(&mut self) -> Result<(), Error> {
        let (http, nsqd) = (&self.client.http, &self.nsqd);
        let (message, publish, queue, ensured) = tokio::join!(
            http.max_msg_size(nsqd),
            http.max_body_size(nsqd),
            http.mem_queue_size(nsqd),
            http.ensure(nsqd, &self.ensure)
        );
        let limits = SizeLimits { message: message?, publish: publish?, pack: pack_size(queue?) };
        ensured?;
        if self.heartbeat > HEARTBEAT {
            self.heartbeat = self.heartbeat.min(http.max_heartbeat_interval(nsqd).await?);
        }
        let purpose = Purpose::Publish(self.heartbeat);
        let (mut connection, _) =
            Connection::open(&self.client, nsqd, &self.client.name, purpose).await?;
        self.confirmed_at = Instant::now();
        if !self.outbox.has_unsent() {
            self.notice.clear();
        }
        let mut silence = pin!(sleep_until(connection.read_deadline()));
        poll_fn(|cx| {
            let ended = self.poll_publish(cx, &mut connection, limits);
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
                self.outbox.push(batch);
            }
            while connection.output.len() < WRITE_AHEAD
                && let Some(next) = self.outbox.next(limits)
            {
                match next {
                    Next::Publish(Batch { topic, bodies, .. }) => {
                        codec::encode_publish(topic, bodies, &mut connection.output)
                    }
                    Next::PublishPacks(topic, packs) => {
                        codec::encode_publish(&topic, &packs, &mut connection.output)
                    }
                    Next::Receipt(receipts, receipt) => _ = receipts.send(receipt),
                }
            }
            if !self.client.fence.holds() {
                return Poll::Ready(Ok(()));
            }
            let flushed = connection.poll_flush(cx)?.is_ready();
            let read = connection.poll_fill(cx)?.is_ready();
            self.confirm(connection)?;
            if !read && (!flushed || !self.outbox.has_unsent()) {
                return Poll::Pending;
            }
        }
    }

    fn confirm(&mut self, connection: &mut Connection) -> Result<(), Error> {
        while let Some(frame) = connection.next_frame()? {
            let is_ok = matches!(&frame, Frame::Response(answer) if answer == "OK");
            let Some(Ok(confirmed)) = is_ok.then(|| self.outbox.confirm()) else {
                return Err(Error::Refused(format!("{frame:?}")));
            };
            if let Some((receipts, receipt)) = confirmed {
                let _ = receipts.send(receipt);
            }
            self.confirmed_at = Instant::now();
            self.backoff.reset();
            self.notice.clear();
        }
        Ok(())
    }
}
