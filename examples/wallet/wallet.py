"""Applies each event to a balance exactly once, and in order. Usage: wallet.py DATABASE PORT

An event is {"customer": "ada", "seq": 1, "amount": -5}. `seq` counts each customer's from 1.
"""

import json
import sqlite3
import sys
from contextlib import closing
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

SCHEMA = """
PRAGMA journal_mode = WAL;
CREATE TABLE fences (shard INTEGER PRIMARY KEY, epoch INTEGER NOT NULL);
CREATE TABLE accounts (
    customer TEXT PRIMARY KEY,
    seq INTEGER NOT NULL DEFAULT 0,
    balance INTEGER NOT NULL DEFAULT 0,
    is_frozen INTEGER NOT NULL DEFAULT 0
);
"""

RAISE_FENCE = """
INSERT INTO fences VALUES (:shard, :epoch)
ON CONFLICT (shard) DO UPDATE SET epoch = excluded.epoch WHERE epoch <= excluded.epoch
"""


def next_balance(balance: int, amount: int) -> int:
    """A payment that is not covered is declined, so the order of events changes the result."""
    return balance + amount if balance + amount >= 0 else balance


def apply(database: sqlite3.Connection, delivery: dict[str, Any]) -> HTTPStatus:
    """Only an OK is to be committed."""
    event = json.loads(delivery["body"])
    if not database.execute(RAISE_FENCE, delivery).rowcount:
        return HTTPStatus.SERVICE_UNAVAILABLE  # The shard has a newer owner.
    database.execute(
        "INSERT OR IGNORE INTO accounts (customer) VALUES (:key)", delivery
    )
    seq, balance, is_frozen = database.execute(
        "SELECT seq, balance, is_frozen FROM accounts WHERE customer = :key", delivery
    ).fetchone()
    if event["seq"] <= seq:
        return HTTPStatus.OK  # A duplicate.
    if event["seq"] > seq + 1:
        return (
            HTTPStatus.UNPROCESSABLE_ENTITY
        )  # A gap. The event becomes a dead letter.
    if is_frozen:
        return HTTPStatus.LOCKED  # It is retried, and only this customer waits.
    database.execute(
        "UPDATE accounts SET seq = ?, balance = ? WHERE customer = ?",
        (event["seq"], next_balance(balance, event["amount"]), delivery["key"]),
    )
    return HTTPStatus.OK


def transact(path: str, delivery: dict[str, Any]) -> HTTPStatus:
    try:
        with closing(
            sqlite3.connect(path, timeout=1, isolation_level=None)
        ) as database:
            # Survives a killed process. To survive a power cut too, leave this at its default.
            database.execute("PRAGMA synchronous = NORMAL")
            database.execute("BEGIN IMMEDIATE")
            status = apply(database, delivery)
            database.execute("COMMIT" if status == HTTPStatus.OK else "ROLLBACK")
            return status
    except sqlite3.OperationalError:
        return HTTPStatus.SERVICE_UNAVAILABLE


class Wallet(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_POST(self) -> None:
        delivery = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        status = transact(sys.argv[1], delivery)
        if status != HTTPStatus.OK:
            self.log_message("%s: %s", status.phrase, delivery["body"])
        self.send_response_only(status)
        self.send_header("Content-Length", "0")
        self.end_headers()


if __name__ == "__main__":
    ThreadingHTTPServer(("127.0.0.1", int(sys.argv[2])), Wallet).serve_forever()
