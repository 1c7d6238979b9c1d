//! Shows every message of a channel and leaves it there, in bounded memory.
//!
//! nsqd has no way to peek, so a pass takes the messages in flight, a round at a time, and requeues
//! them. They come in no order, and some come more than once. If the process is killed, nsqd
//! requeues them itself when they time out.

mod links;
mod reading;
mod rounds;

use std::time::Duration;

use anyhow::{Result, bail, ensure};
use futures_util::future::BoxFuture;
use tokio::time::{Instant, sleep};

use self::links::Links;
use self::reading::Reading;
pub use self::rounds::Summary;
use self::rounds::{Rounds, Step};
use super::{Channel, Client, HttpError, Message};
use crate::sys::backoff::Backoff;

/// How long another client may keep the channel before the scan is refused.
const OTHER_CLIENT_PATIENCE: Duration = Duration::from_secs(15);
/// nsqd's default `--msg-timeout`, and the 5 s by which it can notice a timeout late.
const STRANDED_PATIENCE: Duration = Duration::from_secs(65);
const WAITING: Backoff = Backoff::new(Duration::from_millis(20), Duration::from_millis(400));
const BETWEEN_READINGS: Duration = Duration::from_millis(4);

/// The only client of one channel. Other scanners wait until it is closed.
pub struct Scanner {
    links: Links,
    mem_queue_size: usize,
}

impl Scanner {
    /// Waits until the channel has no other client, and all its messages are in its queues.
    ///
    /// Each scanner subscribes and then looks for others, so of two at least one steps back.
    pub async fn open(client: &Client, channel: Channel) -> Result<Self> {
        let mem_queue_size = client.http.mem_queue_size(&channel.nsqd).await?;
        let mut links = Links::new(client, channel);
        let (started, mut backoff) = (Instant::now(), WAITING);
        loop {
            let mut other = links.read().await?.other_client;
            if other.is_none() {
                links.connect().await?;
                other = links.kept_during(links.read()).await??.other_client;
            }
            let Some(address) = other else { break };
            links.close().await;
            ensure!(
                started.elapsed() < OTHER_CLIENT_PATIENCE,
                "another client, at {address}, is reading the channel; try again when it has ended"
            );
            backoff.pause().await;
        }
        let mut scanner = Self { links, mem_queue_size };
        scanner.wait_until_queued().await?;
        Ok(scanner)
    }

    async fn wait_until_queued(&mut self) -> Result<()> {
        let (mut since, mut fewest, mut backoff) = (Instant::now(), u64::MAX, WAITING);
        loop {
            let reading = self.links.kept_during(self.links.read()).await??;
            let outside = reading.in_topic + reading.in_flight + reading.deferred;
            if outside == 0 {
                return Ok(());
            } else if reading.topic_paused && reading.in_topic > 0 {
                bail!("the topic is paused in nsqd");
            } else if outside < fewest {
                (since, fewest) = (Instant::now(), outside);
            }
            ensure!(
                since.elapsed() < STRANDED_PATIENCE,
                "nsqd holds back {outside} messages, which an earlier client took or deferred"
            );
            self.links.kept_during(backoff.pause()).await?;
        }
    }

    pub fn pass(&mut self) -> Pass<'_> {
        self.links.give_back();
        let rounds = Rounds::new(self.mem_queue_size, Instant::now());
        Pass { reading: Box::pin(self.links.read()), links: &mut self.links, rounds }
    }

    /// Keeps the channel while `work` runs. If nsqd hangs up, `work` is dropped.
    pub async fn kept_during<T>(&mut self, work: impl Future<Output = T>) -> Result<T> {
        self.links.kept_during(work).await
    }

    pub async fn close(mut self) {
        self.links.close().await;
    }
}

/// One way through the channel. nsqd hangs up on a caller that pauses for two seconds.
pub struct Pass<'a> {
    links: &'a mut Links,
    rounds: Rounds,
    reading: BoxFuture<'static, Result<Reading, HttpError>>,
}

impl Pass<'_> {
    /// `None` once every message that was there at the start has come. Newer ones may come too.
    /// A message that is kept must be detached from its read buffer.
    pub async fn next(&mut self) -> Result<Option<Message>> {
        loop {
            if let Some(message) = self.links.next_received() {
                return Ok(Some(message));
            }
            let reading = tokio::select! {
                biased;
                reading = &mut self.reading => reading?,
                received = self.links.receive() => match received {
                    Ok(()) => continue,
                    Err(error) => return Err(error),
                },
            };
            match self.rounds.observe(&reading, self.links.counts(), Instant::now())? {
                Step::Wait => {}
                Step::TakeMore => self.links.take_more().await,
                Step::Stop => self.links.stop(),
                Step::GiveBack => self.links.give_back(),
                Step::Done => return Ok(None),
            }
            let reading = self.links.read();
            self.reading = Box::pin(async {
                sleep(BETWEEN_READINGS).await;
                reading.await
            });
        }
    }

    /// Takes the message that [`Self::next`] has just given out of the channel for good.
    pub fn finish_last(&mut self) {
        self.links.finish_last();
    }

    pub fn summary(&self) -> Summary {
        self.rounds.summary()
    }
}
