//! The name of one setting, such as `shards.count` or `jobs[0].run`.

use std::fmt;

use super::limits::MAX_DEPTH;

/// Setting a list's item creates all those before it, so this bounds what one name can allocate.
const MAX_INDEX: usize = 10_000;

#[derive(Clone, Debug, PartialEq)]
pub struct SettingPath(Vec<Segment>);

#[derive(Clone, Debug, PartialEq)]
pub enum Segment {
    Name(String),
    /// A negative one counts from the end.
    Index(isize),
}

impl SettingPath {
    pub fn parse(text: &str) -> Option<Self> {
        let mut segments = Vec::new();
        for part in text.split('.') {
            let mut pieces = part.split('[');
            let is_allowed = |c: char| c.is_ascii_alphanumeric() || "_-".contains(c);
            let name = pieces.next().filter(|it| !it.is_empty() && it.chars().all(is_allowed))?;
            segments.push(Segment::Name(name.to_owned()));
            for piece in pieces {
                let index: isize = piece.strip_suffix(']')?.trim().parse().ok()?;
                segments
                    .push((index.unsigned_abs() <= MAX_INDEX).then_some(Segment::Index(index))?);
            }
        }
        (segments.len() <= MAX_DEPTH).then_some(Self(segments))
    }

    /// One segment, whatever characters it has.
    pub fn literal(name: String) -> Self {
        Self(vec![Segment::Name(name)])
    }

    pub fn segments(&self) -> &[Segment] {
        &self.0
    }

    /// The most that setting it can add to a tree.
    pub fn values_created(&self) -> usize {
        let created = |segment: &Segment| match segment {
            Segment::Name(_) => 1,
            Segment::Index(index) => index.unsigned_abs() + 1,
        };
        self.0.iter().map(created).sum()
    }
}

impl fmt::Display for SettingPath {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.iter().enumerate().try_for_each(|(position, segment)| match segment {
            Segment::Name(name) if position == 0 => f.write_str(name),
            Segment::Name(name) => write!(f, ".{name}"),
            Segment::Index(index) => write!(f, "[{index}]"),
        })
    }
}
