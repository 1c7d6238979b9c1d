//! The history checker can fail, in each way that it claims to.

use crate::support::history::Violation::*;
use crate::support::history::{Allowed, Call, KEYS, Violation, check};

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
    check(2 * KEYS, &calls, &allowed)
}

fn again_at_the_end(call: Call) -> Call {
    Call { start: 100 * KEYS, end: Some(100 * KEYS + 5), ..call }
}

#[test]
fn each_kind_of_violation_is_found() {
    let strict = Allowed::default;
    let lenient = || Allowed { duplicates: true, missing: 0..3, late_calls: 0 };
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
