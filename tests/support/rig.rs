//! A whole cluster under load: etcd, lookupd, a source nsqd, a home nsqd and recording members.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, File};
use std::ops::Range;
use std::path::PathBuf;
use std::process::Command;

use rustix::process::{Pid, Signal};
use serde_json::Value;

use super::build::Build;
use super::history::{self, Allowed, Call, Freeze, Violation};
use super::member::Member;
use super::process::{Process, Scratch, free_address};
use super::producer::{KEYS, Producer, evenly};
use super::proxy::{Link, Proxy};
use super::servers::{self, Etcd, NO_FSYNC, Server};
use super::{get, unix_nanos, wait_for, wait_until};

pub const SHARD_TOPICS: &str = "test.shard.";

#[derive(Clone, Copy)]
pub struct Setup {
    pub shards: usize,
    pub is_packed: bool,
    pub ttl: u64,
    pub etcd_nodes: usize,
    pub etcd_flags: &'static [&'static str],
    /// The program of the source and the home, such as `nsqd-1.2.1`.
    pub nsqd: &'static str,
    pub source_flags: &'static [&'static str],
    pub home_flags: &'static [&'static str],
    /// More lines for the config file.
    pub settings: &'static str,
    /// Whether members reach the home's TCP port through [`Rig::home_proxy`].
    pub proxied_home: bool,
}

impl Setup {
    /// For faults. A busy test machine may cost a lease, which those tests tolerate.
    pub const QUICK: Self = Self {
        shards: 6,
        is_packed: false,
        ttl: 2,
        etcd_nodes: 1,
        etcd_flags: &[NO_FSYNC],
        nsqd: "nsqd",
        source_flags: &[],
        home_flags: &[],
        settings: "",
        proxied_home: false,
    };
    /// For runs that must have no duplicate, and so no lost lease.
    pub const STEADY: Self = Self { ttl: 5, ..Self::QUICK };
    /// For runs with no crash, which need no lease to end. It outlasts a starved machine.
    pub const PLANNED: Self = Self { ttl: 15, ..Self::QUICK };
}

/// A command that runs beside the test.
pub struct Launched {
    pub process: Process,
    stdout: PathBuf,
}

impl Launched {
    pub fn printed(&self) -> String {
        fs::read_to_string(&self.stdout).unwrap()
    }

    #[track_caller]
    pub fn output(mut self) -> String {
        assert!(self.process.exit().success(), "{}{}", self.printed(), self.process.log());
        self.printed()
    }

    #[track_caller]
    pub fn error(mut self) -> String {
        assert_eq!(self.process.exit().code(), Some(1), "{}", self.printed());
        self.process.log()
    }
}

pub struct Rig {
    pub members: BTreeMap<String, Member>,
    producer: Option<Producer>,
    pub home_proxy: Proxy,
    pub home: Server,
    /// Those that [`Self::add_home`] started.
    pub more_homes: Vec<Server>,
    pub source: Server,
    /// Those that [`Self::add_source`] started.
    pub more_sources: Vec<Server>,
    pub lookupd: Server,
    pub etcd: Etcd,
    pub setup: Setup,
    pub allowed: Allowed,
    /// `http` or `nsq`, for members started from now on. The default is `TEST_HANDLER`, or the library.
    pub handler: Option<String>,
    /// For members started from now on.
    pub build: Build,
    /// Whether members started from now on reach each nsqd through proxies of their own.
    pub proxied_nsqds: bool,
    /// The way to etcd of members started from now on.
    pub etcd_link: Link,
    /// The key of each message. Those from [`KEYS`] upwards are the ones that can be in trouble.
    pub key_of: fn(u64) -> u64,
    /// The (nsqd, topic) pairs that messages go to at random. With none they go to [`Self::source`].
    pub scattered_over: Vec<(String, String)>,
    pub config: PathBuf,
    published: u64,
    /// Every member ever started. The index is its number in the history.
    started: Vec<Pid>,
    frozen: BTreeSet<String>,
    pub scratch: Scratch,
}

