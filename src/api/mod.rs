//! The library's entry point, which the `run` command uses too.

mod config;
mod error;
mod member;
mod monitor;
mod run;

pub use self::config::{Config, ConfigBuilder};
pub use self::error::{Error, ErrorKind};
pub use self::member::Member;
pub use self::monitor::Monitor;
