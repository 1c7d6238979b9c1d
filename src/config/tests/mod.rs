mod limits;
#[cfg(feature = "cli")]
mod salvage;
mod spellings;

use super::*;
use crate::key::Shard;
use crate::testing::MINIMAL_CONFIG as MINIMAL;

fn parse(yaml: &str, variables: &[(&str, &str)]) -> Result<Config, String> {
    let variables = variables.iter().map(|&(name, value)| (name.to_owned(), value.to_owned()));
    Config::parse("my.yaml", yaml, variables).map_err(|error| error.to_string())
}

#[test]
fn shipped_files_load() {
    for (yaml, shards) in [
        (include_str!("../../../conf/standalone.yaml"), 6),
        (include_str!("../../../conf/dev.yaml"), 6),
        (include_str!("../../../conf/staging.yaml"), 16),
        (include_str!("../../../conf/prod.yaml"), 64),
    ] {
        assert_eq!(parse(yaml, &[]).unwrap().sharding().unwrap().shard_count.get(), shards);
    }
}

#[test]
fn defaults_derive_from_the_cluster_name() {
    let config = parse(&format!("{MINIMAL}admin:\n  # listen: x\n"), &[]).unwrap();
    let sharding = config.sharding().unwrap();
    assert_eq!(config.source_channel(), "c.router");
    assert_eq!(
        (shard_topic(&sharding.shard_topic, Shard(5)), &*sharding.dead_letter_topic),
        ("c.shard.5".to_owned(), "c.dead")
    );
    assert_eq!(sharding.homes[0].http.to_string(), "127.0.0.1:4151");
    assert_eq!(config.msg_timeout(), Duration::from_secs(3));
}

#[test]
fn variables_override_the_file_and_foreign_ones_are_ignored() {
    let variables = [
        ("NSQSHARD_ETCD__ENDPOINTS", "a:1, http://[::1]:2/"),
        ("NSQSHARD_ETCD__LEASE_TTL", "2s"),
        ("NSQSHARD_SHARDS__COUNT", "9"),
        ("NSQSHARD_LEADER_CONSUMES", "never"),
        ("NSQSHARD_PORT", "tcp://10.0.0.1:4180"),
        ("NSQSHARD_SERVICE_HOST", "10.0.0.1"),
        ("NSQSHARD_ADMIN_PORT_4180_TCP", "tcp://10.0.0.1:4180"),
        ("NSQSHARD_EPOCH", "7"),
    ];
    let config = parse(MINIMAL, &variables).unwrap();
    assert_eq!(config.msg_timeout(), Duration::from_secs(1));
    assert_eq!(config.sharding().unwrap().shard_count.get(), 9);
    assert_eq!(config.leader_consumes, LeaderConsumes::Never);
    assert_eq!(config.etcd.unwrap().endpoints[1].to_string(), "[::1]:2");
}

