//! Findings about the members, and what they own.

use std::collections::BTreeMap;

use crate::config::{Config, HandlerKind};
use crate::key::Shard;
use crate::plan::named_shards;
use crate::records::{Failing, KeyState, Layout, StuckKey};
use crate::status::doctor::examine::Records;
use crate::status::doctor::finding::{Code, Finding, listed};
use crate::status::{MemberStatus, Outage, Problem, Status};
use crate::telemetry::NoticeKind;

/// A key that has failed for less than this is in an ordinary retry.
const FAILING_SECONDS: u64 = 5;

pub fn judge(config: &Config, Records { status, dead_owners }: &Records) -> Vec<Finding> {
    let mut findings = Vec::from_iter(leadership(status));
    findings.extend(pauses(status));
    findings.extend(abandoned(dead_owners));
    findings.extend(unowned(status, dead_owners));
    findings.extend(layout(config, status));
    findings.extend(redacted(status));
    let outage = status.outage();
    findings.extend(notices(status));
    findings.extend(outage.as_ref().map(handler_down));
    // A locked-out member has a finding of its own, and its report is out of date.
    for member in status.members.iter().filter(|it| !it.locked_out) {
        findings.extend(cut_off(status, member));
        findings.extend(member_role(config, status, member));
        let is_down = outage.as_ref().is_some_and(|it| it.explains(member));
        // An exhausted key needs a command even once the handler is back.
        let keys = member
            .activity
            .stuck_keys
            .iter()
            .filter(|it| !is_down || it.state == Some(KeyState::Exhausted));
        findings.extend(keys.map(|it| stuck(config, it)));
        findings.extend(mostly_keyless(member));
        findings.extend(split_key(member));
    }
    findings
}

/// The status of a standalone 0.1.0 member does not say, and that member may bring its own handler.
pub fn has_outside_consumers(config: &Config, status: Option<&Status>) -> bool {
    let consumes = || status.is_some_and(|status| status.members.iter().any(|it| it.consumes));
    let by_the_file = || config.handler.kind == HandlerKind::None && !consumes();
    status.and_then(|it| it.outside_consumers).unwrap_or_else(by_the_file)
}

fn leadership(status: &Status) -> Option<Finding> {
    if status.members.is_empty() {
        return Some(Finding::fault(
            Code::NoMembers,
            format!("no member of the cluster {} is running", status.cluster),
            "Start one with `nsqshard run`. If one is running, its log says why it cannot join",
        ));
    }
    let remedy = if status.members.iter().all(|it| it.locked_out) {
        "Every member is locked out: start one of a newer version"
    } else if status.members.iter().all(|it| it.cordoned) {
        "Every member is cordoned: run `nsqshard uncordon ID`"
    } else if status.members.iter().all(|it| it.cordoned || it.unfit) {
        "No member is fit to lead: fix what leadership.probe checks, or on_promote"
    } else {
        "An election takes up to etcd.lease_ttl and leadership.grace. After that, check \
         leadership.rank and the members' logs"
    };
    let problem = "there is no leader, so nothing is routed and no job starts";
    status.leader.is_none().then(|| Finding::fault(Code::NoLeader, problem, remedy))
}

fn pauses(status: &Status) -> Option<Finding> {
    let shards = Vec::from_iter(status.shards.iter().filter(|it| it.paused).map(|it| it.shard));
    let problem = match &shards[..] {
        _ if status.paused => "the cluster is paused".to_owned(),
        _ if status.draining => "a drain has stopped routing".to_owned(),
        [] => return None,
        shards => format!("dispatch is paused on {}", named_shards(shards)),
    };
    Some(Finding::fault(Code::Paused, problem, "Find out why, then run `nsqshard resume`"))
}

fn abandoned(dead_owners: &BTreeMap<Shard, String>) -> Vec<Finding> {
    let mut by_owner = BTreeMap::<_, Vec<_>>::new();
    dead_owners.iter().for_each(|(&shard, id)| by_owner.entry(id).or_default().push(shard));
    let finding = |(id, shards): (_, Vec<_>)| {
        Finding::fault(
            Code::DeadOwner,
            format!("{id} is dead, and still owns {}", named_shards(&shards)),
            "See that there is a leader and a member with a ready handler, which takes over within \
             etcd.lease_ttl",
        )
    };
    by_owner.into_iter().map(finding).collect()
}

