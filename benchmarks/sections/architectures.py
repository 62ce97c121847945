"""Other architectures, beside the transformers runner."""

import functools
import sys
from collections.abc import Iterator, Sequence
from typing import Any

from benchmarks.harness import Bench, Result, seconds
from benchmarks.host import Host, model, peak_bytes, serve, worker_of
from benchmarks.inputs import Prompts, passages

PEER = "transformers float32"


def run(bench: Bench) -> Iterator[Result]:
    bench.notes.append('Both sides run behind HTTP and a guest; the peer has `quantize = "none"`.')
    texts = passages(48)
    for name in ("MPNet", "ModernBERT"):
        with serve(bench, _both(name)) as host:
            sides = (functools.partial(_rate, host, side, texts) for side in ("ours", "peer"))
            ours, peer = bench.take_turns(*sides)
        work = f"{len(texts)} texts of mixed lengths, {name}"
        yield Result(work, "texts/s", ours, peer, PEER, at_least=3)
    yield from _mixture(bench)


def _both(name: str) -> dict[str, dict[str, Any]]:
    return {"ours": model(name, device="cpu"), "peer": model(name, device="cpu", quantize="none")}


def _mixture(bench: Bench) -> Iterator[Result]:
    prompts = Prompts()
    with serve(bench, _both("Granite MoE")) as host:

        def decode(side: str, tokens: int) -> float:
            return host.generate(side, prompts.take(16), tokens).decode_rate

        def prefill(side: str) -> float:
            answer = host.generate(side, prompts.take(256), 1)
            return answer.prompt_tokens / answer.seconds

        prefill("ours")
        worker = worker_of(host.process)
        ours, peer = bench.take_turns(lambda: decode("ours", 64), lambda: decode("peer", 16))
        yield Result("Decode, Granite MoE", "tokens/s", ours, peer, PEER, at_least=6)
        ours, peer = bench.take_turns(
            lambda: prefill("ours"), lambda: prefill("peer"), warm_up=False
        )
        yield Result("Prefill of about 300, Granite MoE", "tokens/s", ours, peer, PEER)
        if sys.platform == "linux":
            mine, its = ([peak_bytes(side) / 1e9] for side in (worker, worker_of(host.process)))
            yield Result("Its worker's peak memory", "GB", mine, its, PEER, "none", at_most=1.8)


def _rate(host: Host, side: str, texts: Sequence[str]) -> float:
    return len(texts) / seconds(lambda: host.embed(side, texts))
