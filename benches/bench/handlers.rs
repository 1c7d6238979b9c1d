//! Handlers that do real calls, each beside a stock consumer that keeps no order.

use std::time::Duration;

use nsqshard::{Config, Member};

use crate::stand::{CHANNEL, IN_MEMORY, KEYS, Stand};
use crate::support::metrics::metric;
use crate::support::process::{Process, free_address, go_program, tool};
use crate::support::{get, let_pass, wait_until};
use crate::{Target, median, row};

/// The benchmark runs itself with this and a config file, to be a member that uses the library.
pub const SLEEPER: &str = "--be-a-member-whose-handler-takes-10ms";

pub fn sleeper(config: &str) {
    let member = Member::new(Config::load(config).unwrap()).id("a").handler(async |_| {
        tokio::time::sleep(Duration::from_millis(10)).await;
        Ok(())
    });
    tokio::runtime::Runtime::new().unwrap().block_on(member.run()).unwrap();
}

fn go_peer(stand: &Stand, flags: &[&str]) -> Process {
    Process::start(go_program("benches/peer").args(flags), stand.scratch.path("go.log"))
}

fn web_server(stand: &Stand) -> (Process, String) {
    let address = free_address();
    let server = go_peer(stand, &["-serve", &address]);
    wait_until("the web server", || get(&address, "/").is_some());
    (server, format!("http://{address}/"))
}

#[derive(Clone, Copy)]
struct Backlog {
    count: u64,
    keys: u64,
}

impl Backlog {
    fn of(count: u64) -> Self {
        Self { count, keys: KEYS }
    }

    fn stand(self) -> Stand {
        let mut stand = Stand::new(IN_MEMORY);
        stand.keys = self.keys;
        stand
    }

    fn our_rate<A>(self, start: impl Fn(&Stand) -> A) -> f64 {
        let stand = self.stand();
        let _running = start(&stand);
        stand.wait_for_shards();
        stand.fill(self.count, 200);
        stand.time(self.count, || metric(&stand.admin, "handled_messages_total") as u64)
    }

    fn peer_rate<B>(self, start: impl Fn(&Stand) -> B) -> f64 {
        let stand = self.stand();
        let _running = start(&stand);
        stand.wait_for_reader();
        stand.fill(self.count, 200);
        stand.time(self.count, || self.count - stand.nsqd.backlog("in"))
    }

    fn race<A, B>(
        self,
        ours: impl Fn(&Stand) -> A,
        peer: impl Fn(&Stand) -> B,
    ) -> (f64, Option<f64>) {
        alternate(|| self.our_rate(&ours), || self.peer_rate(&peer))
    }
}

/// The medians of three rounds.
fn alternate(ours: impl Fn() -> f64, peer: impl Fn() -> f64) -> (f64, Option<f64>) {
    let (ours, peers): (Vec<_>, Vec<_>) = (0..3).map(|_| (ours(), peer())).unzip();
    (median(ours), Some(median(peers)))
}

/// A member with the `http` handler, and a server for it to post to `path`.
fn posting(stand: &Stand, path: &str, setting: (&str, &str)) -> [Process; 2] {
    let (server, url) = web_server(stand);
    [stand.member(&[("TYPE", "http"), ("URL", &format!("{url}{path}")), setting]), server]
}

fn nsq_to_http(stand: &Stand) -> [Process; 2] {
    let (server, url) = web_server(stand);
    [stand.tool("nsq_to_http", &["--post", &url, "-n=100"]), server]
}

pub fn rates() {
    let sleeper = |stand: &Stand| stand.own_program(SLEEPER, &[("CONCURRENCY", "256")]);
    let (ours, peer) = Backlog::of(80_000).race(sleeper, |stand| {
        go_peer(stand, &["-nsqd", &stand.nsqd.tcp, "-handlers=256", "-work=10ms"])
    });
    row("A 10 ms handler at concurrency 256, beside go-nsq, messages/s", ours, peer, Target::None);
    row("The same, % of the ideal 25,600", ours / 256.0, None, Target::AtLeast(85.0));

    let http = |stand: &Stand| posting(stand, "", ("CONCURRENCY", "100"));
    let (ours, peer) = Backlog::of(50_000).race(http, nsq_to_http);
    row("`http`, beside `nsq_to_http`, messages/s", ours, peer, Target::AtLeast(1.0));

    let through = |stand: &Stand| {
        let listen = free_address();
        (
            stand.member(&[("TYPE", "nsq"), ("LISTEN", &listen), ("CONCURRENCY", "2500")]),
            go_peer(stand, &["-nsqd", &listen]),
        )
    };
    let (ours, peer) =
        Backlog::of(300_000).race(through, |stand| go_peer(stand, &["-nsqd", &stand.nsqd.tcp]));
    row(
        "go-nsq through the `nsq` handler, beside straight from nsqd, messages/s",
        ours,
        peer,
        Target::AtLeast(0.7),
    );
}

pub fn batches() {
    const BATCH: (&str, &str) = ("BATCH__MESSAGES", "200");
    let (ours, peer) = alternate(
        || Backlog::of(500_000).our_rate(|stand| posting(stand, "", BATCH)),
        || Backlog::of(50_000).peer_rate(nsq_to_http),
    );
    row(
        "`http` with batches of 200, beside `nsq_to_http`, messages/s",
        ours,
        peer,
        Target::AtLeast(15.0),
    );

    let five_keys = |count, setting| {
        Backlog { count, keys: 5 }.our_rate(|stand| posting(stand, "slow", setting))
    };
    let (ours, singly) =
        alternate(|| five_keys(100_000, BATCH), || five_keys(300, ("CONCURRENCY", "64")));
    row(
        "Five keys and 50 ms for a call, beside no batches, messages/s",
        ours,
        singly,
        Target::None,
    );
    row("The same, messages/s", ours, None, Target::AtLeast(3000.0));

    // On its default flags, but that it finishes the last few messages sooner.
    let nsq_to_file = |stand: &Stand, address: &str| {
        let mut command = tool("nsq_to_file");
        command.args(["--topic=in", "--channel", CHANNEL, "--sync-interval=1s"]);
        command
            .args(["--nsqd-tcp-address", address])
            .arg("--output-dir")
            .arg(stand.scratch.path("files"));
        Process::start(&mut command, stand.scratch.path("nsq_to_file.log"))
    };
    let through = |stand: &Stand| {
        let listen = free_address();
        (stand.member(&[("TYPE", "nsq"), ("LISTEN", &listen), BATCH]), nsq_to_file(stand, &listen))
    };
    let (ours, peer) =
        Backlog { count: 200_000, keys: 100 }.race(through, |it| nsq_to_file(it, &it.nsqd.tcp));
    row(
        "`nsq_to_file` on 100 keys, beside straight from nsqd, messages/s",
        ours,
        peer,
        Target::AtLeast(0.5),
    );
}

pub fn every_key_failing() {
    let stand = Stand::new(IN_MEMORY);
    let (_server, url) = web_server(&stand);
    let member = stand.member(&[("TYPE", "http"), ("URL", &format!("{url}fail"))]);
    stand.wait_for_shards();
    stand.fill(500_000, 200);
    stand.time(500_000, || 500_000 - stand.nsqd.backlog("in"));
    let_pass(10.0);
    row(
        "Every key failing on a backlog of 500,000, messages held",
        metric(&stand.admin, "held_messages"),
        None,
        Target::AtMost(20_000.0),
    );
    row("The same, peak memory, MiB", member.memory("VmHWM"), None, Target::AtMost(64.0));
}
