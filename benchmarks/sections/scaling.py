"""Ten times the work."""

import sys
from collections.abc import Callable, Iterator

from benchmarks.harness import Bench, Result, seconds
from benchmarks.host import Host, model, peak_bytes, serve, worker_of
from benchmarks.inputs import Prompts, model_path, passages
from wasmllm.store.directory import read_directory

USUAL_PROMPT = 200
NOISE = 1.1
"""Room in the targets for the difference between two timings of the same work."""


def run(bench: Bench) -> Iterator[Result]:
    prompts = Prompts()

    def prompt(host: Host, times: int) -> object:
        return host.generate("135M", prompts.take(USUAL_PROMPT * times), 1)

    def streams(host: Host, times: int) -> object:
        return host.generate_together("135M", [prompts.take(8) for _ in range(4 * times)], 16)

    def texts(host: Host, times: int) -> object:
        return host.embed("MiniLM", passages(50 * times))

    with serve(bench, {}):
        pass  # The first host compiles the guest, which would hide the peaks of the work.
    growth = _multiplications(10 * USUAL_PROMPT) / _multiplications(USUAL_PROMPT)
    yield from _scale(bench, "A prompt of 2,000 tokens", "135M", prompt, growth)
    yield from _scale(bench, "40 streams", "135M", streams, 10)
    yield from _scale(bench, "500 texts", "MiniLM", texts, 10)


def _multiplications(tokens: int) -> float:
    """In a prefill. Attention makes it grow faster than the prompt."""
    directory = read_directory(model_path("135M"))
    shapes = (tensor.shape for name, tensor in directory.tensors.items() if "_proj" in name)
    weights = sum(rows * columns for rows, columns in shapes)
    attention = directory.config["num_hidden_layers"] * directory.config["hidden_size"] * tokens
    return float(tokens * (weights + attention))


def _scale(
    bench: Bench, work: str, name: str, job: Callable[[Host, int], object], growth: float
) -> Iterator[Result]:
    with serve(bench, {name: model(name)}) as host:
        peaks = []
        for times in (1, 10):
            job(host, times)
            if sys.platform == "linux":
                peaks.append(sum(map(peak_bytes, (host.process, worker_of(host.process)))) / 1e6)
        large, usual = bench.take_turns(
            lambda: seconds(lambda: job(host, 10)),
            lambda: seconds(lambda: job(host, 1)),
            warm_up=False,
        )
    limit = round(growth * NOISE, 1)
    yield Result(f"{work}, {name}: time", "s", large, usual, "a tenth of it", at_most=limit)
    if peaks:
        yield Result(
            "… peak memory of host and worker",
            "MB",
            peaks[1:],
            peaks[:1],
            "a tenth of it",
            "difference",
        )
