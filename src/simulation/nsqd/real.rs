//! The real nsqd, behind the requests and replies of the model.

use std::io::{Read, Write};
use std::net::{Shutdown, TcpStream};
use std::process::Stdio;
use std::time::{Duration, Instant};

use bytes::BytesMut;
use reqwest::Method;
use rustix::process::{Pid, Signal, kill_process};
use serde_json::json;
use tempfile::TempDir;

use super::scripts::{DEADLINE, Server};
use super::{ConnectionId, Exit, Flags, Reply, Request};
use crate::nsq::codec::{self, Command, Frame};
use crate::nsq::{Stats, TopicStats};
use crate::simulation::clock::{MILLISECOND, Time, nanos};
use crate::testing::{Process, server};

pub struct RealNsqd {
    flags: Flags,
    process: Process,
    data: TempDir,
    tcp: String,
    http: String,
    created: Instant,
    connections: Vec<(TcpStream, BytesMut)>,
}

impl RealNsqd {
    pub fn new(flags: Flags) -> Self {
        let data = TempDir::new().unwrap();
        let (process, tcp, http) = launch(flags, &data);
        Self { flags, data, process, tcp, http, created: Instant::now(), connections: Vec::new() }
    }
}

/// Returns it once it listens, with its TCP and HTTP addresses.
fn launch(flags: Flags, data: &TempDir) -> (Process, String, String) {
    let mut nsqd = server("nsqd");
    nsqd.args(["--tcp-address=127.0.0.1:0", "--http-address=127.0.0.1:0", "--https-address="]);
    nsqd.arg("--broadcast-address=127.0.0.1").arg("--data-path").arg(data.path());
    nsqd.arg(format!("--mem-queue-size={}", flags.mem_queue_size));
    nsqd.arg(format!("--max-rdy-count={}", flags.max_rdy_count));
    nsqd.arg(format!("--max-msg-timeout={}ns", flags.max_msg_timeout));
    nsqd.arg(format!("--sync-timeout={}ns", flags.sync_timeout));
    let log = data.path().join("log");
    nsqd.stdin(Stdio::null()).stderr(std::fs::File::create(&log).unwrap());
    let process = Process(nsqd.spawn().unwrap());
    let started = Instant::now();
    loop {
        let log = std::fs::read_to_string(&log).unwrap();
        let address = |of: &str| {
            Some(log.split_once(&format!("{of}: listening on "))?.1.split_once('\n')?.0.to_owned())
        };
        if let Some((tcp, http)) = address("TCP").zip(address("HTTP")) {
            return (process, tcp, http);
        }
        assert!(nanos(started.elapsed()) < DEADLINE, "nsqd did not start: {log}");
        std::thread::sleep(Duration::from_millis(5));
    }
}

impl Server for RealNsqd {
    fn now(&self) -> Time {
        nanos(self.created.elapsed())
    }

    fn pass(&mut self, time: Time) {
        std::thread::sleep(Duration::from_nanos(time));
    }

    fn connect(&mut self) -> ConnectionId {
        let mut stream = TcpStream::connect(&self.tcp).unwrap();
        stream.write_all(codec::MAGIC).unwrap();
        stream.set_nodelay(true).unwrap();
        stream.set_nonblocking(true).unwrap();
        self.connections.push((stream, BytesMut::new()));
        self.connections.len() - 1
    }

    fn send(&mut self, connection: ConnectionId, request: Request) {
        let (stream, mut out) = (&mut self.connections[connection].0, BytesMut::new());
        match request {
            Request::Identify { client_id, msg_timeout } => {
                let identity = json!({
                    "client_id": client_id,
                    "feature_negotiation": true,
                    "heartbeat_interval": 1000,
                    "msg_timeout": msg_timeout / MILLISECOND,
                });
                Command::Identify(&identity.to_string()).encode(&mut out);
            }
            Request::Sub { topic, channel } => {
                Command::Sub { topic: &topic, channel: &channel }.encode(&mut out)
            }
            Request::Command(command) => command.encode(&mut out),
            Request::Publish { topic, bodies } => codec::encode_publish(&topic, &bodies, &mut out),
            Request::HangUp => return stream.shutdown(Shutdown::Write).unwrap(),
            other => panic!("{other:?} is not for the TCP port"),
        }
        // A closed connection shows in what is read.
        let _ = stream.write_all(&out);
    }

    fn receive(&mut self, connection: ConnectionId) -> Option<Reply> {
        let ((stream, input), mut buffer) = (&mut self.connections[connection], [0; 4096]);
        loop {
            match codec::decode(input).unwrap() {
                Some(Frame::Response(json)) if json.starts_with(b"{") => {
                    return Some(Reply::Identified(serde_json::from_slice(&json).unwrap()));
                }
                Some(frame) => return Some(Reply::Frame(frame)),
                None => match stream.read(&mut buffer) {
                    Ok(read @ 1..) => input.extend_from_slice(&buffer[..read]),
                    Err(error) if error.kind() == std::io::ErrorKind::WouldBlock => return None,
                    Ok(0) | Err(_) => return Some(Reply::Closed),
                },
            }
        }
    }

    fn ask(&mut self, request: Request) -> Vec<TopicStats> {
        let (method, path) = match request {
            Request::Stats { topic } => {
                (Method::GET, format!("stats?format=json&include_mem=false&topic={topic}"))
            }
            Request::TopicsWith { channel } => {
                (Method::GET, format!("stats?format=json&include_mem=false&channel={channel}"))
            }
            Request::SetPaused { topic, paused: true } => {
                (Method::POST, format!("topic/pause?topic={topic}"))
            }
            Request::SetPaused { topic, paused: false } => {
                (Method::POST, format!("topic/unpause?topic={topic}"))
            }
            Request::Delete { topic } => (Method::POST, format!("topic/delete?topic={topic}")),
            other => panic!("no script asks for {other:?}"),
        };
        let client = crate::sys::tls::http_client(&Default::default()).build().unwrap();
        let request = client.request(method, format!("http://{}/{path}", self.http));
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
        let answer =
            runtime.block_on(async { request.send().await?.error_for_status()?.bytes().await });
        match answer.unwrap() {
            answer if answer.is_empty() => Vec::new(),
            answer => serde_json::from_slice::<Stats>(&answer).unwrap().topics,
        }
    }

    fn restart(&mut self, exit: Exit) {
        let signal = if exit == Exit::Clean { Signal::TERM } else { Signal::KILL };
        kill_process(Pid::from_child(&self.process.0), signal).unwrap();
        self.process.0.wait().unwrap();
        (self.process, self.tcp, self.http) = launch(self.flags, &self.data);
    }
}
