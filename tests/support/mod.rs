//! Real servers and members on loopback, for the system tests and the benchmark.

// Each of the two uses a part of it.
#![allow(dead_code)]

pub mod build;
pub mod crowd;
pub mod fast_clock;
pub mod history;
pub mod hooked;
pub mod job_cluster;
pub mod letters;
pub mod member;
pub mod metrics;
pub mod outcome;
pub mod process;
pub mod producer;
pub mod proxy;
pub mod rig;
pub mod secure;
pub mod servers;
pub mod web_server;
pub mod wire;

use std::panic::Location;
use std::sync::LazyLock;
use std::time::{Duration, Instant, SystemTime, UNIX_EPOCH};

use reqwest::blocking::Client;

/// Well under nsqd's default timeout of 60 s, so a test cannot pass by waiting that out.
pub const DEADLINE: Duration = Duration::from_secs(40);

/// Delays the waits that a scenario makes itself, to fail one for a state that does not last.
static LATE_LOOK_SECONDS: LazyLock<f64> =
    LazyLock::new(|| std::env::var("TEST_LOOK_LATE").map_or(0.0, |it| it.parse().unwrap()));

#[track_caller]
pub fn wait_for<T>(what: &str, look: impl FnMut() -> Option<T>) -> T {
    wait_up_to(DEADLINE, what, look)
}

#[track_caller]
pub fn wait_up_to<T>(deadline: Duration, what: &str, mut look: impl FnMut() -> Option<T>) -> T {
    if !Location::caller().file().contains("support/") {
        let_pass(*LATE_LOOK_SECONDS);
    }
    let started = Instant::now();
    loop {
        if let Some(found) = look() {
            return found;
        }
        assert!(started.elapsed() < deadline, "gave up waiting for {what}");
        std::thread::sleep(
            (started.elapsed() / 10).clamp(Duration::from_millis(5), Duration::from_millis(200)),
        );
    }
}

#[track_caller]
pub fn wait_until(what: &str, mut holds: impl FnMut() -> bool) {
    wait_for(what, || holds().then_some(()));
}

/// Lets a fault last, or a measurement run. Never use it to wait for a result.
pub fn let_pass(seconds: f64) {
    std::thread::sleep(Duration::from_secs_f64(seconds));
}

pub fn unix_nanos() -> u64 {
    SystemTime::now().duration_since(UNIX_EPOCH).unwrap().as_nanos() as u64
}

pub static HTTP: LazyLock<Client> = LazyLock::new(|| {
    let _ = secure::provider().install_default();
    Client::builder()
        .tls_certs_only([])
        .no_proxy()
        .timeout(Duration::from_secs(10))
        .build()
        .unwrap()
});

/// The body of a 2xx answer.
pub fn get(address: &str, path: &str) -> Option<String> {
    HTTP.get(format!("http://{address}{path}")).send().ok()?.error_for_status().ok()?.text().ok()
}

pub fn post(address: &str, path: &str, body: impl Into<Vec<u8>>) -> Option<String> {
    let request = HTTP.post(format!("http://{address}{path}")).body(body.into());
    request.send().ok()?.error_for_status().ok()?.text().ok()
}
