"""A stock pynsq consumer, found through lookupd, that requeues each message six times."""

import sys
from collections import Counter

import nsq

tries = Counter()


def handle(message):
    tries[message.id] += 1
    if tries[message.id] <= 6:
        message.enable_async()
        message.requeue(delay=0, backoff=False)
        return None
    print(message.body.decode(), flush=True)
    return True


nsq.Reader(
    "in",
    "python",
    message_handler=handle,
    lookupd_http_addresses=[sys.argv[1]],
    max_in_flight=20,
)
nsq.run()
