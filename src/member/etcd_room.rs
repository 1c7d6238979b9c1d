//! The leader's watch on the size of etcd's database, for the member's report.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use tokio::time::sleep;

use super::MemberContext;
use crate::cluster::EndpointReader;
use crate::plan::Growth;
use crate::sys::backoff::Backoff;
use crate::sys::clock::uptime;

const PAUSES: Backoff = Backoff::new(Duration::from_secs(8), Duration::from_mins(1));

pub async fn keep_estimating(context: Arc<MemberContext>) {
    let Some(reader) = EndpointReader::new(&context.config()).filter(|_| !context.standalone)
    else {
        return;
    };
    let (mut nodes, mut pauses) = (BTreeMap::<_, Growth>::new(), PAUSES);
    loop {
        let estimates = reader.read().await.into_iter().flatten().filter_map(|node| {
            let (bytes, quota) = node.database_bytes.zip(node.quota_bytes)?;
            nodes.entry(node.endpoint).or_default().observe(bytes, quota, uptime())
        });
        let etcd_room = estimates.min_by_key(|it| it.days_left);
        // It can wait for the next heartbeat.
        context.report.send_if_modified(|report| {
            report.etcd_room = etcd_room;
            false
        });
        sleep(pauses.next_pause()).await;
    }
}
