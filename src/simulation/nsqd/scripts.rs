//! Holds the model to the truth. Each script runs against the real nsqd, and against the model
//! under many seeds, and both must give what it expects.

use std::collections::{BTreeMap, VecDeque};
use std::fmt::Debug;

use fastrand::Rng;

use super::real::RealNsqd;
use super::{ConnectionId, Exit, Flags, Nsqd, Reply, Request};
use crate::nsq::codec::{Command, Frame, IDS_PER_TICK};
use crate::nsq::{MessageId, TopicStats};
use crate::simulation::clock::{MILLISECOND, SECOND, Time};

pub const DEADLINE: Time = 40 * SECOND;
const POLL: Time = 5 * MILLISECOND;
const SEEDS: u64 = 20;
/// nsqd's minimum, and one that no script waits out.
const SHORT_TIMEOUT: Time = SECOND;
const LONG_TIMEOUT: Time = 60 * SECOND;

pub trait Server {
    fn now(&self) -> Time;
    fn pass(&mut self, time: Time);
    fn connect(&mut self) -> ConnectionId;
    fn send(&mut self, connection: ConnectionId, request: Request);
    /// The next reply, if it has come.
    fn receive(&mut self, connection: ConnectionId) -> Option<Reply>;
    /// An HTTP request. Returns the topics in its answer.
    fn ask(&mut self, request: Request) -> Vec<TopicStats>;
    fn restart(&mut self, exit: Exit);

    fn stats(&mut self, topic: &str) -> TopicStats {
        self.ask(Request::Stats { topic: topic.into() }).pop().unwrap_or_default()
    }
}

struct Model {
    nsqd: Nsqd,
    now: Time,
    rng: Rng,
    replies: Vec<VecDeque<Reply>>,
}

impl Model {
    fn new(flags: Flags, seed: u64) -> Self {
        let mut nsqd = Nsqd::new(flags, []);
        nsqd.start(0);
        Self { nsqd, now: 0, rng: Rng::with_seed(seed), replies: Vec::new() }
    }

    fn run(&mut self, rounds: usize) {
        self.nsqd.run(rounds, self.now, &mut self.rng);
        self.nsqd
            .take_output()
            .into_iter()
            .for_each(|(to, reply)| self.replies[to].push_back(reply));
    }
}

impl Server for Model {
    fn now(&self) -> Time {
        self.now
    }

    fn pass(&mut self, time: Time) {
        self.now += time;
        self.run(usize::MAX);
    }

    fn connect(&mut self) -> ConnectionId {
        self.replies.push(VecDeque::new());
        self.replies.len() - 1
    }

    fn send(&mut self, connection: ConnectionId, request: Request) {
        self.nsqd.receive(connection, request, self.now, &mut self.rng);
        let rounds = self.rng.usize(..4);
        self.run(rounds);
    }

    fn receive(&mut self, connection: ConnectionId) -> Option<Reply> {
        self.replies[connection].pop_front()
    }

    fn ask(&mut self, request: Request) -> Vec<TopicStats> {
        let connection = self.connect();
        self.send(connection, request);
        self.run(usize::MAX);
        match self.receive(connection) {
            Some(Reply::Stats(stats)) => vec![stats],
            Some(Reply::Topics(topics)) => topics,
            Some(Reply::Done) => Vec::new(),
            other => panic!("the answer was {other:?}"),
        }
    }

    fn restart(&mut self, exit: Exit) {
        self.nsqd.stop(exit, self.now, &mut self.rng);
        self.nsqd.start(self.now);
    }
}

/// The steps of a script, on one topic and one channel. Each message's body is a number.
struct Script {
    server: Box<dyn Server>,
    /// What has come on each connection, and no step has expected yet.
    unread: BTreeMap<ConnectionId, VecDeque<String>>,
    /// The connections that answer heartbeats.
    alive: Vec<ConnectionId>,
    ids: BTreeMap<String, MessageId>,
}

