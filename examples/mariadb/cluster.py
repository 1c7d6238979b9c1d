"""etcd and three hosts on loopback. A host is a MariaDB and the member beside it."""

import getpass
import json
import os
import secrets
import shutil
import signal
import socket
import subprocess
import time
from collections.abc import Callable
from contextlib import ExitStack
from http.client import HTTPConnection
from pathlib import Path
from typing import Any

import pymysql
from pymysql.constants import CLIENT

HERE = Path(__file__).resolve().parent
DEADLINE = 60


class Failed(Exception):
    """The drill cannot go on, or a check did not hold."""


def wait_until(what: str, holds: Callable[[], object]) -> None:
    deadline = time.monotonic() + DEADLINE
    while time.monotonic() < deadline:
        try:
            if holds():
                return
        except (OSError, pymysql.Error):
            pass
        time.sleep(0.05)
    raise Failed(f"gave up waiting for {what}")


def program(name: str) -> str:
    found = shutil.which(name, path=f"{os.environ['PATH']}:/usr/sbin")
    if found is None:
        raise Failed(f"{name} is not on the PATH; install MariaDB 10.11 or later")
    return found


def free_ports(count: int) -> list[int]:
    """Below the ephemeral ports, so that they stay free across a restart."""
    ports: list[int] = []
    port = 10000 + secrets.randbelow(1900)
    while len(ports) < count:
        port += 1
        with socket.socket() as attempt:
            if attempt.connect_ex(("127.0.0.1", port)) != 0:
                ports.append(port)
    return ports


class Service:
    """A process that can be killed and started again, and that ends with `cleanup`."""

    def __init__(
        self,
        cleanup: ExitStack,
        log: Path,
        command: list[str],
        variables: dict[str, str] | None = None,
    ) -> None:
        self.log, self.command = log, command
        self.variables = {**os.environ, **(variables or {})}
        self.process: subprocess.Popen[bytes] | None = None
        cleanup.callback(self.kill)

    def ensure_running(self) -> None:
        if self.process is None or self.process.poll() is not None:
            with self.log.open("a") as log:
                self.process = subprocess.Popen(
                    self.command,
                    cwd=HERE,
                    env=self.variables,
                    stdin=subprocess.DEVNULL,
                    stdout=log,
                    stderr=log,
                    start_new_session=True,
                )

    def signal(self, number: int) -> None:
        if self.process is not None:
            self.process.send_signal(number)

    def kill(self) -> None:
        if self.process is not None and self.process.poll() is None:
            os.killpg(self.process.pid, signal.SIGKILL)
            self.process.wait()

    def run(self) -> None:
        self.ensure_running()
        if self.process is None or self.process.wait() != 0:
            raise Failed(f"{self.command[0]} failed; see {self.log}")


class Host:
    def __init__(self, cluster: "Cluster", number: int, ports: list[int]) -> None:
        self.name = f"db{number}"
        self.port, self.admin_port, link_port = ports
        self.folder = cluster.folder / self.name
        self.folder.mkdir()
        address = f"127.0.0.1:{self.port}"
        storage = [
            f"--datadir={self.folder}/data",
            "--innodb-log-file-size=8M",
            f"--user={getpass.getuser()}",
        ]

        def service(name: str, command: list[str], **variables: str) -> Service:
            log = self.folder / f"{name}.log"
            return Service(cluster.cleanup, log, command, variables)

        self.installer = service(
            "install",
            [
                program("mariadb-install-db"),
                "--no-defaults",
                "--skip-test-db",
                *storage,
            ],
        )
        self.database = service(
            "database",
            [program("mariadbd"), f"--defaults-file={HERE}/my.cnf", *storage]
            + [f"--server-id={number}", f"--socket={self.folder}/socket"]
            + [
                "--bind-address=127.0.0.1",
                f"--port={self.port}",
                "--skip-name-resolve",
            ],
        )
        # The member's way to etcd, which the drill can cut.
        self.link = service(
            "link",
            [cluster.etcd_binary, "gateway", "start", f"--endpoints={cluster.endpoint}"]
            + [f"--listen-addr=127.0.0.1:{link_port}", "--retry-delay=100ms"],
        )
        self.member = service(
            "member",
            [*cluster.nsqshard, "run", f"--id={self.name}"]
            + [f"--admin=127.0.0.1:{self.admin_port}"],
            NSQSHARD_ETCD__ENDPOINTS=f"127.0.0.1:{link_port}",
            NSQSHARD_LEADERSHIP__ADVERTISE=address,
            NSQSHARD_LEADERSHIP__STATE_FILE=f"{self.folder}/member.state",
            DB_SELF=address,
            DB_NODES=cluster.addresses,
            DB_LOGIN=str(cluster.login),
        )

    def sql(self, statements: str, *values: object) -> list[dict[str, Any]]:
        """As the administrator. Returns the first statement's rows."""
        with pymysql.connect(
            unix_socket=f"{self.folder}/socket",
            user=getpass.getuser(),
            autocommit=True,
            read_timeout=DEADLINE,
            client_flag=CLIENT.MULTI_STATEMENTS,
        ) as connection:
            cursor = connection.cursor(pymysql.cursors.DictCursor)
            cursor.execute(statements, values or None)
            rows = list(cursor.fetchall())
            while cursor.nextset():
                pass
            return rows

    def get(self, path: str) -> tuple[int, bytes]:
        connection = HTTPConnection("127.0.0.1", self.admin_port, timeout=5)
        try:
            connection.request("GET", path)
            answer = connection.getresponse()
            return answer.status, answer.read()
        finally:
            connection.close()

    def leads(self) -> bool:
        """What a load balancer would ask."""
        return self.get("/leader")[0] == 200

    def is_past_its_start(self) -> bool:
        """The probe fails for 2 s after a start, and `hooks/follow` then runs again."""
        (uptime,) = self.sql("SHOW GLOBAL STATUS LIKE 'Uptime'")
        return int(uptime["Value"]) >= 4

    def replicates_from(self, primary: "Host") -> bool:
        (status,) = self.sql("SHOW SLAVE STATUS")
        threads = {status["Slave_IO_Running"], status["Slave_SQL_Running"]}
        return bool(status["Master_Port"] == primary.port and threads == {"Yes"})


