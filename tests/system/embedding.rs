//! A member inside another program: settings from code, a bound listener, status, and errors.

use std::error::Error as _;
use std::future::pending;
use std::io;
use std::net::TcpListener;

use nsqshard::{Config, ConfigBuilder, Delivery, ErrorKind, Member, Monitor};
use serde_json::{Value, json};
use tokio::runtime::{Builder, Runtime};
use tokio::sync::oneshot;

use crate::standalone::Standalone;
use crate::support::process::Scratch;
use crate::support::servers::{self, Etcd, Server};
use crate::support::{DEADLINE, HTTP, get, wait_for, wait_until};

fn settings(nsqd: &Server) -> ConfigBuilder {
    Config::builder()
        .set("cluster", "test")
        .set("nsq.nsqd", json!([{"tcp": nsqd.tcp, "http": nsqd.http}]))
        .set("source.topics", ["in"])
        .set("shards.count", 2)
        .set("handler.type", "discard")
        .set("admin.listen", "127.0.0.1:0")
}

fn member(settings: ConfigBuilder) -> Member {
    Member::new(settings.build().unwrap()).id("embedded")
}

fn bound() -> (TcpListener, String) {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = listener.local_addr().unwrap().to_string();
    (listener, address)
}

/// Awaits on a runtime that can do no I/O, which a monitor must not need.
fn outside<T>(future: impl Future<Output = T>) -> T {
    Builder::new_current_thread().build().unwrap().block_on(future)
}

fn status(monitor: &Monitor) -> Option<Value> {
    outside(monitor.status()).map(|json| serde_json::from_str(&json).unwrap())
}

fn is_silent(monitor: &Monitor) -> bool {
    status(monitor).is_none() && outside(monitor.metrics()).is_none()
}

#[test]
fn a_program_runs_a_member_on_its_own_listener_and_reads_what_it_serves() {
    let (scratch, runtime) = (Scratch::new(), Runtime::new().unwrap());
    let (nsqd, etcd) = (servers::nsqd(&scratch, "nsqd", &[]), Etcd::start(&scratch, 1));
    let ((listener, address), (stop, stopped)) = (bound(), oneshot::channel::<()>());
    let (handled, keys) = std::sync::mpsc::channel();
    let settings =
        settings(&nsqd).set("etcd.endpoints", [&etcd.nodes[0].tcp]).set("admin.token", "sesame");
    let member = member(settings).admin_listener(listener).handler(move |delivery: Delivery| {
        handled.send(delivery.key().to_owned()).unwrap();
        async { Ok(()) }
    });
    let monitor = member.monitor();
    assert!(is_silent(&monitor));

    let running = runtime.spawn(member.run_until(async { _ = stopped.await }));
    nsqd.publish("in", r#"{"ID":"k"}"#);
    assert_eq!(keys.recv_timeout(DEADLINE).unwrap(), "k");
    let served = || -> Value {
        let request = HTTP.get(format!("http://{address}/v1/status")).bearer_auth("sesame");
        request.send().unwrap().json().unwrap()
    };
    let read = wait_for("the same status by both ways", || {
        status(&monitor).filter(|it| it["unowned_shards"] == json!([]) && *it == served())
    });
    assert_eq!((&read["leader"], &read["redacted"]), (&json!("embedded"), &json!(false)));
    assert_eq!(read["members"][0]["admin"], address);
    let metrics = wait_for("the same metrics by both ways", || {
        outside(monitor.metrics()).filter(|it| Some(it) == get(&address, "/metrics").as_ref())
    });
    assert!(metrics.contains("\nnsqshard_shards_unowned 0\n"), "{metrics}");

    drop(stop);
    runtime.block_on(running).unwrap().unwrap();
    assert!(is_silent(&monitor));
    wait_until("the listener to close", || TcpListener::bind(&address).is_ok());
}

#[test]
fn a_monitor_answers_while_etcd_does_not_and_until_the_member_is_dropped() {
    let (runtime, (_silent_etcd, address)) = (Runtime::new().unwrap(), bound());
    let settings = Config::builder().set("cluster", "test").set("etcd.endpoints", [address]);
    let member = member(settings).admin_listener(bound().0);
    let monitor = member.monitor();
    let running = runtime.spawn(member.run_until(pending()));
    assert_eq!(wait_for("a status", || status(&monitor))["served_by"]["joined"], false);
    running.abort();
    assert!(runtime.block_on(running).unwrap_err().is_cancelled());
    assert!(is_silent(&monitor));
}

#[test]
fn an_error_has_a_kind_and_its_cause() {
    let (scratch, runtime, (_taken, taken)) = (Scratch::new(), Runtime::new().unwrap(), bound());
    let nsqd = servers::nsqd(&scratch, "nsqd", &[]);
    let failure = |member: Member| {
        let ended = async { tokio::time::timeout(DEADLINE, member.run_until(pending())).await };
        let error = runtime.block_on(ended).unwrap().unwrap_err();
        let cause = error.source().and_then(|it| it.downcast_ref::<io::Error>());
        assert!(cause.is_none_or(|it| error.to_string().ends_with(&it.to_string())), "{error}");
        (error.kind(), cause.map(io::Error::kind))
    };
    let standalone = |settings| member(settings).standalone();
    let in_use = Some(io::ErrorKind::AddrInUse);

    assert_eq!(failure(member(settings(&nsqd))), (ErrorKind::Config, None));
    assert_eq!(failure(standalone(settings(&nsqd)).id("a b")), (ErrorKind::Config, None));
    let admin = settings(&nsqd).set("admin.listen", &taken);
    assert_eq!(failure(standalone(admin)), (ErrorKind::Listen, in_use));
    let handler = settings(&nsqd).set("handler", json!({"type": "nsq", "listen": taken}));
    assert_eq!(failure(standalone(handler)), (ErrorKind::Handler, in_use));

    runtime.spawn(standalone(settings(&nsqd)).run_until(pending()));
    wait_until("the first member to read the source", || {
        nsqd.topics("in").iter().any(|topic| topic["channels"][0]["client_count"] == 1)
    });
    assert_eq!(failure(standalone(settings(&nsqd))), (ErrorKind::Cluster, None));
}

#[test]
fn the_command_prints_each_cause_once() {
    let solo = Standalone::new("{type: discard}");
    let _taken = TcpListener::bind(&solo.admin).unwrap();
    let error = solo.error(&["run", "--standalone"]);
    assert_eq!(error.matches("(os error").count(), 1, "{error}");
    std::fs::remove_file(&solo.config).unwrap();
    let error = solo.error(&["status"]);
    assert_eq!(error.matches("(os error").count(), 1, "{error}");
}