/// The figures of `/stats` that the product reads.
#[derive(Debug, Default, PartialEq)]
struct Figures {
    topic_depth: u64,
    depth: u64,
    on_disk: u64,
    in_flight: usize,
    messages: u64,
    requeues: u64,
    timeouts: u64,
    /// The `RDY` and the messages in flight of each client.
    clients: Vec<(i64, i64)>,
}

fn on_both(flags: Flags, script: impl Fn(&mut Script)) {
    let models = (0..SEEDS)
        .map(|seed| (format!("the model, seed {seed}"), Box::new(Model::new(flags, seed)) as _));
    let real = ("the real nsqd".to_owned(), Box::new(RealNsqd::new(flags)) as Box<dyn Server>);
    for (name, server) in [real].into_iter().chain(models) {
        println!("on {name}");
        script(&mut Script {
            server,
            unread: BTreeMap::new(),
            alive: Vec::new(),
            ids: BTreeMap::new(),
        });
    }
}

impl Script {
    fn connect(&mut self, msg_timeout: Time) -> ConnectionId {
        let client = self.server.connect();
        self.unread.insert(client, VecDeque::new());
        self.alive.push(client);
        self.server.send(client, Request::Identify { client_id: "script".to_owned(), msg_timeout });
        self.expect(client, "identified");
        client
    }

    fn subscribe(&mut self, msg_timeout: Time, rdy: usize) -> ConnectionId {
        let client = self.connect(msg_timeout);
        self.server.send(client, Request::Sub { topic: "t".into(), channel: "c".into() });
        self.expect(client, "OK");
        self.send(client, Command::Rdy(rdy));
        client
    }

    fn publish(&mut self, numbers: impl IntoIterator<Item = u64>) {
        let client = self.connect(SHORT_TIMEOUT);
        let bodies = numbers.into_iter().map(|n| n.to_string().into()).collect();
        self.server.send(client, Request::Publish { topic: "t".into(), bodies });
        self.expect(client, "OK");
        self.hang_up(client);
    }

    fn send(&mut self, client: ConnectionId, command: Command<'static>) {
        self.server.send(client, Request::Command(command));
    }

    fn answer(&mut self, client: ConnectionId, command: fn(MessageId) -> Command<'static>, n: u64) {
        self.send(client, command(self.ids[&n.to_string()]));
    }

    fn hang_up(&mut self, client: ConnectionId) {
        self.alive.retain(|&it| it != client);
        self.server.send(client, Request::HangUp);
        self.expect(client, "closed");
    }

    fn restart(&mut self, exit: Exit) {
        self.alive.clear();
        self.unread.clear();
        self.server.restart(exit);
    }

    fn read(&mut self) {
        for (&client, unread) in &mut self.unread {
            while unread.back().is_none_or(|last| last != "closed")
                && let Some(reply) = self.server.receive(client)
            {
                unread.extend(match reply {
                    Reply::Frame(Frame::Heartbeat) => {
                        if self.alive.contains(&client) {
                            self.server.send(client, Request::Command(Command::Nop));
                        }
                        None
                    }
                    Reply::Frame(Frame::Message(message)) => {
                        let number = String::from_utf8(message.body.into()).unwrap();
                        self.ids.insert(number.clone(), message.id);
                        Some(number)
                    }
                    Reply::Frame(Frame::Response(text)) => {
                        Some(String::from_utf8(text.into()).unwrap())
                    }
                    Reply::Frame(Frame::NotInFlight(_) | Frame::NotRequeued) => {
                        Some("not-in-flight".to_owned())
                    }
                    Reply::Identified(_) => Some("identified".to_owned()),
                    Reply::Closed => Some("closed".to_owned()),
                    other => panic!("{other:?}"),
                });
            }
        }
    }

