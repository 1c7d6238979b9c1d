//! Carries a `skip` command to a shard's owner, in a record that ends with the command.

use std::time::Duration;

use anyhow::{Context, Result, bail};
use etcd_client::Client;
use tokio::time::{Instant, sleep};

use super::etcd::Etcd;
use crate::config::{self, Config};
use crate::key::shard_of;
use crate::plan::{Edit, Role, Skip};

const POLL: Duration = Duration::from_millis(100);

/// Returns whether the key was stuck, and so had a message dead-lettered.
pub async fn ask_to_skip(
    config: &Config,
    settings: &config::Etcd,
    key: &str,
    patience: Duration,
) -> Result<bool> {
    let etcd = Etcd::new(&config.cluster, settings).await?;
    let state = etcd.read().await?;
    let shard = shard_of(
        key,
        state.layout.as_ref().context("no member has started this cluster")?.shard_count,
    );
    let epoch = state
        .owner(Role::Shard(shard))
        .with_context(|| format!("shard {shard} has no owner"))?
        .epoch;

    let grant =
        async |mut client: Client| client.lease_grant(patience.as_secs() as i64, None).await;
    let lease = etcd.call(etcd.attempt_timeout(), grant).await?.id();
    let request = Skip { key: key.to_owned(), shard, epoch, skipped: None };
    etcd.write(Vec::new(), &[Edit::Skip(lease, Some(request))]).await?;
    let deadline = Instant::now() + patience;
    while Instant::now() < deadline {
        if let Some(skipped) = etcd.read().await?.skips.get(&lease).and_then(|skip| skip.skipped) {
            return Ok(skipped);
        }
        sleep(POLL).await;
    }
    bail!("the owner of shard {shard} did not answer; look at `status` before you try again")
}
