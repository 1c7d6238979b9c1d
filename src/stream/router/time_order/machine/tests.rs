use super::*;
use crate::nsq::stats::by_name;
use crate::nsq::subscription::position::Position;
use crate::nsq::subscription::snapshot::ChannelSnapshot;
use crate::nsq::{ChannelStats, TopicStats};
use crate::stream::router::machine::{HomeProgress, Supply};
use crate::testing::{message, nsqds};

const MAX_WAIT: Duration = Duration::from_secs(10);
const HOUR: i64 = 3_600_000_000_000;
const NOTHING: [i64; 0] = [];

/// One source for each host, and one shard. A message's ID is its timestamp, unless a test says so.
struct Router {
    order: TimeOrder,
    sources: Vec<Fed>,
    now: Instant,
    actions: Vec<Action>,
}

struct Fed {
    id: SourceId,
    offered: u64,
    reached: i64,
    supply: Supply,
    condition: Condition,
}

fn channel(host: char, topic: &str) -> Channel {
    let nsqd = nsqds(&host.to_string()).pop_first().unwrap();
    Channel { nsqd, topic: topic.to_owned(), name: "c".to_owned() }
}

fn counters(topic: &str, message_count: u64) -> TopicStats {
    let channel = ChannelStats { channel_name: "c".to_owned(), message_count, ..<_>::default() };
    let (topic_name, channels) = (topic.to_owned(), vec![channel]);
    TopicStats { topic_name, message_count, channels, ..TopicStats::default() }
}

impl Router {
    fn new(hosts: &str, topics: &[&str]) -> Self {
        let (now, topics) = (Instant::now(), topics.iter().map(|&it| it.to_owned()).collect());
        let order = TimeOrder::new((topics, "c".to_owned()), 1, MAX_WAIT, now);
        let mut router = Self { order, sources: Vec::new(), now, actions: Vec::new() };
        hosts.chars().for_each(|host| router.add(host, None));
        router.tell(Event::Searching(false));
        router
    }

    fn add(&mut self, host: char, overtaken: Option<i64>) {
        let id = self.order.add(&channel(host, "t"), overtaken, self.now).unwrap();
        let (supply, condition) = (Supply::Subscription, Condition::Open);
        self.sources.push(Fed { id, offered: 0, reached: i64::MIN, supply, condition });
        self.offer(self.sources.len() - 1, &[]);
    }

    /// Returns the timestamps of what is published.
    fn tell(&mut self, event: Event) -> Vec<i64> {
        self.order.handle(event, self.now);
        self.pass(Duration::from_millis(10))
    }

    fn pass(&mut self, time: Duration) -> Vec<i64> {
        let (until, mut published) = (self.now + time, Vec::new());
        while self.now < until {
            let wake_at = self.order.advance(self.now);
            self.now = wake_at.unwrap_or(until).min(until);
            for action in self.order.take_actions() {
                if let Action::Publish(_, batch) | Action::PublishAlone(_, _, batch) = &action {
                    published.extend(batch.iter().map(|it| it.timestamp));
                }
                self.actions.push(action);
            }
        }
        published
    }

    fn offer(&mut self, source: usize, timestamps: &[i64]) -> Vec<i64> {
        let stamped = |&timestamp: &i64| Message { timestamp, ..message(timestamp as u64) };
        self.offer_messages(source, timestamps.iter().map(stamped).collect())
    }

    fn offer_messages(&mut self, source: usize, batch: Vec<Message>) -> Vec<i64> {
        let fed = &mut self.sources[source];
        fed.offered += batch.len() as u64;
        fed.reached = batch.iter().map(|it| it.timestamp).fold(fed.reached, i64::max);
        let position = Position::after(&ChannelSnapshot::new(&counters("t", fed.offered), "c", ""));
        let position = Some(position).filter(|_| fed.condition == Condition::Open);
        let homes = vec![HomeProgress { supply: fed.supply, reached: fed.reached }];
        let offer = Offer {
            batches: Vec::from_iter((!batch.is_empty()).then_some((Shard(0), batch))),
            standing: Standing { position, condition: fed.condition, ..Standing::default() },
            progress: Progress { homes, ..Progress::default() },
        };
        let id = fed.id;
        self.tell(Event::Offer(id, offer))
    }

    fn set(&mut self, source: usize, condition: Condition) -> Vec<i64> {
        self.sources[source].condition = condition;
        self.offer(source, &[])
    }

    /// Answers the reading that is under way: the topic has had this many messages.
    fn answer(&mut self, source: usize, count: u64) -> Vec<i64> {
        self.answer_with(source, vec![counters("t", count)])
    }

    fn answer_with(&mut self, source: usize, topics: Vec<TopicStats>) -> Vec<i64> {
        let server = self.sources[source].id.server;
        let is_it = |it: &Action| matches!(it, Action::Read(id, ..) if *id == server);
        self.actions.remove(self.actions.iter().position(is_it).expect("a reading was asked for"));
        self.tell(Event::Reading(server, Some(by_name(topics).into())))
    }

