//! Topics with their own keys, encodings and compression, and rules that do not fit.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::Write;

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Value, json};

use crate::standalone::Standalone;
use crate::support::process::free_address;
use crate::support::rig::{Launched, Rig, Setup};
use crate::support::{wait_for, wait_until};

const TOPICS: &str = "[in, {name: refunds, key: data.0.order}, \
    {name: carts, key: {first_of: [after.id, before.id]}, encoding: msgpack, compression: zstd}, \
    {name: clicks, key: 2.10, encoding: protobuf, compression: gzip}]";

/// A body with the key `7` for each of [`TOPICS`].
fn samples() -> BTreeMap<&'static str, Vec<u8>> {
    let cart = rmp_serde::to_vec(&json!({"before": {"id": 7}, "after": null})).unwrap();
    let mut click = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
    click.write_all(b"\x12\x04\x08\x01\x50\x07").unwrap();
    BTreeMap::from([
        ("in", br#"{"ID":7}"#.to_vec()),
        ("refunds", br#"{"ID":"other","data":[{"order":"7"}]}"#.to_vec()),
        ("carts", zstd::encode_all(&cart[..], 1).unwrap()),
        ("clicks", click.finish().unwrap()),
    ])
}

fn with_every_topic() -> Standalone {
    let solo = Standalone::new("{type: stdout}");
    solo.edit_config("[in]", TOPICS);
    solo.edit_config("count: 6", "count: 6, format: packed");
    solo
}

#[track_caller]
fn deliveries(count: usize, printed: impl Fn() -> String) -> Vec<Value> {
    let lines = wait_for("the deliveries", || {
        Some(printed()).filter(|it| it.matches('\n').count() == count)
    });
    lines.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

fn body_of(delivery: &Value) -> Vec<u8> {
    let binary = || BASE64_STANDARD.decode(delivery["body_base64"].as_str().unwrap()).unwrap();
    delivery["body"].as_str().map_or_else(binary, Vec::from)
}

#[test]
fn every_encoding_gives_one_key_and_the_handler_gets_the_body_as_published() {
    for order in ["connection", "time"] {
        let solo = with_every_topic();
        solo.edit_config("source: {", &format!("source: {{order: {order}, "));
        let member = solo.run(File::create(solo.scratch.path("out")).unwrap());
        samples().into_iter().for_each(|(topic, body)| solo.nsqd.publish(topic, body));
        let got = deliveries(4, || fs::read_to_string(solo.scratch.path("out")).unwrap());
        assert!(got.iter().all(|it| it["key"] == "7" && it["shard"] == 0), "{got:?}");
        let bodies = got.iter().map(|it| (it["topic"].as_str().unwrap(), body_of(it)));
        assert_eq!(BTreeMap::from_iter(bodies), samples());
        assert!(!member.log().contains("belong on another shard"));
    }
}

#[test]
fn locate_shows_the_key_of_a_sample_or_why_it_has_none() {
    let mut solo = with_every_topic();
    solo.nsqd.process.kill();
    let file = |body: &[u8]| solo.scratch.write("sample", body).to_str().unwrap().to_owned();
    for (topic, body) in samples() {
        let shown = solo.output(&["locate", "--body", &file(&body), "--topic", topic]);
        assert!(shown.starts_with("key    \"7\"\nshard  0\n"), "{shown}");
    }
    let cart = zstd::encode_all(&rmp_serde::to_vec(&json!({"after": {"id": []}})).unwrap()[..], 1)
        .unwrap();
    for (flags, body, why) in [
        (
            &["--topic=clicks"][..],
            &b"{}"[..],
            "2.10 in protobuf with gzip: the body is not valid gzip",
        ),
        (&["--topic=carts"], &cart, "a number; at before.id, the body has no key field"),
        (&["--topic=other"], b"{}", "is not one of source.topics"),
        (&[], b"{}", "name one with --topic"),
    ] {
        let error = solo.error(&[&["locate", "--body", &file(body)], flags].concat());
        assert!(error.contains(why), "{error}");
    }
    assert!(
        solo.error(&["load", "--count=1", "--topic=clicks"]).contains("load publishes plain JSON")
    );
}

fn member_of(rig: &Rig) -> Launched {
    let member = rig.launch(&mut rig.command(&["run", "--admin", &free_address()]));
    member.process.wait_for_log("router: granted");
    member
}

#[test]
fn a_rule_that_fits_no_message_is_a_fault_until_a_reshard_mends_it_and_the_letters_are_redriven() {
    let mut rig = Rig::new(Setup::PLANNED);
    let member = member_of(&rig);
    (0..20).for_each(|n| rig.source.publish("in", rmp_serde::to_vec(&json!({"user": n})).unwrap()));
    let fault = "topic in: most messages have no key, and are dead-lettered: its key is ID in json, \
                 and in the latest the body is not one JSON object";
    wait_until("the letters", || rig.source.backlog("test.dead") == 20);
    rig.wait_for_notice(fault);
    assert!(rig.output(&["status"]).contains("! fault: "));
    let doctor = rig.command(&["doctor", "--json"]).output().unwrap();
    let report: Value = serde_json::from_slice(&doctor.stdout).unwrap();
    let found =
        report["findings"].as_array().unwrap().iter().find(|it| it["code"] == "mostly_keyless");
    assert_eq!(
        found.map(|it| json!([it["severity"], it["problem"]])),
        Some(json!(["fault", fault]))
    );

    rig.edit_config("[in]", "[{name: in, key: user, encoding: msgpack}]");
    rig.edit_config("count: 6}", "count: 6, format: packed}");
    rig.wait_for_notice("the key of in is ID in json, not user in msgpack");
    assert!(rig.reshard(6, &[]).contains("user in msgpack"));
    rig.output(&["dead-letters", "redrive"]);
    let keys = deliveries(20, || member.printed()).into_iter().map(|it| it["key"].to_string());
    assert_eq!(
        std::collections::BTreeSet::from_iter(keys),
        (0..20).map(|n| format!("\"{n}\"")).collect()
    );
    wait_until("the fault to go", || !rig.status().to_string().contains("have no key"));
}

#[test]
fn a_new_topic_is_not_read_until_its_rule_is_in_the_layout() {
    let mut rig = Rig::new(Setup { is_packed: true, ..Setup::PLANNED });
    assert!(member_of(&rig).process.terminate().success());
    rig.edit_config("[in]", TOPICS);
    let member = member_of(&rig);
    samples().into_iter().for_each(|(topic, body)| rig.source.publish(topic, body));
    rig.wait_for_notice("topic refunds: not read, since its rule is not in the layout");
    deliveries(1, || member.printed());
    rig.reshard(6, &[]);
    assert!(deliveries(4, || member.printed()).iter().all(|it| it["key"] == "7"));
}

#[test]
fn a_redrive_names_the_topic_of_letters_that_two_rules_could_read() {
    let solo = with_every_topic();
    solo.edit_config("name: carts, ", "name: carts, key: b}, {name: other, ");
    solo.nsqd.publish("test.dead", r#"{"b":1,"data":[{"order":2}]}"#);
    let _member = solo.run(File::create(solo.scratch.path("out")).unwrap());
    solo.output(&["dead-letters", "redrive"]);
    wait_until("the letter", || solo.output(&["dead-letters", "list"]).contains("different keys"));
    solo.output(&["dead-letters", "redrive", "--topic=refunds"]);
    let got = deliveries(1, || fs::read_to_string(solo.scratch.path("out")).unwrap());
    assert_eq!(json!([got[0]["key"], got[0]["topic"]]), json!(["2", "refunds"]));
}
