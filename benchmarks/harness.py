"""What a section is given, and what it gives back."""

import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, TypeVar

T = TypeVar("T")

SETTLING_SECONDS = 0.25
"""Our host works on for a moment after it has answered, which must not slow the next side."""


@dataclass(frozen=True)
class Share:
    """Our rate over the one that a limit of the machine allows, for each round."""

    limit: str
    samples: Sequence[float]
    at_least: float | None = None


@dataclass(frozen=True)
class Result:
    """One row of the report. `ours` and `peer` hold one sample for each round."""

    work: str
    unit: str
    ours: Sequence[float]
    peer: Sequence[float] = ()
    peer_name: str = ""
    comparison: Literal["ratio", "difference", "none"] = "ratio"
    at_least: float | None = None
    at_most: float | None = None
    """The target for `figure`."""
    charted: bool = False
    slower_peers: Mapping[str, float] = field(default_factory=dict)
    share: Share | None = None

    @property
    def figures(self) -> list[float]:
        """Each round's comparison with the peer, or our own sample where there is none."""
        if not self.peer or self.comparison == "none":
            return list(self.ours)
        pairs = zip(self.ours, self.peer, strict=True)
        return [a / b if self.comparison == "ratio" else a - b for a, b in pairs]

    @property
    def figure(self) -> float:
        return statistics.median(self.figures)

    @property
    def met(self) -> bool:
        too_low = self.at_least is not None and self.figure < self.at_least
        return not too_low and (self.at_most is None or self.figure <= self.at_most)


@dataclass(frozen=True)
class Bench:
    rounds: int
    threads: int
    scratch: Path
    """An empty directory that lasts as long as the section."""
    ik_llama: Path | None
    """Its `llama-batched-bench`."""
    notes: list[str] = field(default_factory=list)
    """Sentences to stand above the section's table."""

    def take_turns(self, *sides: Callable[[], T], warm_up: bool = True) -> list[list[T]]:
        """Each side's sample from each round. The order reverses every round, to cancel drift."""
        for side in sides if warm_up else ():
            side()
        samples: list[list[T]] = [[] for _ in sides]
        turns = list(zip(sides, samples, strict=True))
        for _ in range(self.rounds):
            for side, taken in turns:
                time.sleep(SETTLING_SECONDS)
                taken.append(side())
            turns.reverse()
        return samples


def seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def items_a_second(work: Callable[[Sequence[T]], object], items: Sequence[T]) -> float:
    """A few items are done many times over."""
    repeats = 1 if len(items) > 16 else 100 // len(items)
    return len(items) * repeats / seconds(lambda: [work(items) for _ in range(repeats)])