    /// Waits until `look` gives `expected`.
    #[track_caller]
    fn await_value<T: PartialEq + Debug>(
        &mut self,
        expected: T,
        mut look: impl FnMut(&mut Self) -> T,
    ) {
        let deadline = self.server.now() + DEADLINE;
        loop {
            self.read();
            match look(self) {
                seen if seen == expected => return,
                seen if deadline < self.server.now() => assert_eq!(seen, expected),
                _ => self.server.pass(POLL),
            }
        }
    }

    #[track_caller]
    fn take(&mut self, client: ConnectionId, count: usize) -> Vec<String> {
        self.await_value(count, |script| script.unread[&client].len().min(count));
        self.unread.get_mut(&client).unwrap().drain(..count).collect()
    }

    /// The next things to come on a connection must be these words.
    #[track_caller]
    fn expect(&mut self, client: ConnectionId, words: &str) {
        assert_eq!(self.take(client, words.split(' ').count()).join(" "), words);
    }

    #[track_caller]
    fn expect_stats(&mut self, expected: Figures) {
        self.await_value(expected, |script| Figures::of(script.server.stats("t")));
    }
}

impl Figures {
    fn of(topic: TopicStats) -> Self {
        let channel = topic.channel("c").cloned().unwrap_or_default();
        Self {
            topic_depth: topic.depth,
            depth: channel.depth,
            on_disk: channel.backend_depth,
            in_flight: channel.in_flight_count,
            messages: channel.message_count,
            requeues: channel.requeue_count,
            timeouts: channel.timeout_count,
            clients: channel
                .clients
                .iter()
                .map(|it| (it.ready_count, it.in_flight_count))
                .collect(),
        }
    }
}

fn figures(depth: u64, in_flight: usize, messages: u64) -> Figures {
    Figures { depth, in_flight, messages, ..Figures::default() }
}

fn mem_queue_size(mem_queue_size: usize) -> Flags {
    Flags { mem_queue_size, ..Flags::default() }
}

#[test]
fn a_topic_keeps_its_messages_until_it_has_a_channel() {
    on_both(Flags::default(), |nsqd| {
        nsqd.publish(1..=3);
        nsqd.expect_stats(Figures { topic_depth: 3, ..Figures::default() });
        nsqd.subscribe(LONG_TIMEOUT, 0);
        nsqd.expect_stats(Figures { clients: vec![(0, 0)], ..figures(3, 0, 3) });
    });
}

#[test]
fn a_paused_topic_keeps_its_messages_even_across_a_restart() {
    on_both(mem_queue_size(2), |nsqd| {
        let pause = |paused| Request::SetPaused { topic: "t".into(), paused };
        nsqd.subscribe(LONG_TIMEOUT, 9);
        nsqd.server.ask(pause(true));
        nsqd.publish(1..=3);
        nsqd.restart(Exit::Clean);
        let client = nsqd.subscribe(LONG_TIMEOUT, 9);
        nsqd.expect_stats(Figures { topic_depth: 3, clients: vec![(9, 0)], ..Figures::default() });
        nsqd.server.ask(pause(false));
        assert_eq!(nsqd.take(client, 3).len(), 3);
    });
}

#[test]
fn a_topic_is_found_by_its_channel_until_it_is_deleted_with_its_clients() {
    on_both(Flags::default(), |nsqd| {
        let clients = |nsqd: &mut Script, channel: &str| {
            let topics = nsqd.server.ask(Request::TopicsWith { channel: channel.into() });
            Vec::from_iter(topics.iter().map(|topic| topic.channels[0].client_count))
        };
        let client = nsqd.subscribe(LONG_TIMEOUT, 0);
        assert_eq!([clients(nsqd, "c"), clients(nsqd, "other")], [vec![1], vec![]]);
        nsqd.server.ask(Request::Delete { topic: "t".into() });
        nsqd.expect(client, "closed");
        assert_eq!(clients(nsqd, "c"), [0; 0]);
    });
}

