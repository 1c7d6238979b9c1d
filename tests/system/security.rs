//! TLS and passwords to every server: right, wrong and rotated.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::process::Command;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use serde_json::json;

use crate::support::metrics::metric;
use crate::support::outcome::Outcome;
use crate::support::process::{NSQSHARD, Process, Scratch, free_address};
use crate::support::secure::{Etcd, Nsqd, issue, serve_http, tls_proxy};
use crate::support::{get, servers, wait_for, wait_until};

/// Every secret here starts with this, and no output may hold it.
const HUSH: &str = "hush";
const TLS: &str = "tls: {ca_file: our-ca.pem, cert_file: our-client.pem, key_file: our-client.key}";
/// Wrong `tls` settings, and what the user must be told.
const WRONG_TLS: [(&str, &str); 3] = [
    (
        "tls: {ca_file: other-ca.pem, cert_file: our-client.pem, key_file: our-client.key}",
        "the server's certificate is not signed by a trusted CA",
    ),
    (
        "tls: {ca_file: our-ca.pem, cert_file: other-client.pem, key_file: other-client.key}",
        "the server refused the client certificate",
    ),
    ("tls: {ca_file: our-ca.pem}", "the server requires a client certificate"),
];
const SECRET: &str = "auth_secret: {file: secret}";
const PASSWORD: &str = "user: app, password: {file: secret}";

/// A folder with two sets of certificates and a secret, in which members run.
struct Site {
    scratch: Scratch,
}

struct Member {
    process: Process,
    admin: String,
}

impl Site {
    fn new() -> Self {
        let site = Self { scratch: Scratch::new() };
        issue(&site.scratch, "other");
        site.rotate("hush-1");
        site
    }

    fn rotate(&self, secret: &str) {
        issue(&self.scratch, "our");
        self.scratch.write("granted", secret);
        self.scratch.write("secret", format!("{secret}\n"));
    }

    /// Each argument is the inside of that section. With no `etcd`, members run standalone.
    fn configure(&self, etcd: &str, nsq: &str, handler: &str) {
        let etcd = if etcd.is_empty() { String::new() } else { format!("etcd: {{{etcd}}}") };
        let config = format!(
            "cluster: test\n{etcd}\nnsq: {{{nsq}}}\nhandler: {{{handler}}}\nsource: {{topics: [in]}}\n\
             shards: {{count: 2}}\nlog: {{level: debug}}\n"
        );
        self.scratch.write("nsqshard.yaml", config);
    }

    fn command(&self, arguments: &str) -> Command {
        let mut command = Command::new(NSQSHARD);
        command.current_dir(self.scratch.path("")).args(arguments.split(' '));
        command
    }

    fn run(&self, flag: &str) -> Member {
        let admin = free_address();
        let out = File::options().create(true).append(true).open(self.scratch.path("out"));
        let mut command = self.command(&format!("run {flag} --admin {admin}"));
        let log = self.scratch.path(&format!("{admin}.log"));
        Member { process: Process::start(command.stdout(out.unwrap()), log), admin }
    }

    #[track_caller]
    fn succeeds(&self, arguments: &str) {
        self.command(arguments).succeeds();
    }

    #[track_caller]
    fn fails(&self, arguments: &str, cause: &str) {
        let said = self.command(arguments).fails(cause);
        assert!(!said.contains(HUSH), "{said}");
    }

    #[track_caller]
    fn wait_for_health(&self, member: &Member) {
        let mut doctor = self.command("doctor");
        doctor.env("NSQSHARD_ADMIN__LISTEN", &member.admin);
        wait_until("no finding", || doctor.output().unwrap().stdout == b"0 faults, 0 warnings\n");
    }

    /// Waits until the `stdout` handlers have printed `count` deliveries, none of them twice.
    #[track_caller]
    fn wait_for_deliveries(&self, count: usize) {
        let out = wait_for("the deliveries", || {
            let out = fs::read_to_string(self.scratch.path("out")).ok()?;
            (out.matches('\n').count() >= count).then_some(out)
        });
        let name = |line| {
            let delivery: serde_json::Value = serde_json::from_str(line).unwrap();
            format!("{} {}", delivery["shard"], delivery["id"])
        };
        assert_eq!(out.lines().count(), count);
        assert_eq!(out.lines().map(name).collect::<BTreeSet<_>>().len(), count);
    }
}

