//! The history checker can fail, in each way that it claims to.

use crate::support::history::Violation::*;
use crate::support::history::{Allowed, Call, Freeze, Publish, THAW_WINDOW, Violation, check};

const KEYS: u64 = 8;

/// Two messages of each key, handled in turn by one owner, then changed by `fault`.
fn judge(allowed: Allowed, fault: impl FnOnce(&mut Vec<Call>)) -> Vec<Violation> {
    let call = |n| Call {
        member: 0,
        shard: 0,
        epoch: 5,
        n,
        published: 0,
        start: 10 * n,
        end: Some(10 * n + 5),
    };
    let mut calls = (0..2 * KEYS).map(call).collect();
    fault(&mut calls);
    check(2 * KEYS, &|n| n % KEYS, &calls, &allowed)
}

fn again_at_the_end(call: Call) -> Call {
    Call { start: 100 * KEYS, end: Some(100 * KEYS + 5), ..call }
}

#[test]
fn each_kind_of_violation_is_found() {
    let strict = Allowed::default;
    let lenient = || Allowed { duplicates: true, missing: 0..3, ..strict() };
    assert_eq!(judge(strict(), |_| {}), []);
    assert_eq!(judge(lenient(), |calls| _ = calls.drain(2..4)), [Lost(3)]);
    assert_eq!(judge(strict(), |calls| calls[KEYS as usize].end = None), [Lost(KEYS)]);
    assert_eq!(judge(strict(), |calls| calls.push(again_at_the_end(calls[3]))), [Duplicate(3)]);
    assert_eq!(judge(lenient(), |calls| calls.push(again_at_the_end(calls[3]))), []);
    assert_eq!(
        judge(lenient(), |calls| calls[3] = again_at_the_end(calls[3])),
        [Overtook(KEYS + 3)]
    );
    assert_eq!(judge(lenient(), |calls| calls.push(Call { start: 32, ..calls[3] })), [Overlap(3)]);
    assert_eq!(judge(lenient(), |calls| calls[3].epoch = 4), [StaleOwner(3)]);
    assert_eq!(judge(lenient(), |calls| calls[3].member = 1), [StaleOwner(3)]);
    let moved = |call| Call { shard: 1, epoch: 4, ..again_at_the_end(call) };
    assert_eq!(judge(lenient(), |calls| calls.push(moved(calls[3]))), [StaleOwner(3)]);
}

#[test]
fn a_freeze_excuses_only_a_few_calls_of_that_process_just_after_its_thaw() {
    const THAWED: u64 = 1000 * KEYS;
    let freeze = Freeze { member: 1, thawed: THAWED, calls: 2 };
    // Repeats messages 0, 1 and so on under an ended epoch, each by a member at a time.
    let stale = |freezes: &[Freeze], repeats: &[(usize, u64)]| {
        let allowed = Allowed { duplicates: true, freezes: freezes.to_vec(), ..Allowed::default() };
        judge(allowed, |calls| {
            for (n, &(member, start)) in repeats.iter().enumerate() {
                calls.push(Call { member, epoch: 4, start, end: Some(start + 5), ..calls[n] });
            }
        })
    };
    let last_moment = THAWED + THAW_WINDOW;
    assert_eq!(stale(&[], &[(1, THAWED)]), [StaleOwner(0)]);
    assert_eq!(stale(&[freeze], &[(1, THAWED), (1, last_moment)]), []);
    assert_eq!(stale(&[freeze], &[(2, THAWED)]), [StaleOwner(0)], "another member");
    assert_eq!(stale(&[freeze], &[(1, THAWED - 1)]), [StaleOwner(0)], "before the thaw");
    assert_eq!(stale(&[freeze], &[(1, last_moment + 1)]), [StaleOwner(0)], "long after it");
    assert_eq!(stale(&[freeze], &[(1, THAWED); 3]), [StaleOwner(2)], "one call too many");

    // What one freeze leaves unused does not pass to the next.
    let later = Freeze { thawed: 2 * last_moment, calls: 1, ..freeze };
    assert_eq!(stale(&[freeze, later], &[(1, later.thawed); 2]), [StaleOwner(1)]);
}

#[test]
fn skew_excuses_only_messages_of_two_sources_that_are_closer_in_time() {
    // Message `KEYS + 3` is sent 70 after message 3 was confirmed, and is handled before it.
    let swapped = |source, skew| {
        let publish = |n| Publish { source: 0, skew: 0, sent: 10 * n, confirmed: 10 * n + 10 };
        let mut publishes = Vec::from_iter((0..2 * KEYS).map(publish));
        publishes[3] = Publish { source, skew, ..publishes[3] };
        let allowed = Allowed { publishes, ..Allowed::default() };
        judge(allowed, |calls| calls[3] = again_at_the_end(calls[3]))
    };
    assert_eq!(swapped(1, 70), []);
    assert_eq!(swapped(1, 69), [Overtook(KEYS + 3)]);
    assert_eq!(swapped(0, 70), [Overtook(KEYS + 3)]);
}