#[test]
fn the_ids_of_a_topic_leave_room_for_every_message_between_them() {
    on_both(Flags::default(), |nsqd| {
        let client = nsqd.subscribe(LONG_TIMEOUT, 100);
        (0..10).for_each(|n| nsqd.publish(n * 10..n * 10 + 10));
        let numbers = nsqd.take(client, 100);
        let positions = Vec::from_iter(numbers.iter().map(|n| nsqd.ids[n].position()));
        let follows = |pair: &[u64]| {
            pair[1] == pair[0] + 1 || (pair[1] > pair[0] && pair[1].is_multiple_of(IDS_PER_TICK))
        };
        assert!(positions.windows(2).all(follows), "{positions:?}");
    });
}

#[test]
fn rdy_caps_what_is_in_flight_and_a_fin_frees_a_slot() {
    on_both(Flags::default(), |nsqd| {
        nsqd.publish(1..=5);
        let client = nsqd.subscribe(LONG_TIMEOUT, 2);
        nsqd.expect(client, "1 2");
        nsqd.expect_stats(Figures { clients: vec![(2, 2)], ..figures(3, 2, 5) });
        nsqd.answer(client, Command::Fin, 2);
        nsqd.expect(client, "3");
        nsqd.expect_stats(Figures { clients: vec![(2, 2)], ..figures(2, 2, 5) });
    });
}

#[test]
fn a_requeued_message_goes_to_the_tail() {
    on_both(Flags::default(), |nsqd| {
        nsqd.publish(1..=3);
        let client = nsqd.subscribe(LONG_TIMEOUT, 1);
        nsqd.expect(client, "1");
        nsqd.expect_stats(Figures { clients: vec![(1, 1)], ..figures(2, 1, 3) });
        nsqd.answer(client, Command::Req, 1);
        nsqd.send(client, Command::Rdy(10));
        nsqd.expect(client, "2 3 1");
        nsqd.expect_stats(Figures { requeues: 1, clients: vec![(10, 3)], ..figures(0, 3, 3) });
    });
}

#[test]
fn a_hang_up_leaves_messages_in_flight_where_no_other_client_can_finish_them() {
    on_both(Flags::default(), |nsqd| {
        nsqd.publish(1..=2);
        let first = nsqd.subscribe(LONG_TIMEOUT, 1);
        nsqd.expect(first, "1");
        nsqd.hang_up(first);
        let second = nsqd.subscribe(LONG_TIMEOUT, 0);
        nsqd.answer(second, Command::Fin, 1);
        nsqd.expect(second, "not-in-flight");
        nsqd.expect_stats(Figures { clients: vec![(0, 0)], ..figures(1, 1, 2) });
    });
}

#[test]
fn a_timeout_puts_a_message_at_the_tail_and_a_late_fin_fails() {
    on_both(Flags::default(), |nsqd| {
        nsqd.publish(1..=3);
        let slow = nsqd.subscribe(2 * SHORT_TIMEOUT, 1);
        nsqd.expect(slow, "1");
        nsqd.send(slow, Command::Rdy(0));
        nsqd.expect_stats(Figures { timeouts: 1, clients: vec![(0, 0)], ..figures(3, 0, 3) });
        nsqd.answer(slow, Command::Fin, 1);
        nsqd.expect(slow, "not-in-flight");
        let next = nsqd.subscribe(LONG_TIMEOUT, 3);
        nsqd.expect(next, "2 3 1");
    });
}

#[test]
fn a_late_fin_finishes_a_redelivery_which_counts_as_sent() {
    on_both(Flags::default(), |nsqd| {
        nsqd.publish([1]);
        let slow = nsqd.subscribe(2 * SHORT_TIMEOUT, 1);
        nsqd.expect(slow, "1 1");
        nsqd.answer(slow, Command::Fin, 1);
        nsqd.expect_stats(Figures { timeouts: 1, clients: vec![(1, 0)], ..figures(0, 0, 1) });
        assert_eq!(nsqd.server.stats("t").channels[0].clients[0].message_count, 2);
    });
}

