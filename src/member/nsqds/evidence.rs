//! What one member's tries have shown of one nsqd, and what it may report from that.

use std::time::Duration;

use tokio::time::Instant;

/// How long after a failure the tries may go on before the nsqd counts as unreachable.
const PATIENCE: Duration = Duration::from_secs(1);
/// An nsqd that is back for everyone has answered every member by then, so it proves nothing.
const PROOF: Duration = Duration::from_secs(4);
/// The leader's proof comes last, so that it does not take shards which a follower is about to.
const LEADERS_PROOF: Duration = Duration::from_secs(5);

const INTERVAL: Duration = Duration::from_secs(2);
/// No longer than [`PATIENCE`]. If the nsqd then freezes, each proof is withdrawn before a further
/// member reports it unreachable.
const INTERVAL_AFTER_PROOF: Duration = PATIENCE;
const INTERVAL_BEFORE_PROOF: Duration = Duration::from_millis(250);

#[derive(Default)]
pub struct Evidence {
    contact: Contact,
    /// Since when some member has been seen to report it unreachable.
    disputed_since: Option<Instant>,
    /// As nsqd last gave it, in Unix seconds.
    start_time: Option<i64>,
    /// The new start time after a restart, until it is taken.
    pub restarted_at: Option<i64>,
}

#[derive(Default)]
enum Contact {
    #[default]
    Untried,
    Answering {
        since: Instant,
        latest: Instant,
    },
    Failing {
        since: Instant,
        cause: String,
    },
}

impl Evidence {
    /// Both of its ports have answered. Returns whether that may change the member's report.
    pub fn answered(&mut self, start_time: i64, now: Instant) -> bool {
        let since = if let Contact::Answering { since, .. } = self.contact { since } else { now };
        self.contact = Contact::Answering { since, latest: now };
        if self.start_time.replace(start_time).is_some_and(|known| known != start_time) {
            self.restarted_at = Some(start_time);
        }
        since == now || self.disputed_since.is_some()
    }

    pub fn failed(&mut self, cause: String, now: Instant) {
        if !matches!(self.contact, Contact::Failing { .. }) {
            self.contact = Contact::Failing { since: now, cause };
        }
    }

    pub fn set_disputed(&mut self, is_disputed: bool, now: Instant) {
        self.disputed_since = is_disputed.then(|| self.disputed_since.unwrap_or(now));
    }

    /// From when it counts as unreachable unless it answers, and why.
    pub fn unreachable_from(&self) -> Option<(Instant, &str)> {
        let Contact::Failing { since, cause } = &self.contact else { return None };
        Some((*since + PATIENCE, cause))
    }

    pub fn is_proved(&self, leads: bool) -> bool {
        let (Contact::Answering { since, latest }, Some(disputed)) =
            (&self.contact, self.disputed_since)
        else {
            return false;
        };
        *latest >= disputed.max(*since) + if leads { LEADERS_PROOF } else { PROOF }
    }

    pub fn has_ever_answered(&self) -> bool {
        self.start_time.is_some()
    }

    /// The pause after a try that was answered.
    pub fn interval(&self) -> Duration {
        match self.disputed_since {
            None => INTERVAL,
            Some(_) if self.is_proved(true) => INTERVAL_AFTER_PROOF,
            Some(_) => INTERVAL_BEFORE_PROOF,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each letter is a second in which the nsqd answers (`a`), fails (`f`) or is silent (`.`).
    /// Another member disputes it from the second `from`. Returns `P` for each second that ends
    /// with proof, and `U` for unreachable.
    fn verdicts(tries: &str, from: usize) -> String {
        let (mut evidence, mut now) = (Evidence::default(), Instant::now());
        let step = |(second, outcome)| {
            now += Duration::from_secs(1);
            evidence.set_disputed(second >= from, now);
            match outcome {
                'a' => _ = evidence.answered(1, now),
                'f' => evidence.failed(String::new(), now),
                _ => {}
            }
            match evidence.unreachable_from() {
                Some((at, _)) if at <= now => 'U',
                _ if evidence.is_proved(false) => 'P',
                _ => '-',
            }
        };
        tries.chars().enumerate().map(step).collect()
    }

    #[test]
    fn one_failure_is_not_reported_unless_the_next_try_hangs() {
        assert_eq!(verdicts("afaffaf.a", 99), "----U--U-");
    }

    #[test]
    fn proof_takes_unbroken_answers_that_come_after_the_dispute() {
        assert_eq!(verdicts("aaaaaaaaaaa", 5), "---------PP");
        assert_eq!(verdicts("aaaaaa.....", 5), "-----------");
        assert_eq!(verdicts("aaaaafaaaaa", 0), "----P-----P");
    }

    #[test]
    fn only_a_changed_start_time_is_a_restart() {
        let mut evidence = Evidence::default();
        let seen = [7, 7, 9, 9].map(|start_time| {
            evidence.failed(String::new(), Instant::now());
            evidence.answered(start_time, Instant::now());
            evidence.restarted_at.take()
        });
        assert_eq!(seen, [None, None, Some(9), None]);
    }
}
