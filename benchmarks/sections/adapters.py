"""LoRA adapters beside their base."""

import json
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

from benchmarks.harness import Bench, Result, seconds
from benchmarks.host import Host, model, serve, worker_of
from benchmarks.inputs import Prompts, model_path, tokenizer
from wasmllm.store.directory import read_directory

RANK = 16
STREAMS = 16
TOKENS = 48
CONFIGURED = 200
IDLE_SECONDS = 10


def run(bench: Bench) -> Iterator[Result]:
    bench.notes.append(f"Each adapter has rank {RANK}, on all seven matrices of every layer.")
    for name in ("360M", "135M"):
        yield from _speed(bench, name)
    yield from _memory(bench, "135M")


def _speed(bench: Bench, name: str) -> Iterator[Result]:
    adapters, prompts = _tables(bench, name, STREAMS), Prompts()

    def streams(models: Sequence[str]) -> Callable[[], float]:
        def run() -> None:
            texts = [prompts.take(2) for _ in models]
            with ThreadPoolExecutor(STREAMS) as pool:
                list(pool.map(host.generate, models, texts, [TOKENS] * STREAMS))

        return lambda: STREAMS * TOKENS / seconds(run)

    def decode(served: str) -> Callable[[], float]:
        return lambda: host.generate(served, prompts.take(2), TOKENS).decode_rate

    def prefill(served: str) -> Callable[[], float]:
        return lambda: 256 / host.generate(served, prompts.take(256), 1).seconds

    first = next(iter(adapters))
    with serve(bench, {name: model(name), **adapters}) as host:
        ours, base = bench.take_turns(streams([*adapters]), streams([name] * STREAMS))
        work = f"{STREAMS} streams on {STREAMS} adapters, {name}"
        yield Result(work, "tokens/s", ours, base, "the base", at_least=0.8)
        for work, side in (("Decode", decode), ("Prefill of 256", prefill)):
            ours, base = bench.take_turns(side(first), side(name))
            yield Result(f"{work} on one adapter, {name}", "tokens/s", ours, base, "the base")


def _memory(bench: Bench, name: str) -> Iterator[Result]:
    adapters = _tables(bench, name, CONFIGURED, idle_unload_seconds=IDLE_SECONDS)
    # Or the prefix cache, which keeps a page of each adapter's prompt, would be most of the growth.
    base = model(name, kv_cache_mib=16)
    with serve(bench, {name: base, **adapters}, {"benchmark": 1, "other": 1}) as host:
        other = Host(host.port, host.process, "other")
        _longest_gap(other, name)  # So that the base's own memory is all there,
        for number in range(50):  # and its prefix cache's, and the guest's.
            host.generate(name, f"{number} Hello", 1)
        worker = worker_of(host.process)

        def resident() -> list[float]:
            return [(worker.memory_info().rss + host.process.memory_info().rss) / 1e6]

        before, (first, *rest) = resident(), adapters
        waits = [host.generate(each, "Hello", 1).seconds * 1e3 for each in (first, *rest[:-8])]
        warm = [host.generate(rest[-9], "Hello", 1).seconds * 1e3 for _ in waits]
        calm = _longest_gap(other, name)
        with ThreadPoolExecutor(1) as pool:
            loads = pool.map(lambda each: host.generate(each, "Hello", 1), rest[-8:])
            disturbed = _longest_gap(other, name)
            list(loads)
        used = resident()
        time.sleep(IDLE_SECONDS + 1)
        idle = resident()
    work = f"Host and worker, just after {CONFIGURED} adapters were used in turn, {name}"
    yield Result(work, "MB", used, before, "before any", "difference")
    yield Result("… once they are idle", "MB", idle, before, "before any", "difference")
    yield Result("First token of an adapter's first use", "ms", waits, warm, "loaded", "difference")
    work = "Another tenant's longest wait for a token while 8 adapters load"
    yield Result(work, "ms", [disturbed], [calm], "while none does", "difference")


def _longest_gap(host: Host, name: str) -> float:
    [token] = tokenizer(name).encode(" the")
    arrivals = [time.perf_counter() for _ in host.stream(name, "Count", 200, token)]
    return 1e3 * max(later - earlier for earlier, later in pairwise(arrivals))


def _tables(bench: Bench, name: str, count: int, **more: object) -> dict[str, dict[str, object]]:
    """The folders link to one file of weights, but each is read, packed and held on its own."""
    weights, tables = _random_weights(bench, name), {}
    for number in range(count):
        folder = bench.scratch / f"{name}-{number}-of-{count}"
        folder.mkdir()
        (folder / "adapter_model.safetensors").symlink_to(weights)
        (folder / "adapter_config.json").write_text(json.dumps({"r": RANK, "lora_alpha": RANK}))
        tables[folder.name] = {"base": name, "adapter": str(folder), **more}
    return tables


def _random_weights(bench: Bench, name: str) -> Path:
    random, tensors = np.random.default_rng(0), {}
    for key, tensor in read_directory(model_path(name)).tensors.items():
        if key.endswith("_proj.weight"):
            at, (outputs, inputs) = f"base_model.model.{key.removesuffix('.weight')}", tensor.shape
            for half, shape in (("A", (RANK, inputs)), ("B", (outputs, RANK))):
                tensors[f"{at}.lora_{half}.weight"] = random.normal(0, 0.02, shape).astype("f4")
    save_file(tensors, file := bench.scratch / f"{name}.safetensors")
    return file