#[test]
fn errors_name_the_file_the_setting_and_what_is_allowed() {
    let long_topic = format!("count: 11, topic: '{}{{shard}}'", "t".repeat(63));
    for (from, to, expected) in [
        (
            "count: 6",
            "cuont: 6",
            "shards.cuont: unknown setting; did you mean count? Allowed: count,",
        ),
        ("shards:", "shard:", "shard: unknown setting; did you mean shards?"),
        ("discard", "stdot", "handler.type: unknown value \"stdot\"; did you mean stdout?"),
        (
            "type: discard",
            "",
            "handler.type: is required; handler.type is stdout, discard, none, http, exec or nsq",
        ),
        ("count: 6", "count: 0", "shards.count: \"0\" must be a whole number above 0"),
        ("discard", "http", "handler.url: is required for this handler.type"),
        ("discard", "http, url: 'localhost:80'", "handler.url: must be an http:// or https:// URL"),
        ("discard", "nsq, listen: 'https://a:1'", "handler.listen: must be host:port, since"),
        ("discard", "nsq, listen: 'me:hush@a:1'", "handler.listen: must be host:port, with no"),
        ("discard", "exec", "handler.run: is required"),
        ("discard", "nsq", "handler.listen: is required"),
        ("discard", "nsq, listen: 'a:1', channel: a b", "handler.channel: \"a b\" must be 1 to"),
        ("[in]", "[c.redrive]", "cluster: \"c.redrive\" is the cluster's own"),
        ("count: 6", "count: 6.5", "shards.count: \"6.5\" must be a whole number"),
        ("count: 6", "count: 5000", "shards.count: 5000 must be from 1 to 1024"),
        ("count: 6", "count: 6, topic: t", "shards.topic: must contain {shard}"),
        (
            "count: 6",
            "count: 6, topic: 't{shard}#ephemeral'",
            "shards.topic: \"t5#ephemeral\" is eph",
        ),
        ("count: 6", &long_topic, "shards.topic: \"ttt"),
        ("[in]", "[c.shard.3]", "source.topics: \"c.shard.3\" must not also be"),
        ("[in]", "[c.dead]", "source.topics: \"c.dead\" must not also be"),
        ("[in]", "[in, in]", "source.topics: lists \"in\" twice"),
        (
            "[in]",
            "[{name: in, key: id}]",
            "source.topics: \"in\" has a key, encoding or compression of its own, which needs shards.format: packed",
        ),
        (
            "[in]",
            "[{name: in, encoding: protobuf}]",
            "source.topics: \"in\" is protobuf, so its key must be field numbers such as \"2.1\", not \"ID\"",
        ),
        (
            "[in]",
            "[{name: in, encoding: mspack}]",
            "source.topics[0].encoding: unknown value \"mspack\"; did you mean msgpack?",
        ),
        ("[in]", "[{key: id}]", "source.topics[0].name: is required"),
        ("[in]", "[{name: in, key: }]", "source.topics[0].key: must be a path, {first_of"),
        (
            "[in]",
            "[in], key: [a, b]",
            "source.key: must be a path, {first_of: [a, b]} or {join: [a, b]}, not a list",
        ),
        (
            "[in]",
            "[in], key: {firstof: [a]}",
            "source.key.firstof: unknown setting; did you mean first_of?",
        ),
        ("[in]", "[in], key: {join: []}", "source.key: must list from 1 to 16 paths"),
        (
            "[in]",
            "[in], key: {join: [a], first_of: [b]}",
            "source.key: must have either first_of or join",
        ),
        (
            "discard",
            "discard, batch: {messages: 10001}",
            "handler.batch.messages: 10001 must be from 1 to 10000",
        ),
        ("discard", "discard, batch: 200", "handler.batch: must hold `name: value` pairs"),
        (
            "discard",
            "discard, rate: 100/s",
            "handler.rate: \"100/s\" must be a number of messages a second",
        ),
        ("discard", "discard, rate: 0", "handler.rate: \"0\" must be a number"),
        ("discard", "nsq, listen: 'a:1', events: true", "handler.events: cannot be told to NSQ"),
        (":4150", "", "nsq.nsqd[0]: \"127.0.0.1\" must be host:port"),
        ("cluster: c", "cluster: c\ndrain_timeout: 5", "drain_timeout: \"5\" must be a duration"),
        ("cluster: c", "cluster: c\nadmin: {token:abc}", "admin: must hold `name: value` pairs"),
        ("cluster: c", "cluster: c\nadmin: {token abc}", "admin: must hold `name: value` pairs"),
        ("cluster: c", "cluster: c\ncluster: d", "not valid YAML"),
    ] {
        let error = parse(&MINIMAL.replace(from, to), &[]).unwrap_err();
        assert!(error.starts_with(&format!("my.yaml: {expected}")), "{error}");
    }
}

#[test]
fn a_bad_variable_is_blamed_instead_of_the_file() {
    for name in [
        "NSQSHARD_SHARDS__COUNT",
        "NSQSHARD_SHARDS__CUONT",
        "NSQSHARD_SHRADS__COUNT",
        "NSQSHARD_SHARDS__",
        "NSQSHARD_SHARDS__TOPIC",
        "NSQSHARD_CLUSTER__NAME",
        "NSQSHARD_NSQ__NSQD[0]",
        "NSQSHARD_JOBS[99999999999]__NAME",
    ] {
        let error = parse(MINIMAL, &[(name, "many")]).unwrap_err();
        assert!(error.starts_with(name), "{error}");
    }
}

const JOBS_ONLY: &str = "cluster: c\netcd: {endpoints: ['e:1']}\njobs: [{name: j, run: [x]}]\n";

#[test]
fn a_file_has_a_whole_stream_or_none() {
    assert!(parse(JOBS_ONLY, &[]).unwrap().sharding().is_none());
    let error = parse(&MINIMAL.replace("shards: {count: 6}", ""), &[]).unwrap_err();
    assert!(error.starts_with("my.yaml: shards: is required"), "{error}");
    assert!(parse("cluster: c", &[]).unwrap_err().starts_with("my.yaml: etcd: is required"));
}

#[test]
fn errors_in_jobs_and_hooks_name_the_setting() {
    for (to, expected) in [
        (
            "[x], schedule: '61 * * * *'}]",
            "jobs[0].schedule: \"61 * * * *\" must be a cron schedule",
        ),
        (
            "[x], schedule: '0 0 30 2 *'}]",
            "jobs[0].schedule: \"0 0 30 2 *\" must be a cron schedule",
        ),
        ("[x], timezone: Berlin}]", "jobs[0].timezone: \"Berlin\" must be an IANA time zone"),
        ("[x], items: 0}]", "jobs[0].items: \"0\" must be a whole number above 0"),
        ("[]}]", "jobs[0].run: must list a program"),
        ("[x]}, {name: j, run: [y]}]", "jobs: lists \"j\" twice"),
        (
            "[x]}]\nleadership: {on_promot: [x]}",
            "leadership.on_promot: unknown setting; did you mean on_promote?",
        ),
    ] {
        let error = parse(&JOBS_ONLY.replace("[x]}]", to), &[]).unwrap_err();
        assert!(error.starts_with(&format!("my.yaml: {expected}")), "{error}");
    }
}

