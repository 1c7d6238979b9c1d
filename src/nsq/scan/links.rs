//! A scanner's connections, and the IDs that each has in flight.

use std::collections::VecDeque;
use std::future::poll_fn;
use std::pin::pin;
use std::task::{Context, Poll};
use std::time::Duration;

use anyhow::{Result, anyhow};
use futures_util::future::join_all;
use tokio::runtime::Handle;
use tokio::time::{Instant, Interval, MissedTickBehavior, interval, timeout};

use super::reading::Reading;
use super::rounds::OwnCounts;
use crate::nsq::codec::{Command, Frame};
use crate::nsq::connection::{CLOSE_TIMEOUT, Connection, Purpose};
use crate::nsq::{Channel, Client, Error, HttpError, Message, MessageId};

const MAX_LINKS: usize = 64;
/// nsqd's default `--max-rdy-count`.
const MAX_RDY: usize = 2500;
/// What a killed scanner held comes back after this at the latest.
const MAX_MSG_TIMEOUT: Duration = Duration::from_secs(10);

struct Link {
    connection: Connection,
    held: Vec<MessageId>,
}

pub struct Links {
    client: Client,
    channel: Channel,
    client_id: String,
    links: Vec<Link>,
    max_links: usize,
    rdy_of_each: usize,
    /// The first so many links have been sent that `RDY`.
    taking: usize,
    /// Each with the link that it came on.
    inbox: VecDeque<(usize, Message)>,
    last_link: usize,
    received: u64,
    requeued: u64,
    touches: Interval,
}

impl Links {
    pub fn new(client: &Client, channel: Channel) -> Self {
        let msg_timeout = client.msg_timeout.min(MAX_MSG_TIMEOUT);
        let mut touches = interval(msg_timeout / 3);
        touches.set_missed_tick_behavior(MissedTickBehavior::Delay);
        Self {
            client: Client { msg_timeout, ..client.clone() },
            channel,
            client_id: client.new_client_id(),
            links: Vec::new(),
            max_links: MAX_LINKS,
            rdy_of_each: MAX_RDY,
            taking: 0,
            inbox: VecDeque::new(),
            last_link: 0,
            received: 0,
            requeued: 0,
            touches,
        }
    }

    pub fn read(&self) -> impl Future<Output = Result<Reading, HttpError>> + use<> {
        let (http, channel, client_id) =
            (self.client.http.clone(), self.channel.clone(), self.client_id.clone());
        async move {
            let topic = http.topic(&channel.nsqd, &channel.topic).await?;
            Ok(Reading::new(&topic, &channel.name, &client_id))
        }
    }

    pub fn counts(&self) -> OwnCounts {
        OwnCounts {
            rdy: self.taking * self.rdy_of_each,
            can_take_more: self.taking < self.max_links,
            held: self.links.iter().map(|link| link.held.len()).sum(),
            received: self.received,
            requeued: self.requeued,
        }
    }

    /// Adds a link, at `RDY 0`.
    pub async fn connect(&mut self) -> Result<()> {
        let Channel { nsqd, topic, name } = &self.channel;
        let purpose = Purpose::Consume { topic, channel: name };
        let opened = Connection::open(&self.client, nsqd, &self.client_id, purpose).await;
        let (connection, limits) = opened.map_err(without_source)?;
        self.rdy_of_each = limits.max_rdy_count.min(MAX_RDY);
        self.links.push(Link { connection, held: Vec::new() });
        Ok(())
    }

    /// Lets one more link take messages. If nsqd refuses another, rounds are only smaller.
    pub async fn take_more(&mut self) {
        if self.taking == self.links.len() && self.connect().await.is_err() {
            self.max_links = self.taking;
            return;
        }
        self.links[self.taking].connection.send(Command::Rdy(self.rdy_of_each));
        self.taking += 1;
    }

    pub fn stop(&mut self) {
        for link in &mut self.links[..std::mem::take(&mut self.taking)] {
            link.connection.send(Command::Rdy(0));
        }
    }

    pub fn give_back(&mut self) {
        self.stop();
        while self.next_received().is_some() {}
        for Link { connection, held } in &mut self.links {
            self.requeued += held.len() as u64;
            held.drain(..).for_each(|id| connection.send(Command::Req(id)));
        }
    }

    pub fn next_received(&mut self) -> Option<Message> {
        let (link, message) = self.inbox.pop_front()?;
        self.links[link].held.push(message.id);
        (self.last_link, self.received) = (link, self.received + 1);
        Some(message)
    }

    pub fn finish_last(&mut self) {
        let Link { connection, held } = &mut self.links[self.last_link];
        connection.send(Command::Fin(held.pop().expect("a message has just been given out")));
    }

    /// Sends what is queued, and returns once something has been read. Safe to cancel.
    pub async fn receive(&mut self) -> Result<()> {
        poll_fn(|cx| self.poll_receive(cx)).await.map_err(without_source)
    }

    fn poll_receive(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), Error>> {
        let mut is_due = false;
        while self.touches.poll_tick(cx).is_ready() {
            is_due = true;
        }
        let mut outcome = Poll::Pending;
        for (index, Link { connection, held }) in self.links.iter_mut().enumerate() {
            if is_due {
                held.iter().for_each(|&id| connection.send(Command::Touch(id)));
            }
            if connection.poll_exchange(cx)?.is_ready() {
                outcome = Poll::Ready(Ok(()));
            } else if is_due && connection.read_deadline() < Instant::now() {
                return Poll::Ready(Err(Error::Silent));
            }
            // The other frames tell of messages that timed out, which readings show too.
            while let Some(frame) = connection.next_frame()? {
                if let Frame::Message(message) = frame {
                    self.inbox.push_back((index, message));
                }
            }
        }
        outcome
    }

    pub async fn kept_during<T>(&mut self, work: impl Future<Output = T>) -> Result<T> {
        let mut work = pin!(work);
        loop {
            tokio::select! {
                biased;
                received = self.receive() => received?,
                done = &mut work => return Ok(done),
            }
        }
    }

    /// Whatever nsqd does not hear of here, it requeues when that times out.
    pub async fn close(&mut self) {
        self.give_back();
        join_all(self.links.drain(..).map(|it| timeout(CLOSE_TIMEOUT, it.connection.close())))
            .await;
    }
}

impl Drop for Links {
    fn drop(&mut self) {
        if Handle::try_current().is_ok() {
            self.give_back();
            self.links.drain(..).for_each(|link| link.connection.close_in_background());
        }
    }
}

/// Keeps only the text, which names the cause, so that a printed chain does not repeat it.
fn without_source(error: Error) -> anyhow::Error {
    anyhow!("{error}")
}
