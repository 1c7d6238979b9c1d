//! The channel that a role reads, with its parked shelves and the dead-letter topic beside it.

use std::time::Duration;

use super::{DEAD_LETTER_TOPIC, RoleStart};
use crate::nsq::parking::{Parking, ParkingAction};
use crate::nsq::subscription::machine::Event as SubscriptionEvent;
use crate::nsq::subscription::shelves::{ShelfAction, ShelfEvent};
use crate::nsq::{Flow, Packs, Receipt};
use crate::records::{Mark, ShelfNames};
use crate::simulation::clock::{NEVER, Time};
use crate::simulation::nsqd::ConnectionId;
use crate::simulation::publisher::Publisher;
use crate::simulation::shelves::ShelfDriver;
use crate::simulation::subscriber::{ChannelAddress, Subscriber};
use crate::simulation::world::Environment;
use crate::stream::dead_letter::Letter;

pub struct Input {
    pub subscriber: Subscriber,
    parked_shelves: ShelfDriver,
    lease_holds: bool,
    dead_letters: Publisher<Letter>,
    /// Whether the role's machine has stopped, and so closed the subscription.
    is_closed: bool,
}

impl Input {
    pub fn new(
        start: &RoleStart<'_>,
        place: ChannelAddress,
        flow: (Flow, Packs),
        env: &Environment,
    ) -> (Self, Parking) {
        let &RoleStart { actor, inherited, budget, .. } = start;
        let (msg_timeout, now) = (Duration::from_nanos(env.msg_timeout), env.clock.instant());
        let parking = Parking::new(place.origin(), 1, budget, msg_timeout, now);
        let names = ShelfNames::of_parked(&place.topic, &place.channel);
        let input = Self {
            parked_shelves: ShelfDriver::new(actor, &place, names),
            dead_letters: Publisher::new(actor, place.nsqd),
            subscriber: Subscriber::new(actor, place, inherited, flow, budget, env),
            lease_holds: true,
            is_closed: false,
        };
        (input, parking)
    }

    /// Before the role's turn. This and the next return when it must next be woken.
    pub fn receive(&mut self, lease_holds: bool, env: &mut Environment) -> Time {
        self.lease_holds = lease_holds;
        self.subscriber.receive(lease_holds, env);
        self.subscriber.advance(env)
    }

    /// After the role's turn.
    pub fn flush(&mut self, env: &mut Environment) -> Time {
        let mut wake_at = if self.lease_holds { self.dead_letters.flush(env) } else { NEVER };
        let standing = self.subscriber.standing;
        if self.subscriber.needs_advance() {
            wake_at = wake_at.min(self.subscriber.advance(env));
        }
        let has_more =
            !self.subscriber.delivered.is_empty() || self.subscriber.standing != standing;
        if has_more { env.clock.now } else { wake_at }
    }

    pub fn final_mark(&self) -> Option<Mark> {
        self.subscriber.final_mark.filter(|_| self.is_closed)
    }

    pub fn connections(&self) -> impl Iterator<Item = ConnectionId> {
        let own = self.subscriber.connections().chain(self.dead_letters.connection());
        own.chain(self.parked_shelves.connections())
    }

    pub fn close(&mut self, env: &mut Environment) {
        self.is_closed = true;
        self.subscriber.close(env);
        self.parked_shelves.take_readers(env).iter().for_each(|socket| socket.hang_up(env));
    }

    pub fn shelf_events(&mut self, env: &mut Environment) -> Vec<ShelfEvent> {
        let is_heard = self.lease_holds && !self.is_closed;
        if is_heard { self.parked_shelves.receive(true, env) } else { Vec::new() }
    }

    pub fn park(&mut self, action: ParkingAction, env: &mut Environment) {
        match action {
            ParkingAction::Shelf(ShelfAction::Delete(_)) if !self.lease_holds => {}
            ParkingAction::Shelf(action) => self.parked_shelves.perform(action, env),
            ParkingAction::Finish(ids) => self.subscriber.tell(SubscriptionEvent::Finish(ids), env),
            ParkingAction::Obstacle(_) => {}
            ParkingAction::Fault(_) => env.totals.risks += usize::from(!env.has_nsqd_crashed),
        }
    }

    pub fn dead_letter(&mut self, letters: Vec<Letter>) {
        self.dead_letters.publish(&DEAD_LETTER_TOPIC.into(), letters, None);
    }

    pub fn confirmed_letters(
        &mut self,
        env: &mut Environment,
    ) -> impl Iterator<Item = Vec<Letter>> + use<> {
        let receipts = self.dead_letters.receipts(env).into_iter();
        receipts.map(|(Receipt::Confirmed(letters) | Receipt::TooLarge(letters))| letters)
    }
}

pub fn shelved_by(action: &ParkingAction) -> usize {
    if let ParkingAction::Finish(ids) = action { ids.len() } else { 0 }
}
