//! Changes to the config file of a running member.

use std::fs;
use std::os::unix::fs::symlink;
use std::process::Stdio;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use axum::http::{StatusCode, Uri};
use axum::{Json, Router};
use rustix::process::Signal;
use serde_json::Value;
use tokio::runtime::Runtime;

use crate::standalone::Standalone;
use crate::support::metrics::metric;
use crate::support::process::{Process, free_address};
use crate::support::rig::{Rig, Setup};
use crate::support::secure::serve_http;
use crate::support::wait_until;

#[derive(Default)]
struct Calls {
    /// The path and key of each.
    seen: Vec<String>,
    running: usize,
    peak: usize,
    held: bool,
}

/// A standalone member with an `http` handler, which fails the key `bad` and ignores `silent`.
struct Site {
    member: Process,
    solo: Standalone,
    calls: Arc<Mutex<Calls>>,
    _handler: Runtime,
}

impl Site {
    fn start(settings: &str, prepare: impl FnOnce(&Standalone)) -> Self {
        let (address, calls) = (free_address(), Arc::new(Mutex::new(Calls::default())));
        let shared = Arc::clone(&calls);
        let handle = async move |uri: Uri, Json(delivery): Json<Value>| {
            let key = delivery["key"].as_str().unwrap();
            shared.lock().unwrap().seen.push(format!("{uri} {key}"));
            match key {
                "bad" => return StatusCode::INTERNAL_SERVER_ERROR,
                "silent" => std::future::pending().await,
                _ => shared.lock().unwrap().running += 1,
            }
            loop {
                tokio::time::sleep(Duration::from_millis(10)).await;
                let mut calls = shared.lock().unwrap();
                calls.peak = calls.peak.max(calls.running);
                if !calls.held {
                    calls.running -= 1;
                    return StatusCode::OK;
                }
            }
        };
        let _handler = serve_http(&address, Router::new().fallback(handle));
        let solo =
            Standalone::new(&format!("{{type: http, url: 'http://{address}/v1', {settings}}}"));
        prepare(&solo);
        let member = solo.run(Stdio::null());
        let site = Self { member, solo, calls, _handler };
        site.expect_calls_at("/v1");
        site
    }

    fn edited(&self, from: &str, to: &str) -> String {
        let text = fs::read_to_string(&self.solo.config).unwrap();
        assert!(text.contains(from), "{from:?} is not in the file");
        text.replace(from, to)
    }

    fn edit(&self, from: &str, to: &str) {
        fs::write(&self.solo.config, self.edited(from, to)).unwrap();
    }

    #[track_caller]
    fn reloads_after(&self, cause: impl FnOnce()) {
        let reloads = || self.member.log().matches("reloaded").count();
        let before = reloads();
        cause();
        wait_until("a reload", || reloads() > before);
    }

    #[track_caller]
    fn apply(&self, from: &str, to: &str) {
        self.reloads_after(|| self.edit(from, to));
    }

