mod batches;

use super::*;
use crate::nsq::subscription::shelves::ShelfFlags;
use crate::records::KeyState;
use crate::testing::{config, id, key_rule, keyed, parking};

const WINDOW: usize = 16;
const SLOW_KEY: Duration = Duration::from_secs(5);
const DRAIN_TIMEOUT: Duration = Duration::from_secs(15);

/// Holds one message for each letter of `keys`, numbered from 0.
fn holding(keys: &str, now: Instant) -> ShardMachine {
    holding_with(&config(1).handler, keys, now)
}

fn holding_with(settings: &config::Handler, keys: &str, now: Instant) -> ShardMachine {
    holding_in(Dispatcher::new(settings, false), keys, now)
}

fn holding_in(dispatcher: Dispatcher, keys: &str, now: Instant) -> ShardMachine {
    let mut worker = ShardMachine::new(
        Shard(0),
        std::num::NonZeroU32::MIN,
        (key_rule(), Packs::Possible),
        dispatcher,
        Steering::default(),
        parking(now),
        now,
    );
    let messages = (0..).zip(keys.chars()).map(|(n, key)| keyed(n, &key.to_string()));
    worker.handle(Event::Window(WINDOW), now);
    worker.handle(Event::Delivered(messages.collect()), now);
    worker
}

fn after(worker: &mut ShardMachine, event: Event<'_>, now: Instant) -> Vec<Action> {
    worker.handle(event, now);
    at(worker, now)
}

fn at(worker: &mut ShardMachine, now: Instant) -> Vec<Action> {
    worker.advance(now);
    let mut actions = worker.take_actions();
    actions.retain(|action| !matches!(action, Action::ShowWaiting(_)));
    actions
}

#[test]
fn a_message_is_finished_only_once_it_is_handled_or_its_dead_letter_is_confirmed() {
    let now = Instant::now();
    let mut worker = holding("ab", now);
    let (a, b) = (
        worker.start_call(Turn::First, now).unwrap(),
        worker.start_call(Turn::First, now).unwrap(),
    );
    assert_eq!(at(&mut worker, now), []);
    assert_eq!(after(&mut worker, Event::Answered(a, Ok(())), now), [Action::Finish(vec![id(0)])]);
    let rejected = after(&mut worker, Event::Answered(b, Err(Failure::reject("no"))), now);
    let Ok([Action::DeadLetter(letters)]) = <[_; 1]>::try_from(rejected) else { panic!() };
    let confirmed = Event::LettersConfirmed(letters);
    assert_eq!(after(&mut worker, confirmed, now), [Action::Finish(vec![id(1)])]);
}

#[test]
fn a_drain_that_runs_out_of_time_starts_no_call_and_waits_for_those_that_run() {
    let now = Instant::now();
    let (mut worker, deadline) = (holding("aa", now), now + DRAIN_TIMEOUT);
    assert_eq!(after(&mut worker, Event::Drain { deadline }, now), [Action::DrainSubscription]);
    let running = worker.start_call(Turn::First, now).unwrap();
    assert_eq!(at(&mut worker, deadline), [Action::ReportDrainTimeout]);
    worker.handle(Event::Answered(running, Ok(())), deadline);
    assert!(worker.start_call(Turn::First, now).is_none());
    assert_eq!(at(&mut worker, deadline), [Action::Finish(vec![id(0)]), Action::CloseSubscription]);
}

#[test]
fn a_call_that_never_ends_does_not_hold_the_shard_for_ever() {
    let now = Instant::now();
    let mut worker = holding("a", now);
    worker.start_call(Turn::First, now).unwrap();
    assert_eq!(after(&mut worker, Event::Drained, now), []);
    assert_eq!(at(&mut worker, now + CALL_GRACE), [Action::CloseSubscription]);
}

