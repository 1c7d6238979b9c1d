//! One reading of every server and of the cluster. It changes nothing, and judges nothing.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Result;
use futures_util::future::join_all;

use crate::cluster::{self, EndpointReader, EndpointStatus, RecordReader};
use crate::config::{Config, Nsqd, SourceOrder};
use crate::key::Shard;
use crate::nsq::clocks::Clocks;
use crate::nsq::{Channel, Client, Http, HttpError, IdleConnection, Info, Stats};
use crate::records::{Layout, Role, State};
use crate::status::Status;
use crate::status::stream_reading::{Detail, StreamReading};
use crate::stream::strays::Strays;
use crate::sys::clock::unix_time;

/// With this many, a load balancer that picks one of two nsqds at random is missed in 1 of 2,048
/// runs.
const IDENTITY_SAMPLES: usize = 12;

pub struct Examination {
    /// One for each endpoint.
    pub etcd: Vec<Result<EndpointStatus, cluster::Error>>,
    pub cluster: Result<Records>,
    pub stream: Option<Stream>,
}

pub struct Records {
    pub status: Status,
    /// The shards that are still held by a process that is no longer a member.
    pub dead_owners: BTreeMap<Shard, String>,
}

pub struct Stream {
    /// The cluster's layout if that is known, or else the file's.
    pub layout: Layout,
    pub sources: BTreeSet<Channel>,
    pub lookupd_failures: Vec<HttpError>,
    pub nsqds: BTreeMap<Nsqd, Result<NsqdFacts>>,
    /// Not looked for during a reshard, when two layouts have topics.
    pub strays: Option<Strays>,
    /// Of the source nsqds, if their messages are ordered by time and there are several.
    pub clocks: Clocks,
}

pub struct NsqdFacts {
    pub info: Info,
    pub stats: Stats,
    pub mem_queue_size: usize,
    /// How many different nsqd answered at its HTTP address.
    pub identities: usize,
    /// The outcome of connecting to its TCP port, with TLS and `AUTH` as a member would use them.
    pub handshake: Result<(), String>,
}

/// The cluster's records, as its mode makes them available.
enum Fetched {
    FromEtcd(Box<State>),
    FromStandalone(Box<Status>),
}

/// `standalone` is awaited only if there is no etcd.
pub async fn examine(
    config: &Config,
    etcd: Option<&RecordReader>,
    standalone: impl Future<Output = Result<Status>>,
) -> Examination {
    let endpoints = async {
        let Some(reader) = EndpointReader::new(config) else { return Vec::new() };
        reader.read().await
    };
    let fetch = async {
        anyhow::Ok(match etcd {
            Some(etcd) => Fetched::FromEtcd(etcd.read().await?.into()),
            None => Fetched::FromStandalone(standalone.await?.into()),
        })
    };
    let (etcd, fetched) = tokio::join!(endpoints, fetch);
    let stored = fetched.as_ref().ok().and_then(|fetched| match fetched {
        Fetched::FromEtcd(state) => state.layout.clone(),
        Fetched::FromStandalone(status) => status.layout.clone(),
    });
    let Some(layout) = stored.or_else(|| Layout::of_file(config)) else {
        return Examination {
            etcd,
            cluster: fetched.map(|it| records(config, it, None)),
            stream: None,
        };
    };
    let client = Client::for_command(config);
    let state = match &fetched {
        Ok(Fetched::FromEtcd(state)) => state,
        _ => &State::default(),
    };
    let (reading, strays) = tokio::join!(
        StreamReading::take(config, state, &layout, &client.http, Detail::Everything),
        Strays::search(config, &layout, &client.http)
    );
    // With the stored layout unknown, the file's may be out of date.
    let strays =
        Some(strays).filter(|it| it.exist() && fetched.is_ok() && state.reshard_step().is_none());
    let cluster = fetched.map(|it| records(config, it, Some((&layout, &reading))));
    let stream = Stream { strays, ..read_nodes(config, &client, layout, reading).await };
    Examination { etcd, cluster, stream: Some(stream) }
}

fn records(
    config: &Config,
    fetched: Fetched,
    stream: Option<(&Layout, &StreamReading)>,
) -> Records {
    match fetched {
        Fetched::FromStandalone(status) => {
            Records { status: *status, dead_owners: BTreeMap::new() }
        }
        Fetched::FromEtcd(state) => {
            let mut status = Status::of_records(config, &state, unix_time().as_secs() as i64);
            if let Some((layout, reading)) = stream {
                status.add_stream(&state, layout, reading);
            }
            Records { status, dead_owners: dead_owners(&state) }
        }
    }
}

fn dead_owners(state: &State) -> BTreeMap<Shard, String> {
    let abandoned =
        state.claims.iter().filter(|(_, it)| it.is_held() && !state.is_present(&it.holder));
    let of_shards = abandoned.filter_map(|(role, claim)| match role {
        Role::Shard(shard) => Some((*shard, claim.holder.id.clone())),
        Role::Leadership | Role::Router => None,
    });
    of_shards.collect()
}

async fn read_nodes(
    config: &Config,
    client: &Client,
    layout: Layout,
    reading: StreamReading,
) -> Stream {
    let StreamReading { sources, lookupd_failures, stats } = reading;
    let read = async |(nsqd, stats)| {
        let node = read_node(config, client, &nsqd, stats).await;
        (nsqd, node)
    };
    let nsqds = BTreeMap::from_iter(join_all(stats.into_iter().map(read)).await);
    let of_sources = sources.iter().filter(|it| config.source.topics.contains(&it.topic));
    let answering = of_sources.filter(|it| nsqds.get(&it.nsqd).is_some_and(Result::is_ok));
    let timed = BTreeSet::from_iter(answering.map(|it| it.nsqd.clone()));
    let clocks = match config.source.order {
        SourceOrder::Time if timed.len() > 1 => Clocks::measure(&client.http, &timed).await,
        _ => Clocks::default(),
    };
    Stream { layout, sources, lookupd_failures, nsqds, strays: None, clocks }
}

async fn read_node(
    config: &Config,
    client: &Client,
    nsqd: &Nsqd,
    stats: Result<Stats, HttpError>,
) -> Result<NsqdFacts> {
    let (stats, mem_queue_size) = (stats?, client.http.mem_queue_size(nsqd).await?);
    let mut identities = BTreeSet::new();
    for _ in 0..IDENTITY_SAMPLES {
        // A new client, since a balancer chooses once for each connection.
        identities.insert(Http::new(&config.nsq).identity(nsqd).await?);
    }
    let (info, handshake) =
        (client.http.info(nsqd).await?, IdleConnection::open(client, nsqd).await.map(drop));
    Ok(NsqdFacts { info, stats, mem_queue_size, identities: identities.len(), handshake })
}
