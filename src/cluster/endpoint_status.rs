//! What each etcd endpoint says of itself.

use std::time::Duration;

use etcd_client::Client;
use futures_util::future::join_all;

use super::etcd::{Error, Etcd};
use crate::config::{self, Address};

const TIMEOUT: Duration = Duration::from_secs(3);
/// Before 3.6, etcd does not report its quota.
const DEFAULT_QUOTA: u64 = 2 << 30;

pub struct EndpointStatus {
    pub endpoint: Address,
    pub version: String,
    pub database_bytes: u64,
    /// `None` if the quota is turned off.
    pub quota_bytes: Option<u64>,
    /// The alarms of every node of the cluster, such as `NOSPACE`.
    pub alarms: Vec<String>,
}

pub async fn endpoint_status(
    cluster: &str,
    settings: &config::Etcd,
) -> Vec<Result<EndpointStatus, Error>> {
    let etcd = Etcd::new(cluster, settings);
    let ask = async |endpoint: &Address| {
        let status = async |mut client: Client| client.status().await;
        let status = etcd.call_on(endpoint, TIMEOUT, status).await?;
        // etcd writes each alarm as `memberID:7 alarm:NOSPACE `.
        let alarms = status.errors().iter().filter_map(|error| error.split_once("alarm:"));
        Ok(EndpointStatus {
            endpoint: endpoint.clone(),
            version: status.version().to_owned(),
            database_bytes: status.db_size().unsigned_abs(),
            quota_bytes: match status.db_size_quota() {
                0 => Some(DEFAULT_QUOTA),
                quota => quota.try_into().ok(),
            },
            alarms: alarms.map(|(_, name)| name.trim().to_owned()).collect(),
        })
    };
    join_all(settings.endpoints.iter().map(ask)).await
}
