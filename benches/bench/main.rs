//! The real binary beside NSQ's own tools, on real servers. `docs/performance.md` has the method.
//!
//! `cargo bench -- WORD` runs only the sections whose name contains WORD.

mod backlog;
mod cut_off;
mod dead_letters;
mod encodings;
mod etcd_growth;
mod failover;
mod handlers;
mod jobs;
mod latency;
mod parking;
mod reshard;
mod scale;
mod stand;
#[path = "../../tests/support/mod.rs"]
mod support;
mod throughput;
mod time_order;
mod wire;

fn main() {
    match &Vec::from_iter(std::env::args())[..] {
        [_, first, config] if first == handlers::SLEEPER => return handlers::sleeper(config),
        [_, first, config] if first == backlog::CHECKER => return backlog::checker(config),
        [_, first, config] if first == stand::ROUTER => return stand::router(config),
        _ => {}
    }
    let filter = std::env::args().skip(1).find(|word| !word.starts_with('-')).unwrap_or_default();
    let sections: [(&str, fn()); _] = [
        ("routing", throughput::routing),
        ("variations", throughput::variations),
        ("encodings", encodings::routing),
        ("memory", throughput::memory),
        ("backlog, cold", backlog::cold_starts),
        ("backlog, producers", backlog::racing_producers),
        ("backlog, large bodies", backlog::large_bodies),
        ("backlog, handler down", backlog::handler_down),
        ("latency", latency::publish_to_handler),
        ("idle", latency::idle),
        ("handlers", handlers::rates),
        ("batches", handlers::batches),
        ("failing", handlers::every_key_failing),
        ("failover", failover::pauses),
        ("parking, keys", parking::failing_keys),
        ("parking, moves", parking::moves),
        ("parking, home", parking::home_down),
        ("dead letters", dead_letters::listing),
        ("cut off", cut_off::pauses),
        ("recovery", failover::large_backlog),
        ("jobs, uneven", jobs::uneven_items),
        ("jobs, many", jobs::many_items),
        ("etcd growth", etcd_growth::run),
        ("reshard", reshard::pauses),
        ("time order, faults", time_order::late_messages),
        ("time order, latency", time_order::latency),
        ("time order, in memory", time_order::backlog_in_memory),
        ("time order, cold", time_order::cold_start),
        ("time order, 640 sources", time_order::many_sources),
        ("scale, members", scale::membership),
        ("scale, sources", scale::new_source),
        ("scale, quiet sources", scale::one_busy_source),
        ("scale, rate", scale::routing),
        ("scale, at rest", scale::idle),
    ];
    println!("| Measure | nsqshard | Peer | Ratio | Target | |\n|---|---|---|---|---|---|");
    sections.iter().filter(|(name, _)| name.contains(&filter)).for_each(|(_, run)| run());
}

#[derive(Clone, Copy)]
enum Target {
    AtLeast(f64),
    AtMost(f64),
    None,
}

/// Prints a row. The target is for the ratio where there is a peer, and else for the figure.
fn row(measure: &str, ours: f64, peer: Option<f64>, target: Target) {
    let judged = peer.map_or(ours, |peer| ours / peer);
    let (target, met) = match target {
        Target::AtLeast(bound) => (format!("≥ {bound}"), Some(judged >= bound)),
        Target::AtMost(bound) => (format!("≤ {bound}"), Some(judged <= bound)),
        Target::None => (String::new(), None),
    };
    let figure =
        |value: f64| format!("{value:.*}", (2.0 - value.log10().floor()).clamp(0.0, 3.0) as usize);
    let [peer, ratio] = [peer, peer.and(Some(judged))].map(|it| it.map(figure).unwrap_or_default());
    let verdict = met.map_or("", |met| if met { "met" } else { "MISSED" });
    println!("| {measure} | {} | {peer} | {ratio} | {target} | {verdict} |", figure(ours));
}

fn median(values: impl IntoIterator<Item = f64>) -> f64 {
    quantile(values, 0.5)
}

fn quantile(values: impl IntoIterator<Item = f64>, at: f64) -> f64 {
    let mut values = Vec::from_iter(values);
    values.sort_by(f64::total_cmp);
    values[((values.len() - 1) as f64 * at).round() as usize]
}
