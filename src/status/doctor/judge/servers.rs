//! Findings about each nsqd and nsqlookupd as a whole.

use anyhow::Result;

use crate::config::{Config, Nsqd};
use crate::status::doctor::examine::{NsqdFacts, Stream};
use crate::status::doctor::finding::{Code, Finding};

pub fn judge(config: &Config, stream: &Stream) -> Vec<Finding> {
    let another_answers = stream.lookupd_failures.len() < config.nsq.lookupd.len();
    let lookupds = stream.lookupd_failures.iter().map(|error| {
        let remedy = "Start it, or correct nsq.lookupd. With none, the router finds no source nsqd";
        Finding::fault(Code::LookupdUnreachable, format!("lookupd: {error}"), remedy)
            .only_warning_if(another_answers)
    });
    let nsqds = (stream.nsqds.iter())
        .filter_map(|(nsqd, node)| trouble(nsqd, node, stream.layout.homes.contains(nsqd)));
    let skew = stream.clocks.disagreement().map(|problem| {
        Finding::warning(
            Code::ClockSkew,
            problem,
            "Keep the clocks of those hosts in step, as with NTP",
        )
    });
    lookupds.chain(nsqds).chain(skew).collect()
}

fn trouble(nsqd: &Nsqd, node: &Result<NsqdFacts>, is_home: bool) -> Option<Finding> {
    let name = format!("the {} {nsqd}", if is_home { "home" } else { "source nsqd" });
    let (code, problem, remedy) = match node {
        Err(error) => (
            Code::NsqdUnreachable,
            format!("{name}: {error:#}"),
            match is_home {
                true => format!(
                    "If it runs, check its address and nsq.tls. If not, start it with its data. Only \
                     if it is gone for good, take it out of nsq.nsqd and \
                     run `nsqshard reshard N --abandon {nsqd}`, which gives up its messages"
                ),
                false => "Start it, or give it a --broadcast-address that members can dial".into(),
            },
        ),
        Ok(NsqdFacts { identities: identities @ 2.., .. }) => (
            Code::LoadBalancer,
            format!(
                "{name} answers as {identities} different nsqd, as a load balancer does, so \
                 messages can land where nobody reads"
            ),
            "Give each nsqd an address of its own, such as a pod's name under a headless Service"
                .into(),
        ),
        Ok(NsqdFacts { handshake: Err(error), .. }) => (
            Code::NsqdUnreachable,
            format!("{name} answers over HTTP, but not on its TCP port: {error:#}"),
            "Check that port, nsq.tls and nsq.auth_secret".into(),
        ),
        Ok(node) if node.stats.health != "OK" => (
            Code::NsqdUnhealthy,
            format!("{name} failed its last write to disk: {:?}", node.stats.health),
            "Free or repair the disk under its --data-path".into(),
        ),
        Ok(node) => {
            (Code::NsqdTooOld, format!("{name} {}", node.info.too_old()?), "Upgrade it".into())
        }
    };
    Some(Finding::fault(code, problem, remedy))
}
