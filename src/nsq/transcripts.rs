//! The exact bytes on the wire, against a scripted nsqd.

use std::sync::{Arc, OnceLock};
use std::time::Duration;

use axum::routing::get;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::mpsc::unbounded_channel;

use super::*;
use crate::records::Mark;
use crate::telemetry::Hop;
use crate::testing::{MINIMAL_CONFIG, id};

impl Body for &str {}

pub fn frame(kind: u32, data: impl AsRef<[u8]>) -> Vec<u8> {
    [&(4 + data.as_ref().len() as u32).to_be_bytes(), &kind.to_be_bytes(), data.as_ref()].concat()
}

pub fn message_frame(n: u64, body: &[u8]) -> Vec<u8> {
    frame(2, [&7i64.to_be_bytes()[..], &[0, 1], id(n).to_string().as_bytes(), body].concat())
}

/// An nsqd whose HTTP side shows an empty channel, and takes messages of up to 8 bytes.
struct Script {
    listener: TcpListener,
    nsqd: Nsqd,
    client: Client,
    /// That of its subscriber.
    client_id: Arc<OnceLock<serde_json::Value>>,
}

struct Peer(BufReader<TcpStream>);

impl Script {
    async fn new() -> Self {
        let bind = async || TcpListener::bind("127.0.0.1:0").await.unwrap();
        let (listener, http) = (bind().await, bind().await);
        let address = |of: &TcpListener| of.local_addr().unwrap().to_string().parse().unwrap();
        let nsqd = Nsqd { tcp: address(&listener), http: address(&http) };
        let client_id = Arc::new(OnceLock::new());
        let subscriber = Arc::clone(&client_id);
        let routes = axum::Router::new()
            .route("/stats", get(async move || empty_channel(subscriber.get())))
            .route("/config/max_msg_size", get(async || "8"))
            .route("/config/max_msg_timeout", get(async || "900000000000"))
            .route("/config/{other}", get(async || "1000"));
        tokio::spawn(axum::serve(http, routes).into_future());
        Self {
            listener,
            nsqd,
            client_id,
            client: Client::for_command(&Config::parse("test", MINIMAL_CONFIG, []).unwrap()),
        }
    }

    /// Returns the peer, and what it said in `IDENTIFY`.
    async fn accept(&self) -> (Peer, serde_json::Value) {
        let mut peer =
            Peer(BufReader::new(within_deadline(self.listener.accept()).await.unwrap().0));
        peer.expect(b"  V2IDENTIFY\n").await;
        let mut identity = vec![0; peer.0.read_u32().await.unwrap() as usize];
        peer.0.read_exact(&mut identity).await.unwrap();
        peer.send(frame(0, r#"{"max_rdy_count":50,"max_msg_timeout":900000}"#)).await;
        (peer, serde_json::from_slice(&identity).unwrap())
    }

    async fn subscribe(&self) -> (Subscription, Peer) {
        let channel =
            Channel { nsqd: self.nsqd.clone(), topic: "t".to_owned(), name: "c".to_owned() };
        let metrics = self.client.telemetry.subscription(Hop::Worker);
        let subscription = Subscription::start(
            &self.client,
            channel,
            Mark::Clean,
            (Flow::Handling, Packs::Never),
            None,
            "test",
            metrics,
        );
        let (mut peer, identity) = self.accept().await;
        assert_eq!(
            (&identity["heartbeat_interval"], &identity["msg_timeout"]),
            (&1000.into(), &3000.into())
        );
        self.client_id.set(identity["client_id"].clone()).unwrap();
        peer.expect(b"SUB t c\n").await;
        peer.send(frame(0, "OK")).await;
        peer.expect(b"RDY 1\n").await;
        (subscription, peer)
    }
}

/// What `/stats` gives for the topic `t`, which exists once it has a subscriber.
fn empty_channel(subscriber: Option<&serde_json::Value>) -> String {
    let Some(id) = subscriber else { return r#"{"topics":null}"#.to_owned() };
    let queue = r#""depth":0,"backend_depth":0,"message_count":0,"paused":false"#;
    format!(
        r#"{{"topics":[{{"topic_name":"t",{queue},"message_bytes":0,"channels":[{{"channel_name":"c",
        {queue},"in_flight_count":0,"deferred_count":0,"requeue_count":0,"timeout_count":0,"client_count":1,"clients":[
        {{"client_id":{id},"remote_address":"","user_agent":"","ready_count":0,"in_flight_count":0,"message_count":0}}]}}]}}]}}"#
    )
}

