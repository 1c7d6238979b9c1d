//! How long messages wait when one member loses nsqd, and keeps etcd. The history checker judges
//! every run.

use crate::failover::longest_delay_on;
use crate::support::let_pass;
use crate::support::proxy::Link;
use crate::support::rig::{Rig, Setup};
use crate::{Target, row};

const TARGET_SECONDS: f64 = 15.0;

pub fn pauses() {
    for (who, id) in [("an owner", "b"), ("the leader", "a")] {
        for (how, link) in [("refused", Link::Cut), ("dropped", Link::Frozen)] {
            let mut rig = Rig::new(Setup { shards: 64, ..Setup::STEADY });
            (rig.proxied_nsqds, rig.allowed.duplicates) = (true, true);
            let delay = longest_delay_on(rig, |rig| {
                rig.members[id].set_every_nsqd_link(link);
                // Polling for the outcome would compete with the members for the cores.
                let_pass(TARGET_SECONDS);
                rig.wait_for_flow();
                rig.members[id].set_every_nsqd_link(Link::Open);
            });
            row(
                &format!("Longest delay, {who} cut off from nsqd, {how}, s"),
                delay,
                None,
                Target::AtMost(TARGET_SECONDS),
            );
        }
    }
}