#[test]
fn a_paused_shard_starts_no_call_and_gives_up_a_drain_at_once() {
    let now = Instant::now();
    let mut worker = holding("a", now);
    worker.handle(Event::Steered(Steering { is_paused: true, is_resharding: false }), now);
    assert!(worker.start_call(Turn::First, now).is_none());
    let drained = after(&mut worker, Event::Drain { deadline: now + DRAIN_TIMEOUT }, now);
    assert_eq!(drained, [Action::DrainSubscription, Action::CloseSubscription]);
}

#[test]
fn a_stuck_key_stays_stuck_through_a_reshard_and_a_pause_and_no_other_becomes_so() {
    let now = Instant::now();
    let (mut worker, later) = (holding("abc", now), now + SLOW_KEY);
    let _unanswered = worker.start_call(Turn::First, now).unwrap();
    let failing = worker.start_call(Turn::First, now).unwrap();
    worker.handle(Event::Answered(failing, Err(Failure::retry("no"))), now);
    for (is_paused, is_resharding) in [(false, true), (true, false), (false, false)] {
        worker.handle(Event::Steered(Steering { is_paused, is_resharding }), later);
        let listed =
            Vec::from_iter(worker.waiting_keys(later).iter().map(|it| (it.state, it.paused)));
        assert_eq!(listed, [(KeyState::Unanswered, is_paused), (KeyState::Failing, is_paused)]);
        let healthy = if is_paused { KeyState::Paused } else { KeyState::Flowing };
        assert_eq!(worker.waiting_key("c", later).unwrap().state, healthy);
    }
}

