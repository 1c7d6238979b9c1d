//! The task that owns a subscription's connections and drives its timers and readings.

use std::future::poll_fn;
use std::pin::pin;
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender};
use tokio::time::{Instant, sleep, sleep_until, timeout};

use super::Request;
use super::held::{Arrival, Held};
use super::links::{Appetite, Links};
use super::order::Order;
use super::recovery::ChannelSnapshot;
use crate::nsq::budget::Share;
use crate::nsq::codec::{Command, Frame};
use crate::nsq::connection::{Connection, ServerLimits};
use crate::nsq::{Channel, Client, Error, HttpError, Message, MessageId};
use crate::records::Mark;
use crate::sys::backoff::Backoff;
use crate::sys::slot::completion;
use crate::telemetry::{Hop, NoticeKind, NoticeSlot, SubscriptionGauges};

pub const CLOSE_TIMEOUT: Duration = Duration::from_secs(2);
/// After this much silence, whatever nsqd has buffered is flushed through `RDY`.
const QUIET: Duration = Duration::from_millis(1);
const IDLE_TICK: Duration = Duration::from_secs(1);
/// Bounds the sockets of one recovery when `--max-rdy-count` is small.
const MAX_LINKS: usize = 512;

const MAX_FAILED_OPENS: u32 = 3;
/// A router only waits a round trip for each message, so more than this would gain it nothing.
const ROUTER_BYTES: usize = 6 << 20;

struct Opened {
    connection: Connection,
    limits: ServerLimits,
    must_recover: bool,
}

struct Counted {
    snapshot: ChannelSnapshot,
    /// What was in flight here when the reading was asked for.
    held_before: usize,
}

pub struct Task {
    client: Client,
    channel: Channel,
    /// Tells this subscription's connections from all others in `/stats`.
    client_id: String,
    hop: Hop,
    notice: NoticeSlot,
    share: Share,
    held: Held,
    order: Order,
    links: Links,
    /// How long nsqd lets any message be held.
    max_hold: Duration,
    /// Present until the first connection has judged it.
    start: Option<Mark>,
    opening: Option<BoxFuture<'static, Result<Opened, Error>>>,
    counting: Option<BoxFuture<'static, Result<Counted, HttpError>>>,
    next_count: Option<Instant>,
    next_tick: Instant,
    /// When to ask nsqd to flush, unless a message comes first.
    quiet_at: Option<Instant>,
    finished: Vec<MessageId>,
    backoff: Backoff,
    failed_opens: u32,
    trouble: Option<String>,
    draining: bool,
    drained: bool,
}

impl Task {
    pub fn new(
        client: &Client,
        channel: Channel,
        hop: Hop,
        subject: String,
        caller: UnboundedSender<Vec<Message>>,
    ) -> Self {
        Self {
            client_id: format!("{}/{:08x}", client.name, fastrand::u32(..)),
            notice: client.telemetry.notices.slot(NoticeKind::Order, &subject),
            share: client.budget.share(hop),
            order: Order::new(subject, hop, client, caller),
            client: client.clone(),
            channel,
            hop,
            held: Held::new(client.budget.most_messages()),
            links: Links::default(),
            max_hold: Duration::MAX,
            start: None,
            opening: None,
            counting: None,
            next_count: None,
            next_tick: Instant::now(),
            quiet_at: None,
            finished: Vec::new(),
            backoff: Backoff::RECONNECT,
            failed_opens: 0,
            trouble: None,
            draining: false,
            drained: false,
        }
    }

