//! One reading of every server and of the cluster. It changes nothing, and judges nothing.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Result;
use futures_util::future::join_all;

use crate::cluster::{self, EndpointStatus};
use crate::config::{Config, Nsqd};
use crate::key::Shard;
use crate::nsq::{Channel, Client, Http, HttpError, Stats};
use crate::records::{Layout, Role, State};
use crate::status::Status;
use crate::stream::sources::{find_sources, redrive_channel};

/// A balancer that picks one of two at random passes for one nsqd in 1 of 2,048 runs.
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
    /// The cluster's if that is known, or else the file's.
    pub layout: Layout,
    pub sources: BTreeSet<Channel>,
    pub lookupd_failures: Vec<HttpError>,
    pub nsqds: BTreeMap<Nsqd, Result<Node>>,
}

pub struct Node {
    pub stats: Stats,
    pub mem_queue_size: usize,
    /// How many different nsqd answered at its HTTP address.
    pub identities: usize,
    /// Of a connection to its TCP port, with TLS and `AUTH` as a member would use them.
    pub handshake: Result<()>,
}

/// `standalone` is awaited only if the file has no etcd section.
pub async fn examine(
    config: &Config,
    standalone: impl Future<Output = Result<Status>>,
) -> Examination {
    let endpoints = async {
        let Some(settings) = &config.etcd else { return Vec::new() };
        cluster::endpoint_status(&config.cluster, settings)
            .await
            .unwrap_or_else(|error| vec![Err(error)])
    };
    let (etcd, cluster) = tokio::join!(endpoints, read_records(config, standalone));
    let stored = cluster.as_ref().ok().and_then(|it| it.status.layout.clone());
    let stream = match stored.or_else(|| Layout::of_file(config)) {
        Some(layout) => Some(read_stream(config, layout).await),
        None => None,
    };
    Examination { etcd, cluster, stream }
}

async fn read_records(
    config: &Config,
    standalone: impl Future<Output = Result<Status>>,
) -> Result<Records> {
    let Some(settings) = &config.etcd else {
        let status = standalone.await?;
        return Ok(Records { status, dead_owners: BTreeMap::new() });
    };
    let state = cluster::read(config, settings).await?;
    let status = Status::gather(config, &state, &Http::new(&config.nsq)).await;
    Ok(Records { status, dead_owners: dead_owners(&state) })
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

async fn read_stream(config: &Config, layout: Layout) -> Stream {
    let client = Client::for_command(config);
    let (mut sources, lookupd_failures) = find_sources(config, &layout.homes, &client.http).await;
    sources.insert(redrive_channel(config, &layout));
    let nsqds: BTreeSet<_> = layout.homes.iter().chain(sources.iter().map(|it| &it.nsqd)).collect();
    let read = async |nsqd: &Nsqd| (nsqd.clone(), read_node(config, &client, nsqd).await);
    let nsqds = join_all(nsqds.into_iter().map(read)).await.into_iter().collect();
    Stream { layout, sources, lookupd_failures, nsqds }
}

async fn read_node(config: &Config, client: &Client, nsqd: &Nsqd) -> Result<Node> {
    let (stats, mem_queue_size) =
        tokio::try_join!(client.http.everything(nsqd), client.http.mem_queue_size(nsqd))?;
    let mut identities = BTreeSet::new();
    for _ in 0..IDENTITY_SAMPLES {
        // A new client, since a balancer chooses once for each connection.
        identities.insert(Http::new(&config.nsq).identity(nsqd).await?);
    }
    let handshake = client.handshake(nsqd).await;
    Ok(Node { stats, mem_queue_size, identities: identities.len(), handshake })
}