fn unowned(status: &Status, dead_owners: &BTreeMap<Shard, String>) -> Option<Finding> {
    let mut shards = status.unowned_shards.clone();
    shards.retain(|shard| !dead_owners.contains_key(shard));
    let is_resharding = status.reshard.as_ref().is_some_and(|it| it.step.halts_shards());
    if shards.is_empty() || is_resharding {
        return None;
    }
    let mut open = status.members.iter().filter(|it| !it.cordoned && !it.locked_out).peekable();
    let remedy = if status.members.is_empty() {
        "Start a member"
    } else if status.members.iter().all(|it| it.locked_out) {
        "Start a member of a newer version"
    } else if open.peek().is_none() {
        "Run `nsqshard uncordon ID`"
    } else if !open.any(|it| it.consumes) {
        "Start or fix the handler, which is ready on no member"
    } else {
        "Add or uncordon a follower whose handler is ready, or set leader_consumes to auto"
    };
    Some(Finding::fault(Code::NoOwner, format!("no member owns {}", named_shards(&shards)), remedy))
}

fn layout(config: &Config, status: &Status) -> Option<Finding> {
    let (how, remedy) = match (status.layout.as_ref()?, Layout::of_file(config)) {
        (_, None) => {
            ("it has a stream, and the file has none".to_owned(), "Use the cluster's file")
        }
        (stored, Some(file)) if config.etcd.is_none() => (
            stored.disagreement(&file)?,
            "Correct the file, or run `nsqshard drain` and restart the member to apply it",
        ),
        (stored, Some(file)) => (
            stored.disagreement(&file)?,
            "Correct the file, or run `nsqshard reshard N` to apply a count, and the file's key \
             and homes",
        ),
    };
    let problem = format!("the file disagrees with the layout in use, where {how}");
    Some(Finding::warning(Code::LayoutDiffers, problem, remedy))
}

fn cut_off(status: &Status, member: &MemberStatus) -> Option<Finding> {
    let (id, nsqds) = (&member.id, listed(member.cut_off_from.iter().cloned(), ", ")?);
    let mut owned = status.shards.iter().filter(|it| it.owner.as_ref() == Some(id));
    let holds_work_up = status.leader.as_ref() == Some(id)
        || owned.any(|it| member.cut_off_from.contains(&it.home));
    let finding = Finding::fault(
        Code::MemberCutOff,
        format!("{id} cannot reach the nsqd at {nsqds}, though another member can"),
        format!("Check the network from {id} to both ports, and its nsq.tls and nsq.auth_secret"),
    );
    Some(finding.only_warning_if(!holds_work_up))
}

fn member_role(config: &Config, status: &Status, member: &MemberStatus) -> Option<Finding> {
    let id = &member.id;
    if member.cordoned {
        let remedy = format!("Run `nsqshard uncordon {id}`, or stop it");
        return Some(Finding::warning(Code::IdleMember, format!("{id} is cordoned"), remedy));
    }
    if member.leaving || status.shard_count == 0 || has_outside_consumers(config, Some(status)) {
        return None;
    }
    if !member.consumes {
        let problem = format!("the handler of {id} is not ready");
        let remedy = format!("Start or fix it. /readyz on {} gives the reason", member.admin);
        let finding = Finding::fault(Code::HandlerNotReady, problem, remedy);
        return Some(finding.only_warning_if(member.shards.is_empty()));
    }
    let is_spare = member.shards.is_empty()
        && status.leader.as_ref() != Some(id)
        && member.cut_off_from.is_empty()
        && status.unowned_shards.is_empty();
    is_spare.then(|| {
        Finding::warning(
            Code::IdleMember,
            format!("{id} neither leads nor consumes, as every shard has an owner"),
            "Keep it as a spare, stop it, or add shards with `nsqshard reshard N`",
        )
    })
}

fn handler_down(outage: &Outage) -> Finding {
    let (is_certain, outage) = (outage.is_certain(), outage.problem());
    let remedy = match is_certain {
        true => {
            "Fix the handler, or what it depends on. The messages wait in order, so skip none of them"
        }
        false => "Check the handler, and what it depends on, before you skip any message",
    };
    let problem = format!("on {}, {}", outage.reporters(), outage.text);
    Finding::fault(Code::HandlerDown, problem, remedy).only_warning_if(!is_certain)
}

