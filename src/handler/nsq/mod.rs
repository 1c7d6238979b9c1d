//! Speaks nsqd's protocol, so that an existing consumer changes only the address that it dials.

mod connection;
mod consumer_pool;
pub mod protocol;

use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::net::TcpListener;
use tokio::sync::oneshot;
use tokio::task::JoinSet;

use self::consumer_pool::ConsumerPool;
use super::{Delivery, Failure, Handler, HandlerContext};
use crate::config::Live;

const PAUSE_AFTER_FAILED_ACCEPT: Duration = Duration::from_millis(100);

pub struct Nsq {
    server: Arc<Server>,
}

struct Server {
    topic: String,
    /// Gives `handler.timeout`, which applies to a consumer that sets no `msg_timeout`.
    config: Live,
    pool: Mutex<ConsumerPool>,
}

impl Nsq {
    pub fn start(listener: TcpListener, topic: &str, context: &HandlerContext) -> Self {
        let server = Arc::new(Server {
            topic: topic.to_owned(),
            config: context.config.clone(),
            pool: Mutex::default(),
        });
        let accepting = accept(listener, Arc::clone(&server));
        context.tasks.spawn(context.stop.clone().run_until_cancelled_owned(accepting));
        Self { server }
    }
}

async fn accept(listener: TcpListener, server: Arc<Server>) {
    let mut connections = JoinSet::new();
    loop {
        match listener.accept().await {
            Ok((stream, address)) => {
                _ = connections.spawn(connection::serve(stream, address, Arc::clone(&server)))
            }
            Err(error) => {
                tracing::warn!("nsq handler: cannot accept a consumer: {error}");
                tokio::time::sleep(PAUSE_AFTER_FAILED_ACCEPT).await;
            }
        }
        while connections.try_join_next().is_some() {}
    }
}

impl Handler for Nsq {
    async fn handle(&self, delivery: Delivery) -> Result<(), Failure> {
        let (reply, answer) = oneshot::channel();
        self.server.pool.lock().offer(delivery, reply);
        answer.await.unwrap_or_else(|_| Err(Failure::unavailable("the consumer has disconnected")))
    }

    async fn ready(&self) -> Result<(), Failure> {
        let has_taker = self.server.pool.lock().has_taker();
        has_taker
            .then_some(())
            .ok_or_else(|| Failure::unavailable("no consumer is subscribed with RDY above 0"))
    }
}
