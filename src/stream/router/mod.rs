//! The leader's job: read every source topic on every nsqd, and publish each message to its shard.

mod discovery;
mod fill_history;
mod fill_meter;
mod halt;
mod homes;
mod keyless;
mod known_sources;
pub mod machine;
mod new_topics;
mod parked_homes;
mod source;
mod source_records;
mod split_keys;
pub mod time_order;
mod unconfirmed;

use std::collections::{BTreeMap, BTreeSet};
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join;
use futures_util::stream::FuturesUnordered;
use futures_util::{FutureExt, StreamExt};
use tokio::sync::watch;
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;

use self::discovery::Discovery;
pub use self::discovery::REGISTRATION_LAG;
use self::fill_meter::{FillMeter, Published};
use self::homes::Homes;
use self::keyless::KeylessWatch;
use self::known_sources::KnownSources;
use self::source::Order;
use self::source_records::{SourceRecords, channel_to_read, infer_earlier_channel};
use self::split_keys::SplitKeys;
use self::time_order::Interleaver;
use crate::cluster::Cluster;
use crate::config::SourceOrder;
use crate::nsq::Channel;
use crate::plan::RoleHolder;
use crate::records::{Epoch, Mark, source_name};
use crate::stream::context::RoleContext;
use crate::stream::sources::redrive_channel;
use crate::sys::tasks;

/// A handover waits no longer for the router's records.
const LAST_STORE_TIMEOUT: Duration = Duration::from_secs(1);

/// Routes until it is drained or fenced. Returns the mark for the next router.
pub async fn run(
    mut context: RoleContext,
    cluster: Cluster,
    holder: RoleHolder,
    inherited: Mark,
) -> Mark {
    let mut stored = cluster.view().borrow().state.sources.clone();
    let _notices = new_topics::leave_out_until_resharded(&mut context, &stored);
    if stored.is_empty()
        && let Some(record) = infer_earlier_channel(&context).await
    {
        stored.insert(source_name(&record.nsqd, &record.topic), record.into());
    }
    let known = watch::Sender::new(KnownSources::new(stored, inherited));
    let records = SourceRecords { cluster, holder, known: known.clone() };
    let published = Published::new(&context.layout);
    let (mut fill, mut has_routed) = (FillMeter::new(&context, &records, &published), false);
    while let Some(unsearched) =
        halt::wait_for_no_strays(&context, records.cluster.is_in_memory()).await
    {
        let until_halted = RoleContext { drain: context.drain.child_token(), ..context.clone() };
        let homes =
            Homes::connect(&until_halted, records.holder.epoch, published.clone(), &unsearched);
        tokio::select! {
            () = route(&until_halted, &known, homes.into()) => has_routed = true,
            () = fill.keep_measuring() => {}
            () = records.keep_storing(&context) => {}
        }
    }
    if has_routed && context.nsq.fence.holds() {
        known.send_modify(|known| {
            let is_left_out = |topic: &String| {
                !context.config.source.topics.contains(topic)
                    && *topic != context.config.redrive_topic()
            };
            for it in known.forget_unfound().into_iter().filter(|it| is_left_out(&it.topic)) {
                tracing::warn!(
                    "{} is no longer a source, so its channel {} on {} fills until it is deleted",
                    it.topic,
                    it.channel,
                    it.nsqd
                );
            }
        });
        let _ = timeout(LAST_STORE_TIMEOUT, join(records.store(), fill.measure(true))).await;
    }
    known.borrow().for_successor()
}

/// Returns once every source has ended.
async fn route(context: &RoleContext, known: &watch::Sender<KnownSources>, homes: Arc<Homes>) {
    let mut discovery = Discovery::start(context, known.subscribe());
    let interleaver = (context.config.source.order == SourceOrder::Time)
        .then(|| Interleaver::start(context, Arc::clone(&homes), known, discovery.tips()));
    let split_keys = SplitKeys::new(&context.nsq.telemetry);
    let keyless = KeylessWatch::of_each_topic(context);
    let redrive = redrive_channel(&context.config, &context.layout);
    let (mut reading, mut tasks) =
        (BTreeMap::<Channel, CancellationToken>::new(), FuturesUnordered::new());
    let mut ended = pin!(context.until_ended(std::future::pending::<()>()));
    loop {
        tokio::select! {
            biased;
            Some(source) = tasks.next() => {
                reading.remove(&source);
                if context.has_ended() {
                    break;
                }
                known.send_modify(|known| known.forget(&source));
            }
            (mut sources, is_searching) = discovery.next() => {
                sources.insert(redrive.clone());
                let gone = reading.iter().filter(|(source, _)| !sources.contains(source));
                gone.for_each(|(_, drain)| drain.cancel());
                sources.retain(|source| !reading.contains_key(source));
                for source in sources {
                    let drain = context.drain.child_token();
                    reading.insert(source.clone(), drain.clone());
                    let context = RoleContext { drain, ..context.clone() };
                    let order = match &interleaver {
                        _ if context.is_redrive(&source) => Order::None,
                        Some(it) => it.add(&source).map_or(Order::None, Order::ByTime),
                        None => Order::Own(split_keys.watch(&source)),
                    };
                    let watches = (order, keyless.get(&source.topic).cloned());
                    let read = read(context, source.clone(), known.clone(), homes.clone(), watches);
                    tasks.push(tasks::spawn(read).map(|_| source));
                }
                interleaver.iter().for_each(|it| it.set_searching(is_searching));
            }
            () = split_keys.forget_in_time() => {}
            _ = &mut ended => break,
        }
    }
    tasks.count().await;
}

async fn read(
    mut context: RoleContext,
    source: Channel,
    known: watch::Sender<KnownSources>,
    homes: Arc<Homes>,
    (order, keyless): (Order, Option<KeylessWatch>),
) {
    // A topic that lookupd led to is its producers' to create, so that a tombstone can retire it.
    context.nsq.creates_topics =
        context.config.nsq.lookupd.is_empty() || context.is_redrive(&source);
    let (mut earlier, mut inherited) = (Default::default(), Mark::Dirty);
    known.send_modify(|known| earlier = known.found(&source));
    let Some(channel) = context.until_ended(channel_to_read(&context, source, earlier)).await
    else {
        return;
    };
    known.send_modify(|known| inherited = known.start(&channel));
    let mark = source::run(&context, &channel, inherited, &homes, order, keyless).await;
    known.send_modify(|known| known.ended(&channel, mark));
}

/// For a reshard: routes what the shards of an earlier layout had parked for `channels`. It waits for
/// any home that is down, and returns when none is left or the lease has ended. `epoch` is that of
/// the leadership.
pub async fn move_parked(context: &RoleContext, epoch: Epoch, channels: Vec<Channel>) {
    let homes = Homes::connect(context, epoch, Published::new(&context.layout), &BTreeSet::new());
    for channel in channels {
        source::move_parked(context, &channel, &homes).await;
    }
}
