//! Owns the connections and requests of a subscription's shelves, and does what the machine says.

use std::collections::BTreeMap;
use std::future::poll_fn;
use std::sync::Arc;
use std::task::{Context, Poll};

use bytes::{Bytes, BytesMut};
use futures_util::future::BoxFuture;
use futures_util::stream::FuturesUnordered;
use futures_util::{FutureExt, StreamExt};
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};
use tokio::time::{Instant, timeout_at};

use super::{
    BALLAST, ReaderAction, ReaderEvent, ShelfAction, ShelfEvent, ShelfFailure, ShelfFlags,
};
use crate::config::Nsqd;
use crate::nsq::codec::{self, Frame};
use crate::nsq::connection::{Connection, Purpose};
use crate::nsq::subscription::snapshot::ChannelSnapshot;
use crate::nsq::{Client, Error, ServerLimits, shelf};
use crate::records::{Shelf, ShelfNames};
use crate::sys::tasks::{self, Task};

/// More than a block of a file system, which could have room at its end.
const PROBE_SIZE: usize = 8 << 10;

/// Permission to keep shelves. It is needed since members of an older version would not see them.
pub trait ShelfPermit: Send + Sync {
    /// No shelf is created before this has returned `Ok`.
    fn require(&self) -> BoxFuture<'static, Result<(), ShelfFailure>>;
    /// The channel has no shelves.
    fn lift(&self);
}

/// What every request about one channel's shelves needs.
struct Place {
    client: Client,
    nsqd: Nsqd,
    names: ShelfNames,
    client_id: String,
}

enum Answer {
    Opened(Connection, ServerLimits, u64),
    Snapshot(ChannelSnapshot),
}

#[derive(Default)]
struct ReaderLink {
    connection: Option<Connection>,
    request: Option<BoxFuture<'static, Result<Answer, Error>>>,
}

/// The task that writes one shelf, with the way to it and back.
struct WriterLink {
    shelf: Shelf,
    writes: UnboundedSender<Vec<Bytes>>,
    results: UnboundedReceiver<Result<(), Error>>,
    _task: Task,
}

pub struct ShelfDriver {
    place: Arc<Place>,
    /// With none, no shelf is looked for or created.
    permit: Option<Box<dyn ShelfPermit>>,
    listing: Option<BoxFuture<'static, ShelfEvent>>,
    requests: FuturesUnordered<BoxFuture<'static, ShelfEvent>>,
    writer: Option<WriterLink>,
    readers: BTreeMap<Shelf, ReaderLink>,
}

impl ShelfDriver {
    pub fn new(
        client: &Client,
        nsqd: &Nsqd,
        names: ShelfNames,
        client_id: &str,
        permit: Option<Box<dyn ShelfPermit>>,
    ) -> Self {
        let (client, nsqd, client_id) = (client.clone(), nsqd.clone(), client_id.to_owned());
        let place = Arc::new(Place { client, nsqd, names, client_id });
        let (requests, readers) = Default::default();
        Self { place, permit, listing: None, requests, writer: None, readers }
    }

    pub fn perform(&mut self, action: ShelfAction) {
        let place = Arc::clone(&self.place);
        match action {
            ShelfAction::List => self.listing = Some(place.list(self.permit.is_some()).boxed()),
            ShelfAction::Require => {
                let required = self.permit.as_ref().map(|permit| permit.require());
                self.requests.push(place.require(required).map(ShelfEvent::Required).boxed());
            }
            ShelfAction::Lift => self.permit.iter().for_each(|permit| permit.lift()),
            ShelfAction::Write(shelf, bodies) => {
                self.writer.take_if(|writer| writer.shelf != shelf);
                let _ = self
                    .writer
                    .get_or_insert_with(|| WriterLink::start(place, shelf))
                    .writes
                    .send(bodies);
            }
            ShelfAction::CloseWriter => self.writer = None,
            ShelfAction::Reader(shelf, ReaderAction::Disconnect) => {
                if let Some(connection) = self.readers.remove(&shelf).and_then(|it| it.connection) {
                    connection.close_in_background();
                }
            }
            ShelfAction::Reader(shelf, action) => {
                let reader = self.readers.entry(shelf).or_default();
                match action {
                    ReaderAction::Send(command) => {
                        reader.connection.iter_mut().for_each(|it| it.send(command))
                    }
                    ReaderAction::Open => reader.request = Some(place.open_reader(shelf).boxed()),
                    _ => reader.request = Some(place.read_snapshot(shelf).boxed()),
                }
            }
            ShelfAction::Delete(shelf) => {
                let tell = move |deleted: Result<(), Error>| {
                    ShelfEvent::Deleted(shelf, deleted.map_err(|error| error.to_string()))
                };
                self.requests.push(place.delete(shelf).map(tell).boxed());
            }
        }
    }

