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
        self.extract_counting(body, &mut 0)
    }

    /// Adds the bytes that it had to expand to `work`.
    fn extract_counting<'a>(
        &self,
        body: &'a [u8],
        work: &mut usize,
    ) -> Result<Cow<'a, str>, NoKey> {
        let Some(compression) = self.compression else { return self.extract_expanded(body) };
        let mut expanded = Vec::new();
        let outcome = compression.expand(body, &mut expanded);
        *work += expanded.len();
        match outcome.and_then(|()| self.extract_expanded(&expanded))? {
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

    /// A path of the key that no body of this encoding can have, such as a name in protobuf.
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

    pub fn extract<'a>(&self, topic: Option<&str>, body: &'a [u8]) -> Result<Cow<'a, str>, NoKey> {
        self.extract_counting(topic, body, &mut 0)
    }

    /// Adds the bytes that it had to expand to `work`.
    pub fn extract_counting<'a>(
        &self,
        topic: Option<&str>,
        body: &'a [u8],
        work: &mut usize,
    ) -> Result<Cow<'a, str>, NoKey> {
        match topic {
            _ if self.own.is_empty() => self.usual.extract(body),
            Some(topic) => self.of(topic).extract_counting(body, work),
            None => self.extract_with_no_topic(body, work),
        }
    }

    /// For a message from the time of plain shards, when every topic had the usual rule. It keeps that
    /// key while some topic does, and else has one if the rules that find one agree.
    fn extract_with_no_topic<'a>(
        &self,
        body: &'a [u8],
        work: &mut usize,
    ) -> Result<Cow<'a, str>, NoKey> {
        if let Some(Ok(key)) = self.in_use.contains(&self.usual).then(|| self.usual.extract(body)) {
            return Ok(key);
        }
        let outcomes =
            Vec::from_iter(self.in_use.iter().map(|rule| rule.extract_counting(body, work)));
        let mut keys = outcomes.iter().flatten();
        match (keys.next(), &outcomes[..]) {
            (Some(key), _) if keys.all(|other| other == key) => Ok(key.clone()),
            (Some(_), _) => Err(NoKey::Ambiguous),
            (None, [only]) => only.clone(),
            (None, _) => Err(NoKey::NoRuleFits),
        }
    }
}
