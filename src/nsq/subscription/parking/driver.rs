//! Owns the connections of one channel's parked messages, and says what holds them up.

use std::fmt::Display;
use std::future::poll_fn;
use std::pin::Pin;
use std::task::Poll;
use std::time::Duration;

use futures_util::future::join_all;
use tokio::time::{Instant, Sleep, sleep, timeout};

use super::{Parking, ParkingAction};
use crate::nsq::connection::{CLOSE_TIMEOUT, Connection};
use crate::nsq::subscription::recovery::Risk;
use crate::nsq::subscription::shelves::{ShelfDriver, ShelfEvent, ShelfPermit};
use crate::nsq::{Channel, Client, MessageId};
use crate::records::ShelfNames;
use crate::sys::fence::Fence;
use crate::telemetry::{NoticeKind, NoticeSlot, Telemetry, Unproved};

const SILENCE_CHECK: Duration = Duration::from_secs(1);

pub struct ParkingDriver {
    shelves: ShelfDriver,
    fence: Fence,
    silence_check: Pin<Box<Sleep>>,
    subject: String,
    notice: NoticeSlot,
    telemetry: Telemetry,
}

impl ParkingDriver {
    /// `generation` is of the layout, and `subject` names the channel in notices.
    pub fn start(
        client: &Client,
        channel: &Channel,
        generation: u64,
        permit: Box<dyn ShelfPermit>,
        subject: impl Display,
    ) -> (Parking, Self) {
        let (names, id) =
            (ShelfNames::of_parked(&channel.topic, &channel.name), client.new_client_id());
        let driver = Self {
            shelves: ShelfDriver::new(client, &channel.nsqd, names, &id, Some(permit)),
            fence: client.fence.clone(),
            silence_check: Box::pin(sleep(SILENCE_CHECK)),
            subject: subject.to_string(),
            notice: client.telemetry.notices.slot(NoticeKind::Parking, subject),
            telemetry: client.telemetry.clone(),
        };
        let (origin, now) = (channel.origin(), Instant::now());
        (Parking::new(origin, generation, &client.budget, client.msg_timeout, now), driver)
    }

    /// What nsqd has answered. It is nothing once the lease has ended. Safe to cancel.
    pub async fn next(&mut self) -> Vec<ShelfEvent> {
        let mut events = Vec::new();
        poll_fn(|cx| {
            let mut polled = self.shelves.poll(cx, &mut events);
            if self.shelves.is_reading() && self.silence_check.as_mut().poll(cx).is_ready() {
                self.silence_check.as_mut().reset(Instant::now() + SILENCE_CHECK);
                events.extend(self.shelves.silent_readers(Instant::now()));
                polled = Poll::Ready(());
            }
            polled
        })
        .await;
        if self.fence.holds() { events } else { Vec::new() }
    }

    /// Returns what is to be finished in the channel.
    pub fn perform(&mut self, action: ParkingAction) -> Vec<MessageId> {
        let metrics = &self.telemetry.metrics;
        match action {
            ParkingAction::Shelf(action) => self.shelves.perform(action),
            ParkingAction::Finish(ids) => return ids,
            ParkingAction::Obstacle(Some(obstacle)) => self.notice.warn(obstacle),
            ParkingAction::Obstacle(None) => self.notice.clear(),
            ParkingAction::Fault(fault) => {
                tracing::warn!("{}: order is not guaranteed: {}", self.subject, Risk::Shelf(fault));
                metrics.inexact_recoveries.with_label_values(&[Unproved::Shelf.label()]).inc();
            }
        }
        Vec::new()
    }

    /// Sends what [`Parking::close`] has left to send.
    pub async fn close(self) {
        let closing = join_all(self.shelves.into_connections().map(Connection::close));
        let _ = timeout(CLOSE_TIMEOUT, closing).await;
    }
}
