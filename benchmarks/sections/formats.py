"""Requests and bodies through each format of guest."""

import statistics
from collections.abc import Callable, Iterator
from functools import partial

from benchmarks.harness import Bench, Result, seconds
from benchmarks.sections.serving import MIB, REQUESTS_IN_A_ROUND, Server, serve
from tests.support import formats, guests
from tests.support.spin_toolchains import spin_5_component

SIZE = 10 * MIB
GUESTS = {
    "old-abi": ("a core module in C, with whole bodies", 2, 200),
    "wasi-2-module": ("a core module in C, with streams", 2, 200),
    "wasi-3": ("a WASI 0.3 component in C", None, 200),
    "spin-5": ("spin-sdk 5 (WASI 0.3)", 12, 200),
    "python": ("our Python SDK (WASI 0.2)", None, 34),
}
"""What each is, the most milliseconds for a hello, and the least MiB/s."""


def run(bench: Bench) -> Iterator[Result]:
    sources = {name: formats.built(name) for name in GUESTS if name in formats.FORMATS}
    sources |= {
        "spin-5": spin_5_component(),
        "python": guests.built("benchmarks/guests/serving/app.py"),
    }
    formats.write_app(bench.scratch / "spin.toml", sources, "")
    with serve(bench.scratch, {}) as server:
        for name, (guest, slowest, least) in GUESTS.items():
            routed = Server(server.connection, server.process, 0, f"/{name}")
            ours, peer = bench.take_turns(
                partial(_milliseconds, routed.hello), partial(_milliseconds, server.health)
            )
            work = f"A hello from {guest}"
            yield Result(work, "ms", ours, peer, "a bare route", "difference", at_most=slowest)
            for way, move in [("into", routed.upload), ("out of", routed.download)]:
                [rates] = bench.take_turns(partial(_rate, move))
                yield Result(f"10 MiB {way} it", "MiB/s", rates, at_least=least)


def _milliseconds(ask: Callable[[], None]) -> float:
    return 1000 * statistics.median(seconds(ask) for _ in range(REQUESTS_IN_A_ROUND // 3))


def _rate(move: Callable[[int], None]) -> float:
    return SIZE / MIB / seconds(partial(move, SIZE))
