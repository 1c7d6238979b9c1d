//! The path of a message: source topic, router, shard topic, worker, and the dead-letter topic.

pub mod backlog;
pub mod context;
pub mod dead_letter;
pub mod key_rule;
pub mod router;
pub mod shelf_requirement;
pub mod sources;
pub mod strays;
pub mod worker;
