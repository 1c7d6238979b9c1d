//! An NSQ client that ties each acknowledgement to its publish, and can drain and recover order.

mod budget;
pub mod clocks;
pub mod codec;
mod connection;
pub mod http;
mod idle;
pub mod publisher;
pub mod scan;
pub mod shelf;
pub mod stats;
pub mod subscription;
#[cfg(test)]
mod transcripts;

use std::sync::Arc;
use std::time::Duration;

pub use self::budget::{Budget, Flow, Load};
pub use self::codec::{Message, MessageId};
pub use self::connection::ServerLimits;
pub use self::http::{Http, HttpError};
pub use self::idle::IdleConnection;
pub use self::publisher::{Body, Packing, Publisher, Receipt};
pub use self::stats::{ChannelStats, ClientStats, Info, Stats, TopicStats};
pub use self::subscription::{Packs, Subscription, parking};
use crate::config::{Address, Config, Nsqd};
use crate::records::pack::Origin;
use crate::sys::fence::Fence;
use crate::sys::secret::Secret;
use crate::sys::tls;
use crate::telemetry::Telemetry;

/// What all of one member's publishers and subscriptions share.
#[derive(Clone)]
pub struct Client {
    /// Shown by nsqadmin.
    pub name: String,
    pub http: Http,
    pub msg_timeout: Duration,
    pub budget: Budget,
    /// Whether a subscription may let `SUB` create its topic. If not, it waits for the topic.
    pub creates_topics: bool,
    lookupds: Arc<[Address]>,
    tls: Option<tls::Files>,
    auth_secret: Option<Secret>,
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
            creates_topics: true,
            lookupds: config.nsq.lookupd.as_slice().into(),
            tls: config.nsq.tls.as_ref().map(|paths| tls::Files::new("nsq", Some(paths))),
            auth_secret: config.nsq.auth_secret.clone(),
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

    /// Tells one consumer's connections from all others in `/stats`.
    fn new_client_id(&self) -> String {
        format!("{}/{:08x}", self.name, fastrand::u32(..))
    }
}

/// One channel of one topic on one nsqd.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Channel {
    pub nsqd: Nsqd,
    pub topic: String,
    pub name: String,
}

impl Channel {
    pub fn origin(&self) -> Origin {
        Origin { nsqd: self.nsqd.tcp.to_string(), topic: self.topic.clone() }
    }
}

#[derive(Debug, thiserror::Error)]
enum Error {
    #[error("{}", tls::root_cause(.0))]
    Io(#[from] std::io::Error),
    #[error(transparent)]
    Http(#[from] HttpError),
    #[error("{0}; is that nsqd's TCP port?")]
    Frame(#[from] codec::BadFrame),
    #[error("the connection was closed")]
    Closed,
    #[error("no answer in time")]
    Silent,
    #[error("it does not have the topic")]
    NoTopic,
    #[error("nsqd answered {0:?}")]
    Refused(String),
    #[error("nsqd answered {0:?}; check nsq.auth_secret, and what the auth server grants it")]
    Unauthorized(String),
    #[error("nsqd requires AUTH; set nsq.auth_secret")]
    AuthRequired,
    #[error("nsq.auth_secret: {0:#}")]
    Secret(anyhow::Error),
    #[error("nsq.tls is set, but nsqd offers no TLS; start it with --tls-cert and --tls-key")]
    NoTls,
    #[error("this member's lease has ended")]
    Fenced,
}

impl Error {
    /// Unlike `E_AUTH_FAILED`, which is the auth server not answering, this will not pass.
    fn is_unauthorized(&self) -> bool {
        matches!(self, Self::Unauthorized(answer) if answer.starts_with("E_UNAUTHORIZED"))
    }

    fn refused(answer: &[u8]) -> Self {
        let answer = String::from_utf8_lossy(answer).into_owned();
        match answer.split(' ').next() {
            Some("E_AUTH_FAILED" | "E_UNAUTHORIZED") => Self::Unauthorized(answer),
            _ => Self::Refused(answer),
        }
    }
}
