//! Carries a `skip` command to a shard's owner, in a record that ends with the command.

use std::time::Duration;

use anyhow::{Context, Result};
use etcd_client::Client;
use tokio::time::timeout;

use super::{Cluster, View};
use crate::key::shard_of;
use crate::records::{Change, Edit, Lease, Role, Skip, State};

const PATIENCE: Duration = Duration::from_secs(15);

impl Cluster {
    /// Returns whether the key was stuck, and so had a message dead-lettered.
    pub async fn skip(&self, key: &str) -> Result<bool> {
        let lease = Lease(match &self.etcd {
            Some(etcd) => {
                let grant = async |mut client: Client| {
                    client.lease_grant(PATIENCE.as_secs() as i64, None).await
                };
                etcd.call(etcd.attempt_timeout(), grant).await?.id()
            }
            None => fastrand::i64(..),
        });
        let request = |state: &State| {
            let shard = shard_of(
                key,
                state.layout.as_ref().context("the cluster has no shards")?.shard_count,
            );
            let owner = state
                .owner(Role::Shard(shard))
                .with_context(|| format!("shard {shard} has no owner"))?;
            let request = Skip { key: key.to_owned(), shard, epoch: owner.epoch, skipped: None };
            Ok(Change::unguarded([Edit::Skip(lease, Some(request))]))
        };
        self.update(request).await?;
        let answer = |view: &View| view.state.skips.get(&lease).and_then(|skip| skip.skipped);
        let mut views = self.view();
        let skipped = timeout(PATIENCE, views.wait_for(|view| answer(view).is_some())).await;
        let skipped = skipped.ok().and_then(|view| answer(&*view.ok()?));
        let _ = self.update(|_| Ok(Change::unguarded([Edit::Skip(lease, None)]))).await;
        skipped.context("the shard's owner did not answer; look at `status` before you try again")
    }
}
