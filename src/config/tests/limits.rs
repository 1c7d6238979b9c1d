//! Small inputs that would grow large.

use super::{MINIMAL, parse};

fn numbered(count: usize, line: impl Fn(usize) -> String) -> String {
    (0..count).map(line).collect()
}

#[test]
fn a_file_that_would_exhaust_memory_or_stack_is_refused_with_a_short_error() {
    let chain = |count, each: &str| {
        let line = |n| format!("a{0}: &a{0} [{1}]\n", n + 1, each.replace('*', &format!("*a{n}")));
        format!("a0: &a0 x\n{}", numbered(count, line))
    };
    let long = "x".repeat(100_000);
    for (yaml, expected) in [
        (chain(9, &"* ,".repeat(9)), "more than 100000 values, once its anchors and aliases"),
        (chain(100, "*"), "nested more than 32 deep, at line 33"),
        (format!("a: &a {long}\nb: [{}]", "*a ,".repeat(10_000)), "more than 2 MiB of text"),
        (format!("a: {}{long}{}", "&a [".repeat(30), "]".repeat(30)), "more than 2 MiB of text"),
        ("- ".repeat(20_000), "nested more than 32 deep, at line 1"),
        ("? ".repeat(20_000), "nested more than 32 deep"),
        (numbered(1000, |n| format!("{}a:\n", " ".repeat(n))), "nested more than 32 deep"),
        (format!("a: {}{}", "[".repeat(200), "]".repeat(200)), "nested more than 32 deep"),
        (format!("a: {}", "[".repeat(20_000)), "recursion limit exceeded"),
        (format!("a: {}", "{a: ".repeat(20_000)), "nested more than 32 deep"),
        (format!("[{}]", "a,".repeat(500_000)), "more than 100000 commas and brackets"),
        ("---\n".repeat(200_000), "more than 100000 values"),
        (numbered(20_000, |n| format!("a{n}[10000]: 1\n")), "with their list indexes, make more"),
        (format!("? {}a\n: 1", "a.".repeat(100_000)), "unknown setting"),
        (format!("{MINIMAL}log.level: {long}"), "xxx\"; Allowed: error"),
    ] {
        let error = parse(&yaml, &[]).unwrap_err();
        assert!(error.contains(expected) && error.len() < 1500, "{expected}: {error:.2000}");
    }
}

#[test]
fn so_are_such_variables() {
    let names = Vec::from_iter((0..20).map(|n| format!("NSQSHARD_JOBS[{n}]__RUN[10000]")));
    let many = Vec::from_iter(names.iter().map(|name| (name.as_str(), "x")));
    assert!(parse(MINIMAL, &many).unwrap_err().starts_with("NSQSHARD_*: the names, with their"));
    let deep = format!("NSQSHARD_{}A", "A__".repeat(40_000));
    assert!(parse(MINIMAL, &[(&deep, "x")]).unwrap_err().contains("names no setting"));
}

#[test]
fn the_most_jobs_may_share_a_long_command() {
    let first = format!("- {{name: first, run: &run [{}]}}\n", "argument, ".repeat(500));
    let rest = numbered(99, |n| format!("- {{name: j{n}, run: *run}}\n"));
    let config = parse(&format!("{MINIMAL}jobs:\n{first}{rest}"), &[]).unwrap();
    assert_eq!(config.jobs[99].run.len(), 500);
}
