//! Takes a message's key from its body, and places the key on a shard.

mod compression;
mod json;
mod msgpack;
mod path;
mod protobuf;
mod rule;
mod selector;
mod shard;
#[cfg(test)]
mod tests;

use std::borrow::Cow;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

pub use self::compression::Compression;
pub use self::path::KeyPath;
pub use self::rule::{Encoding, Rule, TopicRules};
pub use self::selector::Selector;
pub use self::shard::{Shard, shard_of};

/// Why a body has no key.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum NoKey {
    #[error("the body is not one JSON object")]
    NotAnObject,
    #[error("the body is not one MessagePack value")]
    NotMessagePack,
    #[error("the body is not a protobuf message")]
    NotProtobuf,
    #[error("the body is not valid {0}")]
    NotCompressed(Compression),
    #[error("the body expands to more than {} MiB", compression::MAX_EXPANDED_MIB)]
    ExpandsTooFar,
    #[error("the key of a compressed body has more than {} bytes", rule::MAX_EXPANDED_KEY)]
    TooLong,
    #[error("its topic is not known, and no topic's rule finds a key in it")]
    NoRuleFits,
    #[error(
        "its topic is not known, and the topics' rules find different keys in it; see `redrive --topic`"
    )]
    Ambiguous,
    #[error("the body has no key field")]
    Missing,
    #[error("the key field is neither a valid string nor a number")]
    Unusable,
    #[error("the key function found no key")]
    NotFound,
    #[error("the key function skips it")]
    Skipped,
}

/// What a program's own key function makes of a body.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Keyed {
    /// Route it by this key.
    By(String),
    /// Finish it without routing it.
    Skip,
    /// It has no key, so `source.on_missing_key` applies.
    Missing,
}

pub type KeyFunction = Arc<dyn Fn(&[u8]) -> Keyed + Send + Sync>;

/// Where keys come from.
#[derive(Clone)]
pub enum Keys {
    Rules(Arc<TopicRules>),
    Function(KeyFunction),
}

impl Keys {
    /// `topic` is the source topic, if that is known. The bytes that it had to expand are added to `work`.
    pub fn extract<'a>(
        &self,
        topic: Option<&str>,
        body: &'a [u8],
        work: &mut usize,
    ) -> Result<Cow<'a, str>, NoKey> {
        match self {
            Self::Rules(rules) => rules.extract_counting(topic, body, work),
            Self::Function(function) => match catch_unwind(AssertUnwindSafe(|| function(body))) {
                Ok(Keyed::By(key)) => Ok(Cow::Owned(key)),
                Ok(Keyed::Skip) => Err(NoKey::Skipped),
                Ok(Keyed::Missing) | Err(_) => Err(NoKey::NotFound),
            },
        }
    }
}

/// For a field that may hold text or, like a UUID, any bytes.
fn key_of_bytes(bytes: &[u8]) -> Cow<'_, str> {
    str::from_utf8(bytes).map_or_else(|_| hex::encode(bytes).into(), Cow::from)
}
