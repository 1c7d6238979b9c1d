//! Settings as they were given, before they have types: what files, variables and code all make.

use std::collections::BTreeMap;
use std::iter::repeat_n;

use super::path::{Segment, SettingPath};

#[derive(Clone, Debug)]
pub enum Node {
    Null,
    Bool(bool),
    Integer(i64),
    /// With the text that it was read from.
    Float(f64, String),
    Text(String),
    List(Vec<Node>),
    Section(BTreeMap<String, Node>),
}

impl Node {
    pub fn empty_section() -> Self {
        Self::Section(BTreeMap::new())
    }

    pub fn has(&self, name: &str) -> bool {
        matches!(self, Self::Section(section) if section.contains_key(name))
    }

    pub fn get_mut(&mut self, name: &str) -> Option<&mut Self> {
        let Self::Section(section) = self else { return None };
        section.get_mut(name)
    }

    /// Turns each float inside it back into text.
    pub fn keep_as_written(&mut self) {
        match self {
            Self::Float(_, text) => *self = Self::Text(std::mem::take(text)),
            Self::List(items) => items.iter_mut().for_each(Self::keep_as_written),
            Self::Section(section) => section.values_mut().for_each(Self::keep_as_written),
            _ => {}
        }
    }

    /// Every name inside it, at any depth.
    #[cfg(feature = "cli")]
    pub fn names(&self) -> Vec<&str> {
        match self {
            Self::List(items) => items.iter().flat_map(Self::names).collect(),
            Self::Section(section) => section
                .keys()
                .map(String::as_str)
                .chain(section.values().flat_map(Self::names))
                .collect(),
            _ => Vec::new(),
        }
    }

    /// A section is merged into the one at `path`. Any other value replaces what is there.
    pub fn set(&mut self, path: &SettingPath, value: Self) {
        path.segments().iter().fold(self, Self::child).merge(value);
    }

    fn merge(&mut self, value: Self) {
        match (self, value) {
            (Self::Section(old), Self::Section(new)) => {
                for (name, value) in new {
                    old.entry(name).or_insert(Self::Null).merge(value);
                }
            }
            (old, new) => *old = new,
        }
    }

    /// Creates the child if need be. A node that cannot have such a child is replaced.
    fn child(&mut self, segment: &Segment) -> &mut Self {
        match (self, segment) {
            (Self::Section(section), Segment::Name(name)) => {
                section.entry(name.clone()).or_insert(Self::Null)
            }
            (Self::List(items), &Segment::Index(index)) => item(items, index),
            (other, Segment::Name(_)) => {
                *other = Self::empty_section();
                other.child(segment)
            }
            (other, Segment::Index(_)) => {
                *other = Self::List(Vec::new());
                other.child(segment)
            }
        }
    }

    /// Removes names that have no value, so that a section whose lines are all commented out
    /// means the same as no section. It does not look inside lists.
    pub fn drop_nulls(&mut self) {
        let Self::Section(section) = self else { return };
        section.retain(|_, value| {
            if value.lacks_a_separator() {
                // Dropping `token:abc` would leave the admin API open, and quoting it would show
                // the token. Empty text is refused wherever a section or a secret is wanted.
                *value = Self::Text(String::new());
            }
            value.drop_nulls();
            !matches!(value, Self::Null)
        });
    }

    /// YAML reads `{token:abc}` and `{token abc}` as one long name with no value.
    fn lacks_a_separator(&self) -> bool {
        matches!(self, Self::Section(section) if section.keys().any(|it| it.contains([':', ' '])))
    }
}

/// Pads the list with nulls until it has that item.
fn item(items: &mut Vec<Node>, index: isize) -> &mut Node {
    let distance = index.unsigned_abs();
    if index < 0 {
        items.splice(..0, repeat_n(Node::Null, distance.saturating_sub(items.len())));
        let position = items.len() - distance;
        &mut items[position]
    } else {
        items.resize(items.len().max(distance + 1), Node::Null);
        &mut items[distance]
    }
}
