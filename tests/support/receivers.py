"""A receiver of alerts on loopback."""

import json
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple


class Delivery(NamedTuple):
    at: float
    path: str
    headers: dict
    body: bytes
    status: int

    @property
    def json(self):
        return json.loads(self.body)


class LoopbackReceiver:
    """`answer` gives the status and the headers for a request's body."""

    def __init__(self, clock=time.time):
        self.attempts, self.answer = [], lambda body: (204, {})
        receiver = self

        class Handler(BaseHTTPRequestHandler):
            def do_POST(self):
                body = self.rfile.read(int(self.headers.get("content-length", 0)))
                status, headers = receiver.answer(body)
                receiver.attempts.append(Delivery(clock(), self.path, dict(self.headers), body, status))
                self.send_response(status)
                for header in headers.items():
                    self.send_header(*header)
                self.end_headers()

            do_GET = do_POST

            def log_message(self, *parts):
                pass

        self._server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self._server.server_port}/hook/s3cret"

    @property
    def taken(self):
        return [attempt for attempt in self.attempts if attempt.status < 300]

    @property
    def news(self):
        """Such as `started budget_low`, for each webhook message that it took."""
        return [f"{it.json['type'].removeprefix('alert.')} {it.json['data']['kind']}" for it in self.taken]

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, args=(0.01,)).start()
        return self

    def __exit__(self, *failure):
        self._server.shutdown()
        self._server.server_close()
