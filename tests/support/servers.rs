//! nsqd, nsqlookupd and etcd, each able to restart on the same addresses and data.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::process::Command;

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Value, json};

use super::process::{Process, Scratch, free_address, tool};
use super::{get, post, wait_for, wait_until};

pub const NO_FSYNC: &str = "--unsafe-no-fsync";

pub struct Server {
    pub process: Process,
    /// Where clients connect.
    pub tcp: String,
    pub http: String,
    pub data: PathBuf,
    command: Command,
}

impl Server {
    fn start(mut command: Command, data: PathBuf, tcp: String, http: String) -> Self {
        std::fs::create_dir_all(&data).unwrap();
        Self {
            process: Process::start(&mut command, data.with_extension("log")),
            tcp,
            http,
            data,
            command,
        }
    }

    /// Starts it again after it was stopped or killed.
    pub fn restart(&mut self) {
        self.process = Process::start(&mut self.command, self.data.with_extension("log"));
    }

    /// Kills it, and starts it again with more flags.
    pub fn restart_with(&mut self, flags: &[&str]) {
        self.process.kill();
        self.command.args(flags);
        self.restart();
    }

    fn once_up(self, path: &str) -> Self {
        wait_until("a server to answer", || get(&self.http, path).is_some());
        self
    }
}

pub fn lookupd(scratch: &Scratch, name: &str) -> Server {
    nsq_server("nsqlookupd", scratch.path(name), &[])
}

pub fn nsqd(scratch: &Scratch, name: &str, flags: &[&str]) -> Server {
    nsqd_of("nsqd", scratch, name, flags)
}

/// An nsqd on its default flags that `lookupd` lists.
pub fn listed_nsqd(scratch: &Scratch, name: &str, lookupd: &Server) -> Server {
    nsqd(scratch, name, &["--lookupd-tcp-address", &lookupd.tcp]).once_linked_to(lookupd)
}

/// `program` is as for [`tool`].
pub fn nsqd_of(program: &'static str, scratch: &Scratch, name: &str, flags: &[&str]) -> Server {
    let data = format!("--data-path={}", scratch.path(name).display());
    nsq_server(program, scratch.path(name), &[&[data.as_str(), "--https-address="], flags].concat())
}

/// An nsqd that starts with the shard topics. Creating each would rewrite its metadata file.
pub fn home_of(scratch: &Scratch, shards: usize, flags: &[&str]) -> Server {
    let topic = |n| json!({"name": format!("test.shard.{n}"), "channels": [{"name": "workers"}]});
    std::fs::create_dir(scratch.path("home")).unwrap();
    let topics = Vec::from_iter((0..shards).map(topic));
    scratch.write("home/nsqd.dat", json!({"topics": topics}).to_string());
    nsqd(scratch, "home", flags)
}

fn nsq_server(program: &'static str, data: PathBuf, flags: &[&str]) -> Server {
    let (tcp, mut command) = (free_address(), tool(program));
    let http = format!("127.0.0.1:{}", tcp.parse::<std::net::SocketAddr>().unwrap().port() + 1);
    command.args(["--broadcast-address=127.0.0.1", "--log-level=warn"]);
    command.args(["--tcp-address", &tcp, "--http-address", &http]).args(flags);
    Server::start(command, data, tcp, http).once_up("/ping")
}

/// What only an nsqd answers.
impl Server {
    pub fn as_yaml(&self) -> String {
        format!("{{tcp: '{}', http: '{}'}}", self.tcp, self.http)
    }

    /// nsqd answers before it has reached lookupd, and a topic created meanwhile gets none of the
    /// channels that lookupd knows. It reports a deletion only once it is past that point.
    pub fn once_linked_to(self, lookupd: &Server) -> Self {
        let is_listed = || get(&lookupd.http, "/topics").map(|topics| topics.contains("linked#"));
        self.order("/topic/create?topic=linked%23ephemeral");
        wait_until("lookupd to hear of a topic", || is_listed() == Some(true));
        self.order("/topic/delete?topic=linked%23ephemeral");
        wait_until("lookupd to hear of its deletion", || is_listed() == Some(false));
        self
    }

    #[track_caller]
    pub fn order(&self, path: &str) {
        wait_for(path, || post(&self.http, path, ""));
    }

