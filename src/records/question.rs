//! A command's question to one member about waiting keys. It holds the answer too, and ends with
//! the command.

use std::fmt;

use serde::{Deserialize, Serialize};

use super::Incarnation;
use crate::key::Shard;

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Question {
    pub to: Incarnation,
    pub ask: Ask,
    pub answer: Option<KeysAnswer>,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(tag = "about", rename_all = "snake_case")]
pub enum Ask {
    /// The member's stuck and parked keys, in the order of shard and key.
    Keys {
        after: Option<(Shard, String)>,
    },
    Key {
        shard: Shard,
        key: String,
        action: KeyAction,
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum KeyAction {
    /// With up to this many of its messages.
    Show(usize),
    Retry,
    Drop,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(default)]
pub struct KeysAnswer {
    pub keys: Vec<WaitingKey>,
    /// Whether there are more than fit in one answer.
    pub has_more: bool,
    pub messages: Vec<WaitingMessage>,
    /// Whether the member has let go of the shard, and so cannot say.
    pub has_moved: bool,
}

/// A key that has messages at its shard's owner. `keys list --json` prints this.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct WaitingKey {
    pub key: String,
    pub shard: Shard,
    pub state: KeyState,
    pub parked: bool,
    pub messages: u64,
    /// Whether there may be more, since the owner is still reading the last one's shelves.
    pub counting: bool,
    /// How long it has waited at this owner.
    pub seconds: u64,
    /// When its oldest message reached the shard topic.
    pub oldest_ms: Option<u64>,
    pub error: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum KeyState {
    /// Its oldest message is being retried.
    Failing,
    /// It has used its attempts, and waits for `keys retry`.
    Exhausted,
    /// Its call has had no answer for 5 s.
    Unanswered,
    Dropping,
    /// Its shard is.
    Paused,
    /// Its messages are being handled. Also any state that only a later release knows.
    #[serde(other)]
    Flowing,
}

impl KeyState {
    pub fn is_stuck(self) -> bool {
        matches!(self, Self::Failing | Self::Exhausted | Self::Unanswered)
    }

    pub fn explanation(self) -> &'static str {
        match self {
            Self::Failing => "its oldest message is being retried",
            Self::Exhausted => "it has used its attempts, and waits for `keys retry`",
            Self::Unanswered => "no answer yet",
            Self::Dropping => "its messages are being dead-lettered",
            Self::Paused => "its shard is paused",
            Self::Flowing => "the handler is working through them",
        }
    }
}

/// As it is in JSON.
impl fmt::Display for KeyState {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct WaitingMessage {
    pub id: String,
    /// When it reached the shard topic, in Unix nanoseconds.
    pub timestamp: i64,
    /// Of the whole body, which is cut short below if it is large.
    pub bytes: usize,
    #[serde(flatten)]
    pub body: ShownBody,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ShownBody {
    Body(String),
    /// For one that is not UTF-8.
    BodyBase64(String),
}
