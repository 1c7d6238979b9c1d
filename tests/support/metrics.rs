//! Reads a member's `/metrics`.

use super::{get, wait_for};

/// Waits until the member serves `selector`, and returns its [`sum`].
#[track_caller]
pub fn metric(admin: &str, selector: &str) -> f64 {
    wait_for(&format!("the metric {selector}"), || sum(&get(admin, "/metrics")?, selector))
}

/// The sum of the series that `selector` names, or `None` if there is none.
///
/// A selector is a whole name less `nsqshard_`, such as `held_messages`, or one series of it, such
/// as `held_messages{stage="worker"}`.
pub fn sum(text: &str, selector: &str) -> Option<f64> {
    let value = |line: &str| {
        let (series, value) = line.strip_prefix("nsqshard_")?.rsplit_once(' ')?;
        let name = series.split_once('{').map_or(series, |(name, _labels)| name);
        [name, series].contains(&selector).then(|| value.parse::<f64>().unwrap())
    };
    text.lines().filter_map(value).reduce(|sum, value| sum + value)
}
