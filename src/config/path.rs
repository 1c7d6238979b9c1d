//! The name of one setting, such as `shards.count` or `jobs[0].run`.

use std::fmt;

/// Setting a list's item creates all those before it, so this bounds what one name can allocate.
const MAX_INDEX: usize = 10_000;

#[derive(Clone, Debug, PartialEq)]
pub struct SettingPath(Vec<Step>);

#[derive(Clone, Debug, PartialEq)]
pub enum Step {
    Name(String),
    /// A negative one counts from the end.
    Index(isize),
}

impl SettingPath {
    pub fn parse(text: &str) -> Option<Self> {
        let mut steps = Vec::new();
        for part in text.split('.') {
            let mut pieces = part.split('[');
            let is_allowed = |c: char| c.is_ascii_alphanumeric() || "_-".contains(c);
            let name = pieces.next().filter(|it| !it.is_empty() && it.chars().all(is_allowed))?;
            steps.push(Step::Name(name.to_owned()));
            for piece in pieces {
                let index: isize = piece.strip_suffix(']')?.trim().parse().ok()?;
                steps.push((index.unsigned_abs() <= MAX_INDEX).then_some(Step::Index(index))?);
            }
        }
        Some(Self(steps))
    }

    /// One step, whatever characters it has.
    pub fn literal(name: String) -> Self {
        Self(vec![Step::Name(name)])
    }

    pub fn steps(&self) -> &[Step] {
        &self.0
    }
}

impl fmt::Display for SettingPath {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.iter().enumerate().try_for_each(|(position, step)| match step {
            Step::Name(name) if position == 0 => f.write_str(name),
            Step::Name(name) => write!(f, ".{name}"),
            Step::Index(index) => write!(f, "[{index}]"),
        })
    }
}
