//! Keyed, ordered, elastic consumer groups for stock NSQ.
//!
//! A [`Member`] joins a cluster, is granted shards, and feeds their messages to a [`Handler`]: many
//! keys at once, and each key's messages one at a time, in order, through moves and crashes.
//!
//! ```no_run
//! use nsqshard::{Config, Delivery, Member};
//!
//! #[tokio::main]
//! async fn main() -> Result<(), nsqshard::Error> {
//!     Member::new(Config::load("conf/dev.yaml")?)
//!         .handler(async |delivery: Delivery| {
//!             let order: serde_json::Value = serde_json::from_slice(delivery.body())?;
//!             println!("{} on shard {}: {order}", delivery.key(), delivery.shard());
//!             Ok(())
//!         })
//!         .run()
//!         .await
//! }
//! ```
//!
//! [`Delivery::new`] makes a message for a handler's unit tests. [`Config::builder`] takes settings
//! from code, and a [`Monitor`] reads a running member's status and metrics.
//!
//! The library logs through [`tracing`], and installs no subscriber. The default feature `cli`
//! builds the `nsqshard` command; turn it off to leave out that command's dependencies.

#![forbid(unsafe_code)]
#![warn(missing_docs)]
// Many modules have parts that only the command line calls. The default build finds unused code.
#![cfg_attr(not(feature = "cli"), allow(dead_code, unused_imports))]

mod admin;
mod api;
#[cfg(feature = "cli")]
#[doc(hidden)]
pub mod cli;
mod cluster;
mod config;
#[cfg(any(fuzzing, test))]
#[doc(hidden)]
pub mod fuzz;
mod handler;
mod jobs;
mod key;
mod leadership;
mod member;
mod nsq;
mod plan;
mod records;
#[cfg(test)]
mod simulation;
mod status;
mod stream;
mod sys;
mod telemetry;
#[cfg(test)]
mod testing;

pub use crate::api::{Config, ConfigBuilder, Error, ErrorKind, Member, Monitor};
pub use crate::handler::{Delivery, Failure, Handler, Outcomes};
pub use crate::key::Keyed;
pub use crate::leadership::Leadership;
