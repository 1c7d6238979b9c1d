//! Checks of the nsqds and of this process, before it takes on work.

use std::future::pending;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, anyhow, bail};
use futures_util::future::join_all;
use rustix::process::{Resource, getrlimit};
use tokio::time::{Instant, sleep};

use super::MemberContext;
use crate::cluster::View;
use crate::config::{Config, HandlerKind, Nsqd};
use crate::records::Layout;
use crate::stream::sources::find_sources;
use crate::sys::backoff::Backoff;
use crate::telemetry::NoticeKind;

/// A predecessor's connection is gone within two of nsqd's heartbeats.
const OTHER_CLIENT_PATIENCE: Duration = Duration::from_secs(3);
const RECHECK: Duration = Duration::from_millis(200);

/// For a member with no handler: an outside consumer does not restore the order of a backlog that
/// has spilled. Warns once for each home where that can happen, and waits for those that are down.
pub async fn warn_of_spilling(context: Arc<MemberContext>) {
    let (config, http, notices) = (context.config(), &context.http, &context.telemetry.notices);
    let check = async |nsqd: &Nsqd| {
        let (notice, mut backoff) =
            (notices.slot(NoticeKind::Nsqd, format_args!("nsqd {nsqd}")), Backoff::RECONNECT);
        let size = loop {
            match http.mem_queue_size(nsqd).await {
                Ok(size) => break size,
                Err(error) => notice.warn(format_args!("waiting: {error}")),
            }
            backoff.pause().await;
        };
        if size > 0 {
            tracing::warn!(
                "nsqd {nsqd} reorders a backlog of more than {size} messages. A member's handler gets it in \
                 order, and an outside consumer of a shard topic does not; `handler.type: nsq` serves NSQ clients in order"
            );
        }
    };
    let mut checks = Vec::new();
    config.nsq.nsqd.iter().for_each(|nsqd| checks.push(check(nsqd)));
    join_all(checks).await;
}

/// With no etcd to elect one router, a second client on the source channel would split its keys.
pub async fn require_free_source(context: &MemberContext) -> Result<()> {
    let notice = context.telemetry.notices.slot(NoticeKind::Nsqd, "checking the source channel");
    let (config, mut occupied_since) = (context.config(), None);
    loop {
        let (sources, mut failures) = find_sources(&config, &config.nsq.nsqd, &context.http).await;
        let (mut occupied, mut answered) = (None, false);
        for source in &sources {
            match context.http.topic(&source.nsqd, &source.topic).await {
                Ok(topic) => {
                    answered = true;
                    let client =
                        topic.channel(&source.name).and_then(|channel| channel.clients.first());
                    occupied =
                        occupied.or(client.map(|client| (source, client.remote_address.clone())));
                }
                Err(failure) => failures.push(failure),
            }
        }
        let lookupd_answered = sources.is_empty() && failures.len() < config.nsq.lookupd.len();
        match (occupied, failures.first()) {
            (Some((source, client)), _) => {
                if occupied_since.get_or_insert_with(Instant::now).elapsed() > OTHER_CLIENT_PATIENCE
                {
                    bail!(
                        "channel {} of topic {} on nsqd {} has another client, at {client}. A standalone \
                         member must be the only one: stop that client, or set another source.channel",
                        source.name,
                        source.topic,
                        source.nsqd
                    );
                }
            }
            (None, Some(failure)) if !answered && !lookupd_answered => {
                notice.warn(format_args!("waiting: {failure}"))
            }
            (None, _) => return Ok(()),
        }
        sleep(RECHECK).await;
    }
}

/// A warning, if the open-file limit is too low to own every shard, as a lone member must.
pub fn open_file_shortage(config: &Config, layout: &Layout) -> Option<String> {
    /// Files for the admin API, etcd, and the connections of an order recovery.
    const SPARE: usize = 150;
    let limit = getrlimit(Resource::Nofile).current?;
    let calls = if config.handler.url.is_some() { config.handler.concurrency.get() } else { 0 };
    // A shard has its subscription, and at times a connection each for stats and dead letters.
    let needed = 3 * (layout.shards().len() + layout.homes.len()) + calls + SPARE;
    (limit < needed as u64).then(|| {
        format!(
            "it is {limit}, and owning all {} shards may take {needed}; raise `ulimit -n`",
            layout.shard_count
        )
    })
}

/// Never returns, unless the member has no handler and finds packed shards stored when it starts.
pub async fn unreadable_shards(context: &MemberContext) -> anyhow::Error {
    let mut views = context.cluster.view();
    let is_packed = |view: &View| view.state.layout.as_ref().is_some_and(Layout::is_packed);
    if context.config().handler.kind != HandlerKind::None
        || !views.wait_for(|view| view.state.layout.is_some()).await.is_ok_and(|it| is_packed(&it))
    {
        return pending().await;
    }
    anyhow!(
        "the stored shards are packed, which the outside consumers of handler.type: none cannot read. \
         While members with a handler still run, set shards.format: plain and run `nsqshard reshard N`"
    )
}
