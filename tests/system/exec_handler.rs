//! The `exec` handler, with shell scripts for children.

use std::fs;
use std::process::Stdio;

use crate::standalone::Standalone;
use crate::support::metrics::metric;
use crate::support::rig::SHARD_TOPICS;
use crate::support::{wait_for, wait_until};

/// `answer LINE OUTCOME` answers a delivery, and `answer_as LINE ID OUTCOME` any of its `ids`.
const PRELUDE: &str = r#"cd "$(dirname "$0")"
answer() { echo "$1" | sed -E 's/^\{("shard":[0-9]+),.*,("id":"[0-9a-f]+"),.*/{\1,\2,"outcome":"'"$2"'"}/'; }
answer_as() { echo "{$(echo "$1" | grep -Eo '"shard":[0-9]+' | head -n 1),\"id\":\"$2\",\"outcome\":\"$3\"$4}"; }
ids() { echo "$1" | grep -Eo '"id":"[^"]+"' | cut -d '"' -f 4; }
"#;

pub fn with_child(script: &str, settings: &str) -> Standalone {
    let solo = Standalone::new(&format!("{{type: exec, run: [sh, SCRIPT], {settings}}}"));
    let path = solo.scratch.write("child.sh", format!("{PRELUDE}{script}"));
    solo.edit_config("SCRIPT", path.to_str().unwrap());
    solo
}

#[test]
fn answers_may_come_in_any_order_and_a_stray_line_finishes_nothing() {
    let script = r#"read -r first; read -r second
        echo "hello"; echo "from the child" >&2
        until [ -e go ]; do sleep 0.05; done
        answer "$second" reject; answer "$first" done; cat >/dev/null"#;
    let solo = with_child(script, "");
    let member = solo.run(Stdio::null());
    solo.output(&["load", "--count", "2"]);
    member.wait_for_log(r#"is no answer, and finishes nothing"#);
    member.wait_for_log("from the child");
    assert_eq!(solo.nsqd.backlog(SHARD_TOPICS), 2);
    solo.scratch.write("go", "");
    wait_until("both answers", || solo.nsqd.backlog(SHARD_TOPICS) == 0);
    assert_eq!(
        (metric(&solo.admin, "handled_messages_total"), solo.nsqd.backlog("test.dead")),
        (1.0, 1)
    );
}

#[test]
fn a_child_that_dies_is_restarted_and_costs_no_attempt() {
    let script = r#"read -r line; [ -e died ] || { touch died; exit 3; }; answer "$line" done; cat >/dev/null"#;
    let solo = with_child(script, "max_attempts: 1");
    let member = solo.run(Stdio::null());
    solo.output(&["load", "--count", "1"]);
    member.wait_for_log("exit status: 3");
    wait_until("the message", || metric(&solo.admin, "handled_messages_total") == 1.0);
}

#[test]
fn a_standalone_member_skips_a_key_that_its_child_never_answers() {
    let solo = with_child("cat >/dev/null", "timeout: 100ms");
    let member = solo.run(Stdio::null());
    solo.output(&["load", "--count", "1"]);
    member.wait_for_log(r#"key "key-0" is stuck"#);
    solo.output(&["skip", "key-0"]);
    assert_eq!(solo.nsqd.backlog("test.dead"), 1);
}

#[test]
fn a_delivery_that_timed_out_is_written_again_only_to_a_new_child() {
    let solo = with_child("cat >given-$$", "timeout: 300ms, backoff: 1ms");
    let member = solo.run(Stdio::null());
    solo.output(&["load", "--count", "1"]);
    wait_until("two restarts", || member.log().matches("starting it again").count() >= 2);
    let files = fs::read_dir(solo.scratch.path("")).unwrap().map(|file| file.unwrap().path());
    let given = files.filter(|path| path.to_str().unwrap().contains("/given-"));
    let lines: Vec<_> =
        given.map(|path| fs::read_to_string(path).unwrap().lines().count()).collect();
    assert!(lines.iter().all(|&count| count <= 1) && lines.iter().sum::<usize>() >= 2, "{lines:?}");
}

#[test]
fn an_answer_of_any_length_is_taken() {
    let script = r#"while read -r line; do
            printf '{"error":"because '; head -c 3000000 /dev/zero | tr '\0' x; printf '",'
            case $line in *key-0*) outcome=reject ;; *) outcome=done ;; esac
            answer "$line" $outcome | cut -c2-
        done"#;
    let solo = with_child(script, "");
    let member = solo.run(Stdio::null());
    solo.output(&["load", "--count", "2"]);
    wait_until("both answers", || {
        metric(&solo.admin, "handled_messages_total") == 1.0 && solo.nsqd.backlog("test.dead") == 1
    });
    assert!(solo.output(&["dead-letters", "list", "--json"]).contains("because xxx"));
    assert!(!member.log().contains("is no answer"));
}

