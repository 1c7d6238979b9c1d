use std::time::Duration;

use super::*;
use crate::handler::Failure;
use crate::testing::{config, message};

const LATER: Duration = Duration::from_secs(60);

/// One message per letter of `keys`, numbered from 0.
fn dispatcher(keys: &str, now: Instant) -> Dispatcher {
    let mut dispatcher =
        Dispatcher::new(&config::Handler { max_attempts: 2, ..config(1).handler }, false);
    for (n, key) in (0..).zip(keys.chars()) {
        dispatcher.push(&key.to_string(), message(n), false, now);
    }
    dispatcher
}

#[test]
fn a_failing_key_delays_only_itself_until_its_attempts_run_out() {
    let (now, boom) = (Instant::now(), Failure::retry("boom"));
    let mut shard = dispatcher("aabb", now);
    let (a, b) = (shard.pop(Turn::First, now).unwrap(), shard.pop(Turn::First, now).unwrap());
    assert!(shard.pop(Turn::First, now).is_none());
    assert!(shard.failed(&a.key, &boom, now).is_none());
    shard.succeeded(&b.key, now);
    assert_eq!(shard.pop(Turn::First, now).unwrap().message, message(3));
    assert_eq!((shard.queue("a").unwrap().error(), shard.blocked()), (Some("boom"), 2));

    shard.wake(1, now + LATER);
    assert!(shard.pop(Turn::First, now).is_none());
    let a = shard.pop(Turn::Retry, now).unwrap();
    assert_eq!((a.message, a.number), (message(0), 2));
    assert!(shard.failed(&a.key, &boom, now).is_some());
    assert!(
        shard.pop(Turn::First, now).is_none(),
        "the key waits for its dead letter to be confirmed"
    );
    shard.move_on(&a.key, now);
    assert_eq!((shard.pop(Turn::First, now).unwrap().message, shard.blocked()), (message(1), 0));
}

#[test]
fn a_handler_that_is_unavailable_for_one_key_is_no_outage() {
    let mut now = Instant::now();
    let mut shard = dispatcher("a", now);
    for _ in 0..5 {
        let attempt = shard.pop(Turn::First, now).unwrap();
        shard.failed(&attempt.key, &Failure::unavailable("its database is down"), now);
        assert!(!shard.is_in_outage());
        now += LATER;
        shard.wake(1, now);
    }
}

#[test]
fn an_outage_pauses_the_shard_and_uses_no_attempts() {
    let mut now = Instant::now();
    let mut shard = dispatcher("abc", now);
    for call in 0..20 {
        let attempt = shard.pop(Turn::First, now).unwrap();
        assert_eq!(attempt.number, 1);
        assert!(shard.failed(&attempt.key, &Failure::unavailable("down"), now).is_none());
        assert_eq!(shard.has_ready(Turn::First), call == 0);
        now += LATER;
        shard.wake(1, now);
    }
}
