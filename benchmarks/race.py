"""Our rate beside the fastest of several peers, and beside the machine's limit."""

import statistics
from collections.abc import Callable, Mapping

from benchmarks.harness import Bench, Result, Share

Rate = Callable[[], float]

CONTENDING = 0.6
"""A peer that reaches less of the fastest one's rate is not timed again."""


def race(
    bench: Bench,
    work: str,
    unit: str,
    ours: Rate,
    peers: Mapping[str, Rate],
    limit: tuple[str, Rate],
    at_least: float | None,
) -> Result:
    rates = {name: peer() for name, peer in peers.items()}
    names = contenders(rates)
    mine, allowed, *theirs = bench.take_turns(
        ours, limit[1], *(peers[name] for name in names), warm_up=False
    )
    samples = dict(zip(names, theirs, strict=True))
    rates |= {name: statistics.median(taken) for name, taken in samples.items()}
    fastest = max(names, key=rates.__getitem__)
    del rates[fastest]
    share = Share(limit[0], [rate / most for rate, most in zip(mine, allowed, strict=True)])
    return Result(
        work,
        unit,
        mine,
        samples[fastest],
        fastest,
        at_least=at_least,
        charted=True,
        slower_peers=rates,
        share=share,
    )


def contenders(rates: Mapping[str, float]) -> list[str]:
    return [name for name, rate in rates.items() if rate >= CONTENDING * max(rates.values())]