    pub async fn run(mut self, start: Mark, mut inbox: UnboundedReceiver<Request>) -> Mark {
        self.start = Some(start);
        self.open(Duration::ZERO);
        let mut alarm = pin!(sleep_until(self.next_tick));
        let mut requests = Vec::new();
        while !self.is_over() {
            tokio::select! {
                count = inbox.recv_many(&mut requests, usize::MAX) => match count {
                    0 => break,
                    _ => requests.drain(..).for_each(|request| self.on_request(request)),
                },
                read = poll_fn(|cx| self.links.poll_exchange(cx)) => {
                    if let Err(error) = read.and_then(|()| self.on_input()) {
                        self.on_failure(error);
                    }
                }
                opened = completion(&mut self.opening) => self.on_opened(opened),
                counted = completion(&mut self.counting) => self.on_counted(counted),
                () = &mut alarm => {}
            }
            let wake_at = self.advance(Instant::now());
            // A deadline that has moved later only costs one early wake, which is cheaper.
            if wake_at < alarm.deadline() || alarm.is_elapsed() {
                alarm.as_mut().reset(wake_at);
            }
        }
        self.close().await
    }

    /// A drain with no connection is over at once: nothing can be finished any more.
    fn is_over(&self) -> bool {
        self.drained || (self.draining && self.links.len() == 0)
    }

    fn on_request(&mut self, request: Request) {
        match request {
            Request::Finish(mut ids) => self.finished.append(&mut ids),
            Request::Drain if self.draining => {}
            Request::Drain => {
                (self.draining, self.opening, self.counting) = (true, None, None);
                self.next_count = None;
                self.links.send_to_all(Command::Cls);
            }
        }
    }

    fn on_input(&mut self) -> Result<(), Error> {
        let now = Instant::now();
        for link in 0..self.links.len() {
            while let Some(frame) = self.links.next_frame(link)? {
                match frame {
                    Frame::Message(message) => {
                        self.quiet_at = Some(now + QUIET);
                        match self.held.arrive(&message, link, now) {
                            Arrival::New => self.order.accept(message),
                            Arrival::Redelivery => {}
                            Arrival::AlreadyFinished => {
                                self.links.send(link, Command::Fin(message.id))
                            }
                        }
                    }
                    Frame::NotInFlight(id) => {
                        self.held.expired(id, link);
                        self.disturb(now);
                    }
                    Frame::Response(_) | Frame::Heartbeat | Frame::Fatal(_) => {}
                }
            }
        }
        Ok(())
    }

    /// What was passed on stays valid: it is older than anything that the connections stranded.
    fn on_failure(&mut self, error: Error) {
        self.trouble = Some(format!("waiting for nsqd {}: {error}", self.channel.nsqd));
        self.client.count_reconnect();
        self.links = Links::default();
        self.held.lose_links();
        if self.start.is_none() {
            self.disturb(Instant::now());
        }
        let pause = self.backoff.next_pause();
        self.open(pause);
        self.next_tick = Instant::now();
    }

    /// A reading asked for before the disturbance says nothing about it.
    fn disturb(&mut self, now: Instant) {
        (self.counting, self.next_count) = (None, None);
        self.order.disturb(now);
    }

    fn on_opened(&mut self, opened: Result<Opened, Error>) {
        let Opened { connection, limits, must_recover } = match opened {
            Ok(opened) => opened,
            Err(error) if self.links.len() == 0 => return self.on_failure(error),
            Err(error) => return self.on_failed_spare(&error),
        };
        if self.links.len() == 0 {
            (self.links.max_rdy, self.links.at_most) = (limits.max_rdy_count, MAX_LINKS);
            self.max_hold = Duration::from_millis(limits.max_msg_timeout);
            (self.start, self.trouble) = (None, None);
        }
        self.links.add(connection);
        if must_recover {
            self.disturb(Instant::now());
        }
    }

    /// nsqd may cap a channel's clients. Recovery then makes do with the connections it has.
    fn on_failed_spare(&mut self, error: &Error) {
        self.failed_opens += 1;
        if self.failed_opens < MAX_FAILED_OPENS {
            return self.open(self.failed_opens * Duration::from_millis(100));
        }
        tracing::warn!("{}: no further connection for recovery: {error}", self.channel.topic);
        self.links.at_most = self.links.len();
    }