    fn late(&self) -> usize {
        self.actions.iter().map(|it| if let Action::CountLate(n) = it { *n } else { 0 }).sum()
    }
}

#[test]
fn busy_sources_are_merged_as_far_as_the_slowest_has_come() {
    let mut router = Router::new("ab", &["t"]);
    assert_eq!(router.offer(0, &[1, 4, 6]), NOTHING);
    assert_eq!(router.offer(1, &[2, 3, 5]), [1, 2, 3, 4, 5]);
    assert_eq!(router.offer(1, &[7]), [6]);
}

#[test]
fn a_quiet_source_is_awaited_until_it_has_offered_all_that_a_reading_counts() {
    let mut router = Router::new("ab", &["t"]);
    assert_eq!(router.offer(0, &[5]), NOTHING);
    assert_eq!(router.answer(1, 1), NOTHING);
    assert_eq!(router.offer(1, &[3]), [3, 5]);
}

#[test]
fn a_reading_proves_nothing_for_a_message_that_came_after_its_request() {
    let mut router = Router::new("ab", &["t"]);
    router.offer(0, &[5]);
    router.offer(0, &[6]);
    assert_eq!(router.answer(1, 0), [5]);
    assert_eq!(router.answer(1, 0), [6]);
}

#[test]
fn a_clock_that_is_far_ahead_waits_only_for_what_a_busy_source_had_then() {
    let mut router = Router::new("ab", &["t"]);
    assert_eq!(router.offer(0, &[HOUR]), NOTHING);
    assert_eq!(router.answer(1, 2), NOTHING);
    assert_eq!(router.offer(1, &[1]), [1]);
    assert_eq!(router.offer(1, &[2, 3]), [2, 3, HOUR]);
}

#[test]
fn a_message_that_must_wait_holds_up_a_later_one_that_need_not() {
    let mut router = Router::new("abc", &["t"]);
    router.offer(0, &[5]);
    router.offer(1, &[4]);
    assert_eq!([router.answer(1, 1), router.answer(2, 0)], [NOTHING; 2]);
    assert_eq!(router.answer(2, 0), [4, 5]);
}

#[test]
fn a_source_keeps_its_own_order_when_its_clock_steps_back() {
    let mut router = Router::new("ab", &["t"]);
    router.offer(0, &[HOUR, 1, 2]);
    assert_eq!(router.answer(1, 0), [HOUR, 1, 2]);
}

#[test]
fn a_timestamp_that_was_taken_late_hides_no_message_behind_it() {
    let mut router = Router::new("ab", &["t"]);
    let stalled = Message { timestamp: 9, ..message(1) };
    router.offer_messages(0, vec![stalled, Message { timestamp: 2, ..message(2) }]);
    assert_eq!(router.offer(1, &[5]), [9, 2, 5]);
}

#[test]
fn what_is_parked_for_the_home_is_awaited_though_the_channel_is_empty() {
    let mut router = Router::new("ab", &["t"]);
    router.sources[1].supply = Supply::Parked;
    router.offer(1, &[]);
    router.offer(0, &[5]);
    assert_eq!([router.answer(1, 0), router.pass(Duration::from_secs(1))], [NOTHING; 2]);
    assert_eq!(router.order.waiting(router.sources[0].id), [0], "the other parks too");
    assert!(!router.actions.iter().any(|it| matches!(it, Action::Read(..))), "none could help");
    router.sources[1].supply = Supply::Subscription;
    assert_eq!(router.offer(1, &[3]), [3, 5]);
}

#[test]
fn a_silent_source_is_passed_over_after_max_wait_and_its_late_messages_are_counted() {
    let mut router = Router::new("ab", &["t"]);
    router.offer(0, &[5]);
    assert_eq!(router.pass(MAX_WAIT - Duration::from_millis(50)), NOTHING);
    assert_eq!(router.order.report.awaited, [(Cause::Silent, channel('b', "t"))]);
    assert_eq!(router.pass(Duration::from_millis(50)), [5]);
    assert_eq!(router.order.report.passed_over, [channel('b', "t")]);
    assert_eq!(router.offer(0, &[8]), [8]);

    router.answer(1, 3);
    assert_eq!((router.offer(1, &[3, 7, 9]), router.late()), (vec![3, 7], 2));
    router.pass(Duration::from_secs(1));
    assert_eq!(router.order.report.passed_over, []);
}

#[test]
fn a_source_that_answers_is_awaited_for_as_long_as_it_gathers() {
    let mut router = Router::new("ab", &["t"]);
    router.set(1, Condition::Gathering);
    router.offer(0, &[5]);
    for _ in 0..100 {
        assert_eq!([router.answer(1, 1_000_000), router.pass(MAX_WAIT / 50)], [NOTHING; 2]);
    }
    assert_eq!(router.order.report.awaited, [(Cause::Gathering, channel('b', "t"))]);
}

