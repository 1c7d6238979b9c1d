//! `handler.events`: what `exec` and `http` are told of their shards.

use std::fs;
use std::process::Stdio;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use axum::http::StatusCode;
use serde_json::Value;

use crate::exec_handler::with_child;
use crate::support::metrics::metric;
use crate::support::process::free_address;
use crate::support::rig::{Rig, Setup};
use crate::support::wait_until;
use crate::support::web_server::WebServer;

/// Each event or delivery, with how many epochs have begun by then.
fn story(lines: impl IntoIterator<Item = Value>) -> Vec<String> {
    let mut epochs = Vec::new();
    let word = |line: Value| {
        epochs.push(line["epoch"].as_u64().unwrap());
        epochs.dedup();
        format!("{} {}", line["event"].as_str().unwrap_or("delivery"), epochs.len())
    };
    lines.into_iter().map(word).collect()
}

#[test]
fn http_must_accept_a_grant_and_hears_of_a_loss_and_of_a_release() {
    let has_refused = AtomicBool::new(false);
    let server = WebServer::start(move |_| match has_refused.swap(true, Relaxed) {
        true => StatusCode::OK,
        false => StatusCode::INTERNAL_SERVER_ERROR,
    });
    let mut rig = Rig::new(Setup { shards: 1, ..Setup::STEADY });
    rig.edit_config("type: stdout", &format!("type: http, url: '{}', events: true", server.url));
    let mut member = rig.launch(&mut rig.command(&["run", "--admin", &free_address()])).process;
    rig.publish(1);
    wait_until("the delivery", || server.requests().len() == 3 && rig.home.backlog("") == 0);
    rig.etcd.revoke_every_lease();
    wait_until("the next grant", || member.log().matches("shard 0: granted").count() == 2);
    rig.publish(1);
    wait_until("the next delivery", || server.requests().len() == 6);
    assert!(member.terminate().success());
    let requests = server.requests();
    assert_eq!(requests[0].headers["nsqshard-event"], "granted");
    assert_eq!(
        story(requests.into_iter().map(|it| it.json)),
        ["granted 1", "granted 1", "delivery 1", "lost 1", "granted 2", "delivery 2", "released 2"]
    );
}

#[test]
fn a_child_that_has_been_restarted_is_told_of_the_shard_again() {
    let script = r#"while read -r line; do echo "$line" >>given
        case $line in *'"key"'*) [ -e died ] || { touch died; exit 1; };; esac
        answer_as "$line" "$(ids "$line")" done; done"#;
    let solo = with_child(script, "events: true");
    solo.edit_config("count: 6", "count: 1");
    let mut member = solo.run(Stdio::null());
    solo.output(&["load", "--count", "1"]);
    wait_until("the message", || metric(&solo.admin, "handled_messages_total") == 1.0);
    assert!(member.terminate().success());
    let given = fs::read_to_string(solo.scratch.path("given")).unwrap();
    assert_eq!(
        story(given.lines().map(|line| serde_json::from_str(line).unwrap())),
        ["granted 1", "delivery 1", "granted 1", "delivery 1", "released 1"]
    );
}