    /// Ready once it has added to `events`. It adds at most one read of each connection.
    pub fn poll(&mut self, cx: &mut Context<'_>, events: &mut Vec<ShelfEvent>) -> Poll<()> {
        if let Some(Poll::Ready(listed)) = self.listing.as_mut().map(|it| it.poll_unpin(cx)) {
            self.listing = None;
            events.push(listed);
        }
        while let Poll::Ready(Some(event)) = self.requests.poll_next_unpin(cx) {
            events.push(event);
        }
        if let Some(Poll::Ready(Some(result))) =
            self.writer.as_mut().map(|it| it.results.poll_recv(cx))
        {
            events.push(ShelfEvent::Written(result.map_err(failure)));
        }
        let mut has_read = false;
        for (&shelf, reader) in &mut self.readers {
            let mut tell = |event| events.push(ShelfEvent::Reader(shelf, event));
            match reader.poll(cx, &mut tell) {
                Ok(read) => has_read |= read,
                Err(error) => tell(ReaderEvent::Failed(error.to_string())),
            }
        }
        if has_read || !events.is_empty() { Poll::Ready(()) } else { Poll::Pending }
    }

    pub fn is_reading(&self) -> bool {
        !self.readers.is_empty()
    }

    pub fn silent_readers(&self, now: Instant) -> Vec<ShelfEvent> {
        let is_silent =
            |it: &ReaderLink| it.connection.as_ref().is_some_and(|it| it.read_deadline() <= now);
        let silent = self.readers.iter().filter(|(_, reader)| is_silent(reader));
        silent
            .map(|(&shelf, _)| {
                ShelfEvent::Reader(shelf, ReaderEvent::Failed(Error::Silent.to_string()))
            })
            .collect()
    }

    /// Cancels everything else.
    pub fn into_connections(self) -> impl Iterator<Item = Connection> {
        self.readers.into_values().filter_map(|reader| reader.connection)
    }
}

impl ReaderLink {
    /// Returns whether it read from the socket.
    fn poll(
        &mut self,
        cx: &mut Context<'_>,
        tell: &mut impl FnMut(ReaderEvent),
    ) -> Result<bool, Error> {
        if let Some(Poll::Ready(answer)) = self.request.as_mut().map(|it| it.poll_unpin(cx)) {
            self.request = None;
            tell(match answer? {
                Answer::Snapshot(snapshot) => ReaderEvent::Snapshot(snapshot),
                Answer::Opened(connection, limits, probes) => {
                    self.connection = Some(connection);
                    ReaderEvent::Opened(limits, probes)
                }
            });
        }
        let Some(connection) = &mut self.connection else { return Ok(false) };
        let has_read = connection.poll_exchange(cx)?.is_ready();
        while let Some(frame) = connection.next_frame()? {
            tell(ReaderEvent::Frame(frame));
        }
        Ok(has_read)
    }
}

impl WriterLink {
    fn start(place: Arc<Place>, shelf: Shelf) -> Self {
        let ((writes, inbox), (report, results)) = (unbounded_channel(), unbounded_channel());
        let _task = tasks::spawn(place.keep_writing(shelf, inbox, report));
        Self { shelf, writes, results, _task }
    }
}

impl Place {
    async fn list(self: Arc<Self>, may_have_shelves: bool) -> ShelfEvent {
        let listed = match may_have_shelves {
            true => shelf::list(&self.client.http, &self.nsqd, &self.names).await,
            false => Ok(Vec::new()),
        };
        ShelfEvent::Listed(listed.map_err(|error| error.to_string()))
    }

    async fn require(
        self: Arc<Self>,
        required: Option<BoxFuture<'static, Result<(), ShelfFailure>>>,
    ) -> Result<ShelfFlags, ShelfFailure> {
        self.check_fence().map_err(failure)?;
        required
            .ok_or_else(|| ShelfFailure::Refused("a command keeps no shelves".to_owned()))?
            .await?;
        let (http, nsqd) = (&self.client.http, &self.nsqd);
        let flags = tokio::try_join!(
            http.max_msg_size(nsqd),
            http.mem_queue_size(nsqd),
            http.max_rdy_count(nsqd)
        );
        let (max_msg_size, mem_queue_size, max_rdy_count) =
            flags.map_err(|error| failure(error.into()))?;
        Ok(ShelfFlags { max_msg_size, mem_queue_size, max_rdy_count })
    }

    /// Not once the lease has ended: a successor that had counted the shelf would report a loss.
    async fn delete(self: Arc<Self>, shelf: Shelf) -> Result<(), Error> {
        let (client, topic) = (&self.client, self.names.topic(shelf));
        shelf::await_finishes(&client.http, &self.nsqd, &topic).await?;
        self.check_fence()?;
        Ok(shelf::delete(&client.http, &client.lookupds, &self.nsqd, &topic).await?)
    }

