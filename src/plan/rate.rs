//! Shares `handler.rate` among the members, by what each has use for.
//!
//! Each member edits its own share in one record. It slows down before it writes a smaller share,
//! and speeds up only once it has read a larger one, so together they never exceed the rate.

use std::sync::Arc;
use std::time::Duration;

use super::*;

/// This part of the rate is spread evenly, so that a quiet member's next message need not wait.
const RESERVED_PART: u32 = 20;
/// A member that has enough asks for this many times what it uses.
const HEADROOM: f64 = 1.5;

/// What a member's calls have made of its share since the last reading.
#[derive(Clone, Copy)]
pub struct RateUse {
    pub messages: usize,
    /// Whether the share is what holds the calls back.
    pub is_short: bool,
}

/// One member's side of the record.
#[derive(Default)]
pub struct RateClaim {
    /// As a part of the rate, smoothed.
    used: f64,
    is_short: bool,
    /// A write that may yet succeed: the record that it replaces, and the new one.
    proposal: Option<(Arc<RateShares>, Arc<RateShares>)>,
}

impl RateClaim {
    pub fn observe(&mut self, reading: RateUse, period: Duration, rate: f64) {
        self.used = (self.used + reading.messages as f64 / period.as_secs_f64() / rate) / 2.0;
        self.is_short = reading.is_short;
    }

    /// The part of the rate that `me` may use now. Ask again after [`Self::change`], before its write.
    pub fn allowed(&mut self, state: &State, me: &Incarnation) -> f64 {
        self.proposal.take_if(|(replaced, _)| *replaced != state.rate);
        let holds = |shares: &RateShares| shares.of(me).map_or(0, |it| it.holds);
        let proposed = self.proposal.as_ref().map_or(WHOLE_RATE, |(_, next)| holds(next));
        f64::from(holds(&state.rate).min(proposed)) / f64::from(WHOLE_RATE)
    }

    /// A member that `takes_part` has a rate and owns shards.
    pub fn change(&mut self, state: &State, facts: &Facts<'_>, takes_part: bool) -> Option<Change> {
        self.proposal.take_if(|(replaced, _)| *replaced != state.rate);
        if self.proposal.is_none() {
            let mut shares = state.rate.shares.clone();
            shares.retain(|it| match it.holder == *facts.me {
                true => takes_part,
                false => {
                    state.is_present(&it.holder) || !(facts.has_stopped)(&it.holder, Duration::ZERO)
                }
            });
            if takes_part {
                self.adjust(&mut shares, facts.me);
            }
            let is_news = shares != state.rate.shares;
            self.proposal =
                is_news.then(|| (Arc::clone(&state.rate), RateShares { shares }.into()));
        }
        let (_, next) = self.proposal.as_ref()?;
        let edit = Edit::Rate((!next.shares.is_empty()).then(|| Arc::clone(next)));
        Some(Change { guards: vec![Guard::Present(facts.me.clone())], edits: vec![edit] })
    }

    /// Small differences are left, so that etcd is written only when the traffic shifts.
    fn adjust(&self, shares: &mut Vec<RateShare>, me: &Incarnation) {
        let own = shares.iter().position(|it| it.holder == *me).unwrap_or_else(|| {
            shares.push(RateShare { holder: me.clone(), wants: 0, holds: 0 });
            shares.len() - 1
        });
        let is_short = |it: &RateShare| it.wants == WHOLE_RATE;
        let least = WHOLE_RATE / RESERVED_PART / shares.len() as u32;
        let wants = match self.is_short {
            true => WHOLE_RATE,
            false => ((self.used * HEADROOM * f64::from(WHOLE_RATE)) as u32).min(WHOLE_RATE - 1),
        };
        let is_contested = shares.iter().any(is_short);
        if self.is_short != is_short(&shares[own])
            || (is_contested && differ(wants.max(least), shares[own].wants.max(least), 4))
        {
            shares[own].wants = wants;
        }
        let free = WHOLE_RATE.saturating_sub(shares.iter().map(|it| it.holds).sum());
        let holds = fair_share(shares, own, least).min(shares[own].holds + free);
        let precision = match shares.iter().any(is_short) {
            _ if shares.iter().any(|it| it.holds < least) => u32::MAX,
            true => 50,
            false => 4,
        };
        if differ(holds, shares[own].holds, precision) {
            shares[own].holds = holds;
        }
    }
}

/// Whether `a` and `b` differ by more than `1 / part` of the larger.
fn differ(a: u32, b: u32, part: u32) -> bool {
    a.abs_diff(b) > a.max(b) / part
}

