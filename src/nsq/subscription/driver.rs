//! The task that owns a subscription's sockets, and does what its machine says.

use std::future::poll_fn;
use std::ops::ControlFlow;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::task::{Context, Poll};

use futures_util::future::{BoxFuture, join_all};
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender};
use tokio::time::{Instant, sleep_until, timeout};

use super::machine::{Action, Event, Standing, SubscriptionMachine};
use super::reporter::Reporter;
use super::shelves::{ShelfDriver, ShelfEvent, ShelfPermit};
use super::snapshot::ChannelSnapshot;
use crate::nsq::connection::{CLOSE_TIMEOUT, Connection, Purpose};
use crate::nsq::{Channel, Client, Error, Message, ServerLimits};
use crate::records::{Mark, ShelfNames};
use crate::sys::slot::completion;

/// With nsqd's `--mem-queue-size`.
type Opened = (Connection, (ServerLimits, usize));

/// What the caller reads of the machine.
pub struct Counts {
    pub window: AtomicUsize,
    pub done_in_packs: AtomicUsize,
}

/// What one turn of the machine has for the caller.
#[derive(Default)]
pub struct Delivered {
    pub messages: Vec<Message>,
    pub standing: Option<Standing>,
}

pub struct Driver {
    machine: SubscriptionMachine,
    client: Client,
    channel: Channel,
    client_id: String,
    caller: UnboundedSender<Delivered>,
    delivered: Option<Delivered>,
    pub counts: Arc<Counts>,
    reporter: Reporter,
    links: Vec<Connection>,
    shelves: ShelfDriver,
    opening: Option<BoxFuture<'static, Result<Opened, Error>>>,
    reading: Option<BoxFuture<'static, Event>>,
}

impl Driver {
    pub fn new(
        machine: SubscriptionMachine,
        client: &Client,
        channel: Channel,
        permit: Option<Box<dyn ShelfPermit>>,
        caller: UnboundedSender<Delivered>,
        reporter: Reporter,
    ) -> Self {
        let client_id = client.new_client_id();
        let (client, links) = (client.clone(), Vec::new());
        let names = ShelfNames::new(&channel.topic, &channel.name);
        Self {
            shelves: ShelfDriver::new(&client, &channel.nsqd, names, &client_id, permit),
            machine,
            client,
            channel,
            client_id,
            caller,
            delivered: None,
            counts: Arc::new(Counts { window: usize::MAX.into(), done_in_packs: 0.into() }),
            reporter,
            links,
            opening: None,
            reading: None,
        }
    }

    pub async fn run(mut self, mut inbox: UnboundedReceiver<Event>) -> Mark {
        let (mut alarm, mut requests) = (pin!(sleep_until(Instant::now())), Vec::new());
        let (mut shelf_events, mut has_caller) = (Vec::new(), true);
        loop {
            let wake_at = self.machine.advance(Instant::now());
            self.counts.window.store(self.machine.window(), Ordering::Relaxed);
            self.counts.done_in_packs.store(self.machine.done_in_packs(), Ordering::Relaxed);
            self.reporter.metrics.set(self.machine.gauges());
            let flow = self.machine.take_actions().into_iter().try_for_each(|it| self.perform(it));
            if let Some(delivered) = self.delivered.take() {
                let _ = self.caller.send(delivered);
            }
            if flow.is_break() {
                break;
            }
            // A deadline that has moved later only costs one early wake, which is cheaper.
            if wake_at < alarm.deadline() || alarm.is_elapsed() {
                alarm.as_mut().reset(wake_at);
            }
            tokio::select! {
                count = inbox.recv_many(&mut requests, usize::MAX), if has_caller => {
                    requests.drain(..).for_each(|request| self.tell(request));
                    has_caller = count > 0;
                    if !has_caller {
                        self.tell(if self.client.fence.holds() { Event::Close } else { Event::Fenced });
                    }
                }
                () = poll_fn(|cx| self.shelves.poll(cx, &mut shelf_events)) => {
                    self.tell_of_shelves(shelf_events.drain(..));
                }
                read = poll_fn(|cx| poll_exchange(&mut self.links, cx)) => {
                    if let Err(error) = read.and_then(|()| self.take_frames()) {
                        self.tell(Event::Broken(error.to_string()));
                    }
                }
                opened = completion(&mut self.opening) => {
                    let limits = opened.map(|(connection, limits)| {
                        self.links.push(connection);
                        limits
                    });
                    self.tell(Event::Opened(limits.map_err(|error| error.to_string())));
                }
                answer = completion(&mut self.reading) => self.tell(answer),
                () = &mut alarm => {
                    // A caller that is blocked cannot say so itself.
                    if !self.client.fence.holds() && inbox.is_empty() {
                        self.tell(Event::Fenced);
                    }
                    if self.links.iter().any(|link| link.read_deadline() <= Instant::now()) {
                        self.tell(Event::Broken(Error::Silent.to_string()));
                    }
                    self.tell_of_shelves(self.shelves.silent_readers(Instant::now()));
                }
            }
        }
        (self.opening, self.reading) = (None, None);
        let connections = self.links.into_iter().chain(self.shelves.into_connections());
        let closing = join_all(connections.map(Connection::close));
        let closed = timeout(CLOSE_TIMEOUT, closing).await;
        self.machine.final_mark(closed.is_ok_and(|all| all.iter().all(|it| matches!(it, Ok(true)))))
    }

