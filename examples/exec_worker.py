"""An `exec` handler that counts each key's messages.

handler: {type: exec, run: [python3, examples/exec_worker.py]}
"""

import json
import sys
from collections import Counter


def main() -> None:
    counts: Counter[str] = Counter()
    for line in sys.stdin.buffer:
        delivery = json.loads(line)
        answer = {"shard": delivery["shard"], "id": delivery["id"], "outcome": "done"}
        if "body" in delivery:
            key = delivery["key"]
            counts[key] += 1
            # stdout is for answers. stderr reaches the member's log.
            print(f"{key} has had {counts[key]}", file=sys.stderr)
        else:
            answer |= {"outcome": "reject", "error": "the body is not UTF-8"}
        print(json.dumps(answer), flush=True)


if __name__ == "__main__":
    main()
