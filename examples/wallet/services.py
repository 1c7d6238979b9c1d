"""Starts etcd, nsqlookupd, three nsqd on their default flags, and three members with a wallet each."""

import os
import secrets
import socket
import subprocess
import sys
import time
import urllib.request
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from pathlib import Path

HERE = Path(__file__).resolve().parent
TOPICS = ["deposits", "payments"]
PATIENCE = 90


class Failed(Exception):
    pass


def wait_until(what: str, holds: Callable[[], object]) -> None:
    deadline = time.monotonic() + PATIENCE
    while not holds():
        if time.monotonic() > deadline:
            raise Failed(f"gave up waiting for {what}")
        time.sleep(0.1)


def is_listening(port: int) -> bool:
    with socket.socket() as attempt:
        return attempt.connect_ex(("127.0.0.1", port)) == 0


def free_ports() -> Iterator[int]:
    """Below the ephemeral ports, which a connection could take first."""
    ports = range(8200 + secrets.randbelow(1500), 10000)
    return (port for port in ports if not is_listening(port))


def request(port: int, path: str, body: bytes | None = None) -> bytes:
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with opener.open(f"http://127.0.0.1:{port}{path}", body, timeout=30) as answer:
        return bytes(answer.read())


class Services:
    def __init__(
        self, cleanup: ExitStack, folder: Path, nsqshard: Path, servers: Path
    ) -> None:
        self.cleanup, self.folder, self.ports = cleanup, folder, free_ports()
        self.nsqshard = [str(nsqshard), f"--config={HERE / 'nsqshard.yaml'}"]
        self.members: dict[str, subprocess.Popen[bytes]] = {}
        etcd = self.start_etcd(servers / "etcd")
        lookupd, self.lookupd = self.start_nsq("lookupd", servers / "nsqlookupd")
        linked = f"--lookupd-tcp-address=127.0.0.1:{lookupd}"
        nsqds = [self.start_nsq(f"nsqd{n}", servers / "nsqd", linked) for n in range(3)]
        self.http_ports = [http for _, http in nsqds]
        for topic in TOPICS:
            self.create_topic(topic)
        self.settings = {
            "NSQSHARD_ETCD__ENDPOINTS": f"127.0.0.1:{etcd}",
            "NSQSHARD_NSQ__NSQD": f"127.0.0.1:{nsqds[0][0]}",
            "NSQSHARD_NSQ__LOOKUPD": f"127.0.0.1:{self.lookupd}",
        }

    def start(
        self, name: str, *command: object, **variables: str
    ) -> subprocess.Popen[bytes]:
        """Each runs in a folder of its own, which is also where the servers keep their data."""
        (self.folder / name).mkdir()
        with (self.folder / f"{name}.log").open("w") as log:
            child = subprocess.Popen(
                list(map(str, command)),
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                cwd=self.folder / name,
                env=os.environ | variables,
            )
        self.cleanup.callback(child.wait)
        self.cleanup.callback(child.kill)
        return child

    def start_etcd(self, program: Path) -> int:
        port, peer = next(self.ports), f"http://127.0.0.1:{next(self.ports)}"
        self.start(
            "etcd",
            program,
            f"--listen-client-urls=http://127.0.0.1:{port}",
            f"--advertise-client-urls=http://127.0.0.1:{port}",
            f"--listen-peer-urls={peer}",
            f"--initial-advertise-peer-urls={peer}",
            f"--initial-cluster=default={peer}",
        )
        wait_until("etcd", lambda: is_listening(port))
        return port

    def start_nsq(self, name: str, program: Path, *flags: str) -> tuple[int, int]:
        """Returns its TCP port, and its HTTP port, which is the next."""
        tcp = next(it for it in self.ports if not is_listening(it + 1))
        http = next(self.ports)
        self.start(
            name,
            program,
            "--broadcast-address=127.0.0.1",
            f"--tcp-address=127.0.0.1:{tcp}",
            f"--http-address=127.0.0.1:{http}",
            *flags,
        )
        wait_until(name, lambda: is_listening(http))
        return tcp, http

    def create_topic(self, topic: str) -> None:
        """Before the first event, or the router would find the topic only after it."""
        for port in self.http_ports:
            request(port, f"/topic/create?topic={topic}", b"")
        wait_until(
            "nsqlookupd to list the topic",
            lambda: request(self.lookupd, "/nodes").count(f'"{topic}"'.encode()) == 3,
        )

    def start_member(self, name: str, database: Path) -> None:
        port = next(self.ports)
        self.start(f"{name}-wallet", sys.executable, HERE / "wallet.py", database, port)
        self.members[name] = self.start(
            name,
            *self.nsqshard,
            "run",
            f"--id={name}",
            NSQSHARD_HANDLER__URL=f"http://127.0.0.1:{port}/",
            NSQSHARD_ADMIN__LISTEN="127.0.0.1:0",
            **self.settings,
        )

    def ask(self, *command: str) -> str:
        done = subprocess.run(
            [*self.nsqshard, *command],
            env=os.environ | self.settings,
            capture_output=True,
            text=True,
            check=False,
        )
        if done.returncode:
            raise Failed(f"nsqshard {' '.join(command)} failed: {done.stderr}")
        return done.stdout
