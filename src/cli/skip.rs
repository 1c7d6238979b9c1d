//! `skip`.

use std::time::Duration;

use anyhow::{Context, Result, ensure};

use super::print;
use crate::admin::SkipRequest;
use crate::cluster;
use crate::config::Config;

const PATIENCE: Duration = Duration::from_secs(15);

pub async fn run(config: &Config, key: String) -> Result<()> {
    let skipped = match &config.etcd {
        Some(etcd) => cluster::ask_to_skip(config, etcd, &key, PATIENCE).await?,
        None => {
            let url = format!("http://{}/v1/skip", config.admin.listen);
            let client = crate::tls::http_client(&Default::default()).timeout(PATIENCE).build()?;
            let asked = client.post(url).json(&SkipRequest { key: key.clone() }).send().await;
            let answer = asked.and_then(reqwest::Response::error_for_status);
            answer
                .context("the config has no etcd section, and no standalone member answers")?
                .json()
                .await?
        }
    };
    ensure!(
        skipped,
        "key {key:?} is not stuck: none of its messages is failing, or has waited for 5 s"
    );
    print(format_args!("dead-lettered the message that key {key:?} was stuck on"))
}
