//! Which fields make a key: one, the first of several, or several joined.

use std::borrow::Cow;
use std::fmt;

use serde::de::value::MapAccessDeserializer;
use serde::de::{self, MapAccess, Visitor};
use serde::{Deserialize, Deserializer, Serialize};

use super::{KeyPath, NoKey};

/// Each path is a pass over the body.
const MAX_PATHS: usize = 16;
const SEPARATOR: &str = ":";

/// It is stored as it is written in the file.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize)]
#[serde(untagged)]
pub enum Selector {
    Path(KeyPath),
    FirstOf { first_of: Vec<KeyPath> },
    Join { join: Vec<KeyPath>, separator: String },
}

impl Selector {
    /// There is at least one.
    pub fn paths(&self) -> &[KeyPath] {
        match self {
            Self::Path(path) => std::slice::from_ref(path),
            Self::FirstOf { first_of: paths } | Self::Join { join: paths, .. } => paths,
        }
    }

    pub(super) fn select<'a>(
        &self,
        find: impl Fn(&KeyPath) -> Result<Cow<'a, str>, NoKey>,
    ) -> Result<Cow<'a, str>, NoKey> {
        match self {
            Self::Path(path) => find(path),
            Self::FirstOf { first_of } => {
                let mut why = NoKey::Missing;
                for path in first_of {
                    match find(path) {
                        Ok(key) => return Ok(key),
                        Err(NoKey::Missing) => {}
                        Err(other) => why = other,
                    }
                }
                Err(why)
            }
            Self::Join { join, separator } => {
                Ok(join.iter().map(find).collect::<Result<Vec<_>, _>>()?.join(separator).into())
            }
        }
    }
}

impl Default for Selector {
    fn default() -> Self {
        Self::Path(KeyPath::default())
    }
}

impl fmt::Display for Selector {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let paths = Vec::from_iter(self.paths().iter().map(KeyPath::to_string)).join(", ");
        match self {
            Self::Path(path) => path.fmt(f),
            Self::FirstOf { .. } => write!(f, "{{first_of: [{paths}]}}"),
            Self::Join { separator, .. } => {
                write!(f, "{{join: [{paths}], separator: {separator:?}}}")
            }
        }
    }
}

impl<'de> Deserialize<'de> for Selector {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        input.deserialize_any(SelectorVisitor)
    }
}

struct SelectorVisitor;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Fields {
    first_of: Option<Vec<KeyPath>>,
    join: Option<Vec<KeyPath>>,
    separator: Option<String>,
}

impl<'de> Visitor<'de> for SelectorVisitor {
    type Value = Selector;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a path, {first_of: [a, b]} or {join: [a, b]}")
    }

    fn visit_str<E: de::Error>(self, path: &str) -> Result<Selector, E> {
        path.parse().map(Selector::Path).map_err(E::custom)
    }

    fn visit_i64<E: de::Error>(self, path: i64) -> Result<Selector, E> {
        self.visit_str(&path.to_string())
    }

    fn visit_f64<E: de::Error>(self, path: f64) -> Result<Selector, E> {
        self.visit_str(&path.to_string())
    }

    fn visit_bool<E: de::Error>(self, path: bool) -> Result<Selector, E> {
        self.visit_str(&path.to_string())
    }

    fn visit_map<A: MapAccess<'de>>(self, fields: A) -> Result<Selector, A::Error> {
        let refuse = |problem: &str| Err(de::Error::custom(problem));
        let selector = match Fields::deserialize(MapAccessDeserializer::new(fields))? {
            Fields { first_of: Some(first_of), join: None, separator: None } => {
                Selector::FirstOf { first_of }
            }
            Fields { first_of: None, join: Some(join), separator } => {
                Selector::Join { join, separator: separator.unwrap_or(SEPARATOR.to_owned()) }
            }
            Fields { first_of: Some(_), join: None, .. } => {
                return refuse("takes a separator only with join");
            }
            _ => return refuse("must have either first_of or join"),
        };
        match selector.paths().len() {
            1..=MAX_PATHS => Ok(selector),
            _ => refuse(&format!("must list from 1 to {MAX_PATHS} paths")),
        }
    }
}
