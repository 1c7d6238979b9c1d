//! Refuses settings that would take too much memory or stack, before they are built.

use std::collections::HashMap;

use yaml_rust2::parser::Tag;
use yaml_rust2::parser::{Event, Parser};

use super::error::Fault;
use super::path::SettingPath;

/// No setting lies deeper than 6. The loader, and dropping a tree, recurse once for each level.
pub const MAX_DEPTH: usize = 32;
const MAX_VALUES: usize = 100_000;
const MAX_TEXT_MIB: usize = 2;

#[derive(Clone, Copy, Default)]
struct Size {
    values: usize,
    text: usize,
    depth: usize,
}

impl Size {
    fn add(&mut self, other: Self) {
        self.values += other.values;
        self.text += other.text;
        self.depth = self.depth.max(other.depth);
    }

    fn excess(self) -> Option<String> {
        let expanded = "once its anchors and aliases are expanded";
        if self.depth > MAX_DEPTH {
            Some(format!("it is nested more than {MAX_DEPTH} deep"))
        } else if self.values > MAX_VALUES {
            Some(format!("it has more than {MAX_VALUES} values, {expanded}"))
        } else {
            (self.text > MAX_TEXT_MIB << 20)
                .then(|| format!("it has more than {MAX_TEXT_MIB} MiB of text, {expanded}"))
        }
    }
}

/// Adds up what the loader would build. A syntax error is left for the loader, which stops there.
pub fn check_yaml(text: &str) -> Result<(), Fault> {
    // The parser holds a whole list in brackets before it gives the first event of it.
    if text.bytes().filter(|byte| b",[{".contains(byte)).count() > MAX_VALUES {
        return Err(Fault::new("", format!("it has more than {MAX_VALUES} commas and brackets")));
    }
    let mut parser = Parser::new_from_str(text);
    // The lists and sections that have not ended, each with its anchor or 0.
    let mut open = Vec::<(Size, usize)>::new();
    let (mut anchors, mut total) = (HashMap::new(), Size::default());
    let one = Size { values: 1, ..Size::default() };
    // A `%TAG` directive is expanded in each tag that uses it.
    let length_of = |tag: Option<Tag>| tag.map_or(0, |it| it.handle.len() + it.suffix.len());
    while let Ok((event, mark)) = parser.next_token() {
        let (added, ended) = match event {
            Event::StreamEnd => break,
            Event::SequenceStart(anchor, tag) | Event::MappingStart(anchor, tag) => {
                open.push((one, anchor));
                (Size { text: length_of(tag), ..one }, None)
            }
            Event::SequenceEnd | Event::MappingEnd => {
                let ended =
                    open.pop().map(|(it, anchor)| (Size { depth: it.depth + 1, ..it }, anchor));
                (Size::default(), ended)
            }
            Event::Scalar(text, _, anchor, tag) => {
                let size = Size { text: text.len() + length_of(tag), ..one };
                (size, Some((size, anchor)))
            }
            Event::Alias(anchor) => {
                let size = anchors.get(&anchor).copied().unwrap_or(one);
                (size, Some((size, 0)))
            }
            _ => (Size::default(), None),
        };
        total.add(Size { depth: open.len() + added.depth, ..added });
        if let Some((size, anchor)) = ended {
            open.last_mut().into_iter().for_each(|(parent, _)| parent.add(size));
            if anchor != 0 {
                // The loader keeps a copy.
                total.add(size);
                anchors.insert(anchor, size);
            }
        }
        if let Some(excess) = total.excess() {
            return Err(Fault::new("", format!("{excess}, at line {}", mark.line())));
        }
    }
    Ok(())
}

/// Setting a list's item creates all those before it.
pub fn check_paths<'a>(paths: impl Iterator<Item = &'a SettingPath>) -> Result<(), Fault> {
    if paths.map(SettingPath::values_created).sum::<usize>() <= MAX_VALUES {
        return Ok(());
    }
    let problem = format!("the names, with their list indexes, make more than {MAX_VALUES} values");
    Err(Fault::new("", problem))
}