    fn publish(&self, key: impl std::fmt::Display) {
        self.solo.nsqd.publish("in", format!(r#"{{"ID":"{key}"}}"#));
    }

    #[track_caller]
    fn expect_calls_at(&self, path: &str) {
        self.calls.lock().unwrap().seen.clear();
        self.publish("probe");
        wait_until("a call", || !self.calls.lock().unwrap().seen.is_empty());
        assert_eq!(self.calls.lock().unwrap().seen, [format!("{path} probe")]);
    }

    #[track_caller]
    fn wait_for_notice(&self, text: &str) {
        wait_until(text, || self.solo.output(&["status"]).contains(text));
    }

    #[track_caller]
    fn wait_for_no_notice(&self) {
        wait_until("the notices to go", || !self.solo.output(&["status"]).contains("\n! "));
    }
}

#[test]
fn concurrency_retries_timeouts_and_the_url_follow_the_file() {
    let site = Site::start("concurrency: 2, max_attempts: 0, backoff: 30s, timeout: 1h", |_| {});
    let calls = || site.calls.lock().unwrap();
    let run_dry = || wait_until("the calls to end", || site.solo.nsqd.backlog("") == 0);
    run_dry();
    calls().held = true;
    (0..20).for_each(|key| site.publish(key));
    wait_until("two calls", || calls().peak == 2);
    site.apply("concurrency: 2", "concurrency: 5");
    wait_until("five calls", || calls().peak == 5);
    site.apply("concurrency: 5", "concurrency: 1");
    calls().held = false;
    run_dry();
    assert_eq!(std::mem::take(&mut calls().peak), 5);
    (0..20).for_each(|key| site.publish(key));
    run_dry();
    assert_eq!(calls().peak, 1);

    site.apply("/v1", "/v2");
    site.expect_calls_at("/v2");

    site.apply("backoff: 30s", "backoff: 1ms, max_backoff: 10ms");
    site.publish("bad");
    wait_until("quick retries", || calls().seen.len() > 20);
    site.apply("max_attempts: 0", "max_attempts: 1");
    wait_until("the failing key's dead letter", || site.solo.nsqd.backlog("test.dead") == 1);

    site.apply("timeout: 1h", "timeout: 200ms");
    site.publish("silent");
    wait_until("the silent key's dead letter", || site.solo.nsqd.backlog("test.dead") == 2);
    assert!(!site.member.log().contains("released"), "a reload moves nothing");
}

#[test]
fn sighup_reads_the_file_and_the_log_level_follows_it() {
    let site = Site::start("", |_| {});
    // The file is unchanged, so only the signal can cause this.
    site.reloads_after(|| site.member.signal(Signal::HUP));

    let logs_a_pause = || {
        let before = site.member.log().len();
        site.solo.output(&["pause"]);
        wait_until("the router to leave", || site.solo.nsqd.total("in", "client_count") == 0);
        site.solo.output(&["resume"]);
        site.expect_calls_at("/v1");
        site.member.log()[before..].contains("router: granted")
    };
    assert!(logs_a_pause());
    site.edit("cluster:", "log: {level: warn}\ncluster:");
    site.member.signal(Signal::HUP);
    wait_until("a quiet log", || !logs_a_pause());
    site.edit("level: warn", "level: info");
    wait_until("a full log", logs_a_pause);
}

#[test]
fn the_symlink_swap_of_a_config_map_is_seen() {
    // As the kubelet lays it out: config.yaml -> ..data/config.yaml, and ..data -> a version.
    let swap_in = |solo: &Standalone, version: &str, text: String| {
        fs::create_dir(solo.scratch.path(version)).unwrap();
        solo.scratch.write(&format!("{version}/config.yaml"), text);
        symlink(version, solo.scratch.path("..data_tmp")).unwrap();
        fs::rename(solo.scratch.path("..data_tmp"), solo.scratch.path("..data")).unwrap();
    };
    let site = Site::start("", |solo| {
        swap_in(solo, "..1", fs::read_to_string(&solo.config).unwrap());
        fs::remove_file(&solo.config).unwrap();
        symlink("..data/config.yaml", &solo.config).unwrap();
    });
    for (old, new) in [(1, 2), (2, 3)] {
        let text = site.edited(&format!("/v{old}"), &format!("/v{new}"));
        site.reloads_after(|| {
            swap_in(&site.solo, &format!("..{new}"), text);
            fs::remove_dir_all(site.solo.scratch.path(&format!("..{old}"))).unwrap();
        });
        site.expect_calls_at(&format!("/v{new}"));
    }
}

#[test]
fn a_bad_file_is_refused_whole_until_it_is_corrected() {
    let site = Site::start("concurrency: 4", |_| {});
    let (good, path) = (site.edited("/v1", "/v2"), &site.solo.config);
    for (text, cause) in [
        (Some(good.replace("concurrency: 4", "concurrency: 0")), "handler.concurrency: \"0\" must"),
        (Some(good.replace("concurrency", "concurency")), "did you mean concurrency?"),
        (Some(good.replace('}', "")), "not valid YAML"),
        (Some(String::new()), "cluster: is required"),
        (None, "cannot read"),
    ] {
        text.map_or_else(|| fs::remove_file(path), |text| fs::write(path, text)).unwrap();
        site.member.wait_for_log(cause);
        site.expect_calls_at("/v1");
        assert_eq!(metric(&site.solo.admin, "config_refused"), 1.0);
    }
    assert!(site.member.log().contains("refused, so the old settings stay"));
    site.reloads_after(|| fs::write(path, good).unwrap());
    site.expect_calls_at("/v2");
    assert_eq!(metric(&site.solo.admin, "config_refused"), 0.0);
    site.wait_for_no_notice();
}

#[test]
fn a_change_that_needs_a_restart_says_so_and_holds_back_no_other() {
    let site = Site::start("", |_| {});
    let original = fs::read_to_string(&site.solo.config).unwrap();
    site.apply("[in]}", "[elsewhere]}\nwindow: {messages: 5}");
    site.apply("/v1", "/v2");
    site.wait_for_notice("a restart is needed for the change to source, window");
    site.expect_calls_at("/v2");

    site.apply("count: 6", "count: 7");
    site.wait_for_notice("shards.count is 6, not 7. Drain and restart");
    site.apply("type: http", "type: discard");
    site.wait_for_notice("the change to source, handler, window");
    site.expect_calls_at("/v2");

    site.reloads_after(|| fs::write(&site.solo.config, original).unwrap());
    site.wait_for_no_notice();
}

#[test]
fn under_load_a_reload_costs_nothing_and_a_new_layout_waits_for_a_reshard() {
    let mut rig = Rig::running(Setup::PLANNED, 2);
    let (owners, original) = (rig.settle(), fs::read_to_string(&rig.config).unwrap());
    let changed = original.replace("stdout", "stdout, concurrency: 3");
    fs::write(&rig.config, changed.replace("count: 6", "count: 8")).unwrap();
    rig.members.values().for_each(|member| member.process.wait_for_log("reloaded"));
    rig.wait_for_notice("shards.count is 6, not 8. `nsqshard reshard N`");
    rig.wait_for_flow();
    assert_eq!(rig.settle(), owners);
    rig.verify();
}

#[test]
fn a_file_that_would_exhaust_memory_or_stack_is_refused_at_reload_and_at_start() {
    let site = Site::start("", |_| {});
    let level = |n| format!("a{0}: &a{0} [{1}]\n", n + 1, format!("*a{n}, ").repeat(9));
    for (text, cause) in [
        (format!("a0: &a0 x\n{}", String::from_iter((0..8).map(level))), "more than 100000 values"),
        ("- ".repeat(20_000), "nested more than 32 deep"),
        ("#".repeat(2 << 20), "larger than 1.0 MiB"),
    ] {
        fs::write(&site.solo.config, text).unwrap();
        site.member.wait_for_log(cause);
        site.expect_calls_at("/v1");
        for command in ["run", "status"] {
            assert!(site.solo.error(&[command]).contains(cause));
        }
    }
}
