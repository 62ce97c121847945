"""Each architecture and variant against transformers, and against itself in other batches."""

import dataclasses
import shutil

import numpy as np
import pytest
import safetensors.torch
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.runners.native.test_checkpoint import VALUES
from tests.support.reference import (
    load,
    random_tokens,
    relative_error,
    run_together,
    transformers_logits,
    transformers_model,
)
from tests.support.tiny_architectures import CLASSIFIERS, DENSE, EMBEDDERS, MIXTURES
from tests.support.tiny_models import built_once
from wasmllm.runners import native
from wasmllm.runners.protocol import EncoderInput
from wasmllm.store.directory import read_directory

RECIPES = DENSE | MIXTURES | EMBEDDERS | CLASSIFIERS
SEQUENCES = [random_tokens(count, seed=count) for count in (120, 37, 5, 70)]
ROUNDING = 0.05
"""What 8 bits cost a typical row of a random model. A plain Llama loses 0.035."""


def path_of(name):
    return built_once(RECIPES[name])


def generator(path, quantize="int8", threads=2):
    return native.load_generator(read_directory(path), quantize, "float16", threads)


def row_errors(actual, expected):
    return np.linalg.norm(actual - expected, axis=-1) / np.linalg.norm(expected, axis=-1)


def logit_errors(path, quantize="int8"):
    expected = [transformers_logits(path, tokens) for tokens in SEQUENCES]
    actual = run_together(generator(path, quantize), SEQUENCES)
    return row_errors(np.concatenate(actual), np.concatenate(expected))


def texts(padding=1):
    """Padding tokens move the positions of some models, and the last token of others."""
    tokens = [random_tokens(count, seed=count) for count in (300, 1, 7, 37, 490, 130, 20, 21, 22)]
    tokens.append([9, padding, 8, 7, padding, padding, 6, 5, 4, padding])
    return [EncoderInput(ids, [0] * len(ids)) for ids in tokens]


def encoded(path, auto_class, inputs):
    with torch.inference_mode():
        model = transformers_model(path, auto_class)
        return [model(torch.tensor([text.tokens]))[0][0].numpy() for text in inputs]


@pytest.mark.parametrize("name", DENSE)
def test_a_decoder_matches_transformers(name):
    assert load(path_of(name)).description.startswith("native int8")
    errors = logit_errors(path_of(name))
    assert np.median(errors) < ROUNDING
    assert errors.max() < 0.1


@pytest.mark.parametrize("name", MIXTURES)
def test_a_mixture_matches_transformers_but_for_near_ties_between_experts(name):
    assert load(path_of(name)).description.startswith("native int8")
    errors = logit_errors(path_of(name))
    assert np.median(errors) < ROUNDING
    assert np.quantile(errors, 0.9) < 0.1


@pytest.mark.parametrize("name", ["granitemoe", "gemma3", "phi4-mini"])
def test_int4_is_usable(name):
    assert np.median(logit_errors(path_of(name), "int4")) < 0.35


@pytest.mark.parametrize("name", DENSE | MIXTURES)
def test_logits_keep_their_bits_in_any_batch(name):
    path, sequences = path_of(name), [*SEQUENCES, random_tokens(400)]
    alone = [run_together(generator(path, threads=1), [one], [512])[0] for one in sequences]
    together = run_together(generator(path, threads=3), sequences)
    assert np.concatenate(together).tobytes() == np.concatenate(alone).tobytes()


@pytest.mark.parametrize("name", ["mixtral", "granitemoe", "qwen3-moe"])
def test_experts_may_be_stored_as_transformers_holds_them(tmp_path, name):
    path = shutil.copytree(path_of(name), tmp_path / "model")
    state = transformers_model(path_of(name)).state_dict()
    assert any(key.endswith("experts.gate_up_proj") for key in state)
    safetensors.torch.save_file(state, path / "model.safetensors")
    np.testing.assert_array_equal(
        *(run_together(generator(folder), SEQUENCES[:1]) for folder in (path, path_of(name)))
    )


@pytest.mark.parametrize("name", EMBEDDERS | CLASSIFIERS)
def test_an_encoder_matches_transformers_and_ignores_its_batch(name):
    path = path_of(name)
    assert load(path).description.startswith("native int8")
    directory = read_directory(path)
    inputs = texts(1 if "mpnet" in name else directory.config["pad_token_id"] or 0)
    runner, other = (native.load_encoder(directory, "int8", threads) for threads in (3, 1))
    actual = np.concatenate(runner.forward(inputs))
    alone = np.concatenate([other.forward([text])[0].copy() for text in inputs])
    assert actual.tobytes() == alone.tobytes()
    if name in EMBEDDERS:
        errors = row_errors(actual, np.concatenate(encoded(path, "AutoModel", inputs)))
        assert np.median(errors) < ROUNDING
        assert errors.max() < 0.1
    else:
        expected = np.concatenate(encoded(path, "AutoModelForSequenceClassification", inputs))
        # Over all texts: on tiny random weights, the rounding of any one score is luck.
        assert np.sqrt(np.mean((actual - expected) ** 2)) < 0.05


@pytest.mark.parametrize("name", ["modernbert", "qwen3-encoder"])
def test_a_text_longer_than_a_pass_between_short_ones(name):
    inputs = [EncoderInput(random_tokens(count), [0] * count) for count in (9, 1100, 30)]
    runner = native.load_encoder(read_directory(path_of(name)), "int8", 2)
    before = runner.forward(inputs[:1])[0].copy()
    actual, expected = runner.forward(inputs), encoded(path_of(name), "AutoModel", inputs)
    assert relative_error(np.concatenate(actual), np.concatenate(expected)) < 0.1
    np.testing.assert_array_equal(actual[0], before)


@pytest.mark.parametrize("name", ["modernbert", "modernbert-v4-biases"])
def test_modernbert_is_all_but_exact_on_short_texts(name):
    inputs = [EncoderInput(random_tokens(count), [0] * count) for count in (1, 3, 16)]
    actual = native.load_encoder(read_directory(path_of(name)), "int8", 2).forward(inputs)
    expected = encoded(path_of(name), "AutoModel", inputs)
    assert relative_error(np.concatenate(actual), np.concatenate(expected)) < 0.001


def uncovered(name, **config):
    directory = read_directory(path_of(name))
    return native.uncovered(dataclasses.replace(directory, config=directory.config | config))


@pytest.mark.parametrize(
    ("name", "key", "value"),
    [
        ("gemma3", "final_logit_softcapping", 30.0),
        ("gemma3", "attn_logit_softcapping", 50.0),
        ("gemma3", "use_bidirectional_attention", True),
        ("smollm3", "no_rope_layers", [1, 0]),
        ("granitemoe", "num_experts_per_tok", 7),
        ("granitemoe", "shared_intermediate_size", 64),
        ("phi4-mini", "lm_head_bias", True),
        ("roberta", "pad_token_id", 511),
        ("mpnet", "relative_attention_num_buckets", 64),
        ("modernbert-reranker", "classifier_pooling", "max"),
        ("qwen3-encoder", "is_causal", False),
    ],
)
def test_an_unknown_setting_is_named(name, key, value):
    assert key in uncovered(name, **{key: value})


@given(st.sampled_from(sorted(RECIPES)), st.data(), VALUES)
def test_no_value_of_any_key_raises(name, data, value):
    keys = read_directory(path_of(name)).config.keys() - {"architectures"}
    reason = uncovered(name, **{data.draw(st.sampled_from(sorted(keys))): value})
    assert reason is None or "`" in reason or "heads" in reason
