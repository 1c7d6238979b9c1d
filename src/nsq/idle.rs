//! An idle connection to one nsqd, which shows whether its TCP port still answers.

use std::future::poll_fn;

use tokio::time::timeout_at;

use super::connection::{Connection, HEARTBEAT, Purpose};
use super::{Client, Error};
use crate::config::Nsqd;

pub struct IdleConnection(Connection);

impl IdleConnection {
    /// Connects as a publisher would, with TLS and `AUTH`.
    pub async fn open(client: &Client, nsqd: &Nsqd) -> Result<Self, String> {
        let opened =
            Connection::open(client, nsqd, &client.name, Purpose::Publish(HEARTBEAT)).await;
        opened.map(|(connection, _)| Self(connection)).map_err(|error| error.to_string())
    }

    /// Answers heartbeats for as long as they come, and returns why they have stopped.
    pub async fn broken(self) -> String {
        let Self(mut connection) = self;
        loop {
            let deadline = connection.read_deadline();
            let read = timeout_at(deadline, poll_fn(|cx| connection.poll_exchange(cx))).await;
            if let Err(error) =
                read.unwrap_or(Err(Error::Silent)).and_then(|()| connection.next_frame())
            {
                return error.to_string();
            }
        }
    }
}
