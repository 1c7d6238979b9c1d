//! Takes what a command needs from a file that a member would refuse.
//!
//! A **part** is a top-level name with all that it holds. One with a fault is left out whole, since
//! a default in place of a misspelt setting would be a guess.

mod blocks;
mod suspects;

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Result, bail};
use serde::Deserialize;

use super::error::{ConfigError, Fault};
use super::parse::{STREAM, blame};
use super::tree::Node;
use super::variables::Variables;
use super::{Config, HandlerKind, yaml};

/// The parts that the file's layout is made from.
const LAYOUT: [&str; 4] = ["nsq", "source", "shards", "dead_letter"];
/// A file with more is not one with typos.
const MAX_FAULTS: usize = 32;

/// What a command cannot do without.
#[derive(Clone, Copy, Debug)]
pub enum Need {
    /// `cluster`, and `etcd` or else `admin`.
    Cluster,
    /// That, and the parts that make the layout.
    Stream,
    /// That, and `jobs`.
    Jobs,
}

pub struct Salvaged {
    pub config: Config,
    /// Empty if a member would take the file.
    pub faults: Vec<String>,
    pub left_out: Vec<&'static str>,
}

impl Config {
    /// As [`Self::parse`] and [`Self::check_files`], but fails only for a fault that may lie in
    /// what is needed.
    pub fn salvage(
        file: &str,
        text: &str,
        environment: impl IntoIterator<Item = (String, String)>,
        need: Need,
    ) -> Result<Salvaged> {
        let variables = Variables::pick(environment)?;
        let mut parts = Parts::read(file, text, &variables)?;
        let mut config = parts.settle(file, &variables)?;
        if parts.faults.is_empty() {
            config.validate().map_err(|fault| blame(fault, file, &variables))?;
        }
        let way_in = if config.etcd.is_some() { "etcd" } else { "admin" };
        let more: &[&str] = match need {
            Need::Cluster => &[],
            Need::Stream => &LAYOUT,
            Need::Jobs => &["jobs"],
        };
        let mut needed = ["cluster", "etcd", way_in].into_iter().chain(more.iter().copied());
        if let Some(fault) = needed.find_map(|part| parts.cause(part)) {
            bail!("{fault}");
        }
        // It tells whether consumers outside the cluster read the shards.
        config.handler.kind = parts.handler_kind.unwrap_or(config.handler.kind);
        Ok(Salvaged {
            config,
            faults: parts.faults,
            left_out: parts.left_out.into_keys().collect(),
        })
    }
}

#[derive(Default)]
struct Parts {
    /// Those that are still trusted.
    kept: BTreeMap<String, Node>,
    /// Every name that the file or a variable gave.
    given: BTreeSet<String>,
    faults: Vec<String>,
    /// Each with the index of the fault that it may have.
    left_out: BTreeMap<&'static str, usize>,
    handler_kind: Option<HandlerKind>,
}

impl Parts {
    fn read(file: &str, text: &str, variables: &Variables) -> Result<Self, ConfigError> {
        let (mut root, invalid, error) = match yaml::read(text) {
            Ok(root) => (root, Vec::new(), None),
            Err(fault) => match (blocks::read(text), fault.in_origin(file)) {
                (Some((root, invalid)), error) => (root, invalid, Some(error.to_string())),
                (None, error) => return Err(error),
            },
        };
        variables.apply(&mut root);
        root.drop_nulls();
        let Node::Section(kept) = root else { unreachable!("a file is read as a section") };
        let handler_kind = match kept.get("handler") {
            Some(Node::Section(handler)) => handler.get("type").cloned(),
            _ => None,
        };
        let mut parts = Self {
            given: kept.keys().cloned().collect(),
            handler_kind: handler_kind.and_then(|it| HandlerKind::deserialize(it).ok()),
            faults: error.into_iter().collect(),
            kept,
            ..Self::default()
        };
        for mut words in invalid.into_iter().map(blocks::words) {
            parts.leave_out(words.next().unwrap_or_default(), words);
        }
        Ok(parts)
    }

