//! What router and worker make of a message: a key, or a reason to set it aside.

use std::borrow::Cow;
use std::sync::Arc;

use crate::config::OnMissingKey;
use crate::key::{Keys, NoKey};
use crate::nsq::Message;
use crate::records::pack::{Origin, Source};

#[derive(Clone)]
pub struct KeyRule {
    pub keys: Keys,
    pub on_missing_key: OnMissingKey,
    /// The source topic of messages that name none, where that is known.
    pub origin: Option<Arc<Origin>>,
}

pub enum KeyOutcome<'a> {
    Key(Cow<'a, str>),
    /// It is finished, and goes nowhere.
    Drop,
    DeadLetter(NoKey),
}

impl KeyRule {
    pub fn new(keys: Keys, on_missing_key: OnMissingKey) -> Self {
        Self { keys, on_missing_key, origin: None }
    }

    /// For the router. A key that the message carries may be of an earlier layout, and is not used.
    /// The bytes that it had to expand are added to `work`.
    pub fn apply<'a>(&self, message: &'a Message, work: &mut usize) -> KeyOutcome<'a> {
        match (self.keys.extract(self.topic_of(message), &message.body, work), self.on_missing_key)
        {
            (Ok(key), _) => KeyOutcome::Key(key),
            (Err(why @ NoKey::Ambiguous), _) => KeyOutcome::DeadLetter(why),
            (Err(NoKey::Skipped), _) | (Err(_), OnMissingKey::Skip) => KeyOutcome::Drop,
            (Err(why), OnMissingKey::DeadLetter) => KeyOutcome::DeadLetter(why),
        }
    }

    /// For the worker, which is spared reading a body whose key has come with it.
    pub fn apply_to_routed<'a>(&self, message: &'a Message) -> KeyOutcome<'a> {
        let carried = message.source.as_ref().and_then(|it| it.key.as_deref());
        carried.map_or_else(|| self.apply(message, &mut 0), |key| KeyOutcome::Key(key.into()))
    }

    /// The source with which the message is routed: it has the key if its topic has a rule of its own.
    pub fn source_with(&self, message: &Message, key: &str) -> Option<Arc<Source>> {
        let has_own = |topic| matches!(&self.keys, Keys::Rules(rules) if rules.has_own(topic));
        let key = self.topic_of(message).is_some_and(has_own).then(|| key.into());
        let source = match message.source.as_deref() {
            Some(source) => source.clone(),
            None => message.as_source(key.as_ref().and(self.origin.as_ref())?),
        };
        Some(Source { key, ..source }.into())
    }

    fn topic_of<'a>(&'a self, message: &'a Message) -> Option<&'a str> {
        message.topic().or(self.origin.as_ref().map(|it| it.topic.as_str()))
    }
}
