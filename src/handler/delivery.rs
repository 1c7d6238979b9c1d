//! One message as a handler receives it.

use std::sync::Arc;

use base64::prelude::{BASE64_STANDARD, Engine};
use serde::ser::{Serialize, SerializeStruct, Serializer};

use super::Run;
use crate::key::Shard;
use crate::nsq::{Message, MessageId};
use crate::records::Epoch;
use crate::records::pack::{Origin, Source};
use crate::sys::fence::Fence;

/// One attempt at one message. It serializes to the JSON that the built-in handlers send.
#[derive(Clone, Debug)]
pub struct Delivery {
    pub(crate) shard: Shard,
    pub(crate) epoch: Epoch,
    pub(crate) key: Arc<str>,
    pub(crate) attempts: u32,
    pub(crate) message: Message,
    /// Whether its ID was made from that of a pack.
    pub(crate) is_from_pack: bool,
    pub(crate) run: Option<Run>,
    pub(crate) fence: Fence,
}

impl Delivery {
    /// A delivery for testing a handler: the first attempt, on shard 0 in epoch 1, with an ID and a
    /// timestamp of 0. The `with_` methods change those.
    ///
    /// ```
    /// use nsqshard::{Delivery, Failure, Handler};
    ///
    /// # #[tokio::main] async fn main() {
    /// let handler = async |delivery: Delivery| {
    ///     serde_json::from_slice::<u32>(delivery.body()).map(drop).map_err(Failure::reject)
    /// };
    /// assert!(handler.handle(Delivery::new("alice", "5")).await.is_ok());
    /// assert!(handler.handle(Delivery::new("alice", "five")).await.unwrap_err().is_reject());
    /// # }
    /// ```
    pub fn new(key: impl Into<String>, body: impl Into<Vec<u8>>) -> Self {
        Self {
            shard: Shard(0),
            epoch: Epoch(1),
            key: key.into().into(),
            attempts: 1,
            message: Message::new(MessageId::NONE, 0, body.into()),
            is_from_pack: false,
            run: None,
            fence: Fence::unlimited(),
        }
    }

    /// Sets [`Self::shard`].
    #[must_use]
    pub fn with_shard(self, shard: u32) -> Self {
        Self { shard: Shard(shard), ..self }
    }

    /// Sets [`Self::epoch`].
    #[must_use]
    pub fn with_epoch(self, epoch: u64) -> Self {
        Self { epoch: Epoch(epoch), ..self }
    }

    /// Sets [`Self::attempts`].
    #[must_use]
    pub fn with_attempts(self, attempts: u32) -> Self {
        Self { attempts, ..self }
    }

    /// Sets [`Self::id`] to this number as nsqd writes it, in 16 hex digits.
    #[must_use]
    pub fn with_id(mut self, id: u64) -> Self {
        self.message.id = MessageId::from_number(id);
        self
    }

    /// Sets [`Self::timestamp`].
    #[must_use]
    pub fn with_timestamp(mut self, timestamp: i64) -> Self {
        self.message.timestamp = timestamp;
        self
    }

    /// Sets [`Self::topic`] and [`Self::published`], and a [`Self::source_id`] that ends in `id`.
    #[must_use]
    pub fn with_source(mut self, topic: impl Into<String>, id: u64, published: i64) -> Self {
        let origin = Origin { nsqd: "localhost:4150".to_owned(), topic: topic.into() }.into();
        let id = MessageId::from_number(id).digits();
        self.message.source = Some(Arc::new(Source::new(&origin, id, published)));
        self
    }

    /// The shard's index.
    pub fn shard(&self) -> u32 {
        self.shard.0
    }

    /// Rises with each grant of the shard, so that a store can reject a former owner.
    pub fn epoch(&self) -> u64 {
        self.epoch.0
    }

    /// The key that the message was routed by.
    pub fn key(&self) -> &str {
        &self.key
    }

    /// 1, plus the attempts that have failed under this owner.
    pub fn attempts(&self) -> u32 {
        self.attempts
    }

    /// Sixteen hex digits. IDs repeat across shards, so only shard and ID together name a message.
    pub fn id(&self) -> String {
        self.message.id.to_string()
    }

    /// When the shard topic received it, in Unix nanoseconds.
    pub fn timestamp(&self) -> i64 {
        self.message.timestamp
    }

    /// The source topic that it was published to. This and the next two need packed shards, and
    /// are unknown for a message that was parked or dead-lettered while the shards were plain.
    pub fn topic(&self) -> Option<&str> {
        self.message.topic()
    }

    /// When the source topic received it, in Unix nanoseconds.
    pub fn published(&self) -> Option<i64> {
        self.message.source.as_ref().map(|it| it.published)
    }

    /// Names the message that was published. It is the same on a duplicate, and after a redrive.
    pub fn source_id(&self) -> Option<String> {
        self.message.source.as_deref().map(Source::name)
    }

    /// The body, byte for byte as it was published.
    pub fn body(&self) -> &[u8] {
        &self.message.body
    }

    /// Whether the caller still waits for `reply`, and the member still trusts its lease. A handler
    /// that queues deliveries checks this just before it sends one.
    pub(super) fn is_wanted(&self, reply: &super::Reply) -> bool {
        !reply.is_closed() && self.fence.holds()
    }
}

pub(super) fn write_line(out: &mut Vec<u8>, value: &impl Serialize) {
    serde_json::to_writer(&mut *out, value).expect("it is plain data");
    out.push(b'\n');
}

impl Serialize for Delivery {
    fn serialize<S: Serializer>(&self, out: S) -> Result<S::Ok, S::Error> {
        let count = if self.message.source.is_some() { 10 } else { 7 };
        let mut fields = out.serialize_struct("Delivery", count)?;
        fields.serialize_field("shard", &self.shard)?;
        fields.serialize_field("epoch", &self.epoch)?;
        fields.serialize_field("key", self.key())?;
        fields.serialize_field("attempts", &self.attempts)?;
        fields.serialize_field("id", &format_args!("{}", self.message.id))?;
        fields.serialize_field("timestamp", &self.timestamp())?;
        if let Some(source) = &self.message.source {
            fields.serialize_field("topic", &source.origin.topic)?;
            fields.serialize_field("published", &source.published)?;
            fields.serialize_field("source_id", &source.name())?;
        }
        match str::from_utf8(self.body()) {
            Ok(text) => fields.serialize_field("body", text)?,
            Err(_) => {
                fields.serialize_field("body_base64", &BASE64_STANDARD.encode(self.body()))?
            }
        }
        fields.end()
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_delivery_made_for_a_test_has_what_it_was_given() {
        let plain = Delivery::new("k", "text");
        assert_eq!(
            json!(plain),
            json!({"shard": 0, "epoch": 1, "key": "k", "attempts": 1, "id": "0000000000000000",
                   "timestamp": 0, "body": "text"})
        );
        let changed = plain.with_shard(3).with_epoch(7).with_attempts(2);
        assert_eq!(
            json!(changed.with_id(0xab).with_timestamp(9).with_source("t", 0xcd, 8)),
            json!({"shard": 3, "epoch": 7, "key": "k", "attempts": 2, "id": "00000000000000ab",
                   "timestamp": 9, "topic": "t", "published": 8,
                   "source_id": "localhost:4150/t/00000000000000cd", "body": "text"})
        );
    }
}
