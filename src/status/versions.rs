//! Which versions the members run, and which versions are locked out.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::Status;
use crate::key::Shard;
use crate::plan::{abridged, named_shards};
use crate::records::{Capability, Role, State};
use crate::sys::clock::rfc3339;

/// How many members of one version are named before the rest are only counted.
const NAMED: usize = 4;

/// A capability that every working member must have for now.
#[derive(Debug, Serialize, Deserialize)]
pub struct RequirementStatus {
    pub capability: Capability,
    /// A version that has the capability.
    pub version: String,
    /// When the oldest of its records was written.
    pub since: String,
    /// Which of `leadership` and `router` have state that needs it.
    pub roles: Vec<String>,
    /// The shards that have such state.
    pub shards: Vec<Shard>,
}

impl RequirementStatus {
    pub fn all(state: &State) -> Vec<Self> {
        let statuses = state.requirements.iter().filter_map(|(capability, by_role)| {
            let oldest = by_role.values().min_by_key(|it| it.at_ms)?;
            let (mut roles, mut shards) = (Vec::new(), Vec::new());
            for role in by_role.keys() {
                match role {
                    Role::Shard(shard) => shards.push(*shard),
                    Role::Leadership | Role::Router => roles.push(role.to_string()),
                }
            }
            let (version, since) = (oldest.version.clone(), rfc3339((oldest.at_ms / 1000) as i64));
            Some(Self { capability: capability.clone(), version, since, roles, shards })
        });
        statuses.collect()
    }

    /// Whether it ends by itself. That of packed shards is a setting, and so no cause for a warning.
    pub fn is_passing(&self) -> bool {
        self.capability != Capability::packs()
    }

    /// Says which versions are locked out, and why.
    pub fn sentence(&self) -> String {
        let Self { capability, since, roles, shards, .. } = self;
        let shards = (!shards.is_empty()).then(|| named_shards(shards));
        let holders = Vec::from_iter(roles.iter().map(|role| format!("the {role}")).chain(shards));
        format!(
            "versions without the capability `{capability}` are locked out, so do not roll back \
             to one: the state of {} has needed it since {since}",
            holders.join(" and ")
        )
    }
}

impl Status {
    /// Names the members of each version, if there is more than one version.
    pub fn mixed_versions(&self) -> Option<String> {
        let mut ids = BTreeMap::<_, Vec<_>>::new();
        self.members.iter().for_each(|it| ids.entry(&it.version).or_default().push(it.id.clone()));
        let group = |(version, ids)| format!("{version} on {}", abridged(ids, NAMED, ", "));
        let groups = Vec::from_iter(ids.into_iter().map(group));
        (groups.len() > 1).then(|| format!("the members run mixed versions: {}", groups.join("; ")))
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::records::{Edit, Requirement};
    use crate::testing::{config, led_by_a};

    #[test]
    fn a_member_that_reports_no_version_is_0_1_0() {
        let mut state = led_by_a(&["a", "b", "c"]);
        let mixed = |state: &State| Status::of_records(&config(1), state, 0).mixed_versions();
        assert_eq!(mixed(&state), None);
        state.members.get_mut("b").unwrap().report.version = Some("0.1.1".to_owned());
        assert_eq!(
            mixed(&state).unwrap(),
            "the members run mixed versions: 0.1.0 on a, c; 0.1.1 on b"
        );
    }

    #[test]
    fn the_status_that_0_1_0_serves_is_read() {
        let member = json!({
            "id": "a", "shards": [], "consumes": true, "leaving": false, "cordoned": false,
            "unfit": false, "admin": "a:4180", "notices": [],
        });
        let served = json!({
            "cluster": "c", "shard_count": 0, "paused": false, "draining": false, "routing": false,
            "cordoned": [], "members": [member], "shards": [], "unowned_shards": [], "homes": [],
            "sources": [], "jobs": [], "events": [], "notices": [], "redacted": false,
            "redacted_notices": 0,
        });
        let status: Status = serde_json::from_value(served).unwrap();
        assert_eq!((status.members[0].version.as_str(), status.outside_consumers), ("0.1.0", None));
    }

    #[test]
    fn the_records_of_one_capability_make_one_sentence() {
        let mut state = State::default();
        for (role, at_ms) in
            [(Role::Router, 9000), (Role::Shard(Shard(2)), 1000), (Role::Shard(Shard(3)), 5000)]
        {
            let requirement = Requirement { version: "0.3.0".to_owned(), at_ms };
            state.apply(Edit::Requirement(Capability::new("shelves"), role, Some(requirement)));
        }
        let [only] = RequirementStatus::all(&state).try_into().unwrap();
        let ending = "the router and shards 2-3 has needed it since 1970-01-01T00:00:01Z";
        assert!(only.sentence().ends_with(ending), "{}", only.sentence());
    }
}
