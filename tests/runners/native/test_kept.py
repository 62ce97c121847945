"""Quantised weights as they are stored, against the `gguf` package's reading of them."""

import math
import struct

import numpy as np
import pytest

from tests.support.gguf_files import KEPT_TYPES, converted
from tests.support.reference import load, random_tokens, relative_error, run_together
from wasmllm.errors import ModelError
from wasmllm.kernels.interface import RowKey
from wasmllm.kernels.library import CHOICE_VARIABLE, Kernels, instruction_sets
from wasmllm.runners import native
from wasmllm.runners.native import graph
from wasmllm.runners.native.executable import Batch, Executable
from wasmllm.runners.native.packed import pack_draft
from wasmllm.runners.native.plan import Plan
from wasmllm.store.directory import read_directory

SEQUENCES = [random_tokens(count, seed=count) for count in (70, 5, 23)]


@pytest.fixture(autouse=True)
def cache(monkeypatch, tmp_path):
    monkeypatch.setenv("WASMLLM_CACHE_DIR", str(tmp_path / "cache"))


def mixed(name):
    return "Q6_K" if any(part in name for part in ("attn_v", "ffn_up", "token")) else "Q4_K"


def logits(file, chunks=(19, 1, 7, 3), **precision):
    return np.concatenate(run_together(load(file, **precision).runner, SEQUENCES, chunks))


@pytest.mark.parametrize("kind", KEPT_TYPES)
def test_no_weight_changes_on_any_instruction_set(tmp_path, monkeypatch, kind):
    """A row with a single 1 loses nothing to rounding, and picks out a column of the weights."""
    contents = converted("wide")
    contents.tensors["output.weight"] = np.eye(256, dtype=np.float32)
    file = contents.write(tmp_path / "m.gguf", lambda n: "F32" if n == "output.weight" else kind)
    tensors = read_directory(file).tensors
    table, identity = tensors["model.embed_tokens.weight"], tensors["lm_head.weight"]
    weights, ones = table.read(), graph.lookup(identity, RowKey.TOKEN)
    for name in instruction_sets():
        monkeypatch.setenv(CHOICE_VARIABLE, name)
        columns = run(graph.linear(ones, [table], [], 8), 256)
        np.testing.assert_allclose(columns.T, weights, rtol=1e-5, atol=1e-6, err_msg=name)
        rows = run(graph.lookup(table, RowKey.TOKEN), len(weights))
        np.testing.assert_allclose(rows, weights, rtol=1e-5, atol=1e-6, err_msg=name)


def run(result, count):
    plan, kernels, batch = Plan(result), Kernels(1), Batch()
    plan.attentions.append(graph.Attention(1, 1, 2, cache=0, causal=True))
    weights = pack_draft(plan.weights, kernels)
    batch.add(range(count), 0, range(count), range(count))
    executable = Executable(plan, weights, kernels, rows=count, pages=count, cache_bits=16)
    return executable.run([batch], count).copy()


def test_a_model_of_mixed_types_matches_its_own_values_and_keeps_its_bits_in_any_batch(tmp_path):
    file = converted("wide").write(tmp_path / "model.gguf", mixed)
    assert load(file).description.endswith("Q4_K and Q6_K as stored")
    together = logits(file)
    assert relative_error(together, logits(file, dtype="float32")) < 0.08
    assert together.tobytes() == logits(file, [1]).tobytes()
    assert native.damaged(read_directory(file), "int8", 1) is None


@pytest.mark.parametrize("kind", KEPT_TYPES)
def test_packing_adds_little_and_holds_tied_embeddings_once(tmp_path, kind):
    file = converted("wide").write(tmp_path / "model.gguf", lambda name: kind)
    load(file)
    packed = native.packed_file(read_directory(file), "int8")
    assert packed.stat().st_size < 1.06 * file.stat().st_size


@pytest.mark.parametrize(
    ("kind", "quantize", "kept", "error"),
    [
        ("BF16", "int8", "KV", 0.06),
        ("IQ4_XS", "int8", "KV", 0.06),
        ("Q4_K", "int4", "Q4_K as stored", 0.08),
        ("Q8_0", "int4", "Q8_0 as stored", 0.5),
    ],
)
def test_what_cannot_be_kept_is_quantised(tmp_path, kind, quantize, kept, error):
    file = converted("wide").write(tmp_path / "model.gguf", lambda name: kind)
    assert load(file, quantize=quantize).description.endswith(kept)
    assert relative_error(logits(file, quantize=quantize), logits(file, dtype="float32")) < error
    if (kind, quantize) == ("Q8_0", "int4"):
        packed = native.packed_file(read_directory(file), quantize)
        assert packed.stat().st_size < 0.6 * file.stat().st_size


@pytest.mark.parametrize("kind", ["Q8_0", "Q4_K", "IQ4_XS"])
def test_a_scale_that_is_not_finite_is_refused(tmp_path, kind):
    file = converted("wide").write(tmp_path / "model.gguf", lambda name: kind)
    with file.open("r+b") as stream:
        stream.seek(read_directory(file).tensors["model.layers.1.mlp.up_proj.weight"].offset)
        stream.write(struct.pack("<e", math.inf))
    with pytest.raises(ModelError, match="not finite"):
        load(file)
