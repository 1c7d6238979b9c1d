//! The tests' reader of metrics takes whole names, and tells an absent series from 0.

use crate::support::metrics::sum;

const SCRAPE: &str = r#"# TYPE nsqshard_held gauge
nsqshard_held{stage="router"} 2
nsqshard_held{stage="worker"} 3
nsqshard_held_bytes 100
nsqshard_leader 0
"#;

#[test]
fn only_the_named_series_count_and_an_absent_one_has_no_value() {
    assert_eq!(sum(SCRAPE, "held"), Some(5.0));
    assert_eq!(sum(SCRAPE, r#"held{stage="worker"}"#), Some(3.0));
    assert_eq!(sum(SCRAPE, "leader"), Some(0.0));
    for absent in ["lead", "leader_changes", r#"held{stage="job"}"#] {
        assert_eq!(sum(SCRAPE, absent), None, "{absent}");
    }
}
