//! What router and worker alike make of a body: a key, or a reason to set the message aside.

use std::borrow::Cow;

use crate::config::OnMissingKey;
use crate::key::{Keys, NoKey};

#[derive(Clone)]
pub struct KeyRule {
    pub keys: Keys,
    pub on_missing_key: OnMissingKey,
}

pub enum Keying<'a> {
    Key(Cow<'a, str>),
    /// It is finished, and goes nowhere.
    Skip,
    DeadLetter(NoKey),
}

impl KeyRule {
    pub fn apply<'a>(&self, body: &'a [u8]) -> Keying<'a> {
        match (self.keys.extract(body), self.on_missing_key) {
            (Ok(key), _) => Keying::Key(key),
            (Err(NoKey::Skipped), _) | (Err(_), OnMissingKey::Skip) => Keying::Skip,
            (Err(why), OnMissingKey::DeadLetter) => Keying::DeadLetter(why),
        }
    }
}
