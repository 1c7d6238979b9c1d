//! Unusual ways to write a setting that version 0.1 takes. Each must keep its meaning.

use super::{JOBS_ONLY, MINIMAL, parse};

/// Adding `unusual` to a small file must give the same settings as adding `plain`.
#[track_caller]
fn assert_same(unusual: &str, plain: &str) {
    let with = |lines| parse(&format!("{MINIMAL}{lines}"), &[]).unwrap();
    assert_eq!(with(unusual), with(plain), "{unusual}");
}

#[test]
fn a_number_or_boolean_where_text_is_wanted_is_written_afresh() {
    for (written, text) in [
        ("5", "5"),
        ("007", "7"),
        ("+1", "1"),
        ("0x10", "16"),
        ("2.10", "2.1"),
        ("1.0", "1"),
        ("1e3", "1000"),
        ("True", "true"),
        ("yes", "yes"),
        ("Null", "Null"),
        ("1_000", "1_000"),
        ("'2.10'", "2.10"),
        ("!!str 007", "007"),
    ] {
        let lines = format!("source.key: {written}\nhandler.run: [sleep, {written}]");
        let config = parse(&format!("{MINIMAL}{lines}"), &[]).unwrap();
        assert_eq!(config.handler.run, ["sleep", text]);
        assert_eq!(config.source.key.to_string(), text);
    }
    assert_eq!(parse(&MINIMAL.replace(": c\n", ": 123\n"), &[]).unwrap().cluster, "123");
    assert_same("handler.headers: {1.50: 2.50}", "handler.headers: {'1.50': '2.5'}");
}

#[test]
fn a_count_is_anything_that_spells_a_whole_number() {
    for count in ["'10'", "' +10 '", "10.0", "1e1", "0xa", "0o12", "010"] {
        let config = parse(&MINIMAL.replace("count: 6", &format!("count: {count}")), &[]).unwrap();
        assert_eq!(config.sharding().unwrap().shard_count.get(), 10, "{count}");
    }
    assert_same("window: {bytes: 2048}", "window: {bytes: 2KiB}");
}

#[test]
fn a_boolean_has_several_spellings() {
    for (spellings, meaning) in [
        (["true", "'TRUE'", "yes", "On", "1", "'1'", "-2", "0.5"], true),
        (["false", "'False'", "NO", "off", "0", "'0'", "-0", "0.0"], false),
    ] {
        for spelling in spellings {
            let yaml = JOBS_ONLY.replace("[x]", &format!("[x], rerun_interrupted: {spelling}"));
            assert_eq!(parse(&yaml, &[]).unwrap().jobs[0].rerun_interrupted, meaning, "{spelling}");
        }
    }
}

#[test]
fn a_name_with_no_value_is_passed_over() {
    for nothing in ["etcd:", "log: {level: ~}", "admin: {}", "admin: []", "unknown: null", "..."] {
        assert_same(nothing, "");
    }
    assert_same("nsq.lookupd: {a:1}", "");
}

#[test]
fn a_top_level_name_may_be_a_path() {
    assert_same("log.level: warn\nlog: {format: json}", "log: {level: warn, format: json}");
    assert_same("jobs[0].name: j\njobs[0].run: a, b", "jobs: [{name: j, run: [a, b]}]");
    assert_same(
        "jobs: [{name: j, run: [a, b]}]\njobs[0].run[-1]: c",
        "jobs: [{name: j, run: [a, c]}]",
    );
}

#[test]
fn a_list_fills_a_section_in_order() {
    assert_same("log: [warn, json]", "log: {level: warn, format: json}");
}

#[test]
fn an_alias_repeats_its_anchor() {
    assert_same(
        "leadership: {on_promote: &hook [a], on_demote: *hook}",
        "leadership: {on_promote: [a], on_demote: [a]}",
    );
}

#[test]
fn variables_create_sections_and_reach_into_lists() {
    let variables = [
        ("NSQSHARD_ADMIN__TOKEN__FILE", "/token"),
        ("NSQSHARD_handler__Headers__X-Team", "007"),
        ("NSQSHARD_JOBS[0]__RERUN_INTERRUPTED", "on"),
        ("NSQSHARD_JOBS[1]__NAME", "k"),
        ("NSQSHARD_JOBS[1]__RUN", "y, z,"),
        ("NSQSHARD_LOG.LEVEL", "warn"),
        ("NSQSHARD_NSQ__LOOKUPD", ""),
    ];
    let before = "admin: {token: abc}\njobs: [{name: j, run: [x]}]\nnsq.lookupd: [a:1]";
    let after = "admin: {token: {file: /token}}\nhandler.headers: {x-team: '007'}\nlog.level: warn
jobs: [{name: j, run: [x], rerun_interrupted: true}, {name: k, run: [y, z]}]";
    assert_eq!(
        parse(&format!("{MINIMAL}{before}"), &variables).unwrap(),
        parse(&format!("{MINIMAL}{after}"), &[]).unwrap()
    );
}

#[test]
fn variables_alone_are_enough() {
    let variables = [("NSQSHARD_CLUSTER", "c"), ("NSQSHARD_ETCD__ENDPOINTS", "e:1")];
    let plain = parse("cluster: c\netcd: {endpoints: [e:1]}", &[]).unwrap();
    assert_eq!(parse("# empty", &variables).unwrap(), plain);
}

#[test]
fn what_only_looks_like_one_of_these_is_refused() {
    for (lines, expected) in [
        ("Log: {level: warn}", "Log: unknown setting; did you mean log?"),
        ("log: {level: Warn}", "log.level: unknown value \"Warn\"; did you mean warn?"),
        ("admin: {token.file: x}", "admin.token.file: unknown setting"),
        ("window: &w {messages: 5}\nrecovery: {<<: *w}", "recovery.<<: unknown setting"),
        ("jobs: [{name: j, run: [x], schedule: }]", "jobs[0].schedule: must be text, not empty"),
        ("jobs[1]: {name: j, run: [x]}", "jobs[0]: must hold `name: value` pairs"),
        ("---\nlog: {}", "not valid YAML: it has 2 documents"),
    ] {
        let error = parse(&format!("{MINIMAL}{lines}"), &[]).unwrap_err();
        assert!(error.starts_with(&format!("my.yaml: {expected}")), "{error}");
    }
}
