"""The quality gates of the other architectures, on real models. `make test-large` runs them."""

import os
import re

import numpy as np
import pytest

from benchmarks.inputs import PROSE
from benchmarks.loss import measure_loss, native_logits
from tests.support.hub import snapshot
from tests.support.reference import load, run_together
from wasmllm.store.directory import read_directory
from wasmllm.text.tokenizer import Tokenizer

pytestmark = [
    pytest.mark.skipif(not os.environ.get("WASMLLM_LARGE_MODELS"), reason="for `make test-large`"),
    pytest.mark.timeout(3600),
]


def float32_logits(path, tokens):
    """Of a bfloat16 checkpoint. Only the module that is running has its weights widened."""
    import torch
    import transformers

    stored = {}

    def widen(module, _):
        for parameter in module.parameters(recurse=False):
            stored[parameter], parameter.data = parameter.data, parameter.data.float()

    def narrow(module, *_):
        for parameter in module.parameters(recurse=False):
            parameter.data = stored.pop(parameter)

    assert {tensor.dtype for tensor in read_directory(path).tensors.values()} == {"BF16"}
    model = transformers.AutoModelForCausalLM.from_pretrained(path, dtype=torch.bfloat16)
    for module in model.modules():
        module.register_forward_pre_hook(widen)
        module.register_forward_hook(narrow)
    with torch.no_grad():
        return model(torch.tensor([tokens]), use_cache=False).logits[0].numpy()


@pytest.mark.parametrize(
    "repository", ["ibm-granite/granite-3.1-1b-a400m-instruct", "HuggingFaceTB/SmolLM3-3B"]
)
def test_a_generator_stays_close_to_float32_and_ignores_its_batch(repository):
    path = snapshot(repository)
    tokens = Tokenizer(read_directory(path)).encode(PROSE)[:512]
    logits = native_logits(path, tokens, "int8", "float16", 2)
    loss = measure_loss(logits, float32_logits(path, tokens), tokens)
    print(f"\n{repository}: {loss}")
    assert 0 < loss.divergence <= 0.01
    chunked, _ = run_together(load(path, threads=2).runner, [tokens[:40], tokens[100:130]])
    assert chunked.tobytes() == logits[:40].tobytes()


@pytest.mark.parametrize(
    "repository",
    [
        "sentence-transformers/all-mpnet-base-v2",
        "answerdotai/ModernBERT-base",
        "FacebookAI/roberta-base",
        "FacebookAI/xlm-roberta-base",
        "distilbert/distilbert-base-uncased",
    ],
)
def test_embeddings_are_those_of_sentence_transformers_and_ignore_their_batch(repository):
    from sentence_transformers import SentenceTransformer

    texts = [*re.split(r"(?<=[.?!])\s+", PROSE)[::4], *PROSE.split("\n\n")[:2], PROSE[:4000]]
    texts += ["", "歪🦙", *sorted(set(PROSE.split()))[::16]]
    model = load(snapshot(repository), threads=2)
    assert model.description.startswith("native int8")
    inputs = [prepared for prepared, _ in model.prepare(texts)]
    vectors = model.forward(inputs)
    peer = SentenceTransformer(str(snapshot(repository)), device="cpu")
    expected = peer.encode(texts, batch_size=2, normalize_embeddings=True)
    cosines = (vectors * expected).sum(axis=1) / np.linalg.norm(vectors, axis=1)
    print(f"\n{repository}: the worst cosine of {len(texts)} texts is {cosines.min():.5f}")
    assert cosines.min() >= 0.999
    assert np.array_equal(vectors, np.concatenate([model.forward([one]) for one in inputs]))
