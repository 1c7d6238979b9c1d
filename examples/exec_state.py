"""An `exec` handler that takes batches, and keeps each shard's counts in memory.

handler: {type: exec, run: [python3, examples/exec_state.py, DIR], events: true, batch: {}}

DIR stands for a store that every member reaches. The counts are loaded when a shard is granted, and
flushed when it is released, so they follow the shard exactly through every planned move. A crash loses
what was counted since the last flush. Where that matters, flush before each answer.
"""

import json
import sys
import time
from collections import Counter
from pathlib import Path

FLUSH_SECONDS = 10


class Shard:
    def __init__(self, file: Path) -> None:
        self.file = file
        self.counts: Counter[str] = Counter(
            json.loads(file.read_text()) if file.exists() else {}
        )
        self.flushed_at = time.monotonic()

    def count(self, keys: list[str]) -> None:
        self.counts.update(keys)
        if time.monotonic() - self.flushed_at > FLUSH_SECONDS:
            self.flush()

    def flush(self) -> None:
        draft = self.file.with_suffix(".draft")
        draft.write_text(json.dumps(self.counts))
        draft.replace(self.file)
        self.flushed_at = time.monotonic()


def main(store: Path) -> None:
    store.mkdir(exist_ok=True)
    shards: dict[int, Shard] = {}
    for line in sys.stdin.buffer:
        request = json.loads(line)
        shard = request["shard"]
        match request.get("event"):
            case "granted":
                shards[shard] = Shard(store / f"{shard}.json")
            case "released":
                shards.pop(shard).flush()
            case "lost":
                # Another member may own it by now, so nothing is written.
                shards.pop(shard, None)
            case _:
                shards[shard].count(
                    [delivery["key"] for delivery in request["deliveries"]]
                )
        print(
            json.dumps({"shard": shard, "id": request["id"], "outcome": "done"}),
            flush=True,
        )


if __name__ == "__main__":
    main(Path(sys.argv[1]))