#[test]
fn no_error_quotes_a_secret() {
    for token in ["31337", "[31337]", "{fiel: 31337}", "{31337: x}"] {
        let error = parse(&format!("{MINIMAL}admin: {{token: {token}}}"), &[]).unwrap_err();
        assert!(
            error.starts_with("my.yaml: admin.token: must be") && !error.contains("31337"),
            "{error}"
        );
    }
}

#[test]
fn a_reload_takes_what_is_safe_and_names_the_rest() {
    let changed =
        MINIMAL.replace("type: discard", "type: stdout, concurrency: 3").replace("[in]", "[other]");
    let (next, refused) = parse(MINIMAL, &[]).unwrap().reloaded(&parse(&changed, &[]).unwrap());
    assert_eq!((next.handler.concurrency.get(), next.handler.kind), (3, HandlerKind::Discard));
    assert_eq!((next.source.topics, refused), (vec!["in".to_owned()], vec!["source", "handler"]));
}

#[test]
fn a_reload_of_a_file_with_no_stream_leaves_the_handler_as_it_is() {
    let running = parse(&MINIMAL.replace("discard", "discard, max_attempts: 3"), &[]).unwrap();
    let only_jobs = parse("cluster: c\njobs: [{name: j, run: [x]}]", &[]).unwrap();
    assert_eq!(running.reloaded(&only_jobs).0.handler, running.handler);
}

#[test]
fn a_reload_changes_the_limits_of_batches_but_not_what_the_handler_is_sent() {
    let with = |settings: &str| {
        parse(&MINIMAL.replace("discard", &format!("discard, {settings}")), &[]).unwrap()
    };
    for (old, new, is_taken) in [
        ("batch: {}", "batch: {messages: 5, linger: 0s}, rate: 0.5", true),
        ("batch: {}", "", false),
        ("", "batch: {}", false),
        ("", "events: true", false),
    ] {
        let (next, refused) = with(old).reloaded(&with(new));
        assert_eq!((next, refused.is_empty()), (with(if is_taken { new } else { old }), is_taken));
    }
}

#[test]
fn a_topic_has_a_rule_of_its_own_only_where_it_differs_and_its_path_is_as_written() {
    let topics = "[7, {name: same, key: 2.10}, {name: p, encoding: protobuf}, \
                  {name: m, key: {join: [1.0, 3]}, encoding: msgpack, compression: zstd}], key: 2.10";
    let yaml = MINIMAL.replace("[in]", topics).replace("count: 6", "count: 6, format: packed");
    let source = parse(&yaml, &[]).unwrap().source;
    assert_eq!(source.topics, ["7", "same", "p", "m"]);
    assert_eq!(
        Vec::from_iter(source.topic_rules.values().map(ToString::to_string)),
        [r#"{join: [1.0, 3], separator: ":"} in msgpack with zstd"#, "2.10 in protobuf"]
    );
}

#[test]
fn a_value_of_the_wrong_type_is_told_what_it_should_be() {
    const PAIRS: &str = "must hold `name: value` pairs, with a space after each colon";
    for (line, setting, problem) in [
        ("log: debug", "log", PAIRS),
        ("etcd: []", "etcd", PAIRS),
        ("handler.headers: [a]", "handler.headers", PAIRS),
        ("log: {level: [a]}", "log.level", "must be one of error, warn, info, debug, not a list"),
        ("source.channel: {a: b}", "source.channel", "must be text, not a section"),
        ("nsq.lookupd: 4161", "nsq.lookupd", "must be a list, such as [a, b], not a number"),
        ("jobs: {name: j}", "jobs", "must be a list, with a `- ` before each item"),
        ("shards.count: true", "shards.count", "\"true\" must be a whole number, in digits alone"),
        ("shards.count: 4294967296", "shards.count", "\"4294967296\" is too large"),
        (
            "jobs: [{name: j, run: [x], items: }]",
            "jobs[0].items",
            "must be a whole number, not empty",
        ),
        (
            "jobs: [{name: j, run: [x], rerun_interrupted: y}]",
            "jobs[0].rerun_interrupted",
            "\"y\" must be true or false",
        ),
    ] {
        let error = parse(&format!("{MINIMAL}{line}"), &[]).unwrap_err();
        assert_eq!(error, format!("my.yaml: {setting}: {problem}"));
    }
}

#[test]
fn a_misplaced_secret_is_not_quoted_either() {
    for line in [
        "admin: token:31337",
        "admin: {token:31337}",
        "admin: {token: {{31337}}}",
        "admin: {token: {file: x, 31337: y}}",
        "admin: {token: {file: [31337]}}",
        "handler.headers: Bearer 31337",
        "handler.headers: {Authorization: [31337]}",
        "handler.url: me:31337@host",
        "handler.run: 31337",
    ] {
        let error = parse(&format!("{MINIMAL}{line}"), &[]).unwrap_err();
        assert!(!error.contains("31337"), "{error}");
    }
}

#[test]
fn a_no_break_space_is_pointed_out() {
    let error = parse(&MINIMAL.replacen(": ", ":\u{a0}", 1), &[]).unwrap_err();
    assert!(error.ends_with("; line 1 has a no-break space after a colon"), "{error}");
}