    fn tell(&mut self, event: Event) {
        self.machine.handle(event, Instant::now());
    }

    fn tell_of_shelves(&mut self, events: impl IntoIterator<Item = ShelfEvent>) {
        let now = Instant::now();
        events.into_iter().for_each(|event| self.machine.handle(Event::Shelf(event), now));
    }

    fn take_frames(&mut self) -> Result<(), Error> {
        let now = Instant::now();
        for (link, connection) in self.links.iter_mut().enumerate() {
            while let Some(frame) = connection.next_frame()? {
                self.machine.handle(Event::Frame(link, frame), now);
            }
        }
        Ok(())
    }

    fn perform(&mut self, action: Action) -> ControlFlow<()> {
        match action {
            Action::Send(link, command) => self.links[link].send(command),
            Action::Deliver(mut messages) => match &mut self.delivered {
                Some(earlier) => earlier.messages.append(&mut messages),
                None => self.delivered = Some(Delivered { messages, standing: None }),
            },
            Action::Stand(it) => self.delivered.get_or_insert_default().standing = Some(it),
            Action::Open => self.opening = Some(self.open()),
            Action::CancelOpen => self.opening = None,
            Action::CloseSpare => {
                self.links.pop().expect("the machine counts the links").close_in_background()
            }
            Action::Disconnect => (self.links, self.opening) = (Vec::new(), None),
            Action::ReadSnapshot => self.reading = Some(self.read_snapshot()),
            Action::Shelf(action) => self.shelves.perform(action),
            Action::Report(report) => self.reporter.publish(report, &self.channel),
            Action::Close => return ControlFlow::Break(()),
        }
        ControlFlow::Continue(())
    }

    fn open(&self) -> BoxFuture<'static, Result<Opened, Error>> {
        let (client, channel, me) =
            (self.client.clone(), self.channel.clone(), self.client_id.clone());
        Box::pin(async move {
            let Channel { nsqd, topic, name } = &channel;
            if !client.creates_topics && !client.http.topic(nsqd, topic).await?.exists() {
                return Err(Error::NoTopic);
            }
            let purpose = Purpose::Consume { topic, channel: name };
            let (connection, limits) = Connection::open(&client, nsqd, &me, purpose).await?;
            Ok((connection, (limits, client.http.mem_queue_size(nsqd).await?)))
        })
    }

    fn read_snapshot(&self) -> BoxFuture<'static, Event> {
        let (http, channel, me) =
            (self.client.http.clone(), self.channel.clone(), self.client_id.clone());
        Box::pin(async move {
            let topic =
                http.topic(&channel.nsqd, &channel.topic).await.map_err(|it| it.to_string());
            Event::Snapshot(topic.map(|topic| ChannelSnapshot::new(&topic, &channel.name, &me)))
        })
    }
}

/// Writes to every link, and is ready once any has new input.
fn poll_exchange(links: &mut [Connection], cx: &mut Context<'_>) -> Poll<Result<(), Error>> {
    let mut read = false;
    for link in links {
        read |= link.poll_exchange(cx)?.is_ready();
    }
    if read { Poll::Ready(Ok(())) } else { Poll::Pending }
}
