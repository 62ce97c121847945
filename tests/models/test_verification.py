import pytest

from tests.support.hub import SMOL, snapshot
from tests.support.reference import pack_with_a_transposed_matrix
from tests.support.tiny_models import tiny_model
from wasmllm.config.models import Precision
from wasmllm.models.verification import Figure, verify
from wasmllm.store.catalog import ModelSource


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("WASMLLM_CACHE_DIR", str(tmp_path))


def failures(path, **precision):
    verdict = verify(ModelSource(path=path), Precision(device="cpu", **precision), 1)
    failed = [figure.name for figure in verdict.figures if not figure.passes]
    assert verdict.passes == (not failed and not verdict.damaged)
    return failed


@pytest.mark.parametrize(
    ("name", "precision"),
    [
        ("llama", {}),
        ("llama", {"quantize": "int4", "kv_cache_dtype": "int8"}),
        ("llama", {"dtype": "bfloat16"}),
        ("mamba", {}),
        ("t5", {}),
        ("bert", {}),
        ("bert-reranker", {}),
    ],
)
def test_a_right_conversion_passes(name, precision):
    assert failures(tiny_model(name), **precision) == []


@pytest.mark.parametrize(
    ("name", "matrix", "figure"),
    [
        ("llama", "layers.0.self_attn.q_proj", "mean KL divergence"),
        ("llama", "layers.1.self_attn.o_proj", "mean KL divergence"),
        ("bert", "layer.1.attention.output.dense", "worst cosine"),
        ("bert-reranker", "pooler.dense", "worst relative score error"),
    ],
)
def test_one_transposed_matrix_fails(name, matrix, figure):
    pack_with_a_transposed_matrix(tiny_model(name), matrix)
    assert figure in failures(tiny_model(name))


def test_one_transposed_matrix_among_the_210_of_a_real_model_fails():
    pack_with_a_transposed_matrix(snapshot(SMOL), "layers.15.self_attn.o_proj")
    assert "mean KL divergence" in failures(snapshot(SMOL))


def test_not_a_number_fails():
    assert not Figure("x", float("nan"), at_most=1).passes
    assert not Figure("x", float("nan"), at_least=0).passes
