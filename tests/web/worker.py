"""An exec handler that answers as each body tells it to."""

import json
import sys

for line in sys.stdin:
    delivery = json.loads(line)
    answer = {"shard": delivery["shard"], "id": delivery["id"], "outcome": "done"}
    print(
        json.dumps(answer | json.loads(delivery["body"]).get("answer", {})), flush=True
    )
