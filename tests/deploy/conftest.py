import os
import shutil
import socket
from collections.abc import Iterator
from pathlib import Path

import pytest
from kube import ApiServer, Release
from processes import run
from rig import HOSTS, Image, Rig


@pytest.fixture(scope="session", autouse=True)
def private_network(tmp_path_factory: pytest.TempPathFactory) -> None:
    if "TEST_BINARY" not in os.environ or socket.if_nameindex() != [(1, "lo")]:
        pytest.exit("These tests must be started by tests/deploy/run.", 1)
    home = tmp_path_factory.mktemp("home")
    os.environ["HOME"] = str(home)
    os.umask(0o022)
    lines = [f"{ip} {' '.join(names)}\n" for ip, names in HOSTS.items()]
    (home / "hosts").write_text("".join(lines))
    run("mount", "--bind", home / "hosts", "/etc/hosts")
    run("ip", "link", "set", "lo", "up")


@pytest.fixture(scope="session")
def image(tmp_path_factory: pytest.TempPathFactory) -> Iterator[Image]:
    folder = tmp_path_factory.mktemp("image")
    yield Image(folder, os.environ["TEST_BINARY"])
    shutil.rmtree(folder)


@pytest.fixture(scope="session")
def api(tmp_path_factory: pytest.TempPathFactory) -> Iterator[ApiServer]:
    with Rig(tmp_path_factory.mktemp("api")) as rig:
        yield ApiServer(rig, os.environ["TEST_CRDS"].splitlines())


@pytest.fixture
def release(api: ApiServer) -> Release:
    return Release(api)


@pytest.fixture
def rig(tmp_path: Path) -> Iterator[Rig]:
    print(f"The logs are in {tmp_path}")
    with Rig(tmp_path) as rig:
        yield rig
