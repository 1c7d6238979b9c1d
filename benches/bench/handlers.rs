//! Handlers that do real calls, each beside a stock consumer that keeps no order.

use std::time::Duration;

use nsqshard::{Config, Member};

use crate::stand::{IN_MEMORY, Stand};
use crate::support::metrics::metric;
use crate::support::process::{Process, free_address, go_program};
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

/// Median rates of alternating rounds, each contestant on a fresh stand with `count` messages.
fn race<A, B>(
    count: u64,
    ours: impl Fn(&Stand) -> A,
    peer: impl Fn(&Stand) -> B,
) -> (f64, Option<f64>) {
    let round = |_| {
        let stand = Stand::new(IN_MEMORY);
        let running = ours(&stand);
        stand.wait_for_shards();
        stand.fill(count, 200);
        let our_rate = stand.time(count, || metric(&stand.admin, "handled_messages_total") as u64);
        drop((running, stand));

        let stand = Stand::new(IN_MEMORY);
        let _running = peer(&stand);
        stand.wait_for_reader();
        stand.fill(count, 200);
        (our_rate, stand.time(count, || count - stand.nsqd.backlog("in")))
    };
    let (ours, peers): (Vec<_>, Vec<_>) = (0..3).map(round).unzip();
    (median(ours), Some(median(peers)))
}

pub fn rates() {
    let sleeper = |stand: &Stand| stand.own_program(SLEEPER, &[("CONCURRENCY", "256")]);
    let (ours, peer) = race(80_000, sleeper, |stand| {
        go_peer(stand, &["-nsqd", &stand.nsqd.tcp, "-handlers=256", "-work=10ms"])
    });
    row("A 10 ms handler at concurrency 256, beside go-nsq, messages/s", ours, peer, Target::None);
    row("The same, % of the ideal 25,600", ours / 256.0, None, Target::AtLeast(85.0));

    let http = |stand: &Stand| {
        let (server, url) = web_server(stand);
        (stand.member(&[("TYPE", "http"), ("URL", &url), ("CONCURRENCY", "100")]), server)
    };
    let nsq_to_http = |stand: &Stand| {
        let (server, url) = web_server(stand);
        (stand.tool("nsq_to_http", &["--post", &url, "-n=100"]), server)
    };
    let (ours, peer) = race(50_000, http, nsq_to_http);
    row("`http`, beside `nsq_to_http`, messages/s", ours, peer, Target::AtLeast(1.0));

    let through = |stand: &Stand| {
        let listen = free_address();
        (
            stand.member(&[("TYPE", "nsq"), ("LISTEN", &listen), ("CONCURRENCY", "2500")]),
            go_peer(stand, &["-nsqd", &listen]),
        )
    };
    let (ours, peer) = race(300_000, through, |stand| go_peer(stand, &["-nsqd", &stand.nsqd.tcp]));
    row(
        "go-nsq through the `nsq` handler, beside straight from nsqd, messages/s",
        ours,
        peer,
        Target::AtLeast(0.7),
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