impl Member {
    #[track_caller]
    fn complains(self, cause: &str) {
        self.process.wait_for_log(cause);
        self.keeps_the_secrets();
    }

    #[track_caller]
    fn keeps_the_secrets(&self) {
        let status = get(&self.admin, "/v1/status").unwrap_or_default();
        let said = status + &self.process.log();
        assert!(!said.contains(HUSH), "{said}");
    }
}

#[test]
fn messages_flow_through_a_secured_nsqd_before_and_after_rotation() {
    let site = Site::new();
    let nsqd = Nsqd::new(&site.scratch);
    let mut server = nsqd.start(&site.scratch);
    let Nsqd { tcp, http, https, .. } = &nsqd;
    let home = |http: &str| format!("nsqd: [{{tcp: '{tcp}', http: '{http}'}}], {TLS}, {SECRET}");
    site.configure("", &home(http), "type: stdout");
    let mut member = site.run("--standalone");
    site.wait_for_health(&member);
    // Large enough to fill the socket, so that TLS is left holding the end of a write.
    site.succeeds("load --count 40 --size 300000");
    site.wait_for_deliveries(40);

    // A restart would deliver again what nsqd has yet to see finished.
    wait_until("an empty backlog", || {
        get(&member.admin, "/v1/status").is_some_and(|status| {
            let status: serde_json::Value = serde_json::from_str(&status).unwrap();
            status["shards"].as_array().unwrap().iter().all(|shard| shard["backlog"] == 0)
        })
    });
    server.terminate();
    site.rotate("hush-2");
    let _server = nsqd.start(&site.scratch);
    site.configure("", &home(&format!("https://{https}")), "type: stdout");
    site.succeeds("load --count 500");
    site.wait_for_deliveries(540);
    member.keeps_the_secrets();
    assert!(member.process.terminate().success());
}

#[test]
fn what_nsqd_refuses_is_named() {
    let site = Site::new();
    let nsqd = Nsqd::new(&site.scratch);
    let _server = nsqd.start(&site.scratch);
    let complains = |tcp: &str, http: &str, settings: &str, cause: &str| {
        let nsq = format!("nsqd: [{{tcp: '{tcp}', http: '{http}'}}], {settings}");
        site.configure("", &nsq, "type: stdout");
        site.run("--standalone").complains(cause);
    };
    let (tcp, http) = (&nsqd.tcp, &nsqd.http);
    complains(tcp, http, SECRET, "nsqd requires TLS; set nsq.tls");
    complains(tcp, http, TLS, "nsqd requires AUTH; set nsq.auth_secret");
    complains(tcp, http, &format!("{TLS}, auth_secret: hush-0"), "check nsq.auth_secret");

    // With the HTTP side of an open nsqd, it is the TCP port that refuses.
    let open = servers::nsqd(&site.scratch, "open", &[]);
    for (tls, cause) in WRONG_TLS {
        complains(tcp, &open.http, tls, cause);
        complains(tcp, http, tls, cause);
    }
    let misnamed = tcp.replace("127.0.0.1", "localhost");
    complains(&misnamed, &open.http, TLS, "not valid for name \"localhost\"");
    complains(&open.tcp, &open.http, TLS, "nsq.tls is set, but nsqd offers no TLS");
}

#[test]
fn a_member_keeps_its_lease_while_tokens_expire_and_the_password_changes() {
    let (site, etcd) = (Site::new(), Etcd::new());
    let mut server = etcd.start(&site.scratch);
    let nsqd = servers::nsqd(&site.scratch, "nsqd", &[]);
    let settings = format!("endpoints: ['{}'], {TLS}, {PASSWORD}", etcd.https);
    site.configure(&settings, &format!("nsqd: [{}]", nsqd.as_yaml()), "type: stdout");
    let member = site.run("--id=a");
    site.succeeds("load --count 10");
    site.wait_for_deliveries(10);

    etcd.enable_auth("hush-1");
    etcd.wait_for_heartbeat();
    let outlive_a_token = || {
        etcd.wait_for_tokens_to_expire();
        etcd.wait_for_heartbeat();
    };
    outlive_a_token();
    outlive_a_token();
    assert!(!member.process.log().contains("invalid auth token"));
    site.scratch.write("secret", "hush-2");
    etcd.administer("user/changepw", json!({"name": "app", "password": "hush-2"}));
    outlive_a_token();
    // Only through its watch can the leader see this one, and hand it the shards.
    let follower = site.run("--id=b");
    wait_until("the shards to move", || {
        let status = site.command("status --json").output().unwrap().stdout;
        let status: serde_json::Value = serde_json::from_slice(&status).unwrap_or_default();
        status["members"][1]["shards"] == json!([0, 1])
    });
    assert_eq!(member.process.log().matches("joined the cluster").count(), 1);
    // Over TLS too, a subscription can prove that nsqd took its last commands.
    member.process.wait_for_log("shard 0: released mark=Clean");
    site.wait_for_health(&member);
    drop(follower);

    server.kill();
    site.rotate("hush-2");
    let _server = etcd.start(&site.scratch);
    site.succeeds("load --count 10");
    site.wait_for_deliveries(20);
    member.keeps_the_secrets();
}