#[test]
fn touching_holds_a_message_but_only_until_max_msg_timeout() {
    let max_msg_timeout = 8 * SECOND;
    on_both(Flags { max_msg_timeout, ..Flags::default() }, |nsqd| {
        nsqd.publish([1]);
        let (before, client) = (nsqd.server.now(), nsqd.subscribe(3 * SHORT_TIMEOUT, 1));
        nsqd.expect(client, "1");
        nsqd.await_value(true, |nsqd| {
            nsqd.answer(client, Command::Touch, 1);
            nsqd.unread[&client].iter().any(|word| word == "1")
        });
        assert!(nsqd.server.now() - before >= max_msg_timeout);
    });
}

#[test]
fn after_cls_rdy_is_ignored_and_fin_still_works() {
    on_both(Flags::default(), |nsqd| {
        nsqd.publish(1..=3);
        let client = nsqd.subscribe(LONG_TIMEOUT, 1);
        nsqd.expect(client, "1");
        nsqd.send(client, Command::Cls);
        nsqd.send(client, Command::Rdy(5));
        nsqd.answer(client, Command::Fin, 1);
        nsqd.expect(client, "CLOSE_WAIT");
        nsqd.expect_stats(Figures { clients: vec![(0, 0)], ..figures(2, 0, 3) });
    });
}

#[test]
fn a_client_that_misses_two_heartbeats_is_dropped() {
    on_both(Flags::default(), |nsqd| {
        let (before, client) = (nsqd.server.now(), nsqd.subscribe(LONG_TIMEOUT, 0));
        nsqd.alive.clear();
        nsqd.expect(client, "closed");
        assert!(nsqd.server.now() - before >= 2 * SECOND);
        nsqd.expect_stats(Figures::default());
    });
}

#[test]
fn a_backlog_that_spills_comes_back_whole_but_mixed() {
    on_both(mem_queue_size(100), |nsqd| {
        let client = nsqd.subscribe(LONG_TIMEOUT, 0);
        for (numbers, on_disk) in [(0..100, 0), (100..200, 100)] {
            nsqd.publish(numbers.clone());
            let backlog = figures(numbers.end, 0, numbers.end);
            nsqd.expect_stats(Figures { on_disk, clients: vec![(0, 0)], ..backlog });
        }
        // One at a time, so that the disk queue always has its next message ready.
        nsqd.send(client, Command::Rdy(1));
        let mut next = || {
            let n = nsqd.take(client, 1)[0].parse().unwrap();
            nsqd.answer(client, Command::Fin, n);
            n
        };
        let received = Vec::from_iter((0..200).map(|_| next()));
        assert!(!received.is_sorted());
        let (from_memory, from_disk): (Vec<u64>, Vec<u64>) =
            received.iter().partition(|&&n| n < 100);
        assert_eq!([from_memory, from_disk].concat(), Vec::from_iter(0..200));
    });
}

#[test]
fn with_no_memory_queue_a_backlog_keeps_its_order() {
    on_both(mem_queue_size(0), |nsqd| {
        nsqd.publish(0..200);
        let client = nsqd.subscribe(LONG_TIMEOUT, 200);
        assert_eq!(nsqd.take(client, 200), Vec::from_iter((0..200).map(|n| n.to_string())));
    });
}

#[test]
fn a_clean_restart_puts_what_was_in_flight_last_and_resets_the_counters() {
    on_both(Flags::default(), |nsqd| {
        nsqd.publish(1..=3);
        let client = nsqd.subscribe(LONG_TIMEOUT, 1);
        nsqd.expect(client, "1");
        nsqd.expect_stats(Figures { clients: vec![(1, 1)], ..figures(2, 1, 3) });
        nsqd.restart(Exit::Clean);
        nsqd.expect_stats(Figures { on_disk: 3, ..figures(3, 0, 0) });
        let client = nsqd.subscribe(LONG_TIMEOUT, 3);
        nsqd.expect(client, "2 3 1");
    });
}

