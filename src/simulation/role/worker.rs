//! Drives the real [`ShardMachine`].

use super::input::{Input, shelved_by};
use super::{RoleStart, Signal, key_rule, shard_place};
use crate::config::Config;
use crate::key::Shard;
use crate::nsq::subscription::machine::Event as SubscriptionEvent;
use crate::nsq::{Flow, Packs};
use crate::records::Grant;
use crate::simulation::clock::Time;
use crate::simulation::scenario::Scenario;
use crate::simulation::world::Environment;
use crate::stream::worker::dispatcher::{KeyHead, Turn};
use crate::stream::worker::machine::{Action, Event, ShardMachine, Steering};

pub struct Worker {
    machine: ShardMachine,
    member: usize,
    grant: Grant,
    concurrency: usize,
    /// With when each ends.
    calls: Vec<(Time, KeyHead)>,
}

impl Worker {
    pub fn new(
        start: &RoleStart<'_>,
        shard: Shard,
        scenario: &Scenario,
        config: &Config,
        env: &Environment,
    ) -> (Self, Input) {
        let packs = if scenario.is_packed { Packs::Expected } else { Packs::Possible };
        let (input, parking) =
            Input::new(start, shard_place(shard, scenario), (Flow::Handling, packs), env);
        let machine = ShardMachine::new(
            shard,
            scenario.shards.try_into().unwrap(),
            (key_rule(), packs),
            &config.handler,
            Steering::default(),
            parking,
            env.clock.instant(),
        );
        let (grant, concurrency) = (Grant { shard, epoch: start.epoch }, scenario.concurrency);
        (Self { machine, member: start.member, grant, concurrency, calls: Vec::new() }, input)
    }

    pub fn poll(
        &mut self,
        signals: Vec<Signal>,
        lease_holds: bool,
        input: &mut Input,
        env: &mut Environment,
    ) -> Time {
        let (machine, now) = (&mut self.machine, env.clock.instant());
        if !lease_holds {
            machine.handle(Event::LeaseLost, now);
            self.calls.clear();
        }
        for signal in signals {
            let event = match signal {
                Signal::Drain(timeout) => Event::Drain { deadline: now + timeout },
                Signal::Paused(is_paused) => {
                    Event::Steered(Steering { is_paused, is_resharding: false })
                }
            };
            machine.handle(event, now);
        }
        input
            .confirmed_letters(env)
            .for_each(|it| machine.handle(Event::LettersConfirmed(it), now));
        machine.handle(Event::Window(input.subscriber.window(env)), now);
        if !input.subscriber.delivered.is_empty() {
            machine.handle(Event::Delivered(std::mem::take(&mut input.subscriber.delivered)), now);
        }
        if input.subscriber.final_mark.is_some() {
            machine.handle(Event::Drained, now);
        }
        input.shelf_events(env).into_iter().for_each(|it| machine.handle(Event::Shelf(it), now));
        let time = env.clock.now;
        for (_, head) in self.calls.extract_if(.., |(ends_at, _)| *ends_at <= time) {
            let answer = env.handler.end(self.grant, &head.message, time, &mut env.rng);
            machine.handle(Event::Answered(head, answer), now);
        }
        let wake_at = env.clock.time_of(machine.advance(now));
        self.machine.take_actions().into_iter().for_each(|it| self.perform(it, input, env));
        while self.calls.len() < self.concurrency
            && let Some(head) =
                [Turn::Retry, Turn::First].into_iter().find_map(|it| self.machine.start_call(it))
        {
            let ends_at =
                env.handler.start(self.member, self.grant, &head.message, time, &mut env.rng);
            self.calls.push((ends_at, head));
        }
        self.calls.iter().map(|(ends_at, _)| *ends_at).fold(wake_at, Time::min)
    }

    fn perform(&mut self, action: Action, input: &mut Input, env: &mut Environment) {
        match action {
            Action::DeadLetter(letters) => input.dead_letter(letters),
            Action::Finish(ids) => input.subscriber.tell(SubscriptionEvent::Finish(ids), env),
            Action::ShowWaiting(_) | Action::CountKeyless(_) | Action::Peeked(..) => {}
            Action::CountMisplaced(_) => panic!("a message was routed to the wrong shard"),
            Action::Parking(action) => {
                env.totals.parked_for_keys += shelved_by(&action);
                input.park(action, env);
            }
            Action::DrainSubscription => input.subscriber.tell(SubscriptionEvent::Drain, env),
            Action::ReportDrainTimeout => env.totals.drain_timeouts += 1,
            Action::CloseSubscription => {
                self.calls.clear();
                input.close(env);
            }
        }
    }
}
