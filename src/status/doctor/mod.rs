//! What `doctor` reads, and what it makes of that.

mod examine;
mod finding;
mod judge;

pub use self::examine::examine;
pub use self::finding::{Code, Finding, Severity, counted};
pub use self::judge::{days_left, judge};
