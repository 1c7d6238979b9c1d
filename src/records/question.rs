//! A command's question to one member about waiting keys. It holds the answer too, and ends with
//! the command.

use std::fmt;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use serde::{Deserialize, Serialize};

use super::Incarnation;
use crate::key::Shard;

/// A key, an error or a body is cut to this many bytes, so that etcd takes any answer.
pub const MAX_TEXT: usize = 32 << 10;
/// How many of a key's messages can be asked for.
pub const MAX_SHOWN: usize = 1000;
/// An answer takes no further item once its JSON is this large.
const ANSWER_SIZE: usize = 256 << 10;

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
    Keys { after: Option<(Shard, String)> },
    Key {
        shard: Shard,
        key: String,
        action: KeyAction,
        /// Nothing is done unless this is still the key's oldest message.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        message: Option<String>,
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

impl KeysAnswer {
    /// With as many of these as fit.
    pub fn of(
        keys: impl IntoIterator<Item = WaitingKey>,
        messages: impl IntoIterator<Item = WaitingMessage>,
    ) -> Self {
        fn fitting<T: Serialize>(items: &mut impl Iterator<Item = T>) -> Vec<T> {
            let (mut taken, mut size) = (Vec::new(), 0);
            while size < ANSWER_SIZE
                && let Some(item) = items.next()
            {
                size += serde_json::to_vec(&item).expect("records are plain data").len();
                taken.push(item);
            }
            taken
        }
        let mut all_keys = keys.into_iter();
        let (keys, messages) = (fitting(&mut all_keys), fitting(&mut messages.into_iter()));
        Self { keys, has_more: all_keys.next().is_some(), messages, has_moved: false }
    }
}

/// A key that has messages at its shard's owner. `keys list --json` prints this.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct WaitingKey {
    pub key: String,
    pub shard: Shard,
    pub state: KeyState,
    pub parked: bool,
    pub messages: u64,
    /// Whether there may be more, since the owner is still reading its predecessor's shelves.
    pub counting: bool,
    /// How long it has waited at this owner.
    pub seconds: u64,
    /// When its oldest message reached the shard topic.
    pub oldest_ms: Option<u64>,
    pub error: Option<String>,
    /// The ID of its oldest message, if the owner has that in hand.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub message: Option<String>,
    /// Whether its shard is paused.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub paused: bool,
}

impl WaitingKey {
    pub fn cut_to_fit(mut self) -> Self {
        for text in [&mut self.key].into_iter().chain(&mut self.error) {
            text.truncate(text.floor_char_boundary(MAX_TEXT));
        }
        self
    }

    /// How many messages wait, and why.
    pub fn summary(&self) -> String {
        let at_least = if self.counting { "at least " } else { "" };
        let place = if self.parked { "parked" } else { "held by the owner" };
        let error =
            self.error.as_ref().map(|it| format!("; last error {it:?}")).unwrap_or_default();
        let is_retry_held = self.paused && self.state == KeyState::Failing;
        let state = if is_retry_held { KeyState::Paused } else { self.state };
        format!("{at_least}{} {place}; {}{error}", self.messages, state.explanation())
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum KeyState {
    /// Its oldest message is being retried, or will be when a pause ends.
    Failing,
    /// It has used its attempts, and waits for `keys retry`.
    Exhausted,
    /// Its call has had no answer for 5 s.
    Unanswered,
    /// The handler has asked for it to wait.
    Postponed,
    Dropping,
    /// Nothing but its shard's pause holds it up.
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
            Self::Postponed => "the handler has postponed it",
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

impl WaitingMessage {
    pub fn new(id: String, timestamp: i64, body: &[u8]) -> Self {
        let shown = match str::from_utf8(body) {
            Ok(text) => ShownBody::Body(text[..text.floor_char_boundary(MAX_TEXT)].to_owned()),
            Err(_) => {
                ShownBody::BodyBase64(BASE64_STANDARD.encode(&body[..MAX_TEXT.min(body.len())]))
            }
        };
        Self { id, timestamp, bytes: body.len(), body: shown }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// etcd refuses a request of 1.5 MiB by default.
    #[test]
    fn the_largest_answer_fits_in_etcd() {
        let text = "\u{1}".repeat(1 << 20);
        let key = WaitingKey {
            key: text.clone(),
            shard: Shard(0),
            state: KeyState::Failing,
            parked: true,
            messages: 1,
            counting: false,
            seconds: 0,
            oldest_ms: None,
            error: Some(text.clone()),
            message: None,
            paused: false,
        };
        let messages = vec![WaitingMessage::new(String::new(), 0, text.as_bytes()); 10];
        let answer = KeysAnswer::of(vec![key.cut_to_fit(); 2], messages);
        assert!(answer.has_more && serde_json::to_vec(&answer).unwrap().len() < 1 << 20);
    }
}
