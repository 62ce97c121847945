"""Generation beside llama.cpp."""

import functools
import math
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from benchmarks.harness import Bench, Result, seconds
from benchmarks.host import Host, model, serve
from benchmarks.inputs import Prompts, model_path, prose_tokens
from benchmarks.llama_peer import Llama, load_model, system_info
from wasmllm.runners import native
from wasmllm.store.directory import read_directory

STREAMS = 16


@dataclass(frozen=True)
class Work:
    title: str
    kind: Literal["decode", "prefill", "streams"]
    prompt: int
    steps: int = 0


DECODE = Work("Decode", "decode", 16, 64)
PREFILL = Work("Prefill of 256", "prefill", 256)
BATCH = Work(f"{STREAMS} streams", "streams", 2, 32)
LONG_DECODE = Work("Decode after 2,048", "decode", 2048, 32)
LONG_PREFILL = Work("Prefill of 2,048", "prefill", 2048)

TABLE: dict[tuple[str, native.Quantize], list[tuple[Work, float]]] = {
    ("360M", "int8"): [
        (DECODE, 1.3),
        (PREFILL, 1.6),
        (BATCH, 2.0),
        (LONG_DECODE, 1.2),
        (LONG_PREFILL, 1.2),
    ],
    ("135M", "int8"): [(replace(DECODE, steps=128), 1.2), (PREFILL, 1.2), (BATCH, 1.2)],
    ("1.7B", "int8"): [
        (replace(DECODE, steps=16), 1.2),
        (PREFILL, 1.2),
        (replace(BATCH, steps=6), 1.2),
    ],
    ("1.7B", "int4"): [(replace(DECODE, steps=24), 1.2)],
}


def run(bench: Bench) -> Iterator[Result]:
    bench.notes.append(f"The peer is {system_info()}.")
    prompts = Prompts()
    models = {f"{name}-{quantize}": model(name, quantize=quantize) for name, quantize in TABLE}
    with serve(bench, models) as host:
        for (name, quantize), works in TABLE.items():
            served, theirs = f"{name}-{quantize}", {"int8": "Q8_0", "int4": "Q4_0"}[quantize]
            host.generate_together(served, [prompts.take(1) for _ in range(STREAMS)], 2)
            for work, target in works:
                settings = _fastest_settings(work.kind, work.prompt, bench.threads)
                with _peer(name, theirs, work, bench.threads, settings) as peer:
                    ours = _ours(host, served, work, prompts)
                    rates, peer_rates = bench.take_turns(ours, peer, warm_up=False)
                yield Result(
                    f"{work.title}, {name} {quantize}",
                    "tokens/s",
                    rates,
                    peer_rates,
                    f"llama.cpp {theirs}",
                    at_least=target,
                    charted=True,
                )
        yield _bandwidth_share(bench, _ours(host, "360M-int8", DECODE, prompts))


def _ours(host: Host, served: str, work: Work, prompts: Prompts) -> Callable[[], float]:
    def prefill() -> float:
        answer = host.generate(served, prompts.take(work.prompt), 1)
        return answer.prompt_tokens / answer.seconds

    def streams() -> float:
        texts = [prompts.take(work.prompt) for _ in range(STREAMS)]
        tokens = work.steps + 1
        return STREAMS * tokens / seconds(lambda: host.generate_together(served, texts, tokens))

    # Only what follows the first token is timed, so both sides may keep this prompt's KV.
    context = prompts.take(work.prompt)

    def decode() -> float:
        return host.generate(served, context, work.steps + 1).decode_rate

    return {"prefill": prefill, "streams": streams, "decode": decode}[work.kind]


@contextmanager
def _peer(
    name: str, quantization: str, work: Work, threads: int, settings: tuple[bool, bool]
) -> Iterator[Callable[[], float]]:
    prompt, answer = prose_tokens(work.prompt), prose_tokens(work.steps, work.prompt)
    count = STREAMS if work.kind == "streams" else 1
    llama = Llama(
        load_model(name, quantization),
        threads,
        streams=count,
        length=work.prompt + work.steps + 1,
        flash_attention=settings[0],
        unified_cache=settings[1],
    )

    def prefill() -> float:
        return work.prompt / llama.prefill(prompt)

    def streams() -> float:
        taken = llama.prefill(prompt, count) + llama.decode(answer, work.prompt, count)
        return count * (work.steps + 1) / taken

    def decode() -> float:
        return work.steps / llama.decode(answer, work.prompt)

    with closing(llama):
        llama.prefill(prompt if work.kind == "decode" else prompt[:2], count)
        yield {"prefill": prefill, "streams": streams, "decode": decode}[work.kind]


@functools.cache
def _fastest_settings(
    kind: Literal["decode", "prefill", "streams"], prompt: int, threads: int
) -> tuple[bool, bool]:
    """Whether llama.cpp does such work faster with flash attention, and with a unified cache."""
    trial = Work("", kind, prompt, 0 if kind == "prefill" else 8)
    tries = 1 if (kind, prompt) == ("prefill", LONG_PREFILL.prompt) else 3

    def rate(settings: tuple[bool, bool]) -> float:
        with _peer("135M", "Q8_0", trial, threads, settings) as peer:
            return max(peer() for _ in range(tries))

    caches = (False, True) if kind == "streams" else (False,)
    return max(((flash, unified) for flash in (True, False) for unified in caches), key=rate)


def _bandwidth_share(bench: Bench, decode: Callable[[], float]) -> Result:
    """The weights that a step must read, beside the faster of two ways to read as many bytes."""
    tensors = read_directory(model_path("360M")).tensors.values()
    size = sum(math.prod(tensor.shape) for tensor in tensors) * 33 // 32
    memory = np.ones((size // 4 // 4096, 4096), np.float32)

    def read() -> float:
        with ThreadPoolExecutor(bench.threads) as pool:
            parts = np.array_split(memory, bench.threads)
            ways = (lambda: list(pool.map(np.max, parts)), lambda: memory @ memory[0])
            return memory.nbytes / min(seconds(way) for way in ways for _ in range(5)) / 1e9

    ours, plain = bench.take_turns(lambda: decode() * size / 1e9, read, warm_up=False)
    return Result("Weights read in decode, 360M int8", "GB/s", ours, plain, "memory bandwidth")
