"""A loopback server with the three routes of the Hugging Face hub that a pull uses."""

import contextlib
import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

REPOSITORY = "acme/tiny"


class FakeHub(ThreadingHTTPServer):
    def __init__(self, directory):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        paths = [path for path in directory.rglob("*") if path.is_file()]
        self.files = {path.relative_to(directory).as_posix(): path.read_bytes() for path in paths}
        self.downloads = []
        """The name and first byte of each file that was asked for."""
        self.honours_ranges = True
        self.tamper = lambda name, start, body: body
        """Gives the bytes that are really sent."""

    @property
    def commit(self):
        return hashlib.sha1(b"".join(self.files.values())).hexdigest()

    def tree(self):
        for name, data in self.files.items():
            blob = hashlib.sha1(b"blob %d\0%s" % (len(data), data)).hexdigest()
            entry = {"type": "file", "path": name, "size": len(data), "oid": blob}
            if name.endswith(".safetensors"):
                digest = hashlib.sha256(data).hexdigest()
                entry["lfs"] = {"oid": digest, "size": len(data), "pointerSize": 130}
            yield entry


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, self.path.partition("?")[0]
        if path == f"/api/models/{REPOSITORY}":
            self._reply(200, json.dumps({"id": REPOSITORY, "sha": hub.commit}).encode())
        elif path == f"/api/models/{REPOSITORY}/tree/{hub.commit}":
            self._reply(200, json.dumps(list(hub.tree())).encode())
        elif (name := path.removeprefix(f"/{REPOSITORY}/resolve/{hub.commit}/")) in hub.files:
            asked = re.fullmatch(r"bytes=(\d+)-", self.headers.get("range", ""))
            start = int(asked[1]) if asked and hub.honours_ranges else 0
            hub.downloads.append((name, start))
            body = hub.files[name][start:]
            self._reply(206 if start else 200, hub.tamper(name, start, body), len(body))
        else:
            self._reply(404, b"{}")

    def _reply(self, status, body, length=None):
        self.send_response(status)
        self.send_header("content-length", str(length or len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *arguments):
        pass


@contextlib.contextmanager
def serve_hub(directory):
    with FakeHub(directory) as hub:
        threading.Thread(target=hub.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield hub
        finally:
            hub.shutdown()
