//! Divides a file that is not valid YAML at its top-level names, to find the blocks that are.

use crate::config::tree::Node;
use crate::config::yaml;

/// Each is parsed, so this bounds the work.
const MAX_BLOCKS: usize = 64;

/// The settings of the valid blocks, and the text of the others. `None` if that gets nowhere.
pub fn read(text: &str) -> Option<(Node, Vec<&str>)> {
    let blocks = split(text);
    if blocks.len() > MAX_BLOCKS {
        return None;
    }
    let is_unique = |block: &str| blocks.iter().filter(|it| key(it) == key(block)).count() == 1;
    let (valid, invalid): (Vec<&str>, Vec<&str>) =
        blocks.iter().partition(|block| is_unique(block) && yaml::read(block).is_ok());
    let root = yaml::read(&valid.concat()).ok()?;
    (!invalid.is_empty()).then_some((root, invalid))
}

/// The first word of a block, which is its name, and each that a colon follows. Comments are left out.
pub fn words(block: &str) -> impl Iterator<Item = &str> {
    let lines = block.lines().filter(|line| !line.trim_start().starts_with('#'));
    let lines = lines.map(|line| line.split_once(" #").map_or(line, |(before, _)| before));
    let is_separator = |c: char| !c.is_alphanumeric() && c != '_';
    let pieces = lines.flat_map(move |line| line.split_inclusive(is_separator));
    let words = pieces.map(move |it| (it.trim_end_matches(is_separator), it.ends_with(':')));
    let words = words.filter(|(word, _)| !word.is_empty()).enumerate();
    words.filter(|&(index, (_, is_name))| index == 0 || is_name).map(|(_, (word, _))| word)
}

fn split(text: &str) -> Vec<&str> {
    let (mut blocks, mut start, mut end) = (Vec::new(), 0, 0);
    for line in text.split_inclusive('\n') {
        if end > start && !line.starts_with(|c: char| c.is_whitespace() || "#-]}".contains(c)) {
            blocks.push(&text[start..end]);
            start = end;
        }
        end += line.len();
    }
    blocks.push(&text[start..]);
    blocks
}

fn key(block: &str) -> &str {
    block.split_once(':').map_or(block, |(key, _)| key)
}
