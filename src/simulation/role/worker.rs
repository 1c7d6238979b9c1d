//! Drives the real [`ShardMachine`].

use super::calls::Calls;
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
use crate::stream::worker::dispatcher::{Dispatcher, Grouping, Turn};
use crate::stream::worker::machine::{Action, Event, ShardMachine, Steering};

pub struct Worker {
    machine: ShardMachine,
    concurrency: usize,
    calls: Calls,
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
            Dispatcher::new(
                &config.handler,
                scenario.batch.is_some_and(|(_, takes_runs)| takes_runs),
            ),
            Steering::default(),
            parking,
            env.clock.instant(),
        );
        let (grant, grouping) = (Grant { shard, epoch: start.epoch }, machine.grouping());
        let calls = Calls::new(start.member, grant, matches!(grouping, Grouping::Batches(_)));
        (
            Self { machine, concurrency: scenario.concurrency * grouping.calls_of_a_key(), calls },
            input,
        )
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
            self.calls.cancel();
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
        self.calls.take_ended(env).into_iter().for_each(|it| machine.handle(it, now));
        *machine.results() = Default::default();
        let wake_at = env.clock.time_of(machine.advance(now));
        self.machine.take_actions().into_iter().for_each(|it| self.perform(it, input, env));
        let mut start = |turn| match self.machine.grouping() {
            Grouping::Batches(_) => self.machine.start_batch(turn, usize::MAX, now),
            _ => self.machine.start_call(turn, now).map(|it| vec![it]),
        };
        while self.calls.len() < self.concurrency
            && let Some(attempts) = [Turn::Retry, Turn::First].into_iter().find_map(&mut start)
        {
            self.calls.add(attempts);
        }
        // What is left lingers, and the machine says for how long when it is next asked.
        let is_left = self.calls.len() < self.concurrency && self.machine.has_call(Turn::First);
        let wake_at = if is_left { env.clock.now + 1 } else { wake_at };
        self.calls.work(env).map_or(wake_at, |it| it.min(wake_at))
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
                self.calls.cancel();
                input.close(env);
            }
        }
    }
}
