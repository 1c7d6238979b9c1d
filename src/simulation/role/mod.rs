//! One grant of the router or of a shard, with the channels that it reads.

mod calls;
mod input;
mod router;
mod worker;

use std::sync::Arc;
use std::time::Duration;

use self::input::Input;
use self::router::Router;
use self::worker::Worker;
use super::clock::{Actor, NEVER, Time, Timer};
use super::nsqd::ConnectionId;
use super::producer::key_of;
use super::scenario::Scenario;
use super::subscriber::ChannelAddress;
use super::world::Environment;
use crate::config::{Config, OnMissingKey};
use crate::key::{Keys, Shard};
use crate::nsq::Budget;
use crate::records::{Epoch, Mark, Role};
use crate::stream::key_rule::KeyRule;

pub const DEAD_LETTER_TOPIC: &str = "dead";
pub const SOURCE_CHANNEL: &str = "router";

pub fn shard_place(shard: Shard, scenario: &Scenario) -> ChannelAddress {
    let nsqd = scenario.homes[shard.index() % scenario.homes.len()];
    ChannelAddress { nsqd, topic: format!("shard.{shard}").into(), channel: "workers".into() }
}

fn key_rule() -> KeyRule {
    KeyRule::new(Keys::Function(Arc::new(key_of)), OnMissingKey::DeadLetter)
}

/// What a member tells one of its roles.
pub enum Signal {
    Drain(Duration),
    Paused(bool),
}

pub struct RunningRole {
    pub member: usize,
    pub role: Role,
    pub signals: Vec<Signal>,
    timer: Timer,
    inputs: Vec<Input>,
    driver: RoleDriver,
}

enum RoleDriver {
    Router(Box<Router>),
    Worker(Box<Worker>),
}

/// What a role is started with.
pub struct RoleStart<'a> {
    pub actor: Actor,
    pub member: usize,
    pub role: Role,
    pub epoch: Epoch,
    pub inherited: Mark,
    pub budget: &'a Budget,
}

impl RunningRole {
    pub fn new(
        start: RoleStart<'_>,
        scenario: &Scenario,
        config: &Config,
        env: &Environment,
    ) -> Self {
        let (driver, inputs) = if let Role::Shard(shard) = start.role {
            let (worker, input) = Worker::new(&start, shard, scenario, config, env);
            (RoleDriver::Worker(worker.into()), vec![input])
        } else {
            let (router, inputs) = Router::new(&start, scenario, env);
            (RoleDriver::Router(router.into()), inputs)
        };
        let RoleStart { actor, member, role, .. } = start;
        Self { member, role, signals: Vec::new(), timer: Timer::new(actor), inputs, driver }
    }

    /// Returns the mark for the next holder, once the role has ended.
    pub fn poll(&mut self, lease_holds: bool, env: &mut Environment) -> Option<Mark> {
        let (inputs, signals) = (&mut self.inputs, std::mem::take(&mut self.signals));
        let received =
            inputs.iter_mut().map(|it| it.receive(lease_holds, env)).fold(NEVER, Time::min);
        let polled = match &mut self.driver {
            RoleDriver::Router(router) => router.poll(signals, lease_holds, inputs, env),
            RoleDriver::Worker(worker) => worker.poll(signals, lease_holds, &mut inputs[0], env),
        };
        let wake_at =
            inputs.iter_mut().map(|it| it.flush(env)).fold(received.min(polled), Time::min);
        self.timer.set(wake_at, &mut env.clock);
        inputs.iter().try_fold(Mark::Clean, |worst, it| Some(worst.max(it.final_mark()?)))
    }

    pub fn connections(&self) -> Vec<ConnectionId> {
        let mut connections = Vec::from_iter(self.inputs.iter().flat_map(Input::connections));
        if let RoleDriver::Router(router) = &self.driver {
            connections.extend(router.connections());
        }
        connections
    }
}
