"""Embeddings and scores against sentence-transformers, on both runners."""

import json
import shutil
from itertools import count

import numpy as np
import pytest
import torch
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.sentence_transformer import modules

from tests.support.hub import MINILM, RERANKER, snapshot
from tests.support.reference import load, relative_error
from tests.support.tiny_models import (
    ENCODERS,
    RERANKERS,
    copy_model,
    edit_json,
    tiny_model,
    write_sentence_files,
)
from tests.support.tiny_tokenizers import CORPUS
from wasmllm.config.models import ModelSettings
from wasmllm.engine.encoding import EncoderEngine
from wasmllm.errors import ErrorKind, InferenceError, ModelError
from wasmllm.inference import EmbedRequest, RerankRequest

LONG = " ".join(CORPUS) * 3
TEXTS = [*CORPUS[1:6], "a", "  Spaces AROUND \n", "歪🦙 naïve", LONG]
QUERY = "What is the capital of France?"


def embed(model, texts=TEXTS):
    return model.forward([input for input, _ in model.prepare(texts)])


def score(model, query=QUERY, documents=TEXTS):
    return model.forward([input for input, _ in model.prepare_pairs(query, documents)])[:, 0]


def expected_vectors(path, texts=TEXTS):
    return SentenceTransformer(str(path), device="cpu").encode(texts)


def expected_scores(path, query=QUERY, documents=TEXTS):
    return CrossEncoder(str(path), device="cpu").predict([(query, text) for text in documents])


def worst_cosine(actual, expected):
    lengths = np.linalg.norm(actual, axis=1) * np.linalg.norm(expected, axis=1)
    return ((actual * expected).sum(axis=1) / lengths).min()


def assert_follows_the_files(path):
    actual, expected = embed(load(path, dtype="float32")), expected_vectors(path)
    assert actual.dtype == np.float32
    assert relative_error(actual, expected) < 1e-4


@pytest.fixture
def bert(tmp_path):
    return copy_model("bert", tmp_path / "model")


@pytest.mark.parametrize("name", ENCODERS)
def test_every_architecture_equals_sentence_transformers(name):
    assert_follows_the_files(tiny_model(name))


@pytest.mark.parametrize("name", ["bert", "bert-masked-lm", MINILM])
def test_int8_is_close_and_does_not_depend_on_the_batch(name):
    path = snapshot(name) if name == MINILM else tiny_model(name)
    model, texts = load(path), [*TEXTS, *CORPUS, "?", "ok", "cat"]
    assert model.description.startswith("native int8")
    together = embed(model, texts)
    assert worst_cosine(together, expected_vectors(path, texts)) >= 0.999
    np.testing.assert_allclose(np.linalg.norm(together, axis=1), 1, atol=1e-5)
    np.testing.assert_array_equal(
        np.concatenate([embed(model, [text]) for text in texts]), together
    )


def test_the_real_model_in_float32_with_its_baked_padding_and_truncation():
    assert json.loads((snapshot(MINILM) / "tokenizer.json").read_text())["padding"]
    assert_follows_the_files(snapshot(MINILM))
    prepared = load(snapshot(MINILM)).prepare(["word " * count for count in (1, 254, 255)])
    assert [(len(x.tokens), cut) for x, cut in prepared] == [(3, False), (256, False), (256, True)]


def test_spins_directory_of_two_files(tmp_path):
    for name in ("tokenizer.json", "model.safetensors"):
        (tmp_path / name).symlink_to(snapshot(MINILM) / name)
    texts = TEXTS[:-1]
    np.testing.assert_array_equal(
        embed(load(tmp_path), texts), embed(load(snapshot(MINILM)), texts)
    )


@pytest.mark.parametrize(
    "flags",
    [
        ["cls_token"],
        ["max_tokens"],
        ["mean_sqrt_len_tokens"],
        ["weightedmean_tokens"],
        ["lasttoken"],
        ["lasttoken", "mean_tokens", "cls_token"],
    ],
)
def test_pooling_modes(bert, flags):
    modes = {"pooling_mode_mean_tokens": False} | {f"pooling_mode_{flag}": True for flag in flags}
    write_sentence_files(bert, ["Pooling"], **modes)
    assert_follows_the_files(bert)


@pytest.mark.parametrize("include_prompt", [True, False])
def test_a_default_prompt(bert, include_prompt):
    write_sentence_files(bert, include_prompt=include_prompt, pooling_mode_weightedmean_tokens=True)
    settings = {
        "prompts": {"query": "The question: ", "other": "x"},
        "default_prompt_name": "query",
    }
    edit_json(bert / "config_sentence_transformers.json", **settings)
    assert_follows_the_files(bert)


@pytest.mark.parametrize(
    ("file", "changes"),
    [
        ("sentence_bert_config.json", {"do_lower_case": True}),
        ("sentence_bert_config.json", {"max_seq_length": 9}),
        ("sentence_bert_config.json", {"max_seq_length": None}),
        ("tokenizer_config.json", {"truncation_side": "left"}),
        ("tokenizer_config.json", {"tokenizer_class": "BertTokenizer", "do_lower_case": True}),
        ("config_sentence_transformers.json", {"truncate_dim": 32}),
    ],
)
def test_settings_that_change_the_vectors(bert, file, changes):
    before = embed(load(bert, dtype="float32"))
    edit_json(bert / file, **changes)
    assert_follows_the_files(bert)
    assert not np.array_equal(embed(load(bert, dtype="float32")), before)