impl Peer {
    async fn send(&mut self, bytes: Vec<u8>) {
        self.0.write_all(&bytes).await.unwrap();
    }

    async fn expect(&mut self, expected: impl AsRef<[u8]>) {
        let mut seen = vec![0; expected.as_ref().len()];
        within_deadline(self.0.read_exact(&mut seen)).await.unwrap();
        assert_eq!(seen.escape_ascii().to_string(), expected.as_ref().escape_ascii().to_string());
    }

    /// The next line that is no `RDY`, whose timing varies. It is empty at the end of the stream.
    async fn command(&mut self) -> String {
        loop {
            let mut line = String::new();
            within_deadline(self.0.read_line(&mut line)).await.unwrap();
            if !line.starts_with("RDY") {
                return line.trim_end().to_owned();
            }
        }
    }
}

async fn within_deadline<T>(future: impl Future<Output = T>) -> T {
    tokio::time::timeout(Duration::from_secs(20), future).await.expect("the client went on")
}

#[tokio::test]
async fn a_publisher_resends_from_the_oldest_unconfirmed_batch() {
    let script = Script::new().await;
    let (publisher, (receipts, mut inbox)) =
        (Publisher::start(&script.client, &script.nsqd, Vec::new()), unbounded_channel());
    for batch in [vec!["a", "b"], vec!["c", "far too large"], vec!["d"]] {
        publisher.publish(&"t".into(), batch, &receipts);
    }
    let unconfirmed = b"PUB t\n\0\0\0\x01cPUB t\n\0\0\0\x01d";
    let (mut first, _) = script.accept().await;
    first.expect(b"MPUB t\n\0\0\0\x0e\0\0\0\x02\0\0\0\x01a\0\0\0\x01b").await;
    first.expect(unconfirmed).await;
    first.send([frame(0, "OK"), frame(0, "_heartbeat_")].concat()).await;
    first.expect(b"NOP\n").await;
    first.send(frame(1, "E_PUB_FAILED PUB failed exiting")).await;

    let (mut second, _) = script.accept().await;
    second.expect(unconfirmed).await;
    assert_eq!(inbox.try_recv(), Ok(Receipt::TooLarge(vec!["far too large"])));
    assert_eq!(inbox.try_recv(), Ok(Receipt::Confirmed(vec!["a", "b"])));
    assert!(inbox.is_empty(), "neither a heartbeat nor an error confirms anything");
    second.send(frame(0, "OK")).await;
    assert_eq!(inbox.recv().await, Some(Receipt::Confirmed(vec!["c"])));

    // Silence is a failure too, and a lapsed fence ends the publishing.
    let (mut third, _) = script.accept().await;
    third.expect(b"PUB t\n\0\0\0\x01d").await;
    script.client.fence.lapse();
    publisher.publish(&"t".into(), vec!["e"], &receipts);
    assert_eq!(third.command().await, "");
}

#[tokio::test]
async fn a_subscription_flushes_through_rdy_touches_and_requeues() {
    let script = Script::new().await;
    let (mut subscription, mut peer) = script.subscribe().await;
    peer.send(message_frame(1, b"x")).await;
    assert_eq!(subscription.next().await.unwrap(), [Message::new(id(1), 7, "x")]);
    peer.send(frame(0, "_heartbeat_")).await;
    assert_eq!(peer.command().await, "NOP");
    assert_eq!(peer.command().await, format!("TOUCH {}", id(1)));

    let closed = tokio::spawn(subscription.close());
    for expected in ["CLS".to_owned(), format!("REQ {} 0", id(1)), String::new()] {
        assert_eq!(peer.command().await, expected);
    }
    drop(peer);
    assert_eq!(closed.await.unwrap(), Mark::Dirty);
}

#[tokio::test]
async fn a_drain_handles_a_message_that_follows_close_wait() {
    let script = Script::new().await;
    let (mut subscription, mut peer) = script.subscribe().await;
    peer.send(message_frame(1, b"x")).await;
    subscription.next().await.unwrap();
    subscription.drain();
    assert_eq!(peer.command().await, "CLS");
    peer.send([frame(0, "CLOSE_WAIT"), message_frame(2, b"late")].concat()).await;
    assert_eq!(subscription.next().await.unwrap()[0].body, "late");
    subscription.finish(vec![id(1), id(2)]);
    for expected in [format!("FIN {}", id(1)), format!("FIN {}", id(2)), String::new()] {
        assert_eq!(peer.command().await, expected);
    }
    drop(peer);
    assert_eq!(subscription.next().await, None);
    assert_eq!(subscription.close().await, Mark::Clean);
}
