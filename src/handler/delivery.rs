//! One message as a handler receives it.

use std::sync::Arc;

use base64::prelude::{BASE64_STANDARD, Engine};
use serde::ser::{Serialize, SerializeStruct, Serializer};

use crate::key::Shard;
use crate::nsq::Message;
use crate::records::Epoch;
use crate::sys::fence::Fence;

/// One attempt at one message. It serializes to the JSON that the built-in handlers send.
#[derive(Clone, Debug)]
pub struct Delivery {
    pub(crate) shard: Shard,
    pub(crate) epoch: Epoch,
    pub(crate) key: Arc<str>,
    pub(crate) attempts: u32,
    pub(crate) message: Message,
    pub(crate) fence: Fence,
}

impl Delivery {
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

    /// nsqd's ID. IDs repeat across topics, so only shard and ID together name a message.
    pub fn id(&self) -> String {
        self.message.id.to_string()
    }

    /// When the shard topic received it, in Unix nanoseconds.
    pub fn timestamp(&self) -> i64 {
        self.message.timestamp
    }

    /// The body, byte for byte as it was published.
    pub fn body(&self) -> &[u8] {
        &self.message.body
    }

    /// A handler with a queue of its own asks this just before it sends.
    pub(super) fn is_wanted(&self, reply: &super::Reply) -> bool {
        !reply.is_closed() && self.fence.holds()
    }

    pub(crate) fn write_line(&self, out: &mut Vec<u8>) {
        serde_json::to_writer(&mut *out, self).expect("a delivery is plain data");
        out.push(b'\n');
    }
}

impl Serialize for Delivery {
    fn serialize<S: Serializer>(&self, out: S) -> Result<S::Ok, S::Error> {
        let mut fields = out.serialize_struct("Delivery", 7)?;
        fields.serialize_field("shard", &self.shard)?;
        fields.serialize_field("epoch", &self.epoch)?;
        fields.serialize_field("key", self.key())?;
        fields.serialize_field("attempts", &self.attempts)?;
        fields.serialize_field("id", &format_args!("{}", self.message.id))?;
        fields.serialize_field("timestamp", &self.timestamp())?;
        match str::from_utf8(self.body()) {
            Ok(text) => fields.serialize_field("body", text)?,
            Err(_) => {
                fields.serialize_field("body_base64", &BASE64_STANDARD.encode(self.body()))?
            }
        }
        fields.end()
    }
}