#[test]
fn doctor_reads_an_etcd_that_gives_its_status_to_root_alone() {
    let (site, etcd) = (Site::new(), Etcd::new());
    let _server = etcd.start_program("etcd-3.6.11", &site.scratch);
    etcd.enable_auth("hush-1");
    let nsqd = servers::nsqd(&site.scratch, "nsqd", &[]);
    let settings = format!("endpoints: ['{}'], {TLS}, {PASSWORD}", etcd.https);
    site.configure(&settings, &format!("nsqd: [{}]", nsqd.as_yaml()), "type: stdout");
    let member = site.run("--id=a");
    site.wait_for_health(&member);
    // This takes the size of its database.
    wait_until("an estimate", || {
        etcd.put("another tenant", &"x".repeat(100_000));
        metric(&member.admin, "etcd_days_left") < 999.0
    });
}

#[test]
fn a_certificate_or_secret_whose_read_hangs_is_named_and_holds_up_nothing_else() {
    let site = Site::new();
    let nsqd = Nsqd::new(&site.scratch);
    let mut server = nsqd.start(&site.scratch);
    let nsq = format!("nsqd: [{{tcp: '{}', http: '{}'}}], {TLS}, {SECRET}", nsqd.tcp, nsqd.http);
    site.configure("", &nsq, "type: stdout");
    let member = site.run("--standalone");
    site.wait_for_health(&member);
    for name in ["secret", "our-client.key"] {
        let path = site.scratch.path(name);
        server.kill();
        server = nsqd.start(&site.scratch);
        server.freeze();
        fs::remove_file(&path).unwrap();
        Command::new("mkfifo").arg(&path).succeeds();
        server.signal(rustix::process::Signal::CONT);
        wait_until("the file to be named", || {
            let status = get(&member.admin, "/v1/status").unwrap();
            status.contains(&format!("{name}: no answer in time"))
        });
    }
}

#[test]
fn what_etcd_refuses_is_named() {
    let (site, etcd) = (Site::new(), Etcd::new());
    let _server = etcd.start(&site.scratch);
    etcd.enable_auth("hush-1");
    let nsqd = servers::nsqd(&site.scratch, "nsqd", &[]);
    let configure = |endpoint: &str, settings: &str| {
        let etcd = format!("endpoints: ['{endpoint}'], lease_ttl: 20s, {settings}");
        site.configure(&etcd, &format!("nsqd: [{}]", nsqd.as_yaml()), "type: stdout");
    };
    for (tls, cause) in WRONG_TLS {
        configure(&etcd.https, &format!("{tls}, {PASSWORD}"));
        site.fails("status", cause);
    }
    configure(&etcd.https, PASSWORD);
    site.fails("status", "set etcd.tls");
    configure(&etcd.https.replace("127.0.0.1", "localhost"), TLS);
    site.fails("status", "not valid for name \"localhost\"");
    configure(&etcd.https, &format!("{TLS}, user: app, password: hush-0"));
    site.fails("status", "invalid user ID or password");
    site.run("--id=a").complains("invalid user ID or password");

    // With no password, the certificate's common name is the user.
    configure(&format!("https://{}", etcd.https), TLS);
    site.run("--id=a").process.wait_for_log("joined the cluster");
}

