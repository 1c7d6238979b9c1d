//! A member whose handler logs the start and end of each call to stdout, for the history checker.
//!
//! Usage: `recorder CONFIG ID GATE`. A call waits for as long as the file `GATE` exists.

use std::path::PathBuf;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use nsqshard::{Config, Delivery, Failure, Handler, Member};

struct Recorder {
    gate: PathBuf,
}

#[derive(serde::Deserialize)]
struct Body {
    n: u64,
    at: u64,
}

impl Handler for Recorder {
    async fn handle(&self, delivery: Delivery) -> Result<(), Failure> {
        let start = now();
        let Body { n, at } = serde_json::from_slice(delivery.body())?;
        let call = format!("{} {} {n} {at} {start}", delivery.shard(), delivery.epoch());
        println!("{call} 0");
        while self.gate.exists() {
            tokio::time::sleep(Duration::from_millis(20)).await;
        }
        println!("{call} {}", now());
        Ok(())
    }
}

fn now() -> u128 {
    SystemTime::now().duration_since(UNIX_EPOCH).unwrap().as_nanos()
}

#[tokio::main]
async fn main() -> Result<(), nsqshard::Error> {
    tracing_subscriber::fmt()
        .with_writer(std::io::stderr)
        .with_ansi(false)
        .with_target(false)
        .init();
    let [_, config, id, gate] =
        Vec::from_iter(std::env::args()).try_into().expect("three arguments");
    Member::new(Config::load(config)?).id(id).handler(Recorder { gate: gate.into() }).run().await
}
