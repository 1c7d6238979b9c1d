//! An NSQ client that ties each acknowledgement to its publish, and can drain and recover order.

mod budget;
pub mod codec;
mod connection;
mod http;
mod publisher;
mod subscription;
#[cfg(test)]
mod transcripts;

use std::time::Duration;

use self::budget::{Budget, Load};
pub use self::codec::{Message, MessageId};
pub use self::http::{ChannelStats, Http, HttpError, TopicStats};
pub use self::publisher::{Body, Publisher, Receipt};
pub use self::subscription::Subscription;
use crate::clock::Fence;
use crate::config::{Config, Nsqd};
use crate::telemetry::Telemetry;

/// What all of one member's publishers and subscriptions share.
#[derive(Clone)]
pub struct Client {
    /// Shown by nsqadmin.
    pub name: String,
    pub http: Http,
    pub msg_timeout: Duration,
    budget: Budget,
    /// Nothing is published once this has lapsed.
    pub fence: Fence,
    pub telemetry: Telemetry,
}

impl Client {
    pub fn new(
        config: &Config,
        name: &str,
        http: Http,
        fence: Fence,
        telemetry: Telemetry,
    ) -> Self {
        let budget = Budget::new(
            Load { messages: config.window.messages.get(), bytes: config.window.bytes },
            Load { messages: config.recovery.messages.get(), bytes: config.recovery.bytes },
        );
        Self {
            name: name.to_owned(),
            http,
            msg_timeout: config.msg_timeout(),
            budget,
            fence,
            telemetry,
        }
    }

    /// For a command, which holds no lease and serves no metrics.
    pub fn for_command(config: &Config) -> Self {
        Self::new(
            config,
            "nsqshard-command",
            Http::new(&config.nsq),
            Fence::unlimited(),
            Telemetry::default(),
        )
    }

    fn count_reconnect(&self) {
        self.telemetry.metrics.reconnects.with_label_values(&["nsqd"]).inc();
    }
}

/// One channel of one topic on one nsqd.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Channel {
    pub nsqd: Nsqd,
    pub topic: String,
    pub name: String,
}

#[derive(Debug, thiserror::Error)]
enum Error {
    #[error(transparent)]
    Io(#[from] std::io::Error),
    #[error(transparent)]
    Http(#[from] HttpError),
    #[error("{0}; is that nsqd's TCP port?")]
    Frame(#[from] codec::BadFrame),
    #[error("the connection was closed")]
    Closed,
    #[error("no answer in time")]
    Silent,
    #[error("nsqd answered {0:?}")]
    Refused(String),
    #[error("nsqd requires AUTH, which is not supported")]
    AuthRequired,
}

impl Error {
    fn refused(answer: &[u8]) -> Self {
        Self::Refused(String::from_utf8_lossy(answer).into_owned())
    }
}
