"""Serving HTTP through a fresh Python guest for each request."""

import os
import re
import statistics
import subprocess
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, contextmanager
from dataclasses import dataclass
from functools import partial
from http.client import HTTPConnection
from pathlib import Path

import psutil

from benchmarks.harness import Bench, Result, seconds
from benchmarks.host import WASMLLM, built_guest

MANIFEST = """
spin_manifest_version = 2
application.name = "serving"
trigger.http = [{ route = "/...", component = "main" }]
component.main.source = "serving.wasm"
"""
MIB = 1 << 20
REQUESTS_IN_A_ROUND = 300
WARM_UP_REQUESTS, SOAK_REQUESTS = 1000, 20_000


@dataclass(frozen=True)
class Server:
    connection: HTTPConnection
    process: psutil.Process
    compilations: int
    route: str = ""

    def ask(self, path: str, expected: bytes, body: bytes | None = None) -> None:
        self.connection.request("GET" if body is None else "POST", self.route + path, body)
        if self.connection.getresponse().read() != expected:
            raise RuntimeError(f"{path} gave a wrong answer")

    def hello(self) -> None:
        self.ask("/", b"hello")

    def health(self) -> None:
        self.ask("/.well-known/spin/health", b"OK")

    def upload(self, size: int) -> None:
        self.ask("/upload", b"%d" % size, bytes(size))

    def download(self, size: int) -> None:
        self.ask("/download", bytes(size), b"%d" % size)


def run(bench: Bench) -> Iterator[Result]:
    built_guest(bench, "serving")
    (bench.scratch / "spin.toml").write_text(MANIFEST)
    own_cache = {"WASMLLM_CACHE_DIR": str(bench.scratch / "cache")}
    with serve(bench.scratch, own_cache) as cold:
        pass
    with serve(bench.scratch, own_cache) as server:
        work = "Components compiled by a restart"
        yield Result(
            work, "", [server.compilations], [cold.compilations], "the first start", at_most=0
        )
        yield from _times(bench, server)
        yield _memory(server)


def _times(bench: Bench, server: Server) -> Iterator[Result]:
    def median(ask: Callable[[], None]) -> float:
        return 1000 * statistics.median(seconds(ask) for _ in range(REQUESTS_IN_A_ROUND))

    ours, peer = bench.take_turns(partial(median, server.hello), partial(median, server.health))
    yield Result("A hello request", "ms", ours, peer, "a bare route", "difference", at_most=4)

    for name, move in [("request", server.upload), ("response", server.download)]:
        large, small = bench.take_turns(
            *(partial(seconds, partial(move, size)) for size in (10 * MIB, MIB))
        )
        yield Result(f"A {name} body of 10 MiB", "s", large, small, "1 MiB", at_most=11)


def _memory(server: Server) -> Result:
    resident = []
    for count in (WARM_UP_REQUESTS, SOAK_REQUESTS):
        for _ in range(count):
            server.hello()
        resident.append([server.process.memory_info().rss / MIB])
    before, after = resident
    work = f"The host's resident memory after {SOAK_REQUESTS:,} requests"
    return Result(work, "MiB", after, before, "before", "difference", at_most=2)


@contextmanager
def serve(directory: Path, variables: Mapping[str, str], *flags: str) -> Iterator[Server]:
    command = [*WASMLLM, "up", "--listen=127.0.0.1:0", *flags]
    environment = {**os.environ, **variables}
    with subprocess.Popen(
        command, cwd=directory, env=environment, stderr=subprocess.PIPE, text=True
    ) as process:
        try:
            assert process.stderr is not None
            log = ""
            while not (serving := re.search(r"Serving http://([\d.:]+)", log)):
                if not (line := process.stderr.readline()):
                    raise RuntimeError(f"the host did not start:\n{log}")
                log += line
            with closing(HTTPConnection(serving[1])) as connection:
                yield Server(connection, psutil.Process(process.pid), log.count("Compiling"))
        finally:
            process.terminate()
