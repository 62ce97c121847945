"""`wasmllm up` and `wasmllm serve` with several tenants, and what their processes hold."""

import json
import os
import re
import shutil
import socket
import time
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from http.client import HTTPException, HTTPResponse
from pathlib import Path

import psutil
from wasmtime import wat2wasm

from tests.models.tiny_vision import build_vision_model
from tests.support import formats, hostile
from tests.support.adapters import write_adapter
from tests.support.apps import STATE, app_guest
from tests.support.engines import worker_processes
from tests.support.guests import ROOT
from tests.support.http_scripts import async_guest, scripted_guest
from tests.support.hub import MINILM, RERANKER, SMOL, snapshot
from tests.support.mock_server import cut, mock_server, reply, stream
from tests.support.scripts import write_config
from tests.support.server import Server, start
from tests.support.serving import tiny_models

IS_LONG = bool(os.environ.get("WASMLLM_LONG_SOAK"))
WEIGHTS = {"greedy": 1, "bystander": 1, "favourite": 100}
APP_MIB, INSTANCE_MIB, HOST_MIB, DATABASE_MIB = 1024 if IS_LONG else 384, 128, 128, 8
PLACES = 300
"""Of these, one tenant can take 200."""
PATIENCE_SECONDS = 120
OTHER_FORMATS = ("wasi-3", "october-module", "wagi")
_CUT = 0
"""The status of a response that was begun and never ended, or that never came."""


@dataclass(frozen=True)
class Request:
    """With a tenant's name in the place of `{tenant}`, `head` suits either kind of host."""

    head: str
    body: bytes = b""


def request(path, body=b"", headers=None, method="POST"):
    body = body if isinstance(body, bytes) else json.dumps(body, separators=",:").encode()
    headers = {"host": "{tenant}.localhost", "authorization": "Bearer {tenant}"} | (headers or {})
    if "transfer-encoding" not in headers:
        headers.setdefault("content-length", len(body))
    lines = "".join(f"{name}: {value}\r\n" for name, value in headers.items())
    return Request(f"{method} {path} HTTP/1.1\r\n{lines}\r\n", body)


def send(connection, tenant, asked):
    with suppress(OSError):  # A refusal need not wait for the rest.
        connection.sendall(asked.head.replace("{tenant}", tenant).encode())
        connection.sendall(asked.body)


def receive(connection):
    """The status, and the first 64 KiB of the body."""
    body = b""
    with HTTPResponse(connection) as response:
        try:
            response.begin()
            while piece := response.read1(1 << 20):
                body += piece[: max(0, (64 << 10) - len(body))]
        except (ConnectionError, HTTPException):
            return _CUT, body
        return _CUT if response.length else response.status, body


def tracebacks(log):
    """The host's own. A guest's lines begin with its name."""
    return set(re.findall(r"\n(?:  \+ Exception Group )?Traceback.*\n(?: .*\n)*.*", log))


@dataclass(frozen=True)
class Host:
    server: Server
    folder: Path

    @property
    def port(self):
        return int(self.server.url.rpartition(":")[2])

    def connect(self):
        connection = socket.create_connection(("127.0.0.1", self.port), PATIENCE_SECONDS)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        return connection

    def ask(self, tenant, asked):
        with self.connect() as connection:
            send(connection, tenant, asked)
            return receive(connection)

    def processes(self):
        host = psutil.Process(self.server.process.pid)
        return [host, *host.children(recursive=True)]

    def model_workers(self):
        return worker_processes(self.server.process.pid)

    def sql_workers(self):
        return hostile.forked(self.server.process.pid, "wasmllm.sql.worker")

    def total(self, measure):
        amount = 0
        for process in self.processes():
            with suppress(psutil.Error, OSError):
                amount += measure(process)
        return amount

    def held_mib(self):
        """A page that forked processes share counts once, and one of a mapped file not at all."""

        def held_kib(process):
            text = Path(f"/proc/{process.pid}/smaps_rollup").read_text()
            return sum(map(int, re.findall(r"Pss_(?:Anon|Shmem): +(\d+)", text)))

        return self.total(held_kib) >> 10

    def wiped_mib(self):
        """The part of that in the host's closed pages, which is what guests left in wiped slots."""
        text = Path(f"/proc/{self.server.process.pid}/smaps").read_text()
        return sum(map(int, re.findall(r" ---p .*\n(?:.*\n)*?Anonymous: +(\d+)", text))) >> 10

    def stored_mib(self, tenant):
        size = 0
        for file in (self.folder / tenant).glob(".spin/*.db*"):
            with suppress(FileNotFoundError):
                size += file.stat().st_size
        return size >> 20

    def is_idle(self):
        """For a moment it uses no core and wants none, and nothing is paused or being prepared."""

        def wanting(process):
            threads = Path(f"/proc/{process.pid}/task").glob("*/stat")
            return sum(stat.read_text().rpartition(") ")[2][0] in "RT" for stat in threads)

        def spent(process):
            return sum(process.cpu_times()[:2])

        before = self.total(spent)
        time.sleep(0.05)
        is_quiet = abs(self.total(spent) - before) < 0.015 and not self.total(wanting)
        return is_quiet and not hostile.forked(self.server.process.pid)