#[test]
fn sources_that_have_failed_together_are_awaited_again_when_the_first_is_back() {
    let mut router = Router::new("ab", &["t"]);
    router.offer(0, &[5]);
    [0, 1].into_iter().for_each(|source| _ = router.set(source, Condition::Failing));
    assert_eq!(router.pass(2 * MAX_WAIT), [5]);
    router.set(0, Condition::Open);
    assert_eq!([router.offer(0, &[8]), router.pass(MAX_WAIT / 2)], [NOTHING; 2]);
}

#[test]
fn a_topic_that_a_known_nsqd_has_just_created_is_awaited() {
    let mut router = Router::new("a", &["t", "new"]);
    router.offer(0, &[5]);
    assert_eq!(router.answer(0, 1), [5]);
    router.offer(0, &[8]);
    assert_eq!(router.answer_with(0, vec![counters("t", 2), counters("new", 1)]), NOTHING);
    assert!(router.actions.contains(&Action::Found(channel('a', "new"))));
    assert!(
        matches!(router.actions.last(), Some(Action::Read(_, _, None))),
        "it may lack the channel"
    );
}

#[test]
fn a_source_is_given_up_once_a_reading_of_all_topics_confirms_that_it_is_gone() {
    let (mut router, gone) = (Router::new("ab", &["t"]), Action::Gone(channel('b', "t")));
    router.offer(0, &[5]);
    router.answer_with(1, Vec::new());
    assert!(
        matches!(router.actions[..], [.., Action::Read(_, _, None)])
            && !router.actions.contains(&gone)
    );
    router.answer_with(1, Vec::new());
    assert!(router.actions.contains(&gone));
    assert_eq!(router.tell(Event::Ended(router.sources[1].id)), [5]);
}

#[test]
fn one_source_needs_no_reading_and_the_old_backlog_of_a_second_is_counted() {
    let mut router = Router::new("a", &["t"]);
    assert_eq!(router.offer(0, &[5]), [5]);
    assert!(matches!(router.actions[..], [Action::PublishAlone(..)]));
    router.add('b', None);
    assert_eq!((router.offer(1, &[3, 4, 6]), router.late()), (vec![3, 4], 2));
}

#[test]
fn what_an_earlier_router_has_overtaken_is_late_until_the_source_has_caught_up() {
    let mut router = Router::new("", &["t"]);
    router.add('a', Some(5));
    assert_eq!(router.order.report.overtaken, [channel('a', "t")]);
    router.answer(0, 2);
    assert_eq!((router.offer(0, &[4, 6]), router.late()), (vec![4, 6], 1));
    router.pass(Duration::from_secs(2));
    assert_eq!(router.order.report.overtaken, []);
}

#[test]
fn a_handover_withholds_what_waits() {
    let mut router = Router::new("ab", &["t"]);
    router.offer(0, &[5, 6]);
    assert_eq!(router.order.close(router.sources[0].id), Some(vec![2]));
    assert_eq!(router.tell(Event::Ended(router.sources[1].id)), NOTHING);
}

#[test]
fn each_source_gets_its_own_part_of_a_receipt() {
    let mut router = Router::new("ab", &["t"]);
    router.offer(0, &[1, 3]);
    router.offer(1, &[2, 4]);
    let published = router.actions.drain(..).find_map(|it| match it {
        Action::Publish(_, batch) => Some(batch),
        _ => None,
    });
    router.tell(Event::Receipt(Receipt::Confirmed(published.unwrap())));
    let part = |source: usize, numbers: &[u64]| {
        let messages = numbers.iter().map(|&n| Message { timestamp: n as i64, ..message(n) });
        Action::Receipt(router.sources[source].id, Receipt::Confirmed(messages.collect()))
    };
    assert_eq!(router.actions, [part(0, &[1, 3]), part(1, &[2])]);
}

#[test]
fn receipts_reach_their_source_while_its_nsqd_is_also_known_by_another_http_port() {
    for is_stale_first in [false, true] {
        let mut router = Router::new("b", &["t"]);
        let mut stale = channel('a', "t");
        stale.nsqd.http.port += 1;
        let add_stale = |router: &mut Router| router.order.add(&stale, None, router.now).unwrap();
        let first = is_stale_first.then(|| add_stale(&mut router));
        router.add('a', None);
        router.offer(1, &[1]);
        let (live, stale) = (router.sources[1].id, first.unwrap_or_else(|| add_stale(&mut router)));
        router.pass(2 * MAX_WAIT);
        let published = router.actions.drain(..).find_map(|action| match action {
            Action::Publish(_, batch) => Some(batch),
            _ => None,
        });
        router.tell(Event::Receipt(Receipt::Confirmed(published.unwrap())));
        let gets =
            |id| router.actions.iter().any(|it| matches!(it, Action::Receipt(to, _) if *to == id));
        assert_eq!([live, stale].map(gets), [true, false]);
    }
}
