//! A cluster with etcd alone and one job, `work`, whose command is a shell script.

use std::collections::BTreeMap;
use std::fs;
use std::process::Command;

use serde_json::{Value, json};

use super::member::Member;
use super::outcome::Outcome;
use super::process::{NSQSHARD, Scratch};
use super::proxy::Link;
use super::servers::Etcd;
use super::{wait_for, wait_until};

/// One start of the script.
#[derive(Clone, Debug)]
pub struct Start {
    pub member: String,
    pub fire_time: String,
    pub item: u32,
    pub epoch: u64,
    pub pid: u32,
}

pub struct JobCluster {
    pub members: BTreeMap<String, Member>,
    pub etcd: Etcd,
    ttl: u64,
    pub scratch: Scratch,
}

impl JobCluster {
    /// `a` leads. The script runs in the scratch folder, where `hold NAME` waits for that file.
    pub fn new(ttl: u64, members: &[&str], settings: &str, script: &str) -> Self {
        let scratch = Scratch::new();
        let preamble = r#"hold() { until [ -e "$1" ]; do sleep 0.05; done; }
            echo "$NSQSHARD_MEMBER $NSQSHARD_FIRE_TIME $NSQSHARD_ITEM $NSQSHARD_EPOCH $$" >>starts"#;
        scratch.write("work.sh", format!("{preamble}\n{script}\n"));
        let etcd = Etcd::start(&scratch, 1);
        etcd.record_an_earlier_leader();
        let mut cluster = Self { members: BTreeMap::new(), etcd, ttl, scratch };
        cluster.configure(settings);
        for id in members {
            cluster.start(id);
            wait_until("the job's record", || !cluster.etcd.record("jobs/work").is_null());
        }
        cluster
    }

    /// Replaces the file in one step, as an editor does.
    pub fn configure(&self, settings: &str) {
        let (endpoint, ttl) = (&self.etcd.nodes[0].tcp, self.ttl);
        let config = format!(
            "cluster: test\netcd: {{endpoints: ['{endpoint}'], lease_ttl: {ttl}s}}\n\
             drain_timeout: 1s\njobs: [{{name: work, run: [sh, work.sh], {settings}}}]\n"
        );
        fs::rename(self.scratch.write("new.yaml", config), self.scratch.path("config.yaml"))
            .unwrap();
    }

    pub fn start(&mut self, id: &str) {
        let log = self.scratch.path(&format!("{id}.log"));
        let member =
            Member::start(&mut self.command(&["run", "--id", id]), &self.etcd, Link::Open, log);
        self.members.insert(id.to_owned(), member);
        wait_until("a member to join", || !self.etcd.record(&format!("members/{id}")).is_null());
    }

    pub fn command(&self, arguments: &[&str]) -> Command {
        let mut command = Command::new(NSQSHARD);
        command.current_dir(self.scratch.path("")).args(["--config=config.yaml"]).args(arguments);
        command
    }

    /// What a command that succeeds prints.
    #[track_caller]
    pub fn order(&self, arguments: &[&str]) -> String {
        self.command(arguments).succeeds()
    }

    pub fn job(&self) -> Value {
        let jobs = serde_json::from_str::<Value>(&self.order(&["jobs", "list", "--json"]));
        jobs.unwrap()[0].take()
    }

    /// The newest entry of the history with this outcome.
    #[track_caller]
    pub fn wait_for_entry(&self, outcome: &str) -> Value {
        wait_for(&format!("a run that has {outcome}"), || {
            let history = self.job()["history"].take();
            history.as_array()?.iter().find(|entry| entry["outcome"] == outcome).cloned()
        })
    }

    pub fn starts(&self) -> Vec<Start> {
        let log = fs::read_to_string(self.scratch.path("starts")).unwrap_or_default();
        let parse = |line: &str| {
            let words = Vec::from_iter(line.strip_suffix('\n')?.split(' '));
            Some(Start {
                member: words[0].to_owned(),
                fire_time: words[1].to_owned(),
                item: words[2].parse().unwrap(),
                epoch: words[3].parse().unwrap(),
                pid: words[4].parse().unwrap(),
            })
        };
        log.split_inclusive('\n').filter_map(parse).collect()
    }

    #[track_caller]
    pub fn wait_for_starts(&self, count: usize) -> Vec<Start> {
        wait_for("the job to start", || Some(self.starts()).filter(|it| it.len() >= count))
    }

    /// How many keys etcd holds.
    pub fn keys(&self) -> u64 {
        let all = json!({"key": "AA==", "range_end": "AA==", "count_only": true});
        self.etcd.call("kv/range", &all)["count"].as_str().unwrap().parse().unwrap()
    }
}
