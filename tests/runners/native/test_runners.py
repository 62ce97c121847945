import functools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.reference import (
    random_tokens,
    relative_error,
    run_together,
    transformers_logits,
    transformers_model,
)
from tests.support.tiny_models import Recipe, build_model, tiny_model
from wasmllm.errors import ModelError
from wasmllm.kernels import interface
from wasmllm.kernels.library import CHOICE_VARIABLE, instruction_sets
from wasmllm.runners import native
from wasmllm.runners.native import runners
from wasmllm.runners.native.runners import PASS_ROWS
from wasmllm.runners.protocol import PAGE_SIZE, EncoderInput, Step
from wasmllm.store.directory import read_directory

PAGES = 160
LONGEST = PASS_ROWS + 90
ODD = {"hidden_size": 90, "intermediate_size": 77, "num_hidden_layers": 2, "vocab_size": 523}
PRECISIONS = st.sampled_from([("int8", "float16"), ("int8", "int8"), ("int4", "float16")])


@functools.cache
def generator(name="llama", precision=("int8", "float16"), threads=1):
    runner = native.load_generator(read_directory(tiny_model(name)), *precision, threads)
    runner.reserve(PAGES)
    return runner


@functools.cache
def encoder(name="bert", threads=1):
    return native.load_encoder(read_directory(tiny_model(name)), "int8", threads)


def whole(runner, tokens):
    return runner.forward([Step(0, tokens, 0, range(PAGES), len(tokens))]).copy()


def text(length, seed=0):
    return EncoderInput(random_tokens(length, seed), [int(i > length / 2) for i in range(length)])


def test_the_engine_and_the_kernels_agree_on_the_page_size():
    assert interface.PAGE == PAGE_SIZE


@settings(max_examples=25)
@given(
    st.sampled_from(["llama", "qwen3", "mistral-window"]),
    PRECISIONS,
    st.integers(1, 4),
    st.lists(st.integers(1, 70) | st.integers(250, LONGEST), min_size=1, max_size=4),
    st.randoms(use_true_random=False),
)
def test_logits_keep_their_bits_whatever_the_batch_chunks_pages_and_threads(
    name, precision, threads, lengths, random
):
    sequences = [random_tokens(length, seed) for seed, length in enumerate(lengths)]
    expected = [whole(generator(name, precision), tokens) for tokens in sequences]
    runner = generator(name, precision, threads)
    free = np.random.default_rng(random.randrange(99)).permutation(PAGES).tolist()
    pages = [[free.pop() for _ in range(0, length, PAGE_SIZE)] for length in lengths]
    done = [0] * len(lengths)
    while done != lengths:
        steps = []
        for index, tokens in enumerate(sequences):
            size = random.choice([1, 2, 7, 33, 130, LONGEST])
            if chunk := tokens[done[index] : done[index] + size]:
                wanted = random.choice([0, 1, len(chunk)])
                steps.append(Step(index, chunk, done[index], pages[index], wanted))
                done[index] += len(chunk)
        rows = [expected[s.sequence][done[s.sequence] - s.logits : done[s.sequence]] for s in steps]
        assert runner.forward(steps).tobytes() == np.concatenate(rows).tobytes()


@pytest.mark.parametrize("cache", ["float16", "int8"])
def test_a_copied_page_continues_as_its_original_would(cache):
    runner, tokens = generator(precision=("int8", cache)), random_tokens(30)
    expected = whole(runner, tokens)
    runner.copy_page(1, 77)
    runner.forward([Step(1, random_tokens(16, seed=1), 16, [0, 1], 0)])
    assert np.array_equal(runner.forward([Step(2, tokens[25:], 25, [0, 77], 5)]), expected[25:])


@pytest.mark.parametrize(
    ("pages", "room", "end", "then"),
    [(PAGES, 1000, 66, [66]), (PAGES, 5, 7, [7]), (9, 1000, 9, [])],
)
def test_only_the_next_pages_are_touched_ahead_and_each_once(monkeypatch, pages, room, end, then):
    def touched(untouched):
        cache = runner._executable.cache
        cache[:] = 1
        while runner.touch_ahead(untouched):
            pass
        return np.flatnonzero(~cache.any(axis=(0, 1, 2, 4))).tolist()

    runner = native.load_generator(read_directory(tiny_model("llama")), "int8", "float16", 1)
    monkeypatch.setattr(runners, "AHEAD_BYTES", room * runner.page_bytes)
    runner.reserve(pages)
    assert touched(2) == list(range(2, end))
    assert touched(3) == then