    async fn read_snapshot(self: Arc<Self>, shelf: Shelf) -> Result<Answer, Error> {
        let topic = self.client.http.topic(&self.nsqd, &self.names.topic(shelf)).await?;
        Ok(Answer::Snapshot(ChannelSnapshot::new(&topic, &self.names.channel, &self.client_id)))
    }

    /// Unpausing moves the shelf from its topic to its channel, and nsqd drops what then fits
    /// neither in memory nor on disk. So one more write must first show that the disk has room.
    async fn open_reader(self: Arc<Self>, shelf: Shelf) -> Result<Answer, Error> {
        let (http, nsqd, topic) = (&self.client.http, &self.nsqd, self.names.topic(shelf));
        let (mut connection, limits) = self.subscribe(&topic).await?;
        let probe = vec![BALLAST; PROBE_SIZE.min(http.max_msg_size(nsqd).await?)];
        let probes = match self.publish(&mut connection, &topic, vec![probe.into()], 0).await {
            // A member that may not write shelves must still be able to work them off.
            Err(error) if error.is_unauthorized() => {
                (connection, _) = self.subscribe(&topic).await?;
                0
            }
            published => published.map(|()| 1)?,
        };
        http.set_paused(nsqd, &topic, false).await?;
        Ok(Answer::Opened(connection, limits, probes))
    }

    async fn subscribe(&self, topic: &str) -> Result<(Connection, ServerLimits), Error> {
        self.check_fence()?;
        let purpose = Purpose::Consume { topic, channel: &self.names.channel };
        Connection::open(&self.client, &self.nsqd, &self.client_id, purpose).await
    }

    /// Answers each write. The connection is kept between them, with nsqd's `--max-body-size`.
    async fn keep_writing(
        self: Arc<Self>,
        shelf: Shelf,
        mut writes: UnboundedReceiver<Vec<Bytes>>,
        results: UnboundedSender<Result<(), Error>>,
    ) {
        let (topic, mut link) = (self.names.topic(shelf), None::<(Connection, usize)>);
        loop {
            let bodies = match &mut link {
                None => writes.recv().await,
                Some((connection, _)) => tokio::select! {
                    bodies = writes.recv() => bodies,
                    _ = self.next_answer(connection) => {
                        link = None;
                        continue;
                    }
                },
            };
            let Some(bodies) = bodies else { return };
            let _ = results.send(self.write(&topic, bodies, &mut link).await);
        }
    }

    /// Leaves `link` empty if it fails.
    async fn write(
        &self,
        topic: &str,
        bodies: Vec<Bytes>,
        link: &mut Option<(Connection, usize)>,
    ) -> Result<(), Error> {
        let (http, nsqd) = (&self.client.http, &self.nsqd);
        let (mut connection, max_size) = match link.take() {
            Some(link) => link,
            None => {
                let (connection, _) = self.subscribe(topic).await?;
                http.set_paused(nsqd, topic, true).await?;
                (connection, http.max_body_size(nsqd).await?)
            }
        };
        self.publish(&mut connection, topic, bodies, max_size).await?;
        *link = Some((connection, max_size));
        Ok(())
    }

    /// Frees each copy of the bodies as soon as it can, since the budget counts none of them.
    async fn publish(
        &self,
        connection: &mut Connection,
        topic: &str,
        mut bodies: Vec<Bytes>,
        max_size: usize,
    ) -> Result<(), Error> {
        let mut unconfirmed = 0;
        while !bodies.is_empty() {
            let rest = bodies.split_off(codec::fitting_in_one_publish(&bodies, max_size));
            codec::encode_publish(
                topic,
                &std::mem::replace(&mut bodies, rest),
                &mut connection.output,
            );
            unconfirmed += 1;
        }
        for _ in 0..unconfirmed {
            match self.next_answer(connection).await? {
                Frame::Response(answer) if answer == "OK" => {}
                other => return Err(Error::Refused(format!("{other:?}"))),
            }
        }
        Ok(())
    }

    /// Sends what is queued, but only while the fence holds.
    async fn next_answer(&self, connection: &mut Connection) -> Result<Frame, Error> {
        loop {
            if let Some(frame) = connection.next_frame()? {
                return Ok(frame);
            }
            let deadline = connection.read_deadline();
            let exchange = poll_fn(|cx| {
                self.check_fence()?;
                if connection.poll_flush(cx)?.is_ready() {
                    connection.output = BytesMut::new();
                }
                connection.poll_fill(cx)
            });
            timeout_at(deadline, exchange).await.map_err(|_| Error::Silent)??;
        }
    }

    fn check_fence(&self) -> Result<(), Error> {
        self.client.fence.holds().then_some(()).ok_or(Error::Fenced)
    }
}

fn failure(error: Error) -> ShelfFailure {
    let kind = if error.is_unauthorized() { ShelfFailure::Refused } else { ShelfFailure::Failed };
    kind(error.to_string())
}
