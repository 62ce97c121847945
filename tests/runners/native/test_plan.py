"""Graphs that no architecture has yet, against the same arithmetic in numpy."""

import numpy as np
import pytest

from tests.support.reference import relative_error
from tests.support.tiny_models import tiny_model
from wasmllm.kernels import interface
from wasmllm.kernels.interface import Activation, RowKey
from wasmllm.kernels.library import Kernels
from wasmllm.runners.native import architectures, graph
from wasmllm.runners.native.checkpoint import Uncovered
from wasmllm.runners.native.executable import Batch, Executable
from wasmllm.runners.native.packed import pack_draft
from wasmllm.runners.native.plan import Plan
from wasmllm.store.directory import read_directory
from wasmllm.store.weights import StoredTensor

SIZE = 48
TOKENS = [3, 1, 4, 1, 5, 9, 2]


class Twins:
    """Makes each value twice: in the graph, and as the floats that it should have."""

    def __init__(self, folder, seed):
        self.folder, self.random, self.floats = folder, np.random.default_rng(seed), {}

    def tensor(self, *shape):
        data = self.random.normal(0, shape[-1] ** -0.5, shape).astype(np.float32)
        file = self.folder / str(self.random.integers(1 << 62))
        data.tofile(file)
        return StoredTensor(file=file, dtype="F32", shape=shape, offset=0), data

    def note(self, value, floats):
        self.floats[value] = floats
        return value

    def lookup(self):
        table, data = self.tensor(10, SIZE)
        return self.note(graph.lookup(table, RowKey.TOKEN), data[TOKENS])

    def linear(self, x, size=SIZE):
        weight, data = self.tensor(size, SIZE)
        return self.note(graph.linear(x, [weight], [], 8), self.floats[x] @ data.T)

    def norm(self, x):
        (weight, data), floats = self.tensor(SIZE), self.floats[x]
        scaled = floats / np.sqrt((floats**2).mean(axis=1, keepdims=True))
        return self.note(graph.rms_norm(x, graph.vector(weight), 0), scaled * data)

    def tanh(self, x):
        return self.note(graph.activate(x, Activation.TANH), np.tanh(self.floats[x]))

    def add(self, x, y):
        return self.note(graph.add(x, y), self.floats[x] + self.floats[y])

    def attend(self, x):
        projections = self.linear(x, 3 * SIZE)
        queries, keys, values = np.split(self.floats[projections], 3, axis=1)
        weights = np.exp(queries @ keys.T / SIZE**0.5)
        attended = graph.attend(projections, graph.Attention(1, 1, SIZE, cache=0, causal=False))
        return self.note(attended, weights / weights.sum(axis=1, keepdims=True) @ values)


@pytest.mark.parametrize("seed", range(40))
def test_any_value_may_have_several_readers(tmp_path, seed):
    twins = Twins(tmp_path, seed)
    values = [twins.lookup()]
    makers = [
        lambda x, y: twins.norm(x),
        lambda x, y: twins.linear(x),
        lambda x, y: twins.tanh(twins.linear(x)),
        lambda x, y: twins.add(x, twins.linear(y)),
        lambda x, y: twins.add(x, twins.lookup()),
        lambda x, y: twins.add(x, twins.norm(y)),
    ]
    for maker in twins.random.choice(makers, 6):
        values.append(maker(*twins.random.choice(values, 2)))
    result = twins.attend(values[-1])
    for value in twins.random.permutation(values):
        result = twins.add(result, twins.linear(value))

    plan, kernels, batch = Plan(result), Kernels(1), Batch()
    weights = pack_draft(plan.weights, kernels)
    batch.add(TOKENS, 0, [0], range(len(TOKENS)))
    executable = Executable(plan, weights, kernels, rows=8, pages=1, cache_bits=16)
    actual = executable.run([batch], len(TOKENS))
    assert relative_error(actual, twins.floats[result]) < 0.04


def test_what_no_kernel_does_is_named(tmp_path):
    twins = Twins(tmp_path, 0)
    with pytest.raises(Uncovered, match="`activate`"):
        Plan(twins.tanh(twins.lookup()))


def test_a_llama_layer_fuses_into_nine_operations():
    directory = read_directory(tiny_model("llama"))
    kinds = [node.kind for node in Plan(architectures.describe(directory, 8)).nodes]
    layers = directory.config["num_hidden_layers"]
    assert kinds.count(interface.Multiply) == 4 * layers + 1
    assert len(kinds) == 9 * layers + 5
