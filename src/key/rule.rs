//! How the bodies of a topic are read, and where their key is.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::fmt;

use serde::{Deserialize, Serialize};

use super::{Compression, KeyPath, NoKey, Selector, json, msgpack, protobuf};

/// The windows count a body's bytes as published, so a small one must not give a huge key.
pub const MAX_EXPANDED_KEY: usize = 4096;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Encoding {
    #[default]
    Json,
    Msgpack,
    Protobuf,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Rule {
    pub key: Selector,
    pub encoding: Encoding,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub compression: Option<Compression>,
}

impl Rule {
    pub fn of_json(key: Selector) -> Self {
        Self { key, ..Self::default() }
    }

    pub fn extract<'a>(&self, body: &'a [u8]) -> Result<Cow<'a, str>, NoKey> {
        let Some(compression) = self.compression else { return self.extract_expanded(body) };
        match self.extract_expanded(&compression.expand(body)?)? {
            key if key.len() > MAX_EXPANDED_KEY => Err(NoKey::TooLong),
            key => Ok(key.into_owned().into()),
        }
    }

    fn extract_expanded<'a>(&self, body: &'a [u8]) -> Result<Cow<'a, str>, NoKey> {
        self.key.select(|path| match self.encoding {
            Encoding::Json => json::find(path, body),
            Encoding::Msgpack => msgpack::find(path, body),
            Encoding::Protobuf => protobuf::find(path, body),
        })
    }

    /// One that no body of this encoding can have.
    pub fn impossible_path(&self) -> Option<&KeyPath> {
        let is_field = |number: u64| protobuf::FIELD_NUMBERS.contains(&number);
        let is_numbered =
            |it: &KeyPath| it.segments().iter().all(|it| it.number.is_some_and(is_field));
        self.key.paths().iter().find(|it| self.encoding == Encoding::Protobuf && !is_numbered(it))
    }
}

impl fmt::Display for Rule {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} in ", self.key)?;
        self.encoding.serialize(&mut *f)?;
        self.compression.iter().try_for_each(|it| write!(f, " with {it}"))
    }
}

/// The rule of every source topic.
#[derive(Debug)]
pub struct TopicRules {
    usual: Rule,
    own: BTreeMap<String, Rule>,
    /// Each that some topic has, once.
    in_use: Vec<Rule>,
}

impl TopicRules {
    /// Those of `topics` that have no rule in `own` are JSON with this `key`.
    pub fn new(key: &Selector, own: &BTreeMap<String, Rule>, topics: &[String]) -> Self {
        let usual = Rule::of_json(key.clone());
        let mut in_use = Vec::new();
        for rule in topics.iter().map(|topic| own.get(topic).unwrap_or(&usual)) {
            in_use.extend((!in_use.contains(rule)).then(|| rule.clone()));
        }
        Self { usual, own: own.clone(), in_use }
    }

    pub fn has_own(&self, topic: &str) -> bool {
        self.own.contains_key(topic)
    }

    pub fn of(&self, topic: &str) -> &Rule {
        self.own.get(topic).unwrap_or(&self.usual)
    }

    /// A message from the time of plain shards has no `topic`. It has a key if all the rules that
    /// find one agree.
    pub fn extract<'a>(&self, topic: Option<&str>, body: &'a [u8]) -> Result<Cow<'a, str>, NoKey> {
        match topic {
            _ if self.own.is_empty() => self.usual.extract(body),
            Some(topic) => self.of(topic).extract(body),
            None => {
                let outcomes = Vec::from_iter(self.in_use.iter().map(|rule| rule.extract(body)));
                let mut keys = outcomes.iter().flatten();
                match (keys.next(), &outcomes[..]) {
                    (Some(key), _) if keys.all(|other| other == key) => Ok(key.clone()),
                    (Some(_), _) => Err(NoKey::Ambiguous),
                    (None, [only]) => only.clone(),
                    (None, _) => Err(NoKey::NoRuleFits),
                }
            }
        }
    }
}
