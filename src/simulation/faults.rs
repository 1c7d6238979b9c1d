//! What can go wrong in a run, and what then puts it right.

use fastrand::Rng;

use super::clock::{Actor, MILLISECOND, SECOND, Time};
use super::handler::KeyTrouble;
use super::network::Damage;
use super::nsqd::Exit;
use super::scenario::{Scenario, one_of, up_to};
use super::world::World;
use crate::key::Shard;

/// The member or connection that it strikes is chosen when its time comes.
#[derive(Clone, Copy, Debug)]
pub enum Fault {
    Join,
    /// SIGTERM. Here and in `Kill`, a replacement joins after this long.
    Terminate(Time),
    Kill(Time),
    Freeze(Time),
    CutFromEtcd(Time),
    /// From every nsqd, and not from etcd.
    CutFromNsqd(Damage, Time),
    PauseShard(Time),
    HandlerOutage(Time),
    /// Of the first `keys` keys.
    Keys {
        keys: u64,
        trouble: KeyTrouble,
        lasting: Time,
    },
    /// One of a role's connections to nsqd, or all of them.
    Connections {
        damage: Damage,
        all: bool,
    },
    StopNsqd {
        nsqd: usize,
        exit: Exit,
        down_for: Time,
    },
    /// Across a clean restart, since a running nsqd takes no message while its clock is behind.
    StepClock {
        nsqd: usize,
        by: i64,
        down_for: Time,
    },
}

/// The end of a fault.
#[derive(Clone, Copy, Debug)]
pub enum Repair {
    /// The fault ends by itself.
    Nothing,
    Join,
    Thaw(usize),
    ReachEtcd(usize),
    ReachNsqd(usize),
    Resume(Shard),
    StartNsqd(usize),
}

impl Fault {
    pub fn random(only_planned: bool, scenario: &Scenario, rng: &mut Rng) -> Self {
        let lasting = up_to(rng, &[20 * MILLISECOND, scenario.lease_ttl, 2 * scenario.lease_ttl]);
        let (nsqd, all) = (rng.usize(..scenario.nsqds()), rng.bool());
        match rng.u8(..if only_planned { 5 } else { 19 }) {
            0 => Self::Join,
            1..=2 => Self::Terminate(lasting),
            3 => Self::PauseShard(lasting),
            4 => Self::HandlerOutage(lasting),
            5..=7 => Self::Kill(lasting),
            8..=10 => Self::Freeze(lasting),
            11 => Self::CutFromEtcd(lasting),
            12..=15 => {
                let damage = one_of(
                    rng,
                    &[Damage::Reset, Damage::Reset, Damage::Silence, Damage::Stall(lasting)],
                );
                Self::Connections { damage, all }
            }
            16 => Self::StopNsqd { nsqd, exit: Exit::Clean, down_for: lasting },
            17 => Self::StopNsqd { nsqd, exit: Exit::Crash, down_for: lasting },
            _ => Self::cut_from_nsqd(3 * lasting, rng),
        }
    }

    pub fn cut_from_nsqd(lasting: Time, rng: &mut Rng) -> Self {
        Self::CutFromNsqd(one_of(rng, &[Damage::Reset, Damage::Silence]), lasting)
    }

    pub fn is_planned(self) -> bool {
        matches!(
            self,
            Self::Join
                | Self::Terminate(_)
                | Self::PauseShard(_)
                | Self::HandlerOutage(_)
                | Self::Keys { .. }
        )
    }
}

impl World {
    /// Returns the repair and how long until it, unless the fault needs none or found no target.
    pub(super) fn inflict(&mut self, fault: Fault) -> Option<(Time, Repair)> {
        let (cluster, env) = (&mut self.cluster, &mut self.env);
        let member = env.rng.choice(cluster.healthy_members());
        env.trace(format_args!("FAULT {fault:?}, with member {member:?} as the target"));
        env.clock.wake(Actor::Cluster, env.clock.now);
        Some(match fault {
            Fault::Join => (0, Repair::Join),
            Fault::Terminate(gap) => {
                cluster.terminate(member?);
                (gap, Repair::Join)
            }
            Fault::Kill(gap) => {
                cluster.kill(member?, env);
                (gap, Repair::Join)
            }
            Fault::Freeze(lasting) => {
                cluster.freeze(member?, env);
                (lasting, Repair::Thaw(member?))
            }
            Fault::CutFromEtcd(lasting) => {
                cluster.cut_from_etcd(member?, env);
                (lasting, Repair::ReachEtcd(member?))
            }
            Fault::CutFromNsqd(damage, lasting) => {
                cluster.cut_from_nsqd(member?, damage, env);
                (lasting, Repair::ReachNsqd(member?))
            }
            Fault::PauseShard(lasting) => {
                let shard = Shard(env.rng.u32(..self.scenario.shards));
                cluster.state.controls.paused_shards.insert(shard);
                (lasting, Repair::Resume(shard))
            }
            Fault::HandlerOutage(lasting) => {
                env.handler.unavailable_until = env.clock.now + lasting.min(6 * SECOND);
                return None;
            }
            Fault::Keys { keys, trouble, lasting } => {
                let until = env.clock.now + lasting;
                env.handler.troubles.extend((0..keys).map(|key| (key, (trouble, until))));
                (lasting, Repair::Nothing)
            }
            Fault::Connections { damage, all } => {
                let mut connections =
                    env.rng.choice(Vec::from_iter(cluster.roles()))?.connections();
                env.rng.shuffle(&mut connections);
                for &connection in connections.iter().take(if all { usize::MAX } else { 1 }) {
                    env.network.damage(connection, damage, &mut env.clock);
                }
                return None;
            }
            Fault::StepClock { nsqd, by, down_for } => {
                self.nsqds[nsqd].skew += by;
                self.stepped_back_at = (by < 0).then_some(env.clock.now);
                return self.inflict(Fault::StopNsqd { nsqd, exit: Exit::Clean, down_for });
            }
            Fault::StopNsqd { nsqd, .. } if !self.nsqds[nsqd].is_up() => return None,
            Fault::StopNsqd { nsqd, exit, down_for } => {
                env.has_nsqd_crashed |= exit == Exit::Crash;
                let lost = self.nsqds[nsqd].stop(exit, env.clock.now, &mut env.rng);
                lost.into_iter().for_each(|message| self.note_destroyed(message.body));
                if self.nsqds[nsqd].is_undercounted() {
                    self.undercounted_at = self.undercounted_at.min(self.env.clock.now);
                }
                self.run_nsqd(nsqd);
                (down_for, Repair::StartNsqd(nsqd))
            }
        })
    }

    pub(super) fn repair(&mut self, repair: Repair) {
        let (cluster, env) = (&mut self.cluster, &mut self.env);
        env.trace(format_args!("REPAIR {repair:?}"));
        env.clock.wake(Actor::Cluster, env.clock.now);
        match repair {
            Repair::Nothing => {}
            Repair::Join => cluster.start_member(),
            Repair::Thaw(member) | Repair::ReachEtcd(member) => cluster.restore(member, env),
            Repair::ReachNsqd(member) => cluster.reach_nsqd(member, env),
            Repair::Resume(shard) => _ = cluster.state.controls.paused_shards.remove(&shard),
            Repair::StartNsqd(nsqd) => {
                self.nsqds[nsqd].start(env.clock.now);
                self.run_nsqd(nsqd);
            }
        }
    }
}
