//! What one router passes on to the next about a source.

use serde::{Deserialize, Serialize};

use super::Mark;
use crate::config::Nsqd;

/// One topic on one nsqd. It is advice: a source with no record counts as [`Mark::Fresh`].
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct SourceRecord {
    pub nsqd: Nsqd,
    pub topic: String,
    pub channel: String,
    /// As the last router to release its claim left it. A worse mark on that claim overrides it.
    pub mark: Mark,
    /// With the order by time: other sources may have been routed past some of its messages.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub overtaken: bool,
}

/// The end of a source's key.
pub fn source_name(nsqd: &Nsqd, topic: &str) -> String {
    format!("{topic}/{}/{}", nsqd.tcp, nsqd.http.port)
}
