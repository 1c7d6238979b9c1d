"""The alerts, the dashboard and the autoscalers' queries."""

import json
import re
from typing import Any
from urllib.parse import urlencode

import yaml
from kube import Pod, Release
from processes import ROOT, http, run, wait_for, wait_until_up
from rig import CHART, Image, Rig, wait_until_settled

ALERTS = CHART / "files/alerts.yaml"
CASES = ROOT / "tests/deploy/alerts-test.yaml"
SELECTOR = r"[\w:]+\{[^}]*\}"


def test_alerts_fire_as_the_cases_say() -> None:
    run("promtool", "check", "rules", ALERTS)
    run("promtool", "test", "rules", CASES)


def test_each_alert_has_a_case_and_a_runbook_entry() -> None:
    (group,) = yaml.safe_load(ALERTS.read_text())["groups"]
    alerts = {rule["alert"]: rule for rule in group["rules"] if "alert" in rule}
    assert set(re.findall(r'alertname="(\w+)"', CASES.read_text())) == set(alerts)
    runbook = (ROOT / "docs/runbook.md").read_text()
    assert re.findall(r"^### (\w+)$", runbook, re.MULTILINE) == list(alerts)
    for name, rule in alerts.items():
        assert rule["annotations"]["runbook_url"] == f"docs/runbook.md#{name.lower()}"


def test_members_serve_all_that_the_queries_name(
    rig: Rig, image: Image, release: Release
) -> None:
    # With no compaction, this job would fill the default quota soon enough for an alert.
    rig.etcd(2379, f"--quota-backend-bytes={8 << 30}")
    nsqd = rig.nsq(0)
    job = {"name": "report", "schedule": "*/2 * * * * *", "items": 2}
    release.install(
        "dev",
        config={"jobs": [job | {"run": ["/bin/sh", "-c", "true"]}]},
        monitoring={"rules": True, "dashboard": True},
        autoscaling={"kind": "keda", "prometheusUrl": "http://127.0.0.1:9090"},
    )
    pods = release.start_pods(rig, image, 2)
    wait_until_settled(pods)
    rules = release.get("prometheusrule")["spec"]
    start_prometheus(rig, release, pods, rules)
    pods[0].exec("nsqshard", "load", "--count=100")

    panels = dashboard_queries(release)
    (trigger,) = release.get("scaledobject")["spec"]["triggers"]
    keda = trigger["metadata"]["query"]
    expressions = [rule["expr"] for rule in rules["groups"][0]["rules"]]
    expressions += [keda, *panels]
    for expression in expressions:
        selectors = re.findall(SELECTOR, expression)
        assert selectors, expression
        names = re.findall(r"\bnsqshard[_:][\w:]+", expression)
        assert set(names) <= {it.split("{")[0] for it in selectors}, expression
        for operand in re.split(r"\b(?:and|unless)\b", expression):
            grouped = re.findall(r"\b(?:by|on) \(([^)]*)\)", operand)
            labels = set(re.findall(r"\w+", " ".join(grouped)))
            for selector in re.findall(SELECTOR, operand):
                assert labels <= wait_for_series(selector)[0]["metric"].keys(), operand
    for expression, legend in panels.items():
        labels = set(re.findall(r"\{\{(\w+)\}\}", legend))
        assert labels <= wait_for_series(expression)[0]["metric"].keys(), expression
    wait_for("a healthy cluster to be quiet", lambda: not query("ALERTS"))

    pods[0].exec("nsqshard", "pause")
    wait_for_series('ALERTS{alertname="NsqshardPaused"}')
    pods[0].exec("nsqshard", "load", "--count=77")
    wait_for_series(f"{keda} == 77")
    wait_for_series("nsqshard:backlog_messages:sum == 77")
    pods[0].exec("nsqshard", "resume")
    wait_for_series(f"{keda} == 0")

    nsqd.kill()
    wait_for_series('ALERTS{alertname="NsqshardHomeDown", home="nsqd-0.nsqd:4150"}')


def start_prometheus(rig: Rig, release: Release, pods: list[Pod], rules: Any) -> None:
    """Scrapes the pods under the labels that the operator gives a Service's targets."""
    targets = {
        "targets": [f"127.0.0.1:{pod.port}" for pod in pods],
        "labels": {"namespace": release.namespace},
    }
    config = {
        "global": {"scrape_interval": "2s", "evaluation_interval": "1s"},
        "rule_files": ["rules.yaml"],
        "scrape_configs": [{"job_name": release.name, "static_configs": [targets]}],
    }
    (rig.folder / "rules.yaml").write_text(yaml.safe_dump(rules))
    (rig.folder / "prometheus.yaml").write_text(yaml.safe_dump(config))
    rig.start(
        "prometheus",
        "prometheus",
        "--config.file=prometheus.yaml",
        "--storage.tsdb.path=tsdb",
        "--web.listen-address=127.0.0.1:9090",
    )
    wait_until_up("http://127.0.0.1:9090/-/ready")


def dashboard_queries(release: Release) -> dict[str, str]:
    """Each query, with its variables filled in, and its legend."""
    stored = release.get("configmap", f"{release.name}-dashboard")
    text = stored["data"]["nsqshard.json"].replace("$__rate_interval", "1m")
    text = text.replace("$namespace", release.namespace).replace("$job", release.name)
    targets = [it for panel in json.loads(text)["panels"] for it in panel["targets"]]
    return {target["expr"]: target["legendFormat"] for target in targets}


def query(expression: str) -> list[Any]:
    question = urlencode({"query": expression})
    code, text = http(f"http://127.0.0.1:9090/api/v1/query?{question}")
    assert code == 200, text
    return list(json.loads(text)["data"]["result"])


def wait_for_series(expression: str) -> list[Any]:
    return wait_for(expression, lambda: query(expression))
