//! A member whose handler logs the start and end of each call to stdout, for the history checker.
//!
//! Usage: `recorder CONFIG ID GATE`. A call waits for as long as the file `GATE` exists, unless
//! that names other messages, as `7` or `7..`. With the `http` or `nsq` handler set, the process is also
//! that handler's server or consumer, so that a signal hits both, as in a pod. While `GATE` says
//! `down`, the server answers 503, and the consumer requeues and backs off as go-nsq does.
//!
//! While `GATE` says `spin`, a call keeps its thread busy and then fails. The task that logs a line
//! with the text in `PANIC_AT_LOG` panics.
//!
//! A file `trouble` beside `GATE`, such as `500 fail`, says what the library handler does with the
//! keys from `k500` upwards.

use std::fs::read_to_string;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use axum::Json;
use axum::http::StatusCode;
use nsqshard::{Config, Delivery, Failure, Member};
use serde::Deserialize;
use tokio::io::{AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::Mutex;
use tokio::time::sleep;

const BACKOFF: Duration = Duration::from_secs(4);

#[derive(Clone)]
struct Recorder {
    gate: PathBuf,
}

impl Recorder {
    fn is_down(&self) -> bool {
        read_to_string(&self.gate).is_ok_and(|it| it == "down")
    }

    /// A call that has spun fails, since its shard may have moved meanwhile.
    fn spin(&self) -> Result<(), Failure> {
        let mut answer = Ok(());
        while read_to_string(&self.gate).is_ok_and(|it| it == "spin") {
            answer = Err(Failure::retry("it was busy"));
        }
        answer
    }

    async fn meet_trouble(&self, key: &str) -> Result<(), Failure> {
        let trouble = read_to_string(self.gate.with_file_name("trouble")).unwrap_or_default();
        let Some((first, trouble)) = trouble.split_once(' ') else { return Ok(()) };
        match trouble {
            _ if key[1..].parse::<u64>().unwrap() < first.parse().unwrap() => {}
            "fail" => return Err(Failure::retry("a bad customer")),
            "fail slowly" => {
                sleep(Duration::from_secs(2)).await;
                return Err(Failure::retry("a bad customer"));
            }
            "unavailable" => return Err(Failure::unavailable("its database is down")),
            _ => sleep(Duration::from_millis(50)).await,
        }
        Ok(())
    }

    async fn record(&self, shard: u32, epoch: u64, body: &[u8]) {
        #[derive(Deserialize)]
        struct Body {
            n: u64,
            at: u64,
        }
        let now = || SystemTime::now().duration_since(UNIX_EPOCH).unwrap().as_nanos();
        let start = now();
        let Body { n, at } = serde_json::from_slice(body).unwrap();
        let call = format!("{shard} {epoch} {n} {at} {start}");
        println!("{call} 0");
        let blocks = |gate: String| match gate.strip_suffix("..") {
            Some(first) => first.parse::<u64>().unwrap() <= n,
            None => gate.is_empty() || gate == n.to_string(),
        };
        while read_to_string(&self.gate).is_ok_and(blocks) {
            sleep(Duration::from_millis(20)).await;
        }
        println!("{call} {}", now());
    }

    async fn serve_http(self, address: String) {
        #[derive(Deserialize)]
        struct Posted {
            shard: u32,
            epoch: u64,
            body: String,
        }
        let record = async move |Json(it): Json<Posted>| {
            if self.is_down() {
                return StatusCode::SERVICE_UNAVAILABLE;
            }
            self.record(it.shard, it.epoch, it.body.as_bytes()).await;
            StatusCode::OK
        };
        let routes = axum::Router::new().fallback(record);
        axum::serve(TcpListener::bind(address).await.unwrap(), routes).await.unwrap();
    }

    /// That protocol has no epoch, so 0 is recorded. The shard is part of the ID.
    async fn consume(self, address: &str) -> std::io::Result<()> {
        let (input, mut output) = TcpStream::connect(address).await?.into_split();
        output.write_all(b"  V2SUB in recorder\nRDY 2500\n").await?;
        let (mut input, output) = (BufReader::new(input), Arc::new(Mutex::new(output)));
        let backs_off = Arc::new(Mutex::new(false));
        loop {
            let mut frame = vec![0; input.read_u32().await? as usize];
            input.read_exact(&mut frame).await?;
            let (recorder, output, backs_off) =
                (self.clone(), Arc::clone(&output), Arc::clone(&backs_off));
            tokio::spawn(async move {
                let mut answer = "NOP\n".to_owned();
                if frame[3] == 2 {
                    let id = str::from_utf8(&frame[14..30]).unwrap();
                    let shard = u64::from_str_radix(id, 16).unwrap() >> 12 & 0x3ff;
                    if recorder.is_down() {
                        *backs_off.lock().await = true;
                        output
                            .lock()
                            .await
                            .write_all(format!("RDY 0\nREQ {id} 0\n").as_bytes())
                            .await?;
                        sleep(BACKOFF).await;
                        let rdy = if *backs_off.lock().await { "RDY 1\n" } else { "NOP\n" };
                        return output.lock().await.write_all(rdy.as_bytes()).await;
                    }
                    recorder.record(shard as u32, 0, &frame[30..]).await;
                    let has_recovered = std::mem::take(&mut *backs_off.lock().await);
                    answer = format!("{}FIN {id}\n", if has_recovered { "RDY 2500\n" } else { "" });
                }
                output.lock().await.write_all(answer.as_bytes()).await
            });
        }
    }
}

struct Log;

impl std::io::Write for Log {
    fn write(&mut self, line: &[u8]) -> std::io::Result<usize> {
        if let Ok(text) = std::env::var("PANIC_AT_LOG") {
            assert!(!String::from_utf8_lossy(line).contains(&text), "at {text}");
        }
        std::io::stderr().write_all(line).map(|()| line.len())
    }

    fn flush(&mut self) -> std::io::Result<()> {
        Ok(())
    }
}

#[tokio::main]
async fn main() -> Result<(), nsqshard::Error> {
    tracing_subscriber::fmt().with_writer(|| Log).with_ansi(false).with_target(false).init();
    let [_, config, id, gate] =
        Vec::from_iter(std::env::args()).try_into().expect("three arguments");
    let (mut member, recorder) =
        (Member::new(Config::load(config)?).id(id), Recorder { gate: gate.into() });
    let address = std::env::var("NSQSHARD_HANDLER__LISTEN").unwrap_or_default();
    match std::env::var("NSQSHARD_HANDLER__TYPE").as_deref() {
        Ok("http") => _ = tokio::spawn(recorder.serve_http(address)),
        Ok("nsq") => {
            tokio::spawn(async move {
                while recorder.clone().consume(&address).await.is_err() {
                    sleep(Duration::from_millis(20)).await;
                }
            });
        }
        _ => {
            member = member.handler(move |delivery: Delivery| {
                let recorder = recorder.clone();
                async move {
                    recorder.spin()?;
                    recorder.meet_trouble(delivery.key()).await?;
                    recorder.record(delivery.shard(), delivery.epoch(), delivery.body()).await;
                    Ok(())
                }
            });
        }
    }
    member.run().await
}
