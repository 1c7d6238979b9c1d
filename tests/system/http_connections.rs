//! The `http` handler, with servers that break connections or never finish an answer.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::process::Stdio;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};

use crate::standalone::Standalone;
use crate::support::metrics::metric;
use crate::support::process::{Process, listener};
use crate::support::{get, wait_until};

const DONE: &[u8] = b"HTTP/1.1 200 OK\r\ncontent-length: 0\r\n\r\n";

/// Gives each connection a thread.
fn serve(listener: TcpListener, each: impl Fn(TcpStream) + Clone + Send + 'static) {
    std::thread::spawn(move || {
        for stream in listener.incoming().flatten() {
            let each = each.clone();
            std::thread::spawn(move || each(stream));
        }
    });
}

/// The body of the next request, unless the connection ends first.
fn request(stream: &TcpStream) -> Option<String> {
    let (mut reader, mut length) = (BufReader::new(stream), None);
    for line in (&mut reader).lines().map_while(Result::ok).take_while(|line| !line.is_empty()) {
        length = length.or(line.strip_prefix("content-length: ").map(|it| it.parse().unwrap()));
    }
    let mut body = vec![0; length?];
    reader.read_exact(&mut body).ok()?;
    String::from_utf8(body).ok()
}

fn member(address: &str, settings: &str) -> (Standalone, Process) {
    let solo = Standalone::new(&format!("{{type: http, url: 'http://{address}/', {settings}}}"));
    let member = solo.run(Stdio::null());
    wait_until("it to be ready", || get(&solo.admin, "/readyz").is_some());
    (solo, member)
}

/// Waits until `count` messages are handled or dead, and returns how many are dead.
fn dead_of(solo: &Standalone, count: u64) -> u64 {
    let handled = || metric(&solo.admin, "handled_messages_total") as u64;
    wait_until("the messages", || handled() + solo.nsqd.backlog("test.dead") == count);
    solo.nsqd.backlog("test.dead")
}

fn wait_for_failures(solo: &Standalone, count: f64) {
    wait_until("calls to fail", || {
        assert_eq!(solo.nsqd.backlog("test.dead"), 0);
        metric(&solo.admin, "handler_failures_total{outcome=\"unavailable\"}") >= count
    });
}

#[test]
fn the_status_decides_though_the_body_never_ends() {
    let (listener, address) = listener();
    serve(listener, |mut stream| {
        let Some(body) = request(&stream) else { return };
        let status = if body.contains("hopeless") { 422 } else { 200 };
        write!(stream, "HTTP/1.1 {status} X\r\ncontent-length: 99\r\n\r\nbecause").unwrap();
        let _ = stream.read(&mut [0]);
    });
    let (solo, _member) = member(&address, "max_attempts: 1, timeout: 5s");
    solo.output(&["load", "--count", "3", "--keys", "1"]);
    solo.nsqd.publish("in", r#"{"ID":"hopeless","reading":NaN}"#);
    assert_eq!(dead_of(&solo, 4), 1);
    assert!(solo.output(&["dead-letters", "list", "--json"]).contains("HTTP 422 because"));
}

#[test]
fn a_connection_that_is_closed_as_it_is_used_again_costs_no_attempt() {
    let (listener, address) = listener();
    serve(listener, |mut stream| {
        if request(&stream).is_some() {
            stream.write_all(DONE).unwrap();
            // To the member, this is a close that has crossed its next request.
            request(&stream);
        }
    });
    let (solo, _member) = member(&address, "max_attempts: 1");
    solo.output(&["load", "--count", "20", "--keys", "1"]);
    assert_eq!(dead_of(&solo, 20), 0);
}

#[test]
fn a_server_that_reads_no_request_costs_no_attempt() {
    let hangs_up: fn(&TcpStream) = |_| {};
    let resets: fn(&TcpStream) = |stream| _ = stream.peek(&mut [0]);
    for fault in [hangs_up, resets] {
        let ((listener, address), is_up) = (listener(), Arc::new(AtomicBool::new(false)));
        let works = Arc::clone(&is_up);
        serve(listener, move |mut stream| {
            while works.load(SeqCst) && request(&stream).is_some() {
                stream.write_all(DONE).unwrap();
            }
            fault(&stream);
        });
        let (solo, _member) = member(&address, "max_attempts: 1, unavailable_after: 1h");
        solo.output(&["load", "--count", "10"]);
        wait_for_failures(&solo, 20.0);
        is_up.store(true, SeqCst);
        assert_eq!(dead_of(&solo, 10), 0);
    }
}

#[test]
fn a_call_that_times_out_before_it_connects_costs_no_attempt() {
    // It accepts nothing, and the kernel ignores new connections once its queue is full.
    let (listener, address) = listener();
    let (solo, _member) =
        member(&address, "max_attempts: 1, timeout: 200ms, unavailable_after: 1h");
    let (target, patience) = (listener.local_addr().unwrap(), std::time::Duration::from_secs(1));
    while TcpStream::connect_timeout(&target, patience).is_ok() {}
    solo.output(&["load", "--count", "1"]);
    wait_for_failures(&solo, 2.0);
}

#[test]
fn a_message_that_makes_the_server_hang_up_or_hang_uses_its_attempts() {
    let ((listener, address), calls) = (listener(), Arc::new(AtomicUsize::new(0)));
    let counted = Arc::clone(&calls);
    serve(listener, move |stream| match request(&stream) {
        Some(body) if body.contains("hangs") => _ = request(&stream),
        Some(_) => _ = counted.fetch_add(1, SeqCst),
        None => {}
    });
    let (solo, _member) = member(&address, "max_attempts: 2, timeout: 2s");
    [r#"{"ID":"hangs"}"#, r#"{"ID":"breaks"}"#]
        .into_iter()
        .for_each(|it| solo.nsqd.publish("in", it));
    assert_eq!((dead_of(&solo, 2), calls.load(SeqCst)), (2, 3));
}

#[test]
fn a_message_that_the_server_resets_while_it_answers_others_uses_its_attempts() {
    let (listener, address) = listener();
    serve(listener, |mut stream| {
        let mut start = [0; 4096];
        while stream.peek(&mut start).is_ok_and(|length| (1..start.len()).contains(&length))
            && request(&stream).is_some_and(|it| it.len() < 4096)
        {
            stream.write_all(DONE).unwrap();
        }
    });
    let (solo, _member) = member(&address, "max_attempts: 2, max_backoff: 100ms");
    solo.nsqd.publish("in", format!(r#"{{"ID":"large","x":"{}"}}"#, "x".repeat(20_000)));
    wait_for_failures(&solo, 3.0);
    wait_until("its dead letter", || {
        solo.nsqd.publish("in", r#"{"ID":"small"}"#);
        solo.nsqd.backlog("test.dead") == 1
    });
}
