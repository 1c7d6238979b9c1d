//! What the order by time needs of one source, and what it means for the source.

use tokio::time::Instant;

use super::{Action, Home, SourceMachine};

/// As of the actions that have been taken from the machine.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Progress {
    pub homes: Vec<HomeProgress>,
    /// Whether it has messages in hand, and so may have no room for more.
    pub is_occupied: bool,
    /// Whether its nsqd fails to give up what is parked there.
    pub is_failing: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct HomeProgress {
    pub supply: Supply,
    /// The timestamp of a message that no unpublished one for this home precedes. Only unconfirmed
    /// ones count, so that a clock which steps back does not leave it in the future.
    pub reached: i64,
}

/// Where the next messages for a home come from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Supply {
    /// The parked shelves have not been listed yet, or some that were delivered are not routed yet.
    Unknown,
    Parked,
    /// All that the subscription has delivered is published.
    Subscription,
}

impl SourceMachine {
    pub fn progress(&self) -> Progress {
        let supply = |home: &Home| match self.parking.is_listed() && self.early.is_empty() {
            false => Supply::Unknown,
            true if self.parking.is_parked(&home.lane) => Supply::Parked,
            true => Supply::Subscription,
        };
        let own = |home| HomeProgress { supply: supply(home), reached: home.unconfirmed.latest() };
        let mut homes = Vec::from_iter(self.homes.iter().map(own));
        let is_live = |it: &HomeProgress| it.supply == Supply::Subscription;
        let live = homes.iter().filter(|it| is_live(it)).map(|it| it.reached);
        let reached = live.fold(i64::MIN, i64::max);
        homes.iter_mut().filter(|it| is_live(it)).for_each(|it| it.reached = reached);
        Progress {
            is_occupied: self.has_unrouted()
                || homes.iter().any(|it| it.supply == Supply::Parked)
                || self.homes.iter().any(|home| home.unconfirmed.len() > 0),
            is_failing: self.parking.is_failing(),
            homes,
        }
    }

    pub(super) fn set_waiting(&mut self, counts: Vec<usize>, now: Instant) {
        if self.given_back.is_none() {
            let homes = self.homes.iter_mut().zip(counts);
            homes.for_each(|(home, count)| home.unconfirmed.set_waiting(count, now));
        }
    }

    pub(super) fn withhold(&mut self, counts: Vec<usize>, now: Instant) {
        self.set_waiting(counts, now);
        self.given_back.get_or_insert(0);
    }

    /// Those of a parked home go onto its shelves instead.
    pub(super) fn give_back(&mut self) {
        let Some(given_back) = &mut self.given_back else { return };
        let unparked = self.homes.iter().filter(|home| !home.is_parked);
        let count = unparked.map(|home| home.unconfirmed.waiting()).sum();
        if std::mem::replace(given_back, count) != count {
            self.actions.push(Action::GiveBack(count));
        }
    }
}