#[test]
fn a_crash_loses_what_was_in_memory_or_in_flight() {
    on_both(Flags::default(), |nsqd| {
        nsqd.publish(1..=3);
        let client = nsqd.subscribe(LONG_TIMEOUT, 1);
        nsqd.expect(client, "1");
        nsqd.restart(Exit::Crash);
        nsqd.expect_stats(Figures::default());
        nsqd.publish([4]);
        let client = nsqd.subscribe(LONG_TIMEOUT, 1);
        nsqd.expect(client, "4");
    });
}

fn never_synced() -> Flags {
    Flags { sync_timeout: 3600 * SECOND, ..mem_queue_size(0) }
}

#[test]
fn a_crash_before_the_first_sync_loses_the_disk_queue() {
    on_both(never_synced(), |nsqd| {
        nsqd.subscribe(LONG_TIMEOUT, 0);
        nsqd.publish(1..=3);
        nsqd.expect_stats(Figures { on_disk: 3, clients: vec![(0, 0)], ..figures(3, 0, 3) });
        nsqd.restart(Exit::Crash);
        let client = nsqd.subscribe(LONG_TIMEOUT, 1);
        nsqd.publish([4]);
        nsqd.expect(client, "4");
    });
}

/// Leaves 1, 2, 3, 4, 5, 3, 4, 5 in the channel.
fn crash_with_a_stale_cursor(nsqd: &mut Script) {
    nsqd.subscribe(LONG_TIMEOUT, 0);
    nsqd.publish(1..=2);
    nsqd.expect_stats(Figures { on_disk: 2, clients: vec![(0, 0)], ..figures(2, 0, 2) });
    nsqd.restart(Exit::Clean);
    let client = nsqd.subscribe(LONG_TIMEOUT, 1);
    nsqd.publish(3..=5);
    nsqd.expect(client, "1");
    nsqd.expect_stats(Figures { on_disk: 4, clients: vec![(1, 1)], ..figures(4, 1, 3) });
    nsqd.restart(Exit::Crash);
    // The topic passes 3 to 5 on again. The channel holds eight, and counts five.
    nsqd.expect_stats(Figures { on_disk: 5, ..figures(5, 0, 3) });
}

#[test]
fn after_a_crash_the_disk_is_read_from_the_last_sync_and_its_depth_can_go_negative() {
    on_both(never_synced(), |nsqd| {
        crash_with_a_stale_cursor(nsqd);
        let client = nsqd.subscribe(LONG_TIMEOUT, 1);
        for n in [1, 2, 3, 4, 5] {
            nsqd.expect(client, &n.to_string());
            nsqd.answer(client, Command::Fin, n);
        }
        nsqd.expect(client, "3");
        // The depth is -1 now, which reads as 1.
        nsqd.expect_stats(Figures { on_disk: 1, clients: vec![(1, 1)], ..figures(1, 1, 3) });
    });
}

#[test]
fn two_copies_of_an_id_in_flight_are_kept_once_and_counted_twice() {
    on_both(never_synced(), |nsqd| {
        crash_with_a_stale_cursor(nsqd);
        let client = nsqd.subscribe(LONG_TIMEOUT, 10);
        nsqd.expect(client, "1 2 3 4 5 3 4 5");
        (1..=5).for_each(|n| nsqd.answer(client, Command::Fin, n));
        nsqd.expect_stats(Figures { clients: vec![(10, 3)], ..figures(0, 0, 3) });
    });
}

/// The real nsqd does this too rarely for a script.
#[test]
fn the_models_stats_can_miss_a_message_that_is_moving() {
    let backlog_seen = |seed| {
        let mut model = Model::new(Flags::default(), seed);
        model.nsqd.channel("t", "c", 0);
        model.nsqd.publish("t", vec!["1".into()], 0);
        model.stats("t").backlog("c")
    };
    let seen = Vec::from_iter((0..200).map(backlog_seen));
    assert!(seen.contains(&0) && seen.contains(&1));
}
