"""Servers and the image, inside the namespaces that `run` makes."""

import json
import os
import signal
import threading
from collections.abc import Mapping, Sequence
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any

from processes import (
    ROOT,
    SERVERS,
    Process,
    Processes,
    http,
    run,
    wait_for,
    wait_until_up,
)

CHART = ROOT / "deploy/helm/nsqshard"
ETCD_NAMES = ["etcd", "etcd-0.etcd", "etcd-1.etcd", "etcd-2.etcd"]
HOSTS = {
    "127.0.0.1": ["localhost", *ETCD_NAMES],
    "127.0.1.1": ["nsqd", "nsqd-0.nsqd", "nsqlookupd", "nsqlookupd-0.nsqlookupd"],
    "127.0.1.2": ["nsqd-1.nsqd", "nsqlookupd-1.nsqlookupd"],
}


class Rig(Processes):
    def etcd(self, port: int, *flags: str, also: str = "") -> Process:
        url, peer = f"http://127.0.0.1:{port}", f"http://127.0.0.1:{port + 1}"
        process = self.start(
            "etcd",
            SERVERS / "etcd",
            "--unsafe-no-fsync",
            f"--listen-client-urls={url}{also and ','}{also}",
            f"--advertise-client-urls={url}",
            f"--listen-peer-urls={peer}",
            *flags,
        )
        wait_until_up(f"{url}/health")
        return process

    def nsq(self, index: int) -> Process:
        """Starts nsqlookupd-INDEX and nsqd-INDEX, and returns the latter."""
        ip, name = f"127.0.1.{index + 1}", f"nsqd-{index}"
        self.start(
            f"nsqlookupd-{index}",
            SERVERS / "nsqlookupd",
            f"--tcp-address={ip}:4160",
            f"--http-address={ip}:4161",
        )
        wait_until_up(f"http://{ip}:4161/ping")
        (self.folder / name).mkdir()
        process = self.start(
            name,
            SERVERS / "nsqd",
            f"--data-path={name}",
            f"--tcp-address={ip}:4150",
            f"--http-address={ip}:4151",
            f"--broadcast-address={name}.nsqd",
            f"--lookupd-tcp-address={ip}:4160",
        )
        wait_until_up(f"http://{ip}:4151/ping")
        return process

    def worker(self) -> list[Any]:
        """The user's sidecar, on port 8080. The list fills with deliveries and their headers."""
        deliveries: list[Any] = []

        class Handler(BaseHTTPRequestHandler):
            protocol_version = "HTTP/1.1"

            def do_POST(self) -> None:
                body = self.rfile.read(int(self.headers["Content-Length"]))
                headers = {key.lower(): it for key, it in self.headers.items()}
                deliveries.append(json.loads(body) | {"headers": headers})
                self.send_response_only(204)
                self.end_headers()

        class Server(ThreadingHTTPServer):
            request_queue_size = 1024

        server = self.enter_context(Server(("127.0.0.1", 8080), Handler))
        threading.Thread(target=server.serve_forever).start()
        self.callback(server.shutdown)
        return deliveries


class Image:
    """The Dockerfile's last stage. The build stage's part is done on this system."""

    def __init__(self, folder: Path, binary: str) -> None:
        self.buildah = [
            "buildah",
            "--storage-driver=vfs",
            f"--root={folder}/root",
            f"--runroot={folder}/run",
        ]
        run(ROOT / "deploy/image/make-rootfs", binary, folder / "build/rootfs")
        run(
            *self.buildah,
            "build",
            "--isolation=chroot",
            "--pull-never",
            f"--build-context=build={folder}/build",
            "--tag=nsqshard",
            ROOT,
        )
        inspected = run(*self.buildah, "inspect", "--type=image", "nsqshard")
        self.config = json.loads(inspected)["OCIv1"]["config"]


class Container:
    def __init__(
        self, rig: Rig, image: Image, options: Sequence[str] = (), port: int = 4180
    ) -> None:
        self.rig, self.image, self.port = rig, image, port
        self.name = run(*image.buildah, "from", "--pull-never", "nsqshard").strip()
        rig.callback(run, *image.buildah, "rm", self.name)
        self.prefix = [*image.buildah, "run", "--isolation=chroot", "--cap-drop=ALL"]
        self.prefix += [*options, self.name, "--"]

    def start(self, args: Sequence[str], nth: int) -> None:
        # All share one network, so only the first can have the configured port.
        if nth:
            self.port += nth
            args = [*args, "--admin", f"0.0.0.0:{self.port}"]
        entrypoint = self.image.config["Entrypoint"]
        self.process = self.rig.start(self.name, *self.prefix, *entrypoint, *args)

    def exec(self, *command: str) -> str:
        return run(*self.prefix, *command)

    def get(self, path: str, host: str = "127.0.0.1") -> tuple[int, str]:
        assert self.process.child.poll() is None, self.process.log.read_text()
        return http(f"http://{host}:{self.port}{path}")

    def stop(self, grace: int) -> int:
        """Signals the entry point, as a runtime does, and returns the exit status."""
        for pid in self.process.family():
            with suppress(FileNotFoundError):
                if Path(f"/proc/{pid}/comm").read_text() == "tini\n":
                    os.kill(pid, signal.SIGTERM)
        return self.process.child.wait(grace)

    def printed(self) -> list[Any]:
        lines = self.process.stdout.read_text().split("\n")[:-1]
        return [json.loads(line) for line in lines]


def wait_until_settled(members: Sequence[Container]) -> Any:
    """Waits until all have joined and the followers share every shard."""

    def settled() -> Any:
        code, text = members[0].get("/v1/status")
        if code != 200:
            return None
        status = json.loads(text)
        owned = [len(it["shards"]) for it in status["members"] if it["shards"]]
        shared = len(owned) == max(1, len(members) - 1)
        return shared and sum(owned) == status["shard_count"] and status

    return wait_for("the shards to be shared", settled)


def assert_each_once_in_order(deliveries: Sequence[Mapping[str, Any]]) -> None:
    """For one run of `nsqshard load`, whose bodies count within each key."""
    by_key: dict[str, list[int]] = {}
    for delivery in deliveries:
        body = json.loads(delivery["body"])
        by_key.setdefault(body["ID"], []).append(body["seq"])
    assert by_key
    for key, seen in by_key.items():
        assert seen == list(range(seen[0], seen[0] + len(seen))), key
