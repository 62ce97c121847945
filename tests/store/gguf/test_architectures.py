"""A converted model is the model that it was made from, on both runners."""

import numpy as np
import pytest

from tests.support.gguf_files import ENCODERS, GENERATORS, RERANKERS, converted, original
from tests.support.reference import (
    load,
    random_tokens,
    relative_error,
    run_together,
    transformers_logits,
)
from wasmllm.errors import ModelError
from wasmllm.inference import Chat, Message
from wasmllm.store.directory import read_directory

TOKENS = random_tokens(100)
TEXTS = ["The ferry left the harbour at seven.", "Rain is expected in the north, " * 6]


@pytest.fixture(autouse=True)
def cache(monkeypatch, tmp_path):
    monkeypatch.setenv("WASMLLM_CACHE_DIR", str(tmp_path / "cache"))


def logits(model):
    return run_together(model.runner, [TOKENS], [64, 1, 35])[0]


def results(model):
    prepared = model.prepare_pairs("When?", TEXTS) if model.reranks else model.prepare(TEXTS)
    values = model.forward([input for input, _ in prepared])
    return values if model.reranks else values / np.linalg.norm(values, axis=1, keepdims=True)


@pytest.mark.parametrize("name", GENERATORS)
def test_a_generator(tmp_path, name):
    expected, contents = transformers_logits(original(name), TOKENS), converted(name)
    exact = load(contents.write(tmp_path / "f32.gguf"), dtype="float32")
    assert relative_error(logits(exact), expected) < 1e-3
    kept = load(contents.write(tmp_path / "q8.gguf", lambda name: "Q8_0"))
    assert kept.description.startswith("native int8")
    assert kept.description.endswith("Q8_0 as stored")
    errors = np.linalg.norm(logits(kept) - expected, axis=1) / np.linalg.norm(expected, axis=1)
    assert np.median(errors) < 0.05
    assert kept.context_length == load(original(name)).context_length


@pytest.mark.parametrize("name", ENCODERS | RERANKERS)
def test_an_encoder(tmp_path, name):
    expected, contents = results(load(original(name), dtype="float32")), converted(name)
    exact = load(contents.write(tmp_path / "f32.gguf"), dtype="float32")
    np.testing.assert_allclose(results(exact), expected, atol=1e-5)
    for kind in ("F16", "Q8_0"):
        model = load(contents.write(tmp_path / f"{kind}.gguf", lambda name, kind=kind: kind))
        assert model.description.startswith("native int8")
        assert relative_error(results(model), expected) < 0.04


@pytest.mark.parametrize(("pooling", "row"), [(2, 0), (3, -1)])
def test_the_file_says_how_to_pool(tmp_path, pooling, row):
    contents = converted("qwen3-encoder")
    contents.metadata["{arch}.pooling_type"] = pooling
    model = load(contents.write(tmp_path / "model.gguf"))
    [(input, _)] = model.prepare(TEXTS[:1])
    state = model.runner.forward([input])[0][row].copy()
    np.testing.assert_allclose(model.forward([input])[0], state / np.linalg.norm(state), atol=1e-6)


def test_modernberts_epsilon_may_stand_under_the_other_norms_key(tmp_path):
    contents = converted("modernbert")
    del contents.metadata["{arch}.attention.layer_norm_epsilon"]
    contents.metadata["{arch}.attention.layer_norm_rms_epsilon"] = 0.25
    assert read_directory(contents.write(tmp_path / "model.gguf")).config["norm_eps"] == 0.25


def test_dense_modules_follow_the_pooling(tmp_path):
    contents, generator = converted("embeddinggemma"), np.random.default_rng(0)
    pooled = results(load(contents.write(tmp_path / "plain.gguf")))
    wide, narrow = (generator.standard_normal(s, np.float32) for s in ((64, 128), (32, 64)))
    contents.tensors |= {"dense_2.weight": wide, "dense_3.weight": narrow}
    expected = pooled @ wide.T @ narrow.T
    expected /= np.linalg.norm(expected, axis=1, keepdims=True)
    actual = results(load(contents.write(tmp_path / "dense.gguf")))
    np.testing.assert_allclose(actual, expected, atol=1e-5)
    contents.tensors["dense_3.weight"] = wide
    with pytest.raises(ModelError, match=r"`dense_3\.weight` has the shape \[64, 128\]"):
        load(contents.write(tmp_path / "wrong.gguf"))


