//! Settings that a program gives as Rust values.

use std::time::Duration;

use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::Config;
use super::error::{ConfigError, Fault};
use super::path::SettingPath;
use super::tree::Node;
use super::variables::Variables;

/// What an error names in place of a file.
const ORIGIN: &str = "config";

/// The settings so far, or the first one that could not be taken.
#[derive(Clone)]
pub struct InCode(Result<Node, Fault>);

impl InCode {
    pub fn new() -> Self {
        Self(Ok(Node::empty_section()))
    }

    pub fn set(self, setting: &str, value: impl Serialize) -> Self {
        Self(self.0.and_then(|mut root| {
            let problem = "is not the name of a setting, such as shards.count or jobs[0].run";
            let path = SettingPath::parse(setting).ok_or_else(|| Fault::new(setting, problem))?;
            let value = serde_json::to_value(value).map_err(|error| Fault::new(setting, error))?;
            root.set(&path, node(value));
            Ok(root)
        }))
    }

    pub fn build(self) -> Result<Config, ConfigError> {
        let root = self.0.map_err(|fault| fault.in_origin(ORIGIN))?;
        Config::from_tree(ORIGIN, root, &Variables::default())
    }
}

fn node(value: Value) -> Node {
    match value {
        Value::Null => Node::Null,
        Value::Bool(value) => Node::Bool(value),
        Value::Number(number) => {
            number.as_i64().map_or_else(|| Node::Text(number.to_string()), Node::Integer)
        }
        Value::String(text) => Node::Text(text),
        Value::Array(items) => Node::List(items.into_iter().map(node).collect()),
        Value::Object(fields) => match Duration::deserialize(&fields) {
            Ok(duration) => Node::Text(humantime::format_duration(duration).to_string()),
            Err(_) => {
                let given = fields.into_iter().filter(|(_, value)| !value.is_null());
                Node::Section(given.map(|(name, value)| (name, node(value))).collect())
            }
        },
    }
}
