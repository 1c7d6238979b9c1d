//! The task that keeps trying both ports of one nsqd.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::{Instant, sleep};

use super::evidence::Evidence;
use crate::config::Nsqd;
use crate::nsq::{Client, IdleConnection};
use crate::sys::backoff::Backoff;
use crate::telemetry::{NoticeKind, NoticeSlot};

pub struct Probe {
    pub client: Client,
    pub nsqd: Nsqd,
    pub evidence: Arc<Mutex<Evidence>>,
    /// Notified when the member's report may have to change.
    pub news: Arc<Notify>,
}

impl Probe {
    pub async fn run(self) {
        let mut backoff = Backoff::RECONNECT;
        let notice = self
            .client
            .telemetry
            .notices
            .slot(NoticeKind::Order, format_args!("nsqd {}", self.nsqd));
        loop {
            let Err(cause) = self.stay_in_contact(&mut backoff, &notice).await;
            self.evidence.lock().failed(cause, Instant::now());
            self.news.notify_one();
            backoff.pause().await;
        }
    }

    /// nsqd logs each new connection, so one is opened only once HTTP answers, and is then kept.
    async fn stay_in_contact(
        &self,
        backoff: &mut Backoff,
        notice: &NoticeSlot,
    ) -> Result<Infallible, String> {
        let ask = async || {
            let info = self.client.http.info(&self.nsqd).await.map_err(|it| it.to_string())?;
            notice.set(info.too_old().map(|problem| format!("it {problem}")));
            Ok::<_, String>(info.start_time)
        };
        let mut start_time = ask().await?;
        let connection = IdleConnection::open(&self.client, &self.nsqd).await?;
        let keep_asking = async {
            loop {
                sleep(self.note_answer(start_time)).await;
                start_time = ask().await?;
                backoff.reset();
            }
        };
        tokio::select! {
            cause = connection.broken() => Err(cause),
            failed = keep_asking => failed,
        }
    }

    /// Returns the pause before the next try.
    fn note_answer(&self, start_time: i64) -> Duration {
        let mut evidence = self.evidence.lock();
        if evidence.answered(start_time, Instant::now()) {
            self.news.notify_one();
        }
        evidence.interval()
    }
}