    fn on_counted(&mut self, counted: Result<Counted, HttpError>) {
        let now = Instant::now();
        self.trouble = counted.as_ref().err().map(|error| format!("waiting: {error}"));
        match counted {
            // A message can follow `CLOSE_WAIT`, so only nsqd's own count ends a drain.
            Ok(Counted { snapshot, .. }) if self.draining => {
                let settled =
                    snapshot.my_rdy == 0 && snapshot.my_in_flight <= self.order.held_back() as i64;
                self.drained = settled && self.with_caller() == 0;
            }
            Ok(Counted { snapshot, held_before }) => {
                if self.order.observe(&snapshot, held_before, now) {
                    self.held.forget_finished();
                }
            }
            Err(_) => {
                if self.order.is_recovering() {
                    self.disturb(now);
                }
                self.next_count = Some(now + self.backoff.next_pause());
            }
        }
    }

    /// Does whatever is due, and returns when something will be due next.
    fn advance(&mut self, now: Instant) -> Instant {
        if self.next_tick <= now {
            self.tick(now);
        }
        self.quiet_at.take_if(|quiet_at| *quiet_at <= now);
        if self.draining || !self.order.is_verifying() {
            self.send_finishes(now);
        }
        let appetite = self.appetite();
        self.links.set_appetite(appetite, &self.held);
        self.order.deliver();
        self.count_if_due(now);
        if self.held.len() > 0 {
            self.next_tick = self.next_tick.min(now + self.client.msg_timeout / 8);
        }
        let reading = SubscriptionGauges {
            held: self.held.len(),
            oldest: self.held.oldest_timestamp(),
            recovering: self.order.is_recovering(),
            order_at_risk: self.order.is_at_risk(),
        };
        self.order.metrics.set(reading);
        self.quiet_at.into_iter().chain(self.next_count).fold(self.next_tick, Instant::min)
    }

    fn tick(&mut self, now: Instant) {
        if self.links.any_silent(now) {
            self.on_failure(Error::Silent);
        }
        // nsqd leaves a message out of its count while touching it, which could hide a stranded one.
        // So while verifying only urgent touches are sent, and they start the verifying over.
        let verifying = self.order.is_verifying();
        let age = self.client.msg_timeout * if verifying { 3 } else { 2 } / 4;
        let due = self.held.touch(age, now);
        let touched = due.map(|(link, id)| self.links.send(link, Command::Touch(id))).count();
        if verifying && touched > 0 && !self.draining {
            self.disturb(now);
        }
        if !self.order.is_recovering() && !self.draining {
            self.links.shed_spares(&self.held);
            (self.links.at_most, self.failed_opens) = (MAX_LINKS, 0);
        }
        match self.trouble.clone().or_else(|| self.order.notice(now)) {
            Some(notice) => self.notice.warn(notice),
            None => self.notice.clear(),
        }
        if self.links.len() > 0 && self.trouble.is_none() {
            self.backoff.reset();
        }
        self.next_tick = now + IDLE_TICK;
    }

    fn send_finishes(&mut self, now: Instant) {
        // nsqd started its timer before the message got here, and a `FIN` takes time too.
        let slack = self.client.msg_timeout / 3;
        let may_have_expired = |delivered: Instant, touched: Instant| {
            now - touched + slack >= self.client.msg_timeout
                || now - delivered + slack >= self.max_hold
        };
        for id in self.finished.drain(..) {
            if let Some(link) = self.held.finish(id, may_have_expired) {
                self.links.send(link, Command::Fin(id));
            }
        }
    }