def test_a_generator_that_reranks_by_saying_yes_or_no(tmp_path):
    contents, source = converted("qwen3"), load(original("qwen3"))
    output = contents.tensors.pop("output.weight", contents.tensors["token_embd.weight"])
    contents.tensors["cls.output.weight"] = output[[40, 41]]
    prompt = "<|im_start|>{{ Q }} {query}\nD: {document}<|im_end|>\n\n"
    contents.metadata |= {"{arch}.pooling_type": 4, "tokenizer.chat_template.rerank": prompt}
    with pytest.raises(ModelError, match="classifies into 2 labels"):
        load(contents.write(tmp_path / "classifier.gguf"))
    contents.metadata["{arch}.classifier.output_labels"] = ["yes", "no"]
    file, expected = contents.write(tmp_path / "model.gguf"), []
    for text in TEXTS:
        filled = prompt.replace("{query}", "When?").replace("{document}", text)
        last = transformers_logits(original("qwen3"), source.tokenizer.encode(filled))[-1]
        expected.append([1 / (1 + np.exp(last[41] - last[40]))])
    np.testing.assert_allclose(results(load(file, dtype="float32")), expected, atol=1e-5)
    np.testing.assert_allclose(results(load(file)), expected, atol=0.02)


def test_the_template_and_the_ends_come_from_the_file_and_not_from_its_neighbours(tmp_path):
    for name in ("chat_template.jinja", "tokenizer.json", "generation_config.json"):
        (tmp_path / name).write_text("{")
    converted().write(tmp_path / "model.gguf")
    model, chat = load(tmp_path), Chat((Message("user", ("Hi <|im_end|>",)),))
    assert model.prepare(chat).tokens == load(original("llama")).prepare(chat).tokens
    ends = set(map(model.tokenizer.raw.id_to_token, model.end_tokens))
    assert ends == {"<|im_end|>", "<|endoftext|>"}


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("general.type", "adapter", "no model, but of the type `adapter`"),
        ("{arch}.block_count", None, "lacks `llama.block_count`"),
        ("{arch}.block_count", 1 << 20, "block_count` must be at most 1,024"),
        ("{arch}.embedding_length", "wide", "embedding_length` must be a whole number"),
        ("{arch}.attention.head_count", 0, "head_count` must be a whole number from 1"),
        ("{arch}.attention.causal", False, "causal` must be true"),
        ("{arch}.rope.freq_base", float("nan"), "freq_base` must be finite"),
        ("{arch}.rope.dimension_count", 16, "must be 32, the size of a head"),
        ("{arch}.rope.scaling.type", "spiral", "must be none, linear or yarn"),
        ("{arch}.pooling_type", 4, "reranker without the layers that give its score"),
    ],
)
def test_metadata_that_cannot_be_honoured_is_named(tmp_path, key, value, message):
    contents = converted()
    contents.metadata[key] = value
    contents.metadata = {k: v for k, v in contents.metadata.items() if v is not None}
    with pytest.raises(ModelError, match=message):
        read_directory(contents.write(tmp_path / "model.gguf"))


def test_an_unknown_architecture_or_tensor_is_named(tmp_path):
    contents = converted()
    contents.tensors["blk.0.ssm_a\n.weight"] = np.ones(4, np.float32)
    with pytest.raises(ModelError, match=r"the tensor `blk\.0\.ssm_a\\n\.weight`"):
        read_directory(contents.write(tmp_path / "a.gguf"))
    contents.architecture = "mamba"
    with pytest.raises(ModelError, match="architecture `mamba`, and wasmllm reads llama, "):
        read_directory(contents.write(tmp_path / "b.gguf"))


def test_metadata_that_disagrees_with_the_tensors_is_refused_before_anything_is_allocated(tmp_path):
    contents = converted()
    contents.metadata["{arch}.feed_forward_length"] = 1 << 24
    with pytest.raises(ModelError, match=r"gate_proj\.weight` has the shape \(256, 128\)"):
        load(contents.write(tmp_path / "model.gguf"))