def test_an_8_bit_cache_takes_little_more_than_half():
    full, small = (generator("qwen3", ("int8", cache)).page_bytes for cache in ("float16", "int8"))
    assert full == 2 * 2 * 2 * 64 * 2 * PAGE_SIZE
    assert small < 0.54 * full


@pytest.mark.parametrize(
    "step",
    [
        Step(0, [512], 0, [0], 1),
        Step(0, [-1], 0, [0], 1),
        Step(0, [1], 0, [PAGES], 1),
        Step(0, [1], 0, [-1], 1),
        Step(0, [1], 16, [0], 1),
        Step(0, [1], -1, [0], 1),
        Step(0, [1], 0, [0], 2),
    ],
)
def test_a_step_that_would_leave_its_memory_never_reaches_the_kernels(step):
    with pytest.raises((ValueError, OverflowError)):
        generator().forward([step])


@pytest.mark.parametrize(
    "bad", [text(0), text(513), EncoderInput([1], [2]), EncoderInput([1, 2], [0])]
)
def test_nor_does_such_a_text(bad):
    with pytest.raises(ValueError, match=r"token"):
        encoder().forward([bad])


def test_nothing_to_do():
    assert generator().forward([]).shape == (0, 512)
    assert encoder().forward([]) == []


@settings(max_examples=15)
@given(
    st.sampled_from(["bert", "bert-reranker"]),
    st.integers(1, 3),
    st.lists(st.integers(1, 40) | st.integers(250, 512), min_size=1, max_size=12),
)
def test_a_text_keeps_its_bits_whatever_its_batch_and_threads(name, threads, lengths):
    texts = [text(length, seed) for seed, length in enumerate(lengths)]
    alone = [encoder(name).forward([one])[0].tobytes() for one in texts]
    assert [result.tobytes() for result in encoder(name, threads).forward(texts)] == alone


@pytest.fixture(scope="module")
def odd_llama(tmp_path_factory):
    config = {**ODD, "num_attention_heads": 5, "num_key_value_heads": 1, "mlp_bias": True}
    return build_model(Recipe("LlamaForCausalLM", config), tmp_path_factory.mktemp("odd") / "m")


@pytest.mark.parametrize("instructions", instruction_sets())
@pytest.mark.parametrize(
    ("precision", "limit"),
    [(("int8", "float16"), 0.04), (("int8", "int8"), 0.04), (("int4", "float16"), 0.4)],
)
def test_a_llama_of_odd_sizes_matches_transformers(
    odd_llama, monkeypatch, instructions, precision, limit
):
    monkeypatch.setenv(CHOICE_VARIABLE, instructions)
    runner, tokens = native.load_generator(read_directory(odd_llama), *precision, 2), range(5, 300)
    [logits] = run_together(runner, [tokens])
    # Over all rows: a random model this narrow has single rows that magnify any rounding.
    expected = transformers_logits(odd_llama, list(tokens))
    assert relative_error(logits.ravel(), expected.ravel()) < limit


@pytest.mark.parametrize("head", ["", "ForSequenceClassification"])
def test_a_bert_of_odd_sizes_matches_transformers(tmp_path, head):
    import torch

    config = {**ODD, "num_attention_heads": 5, "num_labels": 3}
    path = build_model(Recipe(f"Bert{head or 'Model'}", config, "wordpiece"), tmp_path / "model")
    sample = text(37)
    [actual] = native.load_encoder(read_directory(path), "int8", 2).forward([sample])
    with torch.inference_mode():
        expected = transformers_model(path, f"AutoModel{head}")(
            torch.tensor([sample.tokens]), token_type_ids=torch.tensor([sample.token_types])
        )[0][0].numpy()
    assert actual.shape == expected.shape
    assert relative_error(actual, expected) < 0.05


def test_an_instruction_set_that_the_processor_lacks_is_refused(monkeypatch):
    monkeypatch.setenv(CHOICE_VARIABLE, "mmx")
    with pytest.raises(ModelError, match=r"'mmx'.*portable"):
        native.load_encoder(read_directory(tiny_model("bert")), "int8", 1)
