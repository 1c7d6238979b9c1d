//! Certificates, and servers that ask for them and for passwords.

use std::collections::BTreeMap;
use std::fs;
use std::net::TcpStream;
use std::sync::Arc;

use axum::extract::Query;
use axum::http::StatusCode;
use axum::{Json, Router};
use base64::prelude::{BASE64_STANDARD, Engine};
use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};
use reqwest::blocking::Response;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::server::WebPkiClientVerifier;
use rustls::{RootCertStore, ServerConfig};
use serde_json::{Value, json};
use tokio::net::TcpListener;
use tokio::runtime::Runtime;
use tokio_rustls::TlsAcceptor;

use super::process::{Process, Scratch, free_address, tool};
use super::{HTTP, wait_for, wait_until};

/// Writes a new CA as `<set>-ca.pem`, and under it `<set>-server` and `<set>-client`, each as
/// `.pem` and `.key`. The server's is for 127.0.0.1, and the client's common name is `member`.
pub fn issue(scratch: &Scratch, set: &str) {
    let named = |name: &str| {
        let mut params = CertificateParams::new(["127.0.0.1".to_owned()]).unwrap();
        params.distinguished_name.push(DnType::CommonName, name);
        params
    };
    let mut ca = named(set);
    ca.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    let ca = CertifiedIssuer::self_signed(ca, KeyPair::generate().unwrap()).unwrap();
    scratch.write(&format!("{set}-ca.pem"), ca.pem());
    for (role, name) in [("server", "server"), ("client", "member")] {
        let key = KeyPair::generate().unwrap();
        scratch
            .write(&format!("{set}-{role}.pem"), named(name).signed_by(&key, &ca).unwrap().pem());
        scratch.write(&format!("{set}-{role}.key"), key.serialize_pem());
    }
}

/// The servers below run in the scratch folder, with the set `our`.
fn serve(scratch: &Scratch, program: &'static str, flags: &str, address: &str) -> Process {
    let mut command = tool(program);
    command.current_dir(scratch.path("")).args(flags.split_whitespace()).arg("--log-level=warn");
    let process = Process::start(&mut command, scratch.path(&format!("{program}.log")));
    wait_until("a server to listen", || TcpStream::connect(address).is_ok());
    process
}

pub struct Nsqd {
    pub tcp: String,
    pub http: String,
    pub https: String,
    auth: String,
    _auth_server: Runtime,
}

impl Nsqd {
    /// Starts only its auth server, which grants everything to whoever knows the file `granted`.
    pub fn new(scratch: &Scratch) -> Self {
        let granted = scratch.path("granted");
        let check = async move |Query(asked): Query<BTreeMap<String, String>>| {
            let all =
                json!({"topic": ".*", "channels": [".*"], "permissions": ["subscribe", "publish"]});
            let knows = asked["secret"] == fs::read_to_string(&granted).unwrap();
            knows
                .then(|| Json(json!({"ttl": 1, "authorizations": [all]})))
                .ok_or(StatusCode::FORBIDDEN)
        };
        let [tcp, http, https, auth] = std::array::from_fn(|_| free_address());
        let _auth_server = serve_http(&auth, Router::new().fallback(check));
        Self { tcp, http, https, auth, _auth_server }
    }

    pub fn start(&self, scratch: &Scratch) -> Process {
        let Self { tcp, http, https, auth, .. } = self;
        let flags = format!(
            "--tcp-address={tcp} --http-address={http} --https-address={https} \
             --auth-http-address={auth} --tls-required=true --tls-client-auth-policy=require-verify \
             --tls-cert=our-server.pem --tls-key=our-server.key --tls-root-ca-file=our-ca.pem"
        );
        serve(scratch, "nsqd", &flags, https)
    }
}

pub struct Etcd {
    pub https: String,
    /// For the test's own calls.
    plain: String,
    peer: String,
}

impl Etcd {
    pub fn new() -> Self {
        Self { https: free_address(), plain: free_address(), peer: free_address() }
    }

    /// Its tokens are JWTs, since the simple kind does not expire while it is in use.
    pub fn start(&self, scratch: &Scratch) -> Process {
        self.start_program("etcd", scratch)
    }

    pub fn start_program(&self, program: &'static str, scratch: &Scratch) -> Process {
        let Self { https, plain, peer } = self;
        let flags = format!(
            "--listen-client-urls=https://{https},http://{plain} --advertise-client-urls=https://{https} \
             --listen-peer-urls=http://{peer} --initial-advertise-peer-urls=http://{peer} \
             --initial-cluster=default=http://{peer} --unsafe-no-fsync --client-cert-auth \
             --cert-file=our-server.pem --key-file=our-server.key --trusted-ca-file=our-ca.pem \
             --auth-token=jwt,priv-key=our-server.key,sign-method=HS256,ttl=2s"
        );
        serve(scratch, program, &flags, https)
    }

