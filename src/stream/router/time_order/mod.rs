//! `source.order: time`: puts the messages of all sources into the order of their timestamps, on
//! their way from each source's machine to the homes. `docs/sources.md` has the rule, and why it holds.

mod driver;
pub mod machine;
mod reporter;
mod skew;

pub use self::driver::{Inlet, Interleaver};
