//! Many members in this process, on a real etcd and one home that has the shard topics already.

use std::collections::BTreeMap;
use std::time::Duration;

use nsqshard::{Config, Error, Member};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use serde_json::Value;
use tokio::runtime::Runtime;
use tokio::sync::oneshot;
use tokio::task::JoinHandle;

use super::process::Scratch;
use super::rig::SHARD_TOPICS;
use super::servers::{self, Etcd, Server};
use super::{wait_until, wait_up_to};

/// Fifty members share the cores here, and a debug build is slow.
const PATIENCE: Duration = Duration::from_secs(180);

/// Each shard's owner and epoch.
pub type Owners = Vec<(String, u64)>;

struct Running {
    stop: oneshot::Sender<()>,
    task: JoinHandle<Result<(), Error>>,
}

pub struct Crowd {
    runtime: Runtime,
    members: BTreeMap<String, Running>,
    config: Config,
    shards: usize,
    pub home: Server,
    pub etcd: Etcd,
    _scratch: Scratch,
}

impl Crowd {
    /// The servers alone. Every member will consume, the leader too.
    pub fn new(shards: usize, ttl: u64) -> Self {
        let limit = getrlimit(Resource::Nofile);
        setrlimit(Resource::Nofile, Rlimit { current: limit.maximum, ..limit }).unwrap();
        let scratch = Scratch::new();
        let (etcd, home) = (Etcd::start(&scratch, 1), servers::home_of(&scratch, shards, &[]));
        let config = Config::from_yaml(&format!(
            "cluster: test\netcd: {{endpoints: ['{}'], lease_ttl: {ttl}s}}\nnsq: {{nsqd: [{}]}}\n\
             source: {{topics: [in]}}\nshards: {{count: {shards}}}\nhandler: {{type: discard}}\n\
             leader_consumes: always\nadmin: {{listen: '127.0.0.1:0'}}\n",
            etcd.nodes[0].tcp,
            home.as_yaml(),
        ));
        let (runtime, members) = (Runtime::new().unwrap(), BTreeMap::new());
        Self { runtime, members, config: config.unwrap(), shards, home, etcd, _scratch: scratch }
    }

    pub fn start(&mut self, id: &str) {
        let (stop, stopped) = oneshot::channel();
        let member = Member::new(self.config.clone()).id(id);
        let task = self.runtime.spawn(member.run_until(async { _ = stopped.await }));
        self.members.insert(id.to_owned(), Running { stop, task });
    }

    pub fn stop(&mut self, id: &str) {
        let Running { stop, task } = self.members.remove(id).unwrap();
        drop(stop);
        self.runtime.block_on(task).unwrap().unwrap();
    }

    pub fn a_follower(&self) -> String {
        let leader = self.etcd.record("leader");
        self.members.keys().find(|id| leader["id"] != **id).unwrap().clone()
    }

    /// Waits until the members have even shares, and nsqd has a client for every shard.
    #[track_caller]
    pub fn settle(&self) -> Owners {
        let owners = wait_up_to(PATIENCE, "every shard to be owned", || self.settled_owners());
        let clients = || self.home.total(SHARD_TOPICS, "client_count");
        wait_until("every shard to be read", || clients() == self.shards as u64);
        owners
    }

    fn settled_owners(&self) -> Option<Owners> {
        let (assignments, reports) =
            (self.etcd.records("assignments"), self.etcd.records("members"));
        let fair = self.shards / self.members.len()..=self.shards.div_ceil(self.members.len());
        let mut owners = vec![None; self.shards];
        for (id, assignment) in &assignments {
            let grants = assignment["shards"].as_array()?;
            let granted = Value::from_iter(grants.iter().map(|grant| grant["shard"].clone()));
            if !fair.contains(&grants.len()) || reports.get(id)?["shards"] != granted {
                return None;
            }
            for grant in grants {
                let owner = Some((id.clone(), grant["epoch"].as_u64()?));
                assert_eq!(
                    std::mem::replace(&mut owners[grant["shard"].as_u64()? as usize], owner),
                    None
                );
            }
        }
        assignments.keys().eq(self.members.keys()).then(|| owners.into_iter().collect())?
    }

    /// Counts the keys that `change` writes or deletes, heartbeats aside.
    pub fn writes_of(&mut self, change: impl FnOnce(&mut Self)) -> u64 {
        let before = self.etcd.versions();
        change(self);
        let after = self.etcd.versions();
        let counts = |key: &&String| !key.contains("/members/") && !key.contains("/beats/");
        let written = |key| after[key] - before.get(key).unwrap_or(&0);
        let deleted = before.keys().filter(counts).filter(|key| !after.contains_key(*key));
        after.keys().filter(counts).map(written).sum::<u64>() + deleted.count() as u64
    }
}

/// The shards that were granted anew.
pub fn moved(before: &Owners, after: &Owners) -> Vec<usize> {
    (0..before.len()).filter(|&shard| before[shard] != after[shard]).collect()
}