#[test]
fn the_handler_is_called_over_https_and_a_refused_certificate_costs_no_attempt() {
    let (site, calls) = (Site::new(), Arc::new(AtomicUsize::new(0)));
    let (address, backend, count) = (free_address(), free_address(), Arc::clone(&calls));
    let handle = async move || _ = count.fetch_add(1, SeqCst);
    let _worker = serve_http(&backend, axum::Router::new().fallback(handle));
    let proxy = tls_proxy(&site.scratch, &address, &backend);
    let nsqd = servers::nsqd(&site.scratch, "nsqd", &[]);
    let run = |tls: &str| {
        let handler =
            format!("type: http, url: 'https://me:hush@{address}/', max_attempts: 1, {tls}");
        site.configure("", &format!("nsqd: [{}]", nsqd.as_yaml()), &handler);
        site.run("--standalone --id=a")
    };
    WRONG_TLS.into_iter().for_each(|(tls, cause)| run(tls).complains(cause));
    let member = run(TLS);
    site.succeeds("load --count 10");
    wait_until("ten calls", || calls.load(SeqCst) == 10 && nsqd.backlog("") == 0);

    drop(proxy);
    for file in ["client.pem", "client.key"] {
        let path = |set| site.scratch.path(&format!("{set}-{file}"));
        fs::copy(path("other"), path("our")).unwrap();
    }
    let proxy = tls_proxy(&site.scratch, &address, &backend);
    site.succeeds("load --count 10");
    member.process.wait_for_log("the server refused the client certificate");
    wait_until("a refused call", || metric(&member.admin, "handler_failures_total") > 0.0);

    // A call that the proxy's restart cut short would rightly cost an attempt, so none may be running.
    let steer = |line| site.command(line).env("NSQSHARD_ADMIN__LISTEN", &member.admin).succeeds();
    steer("cordon a");
    drop(proxy);
    site.rotate("hush-2");
    let _proxy = tls_proxy(&site.scratch, &address, &backend);
    steer("uncordon a");
    wait_until("ten more calls", || calls.load(SeqCst) == 20);
    assert_eq!(nsqd.backlog("test.dead"), 0);
    member.keeps_the_secrets();
}

#[test]
fn sources_are_found_through_a_lookupd_behind_a_proxy() {
    let (site, address) = (Site::new(), free_address());
    let lookupd = servers::lookupd(&site.scratch, "lookupd");
    let _proxy = tls_proxy(&site.scratch, &address, &lookupd.http);
    let [cert, key] = [("cert", "pem"), ("key", "key")].map(|(flag, ending)| {
        format!("--tls-{flag}={}", site.scratch.path(&format!("our-server.{ending}")).display())
    });
    let home = servers::nsqd(&site.scratch, "home", &[&cert, &key]);
    let source = servers::nsqd(
        &site.scratch,
        "source",
        &[&cert, &key, "--lookupd-tcp-address", &lookupd.tcp],
    );
    source.publish("in", r#"{"ID":"k"}"#);
    let run = |tls: &str| {
        // The secret goes unused, since these have no auth server.
        let nsq =
            format!("nsqd: [{}], lookupd: ['https://{address}'], {tls}, {SECRET}", home.as_yaml());
        site.configure("", &nsq, "type: stdout");
        site.run("--standalone")
    };
    run(WRONG_TLS[0].0).complains(&format!("https://{address}/lookup: {}", WRONG_TLS[0].1));
    let _member = run(TLS);
    site.wait_for_deliveries(1);
}

#[test]
fn a_bad_file_stops_start_up_and_is_named_with_its_setting() {
    let (site, nowhere) = (Site::new(), free_address());
    let fails = |etcd: &str, nsq: &str, handler: &str, cause: &str| {
        let (etcd, nsq) =
            (format!("endpoints: ['{nowhere}'], {etcd}"), format!("nsqd: ['{nowhere}'], {nsq}"));
        site.configure(&etcd, &nsq, &format!("type: stdout, {handler}"));
        site.fails("run", cause);
    };
    fails("tls: {ca_file: gone}", "", "", "etcd.tls.ca_file: cannot read gone");
    fails("user: a, password: {file: gone}", "", "", "etcd.password: cannot read gone");
    fails("", "auth_secret: {file: gone}", "", "nsq.auth_secret: cannot read gone");
    fails("", "tls: {ca_file: secret}", "", "nsq.tls.ca_file: secret holds no PEM certificate");
    let keyed = |key| TLS.replace("our-client.key", key);
    fails("", "", &keyed("secret"), "handler.tls.key_file: secret holds no unencrypted PEM key");
    fails("", "", &keyed("other-client.key"), "cannot use other-client.key with our-client.pem");
}
