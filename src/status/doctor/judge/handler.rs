//! Findings about the `handler` section.

use crate::config::{Handler, HandlerKind};
use crate::status::doctor::finding::{Code, Finding};

pub fn judge(settings: &Handler) -> Vec<Finding> {
    if settings.kind != HandlerKind::Nsq {
        return Vec::new();
    }
    let any_channel = settings.channel.is_none().then(|| {
        Finding::warning(
            Code::AnyChannel,
            "handler.channel is not set, so a consumer on any channel, even nsq_tail, can take \
             the stream and lock the real one out",
            "Set handler.channel to the channel that your consumers subscribe to",
        )
    });
    let no_limit = (settings.max_attempts == 0).then(|| {
        Finding::warning(
            Code::NoAttemptLimit,
            "handler.max_attempts is 0, and an NSQ client's own limit of 5 or more never fires, \
             so a message that always fails blocks its key for ever",
            "Set handler.max_attempts to the limit that your consumers had, which is 5 in go-nsq \
             and pynsq. To keep such a key waiting instead, add handler.on_exhausted: park",
        )
    });
    any_channel.into_iter().chain(no_limit).collect()
}
