//! Which settings a running member takes from a changed file.

use std::sync::Arc;

use tokio::sync::watch;

use super::{Config, Handler, HandlerKind};

/// The settings in force now.
pub type Live = watch::Receiver<Arc<Config>>;

impl Config {
    /// These settings, with what is safe to change taken from `file`, and the sections in which
    /// `file` still differs, which need a restart.
    pub fn reloaded(&self, file: &Self) -> (Self, Vec<&'static str>) {
        let mut next = self.clone();
        next.log.level = file.log.level;
        next.drain_timeout = file.drain_timeout;
        next.jobs.clone_from(&file.jobs);
        if self.shards.is_some() && file.shards.is_some() {
            // These move no message, since a member routes by the stored layout. It takes them
            // so that it can report a disagreement with that.
            (next.shards, next.dead_letter) = (file.shards.clone(), file.dead_letter.clone());
            (next.source.key, next.nsq.nsqd) = (file.source.key.clone(), file.nsq.nsqd.clone());
            next.source.topic_rules.clone_from(&file.source.topic_rules);
        }
        let (old, new) = (self.handler.clone(), file.handler.clone());
        // A running `http` handler needs its `url`, which a file for another type may lack.
        // A file with no stream has only the defaults.
        if file.shards.is_some() && (old.kind == new.kind || old.kind != HandlerKind::Http) {
            let Handler { kind, tls, run, listen, advertise, events, .. } = old;
            // The limits may change, but not whether the user's code gets batches.
            let batch = old.batch.map(|old| new.batch.unwrap_or(old));
            next.handler = Handler { kind, tls, run, listen, advertise, events, batch, ..new };
        }
        // No `..`, so that a new setting cannot be forgotten here.
        let Self {
            cluster,
            etcd,
            nsq,
            source,
            shards,
            dead_letter,
            leader_consumes,
            handler,
            window,
            recovery,
            admin,
            log,
            leadership,
            drain_timeout: _,
            jobs: _,
        } = &next;
        let sections = [
            ("cluster", *cluster == file.cluster),
            ("etcd", *etcd == file.etcd),
            ("nsq", *nsq == file.nsq),
            ("source", *source == file.source),
            ("shards", *shards == file.shards),
            ("dead_letter", *dead_letter == file.dead_letter),
            ("leader_consumes", *leader_consumes == file.leader_consumes),
            ("handler", *handler == file.handler),
            ("window", *window == file.window),
            ("recovery", *recovery == file.recovery),
            ("admin", *admin == file.admin),
            ("log.format", *log == file.log),
            ("leadership", *leadership == file.leadership),
        ];
        let differing = sections.into_iter().filter(|(_, same)| !same).map(|(name, _)| name);
        let differing = differing.collect();
        (next, differing)
    }
}
