"""A draft model changes how many steps an answer takes, and nothing else."""

import zlib
from contextlib import closing

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.engines import Driver, backend_from, request
from tests.support.stand_ins import VOCABULARY, favouring, stand_in
from tests.support.tiny_models import tiny_model
from wasmllm.calls import Deadline, drain
from wasmllm.config.runtime import load_runtime_config
from wasmllm.engine import drafting
from wasmllm.errors import ConfigError, InferenceError
from wasmllm.inference import Tokens
from wasmllm.models import inventory


@pytest.fixture(autouse=True)
def drafts_take_no_time(monkeypatch):
    monkeypatch.setattr(drafting, "perf_counter", lambda: 0.0)


def digest(tokens):
    return zlib.crc32(np.array(tokens).tobytes())


def wandering(tokens):
    """Three likely tokens, which depend on all that came before and seldom repeat."""
    row = np.full(VOCABULARY, -30, np.float32)
    row[100 + (digest(tokens) + np.arange(3)) % 400] = 3, 2, 1
    return row


def mistaken(every):
    return lambda tokens: favouring(99) if digest(tokens) % every == 0 else wandering(tokens)


def drafted_by(logits_after, **limits):
    draft = stand_in(logits_after)
    return Driver(stand_in(wandering), speculate=True, draft=draft, **limits), draft.runner


@settings(max_examples=40, deadline=None, derandomize=True)
@given(
    prompts=st.lists(st.integers(1, 200), min_size=1, max_size=5),
    every=st.sampled_from([1, 2, 5, 10**9]),
    temperature=st.sampled_from([0, 0.9]),
    kv_pages=st.sampled_from([16, 20, 512]),
)
def test_answers_are_the_same_whatever_is_guessed(prompts, every, temperature, kv_pages):
    options = {"max_tokens": 40, "temperature": temperature, "logprobs": 2, "presence_penalty": 0.5}
    requests = [
        request(Tokens(tuple(range(5, 5 + length))), seed=seed, **options)
        for seed, length in enumerate(prompts * 2)
    ]
    driver, _ = drafted_by(mistaken(every), kv_pages=kv_pages, max_total_tokens=256)
    numbers = []
    for each in requests:
        numbers.append(driver.submit(each))
        for _ in range(7):
            driver.step()
    driver.finish()
    plain = Driver(stand_in(wandering))
    assert [driver.result(number) for number in numbers] == list(map(plain.run, requests))
    assert driver.engine._drafter._pool.available == kv_pages


@pytest.mark.parametrize("temperature", [0, 1.0])
def test_a_draft_that_agrees_with_the_model_is_always_right_even_when_sampling(temperature):
    driver, _ = drafted_by(wandering)
    driver.run(request(Tokens((5, 6)), max_tokens=200, temperature=temperature, seed=3))
    checked = sum(map(sum, driver.engine._runner.batches))
    assert checked == 2 + 200 - 1
    assert driver.steps < 50


def test_a_draft_that_is_always_wrong_is_soon_hardly_asked():
    driver, draft = drafted_by(mistaken(1))
    driver.run(request(Tokens((5, 6)), max_tokens=500))
    assert driver.steps == 500
    assert sum(batch != [1] for batch in driver.engine._runner.batches) < 25
    assert len(draft.batches) < 150


def test_the_draft_reads_a_prompt_in_pieces_and_once_for_each_tenant():
    driver, draft = drafted_by(wandering)
    prompt, read = Tokens(tuple(range(5, 305))), []
    for tenant in ("shop", "shop", "bank"):
        draft.batches.clear()
        driver.run(request(prompt, tenant=tenant, max_tokens=8))
        assert max(map(sum, draft.batches)) <= drafting.CATCH_UP_TOKENS
        read.append(sum(map(sum, draft.batches)))
    assert read[1] < 30 < 300 <= read[2]


def test_a_draft_that_fails_is_dropped_and_the_answer_is_whole():
    driver, draft = drafted_by(lambda tokens: np.full(VOCABULARY, np.nan))
    asked = request(Tokens((5, 6)), max_tokens=30, seed=1)
    assert driver.run(asked) == Driver(stand_in(wandering)).run(asked)
    assert len(draft.batches) == 1


def table(name, recipe, more=""):
    return f'[models.{name}]\npath = "{tiny_model(recipe)}"\nthreads = 1\n{more}\n'


def test_a_worker_loads_its_draft_and_refuses_one_with_another_vocabulary(tmp_path):
    config = table("plain", "llama") + table("small", "llama", 'quantize = "int4"')
    config += table("drafted", "llama", 'draft = "small"')
    config += table("foreign", "llama-sentencepiece", 'draft = "small"')
    config += table("lost", "llama", 'draft = "nowhere"')
    with closing(backend_from(tmp_path, config)) as backend:

        def answer(model):
            asked = request(model=model, max_tokens=48, temperature=0.7, seed=1, logprobs=1)
            return drain(backend.submit(asked), Deadline())

        assert answer("drafted") == answer("plain")
        with pytest.raises(InferenceError, match="another vocabulary"):
            answer("foreign")
        with pytest.raises(InferenceError, match="`draft` cannot be found"):
            answer("lost")

    config = load_runtime_config(tmp_path / "runtime-config.toml")
    entries = inventory.describe_each(config, ["drafted", "foreign", "lost"])
    states = [entry.state for entry in inventory.confirm(config, entries)]
    assert states == ["ready", "broken", "broken"]


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        ('draft = "chat"', "name another, smaller model"),
        ('draft = "small"\nspeculation = false', "keep one"),
        ('draft = "tone"\n[models.tone]\nbase = "chat"\nadapter = "a"', "not an adapter"),
    ],
)
def test_a_draft_that_cannot_be_one_is_refused_with_the_config(tmp_path, lines, message):
    with pytest.raises(ConfigError, match=message):
        backend_from(tmp_path, f"[models.chat]\n{lines}")