impl Rig {
    /// The servers alone.
    pub fn new(setup: Setup) -> Self {
        let scratch = Scratch::new();
        let etcd = Etcd::start_with(&scratch, setup.etcd_nodes, setup.etcd_flags);
        let lookupd = servers::lookupd(&scratch, "lookupd");
        let source = servers::nsqd_of(
            setup.nsqd,
            &scratch,
            "source",
            &[&["--lookupd-tcp-address", &lookupd.tcp], setup.source_flags].concat(),
        )
        .once_linked_to(&lookupd);
        let home = servers::nsqd_of(setup.nsqd, &scratch, "home", setup.home_flags);
        let home_proxy = Proxy::to(&home.tcp);
        let config = format!(
            "cluster: test\netcd: {{endpoints: {:?}, lease_ttl: {}s}}\n\
             nsq: {{nsqd: [{{tcp: '{}', http: '{}'}}], lookupd: ['{}']}}\n\
             source: {{topics: [in]}}\nshards: {{count: {}{}}}\nhandler: {{type: stdout}}\n{}",
            Vec::from_iter(etcd.nodes.iter().map(|node| &node.tcp)),
            setup.ttl,
            if setup.proxied_home { &home_proxy.address } else { &home.tcp },
            home.http,
            lookupd.http,
            setup.shards,
            if setup.is_packed || std::env::var("TEST_PACKED").is_ok() {
                ", format: packed"
            } else {
                ""
            },
            setup.settings,
        );
        let (config, allowed) = (scratch.write("config.yaml", config), Allowed::default());
        let members = BTreeMap::new();
        Self {
            members,
            producer: None,
            home_proxy,
            home,
            more_homes: Vec::new(),
            source,
            more_sources: Vec::new(),
            lookupd,
            etcd,
            setup,
            allowed,
            handler: std::env::var("TEST_HANDLER").ok().filter(|it| !it.is_empty()),
            build: Build::ThisTree,
            proxied_nsqds: false,
            etcd_link: Link::Open,
            key_of: evenly,
            scattered_over: Vec::new(),
            config,
            published: 0,
            started: Vec::new(),
            frozen: BTreeSet::new(),
            scratch,
        }
    }

    /// A settled cluster that `a` leads, with `b`, `c` and so on, under a steady load.
    pub fn running(setup: Setup, members: usize) -> Self {
        let mut rig = Self::new(setup);
        rig.run(members);
        rig
    }

    /// The same, on servers that the test has arranged.
    pub fn run(&mut self, members: usize) {
        self.start("a");
        self.settle();
        ('b'..).take(members - 1).for_each(|id| self.start(&id.to_string()));
        self.settle();
        self.produce(1000);
        self.wait_for_flow();
    }

    /// Starts an nsqd and lists it last in the file.
    pub fn add_home(&mut self) {
        let name = format!("home{}", self.more_homes.len() + 1);
        let home = servers::nsqd(&self.scratch, &name, &[]);
        self.edit_config("], lookupd", &format!(", {}], lookupd", home.as_yaml()));
        self.more_homes.push(home);
    }

    /// Starts an nsqd with an empty source topic, which lookupd lists.
    pub fn new_source(&self, name: &str) -> Server {
        let source = servers::listed_nsqd(&self.scratch, name, &self.lookupd);
        source.order("/topic/create?topic=in");
        source
    }

    /// The same, kept in [`Self::more_sources`].
    pub fn add_source(&mut self) {
        let source = self.new_source(&format!("source{}", self.more_sources.len() + 1));
        self.more_sources.push(source);
    }

    /// From now on each message goes to any of `topics` on any of `nsqds` sources, with the file
    /// saying `order`. The first topic is `in`, and the others are `in1`, `in2` and so on.
    pub fn scatter(&mut self, nsqds: usize, topics: usize, order: &str) {
        let topics = Vec::from_iter(
            ["in".to_owned()].into_iter().chain((1..topics).map(|n| format!("in{n}"))),
        );
        self.edit_config("topics: [in]", &format!("topics: [{}], {order}", topics.join(", ")));
        (1..nsqds).for_each(|_| self.add_source());
        let mut all = Vec::new();
        for source in self.sources() {
            topics.iter().for_each(|topic| source.order(&format!("/topic/create?topic={topic}")));
            all.extend(topics.iter().map(|topic| (source.tcp.clone(), topic.clone())));
        }
        for topic in &topics {
            let listing = || get(&self.lookupd.http, &format!("/lookup?topic={topic}"));
            let count = || listing().map(|it| it.matches("tcp_port").count());
            wait_until("lookupd to list every source", || count() == Some(nsqds));
        }
        self.scattered_over = all;
    }

