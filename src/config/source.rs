//! The `source` section.

use std::collections::BTreeMap;
use std::fmt;
use std::time::Duration;

use serde::de::value::MapAccessDeserializer;
use serde::de::{self, MapAccess, Visitor};
use serde::{Deserialize, Deserializer};

use super::{seconds, values};
use crate::key::{Compression, Encoding, Rule, Selector, TopicRules};

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(from = "Written")]
pub struct Source {
    pub topics: Vec<String>,
    pub(super) channel: Option<String>,
    pub(super) key: Selector,
    /// Of the topics that are not JSON with `key`.
    pub(super) topic_rules: BTreeMap<String, Rule>,
    pub on_missing_key: OnMissingKey,
    pub order: SourceOrder,
    pub max_wait: Duration,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Written {
    #[serde(deserialize_with = "values::list")]
    topics: Vec<Topic>,
    channel: Option<String>,
    #[serde(default)]
    key: Selector,
    #[serde(default)]
    on_missing_key: OnMissingKey,
    #[serde(default)]
    order: SourceOrder,
    #[serde(default = "seconds::<10>", deserialize_with = "values::duration")]
    max_wait: Duration,
}

impl From<Written> for Source {
    fn from(Written { topics, channel, key, on_missing_key, order, max_wait }: Written) -> Self {
        let usual = Rule::of_json(key.clone());
        let own_rule = |Topic(topic): &Topic| {
            let &TopicFields { encoding, compression, .. } = topic;
            let rule =
                Rule { key: topic.key.as_ref().unwrap_or(&key).clone(), encoding, compression };
            (rule != usual).then(|| (topic.name.clone(), rule))
        };
        let topic_rules = topics.iter().filter_map(own_rule).collect();
        let topics = topics.into_iter().map(|Topic(it)| it.name).collect();
        Self { topics, channel, key, topic_rules, on_missing_key, order, max_wait }
    }
}

impl Source {
    /// A running cluster takes keys by those of its stored layout instead.
    pub fn rules(&self) -> TopicRules {
        TopicRules::new(&self.key, &self.topic_rules, &self.topics)
    }

    /// Takes `field` from a body of `topic`, in that topic's encoding.
    pub fn rule_for(&self, field: Selector, topic: Option<&str>) -> Rule {
        match topic.and_then(|topic| self.topic_rules.get(topic)) {
            Some(own) => Rule { key: field, ..*own },
            None => Rule::of_json(field),
        }
    }
}

impl Default for Source {
    fn default() -> Self {
        Self::deserialize(serde_json::json!({"topics": []})).expect("the rest has defaults")
    }
}

/// A name alone, or a section.
struct Topic(TopicFields);

#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields)]
struct TopicFields {
    name: String,
    #[serde(default, deserialize_with = "values::not_null")]
    key: Option<Selector>,
    #[serde(default)]
    encoding: Encoding,
    compression: Option<Compression>,
}

impl<'de> Deserialize<'de> for Topic {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        input.deserialize_any(TopicVisitor).map(Self)
    }
}

struct TopicVisitor;

impl<'de> Visitor<'de> for TopicVisitor {
    type Value = TopicFields;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a topic's name, or {name: orders, key: user.id}")
    }

    fn visit_str<E: de::Error>(self, name: &str) -> Result<TopicFields, E> {
        Ok(TopicFields { name: name.to_owned(), ..TopicFields::default() })
    }

    fn visit_i64<E: de::Error>(self, name: i64) -> Result<TopicFields, E> {
        self.visit_str(&name.to_string())
    }

    fn visit_f64<E: de::Error>(self, name: f64) -> Result<TopicFields, E> {
        self.visit_str(&name.to_string())
    }

    fn visit_bool<E: de::Error>(self, name: bool) -> Result<TopicFields, E> {
        self.visit_str(&name.to_string())
    }

    fn visit_map<A: MapAccess<'de>>(self, fields: A) -> Result<TopicFields, A::Error> {
        TopicFields::deserialize(MapAccessDeserializer::new(fields))
    }
}

/// Which messages of a key keep their order.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum SourceOrder {
    /// Those of one topic on one nsqd.
    #[default]
    Connection,
    /// All of them, by nsqd's timestamps.
    Time,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum OnMissingKey {
    #[default]
    DeadLetter,
    Skip,
}
