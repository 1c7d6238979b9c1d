//! The commands for an incident, while the file has a typo.

use std::fs;
use std::process::Stdio;

use crate::standalone::Standalone;
use crate::support::outcome::Outcome;
use crate::support::rig::{Rig, Setup};

#[test]
fn commands_warn_and_work_from_the_parts_that_they_need() {
    let mut rig = Rig::running(Setup::PLANNED, 2);
    rig.produce(100);
    let (good, owners) = (fs::read_to_string(&rig.config).unwrap(), rig.settle());
    let warned = |arguments: &[&str], fault: &str| {
        let output = rig.command(arguments).output().unwrap();
        let said = String::from_utf8(output.stderr).unwrap();
        assert!(output.status.success() && said.contains(fault), "{arguments:?}: {said}");
        assert!(said.contains("no member would start with this config"));
    };
    for (from, to, fault) in [
        ("stdout}", "stdout, concurency: 3}", "did you mean concurrency?"),
        ("count: 6}", "count: 6", "not valid YAML"),
        ("lookupd", "lookpud", "did you mean lookupd?"),
    ] {
        fs::write(&rig.config, good.replace(from, to)).unwrap();
        warned(&["pause"], fault);
        let status = rig.status();
        assert!(status["paused"] == true && status["shards"][5]["backlog"].is_u64(), "{status}");
        for command in ["status", "resume", "pause --shard 1", "resume", "keys list", "jobs list"] {
            warned(&Vec::from_iter(command.split(' ')), fault);
        }
        rig.command(&["reshard", "7"]).fails(fault);
        rig.command(&["run"]).fails(fault);
    }
    rig.command(&["dead-letters", "redrive"]).fails("did you mean lookupd?");

    fs::write(&rig.config, good.replace("type: stdout", "type: nsq, chanel: c")).unwrap();
    warned(&["dead-letters", "list"], "did you mean channel?");
    warned(&["pause"], "did you mean channel?");
    let report = rig.command(&["doctor", "--json"]).output().unwrap().stdout;
    let report = String::from_utf8(report).unwrap();
    assert!(report.contains("bad_config") && report.contains("the cluster is paused"), "{report}");
    assert!(!report.contains("any_channel"), "{report}");

    fs::write(&rig.config, good.replace("etcd:", "ectd:")).unwrap();
    rig.command(&["resume"]).env("NSQSHARD_ADMIN__LISTEN", &rig.members["a"].admin).fails("etcd?");
    fs::write(&rig.config, good).unwrap();
    assert_eq!(rig.status()["paused"], true);
    rig.output(&["resume"]);
    assert_eq!(rig.settle(), owners);
    rig.verify();
}

#[test]
fn a_standalone_member_is_reached_unless_the_typo_is_in_its_address() {
    let solo = Standalone::new("{type: discard}");
    let member = solo.run(Stdio::null());
    member.wait_for_log("joined the cluster");
    let good = fs::read_to_string(&solo.config).unwrap();
    solo.scratch.write("config.yaml", good.replace("topics", "topcis"));
    assert_eq!(solo.output(&["pause"]), "paused the cluster\n");
    assert!(solo.output(&["status"]).contains("6 shards, leader solo"));
    solo.scratch.write("config.yaml", good.replace("listen", "lisen"));
    assert!(solo.error(&["resume"]).contains("did you mean listen?"));
}
