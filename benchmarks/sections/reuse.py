"""Reusing an instance."""

import statistics
from collections.abc import Iterator
from functools import partial

from benchmarks.harness import Bench, Result, seconds
from benchmarks.sections.serving import REQUESTS_IN_A_ROUND, Server, serve
from tests.support import formats, guests
from tests.support.spin_toolchains import spin_5_component


def run(bench: Bench) -> Iterator[Result]:
    python = guests.built("benchmarks/guests/serving/app.py")
    sources = {"python": python, "spin-5": spin_5_component()}
    formats.write_app(bench.scratch / "spin.toml", sources, "")
    with (
        serve(bench.scratch, {}, "--max-instance-reuse-count=1000") as reusing,
        serve(bench.scratch, {}) as fresh,
    ):
        for name, guest in (("python", "our Python SDK"), ("spin-5", "spin-sdk 5")):
            sides = (partial(_milliseconds, server, name) for server in (reusing, fresh))
            ours, peer = bench.take_turns(*sides)
            yield Result(f"A hello from {guest}, reused", "ms", ours, peer, "a fresh instance")


def _milliseconds(server: Server, name: str) -> float:
    server.connection.close()  # It may have been idle for longer than the host keeps one.
    routed = Server(server.connection, server.process, 0, f"/{name}")
    return 1000 * statistics.median(seconds(routed.hello) for _ in range(REQUESTS_IN_A_ROUND))
