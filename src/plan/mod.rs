//! Who should own what, and the next safe step. Nothing here does I/O or reads a clock.
//!
//! A shard moves in three writes: the leader *withdraws* it from the giver's assignment, the giver
//! drains and *releases* its claim, and the leader *grants* it to the taker under a higher epoch.
//! A claim that is never released is granted again only once its holder has provably stopped.

mod balance;
mod controls;
mod duties;
mod election;
mod events;
mod facts;
mod growth;
mod jobs;
mod leader;
#[cfg(test)]
mod model;
mod packs;
mod placement;
mod rate;
mod reach;
mod requirements;
mod reshard;
mod restore;
#[cfg(test)]
mod tests;
mod wording;

pub use self::controls::Command;
pub use self::duties::{Duties, RoleCommand};
pub use self::election::vacancy;
pub use self::events::EventRecorder;
pub use self::facts::Facts;
pub use self::growth::Growth;
pub use self::jobs::*;
pub use self::leader::next_changes;
pub use self::placement::all_other_owners_are_in_doubt;
pub use self::rate::{RateClaim, RateUse};
pub use self::reach::{cut_off_from, disputed, is_cut_off, to_watch};
pub use self::requirements::{RequirementRefusal, RoleHolder};
pub use self::reshard::{Observation, Settling};
pub use self::restore::NewestLayout;
pub use self::wording::{abridged, named_shards, ranges};
use crate::records::*;
