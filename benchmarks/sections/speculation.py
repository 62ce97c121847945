"""Speculation, by prompt lookup and with a draft model."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass, replace

from benchmarks.harness import Bench, Result
from benchmarks.host import model, serve
from benchmarks.inputs import PROSE

PARAGRAPH = PROSE.split("\n\n")[1]
QUOTING = f"Repeat this text exactly:\n\n{PARAGRAPH}"
STORY = "Write a long story about a lighthouse keeper."
ESSAY = "Explain how a bicycle's gears work, and why they make hills easier."


@dataclass(frozen=True)
class Work:
    title: str
    model: str
    question: str
    temperature: float
    at_least: float | None
    rounds: int = 1
    """As a multiple of the usual."""


WORK = (
    Work("An answer that quotes its prompt, 360M", "360M", QUOTING, 0, 1.5),
    # 3% is small beside the noise.
    Work("An answer that does not, 360M", "360M", STORY, 0.8, 0.97, rounds=3),
    Work("An explanation, greedy, 1.7B with the 135M as draft", "1.7B", ESSAY, 0, 1.4),
    Work("A story, greedy, with that draft", "1.7B", STORY, 0, 1.4),
    Work("A story at temperature 0.8, with that draft", "1.7B", STORY, 0.8, None),
)


def run(bench: Bench) -> Iterator[Result]:
    models = {
        "360M": model("360M", speculation=True),
        "1.7B": model("1.7B", speculation=True, draft="135M"),
        "135M": model("135M"),
        **{f"{name} without": model(name) for name in ("360M", "1.7B")},
    }
    with serve(bench, models) as host:
        for work in WORK:
            chat = [{"role": "user", "content": work.question}]
            ask = functools.partial(host.generate, temperature=work.temperature, seed=1)
            on, off = replace(bench, rounds=work.rounds * bench.rounds).take_turns(
                functools.partial(ask, work.model, chat, 96),
                functools.partial(ask, f"{work.model} without", chat, 96),
            )
            if len({answer.text for answer in on + off}) != 1:
                raise RuntimeError("speculation changed the answer")
            ours, plain = ([answer.decode_rate for answer in side] for side in (on, off))
            yield Result(work.title, "tokens/s", ours, plain, "without", at_least=work.at_least)
