"""The image, the Compose file and the workflow."""

import json

import pytest
from processes import ROOT, SERVERS, Failed, run, wait_for, wait_until_up
from rig import Container, Image, Rig, assert_each_once_in_order, wait_until_settled


def test_image_has_a_shell_and_certificates_and_no_root(rig: Rig, image: Image) -> None:
    container = Container(rig, image)
    assert container.exec("nsqshard", "--version").startswith("nsqshard ")
    assert container.exec("/bin/sh", "-c", "touch /tmp/x && id -u") == "65532\n"
    bundle = container.exec("cat", "/etc/ssl/certs/ca-certificates.crt")
    assert bundle.count("BEGIN CERTIFICATE") > 50
    with pytest.raises(Failed, match="Permission denied"):
        container.exec("touch", "/usr/local/bin/nsqshard")


def test_compose_commands_make_a_working_cluster(rig: Rig, image: Image) -> None:
    file = ROOT / "deploy/compose/compose.yaml"
    resolved = run("docker-compose", "--file", file, "config", "--format=json")
    services = json.loads(resolved)["services"]
    for name, url in [
        ("etcd", "http://etcd:2379/health"),
        ("nsqlookupd", "http://nsqlookupd:4161/ping"),
        ("nsqd", "http://nsqd:4151/ping"),
    ]:
        build = services[name]["build"]
        assert (ROOT / build["context"] / build["dockerfile"]).is_file()
        program, *flags = services[name]["command"]
        flags = [flag.replace("=/data", f"={rig.folder}") for flag in flags]
        rig.start(name, SERVERS / program, *flags)
        wait_until_up(url)

    members = []
    for nth, name in enumerate("abc"):
        volumes = services[name]["volumes"]
        options = [f"--volume={it['source']}:{it['target']}:ro" for it in volumes]
        members.append(Container(rig, image, options))
        members[-1].start(services[name]["command"], nth)
    wait_until_settled(members)
    members[0].exec(*services["a"]["healthcheck"]["test"][1:])
    members[0].exec("nsqshard", "load", "--count=500")
    wait_for("the messages", lambda: sum(len(it.printed()) for it in members) >= 500)
    assert_each_once_in_order([line for it in members for line in it.printed()])


def test_workflow_is_valid() -> None:
    run("actionlint", ROOT / ".github/workflows/ci.yml")
