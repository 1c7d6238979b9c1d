//! A dead letter as it is shown.

use std::sync::Arc;

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::json;

use super::reason_kind::ReasonKind;
use crate::config::Nsqd;
use crate::key::TopicRules;
use crate::nsq::{Body, Message};
use crate::records::Note;
use crate::records::pack::{self, BadPack};

pub struct ListedLetter {
    pub nsqd: Nsqd,
    pub message: Message,
    pub key: Option<String>,
    pub why: Option<String>,
    pub reason_kind: ReasonKind,
}

impl Body for ListedLetter {}

impl AsRef<[u8]> for ListedLetter {
    fn as_ref(&self) -> &[u8] {
        &self.message.body
    }
}

impl ListedLetter {
    /// What its note does not say is taken from the body.
    pub(super) fn new(
        nsqd: &Nsqd,
        mut message: Message,
        mut note: Option<Note>,
        rules: &TopicRules,
    ) -> Self {
        message.source = note.as_mut().and_then(|it| it.source.take()?.read()).map(Arc::new);
        let noted_kind = note.as_ref().map(ReasonKind::of);
        let (key, why) = note.map_or((None, None), |note| (note.key, Some(note.why)));
        let key =
            key.map_or_else(|| rules.extract(message.topic(), &message.body).map(String::from), Ok);
        let why = why.or(key.as_ref().err().map(ToString::to_string));
        let reason_kind = noted_kind.unwrap_or(if key.is_err() {
            ReasonKind::NO_KEY
        } else {
            ReasonKind::UNKNOWN
        });
        Self { nsqd: nsqd.clone(), message, key: key.ok(), why, reason_kind }
    }

    /// A router would find no key in it, and might skip all the messages that it holds.
    pub fn is_bad_pack(&self) -> bool {
        self.key.is_none()
            && pack::unpack_numbered(&self.message.body).is_err_and(|it| it != BadPack::NotAPack)
    }

    pub fn as_json(&self) -> serde_json::Value {
        let Self { nsqd, message: Message { id, timestamp, body, source }, key, why, reason_kind } =
            self;
        let (field, body) = match str::from_utf8(body) {
            Ok(text) => ("body", text.to_owned()),
            Err(_) => ("body_base64", BASE64_STANDARD.encode(body)),
        };
        let mut letter = json!({
            "nsqd": nsqd.to_string(), "id": id.to_string(), "timestamp": timestamp,
            "key": key, "why": why, "reason_kind": reason_kind, field: body,
        });
        if let Some(source) = source {
            letter["topic"] = json!(source.origin.topic);
            letter["published"] = json!(source.published);
            letter["source_id"] = json!(source.name());
        }
        letter
    }
}
