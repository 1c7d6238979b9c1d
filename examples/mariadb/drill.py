"""Fails a MariaDB primary in one way after another, under a steady writer. Run `make mariadb`."""

import argparse
import shutil
import signal
import sys
import tempfile
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path

from cluster import Cluster, Failed, Host
from writer import Writer


class Drill:
    """Each fault returns the hosts that may take over."""

    def __init__(self, cleanup: ExitStack, cluster: Cluster) -> None:
        self.cluster = cluster
        self.primary = cluster.heal()
        self.writer = Writer(cleanup, cluster, self.primary)

    @property
    def replicas(self) -> list[Host]:
        return self.cluster.others(self.primary)

    def kill_database(self) -> list[Host]:
        self.primary.database.kill()
        return self.replicas

    def kill_host(self) -> list[Host]:
        self.primary.member.kill()
        return self.kill_database()

    def kill_member(self) -> list[Host]:
        self.primary.member.kill()
        return self.replicas

    def cut_from_etcd(self) -> list[Host]:
        self.primary.link.signal(signal.SIGSTOP)
        return self.replicas

    def freeze_host(self) -> list[Host]:
        self.primary.member.signal(signal.SIGSTOP)
        self.primary.database.signal(signal.SIGSTOP)
        return self.replicas

    def let_lag(self, replica: Host) -> None:
        replica.sql("STOP SLAVE IO_THREAD")
        self.writer.wait_for_writes([self.primary])

    def kill_with_a_lagging_replica(self) -> list[Host]:
        # The first would win a tie.
        behind, ahead = self.replicas
        self.let_lag(behind)
        self.kill_database()
        return [ahead]

    def switch(self) -> list[Host]:
        heir = self.replicas[-1]
        self.cluster.command("transfer-leader", heir.name)
        return [heir]

    def switch_to_a_lagging_replica(self) -> list[Host]:
        self.let_lag(self.replicas[-1])
        return self.switch()

    def run(self, fault: "Fault") -> float:
        """Causes the fault, undoes it once another node has taken over, and returns the outage."""
        old, writer = self.primary, self.writer
        writer.wait_for_writes([old])
        start = len(writer.writes) - 1
        heirs = [host.name for host in fault(self)]
        writer.wait_for_writes(self.replicas)
        winner = next(it.node for it in writer.writes[start:] if it.node != old.name)
        if winner not in heirs:
            raise Failed(f"{winner} took over instead of {heirs[0]}")

        for service in old.link, old.database, old.member:
            service.signal(signal.SIGCONT)
        try:
            self.primary = self.cluster.heal()
        finally:
            # Two primaries are also the likeliest reason for a cluster that does not heal.
            writer.check_one_primary()
        for host in self.cluster.hosts:
            writer.check_nothing_lost(host)
        return writer.longest_gap(start)


Fault = Callable[[Drill], list[Host]]

# With the target for the write outage, in seconds.
FAULTS: list[tuple[str, Fault, int | None]] = [
    ("Kill the database", Drill.kill_database, 2),
    ("Kill the host", Drill.kill_host, 5),
    ("Kill the member alone", Drill.kill_member, None),
    ("Cut the member from etcd", Drill.cut_from_etcd, None),
    ("Freeze the host", Drill.freeze_host, None),
    ("Kill the database, one replica lagging", Drill.kill_with_a_lagging_replica, 2),
    ("Switch by hand", Drill.switch, 1),
    ("Switch by hand to a lagging replica", Drill.switch_to_a_lagging_replica, None),
]


def run_all(drill: Drill, rounds: int) -> None:
    print(f"\n{'Fault':40}{'Primary':12}{'Outage':>8}  Target")
    for name, fault, target in FAULTS * rounds:
        old = drill.primary.name
        print(f"{name:40}", end="", flush=True)
        outage = drill.run(fault)
        verdict = (
            f"{target} s, {'met' if outage <= target else 'MISSED'}" if target else "-"
        )
        print(f"{old} -> {drill.primary.name}  {outage:6.2f} s  {verdict}", flush=True)
    print(
        f"\nAll {len(drill.writer.writes)} acknowledged writes are on all three nodes. No two nodes"
        " both acknowledged writes,\nand each old primary rejoined as a replica."
    )


def interrupt(number: int, _frame: object) -> None:
    sys.exit(128 + number)


def handle_signals(handler: Callable[[int, object], None] | signal.Handlers) -> None:
    for number in signal.SIGINT, signal.SIGTERM, signal.SIGHUP:
        signal.signal(number, handler)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("nsqshard", type=Path)
    parser.add_argument("etcd", type=Path)
    parser.add_argument("--rounds", type=int, default=1)
    arguments = parser.parse_args()
    binaries = [path.resolve() for path in (arguments.nsqshard, arguments.etcd)]
    for path in binaries:
        if not path.is_file():
            parser.error(f"there is no {path}")
    if arguments.rounds < 1:
        parser.error("--rounds must be at least 1")

    handle_signals(interrupt)
    folder, keep_logs = Path(tempfile.mkdtemp(prefix="nsqshard-mariadb.")), False
    cleanup = ExitStack()
    try:
        print(
            "Starting etcd, three MariaDB nodes and a member beside each.", flush=True
        )
        cluster = Cluster(cleanup, folder, *map(str, binaries))
        cluster.start()
        run_all(Drill(cleanup, cluster), arguments.rounds)
    except Failed as failure:
        print(f"\nFAILED: {failure}\nThe logs are in {folder}", file=sys.stderr)
        keep_logs = True
    finally:
        handle_signals(signal.SIG_IGN)
        cleanup.close()
        if not keep_logs:
            shutil.rmtree(folder)
    return int(keep_logs)


if __name__ == "__main__":
    sys.exit(main())
