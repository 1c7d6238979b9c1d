//! Numbers that are easily confused.

/// The fencing token of one grant. It rises with each grant of a role.
pub type Epoch = u64;