#[test]
fn a_skip_takes_only_the_message_that_was_shown_and_its_letter_keeps_the_error() {
    let now = Instant::now();
    let mut worker = holding("aa", now);
    let fail = |worker: &mut ShardMachine| {
        let attempt = worker.start_call(Turn::First, now).unwrap();
        worker.handle(Event::Answered(attempt, Err(Failure::retry("no"))), now);
    };
    fail(&mut worker);
    let shown = worker.waiting_key("a", now).unwrap().message;
    assert_eq!(worker.skip("a", shown.as_deref(), Vec::new, now), Some(id(0)));
    let Some(Action::DeadLetter(letters)) = at(&mut worker, now).pop() else { panic!("no letter") };
    assert_eq!(letters[0].reason.to_string(), r#"the skip command was used; last error "no""#);
    worker.handle(Event::LettersConfirmed(letters), now);
    fail(&mut worker);
    assert_eq!(worker.skip("a", shown.as_deref(), Vec::new, now), None);
    assert_eq!(worker.skip("a", None, Vec::new, now), Some(id(1)));
}

#[test]
fn a_lost_lease_finishes_what_was_handled_and_waits_for_nothing() {
    let now = Instant::now();
    let mut worker = holding("ab", now);
    let (a, _running) = (
        worker.start_call(Turn::First, now).unwrap(),
        worker.start_call(Turn::First, now).unwrap(),
    );
    worker.handle(Event::Answered(a, Ok(())), now);
    let actions = after(&mut worker, Event::LeaseLost, now);
    assert_eq!(actions, [Action::Finish(vec![id(0)]), Action::CloseSubscription]);
}

#[test]
fn only_a_stuck_key_is_skipped_and_its_next_message_waits_for_the_dead_letter() {
    let now = Instant::now();
    let mut worker = holding("aa", now);
    let running = Vec::from_iter(worker.start_call(Turn::First, now));
    assert_eq!(worker.skip("a", None, || panic!("its call must go on"), now), None);
    assert_eq!(worker.skip("a", None, || running, now + SLOW_KEY), Some(id(0)));
    assert!(matches!(at(&mut worker, now + SLOW_KEY)[..], [Action::DeadLetter(_)]));
    assert!(!worker.has_call(Turn::First));
}

fn parked(worker: &ShardMachine) -> String {
    worker.parking.lanes().map(|key| &**key).collect()
}

/// Answers every call that can start, and lets a second pass.
fn answer_for_a_second(
    worker: &mut ShardMachine,
    answer: impl Fn(&str) -> Result<(), Failure>,
    start: Instant,
) {
    for now in (0..=10).map(|tenth| start + Duration::from_millis(100) * tenth) {
        worker.advance(now);
        while let Some(head) =
            worker.start_call(Turn::Retry, now).or_else(|| worker.start_call(Turn::First, now))
        {
            let answer = answer(&head.key);
            worker.handle(Event::Answered(head, answer), now);
        }
        worker.advance(now);
    }
}

#[test]
fn failing_keys_are_parked_once_they_have_a_quarter_of_the_window() {
    let fails = |key: &str| if key == "z" { Ok(()) } else { Err(Failure::retry("no")) };
    for (keys, expected) in
        [("aaazzzz", ""), ("aaaaz", "a"), ("aabbz", "ab"), (&"a".repeat(WINDOW), "a")]
    {
        let now = Instant::now();
        let mut worker = holding(keys, now);
        answer_for_a_second(&mut worker, fails, now);
        assert_eq!(parked(&worker), expected, "{keys}");
    }
}

#[test]
fn an_unavailable_handler_parks_one_key_but_none_of_several() {
    for (keys, expected) in [("aaaaaaaaaaaaaaaa", "a"), ("aaaaaaaaaaaaaaab", "")] {
        let now = Instant::now();
        let mut worker = holding(keys, now);
        answer_for_a_second(&mut worker, |_| Err(Failure::unavailable("down")), now);
        assert_eq!(parked(&worker), expected, "{keys}");
    }
}

#[test]
fn a_hot_key_is_parked_only_if_the_window_is_full_and_the_handler_has_room() {
    for (keys, calls, expected) in
        [("aaaaaaaaaaaaaaab", 2, "a"), ("aaaaaaaaaaaaaaab", 1, ""), ("aaaaaaab", 2, "")]
    {
        let now = Instant::now();
        let mut worker = holding(keys, now);
        (0..calls).for_each(|_| _ = worker.start_call(Turn::First, now).unwrap());
        (0..=10).for_each(|tenth| _ = worker.advance(now + Duration::from_millis(100) * tenth));
        assert_eq!(parked(&worker), expected, "{keys} with {calls} calls");
    }
}

#[test]
fn an_exhausted_key_waits_for_a_retry_and_then_has_all_its_attempts() {
    let (now, on_exhausted) = (Instant::now(), config::OnExhausted::Park);
    let settings = config::Handler { max_attempts: 2, on_exhausted, ..config(1).handler };
    let mut worker = holding_with(&settings, "aa", now);
    answer_for_a_second(&mut worker, |_| Err(Failure::retry("no")), now);
    let later = now + Duration::from_hours(1);
    assert!(!at(&mut worker, later).iter().any(|it| matches!(it, Action::DeadLetter(_))));
    let waiting = worker.waiting_key("a", later).unwrap();
    assert_eq!(
        (waiting.state, waiting.messages, worker.has_call(Turn::First)),
        (KeyState::Exhausted, 2, false)
    );
    worker.retry("a");
    let head = worker.start_call(Turn::First, now).unwrap();
    assert_eq!((head.message.id, head.number), (id(0), 1));
}

#[test]
fn a_drop_takes_what_waits_in_order_and_leaves_what_comes_later() {
    let now = Instant::now();
    let mut worker = holding("aaa", now);
    answer_for_a_second(&mut worker, |_| Err(Failure::retry("no")), now);
    let now = now + Duration::from_secs(1);
    worker.drop_key("a", None, Vec::new, now);
    worker.handle(Event::Delivered(vec![keyed(3, "a")]), now);
    let mut dropped = Vec::new();
    while let Some(letters) = at(&mut worker, now).into_iter().find_map(|action| match action {
        Action::DeadLetter(letters) => Some(letters),
        _ => None,
    }) {
        dropped.extend(letters.iter().map(|letter| letter.message.id));
        worker.handle(Event::LettersConfirmed(letters), now);
    }
    assert_eq!(
        (dropped, worker.start_call(Turn::First, now).unwrap().message.id),
        (vec![id(0), id(1), id(2)], id(3))
    );
}

#[test]
fn a_drop_that_names_a_message_starts_only_while_that_is_the_oldest() {
    let now = Instant::now();
    let mut worker = holding("aa", now);
    answer_for_a_second(&mut worker, |_| Err(Failure::retry("no")), now);
    let now = now + Duration::from_secs(1);
    let states = [id(1), id(0)].map(|shown| {
        worker.drop_key("a", Some(&shown.to_string()), Vec::new, now);
        worker.waiting_key("a", now).unwrap().state
    });
    assert_eq!(states, [KeyState::Failing, KeyState::Dropping]);
}

#[test]
fn a_hot_key_is_parked_though_each_look_finds_its_next_call_just_ready() {
    let start = Instant::now();
    let mut worker = holding(&"a".repeat(WINDOW), start);
    for tenth in 0..=10 {
        let now = start + Duration::from_millis(100) * tenth;
        let head = worker.start_call(Turn::First, now).unwrap();
        worker.handle(Event::Answered(head, Ok(())), now);
        worker.handle(Event::Delivered(vec![keyed(100 + u64::from(tenth), "a")]), now);
        worker.advance(now);
        if parked(&worker) == "a" {
            return;
        }
    }
    panic!("it was not parked");
}

#[test]
fn a_drain_waits_for_the_dead_letter_of_a_parked_message() {
    let now = Instant::now();
    let mut worker = holding("a", now);
    let head = worker.start_call(Turn::First, now).unwrap();
    let rejected = after(&mut worker, Event::Answered(head, Err(Failure::reject("no"))), now);
    let Ok([Action::DeadLetter(letters)]) = <[_; 1]>::try_from(rejected) else { panic!() };
    let flags = ShelfFlags { max_msg_size: 1000, mem_queue_size: 0, max_rdy_count: 100 };
    after(&mut worker, Event::Drain { deadline: now + DRAIN_TIMEOUT }, now);
    for event in
        [ShelfEvent::Required(Ok(flags)), ShelfEvent::Written(Ok(())), ShelfEvent::Written(Ok(()))]
    {
        after(&mut worker, Event::Shelf(event), now);
    }
    assert!(worker.parking.is_at_rest());
    assert_eq!(after(&mut worker, Event::Drained, now), []);
    let actions = after(&mut worker, Event::LettersConfirmed(letters), now);
    assert!(
        !actions.contains(&Action::CloseSubscription),
        "its copy has yet to be taken off the shelf"
    );
}

#[test]
fn a_key_that_only_waits_for_its_turn_is_not_stuck() {
    let now = Instant::now();
    let (mut worker, later) = (holding("ab", now), now + 2 * SLOW_KEY);
    let _running = worker.start_call(Turn::First, later).unwrap();
    assert_eq!(worker.waiting_keys(later), []);
    assert_eq!(worker.waiting_keys(later + SLOW_KEY).len(), 1);
}

#[test]
fn a_postponed_key_waits_alone_and_uses_no_attempt() {
    let (now, wait) = (Instant::now(), Duration::from_secs(30));
    let mut worker = holding("aabbc", now);
    let answer =
        |key: &str| if key == "c" { Ok(()) } else { Err(Failure::postpone("no").after(wait)) };
    answer_for_a_second(&mut worker, answer, now);
    assert_eq!((worker.results().handled.len(), worker.results().failures.len()), (1, 2));
    assert_eq!(worker.waiting_key("a", now).unwrap().state, KeyState::Postponed);
    assert_eq!(parked(&worker), "ab");
    worker.advance(now + wait);
    let next = worker.start_call(Turn::First, now + wait).unwrap();
    assert_eq!((next.message.id, next.number), (id(0), 1));
}
