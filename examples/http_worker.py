"""An `http` handler that prints each message. Usage: http_worker.py [PORT]

handler: {type: http, url: "http://127.0.0.1:8080/"}
"""

import json
import sys
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class Worker(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"  # Keeps connections open.

    def do_POST(self) -> None:
        delivery = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if "body" in delivery:
            sys.stdout.write(f"{delivery['key']} {delivery['body']}\n")
            sys.stdout.flush()
            self.send_response_only(HTTPStatus.OK)
        else:
            self.send_response_only(HTTPStatus.UNPROCESSABLE_ENTITY)
        self.send_header("Content-Length", "0")
        self.end_headers()


class Server(ThreadingHTTPServer):
    request_queue_size = 128  # Above handler.concurrency.


if __name__ == "__main__":
    port = int(sys.argv[1]) if len(sys.argv) > 1 else 8080
    Server(("127.0.0.1", port), Worker).serve_forever()
