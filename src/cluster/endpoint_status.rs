//! What each etcd endpoint says of itself.

use std::time::Duration;

use etcd_client::{AlarmAction, AlarmType, Client};
use futures_util::future::join_all;

use super::connections::{Connections, tls_files};
use super::etcd::Error;
use crate::config::{Address, Config};
use crate::sys::tls;

const TIMEOUT: Duration = Duration::from_secs(3);
/// Before 3.6, `Status` does not report the quota.
const DEFAULT_QUOTA: u64 = 2 << 30;

pub struct EndpointStatus {
    pub endpoint: Address,
    /// This and the size are `None` if etcd tells them to root alone.
    pub version: Option<String>,
    pub database_bytes: Option<u64>,
    /// Also `None` if the quota is turned off.
    pub quota_bytes: Option<u64>,
    /// The alarms of every node of the cluster, such as `NOSPACE`.
    pub alarms: Vec<String>,
}

/// Keeps its connections from one read to the next.
pub struct EndpointReader(Connections);

impl EndpointReader {
    /// `None` if the file has no etcd section.
    pub fn new(config: &Config) -> Option<Self> {
        config.etcd.as_ref().map(|settings| Self(Connections::new(settings)))
    }

    pub async fn read(&self) -> Vec<Result<EndpointStatus, Error>> {
        let mut readings = Vec::new();
        self.0
            .settings
            .endpoints
            .iter()
            .for_each(|endpoint| readings.push(self.read_one(endpoint)));
        join_all(readings).await
    }

    async fn read_one(&self, endpoint: &Address) -> Result<EndpointStatus, Error> {
        let status = |mut client: Client| async move {
            match client.status().await {
                Err(etcd_client::Error::GRpcStatus(it))
                    if it.message().ends_with("permission denied") =>
                {
                    Ok(None)
                }
                status => status.map(Some),
            }
        };
        let Some(status) = self.0.call_on(endpoint, TIMEOUT, status).await? else {
            return self.read_without_root(endpoint).await;
        };
        // etcd writes each alarm as `memberID:7 alarm:NOSPACE `.
        let alarms = status.errors().iter().filter_map(|error| error.split_once("alarm:"));
        Ok(EndpointStatus {
            endpoint: endpoint.clone(),
            version: Some(status.version().to_owned()),
            database_bytes: Some(status.db_size().unsigned_abs()),
            quota_bytes: match status.db_size_quota() {
                0 => Some(DEFAULT_QUOTA),
                quota => quota.try_into().ok(),
            },
            alarms: alarms.map(|(_, name)| name.trim().to_owned()).collect(),
        })
    }

    /// In etcd 3.5.28 to 3.5.31 and 3.6.0 to 3.6.11, `Status` needs root. Any user may list the
    /// alarms, and the client port serves the rest as metrics.
    async fn read_without_root(&self, endpoint: &Address) -> Result<EndpointStatus, Error> {
        let alarms = |mut client: Client| async move {
            client.alarm(AlarmAction::Get, AlarmType::None, None).await
        };
        let alarms = self.0.call_on(endpoint, TIMEOUT, alarms).await?;
        let metrics = self.read_metrics(endpoint).await.unwrap_or_default();
        let series = |start: &str| metrics.lines().find_map(|line| line.strip_prefix(start));
        let bytes =
            |start| series(start)?.parse::<f64>().ok().filter(|it| *it > 0.0).map(|it| it as u64);
        let version =
            series("etcd_server_version{server_version=\"").and_then(|it| it.split('"').next());
        Ok(EndpointStatus {
            endpoint: endpoint.clone(),
            version: version.map(str::to_owned),
            database_bytes: bytes("etcd_mvcc_db_total_size_in_bytes "),
            quota_bytes: bytes("etcd_server_quota_backend_bytes "),
            alarms: alarms.alarms().iter().map(|it| it.alarm().as_str_name().to_owned()).collect(),
        })
    }

    async fn read_metrics(&self, endpoint: &Address) -> reqwest::Result<String> {
        let files = tls_files(endpoint, &self.0.settings);
        let url = Address { https: files.is_some(), ..endpoint.clone() }.url() + "/metrics";
        let client = tls::http_client(&files.unwrap_or_default()).timeout(TIMEOUT).build()?;
        client.get(url).send().await?.text().await
    }
}
