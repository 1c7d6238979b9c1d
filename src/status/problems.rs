//! Groups the notices of a status by their cause, so that one fault reads as one.

use std::collections::BTreeSet;

use serde::Serialize;

use super::Status;
use crate::key::Shard;
use crate::plan::{abridged, named_shards};
use crate::telemetry::NoticeKind;

const MEMBERS_NAMED: usize = 4;

#[derive(Serialize)]
pub struct JudgedStatus {
    #[serde(flatten)]
    status: Status,
    problems: Vec<Problem>,
    handler_down: bool,
}

#[derive(Debug, Serialize)]
pub struct Problem {
    #[serde(flatten)]
    pub kind: NoticeKind,
    pub text: String,
    /// Those that report it.
    pub members: BTreeSet<String>,
    pub shards: BTreeSet<Shard>,
    /// The address of the nsqd that it is about, if that is down or out of some member's reach.
    #[serde(skip)]
    pub nsqd: Option<String>,
}

impl Status {
    pub fn judged(self) -> JudgedStatus {
        let handler_down = self.outage().is_some_and(|it| it.is_everywhere && it.is_certain());
        let problems = if self.redacted { Vec::new() } else { self.problems() };
        JudgedStatus { problems, handler_down, status: self }
    }

    /// The cluster's own notices first, and any outage of the handler last.
    pub fn problems(&self) -> Vec<Problem> {
        let mut problems = self.grouped_notices();
        problems.extend(self.outage().map(|it| it.problem()));
        problems
    }

    /// Without those of keys that an outage of the handler holds up.
    pub(super) fn grouped_notices(&self) -> Vec<Problem> {
        let (outage, silent) = (self.outage(), self.silent_nsqds());
        let own = self.notices.iter().map(|(kind, text)| self.problem_of(kind, text, &silent));
        let mut problems = Vec::new();
        own.for_each(|problem| self.merge(problem, &mut problems));
        for member in &self.members {
            let is_down = outage.as_ref().is_some_and(|it| it.explains(member));
            let is_effect = |kind| is_down && matches!(kind, NoticeKind::StuckKey { .. });
            for (kind, text) in member.notices.iter().filter(|&(kind, _)| !is_effect(kind)) {
                let members = [member.id.clone()].into();
                let problem = Problem { members, ..self.problem_of(kind, text, &silent) };
                self.merge(problem, &mut problems);
            }
        }
        problems.iter_mut().for_each(|problem| self.name_shards(problem));
        problems
    }

    fn problem_of(&self, kind: NoticeKind, text: &str, silent: &BTreeSet<&str>) -> Problem {
        let (shard, text) = split_shard(kind, text);
        let is_cause = |nsqd: &&str| is_effect_of(nsqd, self.http_addresses.get(*nsqd), kind, text);
        Problem {
            kind,
            text: text.to_owned(),
            members: BTreeSet::new(),
            shards: shard.into_iter().collect(),
            nsqd: silent.iter().copied().find(is_cause).map(str::to_owned),
        }
    }

    fn merge(&self, new: Problem, problems: &mut Vec<Problem>) {
        let Some(known) = problems.iter_mut().find(|it| it.has_same_cause(&new)) else {
            return problems.push(new);
        };
        // Of what members say about one nsqd, a failure to publish matters most.
        if new.kind == NoticeKind::Publishing && !self.notices.texts.contains(&known.text) {
            (known.kind, known.text) = (new.kind, new.text);
        }
        known.members.extend(new.members);
        known.shards.extend(new.shards);
    }

    /// A home that is down holds up all its shards, whichever of them the notices name.
    fn name_shards(&self, problem: &mut Problem) {
        let down = self.homes.iter().find(|it| !it.up && Some(&it.home) == problem.nsqd.as_ref());
        let on_it = self.shards.iter().filter(|it| down.is_some_and(|down| down.home == it.home));
        problem.shards.extend(on_it.map(|it| it.shard));
        if !problem.shards.is_empty() {
            let shards = named_shards(&Vec::from_iter(problem.shards.iter().copied()));
            problem.text = format!("{shards}: {}", problem.text);
        }
    }

    fn silent_nsqds(&self) -> BTreeSet<&str> {
        let homes = self.homes.iter().filter(|it| !it.up).map(|it| &it.home);
        let sources = self.sources.iter().filter(|it| it.backlog.is_none()).map(|it| &it.nsqd);
        let of_members = self.members.iter().flat_map(|it| &it.unreachable);
        homes.chain(sources).chain(of_members).map(String::as_str).collect()
    }
}

impl Problem {
    /// As in `a, b`. Empty if no member reports it.
    pub fn reporters(&self) -> String {
        abridged(self.members.iter().cloned().collect(), MEMBERS_NAMED, ", ")
    }

    fn has_same_cause(&self, other: &Self) -> bool {
        self.nsqd == other.nsqd
            && (self.nsqd.is_some() || (self.kind, &self.text) == (other.kind, &other.text))
    }
}