class Cluster:
    def __init__(
        self, cleanup: ExitStack, folder: Path, nsqshard: str, etcd: str
    ) -> None:
        self.cleanup, self.folder, self.etcd_binary = cleanup, folder, etcd
        self.nsqshard = [nsqshard, f"--config={HERE}/nsqshard.yaml"]
        self.password = secrets.token_hex(12)
        self.login = folder / "login.cnf"
        self.login.write_text(f"[client]\nuser=failover\npassword={self.password}\n")

        client, peer, *ports = free_ports(11)
        self.endpoint = f"127.0.0.1:{client}"
        self.addresses = " ".join(f"127.0.0.1:{port}" for port in ports[::3])
        url, peer_url = f"http://{self.endpoint}", f"http://127.0.0.1:{peer}"
        self.etcd = Service(
            cleanup,
            folder / "etcd.log",
            [etcd, f"--data-dir={folder}/etcd", f"--initial-cluster=default={peer_url}"]
            + [f"--listen-client-urls={url}", f"--advertise-client-urls={url}"]
            + [f"--listen-peer-urls={peer_url}"]
            + [f"--initial-advertise-peer-urls={peer_url}"],
        )
        self.hosts = [Host(self, n + 1, ports[3 * n : 3 * n + 3]) for n in range(3)]

    def start(self) -> None:
        self.etcd.ensure_running()
        for host in self.hosts:
            host.installer.run()
            host.database.ensure_running()
        for host in self.hosts:
            wait_until(f"{host.name} to start", lambda: host.sql("SELECT 1"))
            host.sql(
                "SET @password = %s;\n" + (HERE / "users.sql").read_text(),
                self.password,
            )

    def command(self, *arguments: str) -> str:
        variables = {**os.environ, "NSQSHARD_ETCD__ENDPOINTS": self.endpoint}
        done = subprocess.run(
            [*self.nsqshard, *arguments], env=variables, capture_output=True, text=True
        )
        if done.returncode != 0:
            raise Failed(f"nsqshard {arguments[0]}: {done.stderr.strip()}")
        return done.stdout

    def heal(self) -> Host:
        """Does a service manager's work until two replicas follow one primary, and returns that."""
        leaders: list[Host] = []

        def is_whole() -> bool:
            for host in self.hosts:
                for service in host.link, host.database, host.member:
                    service.ensure_running()
            leaders[:] = [host for host in self.hosts if host.leads()]
            if len(leaders) != 1:
                return False
            members = json.loads(leaders[0].get("/v1/status")[1])["members"]
            replicas = self.others(leaders[0])
            return [member["notices"] for member in members] == [[], [], []] and all(
                host.replicates_from(leaders[0]) and host.is_past_its_start()
                for host in replicas
            )

        wait_until("a primary with two replicas", is_whole)
        return leaders[0]

    def others(self, host: Host) -> list[Host]:
        return [other for other in self.hosts if other is not host]
