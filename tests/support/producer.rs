//! The independent client: tokio-nsq, producing the numbered stream and reading topics back.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use tokio::runtime::{Builder, Runtime};
use tokio::time::timeout;
use tokio_nsq::{
    NSQChannel, NSQConfigShared, NSQConsumerConfig, NSQConsumerConfigSources, NSQEvent,
    NSQProducerConfig, NSQTopic,
};

use super::wire::Wire;
use super::{DEADLINE, post, unix_nanos};

pub const KEYS: u64 = 500;

pub fn evenly(n: u64) -> u64 {
    n % KEYS
}

/// Publishes numbered messages over one connection.
pub struct Producer {
    /// The number of the next message. All before it are confirmed or about to be.
    next: Arc<AtomicU64>,
    end: Arc<AtomicU64>,
    thread: Option<JoinHandle<()>>,
}

impl Producer {
    /// Message `n` has the key `k<key_of(n)>`.
    pub fn start(nsqd: &str, numbers: Range<u64>, rate: u64, key_of: fn(u64) -> u64) -> Self {
        Self::start_with(nsqd, numbers, rate, move |n| numbered(n, key_of))
    }

    /// The same through nsqd's HTTP port, for measuring latency. tokio-nsq leaves Nagle's algorithm
    /// on, which delays its larger batches by 40 ms.
    pub fn over_http(nsqd: &str, numbers: Range<u64>, rate: u64, key_of: fn(u64) -> u64) -> Self {
        let nsqd = nsqd.to_owned();
        let publish = move |batch: Range<u64>| {
            let lines = Vec::from_iter(batch.map(|n| numbered(n, key_of))).join("\n");
            post(&nsqd, "/mpub?topic=in", lines).expect("the source confirms a publish");
        };
        Self::pace(numbers, rate, || publish)
    }

    /// Publishes to any of these (nsqd, topic) pairs. A message is sent only once the last of its
    /// key has been confirmed.
    pub fn scattered(
        sources: &[(String, String)],
        numbers: Range<u64>,
        rate: u64,
        key_of: fn(u64) -> u64,
    ) -> Self {
        let sources = sources.to_vec();
        Self::pace(numbers, rate, move || {
            let mut wires =
                Vec::from_iter(sources.iter().map(|(nsqd, topic)| Wire::to(nsqd, topic)));
            move |batch: Range<u64>| {
                let mut places = HashMap::new();
                for n in batch {
                    // A key may stay on its connection, which keeps the order by itself.
                    let place = fastrand::usize(..wires.len());
                    if places.insert(key_of(n), place).is_some_and(|last| last != place) {
                        Wire::publish_all(&mut wires);
                        places = HashMap::from([(key_of(n), place)]);
                    }
                    wires[place].bodies.push(numbered(n, key_of));
                }
                Wire::publish_all(&mut wires);
            }
        })
    }

    pub fn start_with(
        nsqd: &str,
        numbers: Range<u64>,
        rate: u64,
        body: impl Fn(u64) -> String + Send + 'static,
    ) -> Self {
        let config = NSQProducerConfig::new(nsqd).set_shared(prompt());
        Self::pace(numbers, rate, || {
            let (runtime, topic) = (runtime(), NSQTopic::new("in").unwrap());
            let mut producer = runtime.block_on(async { config.build() });
            assert!(matches!(runtime.block_on(producer.consume()), Some(NSQEvent::Healthy())));
            move |batch: Range<u64>| {
                let bodies = batch.map(|n| body(n).into_bytes()).collect();
                let answer = runtime.block_on(async {
                    producer.publish_multiple(&topic, bodies).await.unwrap();
                    timeout(DEADLINE, producer.consume()).await
                });
                let is_confirmed = matches!(answer, Ok(Some(NSQEvent::Ok())));
                assert!(is_confirmed, "the source did not confirm a publish");
            }
        })
    }

    /// `connect` runs on the producer's thread, and returns what publishes a batch.
    fn pace<P: FnMut(Range<u64>)>(
        numbers: Range<u64>,
        rate: u64,
        connect: impl FnOnce() -> P + Send + 'static,
    ) -> Self {
        let (next, end) =
            (Arc::new(AtomicU64::new(numbers.start)), Arc::new(AtomicU64::new(numbers.end)));
        let (position, limit) = (Arc::clone(&next), Arc::clone(&end));
        let produce = move || {
            let (mut publish, started) = (connect(), Instant::now());
            while position.load(SeqCst) < limit.load(SeqCst) {
                let from = position.load(SeqCst);
                let due = numbers.start + (started.elapsed().as_secs_f64() * rate as f64) as u64;
                let batch = from..due.min(from + 1000).min(limit.load(SeqCst));
                if !batch.is_empty() {
                    position.store(batch.end, SeqCst);
                    publish(batch.clone());
                }
                if batch.end >= due {
                    thread::sleep(Duration::from_millis(2));
                }
            }
        };
        Self { next, end, thread: Some(thread::spawn(produce)) }
    }

    pub fn position(&self) -> u64 {
        self.next.load(SeqCst)
    }

    /// Stops early. Returns the number after the last one confirmed.
    pub fn stop(self) -> u64 {
        self.end.store(0, SeqCst);
        self.finish()
    }

    pub fn finish(mut self) -> u64 {
        self.thread.take().unwrap().join().unwrap();
        self.position()
    }
}

impl Drop for Producer {
    fn drop(&mut self) {
        self.end.store(0, SeqCst);
        // A failure shows in `finish`. A test that drops it instead does not depend on it.
        self.thread.take().map(JoinHandle::join);
    }
}

/// The first `count` bodies on a channel.
pub fn consume(nsqd: &str, topic: &str, channel: &str, count: usize) -> Vec<Vec<u8>> {
    let config =
        NSQConsumerConfig::new(NSQTopic::new(topic).unwrap(), NSQChannel::new(channel).unwrap())
            .set_sources(NSQConsumerConfigSources::Daemons(vec![nsqd.to_owned()]))
            .set_max_in_flight(2500)
            .set_rebalance_interval(Duration::from_millis(20))
            .set_shared(prompt());
    runtime().block_on(async {
        let (mut consumer, mut bodies) = (config.build(), Vec::new());
        while bodies.len() < count {
            let message =
                timeout(DEADLINE, consumer.consume_filtered()).await.expect("a message").unwrap();
            bodies.push(message.body.clone());
            message.finish().await;
        }
        bodies
    })
}

fn prompt() -> NSQConfigShared {
    NSQConfigShared::new().set_flush_interval(Duration::from_millis(1))
}

fn numbered(n: u64, key_of: fn(u64) -> u64) -> String {
    let (key, at) = (key_of(n), unix_nanos());
    format!(r#"{{"ID":"k{key}","n":{n},"at":{at},"pad":"{:x<140}"}}"#, "")
}

fn runtime() -> Runtime {
    Builder::new_current_thread().enable_all().build().unwrap()
}
