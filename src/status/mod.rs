//! The cluster's status: its records, joined with the backlogs that the nsqds report.
//!
//! Its JSON is a public interface, so it has types of its own, apart from the stored ones.

mod backlogs;
mod cordon;
pub mod doctor;
mod jobs;
mod outage;
mod place;
mod problems;
mod stream_reading;
mod versions;

use std::cmp::Reverse;
use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use self::backlogs::Backlogs;
pub use self::jobs::{CurrentRun, JobStatus, PastRun, RunState};
pub use self::outage::Outage;
pub use self::place::Place;
pub use self::problems::{JudgedStatus, Problem};
use self::stream_reading::{Detail, StreamReading};
pub use self::versions::RequirementStatus;
use crate::config::{Config, Nsqd};
use crate::key::Shard;
use crate::nsq::Http;
use crate::plan::cut_off_from;
use crate::records::{
    Activity, Capability, Epoch, EtcdRoom, EventKind, FIRST_VERSION, Layout, MemberRecord,
    NoticeList, Role, State, Step,
};
use crate::sys::clock::{rfc3339, unix_time};
use crate::telemetry::NoticeKind;

/// How long the restart of a home stays among the notices.
const RESTART_SHOWN_SECONDS: i64 = 15 * 60;

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Status {
    pub cluster: String,
    pub leader: Option<String>,
    /// This and `leader_epoch` are known once the leader is promoted.
    pub leader_address: Option<String>,
    pub leader_epoch: Option<Epoch>,
    /// 0 in a cluster with no stream.
    pub shard_count: u32,
    /// The stored layout. `None` until a member with a stream has led.
    pub layout: Option<Layout>,
    pub paused: bool,
    /// The shards with a pause of their own, which a pause of the cluster would hide.
    #[serde(default)]
    pub paused_shards: Vec<Shard>,
    pub draining: bool,
    /// Whether a router may still be publishing.
    pub routing: bool,
    /// May include ids that are not members now.
    pub cordoned: Vec<String>,
    pub members: Vec<MemberStatus>,
    /// While there is none, any version may join.
    #[serde(default)]
    pub requirements: Vec<RequirementStatus>,
    pub shards: Vec<ShardStatus>,
    /// Whether consumers outside the cluster read the shards. Version 0.1.0 does not serve it.
    #[serde(default)]
    pub outside_consumers: Option<bool>,
    /// Empty where there are outside consumers.
    pub unowned_shards: Vec<Shard>,
    pub homes: Vec<HomeStatus>,
    pub sources: Vec<SourceStatus>,
    /// The latest reshard, finished or not.
    pub reshard: Option<ReshardStatus>,
    pub jobs: Vec<JobStatus>,
    /// The leader's estimate. `None` while etcd's database is not growing.
    #[serde(default)]
    pub etcd_room: Option<EtcdRoom>,
    /// Newest first.
    pub events: Vec<EventStatus>,
    #[serde(flatten)]
    pub notices: NoticeList,
    /// Whether keys, and all free text that might hold one, were left out for want of a token.
    pub redacted: bool,
    /// How many problems were left out, so that trouble still shows.
    pub redacted_notices: usize,
    /// Of the nsqds, by their TCP addresses.
    #[serde(skip)]
    http_addresses: BTreeMap<String, String>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct MemberStatus {
    pub id: String,
    pub shards: Vec<Shard>,
    pub consumes: bool,
    pub leaving: bool,
    pub cordoned: bool,
    /// Whether the member fails its probe, or holds back after a failed promotion.
    pub unfit: bool,
    pub admin: String,
    #[serde(default = "first_version")]
    pub version: String,
    #[serde(default)]
    pub capabilities: Vec<Capability>,
    /// Whether the member lacks a capability that is required, and so does no work.
    #[serde(default)]
    pub locked_out: bool,
    /// The nsqds that the member cannot reach.
    #[serde(default)]
    pub unreachable: Vec<String>,
    /// Those of them that another member provably reaches.
    #[serde(default)]
    pub cut_off_from: Vec<String>,
    #[serde(default)]
    pub handler_in_doubt: bool,
    /// What would stop if it were cordoned, as a sentence.
    #[serde(default)]
    pub cordon_warning: Option<String>,
    #[serde(flatten)]
    pub notices: NoticeList,
    #[serde(flatten)]
    pub activity: Activity,
}

fn first_version() -> String {
    FIRST_VERSION.to_owned()
}

#[derive(Debug, Serialize, Deserialize)]
pub struct ShardStatus {
    pub shard: Shard,
    pub topic: String,
    pub home: String,
    pub owner: Option<String>,
    pub epoch: Option<Epoch>,
    /// `None` while its nsqd does not answer.
    pub backlog: Option<u64>,
    /// The part of the backlog that is parked.
    #[serde(default)]
    pub parked: Option<u64>,
    pub paused: bool,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct HomeStatus {
    pub home: String,
    pub up: bool,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct SourceStatus {
    pub topic: String,
    pub nsqd: String,
    pub backlog: Option<u64>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct ReshardStatus {
    pub from: u32,
    pub to: u32,
    pub step: Step,
    pub detail: String,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct EventStatus {
    pub time: String,
    pub kind: EventKind,
    pub text: String,
}

impl Status {
    pub async fn gather(config: &Config, state: &State, http: &Http) -> Self {
        let mut status = Self::of_records(config, state, unix_time().as_secs() as i64);
        status.read_stream(config, state, http).await;
        if state.layout.is_none() && status.shard_count > 0 {
            let why = match state.members.is_empty() {
                true => "no member has started this cluster",
                false => "the first leader has yet to store a layout",
            };
            status.notices.push(NoticeKind::Config, format!("{why}; the layout is the file's"));
        }
        status
    }

    /// What the file and the nsqds alone can tell, for a member that has never read etcd.
    pub async fn without_records(config: &Config, http: &Http) -> Self {
        let mut status = Self { cluster: config.cluster.clone(), ..Self::default() };
        status.read_stream(config, &State::default(), http).await;
        status
    }

    async fn read_stream(&mut self, config: &Config, state: &State, http: &Http) {
        if let Some(layout) = state.layout.clone().or_else(|| Layout::of_file(config)) {
            let reading = StreamReading::take(config, state, &layout, http, Detail::Backlogs).await;
            self.add_stream(state, &layout, &reading);
        }
    }

    /// The status without the shards, sources and homes, which need a reading of the nsqds.
    pub fn of_records(config: &Config, state: &State, now: i64) -> Self {
        let mut events = Vec::from_iter(state.events.values());
        events.sort_by_key(|event| Reverse(event.number));
        let restarts = events.iter().filter(|event| {
            event.kind == EventKind::Restart
                && now - ((event.at_ms / 1000) as i64) < RESTART_SHOWN_SECONDS
        });
        let mut notices = NoticeList::default();
        restarts.for_each(|event| notices.push(NoticeKind::Restart, event.text.clone()));
        let events = events.into_iter().map(|event| EventStatus {
            time: rfc3339((event.at_ms / 1000) as i64),
            kind: event.kind.clone(),
            text: event.text.clone(),
        });
        Self {
            cluster: config.cluster.clone(),
            leader: state.leader.as_ref().map(|leader| leader.id.clone()),
            leader_address: state.primary.as_ref().and_then(|it| it.address.clone()),
            leader_epoch: state.primary.as_ref().map(|it| it.epoch),
            layout: state.layout.clone(),
            paused: state.controls.paused,
            paused_shards: state.controls.paused_shards.iter().copied().collect(),
            draining: state.controls.draining,
            routing: state.is_held(Role::Router),
            outside_consumers: Some(state.has_outside_consumers(config.handler.kind)),
            cordoned: state.controls.cordoned.iter().cloned().collect(),
            members: state
                .members
                .iter()
                .map(|(id, member)| MemberStatus::of(id, member, state, config))
                .collect(),
            requirements: RequirementStatus::all(state),
            reshard: state.reshard.as_ref().map(|it| ReshardStatus {
                from: it.from.shard_count.get(),
                to: it.to.shard_count.get(),
                step: it.step,
                detail: it.detail.clone(),
            }),
            jobs: JobStatus::all(config, state, now),
            etcd_room: state.members.values().find_map(|member| member.report.etcd_room),
            events: events.collect(),
            notices,
            ..Self::default()
        }
    }

    fn add_stream(&mut self, state: &State, layout: &Layout, reading: &StreamReading) {
        let mut backlogs = Backlogs::new(reading, layout);
        self.shard_count = layout.shard_count.get();
        for shard in layout.shards() {
            let (topic, home, claim) =
                (layout.topic(shard), layout.home(shard), state.owner(Role::Shard(shard)));
            if claim.is_none() && self.outside_consumers == Some(false) {
                self.unowned_shards.push(shard);
            }
            let (backlog, parked) = backlogs.of_shard(layout, shard, state).unzip();
            self.shards.push(ShardStatus {
                shard,
                home: home.to_string(),
                owner: claim.map(|claim| claim.holder.id.clone()),
                epoch: claim.map(|claim| claim.epoch),
                backlog,
                parked,
                paused: state.controls.pauses(shard),
                topic,
            });
        }
        for source in &reading.sources {
            let backlog = backlogs.of_source(source);
            self.sources.push(SourceStatus {
                nsqd: source.nsqd.to_string(),
                topic: source.topic.clone(),
                backlog,
            });
        }
        let homes = layout
            .homes
            .iter()
            .map(|it| HomeStatus { home: it.to_string(), up: backlogs.answers(it) });
        self.homes = homes.collect();
        self.http_addresses =
            reading.stats.keys().map(|it| (it.to_string(), it.http.to_string())).collect();
        backlogs.notices.into_iter().for_each(|text| self.notices.push(NoticeKind::Nsqd, text));
    }

    pub fn redact(mut self) -> Self {
        self.redacted_notices = self.problems().len();
        for member in &mut self.members {
            member.notices = NoticeList::default();
            member.activity.stuck_keys.clear();
            member.activity.busiest_keys.clear();
        }
        self.reshard.iter_mut().for_each(|reshard| reshard.detail.clear());
        self.jobs.iter_mut().flat_map(|job| &mut job.history).for_each(|run| run.output.clear());
        Self { events: Vec::new(), notices: NoticeList::default(), redacted: true, ..self }
    }
}

impl MemberStatus {
    fn of(id: &str, member: &MemberRecord, state: &State, config: &Config) -> Self {
        let report = member.report.clone();
        Self {
            id: id.to_owned(),
            shards: report.shards,
            consumes: report.consumes,
            leaving: report.leaving,
            cordoned: state.is_cordoned(id),
            unfit: report.unfit,
            admin: report.admin,
            version: member.report.version().to_owned(),
            capabilities: report.capabilities.into_iter().collect(),
            locked_out: state.is_locked_out(id),
            unreachable: report.reach.unreachable.iter().map(Nsqd::to_string).collect(),
            cut_off_from: cut_off_from(state, &report.reach)
                .into_iter()
                .map(Nsqd::to_string)
                .collect(),
            handler_in_doubt: report.handler_in_doubt,
            cordon_warning: cordon::warning(config, state, id),
            notices: report.notices,
            activity: report.activity.unwrap_or_default(),
        }
    }
}