    pub fn sources(&self) -> impl Iterator<Item = &Server> {
        [&self.source].into_iter().chain(&self.more_sources)
    }

    pub fn homes(&self) -> impl Iterator<Item = &Server> {
        [&self.home].into_iter().chain(&self.more_homes)
    }

    pub fn start(&mut self, id: &str) {
        let member = self.spawn(id, &[]);
        assert!(self.members.insert(id.to_owned(), member).is_none());
    }

    /// A member that the rig does not count among its own, though its calls are judged.
    pub fn spawn(&mut self, id: &str, variables: &[(&str, &str)]) -> Member {
        let mut command = self.build.recorder();
        if let Some(handler) = &self.handler {
            let address = free_address();
            command
                .env("NSQSHARD_HANDLER__TYPE", handler)
                .env("NSQSHARD_HANDLER__LISTEN", &address);
            command.env("NSQSHARD_HANDLER__URL", format!("http://{address}/"));
        }
        command.arg(&self.config).arg(id).arg(self.gate(id)).envs(variables.iter().copied());
        let number = self.started.len();
        command.stdout(File::create(self.scratch.path(&format!("{number}.calls"))).unwrap());
        let log = self.scratch.path(&format!("{number}-{id}.log"));
        let member = if self.proxied_nsqds {
            let ports = self.homes().chain(self.sources()).flat_map(|it| [&it.tcp, &it.http]);
            let ports = ports.chain([&self.home_proxy.address]);
            Member::start_behind_proxies(&mut command, &self.etcd, ports, log)
        } else {
            Member::start(&mut command, &self.etcd, self.etcd_link, log)
        };
        self.started.push(member.process.pid());
        member
    }

    /// The real binary, with this cluster's config.
    pub fn command(&self, arguments: &[&str]) -> Command {
        self.command_of(Build::ThisTree, arguments)
    }

    pub fn command_of(&self, build: Build, arguments: &[&str]) -> Command {
        let mut command = build.nsqshard();
        command.arg("--config").arg(&self.config).args(arguments);
        command
    }

    /// The stdout of a command that must succeed.
    #[track_caller]
    pub fn output(&self, arguments: &[&str]) -> String {
        self.launch(&mut self.command(arguments)).output()
    }

    /// The stderr of a command that must fail.
    #[track_caller]
    pub fn error(&self, arguments: &[&str]) -> String {
        self.launch(&mut self.command(arguments)).error()
    }

    pub fn launch(&self, command: &mut Command) -> Launched {
        let name = format!("command-{:08x}", fastrand::u32(..));
        let stdout = self.scratch.path(&format!("{name}.out"));
        command.stdout(File::create(&stdout).unwrap());
        Launched { process: Process::start(command, stdout.with_extension("log")), stdout }
    }

    #[track_caller]
    pub fn edit_config(&self, old: &str, new: &str) {
        self.scratch.edit(&self.config, old, new);
    }

    /// In the file alone.
    pub fn switch_format(&mut self) {
        self.setup.is_packed ^= true;
        match self.setup.is_packed {
            true => self.edit_config("}\nhandler:", ", format: packed}\nhandler:"),
            false => self.edit_config(", format: packed", ""),
        }
    }

    /// Returns what the command printed.
    #[track_caller]
    pub fn reshard(&mut self, shards: usize, flags: &[&str]) -> String {
        let printed = self.output(&[&["reshard", &shards.to_string()], flags].concat());
        self.await_reshard();
        assert_eq!(self.setup.shards, shards);
        printed
    }

    /// Waits until no reshard is under way, and takes the count that is then stored.
    #[track_caller]
    pub fn await_reshard(&mut self) {
        wait_until("the reshard to end", || {
            matches!(self.etcd.record("reshard")["step"].as_str(), None | Some("done" | "failed"))
        });
        self.setup.shards = self.etcd.record("layout")["shard_count"].as_u64().unwrap() as usize;
    }

    #[track_caller]
    pub fn stop(&mut self, id: &str) {
        assert!(self.members.remove(id).unwrap().process.terminate().success());
    }

    pub fn kill(&mut self, id: &str) {
        self.members.remove(id).unwrap();
        self.frozen.remove(id);
        self.allowed.duplicates = true;
    }

    pub fn freeze(&mut self, id: &str) {
        self.members[id].process.freeze();
        self.frozen.insert(id.to_owned());
        self.allowed.duplicates = true;
    }

