//! All that is stored, in etcd, in nsqd and in the state file. Later releases must read these forms.

mod claim;
mod controls;
mod event;
pub mod format;
mod ids;
mod jobs;
mod layout;
mod letter;
mod member;
pub mod pack;
mod pack_fill;
mod question;
mod rate;
mod reach;
mod requirement;
mod reshard;
mod shelf;
mod source;
mod state;
mod state_file;

pub use self::claim::*;
pub use self::controls::*;
pub use self::event::*;
pub use self::ids::*;
pub use self::jobs::*;
pub use self::layout::*;
pub use self::letter::*;
pub use self::member::*;
pub use self::pack_fill::*;
pub use self::question::*;
pub use self::rate::*;
pub use self::reach::*;
pub use self::requirement::*;
pub use self::reshard::*;
pub use self::shelf::*;
pub use self::source::*;
pub use self::state::*;
pub use self::state_file::*;

fn is_zero<T: Default + PartialEq>(number: &T) -> bool {
    *number == T::default()
}
