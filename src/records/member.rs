//! The records of members: who they are, and what they report.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

use super::{Capability, Epoch, FIRST_VERSION, KeyState, Lease, Reach, is_zero};
use crate::config::Address;
use crate::key::Shard;
use crate::telemetry::{Notice, NoticeKind};

/// One lease of one member. A member that restarts or is fenced comes back as a new incarnation.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Incarnation {
    pub id: String,
    pub lease: Lease,
    /// The lease's TTL. Each claim keeps it, since a successor must wait that long after the
    /// holder's last heartbeat, when the member key may be gone.
    pub ttl_ms: u64,
    /// How long the member's `on_demote` may run after the member has fenced itself.
    #[serde(default, skip_serializing_if = "is_zero")]
    pub demote_ms: u64,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct MemberRecord {
    pub incarnation: Incarnation,
    #[serde(flatten)]
    pub report: Report,
}

/// Written with every heartbeat. Its key names the lease, and its value is empty.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Beat;

/// What a member says of itself.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Report {
    /// Whether the member has a handler that is ready for shards.
    pub consumes: bool,
    pub leaving: bool,
    pub admin: String,
    /// Where NSQ consumers can dial the member, with the `nsq` handler.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub nsq: Option<Address>,
    /// The shards that the member is consuming now.
    pub shards: Vec<Shard>,
    #[serde(flatten)]
    pub notices: NoticeList,
    /// Whether the member must not lead, because its probe fails or its promotion has just failed.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub unfit: bool,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub bid: Option<Bid>,
    #[serde(rename = "pulse", default, skip_serializing_if = "Option::is_none")]
    pub activity: Option<Activity>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub version: Option<String>,
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub capabilities: BTreeSet<Capability>,
    #[serde(default, skip_serializing_if = "Reach::is_empty")]
    pub reach: Reach,
    /// Whether the handler may be as broken as another member's, though `consumes` may still hold.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub handler_in_doubt: bool,
    /// From the leader, while etcd's database is growing.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub etcd_room: Option<EtcdRoom>,
    /// What nsqd has lost lately, as the texts of the events that the leader is to record.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub losses: Vec<String>,
}

/// How long until etcd's database reaches its quota, at the present rate.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct EtcdRoom {
    pub days_left: u32,
    /// False while the growth may still end with etcd's first compaction.
    #[serde(rename = "settled")]
    pub is_settled: bool,
}

impl Report {
    pub fn version(&self) -> &str {
        self.version.as_deref().unwrap_or(FIRST_VERSION)
    }
}

impl EtcdRoom {
    /// With more days left, there is no estimate.
    pub const MAX_DAYS: u32 = 999;
}

/// Two lists of equal length, since format 1 has `notices` as plain strings.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct NoticeList {
    #[serde(rename = "notices")]
    pub texts: Vec<String>,
    /// Empty if the member's release does not report them.
    #[serde(rename = "notice_kinds", default, skip_serializing_if = "Vec::is_empty")]
    kinds: Vec<NoticeKind>,
}

impl NoticeList {
    pub fn push(&mut self, kind: NoticeKind, text: String) {
        self.kinds.push(kind);
        self.texts.push(text);
    }

    pub fn has(&self, kind: NoticeKind) -> bool {
        self.iter().any(|(it, _)| it == kind)
    }

    pub fn iter(&self) -> impl Iterator<Item = (NoticeKind, &String)> {
        let kind =
            |n: usize, text| self.kinds.get(n).copied().unwrap_or_else(|| kind_in_0_1_0(text));
        self.texts.iter().enumerate().map(move |(n, text)| (kind(n, text), text))
    }
}

/// Version 0.1.0 reports no kinds. Its wording can no longer change, and shows the two that matter.
fn kind_in_0_1_0(text: &str) -> NoticeKind {
    let stuck_shard = || text.strip_prefix("shard ")?.split_once(": key \"")?.0.parse().ok();
    match stuck_shard() {
        Some(shard) => NoticeKind::StuckKey { shard },
        None if text.starts_with("publishing to nsqd ") => NoticeKind::Publishing,
        None => NoticeKind::Other,
    }
}

impl From<Vec<Notice>> for NoticeList {
    fn from(notices: Vec<Notice>) -> Self {
        let (kinds, texts) = notices.into_iter().map(|it| (it.kind, it.text)).unzip();
        Self { texts, kinds }
    }
}

/// A member's rank, read after the leadership of epoch `after` had ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Bid {
    pub after: Epoch,
    /// `None` if the `leadership.rank` command failed.
    pub rank: Option<i64>,
}

