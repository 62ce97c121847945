"""The quality gates, on real models and prose."""

import re

import numpy as np

from benchmarks.inputs import PROSE
from benchmarks.loss import measure_loss, native_logits, reference_logits
from tests.support.hub import MINILM, SMOL, snapshot
from tests.support.reference import load
from wasmllm.store.directory import read_directory
from wasmllm.text.tokenizer import Tokenizer


def test_int8_stays_close_to_float32_with_either_cache_and_int4_is_usable(subtests):
    path = snapshot(SMOL)
    tokens = Tokenizer(read_directory(path)).encode(PROSE)
    assert len(tokens) >= 2000
    reference = reference_logits(path, tokens)
    for cache in ("float16", "int8"):
        with subtests.test(cache):
            loss = measure_loss(native_logits(path, tokens, "int8", cache, 2), reference, tokens)
            assert 0 < loss.divergence <= 0.005
            assert abs(loss.perplexity_ratio - 1) <= 0.01
    start = tokens[:512]
    loss = measure_loss(native_logits(path, start, "int4", "float16", 2), reference[:512], start)
    assert loss.divergence <= 0.1  # Plain blocks of 4 bits lose 0.2.


def test_embeddings_are_those_of_sentence_transformers_and_ignore_their_batch():
    from sentence_transformers import SentenceTransformer

    texts = [*re.split(r"(?<=[.?!])\s+", PROSE)[::2], *PROSE.split("\n\n")[:4], PROSE, "", "歪🦙"]
    texts += sorted(set(PROSE.split()))[::4]  # In a text of one word, no error averages out.
    model = load(snapshot(MINILM))
    assert "int8" in model.description
    inputs = [prepared for prepared, _ in model.prepare(texts)]
    vectors = model.forward(inputs)
    expected = SentenceTransformer(str(snapshot(MINILM)), device="cpu").encode(texts)
    assert (vectors * expected).sum(axis=1).min() >= 0.999
    assert np.array_equal(vectors, np.concatenate([model.forward([one]) for one in inputs]))
