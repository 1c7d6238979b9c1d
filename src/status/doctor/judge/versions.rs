//! Findings about upgrades and rollbacks.

use crate::status::Status;
use crate::status::doctor::finding::{Code, Finding};

pub fn judge(status: &Status) -> Vec<Finding> {
    let requirements = status.requirements.iter().filter(|it| it.is_passing()).map(|it| {
        let remedy = format!(
            "Nothing, unless you mean to roll back. Then keep members of {} or later running, and \
             the cluster unpaused, until they have worked that state off and this warning is gone",
            it.version
        );
        Finding::warning(Code::VersionsLockedOut, it.sentence(), remedy)
    });
    let locked_out = status.members.iter().filter(|it| it.locked_out).map(|it| {
        Finding::warning(
            Code::MemberLockedOut,
            format!("{} runs {}, which is locked out, so it does no work", it.id, it.version),
            "Upgrade it, or leave it running: it starts work by itself when the lock-out ends",
        )
    });
    let mixed = status.mixed_versions().map(|problem| {
        let remedy = "Finish the upgrade or the rollback. Until then, nothing is stored that any \
                      working member could not read";
        Finding::warning(Code::MixedVersions, problem, remedy)
    });
    requirements.chain(locked_out).chain(mixed).collect()
}