    pub fn create(&self, topic: &str, channel: &str) {
        self.order(&format!("/topic/create?topic={topic}"));
        self.order(&format!("/channel/create?topic={topic}&channel={channel}"));
    }

    pub fn publish(&self, topic: &str, body: impl Into<Vec<u8>>) {
        post(&self.http, &format!("/pub?topic={topic}"), body).expect("nsqd takes the message");
    }

    /// Every topic whose name starts with `prefix`.
    pub fn topics(&self, prefix: &str) -> Vec<Value> {
        let stats =
            wait_for("nsqd's stats", || get(&self.http, "/stats?format=json&include_mem=false"));
        let mut stats: Value = serde_json::from_str(&stats).unwrap();
        let mut topics = stats["topics"].as_array_mut().map(std::mem::take).unwrap_or_default();
        topics.retain(|topic| topic["topic_name"].as_str().unwrap().starts_with(prefix));
        topics
    }

    pub fn shelves(&self) -> Vec<Value> {
        let is_shelf = |topic: &Value| topic["topic_name"].as_str().unwrap().contains(".shelf.");
        self.topics("").into_iter().filter(is_shelf).collect()
    }

    /// The sum of a counter over the channels of those topics.
    pub fn total(&self, prefix: &str, counter: &str) -> u64 {
        self.topics(prefix).iter().map(|topic| over_channels(topic, counter)).sum()
    }

    pub fn backlog(&self, prefix: &str) -> u64 {
        let unfinished = |topic: &Value| {
            topic["depth"].as_u64().unwrap()
                + over_channels(topic, "depth")
                + over_channels(topic, "in_flight_count")
        };
        self.topics(prefix).iter().map(unfinished).sum()
    }
}

fn over_channels(topic: &Value, counter: &str) -> u64 {
    topic["channels"]
        .as_array()
        .into_iter()
        .flatten()
        .map(|channel| channel[counter].as_u64().unwrap())
        .sum()
}

fn decoded(base64: &Value) -> String {
    String::from_utf8(BASE64_STANDARD.decode(base64.as_str().unwrap()).unwrap()).unwrap()
}

pub struct Etcd {
    pub nodes: Vec<Server>,
}

impl Etcd {
    /// With no fsync, or another test's disk writes could stall this one's heartbeats.
    pub fn start(scratch: &Scratch, size: usize) -> Self {
        Self::start_with(scratch, size, &[NO_FSYNC])
    }

    pub fn start_with(scratch: &Scratch, size: usize, flags: &[&str]) -> Self {
        let peers: Vec<_> = (0..size).map(|_| format!("http://{}", free_address())).collect();
        let all: Vec<_> =
            peers.iter().enumerate().map(|(n, peer)| format!("etcd{n}={peer}")).collect();
        let node = |(n, peer): (usize, &String)| {
            let (name, client, mut command) = (format!("etcd{n}"), free_address(), tool("etcd"));
            let url = format!("http://{client}");
            command.args([
                "--name",
                &name,
                "--initial-cluster",
                &all.join(","),
                "--log-level=warn",
            ]);
            command.args(["--listen-peer-urls", peer, "--initial-advertise-peer-urls", peer]);
            command.args(["--listen-client-urls", &url, "--advertise-client-urls", &url]);
            command.args(flags).arg("--data-dir").arg(scratch.path(&name));
            Server::start(command, scratch.path(&name), client.clone(), client)
        };
        let nodes: Vec<_> = peers.iter().enumerate().map(node).collect();
        Self { nodes: nodes.into_iter().map(|node| node.once_up("/health")).collect() }
    }

    /// Through etcd's JSON gateway, on any node that answers.
    pub fn call(&self, path: &str, request: &Value) -> Value {
        let ask = |node: &Server| post(&node.http, &format!("/v3/{path}"), request.to_string());
        serde_json::from_str(&wait_for(path, || self.nodes.iter().find_map(ask))).unwrap()
    }

    /// A record of the cluster `test`, or null.
    pub fn record(&self, name: &str) -> Value {
        let found = self.call(
            "kv/range",
            &json!({"key": BASE64_STANDARD.encode(format!("/nsqshard/test/{name}"))}),
        );
        let decode =
            |value| serde_json::from_slice(&BASE64_STANDARD.decode(value).unwrap()).unwrap();
        found["kvs"][0]["value"].as_str().map_or(Value::Null, decode)
    }

