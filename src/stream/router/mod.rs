//! The leader's job: read every source topic on every nsqd, and publish each message to its shard.

mod discovery;
pub mod machine;
mod marks;
mod parked_homes;
mod source;
mod unconfirmed;

use std::collections::BTreeMap;
use std::sync::Arc;

use tokio::task::JoinSet;
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

use self::discovery::Discovery;
pub use self::discovery::KnownSources;
pub use self::marks::REGISTRATION_LAG;
use self::marks::SourceMarks;
use crate::nsq::{Channel, Client, Message, Publisher};
use crate::records::{Layout, Mark};
use crate::stream::context::RoleContext;
use crate::stream::sources::redrive_channel;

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
    let mut marks =
        SourceMarks::new(inherited, !context.config.nsq.lookupd.is_empty(), Instant::now());
    loop {
        tokio::select! {
            () = context.drain.cancelled() => break,
            () = context.nsq.fence.lapsed() => break,
            mut sources = discovery.next() => {
                sources.insert(redrive.clone());
                let gone = reading.iter().filter(|(channel, _)| !sources.contains(channel));
                gone.for_each(|(_, drain)| drain.cancel());
                sources.retain(|channel| !reading.contains_key(channel));
                for (channel, mark) in marks.start(sources) {
                    let drain = context.drain.child_token();
                    reading.insert(channel.clone(), drain.clone());
                    let (context, homes) = (RoleContext { drain, ..context.clone() }, homes.clone());
                    tasks.spawn(async move {
                        (source::run(&context, &channel, mark, &homes).await, channel)
                    });
                }
            }
            Some(ended) = tasks.join_next() => {
                let (mark, channel) = ended.expect("a source's task does not panic");
                reading.remove(&channel);
                marks.ended(channel, mark);
            }
        }
    }
    tasks.join_all().await.into_iter().for_each(|(mark, channel)| marks.ended(channel, mark));
    marks.for_successor(Instant::now())
}

/// For a reshard: routes what the shards of an earlier layout had parked for `channels`. It waits for
/// any home that is down, and returns when none is left or the lease has ended.
pub async fn move_parked(context: &RoleContext, channels: Vec<Channel>) {
    let homes = Homes::connect(&context.nsq, &context.layout);
    for channel in channels {
        source::move_parked(context, &channel, &homes).await;
    }
}
