//! What router and worker alike make of a body: a key, or a reason to set the message aside.

use std::borrow::Cow;

use crate::config::OnMissingKey;
use crate::key::{Keys, NoKey};

#[derive(Clone)]
pub struct KeyRule {
    pub keys: Keys,
    pub on_missing_key: OnMissingKey,
}

pub enum KeyOutcome<'a> {
    Key(Cow<'a, str>),
    /// It is finished, and goes nowhere.
    Drop,
    DeadLetter(NoKey),
}

impl KeyRule {
    pub fn apply<'a>(&self, body: &'a [u8]) -> KeyOutcome<'a> {
        match (self.keys.extract(body), self.on_missing_key) {
            (Ok(key), _) => KeyOutcome::Key(key),
            (Err(NoKey::Skipped), _) | (Err(_), OnMissingKey::Skip) => KeyOutcome::Drop,
            (Err(why), OnMissingKey::DeadLetter) => KeyOutcome::DeadLetter(why),
        }
    }
}