    /// Every record of the cluster `test` in a folder such as `members`, by name.
    pub fn records(&self, folder: &str) -> BTreeMap<String, Value> {
        let start = format!("/nsqshard/test/{folder}/");
        let end = BASE64_STANDARD.encode(format!("/nsqshard/test/{folder}0"));
        let range = json!({"key": BASE64_STANDARD.encode(&start), "range_end": end});
        let record = |pair: &Value| {
            let name = decoded(&pair["key"]).split_off(start.len());
            (name, serde_json::from_str(&decoded(&pair["value"])).unwrap())
        };
        self.call("kv/range", &range)["kvs"].as_array().into_iter().flatten().map(record).collect()
    }

    /// Every key in etcd, and how often it has been written.
    pub fn versions(&self) -> BTreeMap<String, u64> {
        let all = json!({"key": "AA==", "range_end": "AA==", "keys_only": true});
        let version = |pair: &Value| {
            (decoded(&pair["key"]), pair["version"].as_str().unwrap().parse().unwrap())
        };
        self.call("kv/range", &all)["kvs"].as_array().into_iter().flatten().map(version).collect()
    }

    pub fn put(&self, key: &str, value: &str) {
        let [key, value] = [key, value].map(|text| BASE64_STANDARD.encode(text));
        self.call("kv/put", &json!({"key": key, "value": value}));
    }

    #[track_caller]
    pub fn delete(&self, key: &str) {
        let answer = self.call("kv/deleterange", &json!({"key": BASE64_STANDARD.encode(key)}));
        assert_eq!(answer["deleted"], "1", "{key} should have existed");
    }

    /// Spares the cluster `test` the wait before its first election.
    pub fn record_an_earlier_leader(&self) {
        let holder = json!({"id": "earlier", "lease": 1, "ttl_ms": 1000});
        let claim = json!({"format": 1, "holder": holder, "epoch": 1, "tenure": "released", "mark": "clean"});
        self.put("/nsqshard/test/leadership", &claim.to_string());
    }

    /// A lease that nobody renews. It ends when a member's would, had that stopped renewing now.
    pub fn grant_lease(&self, ttl: u64) -> Value {
        self.call("lease/grant", &json!({"TTL": ttl}))["ID"].take()
    }

    #[track_caller]
    pub fn wait_for_lease_to_end(&self, lease: &Value) {
        let left = || self.call("lease/timetolive", &json!({"ID": lease}))["TTL"].take();
        wait_until("a lease to end", || left() == "-1");
    }

    #[track_caller]
    pub fn wait_until_gone(&self, id: &str) {
        let is_gone = || self.record(&format!("members/{id}")).is_null();
        wait_until(&format!("{id}'s lease to end"), is_gone);
    }

    pub fn revoke_every_lease(&self) {
        let mut leases =
            self.call("lease/leases", &json!({}))["leases"].as_array().cloned().unwrap_or_default();
        // The leader's last, or this would be a series of elections rather than one fault.
        let leaders = self.record("leader")["lease"].to_string();
        leases.sort_by_key(|lease| lease["ID"] == leaders);
        for lease in leases {
            // It may have ended by itself meanwhile.
            self.nodes
                .iter()
                .find_map(|node| post(&node.http, "/v3/lease/revoke", lease.to_string()));
        }
    }

    pub fn database_bytes(&self) -> u64 {
        self.call("maintenance/status", &json!({}))["dbSize"].as_str().unwrap().parse().unwrap()
    }

    pub fn compact(&self) {
        let revision = &self.call("kv/range", &json!({"key": "AA=="}))["header"]["revision"];
        self.call("kv/compaction", &json!({"revision": revision}));
    }

    pub fn leading_node(&self) -> usize {
        let leads = |node: &Server| {
            let status = post(&node.http, "/v3/maintenance/status", "{}").unwrap_or_default();
            serde_json::from_str(&status)
                .is_ok_and(|status: Value| status["leader"] == status["header"]["member_id"])
        };
        wait_for("an etcd leader", || self.nodes.iter().position(leads))
    }
}
