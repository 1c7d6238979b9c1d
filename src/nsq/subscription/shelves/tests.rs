use super::*;
use crate::testing::{id, message};

/// With one shelf of an earlier consumer, which has been listed.
fn inheriting(now: Instant) -> (Shelves, Shelf) {
    let origin = Origin { nsqd: "n".to_owned(), topic: "t".to_owned() };
    let (mut shelves, shelf) =
        (Shelves::new(origin, true, Duration::from_mins(1), now), Shelf::new(id(1).digits(), 1, 1));
    shelves.advance(0, now);
    let listed = ListedShelf { topic: String::new(), shelf, messages: 1, has_client: false };
    shelves.handle(ShelfEvent::Listed(Ok(vec![listed])), now);
    shelves.advance(0, now);
    (shelves, shelf)
}

#[test]
fn frames_that_follow_a_failure_in_the_same_read_are_passed_over() {
    let now = Instant::now();
    let (mut shelves, shelf) = inheriting(now);
    shelves.load_next(now);
    shelves.advance(1, now);
    let events = [
        ReaderEvent::Snapshot(ChannelSnapshot::default()),
        ReaderEvent::Opened(ServerLimits { max_rdy_count: 10, max_msg_timeout: 900_000 }, 1),
        ReaderEvent::Failed("no answer".to_owned()),
        ReaderEvent::Frame(Frame::Message(message(1))),
    ];
    events.into_iter().for_each(|event| _ = shelves.handle(ShelfEvent::Reader(shelf, event), now));
    assert_eq!((shelves.loaded(), shelves.failure()), (0, Some("no answer")));
}

#[test]
fn a_refusal_beside_inherited_shelves_is_a_fault_and_ends_once_access_is_granted() {
    let now = Instant::now();
    let (mut shelves, _) = inheriting(now);
    assert!(shelves.take_actions().any(|action| action == ShelfAction::Require));
    shelves.handle(ShelfEvent::Required(Err(ShelfFailure::Refused("old".to_owned()))), now);
    assert_eq!(shelves.take_fault(), Some(ShelfFault::Unguarded("old".to_owned())));
    assert_eq!(shelves.refusal(), Some("old"));
    let retry_at = shelves.advance(0, now).unwrap();
    shelves.advance(0, retry_at);
    assert!(shelves.take_actions().any(|action| action == ShelfAction::Require));
    shelves.handle(
        ShelfEvent::Required(Ok(ShelfFlags {
            max_msg_size: 100,
            mem_queue_size: 0,
            max_rdy_count: 10,
        })),
        retry_at,
    );
    assert_eq!(shelves.refusal(), None);
}
