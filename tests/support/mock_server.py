"""A loopback HTTP server that plays a script: one function for each request, the last repeated."""

import itertools
import json
import threading
import time
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from email.message import Message
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


@dataclass(frozen=True)
class Received:
    path: str
    headers: Message
    content: bytes
    at: float

    @property
    def body(self):
        return json.loads(self.content)


@dataclass
class Mock:
    url: str
    script: list
    received: list = field(default_factory=list)
    hung_up: threading.Event = field(default_factory=threading.Event)


def reply(body, status=200, content_type="application/json", **headers):
    data = body if isinstance(body, bytes) else json.dumps(body).encode()

    def act(handler):
        _begin(handler, status, content_type=content_type, content_length=len(data), **headers)
        handler.wfile.write(data)

    return act


def stream(*events, then="end", source=()):
    """Bytes go as they are, and anything else as an event. `then` may be "cut" or "stall".

    `source` gives more events, each when it is wanted.
    """

    def act(handler):
        _begin(handler, 200, content_type="text/event-stream", transfer_encoding="chunked")
        for event in itertools.chain(events, source):
            data = event if isinstance(event, bytes) else f"data: {json.dumps(event)}\n\n".encode()
            handler.wfile.write(b"%x\r\n%b\r\n" % (len(data), data))
        if then == "end":
            handler.wfile.write(b"0\r\n\r\n")
        else:
            (stall if then == "stall" else cut)(handler)

    return act


def stall(handler):
    """Says nothing more, until the client hangs up."""
    with suppress(OSError):
        handler.rfile.read()
    handler.server.mock.hung_up.set()
    cut(handler)


def cut(handler):
    handler.close_connection = True


def _begin(handler, status, **headers):
    handler.send_response(status)
    for name, value in headers.items():
        handler.send_header(name.replace("_", "-"), str(value))
    handler.end_headers()


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def handle(self):
        try:
            super().handle()
        except OSError:  # It may hang up before the script has been played.
            self.server.mock.hung_up.set()

    def do_POST(self):
        mock, content = self.server.mock, self.rfile.read(int(self.headers["content-length"] or 0))
        self.received = Received(self.path, self.headers, content, time.monotonic())
        mock.received.append(self.received)
        mock.script[min(len(mock.received), len(mock.script)) - 1](self)

    do_GET = do_POST

    def log_message(self, *_):
        pass


@contextmanager
def mock_server(*script):
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        server.mock = Mock(f"http://127.0.0.1:{server.server_port}", list(script))
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server.mock
        finally:
            server.shutdown()
