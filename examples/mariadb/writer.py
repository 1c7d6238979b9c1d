"""A steady writer that tries all the nodes all the time, and the checks on what they told it."""

import itertools
import threading
import time
from contextlib import ExitStack, suppress
from typing import NamedTuple

import pymysql
from cluster import Cluster, Failed, Host, wait_until

PAUSE = 0.02

SCHEMA = """
CREATE DATABASE drill;
CREATE TABLE drill.writes (id BIGINT AUTO_INCREMENT PRIMARY KEY, token VARCHAR(40));
CREATE USER writer IDENTIFIED BY %s;
GRANT INSERT ON drill.* TO writer
"""


class Write(NamedTuple):
    """One that was acknowledged."""

    acknowledged: float
    sent: float
    node: str
    id: int
    token: str


class Writer:
    def __init__(self, cleanup: ExitStack, cluster: Cluster, primary: Host) -> None:
        primary.sql(SCHEMA, cluster.password)
        self.password = cluster.password
        self.writes: list[Write] = []
        self.stopped = threading.Event()
        cleanup.callback(self.stopped.set)
        for host in cluster.hosts:
            threading.Thread(target=self.keep_writing, args=[host], daemon=True).start()

    def keep_writing(self, host: Host) -> None:
        tokens = (f"{host.name}-{n}" for n in itertools.count())
        while not self.stopped.wait(PAUSE):
            with suppress(pymysql.Error), self.connect(host) as connection:
                while connection.open and not self.stopped.wait(PAUSE):
                    cursor, token, sent = (
                        connection.cursor(),
                        next(tokens),
                        time.monotonic(),
                    )
                    with suppress(pymysql.OperationalError):
                        cursor.execute(
                            "INSERT INTO writes (token) VALUES (%s)", [token]
                        )
                        now = time.monotonic()
                        self.writes.append(
                            Write(now, sent, host.name, cursor.lastrowid, token)
                        )

    def connect(self, host: Host) -> "pymysql.Connection[pymysql.cursors.Cursor]":
        return pymysql.connect(
            host="127.0.0.1",
            port=host.port,
            user="writer",
            password=self.password,
            database="drill",
            autocommit=True,
            read_timeout=10,
        )

    def wait_for_writes(self, hosts: list[Host], count: int = 25) -> None:
        seen, names = len(self.writes), [host.name for host in hosts]
        wait_until(
            f"{' or '.join(names)} to acknowledge writes",
            lambda: sum(write.node in names for write in self.writes[seen:]) >= count,
        )

    def longest_gap(self, start: int) -> float:
        """Between two acknowledgements, from the write at index `start` on."""
        times = sorted(write.acknowledged for write in self.writes[start:])
        return max(later - earlier for earlier, later in itertools.pairwise(times))

    def check_one_primary(self) -> None:
        """Two primaries would each count on from the same id, so ids would repeat or go back."""
        by_id = sorted(self.writes, key=lambda write: write.id)
        for first, second in itertools.pairwise(by_id):
            if first.id == second.id or second.acknowledged < first.sent:
                raise Failed(f"two nodes acknowledged writes: {first} and {second}")

    def check_nothing_lost(self, host: Host) -> None:
        expected = {(write.id, write.token) for write in list(self.writes)}

        def stored() -> set[tuple[int, str]]:
            return {
                (row["id"], row["token"])
                for row in host.sql("SELECT * FROM drill.writes")
            }

        newest = max(expected)
        wait_until(f"{host.name} to catch up", lambda: max(stored()) >= newest)
        if lost := expected - stored():
            raise Failed(
                f"{host.name} lacks {len(lost)} acknowledged writes, from {min(lost)}"
            )