    #[track_caller]
    pub fn thaw(&mut self, id: &str) {
        assert!(self.frozen.remove(id), "{id} is not frozen");
        let process = &self.members[id].process;
        let threads = std::thread::available_parallelism().unwrap().get().min(self.setup.shards);
        self.allowed.freezes.push(Freeze {
            member: self.started.iter().rposition(|&pid| pid == process.pid()).unwrap(),
            thawed: unix_nanos(),
            // Through a socket, every call in progress may be on its way.
            calls: if self.handler.is_some() { 64 } else { threads },
        });
        process.signal(Signal::CONT);
    }

    pub fn thaw_all(&mut self) {
        self.frozen.clone().iter().for_each(|id| self.thaw(id));
    }

    /// Makes a member's handler calls wait, until [`Self::unblock`].
    pub fn block(&self, id: &str) {
        fs::write(self.gate(id), "").unwrap();
    }

    /// The same for the calls from message `n` on.
    pub fn block_from(&self, id: &str, n: u64) {
        fs::rename(self.scratch.write("next.gate", format!("{n}..")), self.gate(id)).unwrap();
    }

    /// The same for the call of message `n` alone.
    pub fn block_message(&self, id: &str, n: u64) {
        fs::rename(self.scratch.write("next.gate", n.to_string()), self.gate(id)).unwrap();
    }

    /// Makes a member's `http` or `nsq` handler act as if its database were down, until
    /// [`Self::unblock`].
    pub fn fail_calls(&self, id: &str) {
        fs::rename(self.scratch.write("next.gate", "down"), self.gate(id)).unwrap();
    }

    /// Makes a member's handler calls keep their threads busy, until [`Self::unblock`].
    pub fn spin(&self, id: &str) {
        fs::rename(self.scratch.write("next.gate", "spin"), self.gate(id)).unwrap();
    }

    pub fn unblock(&self, id: &str) {
        fs::remove_file(self.gate(id)).unwrap();
    }

    /// What every member's handler does with the keys from [`KEYS`] upwards: `fail`, `fail slowly`,
    /// `unavailable` or `slow`.
    pub fn trouble_keys(&self, trouble: &str) {
        let next = self.scratch.write("next.trouble", format!("{KEYS} {trouble}"));
        fs::rename(next, self.scratch.path("trouble")).unwrap();
    }

    pub fn heal_keys(&self) {
        fs::write(self.scratch.path("trouble"), "").unwrap();
    }

    fn gate(&self, id: &str) -> PathBuf {
        self.scratch.path(&format!("{id}.gate"))
    }

    #[track_caller]
    pub fn wait_until_holding(&self, id: &str, messages: u64) {
        let held = || self.members[id].metric("held_messages{stage=\"worker\"}");
        wait_until("messages to be held", || held() >= messages as f64);
    }

    pub fn produce(&mut self, rate: u64) {
        self.stop_producing();
        self.producer = Some(self.start_producer(self.published..u64::MAX, rate));
    }

    fn start_producer(&self, numbers: Range<u64>, rate: u64) -> Producer {
        match &self.scattered_over[..] {
            [] => Producer::start(&self.source.tcp, numbers, rate, self.key_of),
            sources => Producer::scattered(sources, numbers, rate, self.key_of),
        }
    }

    /// For measuring latency.
    pub fn produce_over_http(&mut self, rate: u64) {
        self.stop_producing();
        let numbers = self.published..u64::MAX;
        self.producer = Some(Producer::over_http(&self.source.http, numbers, rate, self.key_of));
    }

    pub fn publish(&mut self, count: u64) {
        self.stop_producing();
        self.published =
            self.start_producer(self.published..self.published + count, 1 << 30).finish();
    }

    pub fn stop_producing(&mut self) {
        self.published = self.producer.take().map_or(self.published, Producer::stop);
    }

    pub fn position(&self) -> u64 {
        self.producer.as_ref().map_or(self.published, Producer::position)
    }

    /// For faults that destroy data inside nsqd: excuses what may have reached the home by now.
    pub fn excuse_losses_so_far(&mut self) {
        (self.allowed.missing, self.allowed.duplicates) = (0..self.position(), true);
    }

    pub fn status(&self) -> Value {
        let read = || {
            serde_json::from_slice(&self.command(&["status", "--json"]).output().unwrap().stdout)
                .ok()
        };
        wait_for("the status", read)
    }

