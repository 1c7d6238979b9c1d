//! Notices a source topic whose rule dead-letters most of its messages.

use std::collections::BTreeMap;
use std::sync::Arc;

use parking_lot::Mutex;

use crate::key::{Keys, NoKey};
use crate::stream::context::RoleContext;
use crate::telemetry::{NoticeKind, NoticeSlot};

/// About how many of a topic's latest messages are judged. They do not age, so that a topic which
/// has gone quiet can still be examined.
const RECENT: f64 = 100.0;
/// Fewer may be strays.
const MIN_LETTERS: f64 = 5.0;

/// What became of some new messages.
#[derive(Clone, Copy, Default)]
pub struct Tally {
    pub messages: usize,
    /// Those that had no key and were dead-lettered, and why the last had none.
    pub letters: usize,
    pub why: Option<NoKey>,
}

/// One for each topic, shared by all the nsqds that have it.
#[derive(Clone)]
pub struct KeylessWatch(Arc<Mutex<Topic>>);

struct Topic {
    recent: Recent,
    /// How its keys are taken, in words.
    rule: String,
    notice: NoticeSlot,
}

#[derive(Default)]
struct Recent {
    messages: f64,
    letters: f64,
    is_faulty: bool,
}

impl KeylessWatch {
    pub fn of_each_topic(context: &RoleContext) -> BTreeMap<String, Self> {
        let watch = |topic: &String| {
            let rule = match &context.key_rule.keys {
                Keys::Rules(rules) => format!("its key is {}", rules.of(topic)),
                Keys::Function(_) => "a key function reads it".to_owned(),
            };
            let notices = &context.nsq.telemetry.notices;
            let notice = notices.slot(NoticeKind::MostlyKeyless, format_args!("topic {topic}"));
            (
                topic.clone(),
                Self(Arc::new(Topic { recent: Recent::default(), rule, notice }.into())),
            )
        };
        context.config.source.topics.iter().map(watch).collect()
    }

    pub fn count(&self, tally: Tally) {
        if tally.messages == 0 {
            return;
        }
        let Topic { recent, rule, notice } = &mut *self.0.lock();
        match (recent.add(tally), tally.why) {
            (true, Some(why)) => notice.warn_with_detail(
                "most messages have no key, and are dead-lettered",
                &format!(": {rule}, and in the latest {why}"),
            ),
            (true, None) => {}
            (false, _) => notice.clear(),
        }
    }
}

impl Recent {
    /// Returns whether it is a fault now. That begins above a half, and ends below a third.
    fn add(&mut self, tally: Tally) -> bool {
        let kept = (1.0 - 1.0 / RECENT).powf(tally.messages as f64);
        self.messages = self.messages * kept + tally.messages as f64;
        self.letters = self.letters * kept + tally.letters as f64;
        let part = if self.is_faulty { 3.0 } else { 2.0 };
        self.is_faulty = self.letters.ceil() >= MIN_LETTERS && self.letters * part > self.messages;
        self.is_faulty
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// After each step of so many messages, all with a key or all without.
    fn faults<const N: usize>(steps: [(usize, bool); N]) -> [bool; N] {
        let mut recent = Recent::default();
        steps.map(|(count, has_key)| {
            let one = Tally { messages: 1, letters: usize::from(!has_key), why: None };
            (0..count).fold(false, |_, _| recent.add(one))
        })
    }

    #[test]
    fn it_takes_most_of_the_latest_messages_and_more_than_a_few() {
        assert_eq!(faults([(4, false), (1, false)]), [false, true]);
        assert_eq!(faults([(9999, true), (60, false), (20, false)]), [false, false, true]);
        assert_eq!(faults([(9999, false), (100, true), (20, true)]), [true, true, false]);
    }
}
