"""Real members, in the image, started from what the API server stores."""

import base64
import json
import secrets
import socket
from pathlib import Path

import pytest
from kube import Release
from processes import http, run, wait_for
from rig import ETCD_NAMES, Image, Rig, assert_each_once_in_order, wait_until_settled


def test_losing_the_servers_fails_readiness_but_not_liveness(
    rig: Rig, image: Image, release: Release
) -> None:
    release.install("dev")
    (pod,) = release.start_pods(rig, image, 1)
    wait_for("liveness with no server", lambda: pod.probe("liveness") == 200)
    assert pod.probe("readiness") == 503
    servers = [rig.etcd(2379), rig.nsq(0)]
    wait_for("readiness", lambda: pod.probe("readiness") == 200)
    assert wait_until_settled([pod])["leader"] == pod.id

    for server in servers:
        server.kill()

    def unready() -> bool:
        assert pod.probe("liveness") == 200
        return pod.probe("readiness") == 503

    wait_for("the lease to end", unready)
    assert pod.probe("liveness") == 200
    assert pod.delete() == 0


def test_replacing_every_pod_under_load_costs_nothing(
    rig: Rig, image: Image, release: Release
) -> None:
    rig.etcd(2379)
    rig.nsq(0)
    deliveries = rig.worker()
    # A busy machine can starve a debug build out of a short lease, and that is a crash.
    config = {"etcd": {"lease_ttl": "60s"}}
    release.install("staging", config=config, secrets={"adminToken": None})
    pods = release.start_pods(rig, image, 3)
    wait_until_settled(pods)
    load = rig.start(
        "load", *pods[0].prefix, "nsqshard", "load", "--count=3000", "--rate=150"
    )
    wait_for("the first message", lambda: deliveries)
    for old in pods:
        release.start_pods(rig, image, 1)
        wait_for("the new pod", lambda: release.pods[-1].probe("readiness") == 200)
        assert old is not pods[0] or load.child.poll() is None, "the load ended early"
        assert old.delete() == 0
    assert load.child.wait(60) == 0
    wait_for("the messages", lambda: len(deliveries) >= 3000)
    assert_each_once_in_order(deliveries)
    assert len(deliveries) == 3000


@pytest.mark.parametrize(
    ("pod_ip", "has_ipv6", "listen"),
    [
        ("127.0.2.1", True, "0.0.0.0:4250"),
        ("127.0.2.1", False, "[::]:4250"),
        ("::1", True, "0.0.0.0:4250"),
    ],
)
def test_probes_and_consumers_reach_a_pod_at_its_address(
    rig: Rig, image: Image, release: Release, pod_ip: str, has_ipv6: bool, listen: str
) -> None:
    if not has_ipv6:
        # This setting belongs to the tests' own network namespace.
        switch = Path("/proc/sys/net/ipv6/conf/all/disable_ipv6")
        switch.write_text("1")
        rig.callback(switch.write_text, "0")
    rig.etcd(2379)
    rig.nsq(0)
    release.pod_ip = pod_ip
    release.install("dev", config={"handler": {"type": "nsq", "listen": listen}})
    (pod,) = release.start_pods(rig, image, 1)
    wait_for("liveness", lambda: pod.probe("liveness") == 200)
    wait_for("the lookup route", lambda: pod.get("/lookup?topic=orders")[0] == 200)
    (producer,) = json.loads(pod.get("/lookup?topic=orders")[1])["producers"]
    assert (producer["broadcast_address"], producer["tcp_port"]) == (pod_ip, 4250)
    socket.create_connection((pod_ip, 4250), timeout=10).close()


def test_an_upgraded_configmap_is_reloaded_or_refused(
    rig: Rig, image: Image, release: Release
) -> None:
    rig.etcd(2379)
    rig.nsq(0)
    deliveries = rig.worker()

    def install(**handler: object) -> None:
        config = {"handler": handler}
        release.install("staging", config=config, secrets={"adminToken": None})

    install()
    (pod,) = release.start_pods(rig, image, 1)
    wait_until_settled([pod])

    def refused(value: int) -> bool:
        return f"\nnsqshard_config_refused {value}\n" in pod.get("/metrics")[1]

    install(concurrency="many")
    pod.sync_volumes()
    wait_for("the file to be refused", lambda: refused(1))
    install(headers={"X-Version": "2"})
    pod.sync_volumes()
    wait_for("the file to be taken", lambda: refused(0))
    pod.exec("nsqshard", "load", "--count=1")
    assert wait_for("the message", lambda: deliveries)[0]["headers"]["x-version"] == "2"


def test_production_values_reach_a_secured_etcd(
    rig: Rig, image: Image, release: Release
) -> None:
    password, token = secrets.token_hex(), secrets.token_hex()
    release.add_secret("nsqshard-etcd-tls", secured_etcd(rig, password))
    release.add_secret("nsqshard-etcd", {"password": password})
    release.add_secret("nsqshard-admin", {"token": token})
    rig.nsq(0)
    rig.nsq(1)
    deliveries = rig.worker()
    release.install("prod")
    pods = release.start_pods(rig, image, 3)
    status = wait_until_settled(pods)
    assert {it["id"] for it in status["members"]} == {pod.id for pod in pods}
    pods[0].exec("nsqshard", "load", "--count=500")
    wait_for("the messages", lambda: len(deliveries) >= 500)
    assert_each_once_in_order(deliveries)
    pods[0].exec("nsqshard", "doctor")

    visible = release.kubectl("get", "configmaps,deployments,pods", "-oyaml")
    visible += "".join(pod.process.log.read_text() for pod in pods)
    assert password not in visible
    assert token not in visible


def secured_etcd(rig: Rig, password: str) -> dict[str, str]:
    """Starts an etcd that wants a certificate and a password. Returns the TLS Secret."""

    def certificate(name: str, *options: str | Path) -> None:
        run(
            *("openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes"),
            *("-subj", f"/CN={name}", "-keyout", rig.folder / f"{name}.key"),
            *("-out", rig.folder / f"{name}.crt", *options),
        )

    certificate("ca")
    signed = ["-CA", f"{rig.folder}/ca.crt", "-CAkey", f"{rig.folder}/ca.key"]
    signed += ["-addext", "basicConstraints=CA:FALSE"]
    names = ",".join(f"DNS:{name}" for name in ETCD_NAMES)
    certificate("etcd", *signed, "-addext", f"subjectAltName={names}")
    certificate("tls", *signed)
    # The plain port is for setting up the users. No member knows it.
    rig.etcd(
        2479,
        *("--cert-file=etcd.crt", "--key-file=etcd.key"),
        *("--client-cert-auth", "--trusted-ca-file=ca.crt"),
        also="https://127.0.0.1:2379",
    )
    prefix = {
        "permType": "READWRITE",
        "key": base64.b64encode(b"/nsqshard/orders/").decode(),
        "range_end": base64.b64encode(b"/nsqshard/orders0").decode(),
    }
    for call, body in [
        ("user/add", {"name": "root", "password": secrets.token_hex()}),
        ("user/grant", {"user": "root", "role": "root"}),
        ("user/add", {"name": "nsqshard", "password": password}),
        ("role/add", {"name": "orders"}),
        ("role/grant", {"name": "orders", "perm": prefix}),
        ("user/grant", {"user": "nsqshard", "role": "orders"}),
        ("enable", {}),
    ]:
        code, text = http(f"http://127.0.0.1:2479/v3/auth/{call}", body)
        assert code == 200, text
    files = ["ca.crt", "tls.crt", "tls.key"]
    return {name: (rig.folder / name).read_text() for name in files}
