//! What commands make of a file with a typo.

use super::super::{Config, HandlerKind, Need, Salvaged};
use super::parse;

const ETCD: &str = "etcd:\n  endpoints: ['e:1']\n  lease_ttl: 9s\n";
const REST: &str = "nsq: {nsqd: ['n:1']}
source: {topics: [in]}
shards: {count: 6}
handler:
  type: http
  url: http://h/
admin:
  listen: a:1
jobs:
- {name: j, run: [x]}
";

fn file(etcd: &str) -> String {
    format!("# A comment.\ncluster: c\n{etcd}{REST}")
}

fn salvage(yaml: &str, need: Need) -> Result<Salvaged, String> {
    Config::salvage("my.yaml", yaml, [], need).map_err(|error| error.to_string())
}

#[test]
fn a_good_file_is_taken_whole() {
    let Salvaged { config, faults, .. } = salvage(&file(ETCD), Need::Stream).unwrap();
    assert_eq!((config, faults), (parse(&file(ETCD), &[]).unwrap(), Vec::new()));
}

#[test]
fn a_typo_costs_only_the_parts_that_it_may_lie_in() {
    for (from, to, left_out, fault) in [
        ("url:", "ulr:", "handler", "handler.ulr: unknown setting"),
        ("  url: http://h/\n", "", "handler", "handler.url: is required"),
        ("  url:", "\turl:", "handler", "not valid YAML"),
        ("  url:", "url:", "handler", "url: unknown setting"),
        ("  url:", "  tls: {ca_file: /absent}\n  url:", "handler", "handler.tls.ca_file"),
        ("handler:", "hanlder:", "handler", "did you mean handler?"),
        ("count: 6", "count: 0", "shards", "shards.count"),
        ("count: 6}", "count: 6", "shards", "not valid YAML"),
        ("shards: {count: 6}\n", "", "shards", "shards: is required"),
        ("topics", "topcis", "source", "did you mean topics?"),
        ("'n:1'", "'n:1", "nsq", "not valid YAML"),
        ("[x]", "[x], schedule: often", "jobs", "jobs[0].schedule"),
        ("[x]", "[cat, /etc/hosts", "jobs", "not valid YAML"),
        ("jobs:", "log: {}\nlog: {}\njobs:", "log", "duplicated key"),
        ("jobs:", "colour: blue\njobs:", "", "colour: unknown setting"),
    ] {
        for etcd in [ETCD, ""] {
            let (good, bad) = (parse(&file(etcd), &[]).unwrap(), file(etcd).replace(from, to));
            let found =
                salvage(&bad, Need::Cluster).unwrap_or_else(|error| panic!("{to}: {error}"));
            assert_eq!(found.left_out.join(" "), left_out, "{to}");
            assert!(
                found.faults.len() == 1 && found.faults[0].contains(fault),
                "{:?}",
                found.faults
            );
            assert_eq!((found.config.etcd, found.config.admin), (good.etcd, good.admin));
            let has_layout = !["nsq", "source", "shards"].contains(&left_out);
            assert_eq!(salvage(&bad, Need::Stream).is_ok(), has_layout, "{to}");
            assert_eq!(salvage(&bad, Need::Jobs).is_ok(), left_out != "jobs", "{to}");
        }
    }
}

#[test]
fn no_command_needs_the_lease_ttl() {
    for (from, to) in [("lease_ttl", "laese_ttl"), ("9s", "9 parsecs")] {
        let found = salvage(&file(ETCD).replace(from, to), Need::Stream).unwrap();
        assert_eq!((found.faults.len(), found.config.etcd.unwrap().endpoints.len()), (1, 1));
    }
}

#[test]
fn several_typos_are_all_named_and_the_handlers_type_is_kept() {
    let bad = file(ETCD).replace("url:", "ulr:").replace("a:1", "a").replace("[x]", "[x");
    let found = salvage(&bad, Need::Stream).unwrap();
    assert_eq!((found.faults.len(), found.left_out), (3, vec!["admin", "handler", "jobs"]));
    assert_eq!(found.config.handler.kind, HandlerKind::Http);
}

#[test]
fn a_typo_that_may_change_which_cluster_is_meant_is_refused() {
    let indented = format!("log:\n  level: warn\n  {}", ETCD.replace("\n  ", "\n    "));
    for (etcd, from, to, fault) in [
        (ETCD, "cluster:", "clutser:", "did you mean cluster?"),
        (ETCD, "cluster: c", "cluster: c d", "cluster: \"c d\" must be"),
        (ETCD, "jobs:", "cluster: d\njobs:", "duplicated key"),
        (ETCD, "jobs:", "cluster_name: d\njobs:", "cluster_name: unknown"),
        (ETCD, "etcd:", "ectd:", "did you mean etcd?"),
        (ETCD, "etcd:", "store:", "store: unknown"),
        (ETCD, "etcd:", "etcd", "not valid YAML"),
        (ETCD, "jobs:", "ETCD.user: u\njobs:", "ETCD: unknown"),
        (ETCD, "jobs:", "tls: {ca_file: x}\njobs:", "tls: unknown"),
        (ETCD, "9s", "9s\n  usr: u", "did you mean user?"),
        (ETCD, "jobs:", "edct: {endpoints: ['other:1']}\njobs:", "edct: unknown"),
        ("", "admin:", "api:", "api: unknown"),
        (ETCD, "\n  endpoints: ['e:1']\n  lease_ttl: 9s", "\nendpoints: ['e:1']", "endpoints: unk"),
        (ETCD, "9s", "9s\n  user: u\n  password: {file: /absent}", "etcd.password"),
        (ETCD, ETCD, &indented, "log.etcd: unknown"),
        (ETCD, "etcd:", "log: {}\n etcd:", "not valid YAML"),
        (ETCD, "etcd:", "log: {}\n#etcd:", "not valid YAML"),
        ("", "listen: a:1", "lisen: a:1", "did you mean listen?"),
        ("", "admin:", "amdin:", "did you mean admin?"),
        ("", "  listen", "listen", "listen: unknown"),
        ("", REST, "", "etcd: is required"),
    ] {
        let error = salvage(&file(etcd).replace(from, to), Need::Cluster).err();
        assert!(error.as_ref().is_some_and(|it| it.contains(fault)), "{to}: {error:?}");
    }
    let variable = [("NSQSHARD_ETDC__ENDPOINTS".to_owned(), "other:1".to_owned())];
    assert!(Config::salvage("my.yaml", &file(ETCD), variable, Need::Cluster).is_err());
}
