//! What is wrong with the settings, and where.

use std::fmt;

pub const NOT_A_SECTION: &str = "must hold `name: value` pairs, with a space after each colon";

#[derive(Debug, thiserror::Error)]
#[error("{origin}: {fault}")]
pub struct ConfigError {
    /// The file, or the variable that overrides it.
    origin: String,
    pub(super) fault: Fault,
}

#[derive(Clone, Debug)]
pub struct Fault {
    /// Empty if the fault is in the file as a whole.
    pub setting: String,
    pub problem: String,
}

impl Fault {
    pub(super) fn new(setting: &str, problem: impl fmt::Display) -> Self {
        Self { setting: shortened(setting), problem: shortened(&problem.to_string()) }
    }

    pub(super) fn required(setting: &str) -> Self {
        let example = match setting.split(['.', '[']).next() {
            Some("cluster") => ", as in `cluster: orders`",
            Some("etcd") => ", as in `etcd: {endpoints: [127.0.0.1:2379]}`",
            Some("nsq") => ", as in `nsq: {nsqd: [127.0.0.1:4150]}`",
            Some("source") => ", as in `source: {topics: [orders]}`",
            Some("shards") => ", as in `shards: {count: 6}`",
            Some("handler") => "; handler.type is stdout, discard, none, http, exec or nsq",
            Some("jobs") => ", as in `jobs: [{name: report, run: [./report.sh]}]`",
            _ => "",
        };
        Self::new(setting, format!("is required{example}"))
    }

    pub(super) fn in_origin(self, origin: &str) -> ConfigError {
        ConfigError { origin: shortened(origin), fault: self }
    }
}

/// An error quotes the file, and a refused reload travels in every heartbeat.
fn shortened(text: &str) -> String {
    const KEPT_AT_EACH_END: usize = 300;
    if text.len() <= 2 * KEPT_AT_EACH_END {
        return text.to_owned();
    }
    let start = &text[..text.floor_char_boundary(KEPT_AT_EACH_END)];
    let end = &text[text.ceil_char_boundary(text.len() - KEPT_AT_EACH_END)..];
    format!("{start}…{end}")
}

impl fmt::Display for Fault {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.setting.as_str() {
            "" => f.write_str(&self.problem),
            setting => write!(f, "{}: {}", setting.escape_debug(), self.problem),
        }
    }
}
