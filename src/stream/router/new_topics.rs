//! Keeps a new topic from being read under a rule that is not its own.

use std::collections::BTreeMap;
use std::sync::Arc;

use crate::records::{Layout, SourceRecord};
use crate::stream::context::RoleContext;
use crate::telemetry::{NoticeKind, NoticeSlot};

/// Takes each topic out of the settings that has never been read, and has a rule in the file but
/// none in the stored layout. The notices say so for as long as they are kept.
pub fn leave_out_until_resharded(
    context: &mut RoleContext,
    read_before: &BTreeMap<String, Arc<SourceRecord>>,
) -> Vec<NoticeSlot> {
    let file = Layout::of_file(&context.config);
    let mut topics = file.map(|it| it.topic_rules).unwrap_or_default();
    topics.retain(|topic, _| {
        !context.layout.topic_rules.contains_key(topic)
            && read_before.values().all(|it| it.topic != *topic)
    });
    Arc::make_mut(&mut context.config).source.topics.retain(|it| !topics.contains_key(it));
    let notice = |topic| {
        let notice =
            context.nsq.telemetry.notices.slot(NoticeKind::Config, format!("topic {topic}"));
        notice.warn("not read, since its rule is not in the layout; run `nsqshard reshard N`");
        notice
    };
    topics.into_keys().map(notice).collect()
}
