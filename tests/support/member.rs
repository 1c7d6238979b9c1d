//! A member's process, with a proxy in front of each etcd node.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::process::Command;

use super::metrics::metric;
use super::process::{Process, example, free_address};
use super::proxy::{Link, Proxy};
use super::servers::Etcd;

pub struct Member {
    pub process: Process,
    pub admin: String,
    /// One for each etcd node.
    pub etcd_proxies: Vec<Proxy>,
    /// By the address that each stands in for.
    nsqd_proxies: BTreeMap<String, Proxy>,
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
        Self {
            process: Process::start(command, log),
            admin,
            etcd_proxies,
            nsqd_proxies: BTreeMap::new(),
        }
    }

    /// The same, with a proxy of its own in front of each of `addresses` too.
    pub fn start_behind_proxies<'a>(
        command: &mut Command,
        etcd: &Etcd,
        addresses: impl Iterator<Item = &'a String>,
        log: PathBuf,
    ) -> Self {
        let nsqd_proxies = BTreeMap::from_iter(addresses.map(|it| (it.clone(), Proxy::to(it))));
        let port = |address: &str| address.rsplit_once(':').unwrap().1.to_owned();
        let detours = nsqd_proxies.iter().map(|(to, proxy)| port(to) + ":" + &port(&proxy.address));
        let library = Path::new(example("detour").get_program()).with_file_name("libdetour.so");
        command.env("LD_PRELOAD", library).env("DETOURS", Vec::from_iter(detours).join(","));
        Self { nsqd_proxies, ..Self::start(command, etcd, Link::Open, log) }
    }

    pub fn set_nsqd_links(&self, addresses: &[&String], link: Link) {
        addresses.iter().for_each(|&address| self.nsqd_proxies[address].set(link));
    }

    pub fn set_every_nsqd_link(&self, link: Link) {
        self.nsqd_proxies.values().for_each(|proxy| proxy.set(link));
    }

    pub fn set_etcd_links(&self, link: Link) {
        self.etcd_proxies.iter().for_each(|proxy| proxy.set(link));
    }

    #[track_caller]
    pub fn metric(&self, selector: &str) -> f64 {
        metric(&self.admin, selector)
    }
}