    /// The users `member` and `app` may use the prefix of the cluster `test`, and nothing else.
    pub fn enable_auth(&self, password: &str) {
        let [key, range_end] =
            ["/nsqshard/test/", "/nsqshard/test0"].map(|key| BASE64_STANDARD.encode(key));
        let perm = json!({"permType": "READWRITE", "key": key, "range_end": range_end});
        self.administer("role/add", json!({"name": "test"}));
        self.administer("role/grant", json!({"name": "test", "perm": perm}));
        for (name, password, role) in
            [("root", "root", "root"), ("app", password, "test"), ("member", "unused", "test")]
        {
            self.administer("user/add", json!({"name": name, "password": password}));
            self.administer("user/grant", json!({"user": name, "role": role}));
        }
        self.administer("enable", json!({}));
    }

    #[track_caller]
    pub fn administer(&self, path: &str, request: Value) {
        self.call_as_root(&format!("auth/{path}"), &request);
    }

    pub fn put(&self, key: &str, value: &str) {
        let [key, value] = [key, value].map(|text| BASE64_STANDARD.encode(text));
        self.call_as_root("kv/put", &json!({"key": key, "value": value}));
    }

    /// Waits until every token that has been issued so far has expired.
    #[track_caller]
    pub fn wait_for_tokens_to_expire(&self) {
        let newest = wait_for("a token", || self.log_in_as_root());
        wait_until("a token to be refused", || {
            let answer = self.post("kv/range", Some(&newest), &json!({"key": "AA=="}));
            answer.is_some_and(|it| it.status() == StatusCode::UNAUTHORIZED)
        });
    }

    /// Waits for a heartbeat that the only member began after this call.
    #[track_caller]
    pub fn wait_for_heartbeat(&self) {
        let [key, range_end] =
            ["beats/", "beats0"].map(|it| BASE64_STANDARD.encode(format!("/nsqshard/test/{it}")));
        let writes = || {
            let found = self.call_as_root("kv/range", &json!({"key": key, "range_end": range_end}));
            found["kvs"][0]["version"].as_str().expect("a member").parse::<u64>().unwrap()
        };
        // The first may be under way already.
        let second = writes() + 2;
        wait_until("a heartbeat", || writes() >= second);
    }

    #[track_caller]
    fn call_as_root(&self, path: &str, request: &Value) -> Value {
        wait_for(path, || {
            let answer = self.post(path, self.log_in_as_root().as_deref(), request)?;
            answer.error_for_status().ok()?.json().ok()
        })
    }

    /// There is no token before [`Self::enable_auth`].
    fn log_in_as_root(&self) -> Option<String> {
        let root = json!({"name": "root", "password": "root"});
        let answer: Value = self.post("auth/authenticate", None, &root)?.json().ok()?;
        answer["token"].as_str().map(str::to_owned)
    }

    fn post(&self, path: &str, token: Option<&str>, request: &Value) -> Option<Response> {
        let call = HTTP.post(format!("http://{}/v3/{path}", self.plain)).json(request);
        token.into_iter().fold(call, |call, it| call.header("authorization", it)).send().ok()
    }
}

/// Serves until the runtime is dropped.
pub fn serve_http(address: &str, routes: Router) -> Runtime {
    let runtime = Runtime::new().unwrap();
    let listener = runtime.block_on(TcpListener::bind(address)).unwrap();
    runtime.spawn(axum::serve(listener, routes).into_future());
    runtime
}

/// Ends mutual TLS at `address` in front of `backend`, until the runtime is dropped.
pub fn tls_proxy(scratch: &Scratch, address: &str, backend: &str) -> Runtime {
    let certificate = |name| CertificateDer::from_pem_file(scratch.path(name)).unwrap();
    let (provider, mut roots) = (Arc::new(provider()), RootCertStore::empty());
    roots.add(certificate("our-ca.pem")).unwrap();
    let clients = WebPkiClientVerifier::builder_with_provider(roots.into(), Arc::clone(&provider));
    let key = PrivateKeyDer::from_pem_file(scratch.path("our-server.key")).unwrap();
    let config = ServerConfig::builder_with_provider(provider)
        .with_safe_default_protocol_versions()
        .unwrap()
        .with_client_cert_verifier(clients.build().unwrap())
        .with_single_cert(vec![certificate("our-server.pem")], key);
    let (acceptor, backend) = (TlsAcceptor::from(Arc::new(config.unwrap())), backend.to_owned());
    let runtime = Runtime::new().unwrap();
    let listener = runtime.block_on(TcpListener::bind(address)).unwrap();
    runtime.spawn(async move {
        while let Ok((client, _)) = listener.accept().await {
            let (client, backend) = (acceptor.accept(client), backend.clone());
            tokio::spawn(async move {
                let mut client = client.await?;
                let mut backend = tokio::net::TcpStream::connect(backend).await?;
                tokio::io::copy_bidirectional(&mut client, &mut backend).await
            });
        }
    });
    runtime
}

#[allow(deprecated, reason = "the product uses this one")]
pub fn provider() -> rustls::crypto::CryptoProvider {
    rustls::crypto::ring::default_provider()
}
