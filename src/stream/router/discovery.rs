//! Follows which nsqds hold the source topics, for as long as the router runs.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use parking_lot::Mutex;
use tokio::sync::watch;
use tokio::time::{Instant, sleep};
use tokio_util::task::AbortOnDropHandle;

use crate::config::Nsqd;
use crate::nsq::shelf::whole_backlog;
use crate::stream::context::RoleContext;
use crate::stream::sources::{Sources, ask, on_each, possible_leftovers};
use crate::telemetry::NoticeKind;

const POLL_INTERVAL: Duration = Duration::from_secs(1);
/// How long an nsqd that no lookupd lists is still dialled: long enough for it to restart.
const UNREACHABLE_PATIENCE: Duration = Duration::from_secs(60);

/// What each poller has found.
type Findings = watch::Sender<BTreeMap<usize, Sources>>;

/// The sources that this member's last router was reading. The next router starts from them, since
/// lookupd may be down or may have dropped some.
#[derive(Clone, Default)]
pub struct KnownSources(Arc<Mutex<Sources>>);

impl KnownSources {
    pub fn nsqds(&self) -> BTreeSet<Nsqd> {
        self.0.lock().iter().map(|source| source.nsqd.clone()).collect()
    }
}

/// Follows the sources over time. Each lookupd is polled apart, so a silent one delays no other.
pub struct Discovery {
    found: watch::Receiver<BTreeMap<usize, Sources>>,
    known: KnownSources,
    _pollers: Vec<AbortOnDropHandle<()>>,
    /// Keeps the channel open when there is no lookupd to poll.
    _fixed: Findings,
}

impl Discovery {
    pub fn start(context: &RoleContext, known: KnownSources) -> Self {
        let (report, found) = watch::channel(BTreeMap::new());
        let config = &context.config;
        if config.nsq.lookupd.is_empty() {
            report.send_replace([(0, on_each(config, &context.layout.homes))].into());
        }
        let poller = |index| {
            let poller = poll(context.clone(), index, known.0.lock().clone(), report.clone());
            AbortOnDropHandle::new(tokio::spawn(poller))
        };
        let (layout, lookupds) = (&context.layout, config.nsq.lookupd.len());
        let mut pollers: Vec<_> = (0..lookupds).map(poller).collect();
        let leftovers = possible_leftovers(config, layout).into_values();
        for (index, channels) in (lookupds + 1..).zip(leftovers) {
            let poller = poll_leftovers(context.clone(), channels, index, report.clone());
            pollers.push(AbortOnDropHandle::new(tokio::spawn(poller)));
        }
        Self { found, known, _pollers: pollers, _fixed: report }
    }

    /// The union of what the lookupds say, after each answer. Safe to cancel.
    pub async fn next(&mut self) -> Sources {
        self.found.changed().await.expect("this holds a sender");
        let sources: Sources = self.found.borrow_and_update().values().flatten().cloned().collect();
        self.known.0.lock().clone_from(&sources);
        sources
    }
}

async fn poll(context: RoleContext, index: usize, known: Sources, report: Findings) {
    let (config, http) = (&context.config, &context.nsq.http);
    let notice = context.nsq.telemetry.notices.slot(NoticeKind::Sources, "finding sources");
    let mut last_seen = BTreeMap::from_iter(known.into_iter().map(|it| (it, Instant::now())));
    loop {
        let listed = ask(config, &config.nsq.lookupd[index], http).await;
        match &listed {
            Ok(listed) if listed.is_empty() => notice.warn(format_args!(
                "lookupd {} knows no nsqd with a source topic yet",
                config.nsq.lookupd[index]
            )),
            Ok(_) => notice.clear(),
            Err(error) => notice.warn(format_args!("waiting: {error}")),
        }
        let answered = listed.is_ok();
        if let Ok(listed) = listed {
            // Absence from lookupd proves nothing, so a source is read until it is empty or gone.
            let unlisted: Vec<_> =
                last_seen.keys().filter(|it| !listed.contains(it)).cloned().collect();
            let readings = join_all(unlisted.iter().map(|it| whole_backlog(http, it))).await;
            for (channel, reading) in unlisted.into_iter().zip(readings) {
                match reading {
                    Ok(1..) => last_seen.insert(channel, Instant::now()),
                    Err(_) if last_seen[&channel].elapsed() < UNREACHABLE_PATIENCE => None,
                    Ok(0) | Err(_) => last_seen.remove(&channel),
                };
            }
            last_seen.extend(listed.into_iter().map(|channel| (channel, Instant::now())));
        }
        if answered || !last_seen.is_empty() {
            report.send_modify(|all| _ = all.insert(index, last_seen.keys().cloned().collect()));
        }
        sleep(POLL_INTERVAL).await;
    }
}

/// Reports those of `channels` whose topic exists, so that a change of homes strands no message.
async fn poll_leftovers(context: RoleContext, channels: Sources, index: usize, report: Findings) {
    let http = &context.nsq.http;
    loop {
        let topics = join_all(channels.iter().map(|it| http.topic(&it.nsqd, &it.topic))).await;
        let present = std::iter::zip(&channels, topics)
            .filter(|(_, topic)| topic.as_ref().is_ok_and(|it| !it.topic_name.is_empty()));
        let sources: Sources = present.map(|(channel, _)| channel.clone()).collect();
        report.send_if_modified(|all| {
            all.insert(index, sources.clone()).unwrap_or_default() != sources || !sources.is_empty()
        });
        sleep(POLL_INTERVAL).await;
    }
}
