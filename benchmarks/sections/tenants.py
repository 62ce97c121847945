"""Tenants that share a model, and the cores."""

import functools
import statistics
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace

from benchmarks import greed
from benchmarks.harness import Bench, Result, seconds
from benchmarks.host import WASMLLM, Host, model, running, serve, write_config
from benchmarks.inputs import Prompts, passages, tokenizer

MODEL = "135M"
BATCH = 16
QUEUED = 64
WEIGHTS = {"light": 1, "heavy": 2, "other": 1}


def run(bench: Bench) -> Iterator[Result]:
    models = {MODEL: model(MODEL, max_batch_size=BATCH), "MiniLM": model("MiniLM")}
    with serve(bench, models, WEIGHTS) as host:
        light, heavy, other = (replace(host, tenant=tenant) for tenant in WEIGHTS)
        prompts = Prompts()
        host.generate(MODEL, prompts.take(8), 2)
        yield from _prefix_cache(bench, light, other, prompts)
        yield _flood(bench, light, other, prompts)
        yield _weights(bench, heavy, light)
        yield _two_models(bench, host, prompts)
    yield from _greedy_guests(bench)


def _prefix_cache(bench: Bench, owner: Host, stranger: Host, prompts: Prompts) -> Iterator[Result]:
    first, repeated, foreign = [], [], []
    for _ in range(bench.rounds):
        prompt = prompts.take(500)
        first.append(1000 * owner.generate(MODEL, prompt, 1).seconds)
        repeated.append(1000 * owner.generate(MODEL, prompt, 1).seconds)
        foreign.append(1000 * stranger.generate(MODEL, prompt, 1).seconds)
    work = f"First token of 500, {MODEL}"
    yield Result(f"{work}, repeated", "ms", repeated, first, "the first time", at_most=0.1)
    yield Result(
        f"{work}, from another tenant", "ms", foreign, first, "the first time", at_least=0.8
    )


def _flood(bench: Bench, flooding: Host, quiet: Host, prompts: Prompts) -> Result:
    def first_token(clients: int) -> float:
        with _busy(flooding, clients, tokens=48):
            waits = [quiet.generate(MODEL, prompts.take(16), 1).seconds for _ in range(12)]
        return 1000 * statistics.mean(waits)

    # One place short of a full batch, so that the quiet tenant fills it and nobody queues.
    sides = (functools.partial(first_token, clients) for clients in (BATCH + QUEUED, BATCH - 1))
    flooded, full = bench.take_turns(*sides, warm_up=False)
    work = f"First token while another tenant keeps {QUEUED} queued"
    return Result(work, "ms", flooded, full, "a full batch with no queue", at_most=3)


def _weights(bench: Bench, heavy: Host, light: Host) -> Result:
    rates: tuple[list[float], list[float]] = [], []
    with _busy(heavy, 2 * BATCH, 48) as ours, _busy(light, 2 * BATCH, 48) as theirs:
        for _ in range(bench.rounds):
            before, began = (ours(), theirs()), time.perf_counter()
            time.sleep(3)
            for rate, count, earlier in zip(rates, (ours, theirs), before, strict=True):
                rate.append((count() - earlier) / (time.perf_counter() - began))
    work = "A saturating tenant of weight 2"
    return Result(work, "tokens/s", *rates, "one of weight 1", at_least=1.8, at_most=2.2)


def _two_models(bench: Bench, host: Host, prompts: Prompts) -> Result:
    """Each model's rate beside the other, as a share of its rate alone; taking turns sums to 1."""
    texts = passages(48)
    works: list[Callable[[], object]] = [
        lambda: host.generate(MODEL, prompts.take(2), 48),
        lambda: host.embed("MiniLM", texts),
    ]

    def rate(work: Callable[[], object], until: float) -> float:
        """Calls a second, leaving out the last call, which the other side may not have shared."""
        times = []
        while time.perf_counter() < until:
            times.append(seconds(work))
        return 1 / statistics.mean(times[:-1] or times)

    def share() -> float:
        alone = [rate(work, time.perf_counter() + 1.5) for work in works]
        with ThreadPoolExecutor(len(works)) as pool:
            together = pool.map(rate, works, [time.perf_counter() + 3] * len(works))
            return sum(shared / own for shared, own in zip(together, alone, strict=True))

    works[1]()
    (shares,) = bench.take_turns(share, warm_up=False)
    work = "A generator and an encoder, busy together"
    return Result(work, "of taking turns", shares, at_least=0.8)


def _greedy_guests(bench: Bench) -> Iterator[Result]:
    config = write_config(bench, {"model": model(MODEL)})
    command = [*WASMLLM, "up", "--listen", "127.0.0.1:0", "--runtime-config-file", str(config)]
    command += greed.write_apps(bench.scratch)
    with running(command, bench.scratch / "greed.log", "bystander") as host:

        def beside(count: int, path: str, body: bytes) -> list[float]:
            with greed.requests(host.port, count, path, body):
                time.sleep(1 if count else 0.3)
                return [mean_time("/infer", 4), mean_time("/ping", 30)]

        def mean_time(path: str, count: int) -> float:
            times = []
            for _ in range(count):
                time.sleep(0.007)  # Out of step with the epoch.
                times.append(seconds(lambda: host.post(path, "Once upon a time")))
            return 1000 * statistics.mean(times)

        host.post("/infer", "Warm")
        for count, work in [(190, "compute"), *((48, work) for work in greed.WORK)]:
            sides = (functools.partial(beside, each, *greed.WORK[work]) for each in (count, 0))
            rounds = bench.take_turns(*sides, warm_up=False)
            for index, asked in enumerate((f"8 tokens of {MODEL}", "A ping")):
                crowded, quiet = ([each[index] for each in side] for side in rounds)
                name = f"{asked} while {count} guests of another app {work}"
                yield Result(name, "ms", crowded, quiet, "a quiet host", at_most=3)


@contextmanager
def _busy(host: Host, clients: int, tokens: int) -> Iterator[Callable[[], int]]:
    """Keeps that many requests open. Gives a function that counts the tokens received so far."""
    stop, started = threading.Event(), threading.Event()
    received = [0] * clients
    (token,) = tokenizer(MODEL).encode("~")

    def client(index: int) -> None:
        # Of different lengths, so that requests do not all end in the same step.
        length = tokens + index % BATCH
        while not stop.is_set():
            for piece in host.stream(MODEL, "a", length, token):
                started.set()
                received[index] += piece.count(b"~")
                if stop.is_set():
                    break

    with ThreadPoolExecutor(clients) as pool:
        futures = [pool.submit(client, index) for index in range(clients)]
        try:
            started.wait()
            time.sleep(1)
            yield lambda: sum(received)
        finally:
            stop.set()
    for future in futures:
        future.result()
