"""What the API server accepts and stores."""

from typing import Any

import pytest
from kube import Release
from processes import Failed, run
from rig import CHART


@pytest.mark.parametrize("environment", ["dev", "staging", "prod"])
def test_installs_as_restricted_pods(release: Release, environment: str) -> None:
    run("helm", "lint", "--strict", CHART, "-f", CHART / f"values-{environment}.yaml")
    release.install(environment)
    pod = release.create_pod()["metadata"]["name"]
    selectors = [release.get("service")["spec"]["selector"]]
    if environment != "dev":
        selectors.append(release.get("pdb")["spec"]["selector"]["matchLabels"])
        monitor = release.get("servicemonitor")["spec"]
        service = release.get("service")
        wanted = monitor["selector"]["matchLabels"].items()
        assert wanted <= service["metadata"]["labels"].items()
        assert monitor["endpoints"][0]["port"] == service["spec"]["ports"][0]["name"]
    for selector in selectors:
        labels = ",".join(f"{key}={value}" for key, value in selector.items())
        assert release.kubectl("get", "pods", "-l", labels, "-oname") == f"pod/{pod}\n"


def test_the_namespace_refuses_a_pod_that_is_not_restricted(release: Release) -> None:
    release.install("dev", securityContext={"allowPrivilegeEscalation": True})
    with pytest.raises(Failed, match="violates PodSecurity"):
        release.create_pod()


def test_grace_period_fits_the_drain_and_then_the_sidecar(release: Release) -> None:
    for environment, drain, grace in [("dev", "1m500ms", 76), ("staging", "15s", 40)]:
        release.install(environment, config={"drain_timeout": drain})
        spec = release.create_pod()["spec"]
        assert spec["terminationGracePeriodSeconds"] == grace
    assert [it["restartPolicy"] for it in spec["initContainers"]] == ["Always"]


@pytest.mark.parametrize(
    ("environment", "kind", "field"),
    [("staging", "hpa", "maxReplicas"), ("prod", "scaledobject", "maxReplicaCount")],
)
def test_autoscaling_stops_at_one_pod_per_shard_and_a_leader(
    release: Release, environment: str, kind: str, field: str
) -> None:
    for shards, most in [(1, 2), (3, 4), (64, 20)]:
        config = {"shards": {"count": shards}}
        release.install(environment, config=config, autoscaling={"maxReplicas": 20})
        spec = release.get(kind)["spec"]
        assert spec[field] == most
        assert spec[field.replace("max", "min")] <= most


def test_an_upgrade_leaves_the_autoscaled_count_alone(release: Release) -> None:
    release.install("prod")
    release.kubectl("scale", "deployment", release.name, "--replicas=7")
    release.install("prod", image={"tag": "next"})
    assert release.get("deployment")["spec"]["replicas"] == 7


def test_only_settings_that_need_a_restart_replace_pods(release: Release) -> None:
    def template(**config: object) -> Any:
        release.install("dev", config=config)
        return release.get("deployment")["spec"]["template"]

    first = template()
    live = template(
        log={"level": "debug"},
        handler={"concurrency": 8},
        shards={"count": 9},
        jobs=[{"name": "report", "schedule": "* * * * *", "run": ["true"]}],
    )
    assert live == first
    assert template(etcd={"lease_ttl": "9s"}) != first


@pytest.mark.parametrize(
    ("values", "complaint"),
    [
        ({"replica": 2}, "replica"),
        ({"config": {"cluster": ""}}, "config.cluster is required"),
        ({"config": {"admin": {"token": "hunter2"}}}, "use secrets.adminToken"),
        ({"config": {"admin": {"listen": "127.0.0.1:1"}}}, "set adminPort"),
        ({"config": {"drain_timeout": "soon"}}, "must be written like"),
        ({"config": {"handler": {"headers": {"Authorization": "x"}}}}, "secretKeyRef"),
        ({"config": {"handler": {"url": "http://me:x@127.0.0.1/"}}}, "secretKeyRef"),
        ({"secrets": {"etcdPassword": {"name": "x"}}}, "etcdPassword.key is required"),
        ({"autoscaling": {"kind": "hpa"}}, "set monitoring.rules"),
        ({"autoscaling": {"kind": "keda"}}, "needs autoscaling.prometheusUrl"),
    ],
)
def test_bad_values_are_refused(
    release: Release, values: dict[str, object], complaint: str
) -> None:
    with pytest.raises(Failed, match=complaint):
        release.install("dev", **values)
