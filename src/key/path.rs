//! The way to one field of a body, in any encoding.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

/// A dotted path, such as `user.id` or `data.0.id`.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct KeyPath(Vec<Segment>);

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Segment {
    pub name: String,
    /// If the name is a number in its shortest form: an index, or protobuf's field number.
    pub number: Option<u64>,
}

/// How a field's name matches a segment. The best spelling wins, and of equal spellings the last.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
pub enum Spelling {
    Different,
    OtherCase,
    Exact,
}

impl KeyPath {
    /// There is at least one.
    pub fn segments(&self) -> &[Segment] {
        &self.0
    }
}

impl Segment {
    fn new(name: &str) -> Self {
        let number = name.parse().ok().filter(|it: &u64| it.to_string() == name);
        Self { name: name.to_owned(), number }
    }

    pub fn compare(&self, name: &[u8]) -> Spelling {
        if !name.eq_ignore_ascii_case(self.name.as_bytes()) {
            Spelling::Different
        } else if name == self.name.as_bytes() {
            Spelling::Exact
        } else {
            Spelling::OtherCase
        }
    }
}

impl Default for KeyPath {
    fn default() -> Self {
        Self(vec![Segment::new("ID")])
    }
}

impl FromStr for KeyPath {
    type Err = String;

    fn from_str(path: &str) -> Result<Self, String> {
        if path.split('.').any(str::is_empty) {
            return Err(format!("{path:?} must be a field name or a dotted path such as user.id"));
        }
        Ok(Self(path.split('.').map(Segment::new).collect()))
    }
}

impl TryFrom<String> for KeyPath {
    type Error = String;

    fn try_from(path: String) -> Result<Self, String> {
        path.parse()
    }
}

impl From<KeyPath> for String {
    fn from(path: KeyPath) -> Self {
        path.to_string()
    }
}

impl fmt::Display for KeyPath {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&Vec::from_iter(self.0.iter().map(|it| &*it.name)).join("."))
    }
}
