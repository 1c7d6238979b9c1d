//! The guards of a requirement, on a real etcd and in memory alike.

use std::net::TcpListener;
use std::process::Stdio;

use tempfile::TempDir;
use tokio::time::Instant;

use super::*;
use crate::key::Shard;
use crate::plan::RoleHolder;
use crate::records::*;
use crate::testing::{Process, incarnation, server};

const DEADLINE: Duration = Duration::from_secs(40);

struct EtcdServer {
    _process: Process,
    config: Config,
    _data: TempDir,
}

impl EtcdServer {
    fn start() -> Self {
        let mut etcd = server("etcd");
        let listeners = [(); 2].map(|()| TcpListener::bind("127.0.0.1:0").unwrap());
        let [client, peer] = listeners.map(|it| it.local_addr().unwrap());
        let data = TempDir::new().unwrap();
        let process = etcd
            .arg(format!("--listen-client-urls=http://{client}"))
            .arg(format!("--advertise-client-urls=http://{client}"))
            .arg(format!("--listen-peer-urls=http://{peer}"))
            .args(["--unsafe-no-fsync", "--log-level=fatal", "--data-dir"])
            .arg(data.path())
            .stderr(Stdio::null())
            .spawn()
            .unwrap();
        // A long TTL makes for long timeouts.
        let etcd = format!("etcd: {{endpoints: ['{client}'], lease_ttl: 60s}}");
        let yaml = format!("{}{etcd}", crate::testing::MINIMAL_CONFIG);
        Self {
            _process: Process(process),
            config: Config::parse("test", &yaml, []).unwrap(),
            _data: data,
        }
    }

    async fn open(&self) -> Cluster {
        let started = Instant::now();
        loop {
            match Cluster::open(&self.config, self.config.etcd.as_ref().unwrap()).await {
                Ok(cluster) => return cluster,
                Err(error) => assert!(started.elapsed() < DEADLINE, "{error}"),
            }
            sleep(PAUSE_AFTER_FAILURE).await;
        }
    }
}

fn capability() -> Capability {
    Capability::supported().pop_first().unwrap()
}

async fn store(cluster: &Cluster, edit: Edit) {
    cluster.update(|_| Ok(Change::unguarded([edit.clone()]))).await.unwrap();
}

/// Writes a member key with no lease. `admin` tells one heartbeat from the next.
async fn heartbeat(cluster: &Cluster, id: &str, admin: &str, is_capable: bool) {
    let capabilities = is_capable.then(capability).into_iter().collect();
    let report = Report { admin: admin.to_owned(), capabilities, ..Report::default() };
    let member = MemberRecord { incarnation: incarnation(id, Lease::NONE.0), report };
    store(cluster, Edit::Member(id.to_owned(), Some(member))).await;
}

async fn grant(cluster: &Cluster, shard: u32, epoch: u64) -> RoleHolder {
    let (me, role, epoch) =
        (incarnation("a", Lease::NONE.0), Role::Shard(Shard(shard)), Epoch(epoch));
    let claim =
        Claim { holder: me.clone(), epoch, tenure: Tenure::Held { inherited: Mark::Clean } };
    store(cluster, Edit::Claim(role, Some(claim))).await;
    RoleHolder { me, role, epoch }
}

fn plan_to_require(cluster: &Cluster, holder: &RoleHolder) -> Prepared {
    let view = cluster.view.borrow();
    view.prepare(holder.require(&view.state, &capability(), 0, |_| true).unwrap())
}

fn plan_to_lift(cluster: &Cluster, holder: &RoleHolder) -> Prepared {
    let view = cluster.view.borrow();
    view.prepare(holder.lift(&view.state, &capability()).unwrap())
}

async fn applies(cluster: &Cluster, change: Prepared) -> bool {
    cluster.clone().commit(vec![change]).await.unwrap()
}

async fn in_both_stores(scenario: impl AsyncFn(&Cluster, RoleHolder)) {
    let server = EtcdServer::start();
    for cluster in [Cluster::in_memory(), server.open().await] {
        heartbeat(&cluster, "a", "first", true).await;
        scenario(&cluster, grant(&cluster, 0, 1).await).await;
    }
}

#[tokio::test]
async fn a_member_that_joins_after_the_view_is_never_missed() {
    in_both_stores(async |cluster, holder| {
        let planned = plan_to_require(cluster, &holder);
        heartbeat(cluster, "old", "first", false).await;
        assert!(!applies(cluster, planned).await);
        let refusal = cluster.require(&holder, &capability()).await.unwrap_err();
        assert!(refusal.to_string().ends_with("is missing on old"), "{refusal}");
        assert!(cluster.state().requirements.is_empty());

        store(cluster, Edit::Member("old".to_owned(), None)).await;
        cluster.require(&holder, &capability()).await.unwrap();
        assert_eq!(cluster.state().requirements[&capability()][&holder.role].version, VERSION);
        cluster.lift(&holder, &capability()).await.unwrap();
        assert!(cluster.state().requirements.is_empty());
    })
    .await;
}

#[tokio::test]
async fn a_heartbeat_is_no_join_but_a_restart_under_the_same_id_is() {
    in_both_stores(async |cluster, holder| {
        heartbeat(cluster, "b", "first", true).await;
        let planned = plan_to_require(cluster, &holder);
        heartbeat(cluster, "b", "second", true).await;
        assert!(applies(cluster, planned).await);

        cluster.lift(&holder, &capability()).await.unwrap();
        let planned = plan_to_require(cluster, &holder);
        store(cluster, Edit::Member("b".to_owned(), None)).await;
        heartbeat(cluster, "b", "rolled back", false).await;
        assert!(!applies(cluster, planned).await);
    })
    .await;
}

#[tokio::test]
async fn a_delayed_lift_fails_after_a_new_requirement_or_a_new_grant() {
    in_both_stores(async |cluster, holder| {
        assert!(applies(cluster, plan_to_require(cluster, &holder)).await);
        let delayed = plan_to_lift(cluster, &holder);
        cluster.require(&holder, &capability()).await.unwrap();
        assert!(!applies(cluster, delayed).await);

        let delayed = plan_to_lift(cluster, &holder);
        let successor = grant(cluster, 0, 2).await;
        assert!(!applies(cluster, delayed).await);
        cluster.lift(&successor, &capability()).await.unwrap();
        assert!(cluster.state().requirements.is_empty());
    })
    .await;
}

#[tokio::test]
async fn a_locked_out_member_counts_again_once_the_last_requirement_is_lifted() {
    in_both_stores(async |cluster, first| {
        let second = grant(cluster, 1, 1).await;
        cluster.require(&first, &capability()).await.unwrap();
        heartbeat(cluster, "old", "first", false).await;
        cluster.require(&second, &capability()).await.unwrap();
        cluster.lift(&second, &capability()).await.unwrap();

        let planned = plan_to_require(cluster, &second);
        cluster.lift(&first, &capability()).await.unwrap();
        assert!(!applies(cluster, planned).await);
        assert!(cluster.require(&second, &capability()).await.is_err());
    })
    .await;
}
