//! The leader's job: read every source topic on every nsqd, and publish each message to its shard.

mod discovery;
mod source;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio::task::JoinSet;
use tokio_util::sync::CancellationToken;

use self::discovery::Discovery;
pub use self::discovery::KnownSources;
use crate::nsq::{Channel, Client, Message, Publisher};
use crate::records::{Layout, Mark};
use crate::stream::context::RoleContext;
use crate::stream::sources::redrive_channel;

/// An nsqd can be missing from a restarted lookupd for its 15 s ping. A router that stops sooner
/// than this cannot vouch for sources that it never saw.
const REGISTRATION_LAG: Duration = Duration::from_secs(30);

/// One publisher per home. Each shard is written over one connection, which keeps its order.
struct Homes {
    publishers: Vec<Publisher<Message>>,
    topics: Vec<Arc<str>>,
}

impl Homes {
    fn connect(client: &Client, layout: &Layout) -> Self {
        let publisher = |home| Publisher::start(client, home, layout.channels_on(home));
        Self {
            publishers: layout.homes.iter().map(publisher).collect(),
            topics: layout.shards().map(|shard| layout.topic(shard).into()).collect(),
        }
    }
}

/// Routes until it is drained or fenced. Returns the mark for the next router.
pub async fn run(context: RoleContext, inherited: Mark, known: KnownSources) -> Mark {
    let homes = Arc::new(Homes::connect(&context.nsq, &context.layout));
    let mut discovery = Discovery::start(&context, known);
    let redrive = redrive_channel(&context.config, &context.layout);
    let mut reading = BTreeMap::<Channel, CancellationToken>::new();
    let mut tasks = JoinSet::new();
    // How this router left each source that it has stopped reading.
    let mut left = BTreeMap::<Channel, Mark>::new();
    let (mut has_looked, started) = (false, Instant::now());
    loop {
        tokio::select! {
            () = context.drain.cancelled() => break,
            () = context.nsq.fence.lapsed() => break,
            mut sources = discovery.next() => {
                sources.insert(redrive.clone());
                reading.iter().filter(|(it, _)| !sources.contains(it)).for_each(|(_, drain)| drain.cancel());
                for channel in sources {
                    if reading.contains_key(&channel) {
                        continue;
                    }
                    // A clean mark speaks only for the sources that the last router could see.
                    let unseen = if has_looked && inherited == Mark::Clean { Mark::Fresh } else { inherited };
                    let mark = left.remove(&channel).unwrap_or(unseen);
                    let context = RoleContext { drain: context.drain.child_token(), ..context.clone() };
                    reading.insert(channel.clone(), context.drain.clone());
                    let homes = Arc::clone(&homes);
                    tasks.spawn(async move { (source::run(&context, &channel, mark, &homes).await, channel) });
                }
                has_looked = true;
            }
            Some(ended) = tasks.join_next() => {
                let (mark, channel) = ended.expect("a source's task does not panic");
                reading.remove(&channel);
                left.insert(channel, mark);
            }
        }
    }
    let marks = tasks.join_all().await.into_iter().map(|(mark, _)| mark).chain(left.into_values());
    let may_have_missed_one =
        !context.config.nsq.lookupd.is_empty() && started.elapsed() < REGISTRATION_LAG;
    let unseen = may_have_missed_one.then_some(inherited.min(Mark::Fresh));
    marks.max().unwrap_or(inherited).max(unseen.unwrap_or(Mark::Clean))
}
