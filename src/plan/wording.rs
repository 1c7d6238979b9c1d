//! Lists that stay short with a thousand shards.

use crate::key::Shard;

/// `[0, 1, 2, 5]` reads as `0-2,5`.
pub fn ranges(shards: &[Shard]) -> String {
    let runs = shards.chunk_by(|a, b| a.0 + 1 == b.0).map(|run| match run {
        [first, .., last] => format!("{first}-{last}"),
        _ => run[0].to_string(),
    });
    runs.collect::<Vec<_>>().join(",")
}

/// Reads as `shard 3`, or `shards 0-2,5`.
pub fn named_shards(shards: &[Shard]) -> String {
    format!("shard{} {}", if shards.len() == 1 { "" } else { "s" }, ranges(shards))
}

/// Joins the first `named` items, and only counts the rest, as in `a, b, and 7 more`.
pub fn abridged(mut items: Vec<String>, named: usize, separator: &str) -> String {
    if items.len() > named {
        let more = items.split_off(named).len();
        items.push(format!("and {more} more"));
    }
    items.join(separator)
}
