//! The cluster's stored records, and changes to them.

use std::collections::BTreeMap;
use std::fmt;

use serde::{Deserialize, Serialize};

use crate::config::{Address, Layout};
use crate::key::Shard;

/// The fencing token of one grant. It rises with each grant of a role.
pub type Epoch = u64;

/// One lease of one member. A member that restarts or is fenced comes back as a new incarnation.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Incarnation {
    pub id: String,
    pub lease: i64,
    /// Kept with each claim, since a successor must wait it out after the member key is gone.
    pub ttl_ms: u64,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Member {
    pub incarnation: Incarnation,
    #[serde(flatten)]
    pub report: Report,
}

/// What a member says of itself with each heartbeat.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Report {
    /// Whether it has a handler that is ready for shards.
    pub consumes: bool,
    pub leaving: bool,
    pub admin: String,
    /// Where NSQ consumers can dial it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub nsq: Option<Address>,
    /// The shards that it is consuming now.
    pub shards: Vec<Shard>,
    pub notices: Vec<String>,
}

/// The shards that a member should consume. Only the leader writes it.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Assignment {
    pub incarnation: Incarnation,
    pub shards: Vec<Grant>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Grant {
    pub shard: Shard,
    pub epoch: Epoch,
}

/// Something that one member at a time may do.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Role {
    Router,
    Shard(Shard),
}

impl fmt::Display for Role {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Router => f.write_str("router"),
            Self::Shard(shard) => write!(f, "shard {shard}"),
        }
    }
}

/// The latest grant of a role. It is unleased, so it outlives a crash.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Claim {
    pub holder: Incarnation,
    pub epoch: Epoch,
    #[serde(flatten)]
    pub tenure: Tenure,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(tag = "tenure", rename_all = "snake_case")]
pub enum Tenure {
    /// Counts as dirty to whoever comes next.
    Held {
        inherited: Mark,
    },
    Released {
        mark: Mark,
    },
}

impl Claim {
    pub fn is_held(&self) -> bool {
        matches!(self.tenure, Tenure::Held { .. })
    }
}

/// How the last holder left a channel, from best to worst.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Mark {
    /// It drained.
    Clean,
    /// No holder is on record. Clean, unless nsqd's counters tell of an earlier life.
    Fresh,
    /// It may have left messages behind newer ones.
    Dirty,
}

/// A command's request that one grant's owner dead-letter the message that a key is stuck on.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Skip {
    pub key: String,
    pub shard: Shard,
    pub epoch: Epoch,
    /// The owner's answer.
    pub skipped: Option<bool>,
}

/// Every record of one cluster.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct State {
    pub layout: Option<Layout>,
    pub leader: Option<Incarnation>,
    pub members: BTreeMap<String, Member>,
    pub assignments: BTreeMap<String, Assignment>,
    pub claims: BTreeMap<Role, Claim>,
    /// By the lease of the command that asked.
    pub skips: BTreeMap<i64, Skip>,
}

/// A record's new value. `None` deletes it.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Edit {
    Layout(Option<Layout>),
    Leader(Option<Incarnation>),
    Member(String, Option<Member>),
    Assignment(String, Option<Assignment>),
    Claim(Role, Option<Claim>),
    Skip(i64, Option<Skip>),
}

/// One transaction. It applies only if its guards hold, and every record that it edits is still
/// as the planner saw it. So planning from a stale state is safe.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Change {
    pub guards: Vec<Guard>,
    pub edits: Vec<Edit>,
}

/// etcd takes 128 compares in a transaction, and each edit needs one.
pub const MAX_CLAIMS_PER_CHANGE: usize = 100;

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Guard {
    Leads(Incarnation),
    Present(Incarnation),
}

impl State {
    /// Returns whether anything changed.
    pub fn apply(&mut self, edit: Edit) -> bool {
        match edit {
            Edit::Layout(layout) => replace(&mut self.layout, layout),
            Edit::Leader(leader) => replace(&mut self.leader, leader),
            Edit::Member(id, member) => set(&mut self.members, id, member),
            Edit::Assignment(id, assignment) => set(&mut self.assignments, id, assignment),
            Edit::Claim(role, claim) => set(&mut self.claims, role, claim),
            Edit::Skip(lease, skip) => set(&mut self.skips, lease, skip),
        }
    }

    pub fn is_present(&self, who: &Incarnation) -> bool {
        self.members.get(&who.id).is_some_and(|member| member.incarnation == *who)
    }

    pub fn leads(&self, who: &Incarnation) -> bool {
        self.leader.as_ref() == Some(who)
    }

    /// Whether the holder of `claim` should still be doing `role`, as opposed to giving it up.
    pub fn is_in_force(&self, role: Role, claim: &Claim) -> bool {
        let assignment = self.assignments.get(&claim.holder.id);
        claim.is_held()
            && match role {
                Role::Router => self.leads(&claim.holder),
                Role::Shard(shard) => assignment.is_some_and(|assignment| {
                    assignment.incarnation == claim.holder
                        && assignment.shards.contains(&Grant { shard, epoch: claim.epoch })
                }),
            }
    }

    /// The live member that holds a role.
    pub fn owner(&self, role: Role) -> Option<&Claim> {
        self.claims.get(&role).filter(|claim| claim.is_held() && self.is_present(&claim.holder))
    }
}

fn replace<T: PartialEq>(slot: &mut T, value: T) -> bool {
    std::mem::replace(slot, value) != *slot
}

fn set<K: Ord, V: PartialEq>(records: &mut BTreeMap<K, V>, key: K, value: Option<V>) -> bool {
    let changed = records.get(&key) != value.as_ref();
    match value {
        Some(value) => records.insert(key, value),
        None => records.remove(&key),
    };
    changed
}

impl Edit {
    pub fn is_deletion(&self) -> bool {
        use Edit::*;
        matches!(
            self,
            Layout(None)
                | Leader(None)
                | Member(_, None)
                | Assignment(_, None)
                | Claim(_, None)
                | Skip(_, None)
        )
    }
}
