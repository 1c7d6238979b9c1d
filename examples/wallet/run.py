"""Feeds the wallets through four faults, and checks every balance. Run `make wallet`."""

import argparse
import json
import random
import shutil
import signal
import sqlite3
import sys
import tempfile
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

from services import Failed, Services, request, wait_until
from wallet import SCHEMA, next_balance

CUSTOMERS = [f"customer-{n}" for n in range(10)]
PAUSE = 0.004
OUTAGE = 4

Event = dict[str, Any]


class Shop:
    """Publishes each event to any nsqd, once the last has been confirmed."""

    def __init__(self, ports: list[int]) -> None:
        self.ports = ports
        self.closed = threading.Event()
        self.seqs: Counter[str] = Counter()
        self.balances: Counter[str] = Counter()

    def trade(self) -> None:
        while not self.closed.wait(PAUSE):
            customer, amount = random.choice(CUSTOMERS), random.randint(-60, 50)
            self.publish(self.book(customer, amount))

    def book(self, customer: str, amount: int) -> Event:
        self.seqs[customer] += 1
        self.balances[customer] = next_balance(self.balances[customer], amount)
        return {"customer": customer, "seq": self.seqs[customer], "amount": amount}

    def publish(self, event: Event) -> None:
        topic = "payments" if event["amount"] < 0 else "deposits"
        request(
            random.choice(self.ports), f"/pub?topic={topic}", json.dumps(event).encode()
        )


class Drill:
    def __init__(self, services: Services, database: sqlite3.Connection) -> None:
        self.services, self.database = services, database
        self.shop = Shop(services.http_ports)

    def column(self, name: str) -> Counter[str]:
        rows = self.database.execute(f"SELECT customer, {name} FROM accounts")
        return Counter(dict(rows))

    def catch_up(self, customers: list[str], more: int) -> None:
        """Waits until each has had what was published so far, and `more` events after that."""
        goal = Counter({it: self.shop.seqs[it] + more for it in customers})

        def is_reached() -> bool:
            if letters := self.dead_letters():
                raise Failed(f"{len(letters)} events came after a gap: {letters[0]}")
            return self.column("seq") >= goal

        wait_until("the wallets to catch up", is_reached)

    def kill_leader(self) -> None:
        leader = json.loads(self.services.ask("status", "--json"))["leader"]
        self.services.members[leader].kill()

    def lock_database(self) -> None:
        self.database.execute("BEGIN EXCLUSIVE")
        time.sleep(OUTAGE)
        self.database.execute("ROLLBACK")

    def freeze_customer(self) -> None:
        frozen, *others = CUSTOMERS
        freeze = "UPDATE accounts SET is_frozen = ? WHERE customer = ?"
        self.database.execute(freeze, (True, frozen))
        self.catch_up(others, 40)
        if self.column("seq")[frozen] >= self.shop.seqs[frozen]:
            raise Failed(f"{frozen} did not wait")
        self.database.execute(freeze, (False, frozen))

    def run(self) -> None:
        faults = {
            "Killing the leader": self.kill_leader,
            f"Locking the database for {OUTAGE} s": self.lock_database,
            "Failing one customer while the others go on": self.freeze_customer,
        }
        with ThreadPoolExecutor() as threads:
            trading = threads.submit(self.shop.trade)
            try:
                self.catch_up(CUSTOMERS, 20)
                for name, fault in faults.items():
                    print(name, flush=True)
                    fault()
                    self.catch_up(CUSTOMERS, 10)
            finally:
                self.shop.closed.set()
                trading.result()
        self.catch_up(CUSTOMERS, 0)
        print("Publishing two events in the wrong order, and redriving one", flush=True)
        self.close_gap()

    def close_gap(self) -> None:
        customer = CUSTOMERS[0]
        first, second = self.shop.book(customer, 30), self.shop.book(customer, -20)
        self.shop.publish(second)
        self.shop.publish(first)
        wait_until("the first", lambda: self.column("seq")[customer] == first["seq"])
        wait_until("a dead letter", self.dead_letters)
        self.services.ask("dead-letters", "redrive", f"--key={customer}")
        self.catch_up(CUSTOMERS, 0)

    def dead_letters(self) -> list[str]:
        return self.services.ask("dead-letters", "list", "--json").splitlines()

    def check(self) -> None:
        seqs, balances = self.column("seq"), self.column("balance")
        print(f"\n{'Customer':14}{'Events':>7}{'Balance':>9}{'Expected':>10}")
        for it in CUSTOMERS:
            print(f"{it:14}{seqs[it]:7}{balances[it]:9}{self.shop.balances[it]:10}")
        if (seqs, balances) != (self.shop.seqs, self.shop.balances):
            raise Failed("the balances are wrong")
        print(f"\nAll {seqs.total()} events were applied once and in order.")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("nsqshard", type=Path)
    parser.add_argument("servers", type=Path, help="has etcd, nsqd and nsqlookupd")
    arguments = parser.parse_args()
    nsqshard, servers = arguments.nsqshard.resolve(), arguments.servers.resolve()
    if not nsqshard.is_file():
        parser.error(f"there is no {nsqshard}")

    for number in signal.SIGINT, signal.SIGTERM, signal.SIGHUP:
        signal.signal(number, lambda number, _: sys.exit(128 + number))
    folder = Path(tempfile.mkdtemp(prefix="nsqshard-wallet."))
    with ExitStack() as cleanup:
        removal = cleanup.enter_context(ExitStack())
        removal.callback(shutil.rmtree, folder)
        try:
            print("Starting etcd, three nsqd and three members.", flush=True)
            services, path = (
                Services(cleanup, folder, nsqshard, servers),
                folder / "wallet.db",
            )
            database = sqlite3.connect(path, timeout=30, isolation_level=None)
            cleanup.enter_context(closing(database)).executescript(SCHEMA)
            for name in "abc":
                services.start_member(name, path)
            drill = Drill(services, database)
            drill.run()
            drill.check()
        except (Failed, OSError) as failure:
            print(f"\nFAILED: {failure}\nThe logs are in {folder}", file=sys.stderr)
            removal.pop_all()
            return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
