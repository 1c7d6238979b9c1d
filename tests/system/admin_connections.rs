//! Clients that connect to the admin port and then keep the member waiting.

use std::io::{ErrorKind, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::process::Stdio;
use std::thread;

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use crate::standalone::Standalone;
use crate::support::letters::{list_at, store};
use crate::support::process::Process;
use crate::support::{DEADLINE, get, wait_for, wait_until};

/// What a client sends before it falls silent.
const OPENINGS: [&str; 4] = [
    "",
    "GET /healthz HTTP/1.1\r\nHost: loc",
    "POST /v1/skip HTTP/1.1\r\nHost: localhost\r\nContent-Length: 20\r\n\r\n{",
    "GET /healthz HTTP/1.1\r\nHost: localhost\r\n\r\n",
];

fn start() -> (Standalone, Process) {
    let solo = Standalone::new("{type: discard}");
    let member = solo.run(Stdio::null());
    member.wait_for_log("router: granted");
    (solo, member)
}

fn connect(solo: &Standalone, opening: &str) -> TcpStream {
    let mut client = TcpStream::connect(&solo.admin).unwrap();
    client.write_all(opening.as_bytes()).unwrap();
    client
}

#[test]
fn a_client_that_falls_silent_at_any_point_is_disconnected() {
    let (solo, _member) = start();
    for (opening, mut client) in OPENINGS.map(|it| (it, connect(&solo, it))) {
        client.set_read_timeout(Some(DEADLINE)).unwrap();
        let ended = client.read_to_end(&mut Vec::new()).map_err(|error| error.kind());
        assert!(matches!(ended, Ok(_) | Err(ErrorKind::ConnectionReset)), "{opening:?}: {ended:?}");
    }
}

#[test]
fn silent_connections_take_few_descriptors_and_displace_no_probe_or_running_request() {
    let limit = getrlimit(Resource::Nofile);
    setrlimit(Resource::Nofile, Rlimit { current: limit.maximum, ..limit }).unwrap();
    let (solo, member) = start();
    // The listing waits for as long as this consumer is there.
    store(&solo.nsqd, 0..3, 0);
    let mut consumer = TcpStream::connect(&solo.nsqd.tcp).unwrap();
    consumer.write_all(b"  V2SUB test.why dead-letters\n").unwrap();
    wait_until("the consumer", || solo.nsqd.total("test.why", "client_count") == 1);
    let admin = solo.admin.clone();
    let listing = thread::spawn(move || list_at(&admin));
    wait_until("the listing", || solo.nsqd.total("test.dead", "requeue_count") == 3);

    let (before, mut silent) = (member.open_files(), Vec::new());
    for n in 0..1030 {
        silent.push(connect(&solo, OPENINGS[n % OPENINGS.len()]));
        if n % 103 == 102 {
            assert!(get(&solo.admin, "/healthz").is_some(), "no answer beside {n} connections");
            assert!(member.open_files() < before + 100);
        }
    }
    drop(consumer);
    assert_eq!(listing.join().unwrap().1["total"], 3);
}

#[test]
fn a_member_and_its_commands_work_over_ipv6() {
    let Ok(probe) = TcpListener::bind("[::1]:0") else {
        return eprintln!("skipped, since this machine has no IPv6");
    };
    let port = probe.local_addr().unwrap().port();
    drop(probe);
    let mut solo = Standalone::new("{type: nsq, listen: '::1:0', advertise: '::1:4250'}");
    let config = std::fs::read_to_string(&solo.config).unwrap();
    let (tcp, http) = (solo.nsqd.tcp.clone(), solo.nsqd.http.clone());
    let [tcp, http] = [tcp, http].map(|it| it.replace("127.0.0.1", "[::1]"));
    solo.nsqd.restart_with(&["--tcp-address", &tcp, "--http-address", &http]);
    let config = config.replace(&solo.admin, &format!("127.0.0.1:{port}"));
    solo.scratch.write("config.yaml", config.replace("127.0.0.1", "::1"));

    let member = solo.run(Stdio::null());
    member.wait_for_log("router: granted");
    let admin = format!("[::1]:{port}");
    let lookup = wait_for("the lookup route", || get(&admin, "/lookup?topic=in"));
    assert!(lookup.contains(r#""broadcast_address":"::1""#), "{lookup}");
    solo.nsqd.http = http;
    solo.nsqd.publish("in", "no key");
    wait_until("the letter", || list_at(&admin).1["letters"][0]["nsqd"] == tcp.as_str());
    assert!(solo.output(&["status"]).contains(&admin));
}
