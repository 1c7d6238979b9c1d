//! Which parts a misspelt or misplaced name may have been meant for.

use std::collections::BTreeMap;

use serde::Deserialize;

use crate::config::Config;
use crate::config::mismatch::Mismatch;
use crate::config::tree::Node;

type Names = &'static [&'static str];

/// Every name that the top level may have.
pub fn parts() -> Names {
    allowed_in(&[])
}

/// For an unknown name at the top level: the parts that it resembles, and those with a setting of
/// that name, which may have lost its indentation.
pub fn of_unknown(name: &str) -> impl Iterator<Item = &'static str> {
    let name = name.to_lowercase();
    parts().iter().copied().filter(move |part| {
        resembles(&name, part) || name.contains(part) || allowed_in(&[part]).contains(&&*name)
    })
}

/// For a word under a name that resembles no part: the parts that have such a setting.
pub fn with_setting(word: &str) -> impl Iterator<Item = &'static str> {
    let word = word.to_lowercase();
    parts().iter().copied().filter(move |part| allowed_in(&[part]).contains(&&*word))
}

/// For a word inside a faulty part: the part that it may begin, indented by mistake.
pub fn of_nested(word: &str) -> impl Iterator<Item = &'static str> {
    let word = word.to_lowercase();
    let word = if resembles(&word, "endpoints") { "etcd".to_owned() } else { word };
    parts().iter().copied().filter(move |part| resembles(&word, part))
}

pub fn resembles(given: &str, name: &str) -> bool {
    let slips = if name.len() <= 4 { 1 } else { 2 };
    given.len().abs_diff(name.len()) <= slips && strsim::osa_distance(given, name) <= slips
}

/// serde tells the settings of a section when it is given one that is not among them.
fn allowed_in(path: &[&str]) -> Names {
    let wrap = |inner, name: &&str| Node::Section(BTreeMap::from([((*name).to_owned(), inner)]));
    match Config::deserialize(path.iter().chain(&["?"]).rfold(Node::Null, wrap)) {
        Err(Mismatch::UnknownSetting { allowed, .. }) => allowed,
        _ => &[],
    }
}