def _write_config(folder, is_real, keys="", **more_models):
    """No answer of `model` ends by itself if it is tiny, and one prompt can fill its KV cache."""
    tiny = {name: table["path"] for name, table in tiny_models(folder).items()}
    base = snapshot(SMOL) if is_real else tiny["chat"]
    budgets = {"kv_cache_mib": 32 if is_real else 1, "adapter_memory_mib": 24 if is_real else 1}
    models = {
        "model": {"path": base, **budgets},
        "embedder": snapshot(MINILM) if is_real else tiny["embedder"],
        "reranker": snapshot(RERANKER) if is_real else tiny["reranker"],
        **more_models,
    }
    for seed in range(2):
        adapter = write_adapter(base, folder / f"adapter-{seed}", seed, rank=16 if is_real else 40)
        models[adapter.name] = {"base": "model", "adapter": adapter}
    lines = [
        f"tenants.{name} = {{ weight = {weight}{keys.format(name)} }}"
        for name, weight in WEIGHTS.items()
    ]
    lines += [
        f"limits.app_memory_mib = {APP_MIB}",
        f"limits.instance_memory_mib = {INSTANCE_MIB}",
        f"limits.host_memory_mib = {HOST_MIB}",
        f"limits.database_mib = {DATABASE_MIB}",
        f"limits.max_concurrent_requests = {PLACES}",
    ]
    return write_config(folder, models, "\n".join(lines)), list(models)


def _write_app(folder, guests, models, upstream):
    """Each guest answers under its own name. They may ask only their app and `upstream`."""
    (folder / "files").mkdir(parents=True)
    (folder / "files/data").write_bytes(bytes(1 << 20))
    lines = ["spin_manifest_version = 2", f'application.name = "{folder.name}"']
    for name, source in guests.items():
        lines += [
            f'[[trigger.http]]\nroute = "/{name}/..."\ncomponent = "{name}"',
            *['executor.type = "wagi"'] * (name == "wagi"),
            f"[component.{name}]\nsource = '{source}'\nai_models = {models}\n{STATE}",
            f'files = ["files"]\nallowed_outbound_hosts = ["{upstream}", "http://self"]',
            f'variables.upstream = "{upstream}"\nenvironment.UPSTREAM = "{upstream}"',
        ]
    (folder / "spin.toml").write_text("\n".join(lines))
    return folder / "spin.toml"


def _ignore(handler):
    """It keeps nothing of an upload, and says nothing."""
    while handler.rfile.read1(1 << 20):
        pass
    cut(handler)


def _endless_trailers(handler):
    handler.wfile.write(b"HTTP/1.1 200 OK\r\ntransfer-encoding: chunked\r\n\r\n0\r\n")
    while True:
        handler.wfile.write(b"a: b\r\n" * 10_000)


def _upstream(handler):
    acts = {
        "/small": lambda: reply(b"hello"),
        "/headers": lambda: reply(b"", filler="a" * 70_000),
        "/trailers": lambda: _endless_trailers,
        "/silent": lambda: _ignore,
        "/endless": lambda: stream(source=iter(lambda: bytes(1 << 20), None)),
        "/crumbs": lambda: stream(source=iter(lambda: time.sleep(0.0005) or b"a", None)),
    }
    acts[handler.path]()(handler)


@contextmanager
def _started(folder, *arguments):
    with start(*arguments, "--admin-listen", "127.0.0.1:0") as server:
        yield Host(server, folder)
    shutil.rmtree(folder)


@contextmanager
def app_host(folder, is_real):
    """An app for each tenant, of the guests that run a script, `greedy.wat` and some in C."""
    config, models = _write_config(folder, is_real)
    wat = folder / "greedy.wasm"
    wat.write_bytes(wat2wasm((ROOT / "benchmarks/guests/greedy.wat").read_text()))
    guests = {"sdk": app_guest(), "wasi": scripted_guest(), "async": async_guest(), "wat": wat}
    guests |= {name: formats.built(name) for name in OTHER_FORMATS}
    with mock_server(_upstream) as mock:
        flags = [f"-f{_write_app(folder / name, guests, models, mock.url)}" for name in WEIGHTS]
        with _started(folder, "up", "--runtime-config-file", config, *flags) as host:
            yield host


def api_host(folder, is_real):
    """Each tenant's key is its name."""
    more = {"vision": build_vision_model(folder / "vision")} if is_real else {}
    config, _ = _write_config(folder, is_real, ', api_keys = ["{}"]', **more)
    return _started(folder, "serve", "--runtime-config-file", config)
