//! Takes a message's key from its body, and places the key on a shard.

mod non_finite;
mod path;
mod shard;

use std::borrow::Cow;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

pub use self::path::KeyPath;
pub use self::shard::{Shard, shard_of};

/// Why a body has no key.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum NoKey {
    #[error("the body is not one JSON object")]
    NotAnObject,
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
    Path(KeyPath),
    Function(KeyFunction),
}

impl Keys {
    pub fn extract<'a>(&self, body: &'a [u8]) -> Result<Cow<'a, str>, NoKey> {
        match self {
            Self::Path(path) => path.extract(body),
            Self::Function(function) => match catch_unwind(AssertUnwindSafe(|| function(body))) {
                Ok(Keyed::By(key)) => Ok(Cow::Owned(key)),
                Ok(Keyed::Skip) => Err(NoKey::Skipped),
                Ok(Keyed::Missing) | Err(_) => Err(NoKey::NotFound),
            },
        }
    }
}