/// What a member did in its latest few seconds, for people to look at. No decision rests on it.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(default)]
pub struct Activity {
    pub routed_per_second: u64,
    pub handled_per_second: u64,
    /// The means of the two latency metrics over that time.
    pub route_latency_us: Option<u64>,
    pub handle_latency_us: Option<u64>,
    /// This and `recoveries` count from the start of the process.
    pub dead_lettered: u64,
    pub recoveries: u64,
    pub stuck_keys: Vec<StuckKey>,
    pub busiest_keys: Vec<BusyKey>,
    /// How far apart the clocks of the source nsqds are, from the router if it measures them.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub clock_skew_ms: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub failing: Option<Failing>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub calls_wait_for: Option<CallLimit>,
}

/// The keys that have become stuck since a member's handler last succeeded.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Failing {
    pub keys: u64,
    /// Since the first of them became stuck.
    pub seconds: u64,
    /// False if their calls have only gone unanswered.
    #[serde(default)]
    pub has_errors: bool,
}

impl Failing {
    /// With fewer keys, the cause may well be bad messages rather than a broken handler.
    pub const MANY_KEYS: u64 = 10;
}

/// The setting that keeps a member from starting more calls.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum CallLimit {
    Rate,
    Concurrency,
    /// One that only a later release knows.
    #[serde(other)]
    Other,
}

/// The key that has waited longest on a shard.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct StuckKey {
    pub shard: Shard,
    pub key: String,
    /// Whether `key` is only the start of the key.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub cut: bool,
    /// The ID of its oldest message.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub message: Option<String>,
    pub seconds: u64,
    pub error: Option<String>,
    /// How many keys are stuck or parked on that shard.
    pub keys: u64,
    /// How many of this key's messages are parked.
    #[serde(default, skip_serializing_if = "is_zero")]
    pub parked: u64,
    /// How many messages are done or parked, in the packs that the shard's channel still counts.
    #[serde(default, skip_serializing_if = "is_zero")]
    pub done_in_packs: u64,
    /// Absent if `error` says it all: the key is failing, or has had no answer.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub state: Option<KeyState>,
}

impl StuckKey {
    /// False for a key that is only parked or postponed.
    pub fn is_stuck(&self) -> bool {
        self.state.is_none_or(KeyState::is_stuck)
    }

    pub fn headline(&self) -> String {
        let condition = match self.state {
            Some(KeyState::Postponed) => "postponed",
            _ if self.is_stuck() => "stuck",
            _ => "parked",
        };
        format!("{} is {condition}", self.name())
    }

    pub fn name(&self) -> String {
        format!("{} {:?}", if self.cut { "a key that starts with" } else { "key" }, self.key)
    }

    /// How long the key has waited and why, as in `for 8s; last error "HTTP 500"`.
    pub fn detail(&self) -> String {
        let waited = humantime::format_duration(std::time::Duration::from_secs(self.seconds));
        let mut parts = vec![format!("for {waited}")];
        parts.extend((self.parked > 0).then(|| format!("with {} parked", self.parked)));
        parts.extend((self.keys > 1).then(|| format!("one of {} keys", self.keys)));
        let state = self.state.or(self.error.is_none().then_some(KeyState::Unanswered));
        let mut causes = vec![parts.join(", ")];
        causes.extend(state.map(|it| it.explanation().to_owned()));
        causes.extend(self.error.as_ref().map(|error| format!("last error {error:?}")));
        causes.extend(
            self.message.iter().filter(|_| self.is_stuck()).map(|it| format!("message {it}")),
        );
        causes.join("; ")
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct BusyKey {
    pub key: String,
    /// A low estimate, from a sample.
    pub per_second: u64,
}

/// The leader, once it has been promoted. Applications read this record.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Primary {
    pub id: String,
    pub address: Option<String>,
    pub epoch: Epoch,
    pub lease: Lease,
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_notices_of_the_first_release_get_their_kinds_from_their_wording() {
        let stored = r#"{"notices": [
            "publishing to nsqd n:4150: no answer in time",
            "shard 3: key \"k\" is stuck for 8s; no answer yet",
            "shard 3: waiting for nsqd n:4150: no answer in time"
        ]}"#;
        let notices: NoticeList = serde_json::from_str(stored).unwrap();
        assert_eq!(
            Vec::from_iter(notices.iter().map(|(kind, _)| kind)),
            [NoticeKind::Publishing, NoticeKind::StuckKey { shard: Shard(3) }, NoticeKind::Other]
        );
    }
}