#[test]
fn messages_that_wait_behind_one_that_hangs_use_no_attempt() {
    // The first reader leaves them in the pipe, and the second takes them into a buffer.
    for reader in ["work", "cat | work"] {
        let script = r#"work() { while read -r line; do
                case $line in *hangs*) touch hung; sleep 100 ;; esac; answer "$line" done
            done; }; "#;
        let solo = with_child(&format!("{script}{reader}"), "max_attempts: 1, timeout: 2s");
        let _member = solo.run(Stdio::null());
        solo.nsqd.publish("in", r#"{"ID":"hangs"}"#);
        wait_until("the child to hang", || solo.scratch.path("hung").exists());
        solo.output(&["load", "--count", "5"]);
        wait_until("every message", || {
            solo.nsqd.backlog("in") + solo.nsqd.backlog(SHARD_TOPICS) == 0
        });
        wait_until("the others", || metric(&solo.admin, "handled_messages_total") == 5.0);
        assert_eq!(solo.nsqd.backlog("test.dead"), 1);
    }
}

#[test]
fn a_child_that_reads_nothing_is_restarted_and_costs_no_attempt() {
    let script = r#"[ -e slept ] || { touch slept; sleep 100; }
        read -r line; answer "$line" done; cat >/dev/null"#;
    let solo = with_child(script, "max_attempts: 1, timeout: 1s");
    let member = solo.run(Stdio::null());
    solo.output(&["load", "--count", "1"]);
    member.wait_for_log("starting it again");
    assert_eq!(solo.nsqd.backlog("test.dead"), 0);
    wait_until("the message", || metric(&solo.admin, "handled_messages_total") == 1.0);
}

#[test]
fn no_child_is_left_behind() {
    let solo =
        with_child("trap '' TERM; sleep 100 & echo $$ $! >pids.new; mv pids.new pids; wait", "");
    let is_gone = |pid: &String| {
        fs::read_to_string(format!("/proc/{pid}/stat")).map_or(true, |it| it.contains(") Z"))
    };
    for killed in [false, true] {
        let mut member = solo.run(Stdio::null());
        let pids = wait_for("the child", || fs::read_to_string(solo.scratch.path("pids")).ok());
        fs::remove_file(solo.scratch.path("pids")).unwrap();
        let pids: Vec<_> = pids.split_whitespace().map(str::to_owned).collect();
        if killed {
            member.kill();
        } else {
            assert!(member.terminate().success());
        }
        wait_until("both to end", || is_gone(&pids[0]) && is_gone(&pids[1]));
    }
}

#[test]
fn a_program_that_does_not_exist_is_named() {
    let error = Standalone::new("{type: exec, run: [./absent]}").error(&["run", "--standalone"]);
    assert!(error.contains(r#"handler.run: cannot start "./absent""#), "{error}");
}

#[test]
fn a_child_postpones_one_key_alone() {
    let script = r#"while read -r line; do echo "$line" >>given; case $line in
        *'"key":"key-'[01]'"'*) answer_as "$line" "$(ids "$line")" postpone ',"retry_after":600';;
        *) answer "$line" done;; esac; done"#;
    let solo = with_child(script, "max_attempts: 1");
    solo.edit_config("count: 6", "count: 1");
    let _member = solo.run(Stdio::null());
    solo.output(&["load", "--count", "50", "--keys", "5"]);
    wait_until("the other keys", || metric(&solo.admin, "handled_messages_total") == 30.0);
    wait_until("the listing", || solo.output(&["keys", "list"]).matches("postponed").count() == 2);
    assert_eq!(fs::read_to_string(solo.scratch.path("given")).unwrap().lines().count(), 32);
}
