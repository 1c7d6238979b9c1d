//! A member's process, with a proxy in front of each etcd node.

use std::path::PathBuf;
use std::process::Command;

use super::metrics::metric;
use super::process::{Process, free_address};
use super::proxy::{Link, Proxy};
use super::servers::Etcd;

pub struct Member {
    pub process: Process,
    pub admin: String,
    /// One for each etcd node.
    pub etcd_proxies: Vec<Proxy>,
}

impl Member {
    /// Runs `command` with an admin address of its own, and its proxies set to `link`.
    pub fn start(command: &mut Command, etcd: &Etcd, link: Link, log: PathBuf) -> Self {
        let etcd_proxies = Vec::from_iter(etcd.nodes.iter().map(|node| Proxy::to(&node.tcp)));
        etcd_proxies.iter().for_each(|proxy| proxy.set(link));
        let endpoints = Vec::from_iter(etcd_proxies.iter().map(|proxy| proxy.address.as_str()));
        let admin = free_address();
        command.env("NSQSHARD_ETCD__ENDPOINTS", endpoints.join(","));
        command.env("NSQSHARD_ADMIN__LISTEN", &admin);
        Self { process: Process::start(command, log), admin, etcd_proxies }
    }

    pub fn set_etcd_links(&self, link: Link) {
        self.etcd_proxies.iter().for_each(|proxy| proxy.set(link));
    }

    #[track_caller]
    pub fn metric(&self, selector: &str) -> f64 {
        metric(&self.admin, selector)
    }
}
