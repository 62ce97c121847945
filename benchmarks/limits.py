"""What the cores can compute and read, and how near to that a piece of work comes."""

import ctypes
import math
import os
import subprocess
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from benchmarks.harness import Bench, seconds
from benchmarks.inputs import model_path
from benchmarks.peers import Work
from wasmllm.store.directory import read_directory

_PRODUCTS = 10**10


@dataclass(frozen=True)
class Cost:
    """Of each token or text. A product of 16-bit numbers counts as two of bytes."""

    products: float
    bytes: float = 0


class Limits:
    def __init__(self, bench: Bench) -> None:
        library, source = bench.scratch / "limits.so", Path(__file__).with_suffix(".c")
        flags = ["-O2", "-march=native", "-shared", "-fPIC"]
        subprocess.run([os.environ.get("CC", "cc"), *flags, source, "-o", library], check=True)
        self._library, self._threads = ctypes.CDLL(str(library)), bench.threads
        self._memory = np.ones((bench.threads, 2**29 // bench.threads), np.int8)

    def bound(self, cost: Cost) -> tuple[str, Callable[[], float]]:
        """The limit that such work meets first, and a way to sample the rate that it allows."""
        bounds = {"arithmetic": lambda: self._products_a_second() / cost.products}
        if cost.bytes:
            bounds["memory"] = lambda: self._bytes_a_second() / cost.bytes
        return min(bounds.items(), key=lambda bound: bound[1]())

    def _products_a_second(self) -> float:
        taken = self._least_time(lambda _: self._library.multiply(ctypes.c_int64(_PRODUCTS)))
        return self._threads * _PRODUCTS / taken

    def _bytes_a_second(self) -> float:
        def read(streams: int) -> float:
            sizes = ctypes.c_size_t(self._memory.shape[1]), ctypes.c_size_t(streams)
            return self._least_time(
                lambda thread: self._library.read_memory(self._memory[thread].ctypes, *sizes)
            )

        return self._memory.nbytes / min(map(read, (1, 4, 8)))

    def _least_time(self, work: Callable[[int], object]) -> float:
        with ThreadPoolExecutor(self._threads) as pool:
            threads = range(self._threads)
            return min(seconds(lambda: list(pool.map(work, threads))) for _ in range(3))


def generation_cost(name: str, bits: int, work: Work) -> Cost:
    config, weights = _shape(name)
    width, layers = config["hidden_size"], config["num_hidden_layers"]
    output = config["vocab_size"] * width
    keys = layers * width * config["num_key_value_heads"] // config["num_attention_heads"]
    if work.kind == "prefill":
        # Only the last token goes all through the last layer.
        return Cost((weights + 2 * layers * width * work.prompt) * (layers - 1) / layers)
    seen = work.prompt + work.steps / 2
    products = weights + output + 4 * layers * width * seen
    # A block of 32 has a byte for its step. The output layer keeps 8 bits.
    weight_bytes = (weights * (bits + 0.25) + output * 8.25) / 8
    return Cost(products, weight_bytes / work.streams + 4 * keys * seen)


def embedding_cost(name: str, lengths: Sequence[int]) -> Cost:
    config, weights = _shape(name)
    attention = 4 * config["num_hidden_layers"] * config["hidden_size"]
    return Cost(sum(length * (weights + attention * length) for length in lengths) / len(lengths))


def _shape(name: str) -> tuple[dict[str, int], int]:
    """The config, and the number of weights in the layers' matrices."""
    directory = read_directory(model_path(name))
    shapes = [tensor.shape for key, tensor in directory.tensors.items() if "layer" in key]
    return dict(directory.config), sum(math.prod(shape) for shape in shapes if len(shape) == 2)
