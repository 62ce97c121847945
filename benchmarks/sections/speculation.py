"""Speculation by prompt lookup."""

import functools
from collections.abc import Iterator
from dataclasses import replace

from benchmarks.harness import Bench, Result
from benchmarks.host import model, serve
from benchmarks.inputs import PROSE

PARAGRAPH = PROSE.split("\n\n")[1]
WORK = (
    ("An answer that quotes its prompt", f"Repeat this text exactly:\n\n{PARAGRAPH}", 0, 1.5),
    ("An answer that does not", "Write a long story about a lighthouse keeper.", 0.8, 0.97),
)


def run(bench: Bench) -> Iterator[Result]:
    models = {"on": model("360M", speculation=True), "off": model("360M")}
    with serve(bench, models) as host:
        for work, question, temperature, target in WORK:
            chat = [{"role": "user", "content": question}]
            sides = (
                functools.partial(host.generate, name, chat, 96, temperature=temperature, seed=1)
                for name in models
            )
            # 3% is small beside the noise, so this takes three times the rounds.
            on, off = replace(bench, rounds=3 * bench.rounds).take_turns(*sides)
            if len({answer.text for answer in on + off}) != 1:
                raise RuntimeError("speculation changed the answer")
            rates = ([answer.decode_rate for answer in side] for side in (on, off))
            yield Result(
                f"{work}, 360M", "tokens/s", next(rates), next(rates), "without", at_least=target
            )
