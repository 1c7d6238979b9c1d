//! Who should own what, and the next safe step. Nothing here does I/O or reads a clock.
//!
//! A shard moves in three writes: the leader *withdraws* it from the giver's assignment, the giver
//! drains and *releases* its claim, and the leader *grants* it to the taker under a higher epoch.
//! A claim that is never released is granted again only once its holder has provably stopped.

mod balance;
mod duties;
mod leader;
#[cfg(test)]
mod model;
mod records;
#[cfg(test)]
mod tests;

pub use self::duties::{Duties, Order};
pub use self::leader::{Facts, next_changes};
pub use self::records::*;