/// The max-min fair share of `own`: members that want little get all of it, and the others split
/// the rest equally. If all have what they want, the surplus is split equally too.
fn fair_share(shares: &[RateShare], own: usize, least: u32) -> u32 {
    let mut wants = Vec::from_iter(shares.iter().map(|it| it.wants.max(least)));
    wants.sort_unstable();
    let (mut left, count) = (WHOLE_RATE, shares.len() as u32);
    let own_wants = shares[own].wants.max(least);
    for (served, wanted) in (0..).zip(wants) {
        let equal_part = left / (count - served);
        if wanted > equal_part {
            return own_wants.min(equal_part);
        }
        left -= wanted;
    }
    own_wants + left / count
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::testing::{config, facts, incarnation, led_by_a, seeded};

    const IDS: [&str; 3] = ["a", "b", "c"];

    fn me(state: &State, member: usize) -> Incarnation {
        state.members[IDS[member]].incarnation.clone()
    }

    /// `None` for one that is short.
    fn claim(uses: Option<f64>) -> RateClaim {
        RateClaim { used: uses.unwrap_or(0.0), is_short: uses.is_none(), proposal: None }
    }

    /// Lets them write until none has more to say. Returns their shares in percent.
    fn settle(state: &mut State, uses: [Option<f64>; 3]) -> [u32; 3] {
        let (mut claims, config) = (uses.map(claim), config(1));
        for writes in 0.. {
            assert!(writes < 30, "it does not settle");
            let mut changes = (0..3)
                .filter_map(|n| claims[n].change(state, &facts(&me(state, n), &config), true));
            let Some(change) = changes.next() else { break };
            change.edits.into_iter().for_each(|edit| _ = state.apply(edit));
        }
        [0, 1, 2].map(|n| (100.0 * claims[n].allowed(state, &me(state, n))).round() as u32)
    }

    #[test]
    fn the_rate_follows_the_traffic() {
        let mut state = led_by_a(&IDS);
        assert_eq!(settle(&mut state, [None; 3]), [33; 3]);
        assert_eq!(settle(&mut state, [Some(0.0), None, Some(0.0)]), [2, 97, 2]);
        assert_eq!(settle(&mut state, [None, Some(0.2), None]), [35, 30, 35]);
    }

    #[test]
    fn the_share_of_an_absent_member_is_free_only_once_it_has_provably_stopped() {
        let (mut state, config) = (led_by_a(&IDS), config(1));
        let gone = RateShare { holder: incarnation("x", 9), wants: 0, holds: WHOLE_RATE };
        state.rate = RateShares { shares: vec![gone] }.into();
        for (has_stopped, holds) in [(false, 0), (true, WHOLE_RATE)] {
            let me = me(&state, 0);
            let facts = Facts { has_stopped: &|_, _| has_stopped, ..facts(&me, &config) };
            let change = claim(None).change(&state, &facts, true).unwrap();
            let [Edit::Rate(Some(shares))] = &change.edits[..] else { panic!() };
            assert_eq!(shares.of(&me).unwrap().holds, holds);
        }
    }

    proptest! {
        #![proptest_config(seeded())]

        /// Views lag, and writes arrive late or never.
        #[test]
        fn together_they_never_have_more_than_the_rate(
            steps in prop::collection::vec((0..3usize, 0..4u8, prop::option::of(0.0..0.6), prop::bool::weighted(0.9)), 0..200),
        ) {
            let (mut stored, mut revision, config) = (led_by_a(&IDS), 0, config(1));
            let mut views = [(); 3].map(|()| (stored.clone(), 0));
            let (mut claims, mut writes) = ([None; 3].map(claim), Vec::new());
            for (n, step, uses, takes_part) in steps {
                let (view, seen) = &views[n];
                match step {
                    0 => views[n] = (stored.clone(), revision),
                    1 | 2 => {
                        claims[n] = RateClaim { proposal: claims[n].proposal.take(), ..claim(uses) };
                        let change = claims[n].change(view, &facts(&me(view, n), &config), takes_part);
                        writes.extend(change.map(|it| (it, *seen)));
                    }
                    _ if writes.is_empty() => {}
                    _ => {
                        let (change, seen) = writes.remove(n % writes.len());
                        if seen == revision {
                            change.edits.into_iter().for_each(|edit| _ = stored.apply(edit));
                            revision += 1;
                        }
                    }
                }
                let allowed = (0..3).map(|n| claims[n].allowed(&views[n].0, &me(&stored, n)));
                prop_assert!(allowed.sum::<f64>() <= 1.0 + 1e-9);
            }
        }
    }
}
