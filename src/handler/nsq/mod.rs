//! Speaks nsqd's protocol, so that an existing consumer changes only the address that it dials.

mod connection;
mod consumer_pool;
pub mod protocol;
mod run;
mod wire_id;

use std::collections::VecDeque;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use rustix::process::{Resource, getrlimit};
use tokio::net::TcpListener;
use tokio::sync::oneshot;
use tokio::task::{AbortHandle, JoinSet};

use self::consumer_pool::ConsumerPool;
pub use self::run::Run;
use super::{AnyHandler, Delivery, Failure, Handler, HandlerContext};
use crate::config::Live;
use crate::sys::tasks;

const PAUSE_AFTER_FAILED_ACCEPT: Duration = Duration::from_millis(100);
const MAX_CONSUMERS: u64 = 4096;

pub struct Nsq {
    server: Arc<Server>,
}

struct Server {
    topic: String,
    /// Gives `handler.channel`, and `handler.timeout` for a consumer that sets no `msg_timeout`.
    config: Live,
    /// Leaves most of the process's open files to the rest of the member.
    max_consumers: usize,
    pool: Mutex<ConsumerPool>,
}

impl Nsq {
    pub fn start(listener: TcpListener, topic: &str, context: &HandlerContext) -> AnyHandler {
        let open_files = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
        let server = Arc::new(Server {
            topic: topic.to_owned(),
            config: context.config.clone(),
            max_consumers: MAX_CONSUMERS.min(open_files / 4) as usize,
            pool: Mutex::default(),
        });
        let accepting = tasks::supervised(accept(listener, Arc::clone(&server)));
        context.tasks.spawn(context.stop.clone().run_until_cancelled_owned(accepting));
        let queued = Arc::clone(&server.pool.lock().queued);
        AnyHandler::new(Self { server }, None).taking_runs(queued)
    }
}

/// Of too many connections that have not subscribed, the oldest is closed. So silent ones can
/// neither use up the open files nor keep a consumer out.
async fn accept(listener: TcpListener, server: Arc<Server>) {
    let mut connections = JoinSet::new();
    let mut newcomers = VecDeque::<(SocketAddr, AbortHandle)>::new();
    loop {
        match listener.accept().await {
            Ok((stream, address)) => {
                newcomers.retain(|(who, task)| {
                    !task.is_finished() && server.pool.lock().consumer(*who).is_none()
                });
                if newcomers.len() >= server.max_consumers / 4
                    && let Some((_, oldest)) = newcomers.pop_front()
                {
                    oldest.abort();
                    while !oldest.is_finished() {
                        connections.join_next().await;
                    }
                }
                let serving = connection::serve(stream, address, Arc::clone(&server));
                newcomers.push_back((address, connections.spawn(tasks::supervised(serving))));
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