def test_the_newest_layout_with_dense_layers(tmp_path):
    torch.manual_seed(0)
    steps = [
        modules.Transformer(str(tiny_model("bert")), max_seq_length=40),
        modules.Pooling(128, ("max", "cls")),
        modules.Dense(256, 64),
        modules.Dropout(),
        modules.Dense(64, 64, bias=False, activation_function=torch.nn.GELU(), use_residual=True),
        modules.LayerNorm(64),
        modules.Dense(64, 16, activation_function=None, use_residual=True),
        modules.Normalize(),
    ]
    SentenceTransformer(modules=steps, device="cpu").save(str(tmp_path), create_model_card=False)
    assert_follows_the_files(tmp_path)
    assert load(tmp_path).context_length == 40


def test_the_oldest_layout_with_the_model_in_a_folder(bert):
    listed = json.loads((bert / "modules.json").read_text())
    listed[0]["path"] = "0_Transformer"
    (bert / "0_Transformer").mkdir()
    for file in list(bert.glob("*.*")):
        shutil.move(file, bert / "0_Transformer")
    (bert / "modules.json").write_text(json.dumps(listed))
    (bert / "0_Transformer" / "modules.json").unlink()
    np.testing.assert_array_equal(embed(load(bert)), embed(load(tiny_model("bert"))))


def test_a_plain_transformers_directory_gets_the_mean(bert):
    for name in ("modules.json", "sentence_bert_config.json"):
        (bert / name).unlink()
    assert_follows_the_files(bert)


def test_a_long_text_is_cut_by_tokens_and_not_by_characters():
    model = load(tiny_model("bert"))
    [(plain, _), (spaced, cut)] = model.prepare(["The ferry", "The" + " " * 100_000 + "ferry"])
    assert (spaced, cut) == (plain, False)
    assert model.prepare([LONG * 1000]) == model.prepare([LONG])


def test_the_longest_text_fits_where_positions_start_at_two(tmp_path):
    directory = copy_model("xlm-roberta", tmp_path / "model")
    edit_json(directory / "sentence_bert_config.json", max_seq_length=4000)
    model = load(directory)
    assert model.context_length == 510
    assert np.isfinite(embed(model, [LONG])).all()


@pytest.mark.parametrize("name", RERANKERS)
@pytest.mark.parametrize("query", [QUERY, LONG[:200], LONG[:300]])
def test_rerankers_equal_sentence_transformers(tmp_path, name, query):
    directory = copy_model(name, tmp_path / "model")
    edit_json(directory / "tokenizer_config.json", model_max_length=64)
    model = load(directory, dtype="float32")
    np.testing.assert_allclose(score(model, query), expected_scores(directory, query), atol=1e-5)
    assert model.prepare_pairs(query, [LONG])[0][1]
    assert not model.prepare_pairs(QUERY, ["a"])[0][1]


def test_the_real_reranker():
    expected = expected_scores(snapshot(RERANKER))
    np.testing.assert_allclose(
        score(load(snapshot(RERANKER), dtype="float32")), expected, atol=1e-3
    )
    native = score(load(snapshot(RERANKER)))
    np.testing.assert_allclose(native, expected, atol=0.15)
    assert "Paris" in TEXTS[native.argmax()]


def test_a_reranker_in_the_newest_layout(tmp_path):
    saved = CrossEncoder(str(tiny_model("bert-reranker")), activation_fn=torch.nn.Tanh())
    saved.save(str(tmp_path), create_model_card=False)
    actual = score(load(tmp_path, dtype="float32"))
    np.testing.assert_allclose(actual, expected_scores(tmp_path), atol=1e-5)


def test_a_short_text_shares_its_step_with_few_of_anothers():
    engine = EncoderEngine(load(tiny_model("bert")), ModelSettings(), {}, count().__next__)
    for number, (tenant, texts) in enumerate([("a", ("",) * 900), ("b", ("the ferry",))]):
        engine.add(engine.prepare(number, EmbedRequest(model="m", tenant=tenant, texts=texts)))
    [(first, _)] = engine.step()
    assert (first, 1 < engine.stats.batch_size < 9) == (1, True)
    while not (events := engine.step()):
        largest = engine.stats.batch_size
    assert (largest, len(events[0][1].vectors)) == (256, 900)


def asking(request_type, **fields):
    request = request_type(model="m", tenant="shop", **fields)
    return lambda model: EncoderEngine(model, ModelSettings(), {}).prepare(0, request)


@pytest.mark.parametrize(
    ("name", "call", "kind"),
    [
        ("bert", asking(RerankRequest, query=QUERY, documents=TEXTS), ErrorKind.UNSUPPORTED),
        ("bert-reranker", asking(EmbedRequest, texts=TEXTS), ErrorKind.UNSUPPORTED),
        ("qwen3-encoder", lambda model: embed(model, [""]), ErrorKind.INVALID_INPUT),
        ("bert", lambda model: embed(model, ["\ud83e"]), ErrorKind.INVALID_INPUT),
    ],
)
def test_a_call_that_cannot_run_is_refused(name, call, kind):
    with pytest.raises(InferenceError) as refusal:
        call(load(tiny_model(name)))
    assert refusal.value.kind is kind


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda path: shutil.rmtree(path / "1_Pooling"), r"1_Pooling/config\.json is missing"),
        (lambda path: write_sentence_files(path, pooling_mode="median"), "unknown pooling"),
        (lambda path: write_sentence_files(path, ["Pooling", "LSTM"]), "is a LSTM module"),
        (lambda path: write_sentence_files(path, ["Normalize"]), "then Pooling"),
        (lambda path: (path / "modules.json").write_text("{}"), "must list modules"),
    ],
)
def test_files_that_cannot_be_followed_are_an_error(bert, damage, message):
    damage(bert)
    with pytest.raises(ModelError, match=message):
        load(bert)