fn stuck(config: &Config, it: &StuckKey) -> Finding {
    let patience =
        if it.error.is_some() { FAILING_SECONDS } else { config.handler.timeout.as_secs() };
    let (what, remedy) = match it.state {
        Some(KeyState::Exhausted) => (
            "stuck",
            "Fix the handler and run `nsqshard keys retry KEY`, or give its messages up with `nsqshard keys drop KEY`",
        ),
        Some(KeyState::Postponed) => {
            ("postponed", "Wait, or try it now with `nsqshard keys retry KEY`")
        }
        _ if it.is_stuck() && it.keys >= Failing::MANY_KEYS => (
            "stuck",
            "Fix the handler, and the keys go on at their next retry. `nsqshard keys list` has them all",
        ),
        _ if it.is_stuck() => {
            ("stuck", "Fix the handler, or dead-letter that message with `nsqshard skip KEY`")
        }
        _ => (
            "parked",
            "Watch its count in `nsqshard keys list`. If that grows, its producer is faster than the handler",
        ),
    };
    Finding::fault(
        Code::StuckKey,
        format!("{} of shard {} is {what} {}", it.name(), it.shard, it.detail()),
        remedy,
    )
    .only_warning_if(it.seconds < patience || !it.is_stuck())
}

fn mostly_keyless(member: &MemberStatus) -> impl Iterator<Item = Finding> {
    let notices = member.notices.iter().filter(|(kind, _)| *kind == NoticeKind::MostlyKeyless);
    let remedy = "Try a message with `nsqshard locate --body FILE`, and correct the rule in the file. \
                  Then run `nsqshard reshard N` and `nsqshard dead-letters redrive`";
    notices.map(move |(_, problem)| Finding::fault(Code::MostlyKeyless, problem, remedy))
}

fn split_key(member: &MemberStatus) -> Option<Finding> {
    let (_, problem) = member.notices.iter().find(|(kind, _)| *kind == NoticeKind::SplitKey)?;
    let remedy =
        "Set it in the file, and restart the members. Or publish each key to one topic on one nsqd";
    Some(Finding::warning(Code::SplitKey, problem, remedy))
}

/// One finding for all that the same members report.
fn notices(status: &Status) -> Vec<Finding> {
    let mut by_reporters = BTreeMap::<_, Vec<_>>::new();
    let members = || status.members.iter().filter(|it| !it.locked_out);
    let has_own_finding = |it: &Problem| match it.kind {
        NoticeKind::SplitKey | NoticeKind::Clocks | NoticeKind::MostlyKeyless => true,
        NoticeKind::StuckKey { shard } => {
            members().flat_map(|it| &it.activity.stuck_keys).any(|it| it.shard == shard)
        }
        _ => false,
    };
    for problem in status.grouped_notices() {
        if members().any(|it| problem.members.contains(&it.id)) && !has_own_finding(&problem) {
            by_reporters.entry(problem.members.clone()).or_default().push(problem);
        }
    }
    by_reporters.into_values().filter_map(|problems| reported(&problems)).collect()
}

fn reported(problems: &[Problem]) -> Option<Finding> {
    let (first, texts) =
        (problems.first()?, listed(problems.iter().map(|it| it.text.clone()), " | ")?);
    let verb = if first.members.len() == 1 { "reports" } else { "report" };
    let problem = format!("{} {verb}: {texts}", first.reporters());
    Some(match problems.iter().any(|it| it.kind == NoticeKind::Publishing) {
        true => Finding::fault(
            Code::MemberNotice,
            problem,
            "See that this nsqd is up, has room on its disk, and lets nsq.auth_secret publish",
        ),
        false => Finding::warning(
            Code::MemberNotice,
            problem,
            "Deal with the other findings first. If it stays, read that member's log",
        ),
    })
}

fn redacted(status: &Status) -> Option<Finding> {
    let problem = "the member withholds its stuck keys and notices, so they were not checked";
    let remedy = "Set admin.token, to the same value for the member and this command";
    status.redacted.then(|| Finding::warning(Code::Redacted, problem, remedy))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::status::doctor::finding::Severity;
    use crate::testing::config;

    #[test]
    fn a_call_with_no_answer_is_a_fault_once_it_has_outlasted_the_timeout() {
        let severity = |seconds| {
            let key = StuckKey {
                shard: Shard(0),
                key: "k".to_owned(),
                cut: false,
                message: None,
                seconds,
                error: None,
                keys: 1,
                parked: 0,
                done_in_packs: 0,
                state: None,
            };
            stuck(&config(1), &key).severity
        };
        assert_eq!([59, 60].map(severity), [Severity::Warning, Severity::Fault]);
    }
}