    /// Leaves parts out until the rest are valid.
    fn settle(&mut self, file: &str, variables: &Variables) -> Result<Config> {
        let is_given = |part: &&str| self.given.contains(*part) || self.left_out.contains_key(part);
        let mut missing = Vec::from_iter(STREAM.into_iter().filter(|part| !is_given(part)));
        if missing.len() == STREAM.len() {
            missing.clear();
        }
        loop {
            let (name, fault) = match Config::typed(file, self.usable(&missing), variables) {
                Err(error) => self.place(&error),
                Ok(config) => match self.fault_in(&config, &missing, file, variables) {
                    Some(found) => found,
                    None => return Ok(config),
                },
            };
            if self.drop_lease_ttl(&fault) {
                self.faults.push(fault);
                continue;
            }
            let node = self.kept.remove(&name);
            let is_hopeless = node.is_none() && !missing.contains(&&*name);
            if is_hopeless || self.faults.len() == MAX_FAULTS {
                bail!("{}", self.cause(&name).or(self.faults.first()).unwrap_or(&fault));
            }
            self.faults.push(fault);
            let names = node.as_ref().map(Node::names).unwrap_or_default();
            self.leave_out(&name, names.into_iter());
        }
    }

    /// It is the one setting of `etcd` that no command needs. Returns whether it had the fault.
    fn drop_lease_ttl(&mut self, fault: &str) -> bool {
        let Some(Node::Section(etcd)) = self.kept.get_mut("etcd") else { return false };
        let is_faulty = |name: &String, _: &mut Node| {
            suspects::resembles(name, "lease_ttl") && fault.contains(&format!("etcd.{name}:"))
        };
        etcd.extract_if(.., is_faulty).count() > 0
    }

    /// The fault for which `part` was left out, if it was.
    fn cause(&self, part: &str) -> Option<&String> {
        self.left_out.get(part).map(|&index| &self.faults[index])
    }

    /// The parts that are kept, less those that mean nothing without one that is not.
    fn usable(&self, missing: &[&str]) -> Node {
        let lacks = |part: &&str| self.left_out.contains_key(part) || missing.contains(part);
        let mut usable = self.kept.clone();
        if LAYOUT.iter().any(lacks) {
            usable.remove("shards");
        }
        if lacks(&"nsq") {
            usable.remove("source");
        }
        if !usable.contains_key("source") {
            usable.remove("handler");
        }
        Node::Section(usable)
    }

    /// The first fault that types alone do not show, and the part that has it.
    fn fault_in(
        &self,
        config: &Config,
        missing: &[&str],
        file: &str,
        variables: &Variables,
    ) -> Option<(String, String)> {
        let absent = missing.iter().find(|part| !self.left_out.contains_key(*part));
        let fault = absent.map(|part| Fault::required(part)).or(config.validate_sections().err());
        fault.map(|fault| self.place(&blame(fault, file, variables))).or_else(|| {
            let (part, error) = config.unusable_files().next()?;
            Some((part.to_owned(), format!("{error:#}")))
        })
    }

    /// The top-level name that an error is about, and the error's text.
    fn place(&self, error: &ConfigError) -> (String, String) {
        let setting = error.fault.setting.as_str();
        let is_name = self.kept.contains_key(setting);
        let name = setting.split(['.', '[']).next().filter(|_| !is_name).unwrap_or(setting);
        (name.to_owned(), error.to_string())
    }

    /// Leaves out every part that the latest fault may lie in. That is under `name`, among `words`.
    fn leave_out<'a>(&mut self, name: &str, words: impl Iterator<Item = &'a str>) {
        let mut suspects = match suspects::parts().iter().find(|part| **part == name) {
            Some(part) => vec![*part],
            None => suspects::of_unknown(name).collect(),
        };
        let words = Vec::from_iter(words);
        if suspects.is_empty() {
            suspects.extend(words.iter().flat_map(|word| suspects::with_setting(word)));
        }
        let nested = words.into_iter().flat_map(suspects::of_nested);
        suspects.extend(nested.filter(|part| !self.given.contains(*part)));
        for part in suspects {
            self.kept.remove(part);
            self.left_out.entry(part).or_insert(self.faults.len() - 1);
        }
    }
}