/// Takes the shard off a notice that starts with one, so that the same trouble on many reads alike.
fn split_shard(kind: NoticeKind, text: &str) -> (Option<Shard>, &str) {
    let split = || {
        let (number, rest) = text.strip_prefix("shard ")?.split_once(": ")?;
        Some((Some(number.parse().ok()?), rest))
    };
    // Each shard's loss is a loss of its own, even if the counts are equal.
    split().filter(|_| kind != NoticeKind::Loss).unwrap_or((None, text))
}

/// Goes by the address in the text, since members of every version put it there. What a notice adds
/// to the outage, such as a loss or a count of parked messages, is not a mere effect.
fn is_effect_of(tcp: &str, http: Option<&String>, kind: NoticeKind, text: &str) -> bool {
    use NoticeKind::*;
    let names_it = || text.split(' ').any(|word| word.trim_end_matches([':', ',', ';']) == tcp);
    let is_failed_request = || http.is_some_and(|it| text.contains(&format!("://{it}/")));
    match kind {
        Nsqd | Publishing | Order | DeadLetter | Other => names_it() || is_failed_request(),
        Parking => is_failed_request(),
        _ => false,
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    /// With the shards 0 and 2 on `n:415`, which is down, and 1 and 3 on `n:4150`.
    fn status(notices: &[&str], members: [Value; 2]) -> Status {
        let home = |shard| if shard % 2 == 0 { "n:415" } else { "n:4150" };
        let shards = [0, 1, 2, 3]
            .map(|n| json!({"shard": n, "topic": "", "home": home(n), "paused": false}));
        let member = |(id, fields): (&str, Value)| {
            let mut member = json!({
                "id": id, "shards": [], "consumes": true, "leaving": false, "cordoned": false, "unfit": false,
                "admin": "", "notices": [],
            });
            member.as_object_mut().unwrap().extend(fields.as_object().unwrap().clone());
            serde_json::from_value(member).unwrap()
        };
        let mut status = Status {
            shards: serde_json::from_value(json!(shards)).unwrap(),
            homes: serde_json::from_value(json!([{"home": "n:415", "up": false}])).unwrap(),
            members: ["a", "b"].into_iter().zip(members).map(member).collect(),
            http_addresses: [("n:415".to_owned(), "n:416".to_owned())].into(),
            ..Status::default()
        };
        notices.iter().for_each(|&text| status.notices.push(NoticeKind::Nsqd, text.to_owned()));
        status
    }

    fn lines(status: &Status) -> Vec<String> {
        status.problems().iter().map(|it| format!("[{}] {}", it.reporters(), it.text)).collect()
    }

    #[test]
    fn one_dead_nsqd_is_one_problem_and_hides_no_other() {
        let a = [
            "publishing to nsqd n:415: refused",
            "shard 0: waiting for nsqd n:415: refused",
            "shard 1: slow n:4150",
        ];
        let b = ["shard 2: no valid answer from http://n:416/stats", "shard 3: slow n:4150"];
        let status =
            status(&["the home n:415 is down"], [json!({"notices": a}), json!({"notices": b})]);
        let (even, odd) = ([0, 2].map(Shard), [1, 3].map(Shard));
        let expected = [
            format!("[a, b] {}: the home n:415 is down", named_shards(&even)),
            format!("[a, b] {}: slow n:4150", named_shards(&odd)),
        ];
        assert_eq!(lines(&status), expected);
    }

    #[test]
    fn a_home_that_has_restarted_and_is_down_again_is_said_to_be_both() {
        let mut status = status(&[], [json!({}), json!({})]);
        status.notices.push(NoticeKind::Restart, "the home n:415 restarted".to_owned());
        status.notices.push(NoticeKind::Nsqd, "the home n:415 is down".to_owned());
        assert_eq!(
            lines(&status),
            ["[] the home n:415 restarted", "[] shards 0,2: the home n:415 is down"]
        );
    }

    #[test]
    fn the_handler_is_down_when_many_keys_fail_and_none_succeeds() {
        let failing = |keys, seconds| json!({"failing": {"keys": keys, "seconds": seconds}, "notices": ["shard 1: key \"k\" is stuck"]});
        let (idle, busy) = (|| json!({}), || json!({"handled_per_second": 1}));
        let verdict = |a, b| {
            let status = status(&[], [a, b]);
            let starts =
                lines(&status).into_iter().map(|it| it.split(':').next().unwrap().to_owned());
            (Vec::from_iter(starts).join(" "), status.judged().handler_down)
        };
        let stuck = ("[a] shard 1".to_owned(), false);
        assert_eq!(verdict(failing(2, 30), idle()), stuck);
        assert_eq!(verdict(failing(50, 4), idle()), stuck);
        assert_eq!(verdict(failing(9, 30), busy()), stuck);
        let suspected = ("[a] shard 1 [a] the handler may be down".to_owned(), false);
        assert_eq!(verdict(failing(3, 30), idle()), suspected);
        assert_eq!(verdict(failing(50, 14), idle()), suspected, "its calls may only be slow");
        assert_eq!(
            verdict(failing(9, 30), failing(1, 2)),
            ("[a, b] the handler is down".to_owned(), true)
        );
        assert_eq!(verdict(failing(10, 30), busy()), ("[a] the handler is down".to_owned(), false));
    }
}