    #[track_caller]
    pub fn wait_for_notice(&self, text: &str) {
        wait_until(&format!("{text:?} in the status"), || self.status().to_string().contains(text));
    }

    pub fn leader(&self) -> String {
        wait_for("a leader", || self.etcd.record("leader")["id"].as_str().map(str::to_owned))
    }

    /// Waits until the rig's members, and no others, consume every shard once and evenly, with the
    /// leader consuming only if it is alone. Returns each shard's owner and epoch.
    #[track_caller]
    pub fn settle(&self) -> Vec<(String, u64)> {
        wait_for("the cluster to settle", || {
            let status = self.status();
            let (members, leader) = (status["members"].as_array()?, status["leader"].as_str()?);
            let owner = |shard: &Value| {
                Some((shard["owner"].as_str()?.to_owned(), shard["epoch"].as_u64()?))
            };
            let owners: Vec<_> =
                status["shards"].as_array()?.iter().map(owner).collect::<Option<_>>()?;
            let workers = members.len().max(2) - 1;
            let is_settled = |member: &Value| {
                let owned = (0..owners.len())
                    .filter(|&shard| member["id"] == owners[shard].0)
                    .collect::<Vec<_>>();
                let fair = if member["id"] == leader && members.len() > 1 {
                    0..=0
                } else {
                    owners.len() / workers..=owners.len().div_ceil(workers)
                };
                member["consumes"] == true
                    && fair.contains(&owned.len())
                    && member["shards"] == Value::from(owned)
            };
            let same_members =
                members.iter().map(|member| member["id"].as_str().unwrap()).eq(self.members.keys());
            (same_members && members.iter().all(is_settled)).then_some(owners)
        })
    }

    /// Waits until every shard has handled a message that was published after this call.
    #[track_caller]
    pub fn wait_for_flow(&self) {
        let from = self.position();
        let mut offsets = vec![0; self.started.len()];
        let mut flowing = vec![false; self.setup.shards];
        wait_until("messages to flow on every shard", || {
            for (member, offset) in offsets.iter_mut().enumerate() {
                let calls = history::parse(member, &self.read_calls(member, offset));
                calls
                    .iter()
                    .filter(|call| call.n >= from && call.end.is_some())
                    .for_each(|call| flowing[call.shard as usize] = true);
            }
            flowing.iter().all(|&flows| flows)
        });
    }

    /// The whole lines from `offset` on, which is moved past them.
    fn read_calls(&self, member: usize, offset: &mut usize) -> String {
        let log = fs::read_to_string(self.scratch.path(&format!("{member}.calls"))).unwrap();
        let start = std::mem::replace(offset, log.rfind('\n').map_or(0, |last| last + 1));
        log[start..*offset].to_owned()
    }

    pub fn calls(&self) -> Vec<Call> {
        (0..self.started.len())
            .flat_map(|member| history::parse(member, &self.read_calls(member, &mut 0)))
            .collect()
    }

    /// Stops the load, and waits for nsqd to be empty and to have no shelf left.
    #[track_caller]
    pub fn run_dry(&mut self) {
        self.stop_producing();
        // Twice, since a message that is moving inside nsqd can be missed once.
        let is_empty = || {
            self.sources().all(|it| it.backlog("in") == 0)
                && self.homes().all(|it| it.backlog(SHARD_TOPICS) == 0)
        };
        wait_until("every message to be finished", || is_empty() && is_empty());
        wait_until("the shelves to go", || {
            self.homes().chain(self.sources()).all(|it| it.shelves().is_empty())
        });
    }

    pub fn judge(&self) -> (Vec<Call>, Vec<Violation>) {
        let calls = self.calls();
        let violations = history::check(self.published, &self.key_of, &calls, &self.allowed);
        (calls, violations)
    }

    /// Waits for the cluster to converge and run dry, then judges the whole history.
    #[track_caller]
    pub fn verify(&mut self) -> Vec<Call> {
        self.settle();
        self.run_dry();
        assert!(
            self.members.values_mut().all(|member| member.process.is_running()),
            "a member exited"
        );
        let (calls, violations) = self.judge();
        assert!(self.published > 0, "nothing was published");
        assert!(
            violations.is_empty(),
            "{} violations: {:?}",
            violations.len(),
            &violations[..violations.len().min(20)]
        );
        calls
    }
}
