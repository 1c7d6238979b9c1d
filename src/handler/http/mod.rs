//! POSTs each delivery, batch and event as JSON.

mod answer;
mod body;
mod traceparent;
mod transport;

use std::slice;

use reqwest::header::{HeaderMap, HeaderValue};
use serde::Serialize;

use self::transport::{Payload, Transport};
use super::event::ShardEvent;
use super::{Delivery, Failure, Handler, Outcomes};
use crate::config::Live;

/// Names the event, so that a server can tell one from a delivery without reading it.
const EVENT: &str = "nsqshard-event";

pub struct Http {
    transport: Transport,
    config: Live,
}

impl Http {
    pub fn new(config: Live) -> anyhow::Result<Self> {
        Ok(Self { transport: Transport::new(config.clone())?, config })
    }

    fn headers_for(&self, deliveries: &[Delivery]) -> HeaderMap {
        let mut headers = HeaderMap::new();
        if let Some(parent) = traceparent::of(deliveries, &self.config.borrow()) {
            headers.insert("traceparent", parent);
        }
        headers
    }

    async fn tell(&self, event: ShardEvent) -> Result<(), Failure> {
        if !self.config.borrow().handler.events {
            return Ok(());
        }
        let mut headers = HeaderMap::new();
        headers.insert(EVENT, HeaderValue::from_static(event.event));
        answer::by_status(self.transport.post_on_a_new_connection(&payload(&event, headers)).await?)
            .await
    }

    async fn end(&self, ending: ShardEvent) {
        self.tell(ending).await.unwrap_or_else(|it| ending.log_failure(it));
    }
}

impl Handler for Http {
    async fn handle(&self, delivery: Delivery) -> Result<(), Failure> {
        let payload = payload(&delivery, self.headers_for(slice::from_ref(&delivery)));
        answer::by_status(self.transport.deliver(&delivery, &payload).await?).await
    }

    async fn handle_batch(&self, batch: Vec<Delivery>) -> Result<Outcomes, Failure> {
        let response =
            self.transport.deliver(&batch[0], &payload(&batch, self.headers_for(&batch))).await?;
        let limit = self.config.borrow().handler.timeout;
        answer::of_batch(response, &batch, limit).await
    }

    async fn ready(&self) -> Result<(), Failure> {
        self.transport.ready().await
    }

    async fn granted(&self, shard: u32, epoch: u64) -> Result<(), Failure> {
        self.tell(ShardEvent::granted(shard, epoch)).await
    }

    async fn released(&self, shard: u32, epoch: u64) {
        self.end(ShardEvent::released(shard, epoch)).await;
    }

    async fn lost(&self, shard: u32, epoch: u64) {
        self.end(ShardEvent::lost(shard, epoch)).await;
    }
}

fn payload(value: &impl Serialize, headers: HeaderMap) -> Payload {
    Payload { json: serde_json::to_vec(value).expect("it is plain data").into(), headers }
}
