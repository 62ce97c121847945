"""The same files in llama.cpp. It takes minutes to compile, so `make test-gguf` installs it."""

import ctypes
from contextlib import closing

import gguf
import numpy as np
import pytest

from tests.support.gguf_files import (
    AWKWARD_TEXTS,
    ENCODERS,
    GENERATORS,
    converted,
    original,
    vocabulary,
)
from tests.support.hub import SMOL, snapshot
from tests.support.reference import load, random_tokens, relative_error, run_together
from wasmllm.store.directory import read_directory
from wasmllm.store.gguf.splitting import SPLITTINGS
from wasmllm.text.tokenizer import Tokenizer

llama_cpp = pytest.importorskip("llama_cpp")

TOKENS = random_tokens(100)


@pytest.fixture(autouse=True)
def cache(monkeypatch, tmp_path):
    monkeypatch.setenv("WASMLLM_CACHE_DIR", str(tmp_path / "cache"))


def theirs(file, **options):
    return closing(llama_cpp.Llama(str(file), verbose=False, n_threads=1, **options))


def their_logits(file):
    with theirs(file, logits_all=True, n_ctx=128, n_threads_batch=1) as model:
        model.eval(TOKENS)
        return model.scores[: len(TOKENS)].copy()


def typical_error(model, expected):
    [actual] = run_together(model.runner, [TOKENS], [len(TOKENS)])
    return np.median(np.linalg.norm(actual - expected, axis=1) / np.linalg.norm(expected, axis=1))


@pytest.mark.parametrize("name", GENERATORS)
def test_logits(tmp_path, name):
    file = converted(name).write(tmp_path / "model.gguf")
    assert typical_error(load(file, dtype="float32"), their_logits(file)) < 0.005


@pytest.mark.parametrize("name", ENCODERS)
def test_embeddings(tmp_path, name):
    file = converted(name).write(tmp_path / "model.gguf")
    text, model = "rain is expected in the north " * 5 + "today", load(file, dtype="float32")
    with theirs(file, embedding=True, n_threads_batch=1) as peer:
        expected = np.array([peer.embed(text, normalize=True)])
    assert relative_error(model.forward([model.prepare([text])[0][0]]), expected) < 0.005


@pytest.mark.parametrize("kind", ["Q2_K", "Q3_K_M", "Q4_K_M", "Q5_K_M", "Q6_K", "Q4_0", "IQ4_XS"])
def test_files_from_its_quantiser(tmp_path, kind):
    plain, file = converted("wide").write(tmp_path / "plain.gguf"), tmp_path / "quantized.gguf"
    settings = llama_cpp.llama_model_quantize_default_params()
    settings.ftype, settings.nthread = gguf.LlamaFileType[f"MOSTLY_{kind}"], 1
    assert not llama_cpp.llama_model_quantize(bytes(plain), bytes(file), ctypes.byref(settings))
    assert typical_error(load(file), their_logits(file)) < 0.05


def assert_same_ids(file):
    ours = Tokenizer(read_directory(file)).raw
    with theirs(file, vocab_only=True) as peer:
        for text in AWKWARD_TEXTS:
            assert ours.encode(text).ids == peer.tokenize(text.encode(), special=True), text


@pytest.mark.parametrize(
    "splitting", {way: name for name, way in SPLITTINGS.items() if way.in_bytes}.values()
)
def test_each_way_of_splitting_on_a_real_vocabulary(tmp_path, splitting):
    contents = converted()
    contents.metadata |= vocabulary(snapshot(SMOL)) | {"tokenizer.ggml.pre": splitting}
    assert_same_ids(contents.write(tmp_path / "model.gguf"))


@pytest.mark.parametrize("prefix", [True, False])
@pytest.mark.parametrize("name", ["llama", "Phi-3-mini"])
def test_a_sentencepiece_vocabulary(tmp_path, prefix, name):
    contents = converted("mistral")
    contents.metadata |= vocabulary(original("mistral")) | {"general.name": name}
    contents.metadata["tokenizer.ggml.add_space_prefix"] = prefix
    contents.metadata["tokenizer.ggml.tokens"][-1] = "<|endoftext|>"
    contents.metadata["tokenizer.ggml.token_type"][-1] = int(gguf.TokenType.CONTROL)
    assert_same_ids(contents.write(tmp_path / "model.gguf"))