    fn appetite(&mut self) -> Appetite {
        let limits = self.share.account(self.held.load());
        let size = self.held.mean_size();
        let mut steady = limits.steady.fits(size).min(self.links.max_rdy).max(1);
        if self.hop == Hop::Router {
            steady = steady.min(ROUTER_BYTES.div_ceil(size.max(1)));
        }
        if self.draining || self.links.len() == 0 || self.order.is_verifying() {
            return Appetite::None;
        }
        if !self.order.is_recovering() {
            return if self.quiet_at.is_some() {
                Appetite::Steady(steady)
            } else {
                Appetite::Flush(steady)
            };
        }
        // A caller that is stuck could not use the backlog, and others may need the recovery window.
        if self.with_caller() >= steady {
            return Appetite::None;
        }
        let reach = self.links.max_rdy.saturating_mul(self.links.at_most);
        let limit = limits.recovering.fits(size).min(reach).max(1);
        let open = self.links.max_rdy.saturating_mul(self.links.len());
        if self.held.len() >= limit {
            self.order.overflow(steady.saturating_sub(self.with_caller()));
        } else if open < limit
            && self.held.in_flight() + self.links.max_rdy / 2 >= open
            && self.opening.is_none()
        {
            self.open(Duration::ZERO);
        }
        Appetite::Gather(limit)
    }

    /// How many messages the caller has yet to finish.
    fn with_caller(&self) -> usize {
        self.held.len() - self.order.held_back()
    }

    fn count_if_due(&mut self, now: Instant) {
        let pause = match self.draining {
            _ if self.counting.is_some() || self.links.len() == 0 => None,
            true => (self.with_caller() == 0).then_some(QUIET),
            false => Some(self.order.next_reading(now)),
        };
        self.next_count = pause.map(|pause| self.next_count.unwrap_or(now + pause));
        if self.next_count.take_if(|due| *due <= now).is_some() {
            let (snapshot, held_before) = (self.snapshot(), self.held.in_flight());
            self.counting =
                Some(Box::pin(
                    async move { Ok(Counted { snapshot: snapshot.await?, held_before }) },
                ));
        }
    }

    fn snapshot(&self) -> impl Future<Output = Result<ChannelSnapshot, HttpError>> + use<> {
        let (http, channel, me) =
            (self.client.http.clone(), self.channel.clone(), self.client_id.clone());
        async move {
            Ok(ChannelSnapshot::new(
                &http.topic(&channel.nsqd, &channel.topic).await?,
                &channel.name,
                &me,
            ))
        }
    }

    fn open(&mut self, after: Duration) {
        let (client, channel, me) =
            (self.client.clone(), self.channel.clone(), self.client_id.clone());
        let (start, snapshot) = (self.start, self.snapshot());
        let opening = async move {
            sleep(after).await;
            let must_recover = match start {
                // Before `SUB`, which may create the channel and set the backlog moving.
                Some(start) => {
                    let snapshot = snapshot.await?;
                    let has_spilled =
                        snapshot.on_disk && client.http.mem_queue_size(&channel.nsqd).await? > 0;
                    snapshot.calls_for_recovery(start, has_spilled)
                }
                None => false,
            };
            let sub = Command::Sub { topic: &channel.topic, channel: &channel.name };
            let subscribe = Some((sub, client.msg_timeout));
            let (connection, limits) =
                Connection::open(&client, &channel.nsqd.tcp, &me, subscribe).await?;
            Ok(Opened { connection, limits, must_recover })
        };
        self.opening = Some(opening.boxed());
    }

    async fn close(mut self) -> Mark {
        // One that never connected leaves the channel as it found it.
        if let Some(start) = self.start {
            return start;
        }
        if !self.draining {
            self.links.send_to_all(Command::Cls);
        }
        self.send_finishes(Instant::now());
        for (link, id) in self.held.all_in_flight() {
            self.links.send(link, Command::Req(id));
        }
        let whole = self.drained && !self.order.is_recovering() && !self.order.is_at_risk();
        let quiet = timeout(CLOSE_TIMEOUT, self.links.close()).await == Ok(true);
        if whole && quiet { Mark::Clean } else { Mark::Dirty }
    }
}
